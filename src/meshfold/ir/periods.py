"""Accesses that repeat along an axis, as a window does from one channel to the next, and the proofs that allows."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.expr import ZERO, Expr, var
from meshfold.ir.implication import margins_of
from meshfold.ir.lengths import Size, dims_of
from meshfold.ir.ranges import Extents, bounds, bounds_where, greatest
from meshfold.ir.tile import Axis

_MOST_POSITIONS = 1 << 22


def periods(value: Expr, masks: Sequence[Expr], axis: str) -> Iterator[tuple[int, int]]:
    """Steps along `axis` that leave the masks as they are and add a constant to `value`, each with that constant."""
    lengths = {1}.union(*(each.divisors(axis) for each in (value, *masks)))
    for length in sorted(lengths):
        moved = {axis: var(axis) + length}
        leap = value.substitute(moved) - value
        if leap.is_const and all(mask.substitute(moved) == mask for mask in masks):
            yield length, leap.const


@lru_cache(maxsize=1024)
def is_inside(index: Expr, valid: Expr, size: Size, axes: tuple[Axis, ...]) -> bool:
    """Whether an index is known, before the run, to keep within its dimension."""
    extents = {axis.name: axis.extent for axis in axes}
    low, high = bounds_where(index, valid, extents)
    if not dims_of([index, valid, size]):
        return (low >= 0 and high < size) or stays_within(index, valid, size, extents)
    box = {axis.name: (ZERO, axis.length - 1) for axis in axes if axis.varies}

    def is_never_positive(value: Expr) -> bool:
        # In a valid lane no margin is negative, so adding one still gives an upper bound.
        ends = (greatest(value + margin, box) for margin in (ZERO, *margins_of(valid)))
        return any(end is not None and bounds(end, extents)[1] <= 0 for end in ends)

    return (low >= 0 or is_never_positive(-index)) and is_never_positive(index + 1 - size)


def stays_within(index: Expr, valid: Expr, size: int, extents: Extents) -> bool:
    """Tries every position that could be an extreme. False if those are too many, or depend on data."""
    axes = sorted(index.variables | valid.variables)
    if index.lookups or valid.lookups:
        return False
    shortest = {axis: next((length for length, _ in periods(index, [valid], axis)), extents[axis]) for axis in axes}
    if math.prod(min(2 * shortest[axis], extents[axis]) for axis in axes) > _MOST_POSITIONS:
        return False
    positions = np.ix_(*(_ends(extents[axis], shortest[axis]) for axis in axes))
    lanes = dict(zip(axes, positions, strict=True))
    values = index.evaluate(lanes)
    return not np.any(((values < 0) | (values >= size)) & (valid.evaluate(lanes) != 0))


def _ends(extent: int, length: int) -> Array:
    """The first period and the last. Between them an index only rises or only falls."""
    return np.arange(extent) if 2 * length >= extent else np.r_[:length, extent - length : extent]
