"""A level's logical grid, laid on its physical array: who is where, and who shares with whom."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.expr import Expr, var
from meshfold.ir.ranges import simplify
from meshfold.plan.plan import Fetcher, Fold, LevelPlan, Mode, Share
from meshfold.support.forking import cached_property

Index = Any
"""Numbers of instances in the logical grid: an Expr, or a NumPy array. `index * 0` is a zero of the same kind."""

Dimensions = tuple[int, ...]
"""Positions in a fold. The instances that differ only in these dimensions form a group."""


class Stage(NamedTuple):
    """One step by which a block spreads through its sharing group."""

    mode: Mode
    dimensions: Dimensions


class Lattice(NamedTuple):
    columns: int
    rows: int
    x_step: int
    y_step: int

    @property
    def is_rectangle(self) -> bool:
        return self.x_step == self.y_step == 1


@dataclass(frozen=True)
class Grid:
    level: str
    fold: Fold
    along: str
    width: int
    at: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def of(level: str, plan: LevelPlan) -> "Grid":
        return _known_grid(level, plan.fold, plan.along, plan.width, plan.at)

    @cached_property
    def used(self) -> int:
        return self.size(tuple(range(len(self.fold))))

    @property
    def shape(self) -> tuple[int, int]:
        """The columns and rows of the array that hold an instance in use."""
        line, lines = min(self.width, self.used), -(-self.used // self.width)
        return (line, lines) if self.along == "x" else (lines, line)

    @property
    def extents(self) -> dict[str, int]:
        return dict(zip((f"{self.level}.x", f"{self.level}.y"), self.shape, strict=True))

    @cached_property
    def own(self) -> Expr:
        """The running instance's index."""
        x, y = map(var, self.extents)
        return simplify(x + y * self.width if self.along == "x" else y + x * self.width, self.extents)

    def position(self, index: Index) -> tuple[Index, Index]:
        within, line = index % self.width, index // self.width
        return (within, line) if self.along == "x" else (line, within)

    def place(self, index: Array) -> tuple[Array, Array]:
        """Where instances stand in the array."""
        return tuple(np.array(self.at)[index].T) if self.at else self.position(index)

    def dimensions_of(self, axis: str) -> Dimensions:
        return tuple(d for d, dimension in enumerate(self.fold) if dimension.axis == axis and dimension.size > 1)

    def dimensions_without(self, axes: frozenset[str]) -> Dimensions:
        return tuple(d for d, dimension in enumerate(self.fold) if dimension.axis not in axes and dimension.size > 1)

    def others(self, dimensions: Dimensions) -> Dimensions:
        return tuple(d for d in range(len(self.fold)) if d not in dimensions)

    def size(self, dimensions: Dimensions) -> int:
        return math.prod(self.fold[d].size for d in dimensions)

    def rank(self, index: Index, dimensions: Dimensions) -> Index:
        """An instance's number within its group."""
        rank = index * 0
        for stride, size in self._runs(dimensions):
            quotient = index // stride
            rank = rank * size + (quotient if stride * size == self.used else quotient % size)
        return rank

    def member(self, index: Index, dimensions: Dimensions, rank: Index) -> Index:
        """The instance that has the given number within the group of `index`."""
        others = self.others(dimensions)
        member = index * 0
        for part, number in ((dimensions, rank), (others, self.rank(index, others))):
            # The digits of a number, fastest first. The slowest is all that is left of it, and needs no modulo.
            runs = self._runs(part)
            for stride, size in reversed(runs[1:]):
                member = member + number % size * stride
                number = number // size
            if runs:
                member = member + number * runs[0][0]
        return member

    def _runs(self, dimensions: Dimensions) -> list[tuple[int, int]]:
        """The stride and size of each run of adjacent dimensions."""
        adjacent = groupby(enumerate(dimensions), lambda pair: pair[1] - pair[0])
        runs = [tuple(dimension for _, dimension in run) for _, run in adjacent]
        return [(self.size(tuple(range(run[-1] + 1, len(self.fold)))), self.size(run)) for run in runs]

    def groups(self, dimensions: Dimensions) -> Array:
        """The instances of each group, a group to a row."""
        everyone = np.arange(self.used).reshape([dimension.size for dimension in self.fold])
        return everyone.transpose([*self.others(dimensions), *dimensions]).reshape(-1, self.size(dimensions))

    def lattice(self, dimensions: Dimensions) -> Lattice | None:
        """The shape that every group makes from its first member, if that is one regular lattice."""
        if dimensions not in self._lattices:
            self._lattices[dimensions] = self._find_lattice(dimensions)
        return self._lattices[dimensions]

    @cached_property
    def _lattices(self) -> dict[Dimensions, Lattice | None]:
        return {}

    def _find_lattice(self, dimensions: Dimensions) -> Lattice | None:
        sides = []
        for coordinates in self.position(self.groups(dimensions)):
            offsets = coordinates - coordinates[:, :1]
            steps = np.unique(offsets)
            step = int(steps[1]) if len(steps) > 1 else 1
            if (offsets != offsets[0]).any() or (steps != np.arange(len(steps)) * step).any():
                return None
            sides.append((len(steps), step))
        (columns, x_step), (rows, y_step) = sides
        return Lattice(columns, rows, x_step, y_step) if columns * rows == self.size(dimensions) else None

    def can_multicast(self, dimensions: Dimensions, support: str) -> bool:
        """Scattered instances are reached by a multicast to all that lie around them, so they must be one group."""
        lattice = self.lattice(dimensions) if not self.at or self.size(dimensions) == self.used else None
        return lattice is not None and (support == "lattice" or (support == "rectangle" and lattice.is_rectangle))

    def stages(self, axes: frozenset[str], share: Share, support: str) -> list[Stage]:
        """The stages for an access on `axes`. Dimensions that spread in the same way do so together."""
        dimensions = self.dimensions_without(axes)
        modes = [share[min(n, len(share) - 1)] for n in range(len(dimensions))]
        stages = []
        for mode, run in groupby(zip(modes, dimensions, strict=True), lambda pair: pair[0]):
            together = tuple(dimension for _, dimension in run)
            if mode == "multicast" and not self.can_multicast(together, support):
                stages += [Stage(mode, (dimension,)) for dimension in together]
            elif mode != "separate":
                stages.append(Stage(mode, together))
        return stages

    def head(
        self, index: Index, stage: Stage, stages: Sequence[Stage], fetcher: Fetcher, step: Index, steps: int = 1
    ) -> Index:
        """The rank of the member from which a stage starts, at one of so many steps."""
        size = self.size(stage.dimensions)
        group = self.rank(index, self.others(tuple(d for each in stages for d in each.dimensions)))
        first = group * 0
        heads = {
            "first": first,
            "last": first - 1,
            "diagonal": group,
            "antidiagonal": -1 - group,
            "turn": group + step,
            "owner": first + step * size // steps,
        }
        return heads[fetcher] % size


_known_grid = lru_cache(maxsize=4096)(Grid)
"""Equal grids are one object, so that its lattices are found once."""
