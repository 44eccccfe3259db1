"""A measured row as Programs, which can be timed again on a machine with other constants."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from meshfold.calibration.rows import Row, Unrebuildable
from meshfold.ir.flow import Program
from meshfold.lowering.pipeline import lower
from meshfold.machine.load import load_machine
from meshfold.machine.machine import Machine
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Tiling
from meshfold.search.baselines.ttnn_matmul import is_tensix_chip
from meshfold.search.sampling import sampled_trace
from meshfold.search.search import is_long
from meshfold.simulator.timing.run import Trace, run_timing

Changes = Mapping[str, Any]
"""To a machine file, by dotted keys. The values can be hashed."""
_BOARD_BANKS = {"p100": 7, "p100a": 7}
"""The boards that have fewer than their chip."""
_BOARD_CORES = 11, 10
"""Of those boards, for a row that gives no grid."""


class Run(NamedTuple):
    program: Program
    planned: tuple[Problem, Plan] | None = None
    """With these, a long run can be sampled, and its tables are known."""

    @staticmethod
    def of(problem: Problem, plan: Plan) -> "Run":
        return Run(lower(problem, plan), (problem, plan))

    def trace(self, machine: Machine, may_sample: bool) -> Trace:
        if not self.planned:
            return run_timing(self.program, machine)
        problem, plan = self.planned
        if may_sample and is_long(problem) and not problem.integers:
            sample = sampled_trace(Tiling(replace(problem, machine=machine), plan.levels), self.program)
            if sample:
                return sample
        return run_timing(self.program, machine, problem.integers)


@dataclass(frozen=True)
class Replay:
    runs: Sequence[Run]
    setup: Changes = field(default_factory=dict)
    """What makes the machine the part that the row was measured on."""
    reading: Callable[[Trace], float] = lambda trace: trace.cycles
    """What the row's time is of, in cycles."""
    gaps: int = 0
    """How many gaps between launches that takes in."""

    def simulate(self, target: str, constants: Changes, may_sample: bool = True) -> tuple[float, list[Trace]]:
        """Its cycles, and each run's trace."""
        machine = machine_with(target, {**constants, **self.setup})
        traces = [run.trace(machine, may_sample) for run in self.runs]
        return sum(map(self.reading, traces)) + self.gaps * machine.header.gap_cycles, traces

    def microseconds(self, target: str, cycles: float) -> float:
        return machine_with(target, self.setup).seconds(cycles) * 1e6


def machine_with(target: str, changes: Changes) -> Machine:
    return _loaded(target, tuple(changes.items()))


@lru_cache(maxsize=256)
def _loaded(target: str, changes: tuple[tuple[str, Any], ...]) -> Machine:
    return load_machine(target, dict(changes))


def require_tensix(row: Row, machine: Machine) -> None:
    if not is_tensix_chip(machine):
        raise Unrebuildable(f"{row}: its program is for one chip of Tensix cores, which {machine.name} is not.")


def part_of(target: str, row: Row, grid: tuple[int, ...] = ()) -> dict[str, Any]:
    """The changes for a row's board, its clock and its grid of cores."""
    machine = machine_with(target, {})
    chip, changes = machine.parent(machine.leaf), dict[str, Any]()
    if banks := _BOARD_BANKS.get(row.word("board") or row.word("chip").rpartition("_")[2]):
        grid = grid or _BOARD_CORES
        changes[f"{chip}.memory.banks"] = machine.memory(chip).banks[:banks]
        networks = machine.levels[chip].networks.items()
        changes |= {f"{chip}.networks.{name}.banks": each.banks[:banks] for name, each in networks if each.banks}
    if grid:
        array = machine.array(machine.leaf)
        if grid[0] > max(len(array.columns), array.shape[0]) or grid[1] > max(len(array.rows), array.shape[1]):
            raise Unrebuildable(f"{row}: it is for {grid[0]}x{grid[1]} cores, which {machine.name} does not have.")
        changes[f"{chip}.array.shape"] = grid
        if grid[0] > len(array.columns) - len(array.disabled_columns):  # A part with none disabled.
            changes[f"{chip}.array.disabled_columns"] = ()
        if grid[1] > len(array.rows) - len(array.disabled_rows):
            changes[f"{chip}.array.disabled_rows"] = ()
    return changes | ({"clock_ghz": row.number("clock_ghz")} if row["clock_ghz"] else {})
