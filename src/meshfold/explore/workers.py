"""Plans points on local processes or on a Dask cluster, and gives each row as soon as it is done."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent import futures
from typing import NamedTuple

from meshfold.errors import Error, missing_extra
from meshfold.explore.points import Point, Row, plan_point

_CONNECT_SECONDS = 10


class Done(NamedTuple):
    point: Point
    row: Row
    is_final: bool = True
    """A point that ended its worker may fare better in another run, with more memory."""


def _fatal(point: Point) -> Done:
    reason = "planning this point ended its worker, perhaps for want of memory. Run again to try it once more."
    return Done(point, Row(point.name, point.fields, reason), is_final=False)


def on_processes(points: Sequence[Point], count: int) -> Generator[Done]:
    if min(count, len(points)) <= 1:
        yield from (Done(point, plan_point(point)) for point in points)
        return
    waiting = deque(points)
    while waiting:
        suspects = yield from _until_a_worker_dies(waiting, count)
        for suspect in suspects:
            if (yield from _until_a_worker_dies(deque([suspect]), 1)):
                yield _fatal(suspect)


def _until_a_worker_dies(waiting: deque[Point], count: int) -> Generator[Done, None, list[Point]]:
    """Takes points from `waiting`. Returns those that were being planned when a worker died, if one did."""
    pool = futures.ProcessPoolExecutor(min(count, len(waiting)), multiprocessing.get_context("spawn"), _prepare)
    running: dict[futures.Future[Row], Point] = {}
    try:
        while waiting or running:
            while waiting and len(running) < count:
                running[pool.submit(plan_point, waiting[0])] = waiting[0]
                waiting.popleft()
            for finished in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                yield Done(running[finished], finished.result())
                del running[finished]
    except futures.BrokenExecutor:
        return list(running.values())
    finally:
        for process in (pool._processes or {}).values():
            process.terminate()
        pool.shutdown(cancel_futures=True)
    return []


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.set_threshold(100_000)


def _end_with_parent() -> None:
    """A parent that is killed cannot end its workers."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def on_cluster(points: Sequence[Point], address: str) -> Generator[Done]:
    """Dask plans again whatever a lost worker had. Workers need meshfold, and the sweep's files at the same paths."""
    with missing_extra("dask", "--scheduler"):
        from distributed import Client, KilledWorker, as_completed
    try:
        client = Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise Error(f"--scheduler {address}: {str(error).rstrip('.')}. Start one with `dask scheduler`.") from None
    with client:
        pending = dict(zip(client.map(plan_point, points, pure=False), points, strict=True))
        suspects = []
        for finished in as_completed(pending):
            point = pending.pop(finished)
            try:
                yield Done(point, finished.result())
            except KilledWorker:
                suspects.append(point)
        # Dask also gives up on points that only shared their workers with the fatal one.
        for point in suspects:
            try:
                yield Done(point, client.submit(plan_point, point, pure=False).result())
            except KilledWorker:
                yield _fatal(point)
