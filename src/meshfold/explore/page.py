"""A sweep's page: its fronts, its ranking, and the fields that matter, with a way to each machine's files."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from meshfold.explore import results
from meshfold.explore.claims import MEASURES, PAIRS, Effect, as_good_as_best, effects, front, lines, others
from meshfold.explore.dominance import NOISE
from meshfold.explore.points import Design
from meshfold.explore.study import Study, View
from meshfold.machine.silicon import Silicon
from meshfold.report.charts import Scale
from meshfold.report.html import fill

_MOST_SHOWN = 2000
_MOST_RANKED = 25
_MOST_TIED = 5
"""Of the ranking's rows, those that go to machines which are as good as the best."""
_MOST_REFUSED = 200
_MOST_CELLS_A_SIDE = 12
_CURVE_BOTTOM, _CURVE_TOP = 170, 8
"""In the units of the template's drawing."""


def designs_shown(study: Study) -> dict[Design, int]:
    """Those that get a dot and files, numbered from the best: each front's, and the best of the rest."""
    shown: dict[Design, None] = {}
    for view in study.views:
        shown |= dict.fromkeys(study.ranked(view)[:_MOST_SHOWN])
    for view in study.views:
        shown |= dict.fromkeys(design for pair in PAIRS for design in front(study, view, *pair))
    return {design: number for number, design in enumerate(shown)}


def to_page(name: str, study: Study, shown: dict[Design, int]) -> str:
    sweep, views = study.sweep, [_view(study, view, shown) for view in study.views]
    labels = [[results.label(key, value) for value in values] for key, values in sweep.vary.items()]
    return fill(
        "sweep.html",
        name=name,
        sweep=sweep,
        keys=list(sweep.vary),
        labels=labels,
        space=study.points.count,
        planned=len({design for (design, _), row in study.rows.items() if row.plan}),
        tuned=len({design for design, name in study.tuned if study.rows[design, name].plan}),
        limits=study.limits,
        node=_common_node(study, shown),
        unit=results.UNITS[sweep.goal.minimize],
        noise=NOISE - 1,
        measures=MEASURES,
        views=views,
        data={
            "keys": list(sweep.vary),
            "commands": {name: results.command(study, name) for name in sweep.workloads},
            "machines": [_machine(study, design) for design in shown],
            "views": [view["data"] for view in views],
        },
    )


def _common_node(study: Study, shown: Collection[Design]) -> str:
    """The process of every machine, if they have but one."""
    if not shown or any(key.startswith("process") for key in study.sweep.vary):
        return ""
    return study.points.machine(study.points.fields(next(iter(shown)))).process.node


def _machine(study: Study, design: Design) -> dict[str, Any]:
    silicon, rows = study.silicon(design), {name: study.rows[design, name] for name in study.points.workloads}
    assert isinstance(silicon, Silicon)
    runs = [
        {
            "name": name,
            "reason": row.reason,
            "seconds": row.seconds,
            "joules": row.joules,
            "bottleneck": row.bottleneck,
            "tuned": (design, name) in study.tuned,
            "plan": results.plan_file(study, design, name),
        }
        for name, row in rows.items()
    ]
    values = [results.label(*field) for field in study.points.fields(design).items()]
    return {"values": values, "file": results.machine_file(study, design), "runs": runs, **silicon.as_json()}


def _view(study: Study, view: View, shown: dict[Design, int]) -> dict[str, Any]:
    ranked, found = study.ranked(view), effects(study, view)
    values = {design: study.value(design, view) for design in ranked}
    refused = [design for design in sorted(study.designs) if design not in values]
    dots = [
        {"machine": shown[x], **{measure: study.value(x, view, measure) for measure in MEASURES}}
        for x in ranked
        if x in shown
    ]
    fronts = {" ".join(pair): [shown[design] for design in front(study, view, *pair)] for pair in PAIRS}
    tied = [design for design in as_good_as_best(study, view) if design in shown]
    behind = [design for design in ranked[:_MOST_SHOWN] if values[design] > values[ranked[0]] * NOISE]
    # Among those that are tied with the best, only the area tells.
    listed = [*ranked[:1], *tied[:_MOST_TIED], *behind]
    return {
        "title": results.title(view),
        "workloads": view,
        "ranking": _ranking(study, view, list(dict.fromkeys(listed)), shown),
        "tied": len(tied),
        "smallest": tied and {"machine": shown[tied[0]], "area": study.value(tied[0], view, "area")},
        "why_none_fits": "" if ranked else study.why_none_fits(view),
        "ranks": {design: rank for rank, design in enumerate(ranked, 1)},
        "effects": [_effect(study, view, effect, values) for effect in found],
        "order": [effect.field for effect in found],
        "table": _table(study, view, found, values, shown),
        "refused": [(design, study.reason(design, view)) for design in refused[:_MOST_REFUSED]],
        "refused_count": len(refused),
        "data": {"dots": dots, "fronts": fronts},
    }


def _ranking(study: Study, view: View, ranked: Sequence[Design], shown: dict[Design, int]) -> list[dict[str, Any]]:
    bests = {name: min((study.value(x, (name,)) for x in study.fitting((name,))), default=1.0) for name in view}
    return [
        {
            "design": design,
            "machine": shown[design],
            "value": study.value(design, view),
            "over_best": study.value(design, view) / study.value(ranked[0], view),
            "by_workload": [study.value(design, (name,)) / best for name, best in bests.items()],
            "is_tuned": study.is_tuned(design, view),
            **{measure: study.value(design, view, measure) for measure in MEASURES},
        }
        for design in ranked[:_MOST_RANKED]
    ]


def _effect(study: Study, view: View, effect: Effect, values: dict[Design, float]) -> dict[str, Any]:
    """With the machines that differ only in its field: from the best, and from those of its widest gap."""
    field, every_line = effect.field, lines(list(values), effect.field)
    through = {"best": next(iter(values), None), "widest": effect.gap and effect.gap.better}
    drawn = {name: every_line.get(others(design, field), []) for name, design in through.items() if design}
    if drawn.get("widest") == drawn.get("best"):
        drawn.pop("widest", None)
    curves = {
        name: [(design[field], values[design], study.is_tuned(design, view)) for design in line]
        for name, line in drawn.items()
        if line
    }
    heights = [value for curve in curves.values() for _, value, _ in curve]
    places = sorted({place for curve in curves.values() for place, _, _ in curve})
    return {**effect._asdict(), "curves": curves, "places": places, "y": Scale(heights, _CURVE_BOTTOM, _CURVE_TOP)}


def _table(
    study: Study, view: View, found: Sequence[Effect], values: dict[Design, float], shown: dict[Design, int]
) -> dict[str, Any] | None:
    """The best machine at each pair of values of the two fields that matter most."""
    if len(found) < 2 or not values:
        return None
    down, across = found[0].field, found[1].field
    cells: dict[tuple[int, int], dict[str, Any]] = {}
    for design, value in values.items():
        bottleneck = study.rows[design, view[0]].bottleneck if len(view) == 1 else ""
        cell = {"value": value, "bottleneck": bottleneck, "machine": shown.get(design)}
        cells.setdefault((design[down], design[across]), cell)
    best = next(iter(values))
    rows, columns = (_thinned({x[field] for x in study.designs}, best[field]) for field in (down, across))
    tried = {(design[down], design[across]) for design in study.designs}
    return {"down": down, "across": across, "rows": rows, "columns": columns, "cells": cells, "tried": tried}


def _thinned(places: Collection[int], kept: int) -> list[int]:
    """Evenly, to about as many as the table has room for."""
    return sorted({*sorted(places)[:: math.ceil(len(places) / _MOST_CELLS_A_SIDE)], kept})
