"""Plans points on local processes or on a Dask cluster, and gives each row as soon as it is done."""

import gc
import multiprocessing
import signal
from collections.abc import Generator, Sequence
from concurrent import futures

from meshfold.errors import Error, missing_extra
from meshfold.explore.points import Point, Row, plan_point

_CONNECT_SECONDS = 10


def on_processes(points: Sequence[Point], count: int) -> Generator[tuple[Point, Row]]:
    if min(count, len(points)) <= 1:
        yield from ((point, plan_point(point)) for point in points)
        return
    pool = futures.ProcessPoolExecutor(min(count, len(points)), multiprocessing.get_context("spawn"), _prepare)
    try:
        pending = {pool.submit(plan_point, point): point for point in points}
        for done in futures.as_completed(pending):
            yield pending[done], done.result()
    except futures.BrokenExecutor:
        raise Error(
            "a worker was ended, perhaps for want of memory. Run again to resume, with fewer --workers."
        ) from None
    finally:
        for process in (pool._processes or {}).values():
            process.terminate()
        pool.shutdown(cancel_futures=True)


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    gc.set_threshold(100_000)


def on_cluster(points: Sequence[Point], address: str) -> Generator[tuple[Point, Row]]:
    """Dask plans again whatever a lost worker had. Workers need meshfold, and the sweep's files at the same paths."""
    with missing_extra("dask", "--scheduler"):
        from distributed import Client, as_completed
    try:
        client = Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise Error(f"--scheduler {address}: {str(error).rstrip('.')}. Start one with `dask scheduler`.") from None
    with client:
        pending = dict(zip(client.map(plan_point, points, pure=False), points, strict=True))
        for done, row in as_completed(pending, with_results=True):
            yield pending.pop(done), row
