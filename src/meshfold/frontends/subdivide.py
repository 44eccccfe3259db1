"""Cuts a long axis that is taken whole into blocks, so that a row need not fit in a scratchpad.

top = max(x[m, n]); y[m, n] = x[m, n] - top      =>      for n: top = max(top, max(x[m, n]))
                                                         for n: y[m, n] = x[m, n] - top

A plan that takes the axis in one step inlines these loops again, and loses nothing.
"""

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.frontends.draft import Draft
from meshfold.frontends.recompute import recomputation, recompute
from meshfold.frontends.writer import Writer
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.expr import expr, var
from meshfold.ir.functions import identity
from meshfold.ir.simplify import remove_dead
from meshfold.ir.tile import axes_of, dtype_of

_LONGEST_WHOLE = 256
_LONGEST_CARRIED = 1024
"""Each block of an axis that a loop carries runs that loop again, so it is cut only where it could hardly fit."""


def subdivide(draft: Draft) -> None:
    for axis in draft.lanes():
        stores = [op for op in draft.stores() if axis in op.access.data.axes]
        reductions = draft.reductions(axis)
        if not _is_too_long(draft, axis) or not all(_may_recompute_for(op, axis, draft) for op in reductions + stores):
            continue
        for op in reductions:
            _reduce_in_steps(op, axis, draft.extents[axis])
        if draft.in_order:
            for store in stores:
                _store_in_steps([store], axis, draft.extents[axis], InsertPoint.before(store))
        else:
            for block in dict.fromkeys(store.parent for store in stores):
                own = [store for store in stores if store.parent is block]
                _store_in_steps(own, axis, draft.extents[axis], _end_of(block))
        remove_dead(draft.body)


def _is_too_long(draft: Draft, axis: str) -> bool:
    loops = draft.loops()
    if any(axis in loop.stop.data.variables for loop in loops):
        return False
    carrying = [loop for loop in loops if axis in axes_of(*loop.final)]
    if any(loop.is_ancestor(op) for loop in carrying for op in draft.reductions(axis)):
        return False
    return draft.extents[axis] > (_LONGEST_CARRIED if carrying else _LONGEST_WHOLE)


def _may_recompute_for(user: Operation, axis: str, draft: Draft) -> bool:
    """Whether its operands come out the same if they are made again where it stands, a block at a time."""
    repeated = [recomputation(operand, {axis: var(axis)}) for operand in user.operands]
    if None in repeated:
        return False
    operations = [op for ops in repeated for op in ops or ()]
    loads = (load for op in operations for load in tile.find(op, tile.LoadOp))
    return not draft.in_order or all(_finds_the_same(load, user, axis, draft) for load in loads)


def _finds_the_same(load: tile.LoadOp, user: Operation, axis: str, draft: Draft) -> bool:
    """Whether no store would come between a load and its repeat, but the user's own to the very same elements."""
    access, order = load.access.data, tile.walk(draft.body)
    # In a loop that the load is outside of, the stores after the user come before its next step.
    entered = [loop for loop in tile.loops_around(user) if not loop.is_ancestor(load)]
    last = tile.walk(entered[0] if entered else user)[-1]
    between = order[order.index(load) : order.index(last) + 1]
    stores = [op for op in between if isinstance(op, tile.StoreOp) and op.access.data.tensor == access.tensor]
    if not stores:
        return True
    is_update = stores == [user] and not entered and stores[0].access.data.index == access.index
    return is_update and axis in access.separating(draft.extents)


def _end_of(block: Block | None) -> InsertPoint:
    assert block
    return InsertPoint.before(block.last_op) if isinstance(block.last_op, tile.YieldOp) else InsertPoint.at_end(block)


def _within(body: Block, op: Operation, axis: str, copies: dict[SSAValue, SSAValue]) -> list[SSAValue]:
    return [recompute(operand, {axis: var(axis)}, body.add_op, copies) for operand in op.operands]


def _reduce_in_steps(op: tile.DotOp | tile.ReduceOp, axis: str, extent: int) -> None:
    dtype, body = dtype_of(op.result), Block(arg_types=[op.result.type])
    combine = op.combine.data if isinstance(op, tile.ReduceOp) else "add"
    start = like(op, tile.ConstantOp(identity(combine, dtype), dtype, axes_of(op.result)))
    operands = _within(body, op, axis, {})
    writer, (total,) = Writer(InsertPoint.at_end(body), op, dtype), body.args
    first: SSAValue = start.result
    if isinstance(op, tile.DotOp):
        first = op.addend or first
        following = writer.emit(tile.DotOp(operands[0], operands[1], op.over.data, dtype, total))
    else:
        part = writer.emit(tile.ReduceOp(combine, operands[0], op.over.data, dtype))
        following = writer.apply(combine, total, part)
    body.add_op(tile.YieldOp([following]))
    Rewriter.replace_op(op, [start, like(op, tile.ForOp(axis, expr(extent), [first], body))])


def _store_in_steps(stores: list[tile.StoreOp], axis: str, extent: int, place: InsertPoint) -> None:
    """One loop loads all that the stores need before it stores any."""
    body, copies = Block(), dict[SSAValue, SSAValue]()
    values = [_within(body, store, axis, copies)[0] for store in stores]
    body.add_ops(
        like(store, tile.StoreOp(value, store.access.data)) for store, value in zip(stores, values, strict=True)
    )
    body.add_op(tile.YieldOp([]))
    Rewriter.insert_op(like(stores[0], tile.ForOp(axis, expr(extent), [], body)), place)
    for store in stores:
        Rewriter.erase_op(store)
