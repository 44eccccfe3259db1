"""Runs a sweep. Each row is kept as soon as it is planned, so a sweep that is interrupted resumes where it was."""

import json
import os
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path

from meshfold.backends.output import write_files
from meshfold.errors import Error
from meshfold.explore import results, workers
from meshfold.explore.points import Point, Row, read_sweep
from meshfold.explore.reuse import with_plans_reused
from meshfold.report.progress import on_terminal
from meshfold.support.files import read_text, write_atomically


def explore(path: Path, folder: Path, processes: int | None = None, scheduler: str | None = None) -> str:
    """Returns a line that says what was done."""
    if processes is not None and (processes < 1 or scheduler):
        raise Error("--workers takes a count of 1 or more, and is for local processes, not for --scheduler.")
    sweep, points = read_sweep(path)

    def rows_of(points: list[Point], doing: str, kept_in: Path) -> tuple[list[Row], int]:
        """Also counts those that were done already."""
        rows = {point.key: row for point in points if (row := _recalled(kept_in, point))}
        missing = list({point.key: point for point in points if point.key not in rows}.values())
        planned = (
            workers.on_cluster(missing, scheduler)
            if scheduler and missing
            else workers.on_processes(missing, processes or _cpus())
        )
        with on_terminal(f"{doing} {len(missing):,} points") as advance, closing(planned):
            for point, row, is_final in planned:
                rows[point.key] = row
                if is_final:
                    write_atomically(kept_in / f"{point.key}.json", json.dumps(asdict(row), default=str))
                advance(1 / len(missing))
        return [rows[point.key] for point in points], len(points) - len(missing)

    found, recalled = rows_of(points, "planning", folder / "points")
    ordered = with_plans_reused(points, found, lambda tries: rows_of(tries, "trying again on", folder / "retries")[0])
    written = write_files(
        folder, {"results.csv": results.to_csv(ordered), "index.html": results.to_page(path.stem, sweep, ordered)}
    )
    refused = sum(bool(row.reason) for row in ordered)
    counts = f"{len(points):,} points: {recalled:,} were done already, and {refused:,} do not fit."
    return f"{counts} Wrote {' and '.join(map(str, written))}."


def _cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _recalled(folder: Path, point: Point) -> Row | None:
    with suppress(Error, ValueError, TypeError):
        row = Row(**json.loads(read_text(folder / f"{point.key}.json")))
        if all(type(value) is type(getattr(Row("", {}), name)) for name, value in asdict(row).items()):
            return replace(row, fields=point.fields)
    return None
