"""Runs a sweep, from top to bottom.

1. `points` reads the file. A `Study` plans every machine, or those that the `optimiser` chooses.
   The `workers` run `planning` on a batch of points at a time.
2. `confirm` tunes the machines that the `claims` rest on, and `reuse` lends plans to those that a lesser one beats.
3. `results` and `page` write them out.

Each row is kept as soon as it is planned, so a sweep that is interrupted resumes where it was.
"""

import json
import os
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path

from meshfold.backends.output import write_files
from meshfold.errors import Error
from meshfold.explore import page, results
from meshfold.explore.confirm import confirm
from meshfold.explore.planning import Point, Row
from meshfold.explore.points import read_sweep
from meshfold.explore.study import Purpose, Study
from meshfold.explore.workers import Cluster, Processes
from meshfold.report.progress import on_terminal
from meshfold.support.files import read_text, write_atomically


def explore(path: Path, folder: Path, processes: int | None = None, scheduler: str | None = None) -> str:
    """Returns some lines that say what was done, and what was found."""
    if processes is not None and (processes < 1 or scheduler):
        raise Error("--workers takes a count of 1 or more, and is for local processes, not for --scheduler.")
    points = read_sweep(path)
    with closing(Cluster(scheduler) if scheduler else Processes(processes or _cpus())) as workers:
        store = _RowStore(folder, workers)
        study = Study(points, store.rows_of)
        if points.budget < points.count:
            from meshfold.explore.optimiser import optimise  # Optuna takes a while to load.

            optimise(study)
        else:
            study.measure(points.designs())
        confirm(study)

    shown = page.designs_shown(study)
    files = {
        "results.csv": results.to_csv(study, shown),
        "index.html": page.to_page(path.stem, study, shown),
        "ranking.csv": results.ranking_csv(study, shown),
        **results.files_of(study, shown),
    }
    table, index, *_ = write_files(folder, files)
    refused = sum(bool(row.reason) for row in study.rows.values())
    counts = f"{len(study.rows):,} points: {store.recalled:,} were done already, and {refused:,} do not fit."
    return "\n".join([f"{counts} Wrote {table} and {index}.", *results.findings(study)])


class _RowStore:
    """Plans the points whose rows are not on disk yet."""

    def __init__(self, folder: Path, workers: Cluster | Processes) -> None:
        self.folder, self.workers = folder, workers
        self.recalled = 0
        """Of the points' first tries, those that an earlier run made."""
        self._first_tries = 0
        self._guides: set[str] = set()
        """The keys of those that this run has planned. Each comes again as a first try."""

    def rows_of(self, points: list[Point], purpose: Purpose) -> list[Row]:
        kept_in = self.folder / ("points" if purpose in (Purpose.FIRST_TRY, Purpose.GUIDE) else "retries")
        keys = [point.key for point in points]
        rows = {key: row for key in set(keys) if (row := _recalled(kept_in / f"{key}.json"))}
        missing = {key: point for key, point in zip(keys, points, strict=True) if key not in rows}
        so_far = ""
        if purpose is Purpose.GUIDE:
            self._guides.update(missing)
        elif purpose is Purpose.FIRST_TRY:
            self.recalled += sum(key in rows and key not in self._guides for key in keys)
            so_far = f", after {self._first_tries:,}" if self._first_tries else ""
            self._first_tries += len(points)
        if missing:
            planned = self.workers.plan(list(missing.values()))
            with on_terminal(f"{purpose.value} {len(missing):,} points{so_far}") as advance, closing(planned):
                for point, row, is_final in planned:
                    rows[point.key] = row
                    if is_final:
                        write_atomically(kept_in / f"{point.key}.json", json.dumps(asdict(row), default=str))
                    advance(1 / len(missing))
        return [rows[key].for_point(point) for key, point in zip(keys, points, strict=True)]


def _cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _recalled(path: Path) -> Row | None:
    """None if the file is missing or damaged."""
    blank = Row("", {})
    with suppress(Error, ValueError, TypeError):
        row = Row(**json.loads(read_text(path)))
        if all(type(value) is type(getattr(blank, name)) for name, value in vars(row).items()):
            return row
    return None
