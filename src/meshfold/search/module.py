"""The decisions between a Module's launches, and the Module with all its launches planned."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from meshfold.dtypes import BlockFloat, Tensor, f32
from meshfold.ir import tile
from meshfold.ir.flow import Options
from meshfold.ir.lengths import Lengths
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.sharding import Collective
from meshfold.ir.storage import Storage
from meshfold.ir.tile import Kernel
from meshfold.machine.machine import Machine
from meshfold.machine.mesh import Mesh
from meshfold.plan import file
from meshfold.plan.arena import Arena, Life, peak_of
from meshfold.plan.memory import MemoryPlan
from meshfold.plan.plan import MeshPlan, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import round_up
from meshfold.search.bound import Bound, lower_bound
from meshfold.search.result import PlannedLaunch, Timing, energy_of, total_timing
from meshfold.simulator.timing.collectives import cycles_of, tiled_bytes

_MANY_LAUNCHES = 16
"""With fewer, each is searched in full."""

_OVERHEADS_OF_A_LAUNCH = 8
"""What even a small one takes, in units of its start and the gap before it."""

_STREAMED_TILES = 32
"""In each bank. A smaller weight has landed before its order could matter."""


class Choice(NamedTuple):
    tensors: str
    """A role or a pattern of names. The last choice is of them all together, and has no type."""
    type: str
    error: float
    """Of the results, relative to their size."""
    seconds_saved: float


class OnMesh(NamedTuple):
    mesh: Mesh
    plan: MeshPlan
    interleaved: Callable[[], "PlannedModule"]
    """Plans the whole again with its tensors dealt over all the chips, for a back end that has no collectives."""


@dataclass(frozen=True)
class PlannedModule:
    module: Module
    machine: Machine
    memory: MemoryPlan
    launches: tuple[PlannedLaunch, ...]
    choices: tuple[Choice, ...] = ()
    """Of storage types, if they were selected."""
    on_mesh: OnMesh | None = None
    """If tensors are placed by chip. The Module and the machine are then one chip's."""

    @property
    def plans(self) -> list[Plan]:
        plans = [launch.plan for launch in self.launches]
        return [replace(plans[0], mesh=self.on_mesh.plan), *plans[1:]] if self.on_mesh and plans else plans

    @property
    def timing(self) -> Timing:
        timing = total_timing(self.launches)
        if not self.on_mesh or not self.launches:
            return timing
        exchanging = math.ceil(sum(map(self.cycles_of, self.module.collectives)))
        added = exchanging + round(len(self.module.collectives) * self.machine.header.gap_cycles)
        return replace(
            timing,
            cycles=timing.cycles + added,
            seconds=timing.seconds + self.machine.seconds(added),
            model_cycles=timing.model_cycles + added,
            utilization=timing.utilization * timing.cycles / (timing.cycles + added),
            bottleneck="collectives" if added > timing.cycles else timing.bottleneck,
            plan=file.to_document(self.plans),
            collective_cycles=exchanging,
            joules_by_part=energy_of([launch.trace for launch in self.launches], self.machine, timing.cycles + added),
        )

    def cycles_of(self, collective: Collective) -> float:
        assert self.on_mesh
        return cycles_of(collective, self.module.variables[collective.source].tensor.dtype, self.on_mesh.mesh)

    def entry(self, name: str) -> "PlannedModule":
        own = (planned for launch, planned in self._pairs if launch.entry == name)
        return replace(self, module=self.module.entry(name), launches=tuple(own))

    def serving(self, lengths: Lengths) -> "PlannedModule":
        """With only the launches that are made for these lengths. One that is left out is at its maximum."""
        made = [pair for pair in self._pairs if pair[0].is_made_at(lengths)]
        module = replace(self.module, launches=[launch for launch, _ in made])
        return replace(self, module=module, launches=tuple(planned for _, planned in made))

    def at(self, lengths: Lengths) -> "PlannedModule":
        """The same launches, with numbers in place of their lengths. They are not timed again."""
        if not self.module.dims:
            return self
        serving, lengths = self.serving(lengths), {**self.module.dims, **lengths}
        distinct = {id(planned): planned for planned in serving.launches}
        bound = {key: planned.at(lengths) for key, planned in distinct.items()}
        launches = [replace(launch, kernel=bound[id(each)].problem.kernel) for launch, each in serving._pairs]
        module = replace(serving.module, launches=launches)
        return replace(self, module=module, launches=tuple(bound[id(planned)] for planned in serving.launches))

    @property
    def _pairs(self) -> list[tuple[Launch, PlannedLaunch]]:
        return list(zip(self.module.launches, self.launches, strict=True))

    def with_launches(self, launches: Sequence[PlannedLaunch]) -> "PlannedModule":
        """If some now start earlier, their results live longer. Raises Infeasible if another then lacks room."""
        if not any(planned.plan.beside for planned in launches):
            return self
        pairs = zip(self.module.launches, launches, strict=True)
        module = replace(self.module, launches=[replace(launch, beside=each.plan.beside) for launch, each in pairs])
        memory = plan_memory(module, self.memory.storage, self.memory.resident.sizes)
        # Like launches share one PlannedLaunch, and go on doing so. It leaves the most room that any of them must.
        foreign = Counter[int]()
        for number, planned in enumerate(launches):
            foreign[id(planned)] = max(foreign[id(planned)], memory.foreign_bytes(number, module.launches[number]))
        distinct = {id(planned): planned for planned in launches}
        moved = {key: planned.leaving_room(foreign[key]) for key, planned in distinct.items()}
        return replace(self, module=module, memory=memory, launches=tuple(moved[id(planned)] for planned in launches))

    def home_bytes(self) -> int:
        """The most of the home memory that is in use at once, with the padding of tiles and of banks."""
        home = self.machine.memory(self.machine.home)
        sizes: dict[str, int] = {}
        for launch, planned in self._pairs:
            for own, placement in planned.plan.tensors.items():
                if placement.memory == home.name:
                    nbytes = planned.problem.bytes_per_bank(own, placement) * self.machine.banks(self.machine.home)
                    sizes[launch.bound[own]] = max(nbytes, sizes.get(launch.bound[own], 0))
        for name in self.module.exchanged.keys() - sizes.keys():
            tensor = self.module.variables[name].tensor
            sizes[name] = tiled_bytes(tensor.shape, tensor.dtype, self.machine)
        lifetimes = self.module.lifetimes
        return peak_of({name: Life(nbytes, *lifetimes[name]) for name, nbytes in sizes.items()})


def stakes_in(module: Module, machine: Machine, options: Options, tune: bool) -> list[float]:
    """Each launch's `Steering.stake`. They are powers of two, so that like models find each other's cached plans.

    A model that is not tuned is wanted soon. Its launches' filling and draining then count as part of its time.
    """
    is_hurried = not tune and any(launch.labels for launch in module.launches)
    fixed = _OVERHEADS_OF_A_LAUNCH * (machine.header.start_cycles + machine.header.gap_cycles) if is_hurried else 0
    if machine.is_native or (len(module.launches) < _MANY_LAUNCHES and not fixed):
        return [0.0] * len(module.launches)
    counts = Counter(launch.kernel for launch in module.launches)
    least = {kernel: _bound(kernel, machine, options).cycles + fixed for kernel in counts}
    totals: defaultdict[str, float] = defaultdict(float)
    for launch in module.launches:
        totals[launch.entry] += least[launch.kernel] if launch.is_made_at({}) else 0
    usual = statistics.median(totals.values())  # A short entry is called along with the others.
    shares = (max(totals[launch.entry], usual, 1) / counts[launch.kernel] for launch in module.launches)
    return [2.0 ** math.floor(math.log2(share)) for share in shares]


@lru_cache(maxsize=512)
def _bound(kernel: Kernel, machine: Machine, options: Options) -> Bound:
    problem = Problem.of(kernel, machine, options)
    return lower_bound(problem, problem.default_placements)


def most_starved_first(module: Module, machine: Machine, options: Options) -> list[int]:
    """The launches' numbers, by their products for each byte of traffic. Of like ones, the fuller tiles go first."""

    @cache
    def intensity(kernel: Kernel) -> tuple[int, float]:
        bound, height = _bound(kernel, machine, options), machine.tile[0]
        stores = (op.access.data for op in kernel.accesses if isinstance(op, tile.StoreOp))
        rows = min(kernel.extents.get(access.layout[-2], 1) for access in stores)
        padded = bound.matrix_cycles * round_up(rows, height) / rows
        return round(math.log2(max(padded, 1) / max(bound.dram_cycles, 1))), -bound.products

    return sorted(range(len(module.launches)), key=lambda number: intensity(module.launches[number].kernel))


def streamed_weights(
    module: Module, machine: Machine, options: Options, seen: Sequence[Mapping[str, Storage]]
) -> set[str]:
    """The large weights that every launch reads in plain tiles of one shape. `seen` has each launch's storage."""
    shapes: defaultdict[str, set[object]] = defaultdict(set)
    unsuited = set()
    problems: dict[object, Problem] = {}
    for launch, storage in zip(module.launches, seen, strict=True):
        key = launch.kernel, tuple(storage.items())
        problem = problems.setdefault(key, Problem(launch.kernel, machine, options, given_storage=storage))
        for named in problem.accesses.values():
            own = named.access.tensor
            if (
                named.loops
                and problem.transfers.are_walked
                and problem.transfers.is_plain(named.access, named.is_store)
            ):
                shapes[launch.bound[own]].add(problem.padded_shape(own))
            else:
                unsuited.add(launch.bound[own])
    least = _STREAMED_TILES * machine.banks(machine.home) * math.prod(machine.tile)
    large = {name for name, tensor in module.having(Role.WEIGHT).items() if tensor.size >= least}
    return {name for name in large - unsuited if len(shapes[name]) == 1}


def plan_memory(module: Module, storage: Mapping[str, Storage], resident: Mapping[str, int]) -> MemoryPlan:
    """`resident` has the bytes that each temporary on chip takes of one memory."""
    lifetimes = module.lifetimes
    temporaries = {} if module.is_hosted else module.having(Role.TEMPORARY)
    lives = {name: Life(_bytes_as_array(tensor), *lifetimes[name]) for name, tensor in temporaries.items()}
    on_chip = {name: Life(resident[name], *lifetimes[name]) for name in temporaries if name in resident}
    return MemoryPlan(Arena(lives), Arena(on_chip), storage)


def _bytes_as_array(tensor: Tensor) -> int:
    """An array holds a block float's values in f32."""
    return (f32 if isinstance(tensor.dtype, BlockFloat) else tensor.dtype).nbytes(tensor.size)
