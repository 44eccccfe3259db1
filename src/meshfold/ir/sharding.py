"""How tensors lie over a mesh of chips, and the collectives that copy them from one shard map to another.

A shard map has a *run* for each dimension of the mesh. The chips along that dimension take turns to hold so many
elements of the tensor, in row-major order. So the map does not depend on the shape in which a kernel sees the tensor.

    4x8 on two chips:     run 16 cuts the rows,     run 4 cuts the columns,     WHOLE gives each chip all of it
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import Literal, NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.lengths import Size, capacity, varies

ShardMap = tuple[int, ...]
Sizes = tuple[int, ...]
"""Of the mesh."""
Position = tuple[int, ...]
Kind = Literal["all-gather", "reduce-scatter", "all-to-all", "slice"]

WHOLE = 0


class Share(NamedTuple):
    """What a chip's variable is of one that the source has."""

    whole: str
    runs: ShardMap
    padded: tuple[int, ...] = ()
    """The shape to which zeros first fill the whole, if the chips do not divide its own."""


class Collective(NamedTuple):
    """Along one dimension of the mesh. It runs as soon as its source is written."""

    kind: Kind
    dimension: int
    source: str
    result: str
    shape: tuple[int, ...]
    """In which it sees each chip's source: four sizes."""
    scattered: int | None
    """The dimension of that which is dealt out to the chips."""
    gathered: int | None
    """The one along which a chip joins what it gets."""
    entry: str = ""

    def result_shape(self, chips: int) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.scattered is not None:
            shape[self.scattered] //= chips
        if self.gathered is not None:
            shape[self.gathered] *= chips
        return tuple(shape)


def positions(sizes: Sizes) -> Iterator[Position]:
    return product(*map(range, sizes))


def with_run(runs: ShardMap, dimension: int, run: int) -> ShardMap:
    return *runs[:dimension], run, *runs[dimension + 1 :]


def cut_dimension(shape: Sequence[Size], run: int, chips: int) -> int | None:
    """The dimension of a tensor along which such runs are dealt. None if they straddle two, or its size varies."""
    stride = 1
    for dimension in reversed(range(len(shape))):
        if varies([shape[dimension]]):
            return None
        if run % stride == 0 and stride * capacity(shape[dimension]) % (run * chips) == 0:
            return dimension
        stride *= capacity(shape[dimension])
    return None


def are_apart(runs: ShardMap, sizes: Sizes) -> bool:
    """Whether each cut falls within the runs of any coarser one."""
    cuts = sorted((run, chips) for run, chips in zip(runs, sizes, strict=True) if run)
    return all(coarser % (run * chips) == 0 for (run, chips), (coarser, _) in pairwise(cuts))


def shard_shape(shape: Sequence[Size], runs: ShardMap, sizes: Sizes) -> tuple[Size, ...] | None:
    """None if a chip's elements are no block of this shape."""
    local = list(shape)
    for run, chips in zip(runs, sizes, strict=True):
        if run == WHOLE:
            continue
        dimension = cut_dimension(shape, run, chips)
        if dimension is None:
            return None
        local[dimension] //= chips
    return tuple(local) if are_apart(runs, sizes) else None


def run_in_shard(run: int, runs: ShardMap, sizes: Sizes) -> int:
    """How many of a run's elements one chip has, where the tensor is already cut by `runs`."""
    return run // math.prod(chips for other, chips in zip(runs, sizes, strict=True) if WHOLE < other < run)


def run_in_whole(run: int, runs: ShardMap, sizes: Sizes) -> int:
    """The inverse."""
    for other, chips in sorted(zip(runs, sizes, strict=True)):
        if WHOLE < other <= run:
            run *= chips
    return run


def elements_at(whole: Array, runs: ShardMap, sizes: Sizes, position: Position) -> Array:
    """A view of one chip's elements, in their order but not in their shape. `whole` must be contiguous."""
    shape: list[int] = []
    index: list[int | slice] = []
    left = whole.size
    for run, chips, place in sorted(zip(runs, sizes, position, strict=True), reverse=True):
        if run:
            shape += [left // (run * chips), chips]
            index += [slice(None), place]
            left = run
    return whole.reshape(*shape, left)[(*index, ...)]


def padded_for(share: Share, whole: Array) -> Array:
    if not share.padded:
        return np.ascontiguousarray(whole)
    return np.pad(whole, [(0, size - own) for size, own in zip(share.padded, whole.shape, strict=True)])


def shard_of(whole: Array, share: Share, sizes: Sizes, position: Position) -> Array:
    """A flat copy."""
    return elements_at(padded_for(share, whole), share.runs, sizes, position).flatten()


def spelled(runs: ShardMap, shape: Sequence[Size], sizes: Sizes) -> str:
    """For each dimension of the mesh, the tensor's dimension that it cuts, or `-`.

    Each cut takes what those before it have left. Otherwise the length of its blocks follows a colon.
    """
    words, left = [], list(map(capacity, shape))
    for run, chips in zip(runs, sizes, strict=True):
        dimension = None if run == WHOLE else cut_dimension(shape, run, chips)
        if dimension is None:
            words.append("-")
            continue
        block = run // math.prod(map(capacity, shape[dimension + 1 :]))
        if block * chips == left[dimension]:
            words.append(str(dimension))
            left[dimension] = block
        else:
            words.append(f"{dimension}:{block}")
    return " ".join(words)


def from_spelling(text: str, shape: Sequence[Size], sizes: Sizes) -> ShardMap | None:
    """The inverse. None if it is no map of this shape."""
    words = text.replace(",", " ").split()
    if len(words) != len(sizes):
        return None
    runs, left = [], list(map(capacity, shape))
    for word, chips in zip(words, sizes, strict=True):
        if word == "-":
            runs.append(WHOLE)
            continue
        cut = re.fullmatch(r"(?P<dimension>\d)(?::(?P<block>\d{1,12}))?", word)
        if not cut or int(cut["dimension"]) >= len(shape):
            return None
        dimension = int(cut["dimension"])
        if not cut["block"]:
            left[dimension] //= chips
        run = int(cut["block"] or left[dimension]) * math.prod(map(capacity, shape[dimension + 1 :]))
        if not run:
            return None
        runs.append(run)
    return None if shard_shape(shape, tuple(runs), sizes) is None else tuple(runs)
