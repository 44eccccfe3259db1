"""Accesses that repeat along an axis, as a window does from one channel to the next, and the proofs that allows."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.expr import FALSE, Call, Expr, var
from meshfold.ir.lengths import Size, dims_of
from meshfold.ir.ranges import Extents, bounds, bounds_where, greatest
from meshfold.ir.tile import Axis

_MOST_POSITIONS = 1 << 22


def periods(value: Expr, masks: Sequence[Expr], axis: str) -> Iterator[tuple[int, int]]:
    """Steps along `axis` that leave the masks as they are and add a constant to `value`, each with that constant."""
    for length in sorted({1, *(found for each in (value, *masks) for found in _divisors(each, axis))}):
        moved = {axis: var(axis) + length}
        leap = value.substitute(moved) - value
        if leap.is_const and all(mask.substitute(moved) == mask for mask in masks):
            yield length, leap.const


def _divisors(value: Expr, axis: str) -> Iterator[int]:
    for atom, _ in value.terms:
        if isinstance(atom, Call):
            if atom.op in ("//", "%") and axis in atom.args[0].variables and atom.args[1].const > 0:
                yield atom.args[1].const
            for argument in atom.args:
                yield from _divisors(argument, axis)


@lru_cache(maxsize=1024)
def is_inside(index: Expr, valid: Expr, size: Size, axes: tuple[Axis, ...]) -> bool:
    """Whether an index is known, before the run, to keep within its dimension."""
    extents = {axis.name: axis.extent for axis in axes}
    low, high = bounds_where(index, valid, extents)
    if not dims_of([index, valid, size]):
        return (low >= 0 and high < size) or stays_within(index, valid, size, extents)
    box = {axis.name: (FALSE, axis.length - 1) for axis in axes if axis.length != FALSE}
    margins = [-test.call.args[0] - 1 for test in valid.conjuncts() if test.call and test.call.op == "neg"]

    def is_never_positive(value: Expr) -> bool:
        ends = (greatest(value + margin, box) for margin in (FALSE, *margins))
        return any(end is not None and bounds(end, extents)[1] <= 0 for end in ends)

    return (low >= 0 or is_never_positive(-index)) and is_never_positive(index + 1 - size)


def stays_within(index: Expr, valid: Expr, size: int, extents: Extents) -> bool:
    """Tries every position that could be an extreme. False if those are too many, or depend on data."""
    axes = sorted(index.variables | valid.variables)
    if index.lookups or valid.lookups:
        return False
    lengths = [next(periods(index, [valid], axis), (extents[axis], 0))[0] for axis in axes]
    if math.prod(min(2 * length, extents[axis]) for axis, length in zip(axes, lengths, strict=True)) > _MOST_POSITIONS:
        return False
    lanes = dict(zip(axes, np.ix_(*map(_ends, (extents[axis] for axis in axes), lengths)), strict=True))
    values = index.evaluate(lanes)
    return not np.any(((values < 0) | (values >= size)) & (valid.evaluate(lanes) != 0))


def _ends(extent: int, length: int) -> Array:
    """The first period and the last. Between them an index only rises or only falls."""
    return np.arange(extent) if 2 * length >= extent else np.r_[:length, extent - length : extent]
