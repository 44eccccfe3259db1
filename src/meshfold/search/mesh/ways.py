"""The ways to split one launch over a mesh. A way has a word for each of the mesh's dimensions:

-      every chip does all of it
n      the chips split the grid's axis n
n/3    they split each third of n, for an axis that later launches take apart
k>n    they split the sum over k, and then each adds up and finishes its part of n (a reduce-scatter)
k      they split the sum over k, and then each gathers and adds all the parts
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from types import MappingProxyType
from typing import NamedTuple

from meshfold.dtypes import DType
from meshfold.ir import tile
from meshfold.ir.partial_sums import adding_up, only_copies, parted, summed_axes
from meshfold.ir.sharding import WHOLE, ShardMap, Sizes, are_apart, run_in_whole, with_run
from meshfold.ir.splitting import split, with_loads_apart
from meshfold.ir.stages import STAGE
from meshfold.ir.tile import Kernel
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import round_up

UNSPLIT = "-"
_SECTIONS = 2, 3
"""A fused gate and up; fused queries, keys and values."""


class Piece(NamedTuple):
    """What each chip launches."""

    kernel: Kernel
    maps: Mapping[str, ShardMap]


class Sum(NamedTuple):
    """What passes between the two pieces of a way that splits a sum."""

    tensor: str
    shape: tuple[int, ...]
    scattered: tuple[int, ...]
    gathered: tuple[int, ...]
    """Dimensions of the mesh."""
    is_result: bool
    """Whether the second piece would only copy it."""


class Way(NamedTuple):
    words: tuple[str, ...]
    pieces: tuple[Piece, ...]
    sum: Sum | None = None
    aliases: Mapping[str, str] = MappingProxyType({})
    """For the further names that its pieces have for the launch's tensors."""

    def __str__(self) -> str:
        return " ".join(self.words)

    @property
    def is_split(self) -> bool:
        return any(word != UNSPLIT for word in self.words)

    def uses(self) -> Iterator[tuple[str, ShardMap]]:
        """The launch's own tensors, each with a map that a piece needs of it."""
        for piece in self.pieces:
            for own, runs in piece.maps.items():
                if not self.sum or own != self.sum.tensor:
                    yield self.aliases.get(own, own), runs


class Ways:
    def __init__(self, sizes: Sizes, accumulator: DType) -> None:
        self.sizes, self.accumulator = sizes, accumulator
        self._split, self._parted, self._adding_up = cache(split), cache(parted), cache(adding_up)
        self.of = cache(self._of)

    def unsplit(self, kernel: Kernel) -> Way:
        return Way((UNSPLIT,) * len(self.sizes), (self._whole(kernel),))

    def _of(self, kernel: Kernel) -> list[Way]:
        """The unsplit one comes first, unless there are stages, which are made to be split."""
        words = [UNSPLIT, *kernel.grid]
        if sums := summed_axes(kernel):
            words += [f"{kernel.grid[-1]}/{sections}" for sections in _SECTIONS]
            words += [*(f"{axis}>{target}" for axis in sums for target in kernel.grid), *sums]
        apart, aliases = with_loads_apart(kernel)

        def way_for(words: tuple[str, ...]) -> Way | None:
            """Loads of one tensor that need different maps of it are given names of their own."""
            way = self._way(kernel, words)
            if way or not aliases:
                return way
            way = self._way(apart, words)
            return way._replace(aliases=aliases) if way else None

        ways = map(way_for, product(words, repeat=len(self.sizes)))
        return [way for way in ways if way and (STAGE in way.words or STAGE not in kernel.grid)]

    def _way(self, kernel: Kernel, words: tuple[str, ...]) -> Way | None:
        axes = [word.partition(">")[0] for word in words]
        summing = [d for d, axis in enumerate(axes) if axis in kernel.loop_axes]
        on_grid = [(d, word) for d, word in enumerate(words) if word != UNSPLIT and d not in summing]
        if not summing:
            piece = self._piece(kernel, on_grid)
            return piece and Way(words, (piece,))
        if len({axes[d] for d in summing}) > 1:
            return None

        halves = self._parted(kernel, axes[summing[0]], self.accumulator)
        scattering = [(d, words[d].partition(">")[2]) for d in summing if ">" in words[d]]
        gathered = tuple(d for d in summing if ">" not in words[d])
        first = self._piece(halves.summing, [*on_grid, *((d, axes[d]) for d in summing)])
        second = self._piece(halves.finishing, [*on_grid, *scattering])
        if not first or not second or not all(second.maps[halves.sums][d] for d, _ in scattering):
            return None
        if gathered:
            terms = math.prod(self.sizes[d] for d in gathered)
            second = second._replace(kernel=self._adding_up(second.kernel, halves.sums, terms))
        passed = Sum(
            tensor=halves.sums,
            shape=halves.summing.tensors[halves.sums].shape,
            scattered=tuple(d for d, _ in scattering),
            gathered=gathered,
            is_result=not gathered and only_copies(halves),
        )
        return Way(words, (first, second), passed)

    def _whole(self, kernel: Kernel) -> Piece:
        return Piece(kernel, dict.fromkeys(kernel.tensors, (WHOLE,) * len(self.sizes)))

    def _piece(self, kernel: Kernel, splits: Sequence[tuple[int, str]]) -> Piece | None:
        """Each split takes what those before it have left."""
        kernel, maps = self._whole(kernel)
        for dimension, word in splits:
            axis, _, sections = word.partition("/")
            shard = axis in kernel.axes and self._split(kernel, axis, self.sizes[dimension], int(sections or 1))
            if not shard:
                return None
            kernel = shard.kernel
            maps = {
                name: with_run(runs, dimension, run_in_whole(shard.runs[name], runs, self.sizes))
                for name, runs in maps.items()
            }
        return Piece(kernel, maps) if all(are_apart(runs, self.sizes) for runs in maps.values()) else None


def rough_cycles(problem: Problem) -> float:
    """A launch on all of a chip's cores, in whole tiles. Thousands are compared, and they differ by factors."""
    machine, kernel, units = problem.machine, problem.kernel, problem.units
    padded = {axis: round_up(extent, problem.granules[axis]) for axis, extent in kernel.extents.items()}

    def lanes(axes: frozenset[str]) -> int:
        return math.prod(padded[axis] for axis in axes)

    computing = 0.0
    for dot in tile.find(kernel, tile.DotOp):
        steps = lanes(tile.axes_of(dot.lhs, dot.rhs)) / math.prod(machine.matrix.shape)
        computing += steps * units.product_cycles(tile.dtype_of(dot.lhs), tile.dtype_of(dot.rhs))
    for op in tile.find(kernel, tile.MapOp):
        if op.function.data != "copy":
            each = machine.vector.cycles.get(op.function.data, machine.vector.cycles["default"])
            computing += lanes(tile.axes_of(op.result)) / machine.vector.lanes * each
    computing /= machine.instances(machine.leaf) * machine.core.datapath.count

    touched: dict[str, int] = {}
    for access in (op.access.data for op in kernel.accesses):
        count = min(lanes(access.axes), math.prod(problem.padded_shape(access.tensor)))
        touched[access.tensor] = max(touched.get(access.tensor, 0), kernel.tensors[access.tensor].dtype.nbytes(count))
    moving = sum(touched.values()) / machine.peak_bandwidth
    return machine.header.start_cycles + machine.header.gap_cycles + math.hypot(computing, moving)
