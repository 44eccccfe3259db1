"""One kernel, planned: its Plan, its Program, and how long that takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from meshfold.dtypes import Array
from meshfold.errors import Error, unknown
from meshfold.ir.flow import Program
from meshfold.plan import file
from meshfold.plan.pins import Pins
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search import cache
from meshfold.search.baselines import BASELINES
from meshfold.search.bound import lower_bound
from meshfold.search.cache import Ranked
from meshfold.search.placements import Boundary
from meshfold.search.search import Trial, search, time_plan
from meshfold.simulator.timing.run import Trace, run_timing

if TYPE_CHECKING:
    from meshfold.backends.cpu.executable import Executable


@dataclass(frozen=True)
class Timing:
    """With several launches the figures are totals, and `kernels` has each one's."""

    cycles: int
    seconds: float
    bound_cycles: int
    model_cycles: int
    utilization: float
    dram_bytes: int
    scratchpad_bytes: int
    bottleneck: str
    plan: dict[str, Any] = field(repr=False)
    kernels: tuple["Timing", ...] = field(default=(), repr=False)
    method: str = "simulated"
    """On a processor, `measured`, or `estimated` by the model alone."""

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if name != "kernels"}
        return fields | ({"kernels": [each.as_json() for each in self.kernels]} if self.kernels else {})


@dataclass(frozen=True)
class Launch:
    problem: Problem
    plan: Plan
    program: Program = field(repr=False)
    trace: Trace = field(repr=False)
    timing: Timing
    runners_up: tuple[Ranked, ...] = field(repr=False)
    executable: "Executable | None" = field(default=None, repr=False)
    """On a processor, the object code."""


@dataclass(frozen=True)
class Steering:
    pins: Mapping[str, Any]
    boundary: Boundary
    replay: Plan | None
    baseline: str
    use_cache: bool
    tune: bool = True
    """Whether the best few plans are timed or simulated, to choose between them."""
    constants: tuple[str, ...] = ()
    """The tensors that a processor may pack ahead of time."""


def plan_launch(problem: Problem, steering: Steering, advance: Callable[[float], None]) -> Launch:
    pins = Pins(problem, steering.pins)
    if problem.machine.is_native:
        from meshfold.search.native.launch import plan_natively

        return plan_natively(problem, pins, steering, advance)
    if steering.replay:
        return _launch(problem, time_plan(problem, pins.impose(steering.replay)), [])
    if steering.baseline:
        if steering.baseline not in BASELINES:
            raise unknown("baseline", steering.baseline, BASELINES)
        plan = BASELINES[steering.baseline](problem, steering.boundary)
        return _launch(problem, time_plan(problem, pins.impose(plan)), [])
    entry = cache.entry_for(
        problem, sorted(pins.values.items()), sorted(steering.boundary.layouts.items()), steering.tune
    )
    if steering.use_cache and (known := cache.load(entry)):
        try:
            return _launch(problem, time_plan(problem, known[0].plan), known[1:])
        except Error:
            pass  # A damaged entry, which the search replaces.
    trials = search(problem, pins, steering.boundary, advance, steering.tune)
    ranked = [Ranked(trial.plan, trial.trace.cycles, trial.trace.bottleneck) for trial in trials]
    if steering.use_cache:
        cache.save(entry, ranked)
    return _launch(problem, trials[0], ranked[1:])


def with_integers(launch: Launch, tensors: Mapping[str, Array]) -> Launch:
    """The same plan, timed on the integers that its bounds and addresses look up instead of on the worst case."""
    problem, tables = launch.problem, launch.problem.kernel.tables
    if not tables or not tables <= tensors.keys() or problem.machine.is_native:
        return launch
    problem = replace(problem, integers={name: tensors[name].copy() for name in tables})
    trace = run_timing(launch.program, problem.machine, problem.integers)
    return _launch(problem, Trial(launch.plan, launch.program, trace, launch.timing.model_cycles), [])


def _launch(problem: Problem, trial: Trial, runners_up: Sequence[Ranked]) -> Launch:
    machine, bound, cycles = problem.machine, lower_bound(problem, trial.plan.tensors), math.ceil(trial.trace.cycles)
    buffers = [buffer for buffer in trial.program.buffers.values() if buffer.level == machine.leaf]
    timing = Timing(
        cycles=cycles,
        seconds=machine.seconds(cycles),
        bound_cycles=math.ceil(bound.cycles),
        model_cycles=round(trial.model_cycles),
        utilization=bound.matrix_cycles / cycles,
        dram_bytes=trial.trace.dram_bytes,
        scratchpad_bytes=max(buffer.address + buffer.nbytes for buffer in buffers)
        - machine.memory(machine.leaf).reserved,
        bottleneck=trial.trace.bottleneck,
        plan=file.to_document([trial.plan]),
    )
    return Launch(problem, trial.plan, trial.program, trial.trace, timing, tuple(runners_up))


def total_timing(launches: Sequence[Launch]) -> Timing:
    parts = tuple(launch.timing for launch in launches)
    if not parts:
        return Timing(0, 0.0, 0, 0, 0.0, 0, 0, "latency", file.to_document([]))
    if len(parts) == 1:
        return parts[0]
    cycles = sum(part.cycles for part in parts)
    return Timing(
        cycles=cycles,
        seconds=sum(part.seconds for part in parts),
        bound_cycles=sum(part.bound_cycles for part in parts),
        model_cycles=sum(part.model_cycles for part in parts),
        utilization=sum(part.utilization * part.cycles for part in parts) / cycles,
        dram_bytes=sum(part.dram_bytes for part in parts),
        scratchpad_bytes=max(part.scratchpad_bytes for part in parts),
        bottleneck=max(parts, key=lambda part: part.cycles).bottleneck,
        plan=file.to_document([launch.plan for launch in launches]),
        kernels=parts,
        method=parts[0].method,
    )
