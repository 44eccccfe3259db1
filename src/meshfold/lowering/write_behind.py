"""Puts a wave's write off until the next wave is under way, so that its mover is free to load for that one.

    for w: for k: load; write w      =>      for w: { for k: { load; if k == s: write w - 1 }; if w is last: write w }

Each row of cores takes another step s, which spreads the writes over the wave.
"""

from collections.abc import Callable, Mapping

from xdsl.ir import Operation

from meshfold.ir import flow
from meshfold.ir.expr import TRUE, Expr, all_of, select, var
from meshfold.ir.flow import when
from meshfold.lowering.editing import on, runs_once
from meshfold.plan.nest import Nest
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Tiling


def is_written_behind(tiling: Tiling, access: NamedAccess) -> bool:
    """Whether the plan asks for it, and every core runs like waves of one loop, with nothing between them."""
    problem, machine = tiling.problem, tiling.problem.machine
    is_plain = len(problem.levels) == 1 and machine.header.signals == "named" and not machine.is_native
    is_regular = len(problem.loop_axes) == 1 and not (problem.stops or problem.lengths or tiling.split_axes())
    is_simple = not (access.loops or access.is_ordered or access.access.combine)
    return is_plain and is_regular and is_simple and tiling.levels[machine.leaf].moves[access.name].behind


def write_behind(
    nest: Nest, access: NamedAccess, site: Operation, drain: Callable[[Mapping[str, Expr]], list[Operation]]
) -> list[Operation]:
    """What stays at the store's site. `drain` writes the block of the wave whose counters it is given."""
    leaf, mover = nest.machine.leaf, nest.levels[nest.machine.leaf].moves[access.name].mover
    assert site.parent
    loops = [op for op in site.parent.ops if isinstance(op, flow.ForOp) and not runs_once(op)]
    waves = [loop for loop in nest.waves() if nest.cuts[loop].trips > 1]
    if not loops or not waves:
        return on(leaf, mover, drain({}))
    previous, borrow = {}, TRUE  # The counters of the wave before, found as an odometer would.
    for wave in reversed(waves):
        counter = nest.counter(wave)
        wraps = borrow & counter.equals(0)
        previous[str(wave)] = select(wraps, nest.cuts[wave].trips - 1, counter - borrow)
        borrow = wraps
    is_first = borrow
    step = var(f"{leaf}.y") * loops[0].count.data // nest.grids[leaf].shape[1]
    is_due = nest.simplify(var(loops[0].variable.data).equals(step)) & ~is_first
    loops[0].block.add_ops(on(leaf, mover, when(is_due, *drain(previous))))
    is_last = all_of(nest.counter(wave).equals(nest.cuts[wave].trips - 1) for wave in waves)
    return on(leaf, mover, when(is_last, *drain({})))
