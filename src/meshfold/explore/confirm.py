"""A quick search can miss a machine's best plan, and so invent a difference. This tunes whatever a claim rests on."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from meshfold.explore.claims import PAIRS, PLANNED, Gap, as_good_as_best, front, is_confirmed, widest_gaps
from meshfold.explore.points import Design
from meshfold.explore.reuse import with_plans_reused
from meshfold.explore.study import Cell, Purpose, Study, View

_CONTENDERS = 3
"""The best machines, any of which tuning might put first."""
_ROUNDS_OF_GAPS = 3
"""Tuning narrows a field's widest gap, and another may then seem wider. So many are tried."""


def confirm(study: Study) -> None:
    """Tuning moves the fronts and the gaps, so this goes round until they rest on tuned plans alone."""
    gaps: dict[tuple[View, Gap], None] = {}
    for rounds in itertools.count():
        _lend_plans(study)
        if not study.sweep.confirm:
            return
        if rounds < _ROUNDS_OF_GAPS:
            gaps |= {(view, gap): None for view in study.views for gap in widest_gaps(study, view)}
        if not (unconfirmed := _unconfirmed(study, gaps)):
            return
        study.tune(unconfirmed)


def _unconfirmed(study: Study, gaps: Iterable[tuple[View, Gap]]) -> dict[Cell, set[Design]]:
    """What is still to be tuned, with the machines whose plans each should start from."""
    found: dict[Cell, set[Design]] = {}

    def add(design: Design, view: View, lenders: Iterable[Design], even_if_tuned: bool = False) -> None:
        for cell in ((design, name) for name in view):
            if even_if_tuned or cell not in study.tuned:
                found.setdefault(cell, set()).update(lenders)

    for view in study.views:
        contenders = study.ranked(view)[:_CONTENDERS]
        for design in (*contenders, *as_good_as_best(study, view)[:1]):
            add(design, view, contenders)
        for members in (front(study, view, *pair) for pair in PAIRS if pair[0] in PLANNED):
            for place, design in enumerate(members):
                neighbours = members[max(place - 1, 0) : place + 2]
                add(design, view, neighbours)
    for view, earlier in gaps:
        # Tuning may have turned it round.
        gap = Gap(*sorted(earlier, key=lambda design: study.value(design, view), reverse=True))
        if not study.is_tuned(gap.better, view):
            add(gap.better, view, [gap.worse])
        elif not is_confirmed(study, view, gap):
            add(gap.worse, view, [gap.better], even_if_tuned=True)
    return found


def _lend_plans(study: Study) -> None:
    """More hardware should never take more time. It may well take more energy."""
    if study.sweep.goal.minimize != "time":
        return
    cells = [cell for cell, row in study.rows.items() if not row.reason]
    points = [replace(study.points.at(*cell), tune=False) for cell in cells]
    rows = with_plans_reused(points, [study.rows[x] for x in cells], lambda tries: study.plan(tries, Purpose.RETRY))
    study.rows |= zip(cells, rows, strict=True)
