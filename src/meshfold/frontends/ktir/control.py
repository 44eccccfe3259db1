"""`scf.for` and `scf.if`."""

from collections.abc import Sequence
from dataclasses import replace

from xdsl.ir import Block

from meshfold.dtypes import boolean
from meshfold.frontends.ktir.elementwise import checked, mapped
from meshfold.frontends.ktir.lifter import Handler, Lifter
from meshfold.frontends.ktir.syntax import Op
from meshfold.frontends.ktir.values import Asking, Carried, Element, Index, Loop, Site, Tensor
from meshfold.ir import tile
from meshfold.ir.expr import FALSE, ceil_div, expr, maximum, var
from meshfold.ir.ranges import bounds, is_bounded
from meshfold.ir.verify import MAX_EXTENT


def _results(op: Op, yielded: Sequence[object]) -> list[Tensor]:
    tensors = [each for each in yielded if isinstance(each, Tensor)]
    if not len(tensors) == len(yielded) == len(op.types):
        raise op.error(f"{op.name} has {len(op.types)} results, and must take and yield a tensor or a scalar for each.")
    return [checked(op, each, kind) for each, kind in zip(tensors, op.types, strict=True)]


def _if(lifter: Lifter, op: Op) -> list[Tensor]:
    """Both branches run, with the condition as a mask on their loads and stores."""
    (condition,) = lifter.operands(op, 1)
    if condition.shape or condition.dtype is not boolean:
        raise op.error(f"the condition of scf.if must be an i1, not {condition}.")
    has_effects = any(each.name.startswith("ktdp.") for region in op.regions for each in region.walk())
    conditions = [lifter.reached] * 2
    if has_effects and lifter.body is not None:
        test = lifter.index(op.operands[0])
        conditions = [lifter.simplify(lifter.reached & taken) for taken in (test, ~test)]
    branches = []
    for region, reached in zip(op.regions, conditions, strict=True):
        if reached != FALSE:
            with lifter.changed(reached=reached):
                branches.append(_results(op, lifter.run(region, [], op)))
    lifter.enter(op)
    if len(branches) == 1:
        return branches[0]
    return [mapped(lifter, op, "select", [condition, *pair], pair[0].dtype) for pair in zip(*branches, strict=True)]


def _for(lifter: Lifter, op: Op) -> list[Tensor]:
    start, end = map(lifter.index, op.operands[:2])
    (step,) = lifter.numbers(op, [op.operands[2].name], "step")
    initial = _results(op, lifter.operands(op)[3:])
    if step < 1:
        raise op.error(f"this loop's step is {step}, and must be positive.")
    trips = lifter.simplify(maximum(ceil_div(end - start, step), 0))
    if trips == expr(0):
        return initial

    (region,) = op.regions
    counter = region.arguments[0][0].name
    counts_in = lifter.get(op.operands[0], Tensor).dtype
    may_repeat_itself = trips.is_const and not initial and counter not in op.mentions
    if trips == expr(1) or (may_repeat_itself and _repeats_itself(lifter, op)):
        return _results(op, lifter.run(region, [lifter.scalar(start, counts_in), *initial], op))

    extents = lifter.trace.draft.extents
    most = bounds(trips, extents)[1]
    if not is_bounded(trips, extents) or most > MAX_EXTENT:
        raise op.error(f"this loop's trips must have a bound below {MAX_EXTENT:,}. Clamp its end with arith.minsi.")
    axis = lifter.trace.draft.new_axis(counter.removeprefix("%"), max(1, most))
    loop = Loop(lifter.site, axis, trips, initial=initial)
    assert lifter.body is not None
    lifter.body.append(loop)
    position, inside = start + var(axis) * step, Site(op, (*lifter.site.loops, loop))
    loop.body.append(inside)
    reached = lifter.reached if initial else lifter.simplify(lifter.reached & (position < end))
    stores = len(lifter.trace.stores)
    with lifter.changed(site=inside, body=loop.body, latest={}, reached=reached):
        now = [_carried(loop, number, inside, is_final=False) for number in range(len(initial))]
        loop.yielded = _results(op, lifter.run(region, [lifter.scalar(position, counts_in), *now], op))
        loop.end = Site(op, inside.loops)
        loop.body.append(loop.end)
    for store in lifter.trace.stores[stores:]:
        lifter.latest.pop(store.access.tensor, None)
    lifter.enter(op)
    return [_carried(loop, number, lifter.site, is_final=True) for number in range(len(initial))]


def _repeats_itself(lifter: Lifter, op: Op) -> bool:
    """Whether a loop that ignores its counter reads nothing that an earlier step stored, so that one step is enough."""
    trace = lifter.trace
    if op not in trace.repeating:
        trial = replace(trace, stores=[], loads=[], order={}, draft=trace.drafting().draft)
        first = lifter.get(op.operands[0], Tensor)
        replace(lifter, trace=trial, body=[], latest={}).run(op.regions[0], [first], op)
        loaded = {load.tensor for load in trial.loads}
        trace.repeating[op] = loaded.isdisjoint(store.access.tensor for store in trial.stores)
    return trace.repeating[op]


def _carried(loop: Loop, number: int, site: Site, is_final: bool) -> Tensor:
    """The loop learns what it must carry as elements are asked for."""
    like, op = loop.initial[number], loop.site.op

    def recipe(index: Index, ask: Asking) -> Element:
        if ask.moves_with_other_loops(index, loop.site) or ask.own(loop.trips) != loop.trips:
            raise op.error(
                "a value that this loop carries is used at an index that changes with another loop's steps, or by "
                "a program whose loop has other trips. That is not supported."
            )
        known, key = ask.drafting.carried[loop], (number, index, ask.program)
        if key not in known:
            kind, body = tile.tile_type(ask.variables(index), like.dtype), ask.drafting.bodies[loop]
            # It is entered first, as its next value will ask for this one.
            known[key] = carried = Carried(body.insert_arg(kind, len(body.args)), Block(arg_types=[kind]).args[0])
            carried.initial = replace(ask, site=loop.site).data(like, index)
            if loop.end:
                carried.following = replace(ask, site=loop.end).data(loop.yielded[number], index)
        return known[key].final if is_final else known[key].now

    return Tensor(like.shape, like.dtype, site, recipe)


HANDLERS: dict[str, Handler] = {"scf.for": _for, "scf.if": _if}
