"""The search can miss a plan that it found on a lesser machine, which would make more hardware look harmful."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from meshfold.explore.front import beaten
from meshfold.explore.points import Point, Row

_WORTH_TUNING = 1.03


def with_plans_reused(
    points: Sequence[Point], found: Sequence[Row], plan: Callable[[list[Point]], list[Row]]
) -> list[Row]:
    """A machine that a lesser one beats replays that one's plan. If it is still beaten, it is planned with `tune`."""
    rows, tried = list(found), {point.key for point in points}
    searched = dict.fromkeys(point.name for point in points if not point.workload.baseline)

    def untried(tries: dict[int, Point]) -> dict[int, Point]:
        return {n: point for n, point in tries.items() if point.key not in tried}

    while True:
        lenders = dict(pair for name in searched for pair in beaten(rows, name))
        loans = {n: replace(points[n], plan=lender.plan) for n, lender in lenders.items()}
        far_behind = (n for n, lender in lenders.items() if rows[n].seconds > lender.seconds * _WORTH_TUNING)
        fresh = untried(loans) or untried({n: replace(points[n], tune=True) for n in far_behind})
        if not fresh:
            return rows
        tried |= {point.key for point in fresh.values()}
        for number, row in zip(fresh, plan(list(fresh.values())), strict=True):
            if not row.reason and row.seconds < rows[number].seconds:
                rows[number] = row
