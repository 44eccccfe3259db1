"""Frees a kernel from the blocks that it was written with.

Where `id * B + lane` is the only way in which either part occurs, the two become one axis. Its blocks are
free if no result depends on their size. An axis is then cut short where the lanes past a mask change nothing.
"""

import math

import numpy as np
from xdsl.ir import Operation, SSAValue

from meshfold.frontends.draft import Draft
from meshfold.ir import tile
from meshfold.ir.attributes import ExprAttr, like
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.functions import FUNCTIONS, identity
from meshfold.ir.ranges import simplify
from meshfold.ir.simplify import accumulation
from meshfold.ir.tile import axes_of


def merge_blocks(draft: Draft) -> None:
    for loop in _loops(draft):
        draft.fixed |= dict.fromkeys((loop.axis.data, *loop.stop.data.variables), 1)
    for axis in list(draft.grid):
        if axis not in draft.fixed and (lane := _partner(draft, axis)) and not _reductions(draft, lane):
            _merge(draft, axis, lane)
    for loop in _loops(draft):
        axis = loop.axis.data
        counted_on = any(axis in other.stop.data.variables for other in _loops(draft))
        if (
            loop.stop.data.is_const
            and not counted_on
            and (lane := _partner(draft, axis))
            and _stays_within(draft, lane, loop)
        ):
            is_free, block = _only_accumulates(draft, loop, lane), draft.extents[lane]
            _merge(draft, axis, lane)
            loop.stop, draft.fixed[axis] = ExprAttr(expr(draft.extents[axis])), 0 if is_free else block
        else:
            _carry_single_lanes(draft, loop)
    # Lanes that never meet are as parallel as programs are.
    stores = [op.access.data for op in draft.body.walk() if isinstance(op, tile.StoreOp)]
    draft.grid += [
        lane
        for lane in _lanes(draft)
        if not _reductions(draft, lane) and all(lane in s.index[0].variables for s in stores)
    ]
    for axis in draft.used_axes():
        _trim(draft, axis)


def _loops(draft: Draft) -> list[tile.ForOp]:
    return [op for op in draft.body.walk() if isinstance(op, tile.ForOp)]


def _lanes(draft: Draft) -> list[str]:
    iterated = {*draft.grid, *(loop.axis.data for loop in _loops(draft))}
    return [axis for axis in draft.used_axes() if axis not in iterated]


def _reductions(draft: Draft, axis: str) -> list[tile.DotOp | tile.ReduceOp]:
    return [op for op in draft.body.walk() if isinstance(op, tile.DotOp | tile.ReduceOp) and axis in op.over.data]


def _partner(draft: Draft, outer: str) -> str | None:
    values = draft.expressions()
    for lane in _lanes(draft):
        shifted = {lane: var(lane) - var(outer) * draft.extents[lane]}
        together = any({outer, lane} <= value.variables for value in values)
        if together and not any(outer in value.substitute(shifted).variables for value in values):
            return lane
    return None


def _merge(draft: Draft, outer: str, lane: str) -> None:
    draft.rewrite(lambda value: value.substitute({outer: 0}))
    draft.substitute({lane: var(outer)})
    draft.extents[outer] *= draft.extents[lane]


def _carry_single_lanes(draft: Draft, loop: tile.ForOp) -> None:
    """Along an axis of one-lane blocks, reducing changes nothing but lets a value leave its step."""
    end = loop.block.last_op
    assert end
    for position, value in enumerate(end.operands):
        if loop.axis.data in axes_of(value):
            lane = like(loop, tile.ReduceOp("max", value, [loop.axis.data], tile.dtype_of(value)))
            loop.block.insert_op_before(lane, end)
            end.operands[position] = lane.result
    draft.rewrite(lambda value: value)


def _stays_within(draft: Draft, lane: str, loop: tile.ForOp) -> bool:
    holders = (op for op in draft.body.walk() if lane in axes_of(*op.results, *op.operands))
    return all(op is not loop and loop.is_ancestor(op) for op in holders)


def _only_accumulates(draft: Draft, loop: tile.ForOp, lane: str) -> bool:
    """Whether the loop's carried values, and the reductions over its lanes, are the same plain sums."""
    gathering: list[Operation] = []
    for position, following in enumerate(tile.yielded(loop.block)):
        function, update = accumulation(loop, position), following.owner
        if isinstance(update, tile.MapOp) and function:
            term = next(value for value in update.arguments if value is not loop.block.args[position])
            update = term.owner
            if not (isinstance(update, tile.ReduceOp) and update.combine.data == function and term.has_one_use()):
                return False
        if not function or not isinstance(update, Operation):
            return False
        gathering.append(update)
    return set(gathering) == set(_reductions(draft, lane))


def _limit(condition: Expr, axis: str) -> float:
    """The position along `axis` from which the condition is sure to fail."""
    tests = (part.call.args[0] for part in condition.conjuncts() if part.call and part.call.op == "neg")
    return min((-test.const for test in tests if test.terms == var(axis).terms), default=math.inf)


def _trim(draft: Draft, axis: str) -> None:
    accesses = [
        op for op in draft.body.walk() if isinstance(op, tile.LoadOp | tile.StoreOp) and axis in op.access.data.axes
    ]
    limits = sorted(_limit(op.access.data.valid, axis) for op in accesses)
    written = max((_limit(op.access.data.valid, axis) for op in accesses if isinstance(op, tile.StoreOp)), default=1)
    least = draft.extents[axis] - draft.fixed[axis] + 1 if draft.fixed.get(axis) else 1
    for limit in (int(limit) for limit in limits if max(written, least) <= limit < draft.extents[axis]):
        if all(_ignores_lanes_from(op, axis, limit) for op in _reductions(draft, axis)):
            draft.extents[axis] = limit
            for loop in _loops(draft):
                if loop.axis.data == axis:
                    loop.stop = ExprAttr(expr(limit))
            draft.rewrite(lambda value: simplify(value, draft.extents))
            return


def _ignores_lanes_from(op: tile.DotOp | tile.ReduceOp, axis: str, limit: int) -> bool:
    if isinstance(op, tile.DotOp):
        lhs, rhs = (_beyond(side, axis, limit) for side in (op.lhs, op.rhs))
        return lhs is not None and rhs is not None and lhs * rhs == 0
    return _beyond(op.value, axis, limit) == identity(op.combine.data, tile.dtype_of(op.value))


def _beyond(value: SSAValue, axis: str, limit: int) -> float | None:
    """The one number that a value holds in all the lanes from `limit` on, if that is known."""
    match op := value.owner:
        case tile.ConstantOp():
            return op.value.data
        case tile.LoadOp() if _limit(op.access.data.valid, axis) <= limit:
            return op.access.data.fill
        case tile.MaskOp() if _limit(op.keep.data, axis) <= limit:
            return op.fill.data
        case tile.MapOp():
            known = [_beyond(argument, axis, limit) for argument in op.arguments]
            top = op.arguments[-1].owner
            # If a row's maximum is -inf or NaN too, the real lanes are NaN, and say so without these.
            if op.function.data == "sub" and known[0] == -math.inf and isinstance(top, tile.ReduceOp):
                return -math.inf if top.combine.data.endswith("max") and top.value is op.arguments[0] else None
            if None not in known and tile.dtype_of(value).is_float:
                with np.errstate(all="ignore"):
                    exact = FUNCTIONS[op.function.data].evaluate(*(np.array(each, np.float32) for each in known))
                return float(tile.dtype_of(value).round(np.asarray(exact)))
    return None
