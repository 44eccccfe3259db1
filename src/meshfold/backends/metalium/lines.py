"""Expressions that are straight lines within a tile, which the vector unit can make from a ramp."""

from collections.abc import Mapping
from typing import NamedTuple

from meshfold.backends.metalium.resources import EDGE
from meshfold.ir.expr import Expr, var
from meshfold.ir.flow import Buffer, Span

_STEEPEST = 8
"""Up to this sum of slopes, a line's values within a tile are exact in bf16."""


class Line(NamedTuple):
    down: int
    across: int

    def __str__(self) -> str:
        return f"<{self.down}, {self.across}>"


def line_of(value: Expr, buffer: Buffer) -> Line | None:
    rows, columns = buffer.layout[-2:]
    down, across = value.coefficient(rows), value.coefficient(columns)
    rest = value - var(rows) * down - var(columns) * across
    straight = abs(down) + abs(across) <= _STEEPEST and rest.variables.isdisjoint((rows, columns))
    return Line(down, across) if straight else None


def first_lane(buffer: Buffer, span: Span, position: Mapping[str, Expr]) -> dict[str, Expr]:
    """Where a tile of a block starts, along each of the kernel's axes."""
    return {
        axis: origin + position[axis] * (EDGE if axis in buffer.layout[-2:] else 1)
        for axis, origin, _ in span
        if axis in buffer.axes
    }
