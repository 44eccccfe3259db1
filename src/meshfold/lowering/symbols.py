"""The variables that stand for a block until a plan is applied."""

from collections.abc import Iterable

from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr, var
from meshfold.ir.flow import Extent, Span


def origin(axis: str) -> str:
    return f"{axis}.origin"


def size(axis: str) -> str:
    return f"{axis}.size"


def step(axis: str) -> str:
    """Zero in a core's first step along a loop's axis, and positive afterwards."""
    return f"{axis}.step"


def span(axes: Iterable[str]) -> Span:
    return tuple(Extent(axis, var(origin(axis)), var(size(axis))) for axis in sorted(set(axes) - {UNIT}))


def corners(axis: str) -> tuple[Expr, Expr]:
    return var(origin(axis)), var(origin(axis)) + var(size(axis)) - 1
