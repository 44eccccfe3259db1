"""Expressions that are straight lines within a tile, which a vector unit can draw from a ramp."""

from typing import NamedTuple

from meshfold.ir.expr import Expr, var

Plane = tuple[str, ...]
"""The axes along a tile's rows and its columns."""

_STEEPEST = 8
"""Up to this sum of slopes, a line's values within a tile of 32 by 32 are exact in bf16."""


class Line(NamedTuple):
    down: int
    across: int


def line_of(value: Expr, plane: Plane) -> Line | None:
    rows, columns = plane
    down, across = value.coefficient(rows), value.coefficient(columns)
    rest = value - var(rows) * down - var(columns) * across
    is_straight = abs(down) + abs(across) <= _STEEPEST and rest.variables.isdisjoint(plane)
    return Line(down, across) if is_straight else None


def tested(value: Expr) -> Expr:
    """What a test of sign or of zero looks at. Any other value stands for itself."""
    return value.call.args[0] if value.call and value.call.op in ("neg", "zero") else value


def excess_of(test: Expr, plane: Plane) -> Expr | None:
    """A straight line that is negative exactly where `test` holds, if there is one."""
    if test.variables.isdisjoint(plane):
        return -test
    if test.call and test.call.op == "neg" and line_of(test.call.args[0], plane):
        return test.call.args[0]
    return None
