"""One kernel on a processor: its plan, its object code, and its time, each from the cache if it is there."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from meshfold.backends.cpu.executable import Executable, ObjectCode
from meshfold.backends.cpu.peak import multiply_adds_per_second
from meshfold.errors import Error, Infeasible
from meshfold.machine.host import lacking
from meshfold.plan import file
from meshfold.plan.pins import Pins
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search import cache
from meshfold.search.bound import lower_bound
from meshfold.search.cache import Ranked
from meshfold.search.native.tuning import Sample, finalists, measured_cycles, model_cycles, sample_of
from meshfold.search.result import PlannedLaunch, Timing
from meshfold.search.steering import Steering
from meshfold.simulator.timing.run import Trace
from meshfold.support.files import read_sealed, write_sealed

_CLEAR_LEAD = 1.01
"""A plan must beat the model's favourite by more than the clock's noise."""
_in_use: WeakValueDictionary[Path, ObjectCode] = WeakValueDictionary()
"""By its entry in the cache. Launches that come out alike share their code, even where there is no cache."""


def plan_natively(problem: Problem, pins: Pins, steering: Steering, advance: Callable[[float], None]) -> PlannedLaunch:
    machine = problem.machine
    layouts = set(map(steering.boundary.layout_of, steering.boundary.layouts))
    if steering.baseline or layouts - {"dram", "free"}:
        raise Error(f"{machine.name} has no baselines, and its tensors stay where they are. Leave those flags out.")
    can_run = not lacking(machine.processor.triple, machine.processor.features)
    sample = sample_of(problem) if steering.tune and can_run else None
    parts = sample.parts if sample else 0
    entry = cache.entry_for(problem, replace(steering, tune=bool(sample)))
    found = cache.load(entry) if steering.use_cache else None
    if found:
        with contextlib.suppress(Infeasible):  # The search replaces an entry that is not sound.
            return _launch(problem, found.ranked, _executable(problem, found.ranked[0].plan, use_cache=True), parts)
    if steering.replay:
        plans = [pins.impose(steering.replay)]
    else:
        plans = finalists(problem, pins, steering.constants, with_rivals=bool(sample))
    if sample:
        ranked, _held = _timed(sample, plans, steering.use_cache, advance)  # While its code is held, it is reused.
    else:
        ranked = [Ranked(plans[0], model_cycles(problem, plans[0]), "")]
    if steering.use_cache:
        cache.save(entry, cache.Found(ranked))
    return _launch(problem, ranked, _executable(problem, ranked[0].plan, steering.use_cache), parts)


def _timed(
    sample: Sample, plans: list[Plan], use_cache: bool, advance: Callable[[float], None]
) -> tuple[list[Ranked], list[Executable]]:
    """The plans by their times for all the parts, fastest first. The first of `plans` is the model's favourite."""
    problem, parts = sample
    executables = []
    for plan in plans:
        fitted = plan if parts == 1 else replace(plan, tensors=problem.default_placements)
        executables.append(_executable(problem, fitted, use_cache))
        advance(0.7 / len(plans))
    cycles = measured_cycles(problem, executables, advance)
    order = [number for number in range(len(plans)) if math.isfinite(cycles[number])]
    order.sort(key=lambda number: cycles[number] * (_CLEAR_LEAD if number else 1))
    return [Ranked(plans[number], cycles[number] * parts, "") for number in order], executables


def timed_natively(launch: PlannedLaunch) -> PlannedLaunch:
    """By the clock, if that is how it was timed before."""
    problem, executable = launch.problem, launch.executable
    is_measured = launch.timing.method == "measured" and launch.sampled_parts == 1
    assert executable
    if is_measured:
        (cycles,) = measured_cycles(problem, [executable], lambda share: None)
    else:
        cycles = model_cycles(problem, launch.plan)
    return _launch(problem, [Ranked(launch.plan, cycles, "")], executable, int(is_measured))


def _executable(problem: Problem, plan: Plan, use_cache: bool) -> Executable:
    return Executable.of(problem, plan, partial(_object_code, use_cache=use_cache))


def _object_code(problem: Problem, plan: Plan, use_cache: bool) -> ObjectCode:
    entry = cache.entry_for(problem, plan, kind="object")
    compiled = _in_use.get(entry)
    if not compiled and use_cache:
        stored = read_sealed(entry)
        compiled = ObjectCode.from_bytes(stored) if stored else None
    if not compiled:
        compiled = ObjectCode.build(problem, plan)
        if use_cache:
            with contextlib.suppress(Error):
                write_sealed(entry, compiled.to_bytes())
    _in_use[entry] = compiled
    return compiled


def _launch(problem: Problem, ranked: list[Ranked], executable: Executable, parts: int) -> PlannedLaunch:
    """One of so many `parts` was timed. With 0, none was."""
    machine, (plan, cycles, _) = problem.machine, ranked[0]
    bound = lower_bound(problem, plan.tensors)
    if parts:
        # The clock that a core really runs at is rarely the one that its system reports.
        assumed = math.prod(machine.matrix.shape) / machine.matrix.cycles["default"] / machine.seconds(1)
        bound = bound._replace(matrix_cycles=bound.matrix_cycles * assumed / multiply_adds_per_second())
    streaming = bound.dram_cycles / machine.memory(machine.home).efficiency
    # Tensors that stay in the caches move faster than the memory could stream them.
    loads = {"matrix": bound.matrix_cycles / cycles, "vector": 0.0, "dram": min(streaming / cycles, 1)}
    busiest = max(loads, key=loads.__getitem__)
    timing = Timing(
        cycles=math.ceil(cycles),
        seconds=machine.seconds(cycles),
        bound_cycles=math.ceil(bound.cycles),
        model_cycles=round(model_cycles(problem, plan)),
        utilization=loads["matrix"],
        dram_bytes=bound.dram_bytes,
        scratchpad_bytes=executable.needs.workspace_bytes,
        bottleneck=busiest if loads[busiest] >= 0.5 else "vector",
        plan=file.to_document([plan]),
        method="measured" if parts else "estimated",
    )
    trace = Trace(cycles, cycles, bound.dram_bytes, loads | {"noc": 0.0}, {}, 0)
    return PlannedLaunch(problem, plan, trace, timing, tuple(ranked[1:]), executable, sampled_parts=max(parts, 1))
