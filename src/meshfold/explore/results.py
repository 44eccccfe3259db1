"""A sweep's rows as CSV, and as a page with the Pareto front and the sensitivity to each field."""

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from meshfold.explore.front import pareto_front, quantity
from meshfold.explore.points import Row, Sweep
from meshfold.report.charts import Scale
from meshfold.report.html import fill

_MOST_CELLS_A_SIDE = 12


class Level(NamedTuple):
    value: Any
    best: float
    mean: float
    worst: float


def to_csv(rows: Sequence[Row]) -> str:
    front = {id(row) for name in {row.workload for row in rows} for row in pareto_front(rows, name)}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(rows):
        figures = {
            key: value for key, value in asdict(row).items() if key not in ("workload", "fields", "reason", "plan")
        }
        figures |= {"estimated_joules": row.estimated_joules or "", "pareto": int(id(row) in front)}
        cells = {"workload": row.workload, **row.fields, **(dict.fromkeys(figures, "") if row.reason else figures)}
        if not number:
            writer.writerow(map(_as_text, [*cells, "reason"]))
        writer.writerow(map(_as_text, [*cells.values(), row.reason]))
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@") else cell


def to_page(name: str, sweep: Sweep, rows: Sequence[Row]) -> str:
    views = [_view(sweep, workload, rows) for workload in sweep.workloads]
    return fill("sweep.html", name=name, base=sweep.machine, machines=len(rows) // len(views), views=views)


def _view(sweep: Sweep, workload: str, rows: Sequence[Row]) -> dict[str, Any]:
    own, front = [row for row in rows if row.workload == workload], pareto_front(rows, workload)
    fitting, on_front, first = [row for row in own if not row.reason], set(map(id, front)), next(iter(sweep.vary))
    has_energy = all(row.estimated_joules for row in fitting)
    costs = [row.estimated_joules if has_energy else quantity(row.fields[first]) or 1.0 for row in fitting]
    fields = []
    for key, values in sweep.vary.items():
        times = ((value, [row.seconds for row in fitting if row.fields[key] == value]) for value in values)
        levels = [Level(value, min(x), statistics.geometric_mean(x), max(x)) for value, x in times if x]
        means = [level.mean for level in levels] or [1.0]
        fields.append({"name": key, "levels": levels, "effect": max(means) / min(means)})
    seconds = [row.seconds for row in fitting]
    return {
        "name": workload,
        "rows": sorted(
            ((row, x, id(row) in on_front) for row, x in zip(fitting, costs, strict=True)), key=lambda r: r[2]
        ),
        "refused": [row for row in own if row.reason],
        "front": front,
        "fields": fields,
        "slowest": max(seconds, default=0),
        "has_energy": has_energy,
        "against": "estimated energy" if has_energy else first,
        "table": _table(sweep, fitting, on_front),
        "x": Scale(costs, 62, 430, 1.05),
        "y": Scale(seconds, 260, 8),
        "narrow": Scale(seconds, 170, 8),
    }


def _table(sweep: Sweep, fitting: Sequence[Row], on_front: set[int]) -> dict[str, Any] | None:
    """The fastest machine at each pair of values of the first two fields, and whether it is on the front."""
    fields = list(sweep.vary.items())[:2]
    if len(fields) < 2 or any(len(values) > _MOST_CELLS_A_SIDE for _, values in fields):
        return None
    (down, rows), (across, columns) = fields
    cells: dict[tuple[int, int], tuple[Row, bool]] = {}
    for row in sorted(fitting, key=lambda row: (row.seconds, id(row) not in on_front)):
        cells.setdefault((rows.index(row.fields[down]), columns.index(row.fields[across])), (row, id(row) in on_front))
    return {"down": down, "across": across, "rows": rows, "columns": columns, "cells": cells}
