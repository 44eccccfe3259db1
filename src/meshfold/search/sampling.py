"""Compares plans that are too long to simulate many of, by simulating their first waves alone."""

from meshfold.ir import flow, tile
from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr import expr
from meshfold.plan.tiling import Loop, Tiling
from meshfold.simulator.timing.run import Trace, run_timing

_WORTH_SAMPLING = 8
"""The fewest waves at which simulating one and then two saves enough to be worth the error."""


def sampled_trace(tiling: Tiling, program: flow.Program) -> Trace | None:
    """The time of one wave, plus what a second adds for each of the others. None if there are too few."""
    loops = _alike_waves(tiling)
    if tiling.trips(loops) < _WORTH_SAMPLING:
        return None
    one, two = (run_timing(_cut_short(program, loops, last), tiling.problem.machine) for last in (1, 2))
    waves = 1.0
    for loop in loops:
        waves *= tiling.cuts[loop].share / tiling.cuts[loop].block
    waves = (waves + tiling.trips(loops)) / 2  # A ragged wave computes less, but waits as long.

    def grown(first: float, second: float) -> float:
        return float(first + (waves - 1) * (second - first))

    cycles = grown(one.cycles, two.cycles)
    return Trace(
        cycles=cycles,
        math_cycles=grown(one.math_cycles, two.math_cycles),
        dram_bytes=round(grown(one.dram_bytes, two.dram_bytes)),
        loads={
            name: min(grown(one.loads[name] * one.cycles, load * two.cycles) / cycles, 1)
            for name, load in two.loads.items()
        },
        spent={
            kind: {cause: grown(one.spent[kind][cause], n) for cause, n in times.items()}
            for kind, times in two.spent.items()
        },
        events=one.events + two.events,
        busiest_link=two.busiest_link,
        joules=grown(one.joules, two.joules),
        events_in_full=round(grown(one.events, two.events)),
    )


def _alike_waves(tiling: Tiling) -> list[Loop]:
    """The wave loops whose steps all do the same: none is held across, and none sets a loop's length."""
    problem = tiling.problem
    held = {
        loop
        for level in problem.machine.staged
        for each in problem.accesses.values()
        for loop in tiling.residency(each, level).held
    }
    uneven = {axis for stop in problem.stops.values() for axis in stop.variables}
    return [
        loop for loop in tiling.waves() if tiling.cuts[loop].trips > 1 and loop not in held and loop.axis not in uneven
    ]


def _cut_short(program: flow.Program, loops: list[Loop], last: int) -> flow.Program:
    short, counts = program.clone(), {str(loop): 1 for loop in loops} | {str(loops[-1]): last}
    for op in tile.find(short, flow.ForOp):
        if op.variable.data in counts:
            op.count = ExprAttr(expr(counts[op.variable.data]))
    return short
