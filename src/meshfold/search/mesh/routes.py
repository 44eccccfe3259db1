"""The collectives that take a tensor from one shard map to another, one dimension of the mesh at a time."""

import heapq
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from meshfold.dtypes import EXPONENT_GROUP, BlockFloat, Tensor, boolean
from meshfold.ir.lengths import capacity, varies
from meshfold.ir.sharding import WHOLE, Collective, Kind, ShardMap, run_in_shard, shard_shape, with_run
from meshfold.ir.storage import have_same_tiles
from meshfold.machine.mesh import Mesh
from meshfold.search.mesh.ways import Way
from meshfold.simulator.timing.collectives import cycles_of, tiled_bytes

NEVER = 1e15
"""The cycles of what cannot be done."""

_SLOWNESS_OF_RUNS = 8
"""How much longer a chip takes to copy a tensor that it must cut through its tiles."""


class Step(NamedTuple):
    collective: Collective
    """Without its variables."""
    runs: ShardMap
    """Of its result."""
    cycles: float


class Route(NamedTuple):
    cycles: float
    steps: tuple[Step, ...] = ()


class _Cut(NamedTuple):
    """A tensor as a stack of matrices in four dimensions, and the one of those that the chips cut."""

    shape: tuple[int, ...]
    dimension: int


class Router:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.sizes, self.chip = mesh, mesh.sizes, mesh.chip
        self.route, self.shard = cache(self._route), cache(self._shard)

    def _shard(self, tensor: Tensor, runs: ShardMap) -> Tensor | None:
        """None if the tensor cannot lie so. Neighbours that share an exponent stay together."""
        shape = shard_shape(tensor.sizes, runs, self.sizes)
        parts_groups = any(run % EXPONENT_GROUP and run % tensor.shape[-1] for run in runs if run)
        if shape is None or (isinstance(tensor.dtype, BlockFloat) and parts_groups):
            return None
        return Tensor(shape, tensor.dtype)

    def shard_bytes(self, tensor: Tensor, runs: ShardMap) -> float:
        shard = self.shard(tensor, runs)
        return tiled_bytes(shard.shape, shard.dtype, self.chip) if shard else NEVER

    def _route(self, tensor: Tensor, start: ShardMap, end: ShardMap) -> Route:
        """The quickest, by Dijkstra's search. Truths lie in more than one way, so they do not travel."""
        if not self.shard(tensor, start):
            return Route(NEVER)
        can_travel = not varies(tensor.sizes) and tensor.dtype is not boolean
        pending: list[tuple[float, ShardMap, tuple[Step, ...]]] = [(0.0, start, ())]
        reached: set[ShardMap] = set()
        while pending:
            cycles, runs, steps = heapq.heappop(pending)
            if runs == end:
                return Route(cycles, steps)
            if can_travel and runs not in reached:
                reached.add(runs)
                for step in self._steps_from(tensor, runs, end):
                    heapq.heappush(pending, (cycles + step.cycles, step.runs, (*steps, step)))
        return Route(NEVER)

    def _steps_from(self, tensor: Tensor, runs: ShardMap, end: ShardMap) -> Iterator[Step]:
        for dimension, (now, wanted) in enumerate(zip(runs, end, strict=True)):
            for run in {WHOLE, wanted} - {now}:
                if step := self._step(_kind_between(now, run), tensor, runs, dimension, run):
                    yield step

    def summing(self, way: Way) -> Route:
        """From the sums that a way's first piece writes to those that its second reads."""
        if not way.sum:
            return Route(0)
        first, second = way.pieces
        tensor = Tensor(way.sum.shape, first.kernel.tensors[way.sum.tensor].dtype)
        runs, steps = first.maps[way.sum.tensor], []
        for dimension in way.sum.scattered:
            step = self._step("reduce-scatter", tensor, runs, dimension, second.maps[way.sum.tensor][dimension])
            if not step:
                return Route(NEVER)
            steps.append(step)
            runs = step.runs
        if not (shard := self.shard(tensor, runs)):
            return Route(NEVER)
        *stack, rows, columns = shard.shape
        shape: tuple[int, ...] = 1, math.prod(stack), rows, columns
        for dimension in way.sum.gathered:
            stacking = Collective("all-gather", dimension, "", "", shape, scattered=None, gathered=1)
            steps.append(Step(stacking, runs, self._cycles(stacking, tensor)))
            shape = stacking.result_shape(self.sizes[dimension])
        return Route(sum(step.cycles for step in steps), tuple(steps))

    def _step(self, kind: Kind, tensor: Tensor, runs: ShardMap, dimension: int, run: int) -> Step | None:
        chips, after, others = self.sizes[dimension], with_run(runs, dimension, run), with_run(runs, dimension, WHOLE)
        source, result, joined = (self.shard(tensor, each) for each in (runs, after, others))
        if not source or not result or not joined:
            return None
        gathering, scattering = (
            self._as_matrices(joined, run_in_shard(each, others, self.sizes), chips) if each else None
            for each in (runs[dimension], run)
        )
        outermost = min(filter(None, (gathering, scattering)), key=lambda cut: cut.dimension)
        shape = list(outermost.shape)
        if gathering:
            shape[gathering.dimension] //= chips
        scattered, gathered = (cut.dimension if cut else None for cut in (scattering, gathering))
        collective = Collective(kind, dimension, "", "", tuple(shape), scattered, gathered)

        sides = (source, collective.shape), (result, collective.result_shape(chips))
        height = self.chip.tile[0]
        recut = [seen for shard, seen in sides if not have_same_tiles(shard.shape, seen, height)]
        if kind == "all-to-all" and (recut or scattered == gathered or shape[2] % height):
            return None
        copying = (self._launch_cycles + self._copy_cycles(seen, tensor) for seen in recut)
        return Step(collective, after, self._cycles(collective, tensor) + sum(copying))

    def _as_matrices(self, tensor: Tensor, run: int, chips: int) -> _Cut:
        """A shape in which the runs are whole tiles of one dimension."""
        rows, columns = map(capacity, (1, 1, *tensor.shape)[-2:])
        if run * chips == columns and run % self.chip.tile[1] == 0:
            return _Cut((1, tensor.size // (rows * columns), rows, columns), 3)
        columns = run if run % columns else columns
        rows = run // columns if run % (rows * columns) else rows
        return _Cut((tensor.size // (run * chips), run * chips // (rows * columns), rows, columns), 1)

    def _cycles(self, collective: Collective, tensor: Tensor) -> float:
        return cycles_of(collective, tensor.dtype, self.mesh) + self.chip.header.gap_cycles

    @property
    def _launch_cycles(self) -> float:
        return self.chip.header.start_cycles + self.chip.header.gap_cycles

    def _copy_cycles(self, shape: tuple[int, ...], tensor: Tensor) -> float:
        return _SLOWNESS_OF_RUNS * tiled_bytes(shape, tensor.dtype, self.chip) / self.chip.peak_bandwidth


def _kind_between(before: int, after: int) -> Kind:
    """For two different runs along one dimension of the mesh."""
    if before == WHOLE:
        return "slice"
    return "all-gather" if after == WHOLE else "all-to-all"
