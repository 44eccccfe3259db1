"""Plans one kernel: by replaying a plan, by a baseline's rule, from the cache, or by a search."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from meshfold.dtypes import Array
from meshfold.errors import Infeasible, unknown
from meshfold.lowering.pipeline import lower
from meshfold.plan import file
from meshfold.plan.pins import Pins
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search import cache
from meshfold.search.baselines import BASELINES
from meshfold.search.bound import lower_bound
from meshfold.search.cache import Ranked
from meshfold.search.contest import CanEmit, any_program
from meshfold.search.result import PlannedLaunch, Timing, energy_of
from meshfold.search.search import model_cycles, search, time_plan
from meshfold.search.steering import Steering
from meshfold.search.trial import Trial, score_of
from meshfold.simulator.timing.run import run_timing


def plan_kernel(
    problem: Problem, steering: Steering, advance: Callable[[float], None], can_emit: CanEmit = any_program
) -> PlannedLaunch:
    pins = Pins(problem, steering.pins)
    if problem.machine.is_native:
        from meshfold.search.native.kernel import plan_natively  # It loads LLVM.

        return plan_natively(problem, pins, steering, advance)
    given = steering.replay or _baseline(problem, steering)
    if given:
        return _launch(problem, time_plan(problem, pins.impose(given)), [])

    entry = cache.entry_for(problem, steering)
    known = cache.load(entry) if steering.use_cache else None
    if known and known.trace:
        winner, *runners_up = known.ranked
        with suppress(Infeasible):  # The search replaces an entry that is not sound.
            return _launch(problem, Trial(winner.plan, lower(problem, winner.plan), known.trace), runners_up)

    trials = _searched(problem, pins, steering, advance, can_emit)
    ranked = [Ranked(trial.plan, trial.trace.cycles, trial.trace.bottleneck) for trial in trials]
    if steering.use_cache:
        cache.save(entry, cache.Found(ranked, trials[0].trace))
    return _launch(problem, trials[0], ranked[1:])


def _searched(
    problem: Problem, pins: Pins, steering: Steering, advance: Callable[[float], None], can_emit: CanEmit
) -> list[Trial]:
    """Best first. Static power often makes the fastest plan the most frugal too, so it competes for any objective."""
    asked = pins, steering.boundary, advance, steering.tune, can_emit, steering.stake, steering.hints
    trials = search(problem, *asked)
    if problem.objective == "time":
        return trials
    fastest = search(replace(problem, objective="time"), *asked)[0]
    trials = [trial for trial in trials if trial.plan != fastest.plan]
    better = sum(score_of(problem, trial) < score_of(problem, fastest) for trial in trials)
    return [*trials[:better], fastest, *trials[better:]]


def _baseline(problem: Problem, steering: Steering) -> Plan | None:
    if not steering.baseline:
        return None
    if steering.baseline not in BASELINES:
        raise unknown("baseline", steering.baseline, BASELINES)
    return BASELINES[steering.baseline](problem, steering.boundary)


def with_integers(launch: PlannedLaunch, tensors: Mapping[str, Array]) -> PlannedLaunch:
    """The same plan, timed on the integers that its bounds and addresses look up instead of on the worst case."""
    problem, tables = launch.problem, sorted(launch.problem.kernel.tables & tensors.keys())
    if not tables or problem.machine.is_native:
        return launch
    problem = replace(problem, integers={name: tensors[name].copy() for name in tables})
    return timed_again(replace(launch, problem=problem))


def timed_again(launch: PlannedLaunch) -> PlannedLaunch:
    problem = launch.problem
    if problem.machine.is_native:
        from meshfold.search.native.kernel import timed_natively

        return timed_natively(launch)
    trace = run_timing(launch.program, problem.machine, problem.integers)
    return replace(_launch(problem, Trial(launch.plan, launch.program, trace), []), written=launch.written)


def _launch(problem: Problem, trial: Trial, runners_up: Sequence[Ranked]) -> PlannedLaunch:
    machine, cycles = problem.machine, math.ceil(trial.trace.cycles)
    bound = lower_bound(problem, trial.plan.tensors)
    buffers = [buffer for buffer in trial.program.buffers.values() if buffer.level == machine.leaf]
    top = max(buffer.address + buffer.nbytes for buffer in buffers)
    timing = Timing(
        cycles=cycles,
        seconds=machine.seconds(cycles),
        bound_cycles=math.ceil(bound.cycles),
        model_cycles=round(model_cycles(problem, trial.plan)),
        utilization=bound.matrix_cycles / cycles,
        dram_bytes=trial.trace.dram_bytes,
        scratchpad_bytes=top - machine.memory(machine.leaf).reserved,
        bottleneck=trial.trace.bottleneck,
        plan=file.to_document([trial.plan]),
        joules_by_part=energy_of([trial.trace], machine, cycles),
    )
    return PlannedLaunch(problem, trial.plan, trial.trace, timing, tuple(runners_up), lowered=trial.program)
