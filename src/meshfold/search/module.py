"""The decisions between a Module's launches, and the Module with all its launches planned."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshfold.dtypes import BlockFloat, Tensor, f32
from meshfold.ir.flow import Options
from meshfold.ir.lengths import Lengths, varies
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.storage import Storage
from meshfold.ir.tile import Kernel
from meshfold.machine.machine import Machine
from meshfold.plan.arena import Arena, Life, peak_of
from meshfold.plan.memory import MemoryPlan, storage_in
from meshfold.plan.problem import Problem
from meshfold.search.bound import lower_bound
from meshfold.search.result import PlannedLaunch

_MANY_LAUNCHES = 16
"""With fewer, each is searched in full."""
_RESIDENT_SHARE = 0.4
"""The most of each scratchpad that tensors between kernels may take from the kernels' own buffers."""


class Choice(NamedTuple):
    tensors: str
    """A role or a pattern of names. The last choice is of them all together, and has no type."""
    type: str
    error: float
    """Of the results, relative to their size."""
    seconds_saved: float


@dataclass(frozen=True)
class PlannedModule:
    module: Module
    machine: Machine
    memory: MemoryPlan
    launches: tuple[PlannedLaunch, ...]
    choices: tuple[Choice, ...] = ()
    """Of storage types, if they were selected."""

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

    def home_bytes(self) -> int:
        """The most of the home memory that is in use at once, with the padding of tiles and of banks."""
        home = self.machine.memory(self.machine.home)
        sizes: dict[str, int] = {}
        for launch, planned in zip(self.module.launches, self.launches, strict=True):
            for own, placement in planned.plan.tensors.items():
                if placement.memory == home.name:
                    nbytes = planned.problem.bytes_per_bank(own, placement) * self.machine.banks(self.machine.home)
                    sizes[launch.bound[own]] = max(nbytes, sizes.get(launch.bound[own], 0))
        lifetimes = self.module.lifetimes
        return peak_of({name: Life(nbytes, *lifetimes[name]) for name, nbytes in sizes.items()})


def stakes_in(module: Module, machine: Machine, options: Options) -> list[float]:
    """Each launch's `Steering.stake`. They are powers of two, so that like models find each other's cached plans."""
    if machine.is_native or len(module.launches) < _MANY_LAUNCHES:
        return [0.0] * len(module.launches)
    least = {kernel: _least_cycles(kernel, machine, options) for kernel in {x.kernel for x in module.launches}}
    totals: defaultdict[str, float] = defaultdict(float)
    for launch in module.launches:
        totals[launch.entry] += least[launch.kernel] * launch.is_made_at({})
    # A short entry is called along with the others.
    usual, counts = statistics.median(totals.values()), Counter(launch.kernel for launch in module.launches)
    shares = (max(totals[launch.entry], usual, 1) / counts[launch.kernel] for launch in module.launches)
    return [2.0 ** math.floor(math.log2(share)) for share in shares]


def _least_cycles(kernel: Kernel, machine: Machine, options: Options) -> float:
    problem = Problem.of(kernel, machine, options)
    return lower_bound(problem, problem.default_placements).cycles


def plan_memory(module: Module, machine: Machine, storage: Mapping[str, Storage], may_reside: bool) -> MemoryPlan:
    lifetimes = module.lifetimes
    temporaries = {} if module.is_hosted else module.having(Role.TEMPORARY)
    lives = {name: Life(_bytes_as_array(tensor), *lifetimes[name]) for name, tensor in temporaries.items()}
    shares = _shares(module, machine, storage, lives) if may_reside and _can_hold_tensors(machine) else {}
    room = machine.memory(machine.leaf).usable * _RESIDENT_SHARE
    return MemoryPlan(Arena(lives), _fitting(shares, room), storage)


def _bytes_as_array(tensor: Tensor) -> int:
    """An array holds a block float's values in f32."""
    return (f32 if isinstance(tensor.dtype, BlockFloat) else tensor.dtype).nbytes(tensor.size)


def _can_hold_tensors(machine: Machine) -> bool:
    """A resident tensor is interleaved, so every core must reach every other's scratchpad directly."""
    if machine.is_native or len(machine.staged) > 1:
        return False
    return machine.network(machine.leaf, 0).peers and machine.memory(machine.leaf).keeps_tensors


def _shares(
    module: Module, machine: Machine, storage: Mapping[str, Storage], lives: dict[str, Life]
) -> dict[str, Life]:
    """The same lives, with the bytes that each core would hold."""
    shares = {}
    for launch in module.launches:
        problem = Problem(launch.kernel, machine, Options(), given_storage=storage_in(launch, storage, machine))
        for own in launch.kernel.outputs:
            if launch.bound[own] in lives and not varies(problem.tensors[own].sizes):
                placement = replace(problem.default_placement(own), memory=machine.memory(machine.leaf).name)
                nbytes = problem.bytes_per_bank(own, placement)
                shares[launch.bound[own]] = lives[launch.bound[own]]._replace(nbytes=nbytes)
    return shares


def _fitting(lives: dict[str, Life], room: float) -> Arena:
    """Those that hold the most room for longest give way first."""
    kept = {name: life for name, life in lives.items() if life.nbytes <= room}
    while (arena := Arena(kept)).nbytes > room:
        overflowing = next(life for name, life in kept.items() if arena.end_of(name) > room)
        crowd = [name for name, life in kept.items() if life.overlaps(overflowing)]
        del kept[max(crowd, key=lambda name: kept[name].nbytes * (kept[name].last - kept[name].first))]
    return arena
