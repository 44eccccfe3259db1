"""Frees a kernel from the blocks that it was written with.

    x[id * 64 + lane], id < 3, lane < 64      =>      x[id], id < 192

Where `id * B + lane` is the only way in which either part occurs, the two become one axis. Its blocks are
free if no result depends on their size.
"""

from collections.abc import Set
from functools import partial

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from meshfold.frontends.draft import Draft
from meshfold.frontends.softmax.matching import Softmax, find_softmax
from meshfold.frontends.softmax.rewriting import rewrite
from meshfold.ir import tile
from meshfold.ir.attributes import ExprAttr, like
from meshfold.ir.expr import TRUE, Expr, all_of, expr, minimum, select, var
from meshfold.ir.implication import assuming, implies, is_never_negative, margin_of
from meshfold.ir.ranges import bounds, greatest, simplify
from meshfold.ir.simplify import accumulation, remove_dead
from meshfold.ir.tile import axes_of


def merge_blocks(draft: Draft) -> None:
    for loop in draft.loops():
        _merge_loop(draft, loop)
    for axis in list(draft.grid):
        _drop_block_tests(draft, axis)
        _merge_programs(draft, axis)
    if not draft.in_order:
        draft.grid += _parallel_lanes(draft)
    _fix_axes_of_irregular_stops(draft)


def _merge_programs(draft: Draft, axis: str) -> None:
    lane = None if axis in draft.fixed else _lane_within(draft, axis)
    if lane is None or draft.reductions(lane):
        return
    if draft.in_order:
        draft.fixed[axis] = draft.extents[lane]
    _merge(draft, axis, lane)


def _parallel_lanes(draft: Draft) -> list[str]:
    """Lanes that never meet are as parallel as programs are."""
    offsets = [store.access.data.index[0] for store in draft.stores()]
    unreduced = (lane for lane in draft.lanes() if not draft.reductions(lane))
    return [lane for lane in unreduced if all(lane in offset.variables for offset in offsets)]


def _fix_axes_of_irregular_stops(draft: Draft) -> None:
    """A block's loop goes as far as any of its lanes does. That cannot be told unless the stop is monotonic."""
    for stop in (loop.stop.data for loop in draft.loops()):
        for axis in stop.variables:
            if greatest(stop, {axis: (var(axis), var(axis))}) is None:
                draft.fixed[axis] = 1


def _merge_loop(draft: Draft, loop: tile.ForOp) -> None:
    axis, trips = loop.axis.data, loop.stop.data
    others = (other for other in draft.loops() if other is not loop)
    is_alone = not any(axis in (other.axis.data, *other.stop.data.variables) for other in others)
    loop.stop = ExprAttr(expr(0))  # It is in steps, which merging makes lanes. Each way out sets it anew.
    lane = _lane_within(draft, axis) if is_alone else None
    if lane and _stays_within(draft, lane, loop):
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
    loop, block = softmax.loop, draft.extents[lane]
    axis = loop.axis.data
    position = var(axis) * block + var(lane)
    # A row that is never stored needs no step, and no mask.
    tests = {part for part in _needed_to_store(draft) if _is_of_rows(draft, part, trips.looked_up_by)}
    keep = all_of(part for part in softmax.scores.keep.conjuncts() if part not in tests)
    softmax = softmax._replace(scores=softmax.scores._replace(keep=keep))
    end = None if trips.is_const else _end_of_scores(draft, keep, position, trips * block, all_of(tests))
    # Unless masks end the scores in time, a longer block must leave out those that the source never reaches.
    counts = TRUE if trips.is_const or end is not None else position < trips * block
    rewrite(softmax, counts, simplify(trips > 0, draft.extents))
    remove_dead(draft.body)
    _merge(draft, axis, lane)
    loop.stop = ExprAttr(trips * block if end is None else end)
    draft.fixed |= dict.fromkeys(trips.looked_up_by, 1) | {axis: 0}


def _end_of_scores(draft: Draft, keep: Expr, position: Expr, reached: Expr, stored: Expr) -> Expr | None:
    """Where masks put an end to each row's scores, if the loop gets that far in the rows that are `stored`."""
    margins = (margin for margin in map(margin_of, keep.conjuncts()) if margin is not None)
    # The margin of `position < end` is `end - position - 1`.
    ends = [margin + position + 1 for margin in margins]
    ends = [end for end in ends if end.variables.isdisjoint(position.variables)]
    spare = reached - minimum(*ends, bounds(position, draft.extents)[1] + 1)
    if not ends or not is_never_negative(assuming(stored, spare, draft.extents), draft.extents):
        return None
    return select(stored, simplify(minimum(*ends), draft.extents), 0)


def _needed_to_store(draft: Draft) -> set[Expr]:
    """The tests that are in every store's mask."""
    masks = [set(store.access.data.valid.conjuncts()) for store in draft.stores()]
    return set.intersection(*masks) if masks else set()


def _is_of_rows(draft: Draft, condition: Expr, single: Set[str]) -> bool:
    """Whether it compares positions that never meet with what is looked up by the `single` axes."""
    if not condition.lookups or not condition.looked_up_by <= single:
        return False
    steps = {loop.axis.data for loop in draft.loops()}
    return margin_of(condition) is not None and not any(x in steps or draft.reductions(x) for x in condition.variables)


def _drop_block_tests(draft: Draft, axis: str) -> None:
    """`if id * B >= length: return` says nothing that the stores' own masks do not.

    Where anything is stored the test holds, and so does the same test for the first program, which takes its place.
    """
    stored = _needed_to_store(draft)
    for test in sorted((part for part in stored if axis in part.variables and part.call), key=str):
        weaker = test.substitute({axis: 0})
        finer = all_of(part for part in stored if test.variables < part.variables)
        if not implies(finer, test, draft.extents) or not implies(test, weaker, draft.extents):
            continue
        loads = (op.access.data for op in tile.find(draft.body, tile.LoadOp))
        moving = (x for x in loads if any(axis in index.replaced(test, weaker).variables for index in x.index))
        masks = (all_of(part for part in load.valid.conjuncts() if part != test) for load in moving)
        if all(implies(mask, test, draft.extents) for mask in masks):  # Else it also keeps a load within its tensor.
            draft.rewrite(partial(Expr.replaced, part=test, by=weaker))


def _lane_within(draft: Draft, outer: str) -> str | None:
    """The lane with which `outer` occurs only as `outer * extent + lane`."""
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
    draft.infer_axes()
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
