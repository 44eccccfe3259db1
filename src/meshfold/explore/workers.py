"""Plans points on local processes or on a Dask cluster, and gives each row as soon as it is done."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent import futures
from typing import Any, NamedTuple

from meshfold.errors import Error, missing_extra
from meshfold.explore.planning import Point, Row, plan_point

_MOST_PROCESSES = 4096
_CONNECT_SECONDS = 10


class Done(NamedTuple):
    point: Point
    row: Row
    is_final: bool = True
    """A point that ended its worker may fare better in another run, with more memory."""


def _fatal(point: Point) -> Done:
    reason = "planning this point ended its worker, perhaps for want of memory. Run again to try it once more."
    return Done(point, Row(point.name, point.fields, reason), is_final=False)


class Processes:
    """They last from one batch of points to the next, as each takes seconds to start."""

    def __init__(self, count: int) -> None:
        self.count = min(count, _MOST_PROCESSES)
        self._pool: futures.ProcessPoolExecutor | None = None

    def plan(self, points: Sequence[Point]) -> Generator[Done]:
        if self.count == 1:
            yield from (Done(point, plan_point(point)) for point in points)
            return
        waiting = deque(points)
        while waiting:
            suspects = yield from self._until_a_worker_dies(waiting)
            for suspect in suspects:  # Only by itself does a point show that it is the fatal one.
                if (yield from self._until_a_worker_dies(deque([suspect]))):
                    yield _fatal(suspect)

    def _until_a_worker_dies(self, waiting: deque[Point]) -> Generator[Done, None, list[Point]]:
        """Takes points from `waiting`. Returns those that were being planned when a worker died, if one did."""
        context = multiprocessing.get_context("spawn")
        pool = self._pool = self._pool or futures.ProcessPoolExecutor(self.count, context, _prepare)
        running: dict[futures.Future[Row], Point] = {}
        try:
            while waiting or running:
                while waiting and len(running) < self.count:
                    running[pool.submit(plan_point, waiting[0])] = waiting[0]
                    waiting.popleft()
                for finished in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    yield Done(running[finished], finished.result())
                    del running[finished]
        except futures.BrokenExecutor:
            self.close()
        return list(running.values())

    def close(self) -> None:
        if pool := self._pool:
            # Before Python 3.14, a pool has no public way to stop a point that is under way.
            for process in (pool._processes or {}).values():
                process.terminate()
            pool.shutdown(cancel_futures=True)
        self._pool = None


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    gc.set_threshold(100_000)  # Planning makes many objects, and few cycles.


def _end_with_parent() -> None:
    """A parent that is killed cannot end its workers."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


class Cluster:
    """Dask plans again whatever a lost worker had. Workers need meshfold, and the sweep's files at the same paths."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._client: Any = None

    def plan(self, points: Sequence[Point]) -> Generator[Done]:
        with missing_extra("dask", "--scheduler"):
            from distributed import Client, KilledWorker, as_completed
        try:
            client = self._client = self._client or Client(self.address, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            reason = str(error).rstrip(".")
            raise Error(f"--scheduler {self.address}: {reason}. Start one with `dask scheduler`.") from None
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

    def close(self) -> None:
        if self._client:
            self._client.close()
