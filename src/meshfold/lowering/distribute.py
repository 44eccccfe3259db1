"""Applies the plan's blocks and folds: a loop for each level and axis, and each block's place in them.

for k: compute over m.size, ...      for m.core: for n.core: for k.core:
                                =>       compute over (m, core.y * 512 + m.core * 256, 256), ...
"""

from collections.abc import Iterable
from dataclasses import replace

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.attributes import ExprAttr, like
from meshfold.ir.expr import Expr, expr
from meshfold.ir.flow import Program
from meshfold.ir.tile import detach_all
from meshfold.lowering import symbols
from meshfold.lowering.editing import guard, guarded_in
from meshfold.lowering.subblocks import best_subblock, capacity, given_subblock, unit_of
from meshfold.machine.machine import Machine
from meshfold.plan.nest import Nest
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Loop, ceil_div


def distribute(program: Program, nest: Nest) -> None:
    leaf = nest.machine.leaf
    for buffer in program.buffers.values():
        program.declare(replace(buffer, level=leaf, shape=nest.shape(buffer.layout, leaf)))
    _bind_symbols(program, nest)
    for op in tile.find(program, flow.ComputeOp):
        buffer = program.buffers[op.target]
        rows, columns = map(ceil_div, buffer.shape[-2:], unit_of(op, nest.machine))
        height, width = given_subblock(op, nest) or best_subblock(rows, columns, capacity(op, nest.problem))
        op.subblock = flow.CountsAttr((min(height, rows), min(width, columns)))
        _limit_rows_of_tiles(op, program, nest.machine)
    for overlap in tile.find(program, flow.OverlapOp):
        _match_heights(overlap, program, nest.problem)
    for loop in tile.find(program, flow.ForOp):
        _expand(loop, nest)
    waves = [(loop, nest.trips_in_call(loop)) for loop in nest.waves()]
    program.block.add_ops(_nested(waves, detach_all(program.statements)))


def _match_heights(overlap: flow.OverlapOp, program: Program, problem: Problem) -> None:
    """The follower reads a row of the leader's subblocks at a time, so both must be as tall."""
    leader, follower = overlap.groups
    height = follower.subblock.data[0]
    columns = program.buffers[leader.target].shape[-1] // problem.machine.tile[1]
    leader.subblock = flow.CountsAttr((height, min(columns, capacity(leader, problem) // height)))


def _limit_rows_of_tiles(group: flow.ComputeOp, program: Program, machine: Machine) -> None:
    """A row that is too long for one pass is reduced a tile at a time."""
    for op in group.step_ops:
        if (op.step.data.instruction, op.step.data.form) == ("reduce", "row"):
            tiles = program.buffers[group.contracted[0]].shape[-1] // machine.tile[1]
            if tiles > machine.matrix.row_maximum_tiles:
                op.step = flow.StepAttr(replace(op.step.data, form=""))


def _bind_symbols(program: Program, nest: Nest) -> None:
    extents = {axis: nest.computed(axis) for axis in nest.problem.extents}
    values: dict[str, Expr] = {}
    for axis, origin, size in extents.values():
        values |= {symbols.origin(axis): origin, symbols.size(axis): size}
    for axis in nest.problem.loop_axes:
        values[symbols.step(axis)] = sum(map(nest.counter, nest.steps((axis,))), expr(0))

    def bound(value: Expr) -> Expr:
        return value if value.variables.isdisjoint(values) else nest.simplify(value.substitute(values))

    tile.replace_held(program, ExprAttr, bound)
    tile.replace_held(program, flow.SpanAttr, lambda span: tuple(extents[each.axis] for each in span))


def _expand(loop: flow.ForOp, nest: Nest) -> None:
    axis, stop = loop.variable.data, loop.count.data
    levels = [(each, nest.count(each, stop)) for each in nest.steps((axis,))]
    has_work = nest.has_work(axis, stop)
    for op in guarded_in(loop):
        guard(op, has_work)
    Rewriter.replace_op(loop, [like(loop, op) for op in _nested(levels, detach_all(loop.block.ops))])


def _nested(loops: Iterable[tuple[Loop, Expr]], body: list[Operation]) -> list[Operation]:
    for loop, count in reversed(list(loops)):
        body = [flow.ForOp(str(loop), count, body)]
    return body
