"""Frees a kernel from the blocks that it was written with.

Where `id * B + lane` is the only way in which either part occurs, the two become one axis. Its blocks are
free if no result depends on their size. An axis is then cut short where the lanes past a mask change nothing.
"""

import math

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.frontends.draft import Draft
from meshfold.frontends.rescaling import find_rescaling
from meshfold.ir import tile
from meshfold.ir.attributes import ExprAttr, like
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.functions import FUNCTIONS, identity
from meshfold.ir.ranges import simplify
from meshfold.ir.simplify import accumulation, constant_of
from meshfold.ir.tile import axes_of

_LOWEST = -1e38
_MOST_POSITIONS = 1 << 22


def merge_blocks(draft: Draft) -> None:
    for loop in _loops(draft):
        _merge_loop(draft, loop)
    for axis in list(draft.grid):
        if axis not in draft.fixed and (lane := _partner(draft, axis)) and not draft.reductions(lane):
            draft.fixed |= {axis: draft.extents[lane]} if draft.in_order else {}
            _merge(draft, axis, lane)
    # Lanes that never meet are as parallel as programs are.
    stores = [op.access.data for op in draft.body.walk() if isinstance(op, tile.StoreOp)]
    draft.grid += [
        lane
        for lane in ([] if draft.in_order else draft.lanes())
        if not draft.reductions(lane) and all(lane in s.index[0].variables for s in stores)
    ]
    for axis in draft.used_axes():
        _trim(draft, axis)


def _loops(draft: Draft) -> list[tile.ForOp]:
    return [op for op in draft.body.walk() if isinstance(op, tile.ForOp)]


def _merge_loop(draft: Draft, loop: tile.ForOp) -> None:
    axis, trips = loop.axis.data, loop.stop.data
    is_alone = all(
        other is loop or axis not in (other.axis.data, *other.stop.data.variables) for other in _loops(draft)
    )
    loop.stop = ExprAttr(expr(0))
    if is_alone and (lane := _partner(draft, axis)) and _stays_within(draft, lane, loop):
        block, rescaling = draft.extents[lane], None if draft.in_order else find_rescaling(loop)
        if rescaling and rescaling.reductions != set(draft.reductions(lane)):
            rescaling = None
        is_free = rescaling or (not draft.in_order and _only_accumulates(draft, loop, lane))
        end = None if trips.is_const or not rescaling else _end_of_scores(draft, rescaling.scores, axis, lane, trips)
        if trips.is_const or end is not None:
            if rescaling:
                _start_finite(loop, rescaling.top)
            _merge(draft, axis, lane)
            loop.stop = ExprAttr(expr(draft.extents[axis]) if end is None else end)
            draft.fixed[axis] = 0 if is_free else block
            return
    loop.stop = ExprAttr(trips)
    draft.fixed |= dict.fromkeys((axis, *trips.variables), 1)
    _carry_single_lanes(draft, loop)


def _end_of_scores(draft: Draft, scores: SSAValue, axis: str, lane: str, trips: Expr) -> Expr | None:
    """Where a mask makes each lane's scores -inf for good, if the loop is sure to get that far."""
    position, op = var(axis) * draft.extents[lane] + var(lane), scores.owner
    if not isinstance(op, tile.MaskOp) or op.fill.data != -math.inf:
        return None
    tests = [part.call.args[0] for part in op.keep.data.conjuncts() if part.call and part.call.op == "neg"]
    ends = [end for test in tests if (end := position - test).is_affine and end.variables.isdisjoint((axis, lane))]
    last = min([draft.extents[axis] * draft.extents[lane], *(end.const for end in ends if end.is_const)])
    for end in ends:
        axes = sorted(end.variables | trips.variables)
        if not trips.lookups and math.prod(draft.extents[each] for each in axes) <= _MOST_POSITIONS:
            lanes = dict(zip(axes, np.ix_(*(np.arange(draft.extents[each]) for each in axes)), strict=True))
            if np.all(np.minimum(end.evaluate(lanes), last) <= trips.evaluate(lanes) * draft.extents[lane]):
                return end
    return None


def _start_finite(loop: tile.ForOp, top: int) -> None:
    """A smaller block than the source's may hold nothing but -inf, and -inf less -inf is NaN."""
    first = loop.initial[top]
    if constant_of(first) == -math.inf and (dtype := tile.dtype_of(first)).range[1] > -_LOWEST:
        Rewriter.insert_op(
            start := like(loop, tile.ConstantOp(_LOWEST, dtype, axes_of(first))), InsertPoint.before(loop)
        )
        loop.operands[top] = start.result


def _partner(draft: Draft, outer: str) -> str | None:
    values = draft.expressions()
    for lane in draft.lanes():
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
    end, lanes = loop.block.last_op, []
    assert end
    for position, value in enumerate(end.operands):
        if loop.axis.data in axes_of(value):
            lane = like(loop, tile.ReduceOp("max", value, [loop.axis.data], tile.dtype_of(value)))
            loop.block.insert_op_before(lane, end)
            end.operands[position] = lane.result
            lanes.append(lane)
    draft.rewrite(lambda value: value)
    for lane in lanes:
        if loop.axis.data not in axes_of(lane.value):  # It had the axis only by way of another carried value.
            Rewriter.replace_op(lane, [], [lane.value])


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
    return set(gathering) == set(draft.reductions(lane))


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
        if all(_ignores_lanes_from(op, axis, limit) for op in draft.reductions(axis)):
            draft.extents[axis] = limit
            for loop in _loops(draft):
                if loop.axis.data == axis and loop.stop.data.is_const:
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
            if op.function.data == "sub" and known[0] == -math.inf and isinstance(top, tile.MapOp):
                return -math.inf if top.function.data.endswith("max") else None
            if None not in known and tile.dtype_of(value).is_float:
                with np.errstate(all="ignore"):
                    exact = FUNCTIONS[op.function.data].evaluate(*(np.array(each, np.float32) for each in known))
                return float(tile.dtype_of(value).round(np.asarray(exact)))
    return None
