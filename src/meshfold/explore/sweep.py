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
from meshfold.files import read_text, write_atomically
from meshfold.report.progress import on_terminal


def explore(path: Path, folder: Path, processes: int | None = None, scheduler: str | None = None) -> str:
    """Returns a line that says what was done."""
    if processes is not None and (processes < 1 or scheduler):
        raise Error("--workers takes a count of 1 or more, and is for local processes, not for --scheduler.")
    sweep, points = read_sweep(path)
    rows = {point.key: row for point in points if (row := _recalled(folder, point))}
    missing = list({point.key: point for point in points if point.key not in rows}.values())
    planned = (
        workers.on_cluster(missing, scheduler) if scheduler else workers.on_processes(missing, processes or _cpus())
    )
    with on_terminal(f"planning {len(missing):,} points") as advance, closing(planned):
        for point, row in planned:
            rows[point.key] = row
            write_atomically(_file_of(folder, point), json.dumps(asdict(row), default=str))
            advance(1 / len(missing))
    ordered = [rows[point.key] for point in points]
    written = write_files(
        folder, {"results.csv": results.to_csv(ordered), "index.html": results.to_page(path.stem, sweep, ordered)}
    )
    refused = sum(bool(row.reason) for row in ordered)
    counts = f"{len(points):,} points: {len(points) - len(missing):,} were done already, and {refused:,} do not fit."
    return f"{counts} Wrote {' and '.join(map(str, written))}."


def _cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _file_of(folder: Path, point: Point) -> Path:
    return folder / "points" / f"{point.key}.json"


def _recalled(folder: Path, point: Point) -> Row | None:
    with suppress(Error, ValueError, TypeError):
        row = Row(**json.loads(read_text(_file_of(folder, point))))
        if all(type(value) is type(getattr(Row("", {}), name)) for name, value in asdict(row).items()):
            return replace(row, fields=point.fields)
    return None
