"""What a sweep claims: its fronts, and each field's effect. Every claim compares two machines."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshfold.explore.dominance import NOISE
from meshfold.explore.points import Design
from meshfold.explore.study import Study, View

MEASURES = ("time", "energy", "area", "cost")
PLANNED = MEASURES[:2]
"""Those that depend on a plan, and so have the search's noise."""
PAIRS = tuple(itertools.combinations(MEASURES, 2))


class Gap(NamedTuple):
    worse: Design
    better: Design


class Effect(NamedTuple):
    field: int
    ratio: float
    """1 if it is within the noise."""
    gap: Gap | None
    """Two machines that differ only in this field. None if no such two fit."""


def front(study: Study, view: View, first: str, second: str) -> list[Design]:
    """From the least of the second measure to the least of the first, with no step that is within the noise."""
    figures = {x: (study.value(x, view, second), study.value(x, view, first)) for x in study.fitting(view)}
    second_noise, first_noise = (NOISE if measure in PLANNED else 1.0 for measure in (second, first))
    kept: list[Design] = []
    step_start = 0.0
    for design in sorted(figures, key=figures.__getitem__):
        of_second, of_first = figures[design]
        if kept and of_first * first_noise >= figures[kept[-1]][1]:
            continue
        if kept and of_second <= step_start * second_noise:  # It costs no more than the last, as far as can be told.
            kept.pop()
        else:
            step_start = of_second
        kept.append(design)
    return kept


def as_good_as_best(study: Study, view: View) -> list[Design]:
    """Those within the noise of the best machine, the smallest first."""
    ranked = study.ranked(view)
    level = (design for design in ranked if study.value(design, view) <= study.value(ranked[0], view) * NOISE)
    return sorted(level, key=lambda design: study.value(design, view, "area"))


def lines(designs: Sequence[Design], field: int) -> dict[Design, list[Design]]:
    """The machines that differ only in one field, by their other values."""
    found = defaultdict(list)
    for design in sorted(designs):
        found[others(design, field)].append(design)
    return {key: line for key, line in found.items() if len(line) > 1}


def others(design: Design, field: int) -> Design:
    return design[:field] + design[field + 1 :]


def _across(line: Sequence[Design], values: Mapping[Design, float]) -> Gap:
    return Gap(max(line, key=values.__getitem__), min(line, key=values.__getitem__))


def widest_gaps(study: Study, view: View) -> Iterator[Gap]:
    """For each field, where it seems to matter most, and how much it does at the best machine."""
    ranked = study.ranked(view)
    values = {design: study.value(design, view) for design in ranked}
    for field in range(len(study.points.sizes)):
        gaps = {key: _across(line, values) for key, line in lines(ranked, field).items()}
        if gaps:
            yield max(gaps.values(), key=lambda gap: values[gap.worse] / values[gap.better])
        if ranked and others(ranked[0], field) in gaps:
            yield gaps[others(ranked[0], field)]


def is_confirmed(study: Study, view: View, gap: Gap) -> bool:
    """Both are tuned. If they differ, the worse has had the other's plan to start from."""
    are_tuned = all(study.is_tuned(design, view) for design in gap)
    if not are_tuned or study.value(gap.worse, view) <= study.value(gap.better, view) * NOISE:
        return are_tuned
    return all(((gap.worse, name), gap.better) in study.compared for name in view)


def _sound_gaps(study: Study, view: View, line: Sequence[Design], values: Mapping[Design, float]) -> list[Gap]:
    if not study.sweep.confirm:
        return [_across(line, values)]
    gaps = (Gap(*pair) for pair in itertools.permutations(line, 2))
    return [gap for gap in gaps if values[gap.worse] >= values[gap.better] and is_confirmed(study, view, gap)]


def effects(study: Study, view: View) -> list[Effect]:
    """The largest first. Each is the widest gap that is confirmed, unless the sweep confirms nothing."""
    fitting, found = study.fitting(view), []
    if study.sweep.confirm:
        fitting = [design for design in fitting if study.is_tuned(design, view)]
    values = {design: study.value(design, view) for design in fitting}
    for field in range(len(study.points.sizes)):
        gaps = (gap for line in lines(fitting, field).values() for gap in _sound_gaps(study, view, line, values))
        widest = max(gaps, key=lambda gap: values[gap.worse] / values[gap.better], default=None)
        ratio = values[widest.worse] / values[widest.better] if widest else 1.0
        found.append(Effect(field, ratio if ratio > NOISE else 1.0, widest))
    return sorted(found, key=lambda effect: (-effect.ratio, effect.gap is None))
