"""Frees a kernel from the blocks that it was written with.

Where `id * B + lane` is the only way in which either part occurs, the two become one axis. Its blocks are
free if no result depends on their size. An axis is then cut short where the lanes past a mask change nothing.
"""

import math
from collections.abc import Set
from functools import partial

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from meshfold.frontends.draft import Draft
from meshfold.frontends.softmax.matching import Softmax, find_softmax
from meshfold.frontends.softmax.rewriting import rewrite
from meshfold.ir import tile
from meshfold.ir.attributes import ExprAttr, like
from meshfold.ir.expr import TRUE, Expr, all_of, expr, minimum, select, var
from meshfold.ir.functions import FUNCTIONS, identity
from meshfold.ir.implication import assuming, implies, is_never_negative, margin_of
from meshfold.ir.ranges import bounds, greatest, simplify
from meshfold.ir.simplify import accumulation, remove_dead
from meshfold.ir.tile import axes_of


def merge_blocks(draft: Draft) -> None:
    for loop in _loops(draft):
        _merge_loop(draft, loop)
    for axis in list(draft.grid):
        _without_block_tests(draft, axis)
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
    for stop in (loop.stop.data for loop in _loops(draft)):
        for axis in stop.variables:
            if greatest(stop, {axis: (var(axis), var(axis))}) is None:
                draft.fixed[axis] = 1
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
        softmax = None if draft.in_order else find_softmax(draft, loop, trips.looked_up_by)
        if softmax and softmax.reductions == set(draft.reductions(lane)):
            _merge_softmax(draft, softmax, lane, trips)
            return
        if trips.is_const:
            is_free = not draft.in_order and _only_accumulates(draft, loop, lane)
            draft.fixed[axis] = 0 if is_free else draft.extents[lane]
            _merge(draft, axis, lane)
            loop.stop = ExprAttr(expr(draft.extents[axis]))
            return
    loop.stop = ExprAttr(trips)
    draft.fixed |= dict.fromkeys((axis, *trips.variables), 1)
    _carry_single_lanes(draft, loop)


def _merge_softmax(draft: Draft, softmax: Softmax, lane: str, trips: Expr) -> None:
    loop, axis, block = softmax.loop, softmax.loop.axis.data, draft.extents[lane]
    position = var(axis) * block + var(lane)
    # A row that is never stored needs no step, and no mask.
    tests = {part for part in _needed_to_store(draft) if _is_of_rows(draft, part, trips.looked_up_by)}
    keep = all_of(part for part in softmax.scores.keep.conjuncts() if part not in tests)
    softmax = softmax._replace(scores=softmax.scores._replace(keep=keep))
    end = None if trips.is_const else _end_of_scores(draft, keep, position, trips * block, all_of(tests))
    counts = TRUE if trips.is_const or end is not None else position < trips * block
    rewrite(softmax, counts, simplify(trips > 0, draft.extents))
    remove_dead(draft.body)
    _merge(draft, axis, lane)
    loop.stop = ExprAttr(trips * block if end is None else end)
    draft.fixed |= dict.fromkeys(trips.looked_up_by, 1) | {axis: 0}


def _end_of_scores(draft: Draft, keep: Expr, position: Expr, reached: Expr, stored: Expr) -> Expr | None:
    """Where masks put an end to each row's scores, if the loop gets that far in the rows that are `stored`."""
    margins = (margin for margin in map(margin_of, keep.conjuncts()) if margin is not None)
    ends = [end for margin in margins if (end := margin + position + 1).variables.isdisjoint(position.variables)]
    spare = reached - minimum(*ends, bounds(position, draft.extents)[1] + 1)
    if not ends or not is_never_negative(assuming(stored, spare, draft.extents), draft.extents):
        return None
    return select(stored, simplify(minimum(*ends), draft.extents), 0)


def _needed_to_store(draft: Draft) -> set[Expr]:
    return set.intersection(*(set(op.access.data.valid.conjuncts()) for op in tile.find(draft.body, tile.StoreOp)))


def _is_of_rows(draft: Draft, condition: Expr, single: Set[str]) -> bool:
    """Whether it compares positions that never meet with what is looked up by the `single` axes."""
    if not condition.lookups or not condition.looked_up_by <= single:
        return False
    steps = {loop.axis.data for loop in _loops(draft)}
    return margin_of(condition) is not None and not any(x in steps or draft.reductions(x) for x in condition.variables)


def _without_block_tests(draft: Draft, axis: str) -> None:
    """`if id * B >= length: return` says nothing that the stores' own masks do not.

    Where anything is stored the test holds, and so does the same test for the first program, which takes its place.
    """
    stored = _needed_to_store(draft)
    for test in sorted((part for part in stored if axis in part.variables and part.call), key=str):
        weaker, finer = test.substitute({axis: 0}), all_of(part for part in stored if test.variables < part.variables)
        if not implies(finer, test, draft.extents) or not implies(test, weaker, draft.extents):
            continue
        loads = (op.access.data for op in tile.find(draft.body, tile.LoadOp))
        moving = (x for x in loads if any(axis in index.replaced(test, weaker).variables for index in x.index))
        masks = (all_of(part for part in load.valid.conjuncts() if part != test) for load in moving)
        if all(implies(mask, test, draft.extents) for mask in masks):  # Else it also keeps a load within its tensor.
            draft.rewrite(partial(Expr.replaced, part=test, by=weaker))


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
