"""A sweep's rows as CSV, and as a page with the Pareto front and the sensitivity to each field."""

import csv
import io
import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from meshfold.explore.points import Row, Sweep
from meshfold.machine.schema import parse_size
from meshfold.report.charts import Scale
from meshfold.report.html import fill


class Level(NamedTuple):
    value: Any
    best: float
    mean: float
    worst: float


def to_csv(rows: Sequence[Row]) -> str:
    front, text = (
        {id(row) for name in {row.workload for row in rows} for row in pareto_front(rows, name)},
        io.StringIO(),
    )
    writer = csv.writer(text, lineterminator="\n")
    for number, row in enumerate(rows):
        figures = {key: value for key, value in asdict(row).items() if key not in ("workload", "fields", "reason")}
        figures |= {"estimated_joules": row.estimated_joules or "", "pareto": int(id(row) in front)}
        cells = {"workload": row.workload, **row.fields, **(dict.fromkeys(figures, "") if row.reason else figures)}
        if not number:
            writer.writerow(map(_as_text, [*cells, "reason"]))
        writer.writerow(map(_as_text, [*cells.values(), row.reason]))
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@") else cell


def _amount(value: Any) -> float | None:
    """How much of something a field's value is: a number, a size, or the count of a shape. Else None."""
    parts = value if isinstance(value, list) else value.lower().split("x") if isinstance(value, str) else [value]
    with suppress(TypeError, ValueError):
        return float(math.prod(float(parse_size(part)) for part in parts))
    return None


def pareto_front(rows: Sequence[Row], workload: str) -> list[Row]:
    """Fastest first, the machines that no other matches in time with no more of any field.

    More of a latency is less hardware. Machines that differ in a field that is no amount are not compared.
    """
    fitting = [row for row in rows if row.workload == workload and not row.reason]
    costs = [_costs(row.fields) for row in fitting]
    kept: dict[tuple[str, ...], list[list[float]]] = {}
    front = []
    for row, (kind, amounts) in sorted(
        zip(fitting, costs, strict=True), key=lambda pair: (pair[0].seconds, pair[1][1])
    ):
        faster = kept.setdefault(kind, [])
        if not faster or not (np.array(faster) <= amounts).all(axis=1).any():
            faster.append(amounts)
            front.append(row)
    return front


def _costs(fields: Mapping[str, Any]) -> tuple[tuple[str, ...], list[float]]:
    amounts = {key: _amount(value) for key, value in fields.items()}
    kind = tuple(str(fields[key]) for key, amount in amounts.items() if amount is None)
    return kind, [
        -x if "cycles" in key.replace("_", ".").split(".") else x for key, x in amounts.items() if x is not None
    ]


def to_page(name: str, sweep: Sweep, rows: Sequence[Row]) -> str:
    views = [_view(sweep, workload, rows) for workload in sweep.workloads]
    return fill("sweep.html", name=name, base=sweep.machine, machines=len(rows) // len(views), views=views)


def _view(sweep: Sweep, workload: str, rows: Sequence[Row]) -> dict[str, Any]:
    own, front = [row for row in rows if row.workload == workload], pareto_front(rows, workload)
    fitting, on_front, first = [row for row in own if not row.reason], set(map(id, front)), next(iter(sweep.vary))
    has_energy = all(row.estimated_joules for row in fitting)
    costs = [row.estimated_joules if has_energy else _amount(row.fields[first]) or 1.0 for row in fitting]
    fields = []
    for key, values in sweep.vary.items():
        times = ((value, [row.seconds for row in fitting if row.fields[key] == value]) for value in values)
        levels = [Level(value, min(x), statistics.geometric_mean(x), max(x)) for value, x in times if x]
        fields.append({"name": key, "levels": levels})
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
        "against": "estimated joules" if has_energy else first,
        "x": Scale(costs, 52, 430, 1.05),
        "y": Scale(seconds, 260, 8),
        "narrow": Scale(seconds, 170, 8),
    }
