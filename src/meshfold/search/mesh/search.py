"""From a Module to the one that each chip runs, or to a refusal if the chips cannot hold it."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from meshfold.dtypes import DType
from meshfold.errors import Error
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.parts import Indivisible
from meshfold.ir.sharding import Sizes, spelled
from meshfold.ir.stages import pipelined
from meshfold.ir.tile import Kernel
from meshfold.machine.mesh import Mesh
from meshfold.plan.arena import Life, peak_of
from meshfold.plan.plan import MeshPlan
from meshfold.plan.problem import Problem
from meshfold.search.mesh.building import chips_module
from meshfold.search.mesh.choice import Choice, Chooser
from meshfold.search.mesh.padding import paddings
from meshfold.search.mesh.pins import MeshPins
from meshfold.search.mesh.routes import NEVER, Router
from meshfold.search.mesh.ways import Ways, rough_cycles
from meshfold.simulator.timing.collectives import tiled_bytes

_SCARCITIES = 0, 4, 64, 1e4
"""What memory is priced at, until the Module fits."""
_MICROBATCHES_A_STAGE = 4
_MOST_CHIPS = 1024
"""In a mesh that a refusal suggests."""
_LONGEST_LINE = 8


class Shared(NamedTuple):
    module: Module
    """Each chip's."""
    plan: MeshPlan
    cycles: float
    """Roughly."""
    nbytes: int
    """The most of a chip's memory that is in use at once."""


@dataclass(frozen=True)
class MeshSearch:
    mesh: Mesh
    accumulator: DType
    problem_of: Callable[[Kernel, str], Problem]
    fidelity_of: Callable[[Module, Launch], str]
    given: MeshPlan
    is_replay: bool
    placed: Collection[str]
    """The variables that the user wants elsewhere than in tiles in DRAM."""

    @property
    def room(self) -> int:
        return self.mesh.chip.memory(self.mesh.chip.home).usable

    def best(self, module: Module) -> Shared:
        """The quickest that fits, or else the smallest."""
        stages, microbatches = self.given.stages, self.given.microbatches
        if (stages, microbatches) != (1, 1):
            return self._pinned_pipeline(module, stages, microbatches)
        rivals = list(self._padded(module))
        try:
            shared, is_short_of_memory = self._first_that_fits(module)
        except Error:
            if not rivals:
                raise
        else:
            rivals.insert(0, shared)
            # With room for the weights on every chip, to split the batch would beat any pipeline.
            if is_short_of_memory and self.given == MeshPlan() and not self.is_replay:
                rivals += self._pipelines(module)
        return min(rivals, key=lambda each: (max(each.nbytes, self.room), each.cycles))

    def _padded(self, module: Module) -> Iterator[Shared]:
        for padded in paddings(module, self.mesh.sizes, self.mesh.chip.tile[0]):
            with suppress(Error):  # The splits that are given need another padding.
                shared, _ = self._first_that_fits(padded)
                yield shared._replace(module=_cropped(shared.module, module))

    def _first_that_fits(self, module: Module) -> tuple[Shared, bool]:
        """And whether the quickest of all does not."""
        for tried, shared in enumerate(self._ever_smaller(module)):
            if shared.nbytes <= self.room:
                return shared, tried > 0
        return shared, True

    def _pipelines(self, module: Module) -> Iterator[Shared]:
        for stages in sorted(set(self.mesh.sizes)):
            with suppress(Error):
                yield self._pipeline(module, stages, _usual_microbatches(module, stages))

    def _pinned_pipeline(self, module: Module, stages: int, microbatches: int) -> Shared:
        if stages not in self.mesh.sizes:
            sizes = " or ".join(map(str, sorted(set(self.mesh.sizes))))
            raise Error(f"mesh.stages is {stages}, and a pipeline takes a whole line of chips. Use {sizes}.")
        return self._pipeline(module, stages, microbatches if microbatches > 1 else _usual_microbatches(module, stages))

    def _pipeline(self, module: Module, stages: int, microbatches: int) -> Shared:
        try:
            staged = pipelined(module, stages, microbatches)
        except Indivisible as obstacle:
            raise Error(
                f"there is no pipeline of {stages} stages for {microbatches} microbatches: {obstacle.reason}. "
                "Leave out mesh.stages and mesh.microbatches."
            ) from None
        shared, _ = self._first_that_fits(staged)
        return shared._replace(plan=replace(shared.plan, stages=stages, microbatches=microbatches))

    def that_would_hold(self, module: Module, nbytes: int) -> Sizes | None:
        """The first of ever larger meshes. `nbytes` is what a chip of this one would need."""
        for sizes in _larger_meshes(self.mesh.count):
            larger = replace(self, mesh=replace(self.mesh, sizes=sizes), given=MeshPlan(), is_replay=False)
            could_hold = nbytes * self.mesh.count / math.prod(sizes) <= self.room * 2
            if could_hold and next(larger._ever_smaller(module, _SCARCITIES[-1:])).nbytes <= self.room:
                return sizes
        return None

    def _ever_smaller(self, module: Module, scarcities: tuple[float, ...] = _SCARCITIES) -> Iterator[Shared]:
        fidelities = [self.fidelity_of(module, launch) for launch in module.launches]
        timed = cache(lambda kernel, fidelity: rough_cycles(self.problem_of(kernel, fidelity)))

        def cycles_of(number: int, kernel: Kernel) -> float:
            return timed(kernel, fidelities[number])

        sizes, router = self.mesh.sizes, Router(self.mesh)
        pins = MeshPins(module, sizes, self.given, self.is_replay)
        chooser = Chooser(module, Ways(sizes, self.accumulator), router, pins, cycles_of)
        entries = _most_starved_first(module, cycles_of)
        for scarcity in scarcities:
            choice = chooser.choose(entries, scarcity)
            if choice.cycles >= NEVER:
                raise Error(
                    f"the splits that are given do not go together: {chooser.conflict_in(choice)}. Leave one out."
                )
            local = chips_module(module, choice, router, self.placed)
            yield Shared(local, _recorded(module, choice, sizes), choice.cycles, self._bytes_in_use(local))

    def _bytes_in_use(self, module: Module) -> int:
        tensors, lifetimes = module.tensors, module.lifetimes
        sizes = {name: tiled_bytes(tensors[name].shape, tensors[name].dtype, self.mesh.chip) for name in lifetimes}
        return peak_of({name: Life(nbytes, *lifetimes[name]) for name, nbytes in sizes.items()})


def _usual_microbatches(module: Module, stages: int) -> int:
    """With more, the stages idle less as the pipeline fills and drains, and read their weights more often."""
    batch = next((tensor.shape[0] for tensor in module.having(Role.INPUT).values() if tensor.shape), 1)
    return max((count for count in range(2, _MICROBATCHES_A_STAGE * stages + 1) if batch % count == 0), default=2)


def _most_starved_first(module: Module, cycles_of: Callable[[int, Kernel], float]) -> list[str]:
    """The entries, by their time for each byte that they own."""
    owned = module.having(Role.WEIGHT, Role.STATE)
    cycles: dict[str, float] = {}
    nbytes: dict[str, int] = {}
    for number, launch in enumerate(module.launches):
        own = (owned[name] for name in launch.bound.values() if name in owned)
        cycles[launch.entry] = cycles.get(launch.entry, 0) + cycles_of(number, launch.kernel)
        nbytes[launch.entry] = nbytes.get(launch.entry, 1) + sum(x.dtype.nbytes(x.size) for x in own)
    return sorted(cycles, key=lambda entry: cycles[entry] / nbytes[entry])


def _recorded(module: Module, choice: Choice, sizes: Sizes) -> MeshPlan:
    passed, homes = module.having(Role.INPUT, Role.OUTPUT), choice.homes
    return MeshPlan(
        {str(number): str(way) for number, way in enumerate(choice.ways) if way.is_split},
        {name: spelled(homes[name], tensor.sizes, sizes) for name, tensor in passed.items() if any(homes[name])},
    )


def _cropped(local: Module, whole: Module) -> Module:
    """For the shards of a Module that was padded."""
    padded = local.interface.tensors
    shares = {name: share._replace(padded=padded[share.whole].shape) for name, share in local.shares.items()}
    return replace(local, whole=whole, shares=shares)


def _larger_meshes(chips: int) -> Iterator[Sizes]:
    """Powers of two. Each is one line while that is short, and then as square as it can be."""
    for power in range(chips.bit_length(), _MOST_CHIPS.bit_length()):
        across = min(2**power, max(_LONGEST_LINE, 2 ** -(-power // 2)))
        yield (across, 2**power // across) if 2**power > across else (across,)
