"""Runs a Module's launches in order, and checks that what lies in the scratchpads between them is left alone."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from meshfold.dtypes import Array
from meshfold.errors import Fault
from meshfold.ir.flow import Program
from meshfold.ir.module import Launch, Module
from meshfold.ir.sharding import Sizes
from meshfold.machine.machine import Machine
from meshfold.plan.memory import MemoryPlan
from meshfold.simulator.values.mesh import Chips, exchange


def run_module(
    module: Module,
    memory: MemoryPlan,
    machine: Machine,
    programs: Sequence[Program],
    chips: Chips,
    run_launch: Callable[[int, Mapping[str, Array]], None],
    sizes: Sizes = (),
    seed: int = 0,
) -> None:
    """Each of the `chips` has every variable. `programs` has each launch's, or none on a machine without scratchpads.

    `seed` chooses the order in which the chips run, and add up their sums.
    """
    scratchpads, order = _Scratchpads(memory, machine), random.Random(seed)

    def run_collectives(after: int) -> None:
        for each in module.collectives_after.get(after, ()):
            exchange(each, module.variables[each.source].tensor.dtype, sizes, chips, order)

    run_collectives(-1)
    for number in chain.from_iterable(module.groups.values()):
        launch = module.launches[number]
        if programs:
            scratchpads.enter(number, launch, programs[number])
        for arrays in order.sample(list(chips.values()), len(chips)):
            run_launch(number, {own: launch.seen(own, arrays[name]) for own, name in launch.bound.items()})
        run_collectives(number)


class _Scratchpads:
    """All cores have a resident tensor's pages at the same addresses, so one map serves them all."""

    def __init__(self, memory: MemoryPlan, machine: Machine) -> None:
        self.arena, self.level = memory.resident, machine.holder
        self.base = machine.memory(machine.holder or machine.leaf).reserved
        self.intact: set[str] = set()
        self.overwritten_by: dict[str, str] = {}

    def enter(self, number: int, launch: Launch, program: Program) -> None:
        resident = {own: launch.bound[own] for own, home in program.homes.items() if home.level == self.level}
        resident = {own: name for own, name in resident.items() if name in self.arena.offsets}
        for buffer in program.buffers.values():
            if buffer.level == self.level and not buffer.shard:
                start = buffer.address - self.base
                self._overwrite(start, start + buffer.nbytes, f"the buffer {buffer.name} of launch {number}")
        for own in set(launch.kernel.outputs).intersection(resident):
            name = resident[own]
            self._overwrite(self.arena.offsets[name], self.arena.end_of(name), name)
            self.intact.add(name)
            self.overwritten_by.pop(name, None)
        # A launch's buffers and results are written while it still reads, so those have counted already.
        for name in resident.values():
            if name in self.overwritten_by:
                raise Fault(f"launch {number} reads {name}, which {self.overwritten_by[name]} has overwritten.")

    def _overwrite(self, start: int, end: int, culprit: str) -> None:
        for name in list(self.intact):
            if start < self.arena.end_of(name) and self.arena.offsets[name] < end:
                self.intact.remove(name)
                self.overwritten_by[name] = culprit
