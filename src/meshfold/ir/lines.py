"""Expressions that are straight lines within a tile, which a vector unit can draw from a ramp."""

from typing import NamedTuple

from meshfold.ir.expr import Call, Expr, var

Plane = tuple[str, ...]
"""The axes along a tile's rows and its columns."""

_STEEPEST = 8
"""Up to this sum of slopes, a line's values within a tile of 32 by 32 are exact in bf16."""
_STEEPEST_CUT = 33
"""A mask's line is drawn in integers, so it may be steeper."""


class Line(NamedTuple):
    down: int
    across: int


def line_of(value: Expr, plane: Plane, steepest: int = _STEEPEST) -> Line | None:
    rows, columns = plane
    down, across = value.coefficient(rows), value.coefficient(columns)
    rest = value - var(rows) * down - var(columns) * across
    is_straight = abs(down) + abs(across) <= steepest and rest.variables.isdisjoint(plane)
    return Line(down, across) if is_straight else None


def tested(value: Expr) -> Expr:
    """What a test of sign or of zero looks at. Any other value stands for itself."""
    return value.call.args[0] if value.call and value.call.op in ("neg", "zero") else value


def cut_of(excess: Expr, plane: Plane) -> Line | None:
    return line_of(excess, plane, _STEEPEST_CUT)


def excess_of(test: Expr, plane: Plane) -> Expr | None:
    """A straight line that is negative exactly where `test` holds, if there is one."""
    if test.variables.isdisjoint(plane):
        return -test
    if test.excess is None:
        return None
    excess = _without_quotient(test.excess, plane)
    return excess if cut_of(excess, plane) else None


def _without_quotient(excess: Expr, plane: Plane) -> Expr:
    """One of the same sign. Where four heads share a token's rows, `j <= i // 4` is `4 * j <= i`."""
    for atom, factor in excess.terms:
        if not isinstance(atom, Call) or atom.op != "//" or not atom.divisor:
            continue
        if abs(factor) == 1 and not atom.variables.isdisjoint(plane):
            rest, dividend = excess - Expr.of(atom, factor), atom.args[0]
            return rest * atom.divisor + dividend if factor > 0 else (rest + 1) * atom.divisor - dividend - 1
    return excess
