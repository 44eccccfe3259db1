"""`while` loops over integers, such as a binary search, whose every way through comes to an end.

Each comparison with what is loaded forks the run. What the loop leaves is then a tree of choices between constants.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count

from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.values import Known, Step, Symbolic
from meshfold.ir.expr import FALSE, TRUE, Call, Expr, select

_MOST_STEPS = 1024
"""Of all the ways together."""
_DEEPEST = 128
_LONGEST_INLINE = 16
"""Operations. A longer tree is worked out once, into a table."""


class _NoSearch(Exception):
    """The loop has floats or stores, or some way through it does not end."""


def searched(lifter: Lifter, initial: Sequence[Known], test: Step, body: Step) -> list[Known] | None:
    search = _Search(lifter, test, body)
    try:
        with lifter.on_trial():
            finals = search.ends_of(search.settled(initial), depth=0)
    except _NoSearch:
        return None

    @cache
    def shortened(final: Symbolic) -> Symbolic:
        if final.expr.operations <= _LONGEST_INLINE or final.tensor:
            return final
        found = lifter.tabulated(lifter.data(final).value)
        return final if found is None else replace(final, expr=found)

    return list(map(shortened, finals))


class _Search:
    def __init__(self, lifter: Lifter, test: Step, body: Step) -> None:
        self.lifter, self.test, self.body = lifter, test, body
        self.steps, self.stores = count(), len(lifter.stores)

    def settled(self, values: Sequence[Known]) -> list[Symbolic]:
        found = []
        for value in values:
            index = None if value.shape else self.lifter.try_index(value)
            if index is None or len(self.lifter.stores) > self.stores:
                raise _NoSearch
            found.append(value if isinstance(value, Symbolic) else Symbolic(index, (), value.dtype))
        return found

    def ends_of(self, state: list[Symbolic], depth: int) -> list[Symbolic]:
        if depth > _DEEPEST or next(self.steps) > _MOST_STEPS:
            raise _NoSearch
        fork = next((each for value in state for each in _forks(value.expr)), None)
        if fork is not None:
            ways = ([replace(x, expr=x.expr.replaced(fork, truth)) for x in state] for truth in (TRUE, FALSE))
            return _chosen(fork, *(self.ends_of(way, depth + 1) for way in ways))
        condition, *passed = self.settled(self.test(list(state)))
        if condition.expr == FALSE:
            return passed
        return _chosen(condition.expr, self.ends_of(self.settled(self.body(list(passed))), depth + 1), passed)


def _forks(value: Expr) -> Iterator[Expr]:
    calls = (atom for atom, _ in value.terms if isinstance(atom, Call))
    return (call.args[0] for call in calls if call.op == "select" and call.args[0].call)


def _chosen(condition: Expr, taken: Sequence[Symbolic], other: Sequence[Symbolic]) -> list[Symbolic]:
    return [replace(one, expr=select(condition, one.expr, two.expr)) for one, two in zip(taken, other, strict=True)]
