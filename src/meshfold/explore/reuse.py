"""The search can miss a plan that it found on a lesser machine, which would make more hardware look harmful."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from meshfold.explore.dominance import NOISE, Neighbours, beaten
from meshfold.explore.planning import Point, Row

_NEIGHBOURS = 12
"""The plans of other machines that one tries, which together take about as long as tuning it."""


def with_plans_reused(
    points: Sequence[Point], found: Sequence[Row], plan: Callable[[list[Point]], list[Row]]
) -> list[Row]:
    """Each machine that a lesser one beats tries its next remedy, until none is left to try."""
    rows, tried = list(found), {point.key for point in points}
    neighbours = Neighbours(found)
    # A baseline's plan is fixed by its rule.
    searched = dict.fromkeys(point.name for point in points if not point.workload.baseline)
    while True:
        fresh = {}
        for number, lender in chain.from_iterable(beaten(rows, name) for name in searched):
            remedies = _remedies(points[number], number, lender, rows, neighbours)
            if remedy := next((point for point in remedies if point.key not in tried), None):
                fresh[number] = remedy
        if not fresh:
            return rows
        # A plan that is lent may help, and be lent on, so that tuning is no longer needed.
        fresh = {number: point for number, point in fresh.items() if not point.tune} or fresh
        tried |= {point.key for point in fresh.values()}
        for number, row in zip(fresh, plan(list(fresh.values())), strict=True):
            if not row.reason and row.seconds < rows[number].seconds:
                rows[number] = row


def _remedies(point: Point, number: int, lender: Row, rows: Sequence[Row], neighbours: Neighbours) -> Iterator[Point]:
    """The cheapest first. `lender` is the lesser machine that is faster."""
    own = rows[number]
    yield replace(point, plan=lender.plan)
    if own.seconds <= lender.seconds * NOISE:
        return
    yield replace(point, tune=True, hints=tuple(dict.fromkeys([lender.plan, own.plan])))
    # The same plan can be slower on faster parts, which queue in another order. A neighbour may have met that too.
    offered = {own.plan}
    for row in (rows[place] for place in neighbours.nearest_first(number)):
        if not row.reason and row.plan not in offered:
            yield replace(point, plan=row.plan)
            offered.add(row.plan)
            if len(offered) > _NEIGHBOURS:
                return
