"""Positions within blocks and dense arrays, as expressions and as tables of numbers."""

import math
from collections.abc import Sequence

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.expr import Expr, var
from meshfold.ir.ranges import Extents

_LANE = "lane.d"


def lane(dimension: int) -> str:
    """The variable for a position along one dimension of a block."""
    return f"{_LANE}{dimension}"


def is_lane(name: str) -> bool:
    return name.startswith(_LANE)


def lanes(shape: Sequence[int]) -> list[Expr]:
    """Each lane's own position in a block of this shape."""
    return [var(lane(d)) for d in range(len(shape))]


def lane_extents(shape: Sequence[int]) -> dict[str, int]:
    return {lane(d): size for d, size in enumerate(shape)}


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """In elements, for row-major order."""
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def unravelled(offset: Expr, shape: Sequence[int]) -> list[Expr]:
    """The index of a dense array's element. It lies within the array, whatever the offset."""
    return [offset // stride % size for stride, size in zip(dense_strides(shape), shape, strict=True)]


def count_positions(axes: Sequence[str], extents: Extents) -> int:
    return math.prod(extents[axis] for axis in axes)


def every_position(axes: Sequence[str], extents: Extents) -> dict[str, Array]:
    """With these, `Expr.evaluate` gives an array that has a dimension for each axis."""
    return dict(zip(axes, np.ix_(*(np.arange(extents[axis]) for axis in axes)), strict=True))
