"""Compares plans that are too long to simulate many of, by simulating their first waves and steps alone."""

import math
from collections.abc import Callable, Sequence

from meshfold.ir import flow, tile
from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr import expr
from meshfold.plan.tiling import Loop, Tiling
from meshfold.simulator.timing.run import Trace, run_timing

_WORTH_SAMPLING = 8
"""The fewest waves at which simulating one and then two saves enough to be worth the error."""
_MOST_STEPS = 2_000_000
"""Of all cores together. In a longer run, even one wave is too much."""
_STEPS_SAMPLED = 6


def sampled_trace(tiling: Tiling, program: flow.Program) -> Trace | None:
    """The time of a short run, plus what a second wave and more steps add, scaled up. None if the whole is short."""
    machine, waves = tiling.problem.machine, _alike(tiling, tiling.waves())
    steps = _steps_to_cut(tiling)
    if tiling.trips(waves) < _WORTH_SAMPLING and not steps:
        return None
    shortest = dict.fromkeys(waves, 1) | dict.fromkeys(steps, _STEPS_SAMPLED)
    whole_waves = math.prod(tiling.cuts[loop].share / tiling.cuts[loop].block for loop in waves)
    count = (whole_waves + tiling.trips(waves)) / 2  # A ragged wave computes less, but waits as long.

    def run(more: dict[Loop, int]) -> Trace:
        return run_timing(_cut_short(program, shortest | more), machine)

    longer = [(run({loop: 2}), count - 1) for loop in waves[-1:]]
    for loop in steps:
        further_steps = count * (tiling.cuts[loop].trips / _STEPS_SAMPLED - 1)
        longer.append((run({loop: 2 * _STEPS_SAMPLED}), further_steps))
    return _grown(run({}), longer)


def _grown(first: Trace, longer: Sequence[tuple[Trace, float]]) -> Trace:
    """Each longer run comes with how many times the whole holds what it adds to the first."""

    def grown(figure: Callable[[Trace], float]) -> float:
        return float(figure(first) + sum(times * (figure(trace) - figure(first)) for trace, times in longer))

    def load(name: str) -> float:
        return min(grown(lambda trace: trace.loads[name] * trace.cycles) / cycles, 1)

    def spent(kind: str, cause: str) -> float:
        return grown(lambda trace: trace.spent[kind][cause])

    def joules(part: str) -> float:
        return grown(lambda trace: trace.joules_by_part[part])

    cycles = grown(lambda trace: trace.cycles)
    return Trace(
        cycles=cycles,
        math_cycles=grown(lambda trace: trace.math_cycles),
        dram_bytes=round(grown(lambda trace: trace.dram_bytes)),
        loads={name: load(name) for name in first.loads},
        spent={kind: {cause: spent(kind, cause) for cause in causes} for kind, causes in first.spent.items()},
        events=first.events + sum(trace.events for trace, _ in longer),
        busiest_link=longer[-1][0].busiest_link,
        joules_by_part={part: joules(part) for part in first.joules_by_part},
        events_in_full=round(grown(lambda trace: trace.events)),
    )


def _steps_to_cut(tiling: Tiling) -> list[Loop]:
    """In a very long run of a kernel with one loop, that loop at the outermost level where it has many steps."""
    problem = tiling.problem
    steps, cores = tiling.steps(problem.loop_axes), problem.machine.instances(problem.machine.leaf)
    is_simple = len(problem.loop_axes) == 1 and not problem.stops
    if not is_simple or cores * tiling.trips([*tiling.waves(), *steps]) <= _MOST_STEPS:
        return []
    return [loop for loop in _alike(tiling, steps) if tiling.cuts[loop].trips > 4 * _STEPS_SAMPLED][:1]


def _alike(tiling: Tiling, loops: list[Loop]) -> list[Loop]:
    """The loops whose steps all do the same: none is held across, and none sets a loop's length."""
    problem = tiling.problem
    held = {
        loop
        for level in problem.machine.staged
        for each in problem.accesses.values()
        for loop in tiling.residency(each, level).held
    }
    uneven = {axis for stop in problem.stops.values() for axis in stop.variables}
    return [loop for loop in loops if tiling.cuts[loop].trips > 1 and loop not in held and loop.axis not in uneven]


def _cut_short(program: flow.Program, trips: dict[Loop, int]) -> flow.Program:
    short, counts = program.clone(), {str(loop): count for loop, count in trips.items()}
    for op in tile.find(short, flow.ForOp):
        if op.variable.data in counts:
            op.count = ExprAttr(expr(counts[op.variable.data]))
    return short
