"""Accesses that repeat along an axis, as a window does from one channel to the next, and the proofs that allows."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.expr import Call, Expr, var
from meshfold.ir.ranges import Extents, bounds_where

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
def is_inside(index: Expr, valid: Expr, size: int, extents: tuple[tuple[str, int], ...]) -> bool:
    """Whether an index is known, before the run, to keep within its dimension."""
    low, high = bounds_where(index, valid, dict(extents))
    return (low >= 0 and high < size) or stays_within(index, valid, size, dict(extents))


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
