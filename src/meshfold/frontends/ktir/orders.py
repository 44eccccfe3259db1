"""Affine maps that move elements, read backwards: which point of a box lands at each lane.

A tile's order and a `linalg` result's map both say where a point goes, and a recipe must know where an element came
from. So the map is evaluated on the whole box, and a formula is fitted to the table of its inverse:

    (d0) -> (d0 mod 4, 15 - d0 floordiv 4)   =>   lane (i, j) holds the point 60 + i - 4 * j

The formula cuts each lane into mixed-radix digits, and is linear in those, modulo the sides of the box. That covers
transposing, reversing, splitting, joining, rotating and skewing.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meshfold.dtypes import Array
from meshfold.frontends.ktir.syntax import Op
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.ranges import bounds
from meshfold.ir.verify import MAX_EXTENT

MAX_POINTS = 1 << 22


@dataclass(frozen=True)
class _Digit:
    """`lane[dimension] // place % radix`"""

    dimension: int
    place: int
    radix: int
    step: tuple[int, ...]
    """What one more of it adds to the point."""


@dataclass(frozen=True)
class Inverse:
    sides: tuple[int, ...]
    origin: tuple[int, ...]
    digits: tuple[_Digit, ...]

    def point_at(self, lane: Sequence[Expr]) -> list[Expr]:
        """It lies in the box, whatever the lane."""
        point = list(map(expr, self.origin))
        for digit in self.digits:
            value = lane[digit.dimension] // digit.place % digit.radix
            point = [coordinate + value * step for coordinate, step in zip(point, digit.step, strict=True)]
        return [coordinate % side for coordinate, side in zip(point, self.sides, strict=True)]


def box_point(rank: int) -> list[Expr]:
    """The variables in which a map's results are given to `images`."""
    return [var(f"box.d{d}") for d in range(rank)]


def images(op: Op, what: str, results: Sequence[Expr], sides: Sequence[int]) -> Array:
    """A row for each result, and a column for each point of the box, in row-major order."""
    count = math.prod(sides)
    if count > MAX_POINTS:
        raise op.error(f"{what} moves {count:,} elements, and at most {MAX_POINTS:,} work. Use smaller tiles.")
    extents = dict(zip(map(str, box_point(len(sides))), sides, strict=True))
    reach = max(abs(end) for result in results for end in bounds(result, extents))
    if reach > MAX_EXTENT:
        raise op.error(f"{what} reaches {reach:,}, and at most {MAX_EXTENT:,} works. Use smaller factors.")
    coordinates = np.indices(sides).reshape(len(sides), count)
    points = dict(zip(extents, coordinates, strict=True))
    return np.array([np.broadcast_to(result.evaluate(points), count) for result in results])


def invert(op: Op, what: str, keys: Array, sides: Sequence[int], shape: Sequence[int]) -> Inverse:
    """The points of a box, sorted by their `images`, fill the lanes of `shape` in row-major order."""
    ranked = np.lexsort(keys[::-1])
    is_tied = (np.diff(keys[:, ranked]) == 0).all(axis=0)
    if is_tied.any():
        shared = keys[:, ranked[is_tied.argmax()]].tolist()
        raise op.error(f"{what} sends two points to {shared}. Give each point a place of its own.")
    if len(ranked) != math.prod(shape):
        raise op.error(
            f"{what} spreads {len(ranked):,} points over {' x '.join(map(str, shape))} places. "
            "They must fill that rectangle: use tensor.generate for another pattern."
        )
    table = np.stack(np.unravel_index(ranked, sides), axis=-1)
    digits = []
    for dimension, size in reversed(list(enumerate(shape))):
        place = 1
        while place < size:
            step = table[1] - table[0]
            radix = _longest_run(table, step, size // place, sides)
            if radix == 1:
                raise op.error(
                    f"{what} does more than transpose, reverse, split, join, rotate or skew dimensions. "
                    "Move the elements with tensor.generate and tensor.extract."
                )
            digits.append(_Digit(dimension, place, radix, tuple(step.tolist())))
            table = table[::radix]
            place *= radix
    return Inverse(tuple(sides), tuple(table[0].tolist()), tuple(digits))


def _longest_run(table: Array, step: Array, size: int, sides: Sequence[int]) -> int:
    """The largest divisor of `size` that cuts the table into runs, within which each row is `step` past the last."""
    is_break = ((np.diff(table, axis=0) - step) % np.array(sides)).any(axis=1)
    run_starts = np.flatnonzero(is_break) + 1
    return int(np.gcd.reduce(run_starts, initial=size))
