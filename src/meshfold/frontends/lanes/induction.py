"""Induction variables: the integers and pointers that a loop advances by a fixed amount, which stay expressions."""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from xdsl.ir import Block

from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.values import Data, Known, Step, Symbolic
from meshfold.ir.expr import Expr, var

_PLACEHOLDER = "carried."


class Induction(NamedTuple):
    initial: list[Known]
    """All that the loop carries."""
    advances: dict[int, Expr]
    """In each step, by position among those."""

    def others(self, values: Sequence[Known]) -> list[Known]:
        """Of all the carried values, those that are no induction variables."""
        return [value for position, value in enumerate(values) if position not in self.advances]

    def after(self, steps: Expr, others: Sequence[Known] | None = None) -> list[Known]:
        """All the carried values. The `others` are as they started, unless they are given."""
        rest = iter(self.others(self.initial) if others is None else others)
        return [
            _advanced(first, self.advances[position] * steps) if position in self.advances else next(rest)
            for position, first in enumerate(self.initial)
        ]


def find_induction(lifter: Lifter, initial: Sequence[Known], step: Step, counters: Set[str] = frozenset()) -> Induction:
    """Runs the body on trial. An amount is not fixed if it depends on the loop's `counters`, or on what it carries."""
    firsts = [_as_expression(lifter, first) for first in initial]
    before = placeholders(firsts, step)
    candidates = {position: each for position, each in enumerate(before) if isinstance(each, Symbolic)}
    if not candidates:
        return Induction(firsts, {})
    with lifter.on_trial():
        after = step(before)
        following = {position: lifter.try_index(after[position]) for position in candidates}

    varying = set(counters).union(*(each.expr.variables for each in candidates.values()))
    advances = {}
    for position, old in candidates.items():
        new, result = following[position], after[position]
        tensor = result.tensor if isinstance(result, Symbolic) else ""
        if new is not None and tensor == old.tensor and varying.isdisjoint((new - old.expr).variables):
            advances[position] = new - old.expr
        elif old.tensor:
            raise lifter.refuse("a pointer that is carried round a loop must advance by the same amount each time.")
    return Induction(firsts, advances)


def placeholders(carried: Sequence[Known], step: Step) -> list[Known]:
    """They stand for the carried values in some unknown step. `step` tells them from those of the loops around it."""
    return [
        replace(each, expr=var(f"{_PLACEHOLDER}c{id(step)}_{position}"))
        if isinstance(each, Symbolic)
        else replace(each, value=Block(arg_types=[each.value.type]).args[0])
        for position, each in enumerate(carried)
    ]


def has_placeholders(value: Expr) -> bool:
    return any(name.startswith(_PLACEHOLDER) for name in value.variables)


def _as_expression(lifter: Lifter, value: Known) -> Known:
    """Where it can be one."""
    index = lifter.try_index(value) if isinstance(value, Data) else None
    return value if index is None else Symbolic(index, value.shape, value.dtype)


def _advanced(first: Known, by: Expr) -> Known:
    assert isinstance(first, Symbolic)
    return replace(first, expr=first.expr + by)
