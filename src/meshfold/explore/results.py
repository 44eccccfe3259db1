"""A sweep's rows as CSV, and as a page with the Pareto front and the sensitivity to each field."""

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from meshfold.explore.front import amount, pareto_front
from meshfold.explore.points import Row, Sweep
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
    costs = [row.estimated_joules if has_energy else amount(row.fields[first]) or 1.0 for row in fitting]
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
