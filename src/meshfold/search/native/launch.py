"""One kernel on a processor: its plan, its object code, and its time, each from the cache if it is there."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path

from meshfold.backends.cpu.executable import Executable
from meshfold.backends.cpu.peak import multiply_adds_per_second
from meshfold.errors import Error
from meshfold.files import write_atomically
from meshfold.lowering.pipeline import lower
from meshfold.machine.host import lacking
from meshfold.plan import file
from meshfold.plan.pins import Pins
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search import cache
from meshfold.search.bound import lower_bound
from meshfold.search.cache import Ranked
from meshfold.search.launch import Launch, Steering, Timing
from meshfold.search.native.tuning import finalists, measured_cycles, model_cycles
from meshfold.simulator.timing.run import Trace

_CLEAR_LEAD = 1.01
"""A plan must beat the model's favourite by more than the clock's noise."""


def plan_natively(problem: Problem, pins: Pins, steering: Steering, advance: Callable[[float], None]) -> Launch:
    machine = problem.machine
    if steering.baseline or set(steering.boundary.layouts.values()) - {"dram", "free"}:
        raise Error(f"{machine.name} has no baselines, and its tensors stay where they are. Leave those flags out.")
    tune = steering.tune and not lacking(machine.processor.triple, machine.processor.features)
    entry = cache.entry_for(problem, sorted(pins.values.items()), steering.replay, tune, sorted(steering.constants))
    ranked = cache.load(entry) if steering.use_cache else None
    executable = _stored(problem, ranked[0].plan) if ranked else None
    if not ranked or not executable:
        plans = [pins.impose(steering.replay)] if steering.replay else finalists(problem, pins, steering.constants)
        ranked, executable = _contest(problem, plans, tune, advance)
        if steering.use_cache:
            cache.save(entry, ranked)
            with contextlib.suppress(Error):
                write_atomically(_object_file(problem, ranked[0].plan), executable.to_bytes())
    return _launch(problem, ranked, executable, tune)


def _object_file(problem: Problem, plan: Plan) -> Path:
    return cache.entry_for(problem, file.to_json([plan]), kind="object")


def _stored(problem: Problem, plan: Plan) -> Executable | None:
    try:
        return Executable.from_bytes(problem, _object_file(problem, plan).read_bytes())
    except OSError:
        return None


def _contest(
    problem: Problem, plans: list[Plan], tune: bool, advance: Callable[[float], None]
) -> tuple[list[Ranked], Executable]:
    executables = []
    for plan in plans if tune else plans[:1]:
        executables.append(Executable.build(problem, plan))
        advance(0.7 / len(plans))
    cycles = measured_cycles(problem, executables, advance) if tune else [model_cycles(problem, plan) for plan in plans]
    order = (
        sorted(range(len(plans)), key=lambda n: cycles[n] * (_CLEAR_LEAD if n else 1)) if tune else range(len(plans))
    )
    return [Ranked(plans[n], cycles[n], "") for n in order], executables[order[0]]


def _launch(problem: Problem, ranked: list[Ranked], executable: Executable, is_measured: bool) -> Launch:
    machine, (plan, cycles, _) = problem.machine, ranked[0]
    bound = lower_bound(problem, plan.tensors)
    if is_measured:
        # The clock that a core really runs at is rarely the one that its system reports.
        assumed = math.prod(machine.matrix.shape) / machine.matrix.cycles["default"] / machine.seconds(1)
        bound = bound._replace(matrix_cycles=bound.matrix_cycles * assumed / multiply_adds_per_second())
    streaming = bound.dram_cycles / machine.memory(machine.home).efficiency
    loads = {"matrix": min(bound.matrix_cycles / cycles, 1), "vector": 0.0, "dram": min(streaming / cycles, 1)}
    busiest = max(loads, key=loads.__getitem__)
    timing = Timing(
        cycles=math.ceil(cycles),
        seconds=machine.seconds(cycles),
        bound_cycles=math.ceil(min(bound.cycles, cycles)),
        model_cycles=round(model_cycles(problem, plan)),
        utilization=loads["matrix"],
        dram_bytes=bound.dram_bytes,
        scratchpad_bytes=executable.needs.workspace_bytes,
        bottleneck=busiest if loads[busiest] >= 0.5 else "vector",
        plan=file.to_document([plan]),
        method="measured" if is_measured else "estimated",
    )
    trace = Trace(cycles, cycles, bound.dram_bytes, loads | {"noc": 0.0}, {}, 0)
    return Launch(problem, plan, lower(problem, plan), trace, timing, tuple(ranked[1:]), executable)
