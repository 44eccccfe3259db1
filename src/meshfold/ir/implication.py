"""Proofs about expressions, whose lookups may be anything. False means only that none was found."""

import math

import numpy as np

from meshfold.ir.expr import TRUE, ZERO, Call, Expr, apply
from meshfold.ir.ranges import Extents, bounds

_MOST_STEPS = 8
"""The calls that one proof may take apart. Each extreme doubles its work."""
_MOST_TRIED = 1 << 16
"""Up to so many positions are simply all tried."""


def implies(known: Expr, wanted: Expr, extents: Extents) -> bool:
    """Whether each part of `wanted` follows from some part of `known`."""
    known_parts = known.conjuncts()

    def follows(part: Expr) -> bool:
        if part in known_parts:
            return True
        margin = margin_of(part)
        if margin is None:
            return False
        return any(is_never_negative(margin - given, extents) for given in (ZERO, *margins_of(known)))

    return all(map(follows, wanted.conjuncts()))


def assuming(known: Expr, value: Expr, extents: Extents) -> Expr:
    """An expression that is equal where `known` holds, without the comparisons that follow from it."""

    def settled(call: Call) -> Expr:
        if call.op == "neg" and implies(known, Expr.of(call), extents):
            return TRUE
        return apply(call.op, *(arg.with_calls(settled) for arg in call.args))

    return value.with_calls(settled)


def margin_of(condition: Expr) -> Expr | None:
    """For a comparison: what is 0 or more just where it holds."""
    return None if condition.excess is None else -condition.excess - 1


def margins_of(condition: Expr) -> list[Expr]:
    """Those of the comparisons among its parts."""
    return [margin for margin in map(margin_of, condition.conjuncts()) if margin is not None]


def is_never_negative(value: Expr, extents: Extents, steps: int = _MOST_STEPS) -> bool:
    """It takes extremes and quotients apart, until what has no bounds cancels."""
    if bounds(value, extents)[0] >= 0:
        return True
    if not value.lookups and value.variables <= extents.keys():
        axes = sorted(value.variables)
        if math.prod(extents[axis] for axis in axes) <= _MOST_TRIED:
            positions = np.ix_(*(np.arange(extents[axis]) for axis in axes))
            return bool(np.all(value.evaluate(dict(zip(axes, positions, strict=True))) >= 0))
    calls = [(atom, factor) for atom, factor in value.terms if isinstance(atom, Call) and _comes_apart(atom)]
    if not calls or not steps:
        return False
    # A choice is made as late as it can be. The longest may have any other within it, which then cancels.
    call, factor = max(calls, key=lambda term: (not _is_choice(*term), len(term[0].text)))
    rest = value - Expr.of(call, factor)
    if call.op == "//":
        # Times the divisor, a quotient is its dividend or up to `slack` less. The value is whole, so it is enough
        # that it is above -1.
        dividend, slack = call.args[0], call.divisor - 1
        worst = dividend - slack if factor > 0 else dividend
        return is_never_negative(rest * call.divisor + worst * factor + slack, extents, steps - 1)
    needs = any if _is_choice(call, factor) else all
    return needs(is_never_negative(rest + each * factor, extents, steps - 1) for each in call.args)


def _is_choice(call: Call, factor: int) -> bool:
    """Whether the term is at least each of its arguments, so that either will do."""
    return call.op == ("max" if factor > 0 else "min")


def _comes_apart(call: Call) -> bool:
    return call.op in ("min", "max") or (call.op == "//" and call.divisor > 0)
