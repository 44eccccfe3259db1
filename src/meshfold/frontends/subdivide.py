"""Cuts a long axis that is taken whole into blocks, so that a row need not fit in a scratchpad.

top = max(x[m, n]); y[m, n] = x[m, n] - top      =>      for n: top = max(top, max(x[m, n]))
                                                         for n: y[m, n] = x[m, n] - top

A plan that takes the axis in one step inlines these loops again, and loses nothing.
"""

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.frontends.draft import Draft
from meshfold.frontends.recompute import recompute
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.expr import expr, var
from meshfold.ir.functions import identity
from meshfold.ir.simplify import remove_dead
from meshfold.ir.tile import axes_of, dtype_of

LONGEST_WHOLE = 256


def subdivide(draft: Draft) -> None:
    for axis in draft.lanes():
        loops = tile.find(draft.body, tile.ForOp)
        spans_a_loop = any(axis in axes_of(*loop.final) | loop.stop.data.variables for loop in loops)
        if draft.extents[axis] > LONGEST_WHOLE and not spans_a_loop:
            for op in draft.reductions(axis):
                _reduce_in_steps(op, axis, draft.extents[axis])
            stores = [op for op in tile.find(draft.body, tile.StoreOp) if axis in op.access.data.axes]
            for block in dict.fromkeys(store.parent for store in stores):
                _store_in_steps([store for store in stores if store.parent is block], axis, draft.extents[axis])
            remove_dead(draft.body)


def _within(body: Block, op: Operation, axis: str, copies: dict[SSAValue, SSAValue]) -> list[SSAValue]:
    return [recompute(operand, {axis: var(axis)}, body.add_op, copies) for operand in op.operands]


def _reduce_in_steps(op: tile.DotOp | tile.ReduceOp, axis: str, extent: int) -> None:
    dtype, body = dtype_of(op.result), Block(arg_types=[op.result.type])
    combine = op.combine.data if isinstance(op, tile.ReduceOp) else "add"
    start = like(op, tile.ConstantOp(identity(combine, dtype), dtype, axes_of(op.result)))
    operands = _within(body, op, axis, {})
    if isinstance(op, tile.DotOp):
        steps: list[tile.ValueOp] = [tile.DotOp(operands[0], operands[1], op.over.data, dtype, body.args[0])]
    else:
        steps = [part := tile.ReduceOp(combine, operands[0], op.over.data, dtype)]
        steps.append(tile.MapOp(combine, [body.args[0], part.result], dtype))
    body.add_ops([*(like(op, step) for step in steps), tile.YieldOp([steps[-1].result])])
    loop = like(op, tile.ForOp(axis, expr(extent), [*op.operands[2:], start.result][:1], body))
    Rewriter.replace_op(op, [start, loop])


def _store_in_steps(stores: list[tile.StoreOp], axis: str, extent: int) -> None:
    """One loop, at the end of their block, loads all that the stores need before it stores any."""
    body, block, copies = Block(), stores[0].parent, dict[SSAValue, SSAValue]()
    assert block and block.last_op
    values = [_within(body, store, axis, copies)[0] for store in stores]
    body.add_ops(
        like(store, tile.StoreOp(value, store.access.data)) for store, value in zip(stores, values, strict=True)
    )
    body.add_op(tile.YieldOp([]))
    end = InsertPoint.before(block.last_op) if isinstance(block.last_op, tile.YieldOp) else InsertPoint.at_end(block)
    Rewriter.insert_op(like(stores[0], tile.ForOp(axis, expr(extent), [], body)), end)
    for store in stores:
        Rewriter.erase_op(store)
