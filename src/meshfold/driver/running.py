"""Computes values: natively on a processor, and otherwise on the simulator."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.module import Role
from meshfold.search.module import PlannedModule
from meshfold.search.result import PlannedLaunch
from meshfold.simulator.values.module import run_module
from meshfold.simulator.values.run import run_values
from meshfold.support.forking import ForkSafeLock, cached_property

if TYPE_CHECKING:
    from meshfold.backends.cpu.executable import Schedule

Execute = Callable[[PlannedLaunch, Mapping[str, Array]], None]


def execute(
    launch: PlannedLaunch,
    tensors: Mapping[str, Array],
    seed: int = 0,
    advance: Callable[[float], None] = lambda share: None,
) -> None:
    if launch.executable:
        launch.executable.run(tensors)
    else:
        run_values(launch.program, launch.problem.machine, tensors, seed, advance)


class Runner:
    """A Module, bound once to its weights and to one arena. Calls take turns, as they share that."""

    def __init__(self, planned: PlannedModule) -> None:
        self.planned, self.module = planned, planned.module
        self.outputs = self.module.having(Role.OUTPUT)
        self._lock = ForkSafeLock()

    def run(self, given: Mapping[str, Array], each_launch: Execute | None = None) -> list[Array]:
        """The results, for inputs and state that are known to fit."""
        variables = self.module.variables
        own = {name: np.require(array, variables[name].tensor.dtype.numpy, ["C"]) for name, array in given.items()}
        own |= {name: np.empty(tensor.shape, tensor.dtype.numpy) for name, tensor in self.outputs.items()}
        with self._lock:
            if self.planned.machine.is_native and not each_launch:
                self._run_natively(own)
            else:
                self._run_in_turn(self._lasting | own, each_launch or execute)
        results, fresh = [], set(self.outputs)
        for name, shape in self.module.results:
            array = own[name] if name in own else self._lasting[name]
            results.append((array if name in fresh else array.copy()).reshape(shape))
            fresh.discard(name)
        return results

    def _run_in_turn(self, arrays: Mapping[str, Array], each_launch: Execute) -> None:
        launches = self.planned.launches

        def launch(number: int, tensors: Mapping[str, Array]) -> None:
            each_launch(launches[number], tensors)

        programs = [] if self.planned.machine.is_native else [each.program for each in launches]
        run_module(self.module, self.planned.memory, self.planned.machine, programs, arrays, launch)

    def _run_natively(self, own: Mapping[str, Array]) -> None:
        schedule = self._schedule
        for launch, slot, name in self._changing:
            schedule.bind(launch, slot, own[name])
        if self._packs_what_changes:
            schedule.run_packing_each()
        else:
            schedule.run()

    @cached_property
    def _lasting(self) -> dict[str, Array]:
        """What stays from call to call: the arena's tensors, and the weights."""
        from meshfold.backends.cpu.pool import aligned_bytes

        arena, arrays = self.planned.memory.arena, {}
        memory = aligned_bytes(max(arena.nbytes, 1))
        for name, variable in self.module.variables.items():
            tensor = variable.tensor
            if variable.role is Role.TEMPORARY:
                arrays[name] = np.ndarray(tensor.shape, tensor.dtype.numpy, memory, arena.offsets[name])
            elif variable.role is Role.WEIGHT and variable.value:
                arrays[name] = np.require(variable.value(), requirements=["C", "A"])
        return arrays

    @cached_property
    def _schedule(self) -> "Schedule":
        from meshfold.backends.cpu.executable import Schedule

        # These stand in until the first call. They are never touched, so they take no memory.
        blanks = {name: np.empty(tensor.shape, tensor.dtype.numpy) for name, tensor in self.module.tensors.items()}
        arrays = blanks | self._lasting
        return Schedule(
            (planned.executable, {own: arrays[name] for own, name in launch.bound.items()})
            for launch, planned in zip(self.module.launches, self.planned.launches, strict=True)
            if planned.executable
        )

    @cached_property
    def _changing(self) -> list[tuple[int, int, str]]:
        """Each launch and slot at which the schedule holds the address of a variable that differs by call."""
        return [
            (number, slot, launch.bound[own])
            for number, launch in enumerate(self.module.launches)
            for slot, own in enumerate(launch.kernel.tensors)
            if launch.bound[own] not in self._lasting
        ]

    @cached_property
    def _packs_what_changes(self) -> bool:
        """The search packs only weights ahead of time, but a pin or a stored plan may pack anything."""
        for launch, planned in zip(self.module.launches, self.planned.launches, strict=True):
            for access, move in planned.plan.levels[self.planned.machine.leaf].moves.items():
                name = launch.bound[planned.problem.accesses[access].access.tensor]
                if move.pack == "once" and self.module.variables[name].role is not Role.WEIGHT:
                    return True
        return False
