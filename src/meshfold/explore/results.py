"""A sweep's results as tables, as each machine's file and plans, and in words."""

import csv
import hashlib
import io
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from meshfold.driver.settings import FLAGS, Settings
from meshfold.explore.claims import Effect, as_good_as_best, effects, front
from meshfold.explore.dominance import NOISE, pareto_front
from meshfold.explore.points import Design
from meshfold.explore.study import Study, View
from meshfold.machine.load import changed_text
from meshfold.report.charts import short
from meshfold.report.words import amount

_FIGURES = (
    "cycles", "seconds", "bound_cycles", "utilization", "dram_bytes", "scratchpad_bytes", "estimated_joules",
    "bottleneck",
)  # fmt: skip
_SILICON = ("area_mm2", "static_watts", "peak_watts", "dollars")
UNITS = {"time": "s", "energy": "J", "edp": "J s"}


def _stem(study: Study, design: Design) -> str:
    """It follows from the machine's values, so it stays when a sweep grows."""
    values = study.sweep.set | study.points.fields(design)
    return hashlib.sha256(repr(values).encode()).hexdigest()[:10]


def machine_file(study: Study, design: Design) -> str:
    return f"machines/{_stem(study, design)}.toml"


def plan_file(study: Study, design: Design, name: str) -> str:
    return f"plans/{_stem(study, design)}-{list(study.points.workloads).index(name) + 1}.json"


def files_of(study: Study, designs: Iterable[Design]) -> dict[str, str]:
    points, files = study.points, {}
    for design in designs:
        files[machine_file(study, design)] = changed_text(points.target, points.changes(points.fields(design)))
        for name in points.workloads:
            if plan := study.rows[design, name].plan:
                files[plan_file(study, design, name)] = plan
    return files


def command(study: Study, name: str) -> str:
    """What plans a workload, less its machine and its plan."""
    workload = study.points.workloads[name]
    words = ["meshfold", "plan", workload.source]
    for key, value in workload.inputs.items():
        words += ["-i", f"{key}={str(value).lower() if isinstance(value, bool) else value}"]
    for setting, given in workload.steering.items():
        is_in_the_plan = setting in ("pin", "baseline")
        if given and given != getattr(Settings(), setting) and not is_in_the_plan:
            typed = [f"{key}={value}" for key, value in given.items()] if isinstance(given, dict) else [given]
            words += [word for each in typed for word in (FLAGS[setting].name, each)]
    return shlex.join(words)


def to_csv(study: Study, with_files: Collection[Design]) -> str:
    lines = []
    for name in study.points.workloads:
        rows = {design: study.rows[design, name] for design in sorted(study.designs)}
        within_limits = [row for design, row in rows.items() if not study.obstacle(design)]
        pareto = set(map(id, pareto_front(within_limits, name, NOISE)))
        on_front = set(front(study, (name,), "time", "area"))
        for design, row in rows.items():
            figures = {
                **{key: getattr(row, key) for key in _FIGURES},
                "pareto": int(id(row) in pareto),
                "estimated_static_joules": row.estimated_static_joules,
                "front": int(design in on_front),
                "tuned": int((design, name) in study.tuned),
                "plan_file": plan_file(study, design, name) if design in with_files else "",
            }
            if row.reason:
                figures = dict.fromkeys(figures, "")
            machine = _of_machine(study, design, with_files)
            lines.append(
                {"workload": name, **row.fields, **figures, **machine, "reason": study.reason(design, (name,))}
            )
    return _as_csv(lines, ["workload", *study.sweep.vary, "reason"])


def ranking_csv(study: Study, with_files: Collection[Design]) -> str:
    """The machines that run every workload within the limits, best first."""
    view = study.views[0]
    ranked = study.ranked(view)
    lines = [
        {
            "rank": rank,
            **study.points.fields(design),
            "over_best": study.value(design, view) / study.value(ranked[0], view),
            "seconds": study.value(design, view, "time"),
            "estimated_total_joules": study.value(design, view, "energy"),
            "tuned": int(study.is_tuned(design, view)),
            **_of_machine(study, design, with_files),
        }
        for rank, design in enumerate(ranked, 1)
    ]
    return _as_csv(lines, ["rank", *study.sweep.vary])


def _of_machine(study: Study, design: Design, with_files: Collection[Design]) -> dict[str, Any]:
    silicon = study.silicon(design)
    cells = {f"estimated_{key}": "" if isinstance(silicon, str) else getattr(silicon, key) for key in _SILICON}
    return cells | {"machine_file": machine_file(study, design) if design in with_files else ""}


def _as_csv(lines: list[dict[str, Any]], least_header: list[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, lines[0] if lines else least_header))
    writer.writerows(map(_as_text, line.values()) for line in lines)
    return text.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in ("=", "+", "-", "@") else cell


def label(key: str, value: Any) -> str:
    """A field's value in words: bytes as a size, and a shape as `8x4`."""
    if type(value) is int and key.endswith((".size", ".registers", ".reserved")):
        return amount(value)
    return "x".join(map(str, value)) if isinstance(value, list) and all(type(x) is int for x in value) else str(value)


def title(view: View) -> str:
    return view[0] if len(view) == 1 else "all workloads"


def findings(study: Study) -> Iterator[str]:
    goal, keys = study.sweep.goal.minimize, list(study.sweep.vary)
    for view in study.views:
        if not (ranked := study.ranked(view)):
            yield f"{title(view)}: no machine that was tried runs it within the limits. {study.why_none_fits(view)}"
            continue
        method = "simulated" if goal == "time" else "estimated"
        best = short(study.value(ranked[0], view), UNITS[goal]).replace("µ", "u")  # Any terminal can show it.
        area = study.value(ranked[0], view, "area")
        yield f"{title(view)}: the least {goal} is {best} ({method}), on {area:,.0f} mm2 (estimated)"
        yield f"  best     {_listed(study.points.fields(ranked[0]))}"
        if (smallest := as_good_as_best(study, view)[0]) != ranked[0]:
            less = study.value(smallest, view, "area")
            yield f"  as good  {_listed(study.points.fields(smallest))}, on {less:,.0f} mm2"
        for effect in effects(study, view):
            yield f"  effect   {keys[effect.field]}: {_size_of(effect)}"


def _size_of(effect: Effect) -> str:
    if not effect.gap:
        return "not measured"
    return "none" if effect.ratio == 1 else f"{effect.ratio:.2f}x"


def _listed(fields: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {label(key, value)}" for key, value in fields.items())
