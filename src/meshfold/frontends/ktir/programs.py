"""Program ids, and reductions between programs.

A group's reduction becomes an ordinary one, over the group's members, of the value as each of them would compute it.
Which cores then share that work is the plan's choice.
"""

from dataclasses import dataclass, replace

import numpy as np

from meshfold.dtypes import Array, i64
from meshfold.frontends.ktir.combiners import combining
from meshfold.frontends.ktir.elementwise import checked
from meshfold.frontends.ktir.lifter import Handler, Lifter
from meshfold.frontends.ktir.shapes import reshaped
from meshfold.frontends.ktir.structured import reduced
from meshfold.frontends.ktir.syntax import Op
from meshfold.frontends.ktir.values import Asking, Element, Index, Tensor, shape_of
from meshfold.frontends.ktir.views import membership
from meshfold.ir.expr import Expr, expr, var
from meshfold.support.mlir_syntax import AffineSet, Pair

MAX_COOPERATING = 1024


@dataclass(frozen=True)
class Future:
    groups: Array
    producers: Array
    """A row of flat program ids for each group."""
    partials: list[Tensor]


def _ids(lifter: Lifter, op: Op) -> list[Tensor]:
    grid, count = lifter.trace.draft.grid, len(op.types)
    if count == 1:
        return [lifter.scalar(lifter.program, i64)]
    if any(lifter.trace.draft.extents[axis] > 1 for axis in grid[count:]):
        raise op.error(f"this gives {count} ids, but the function's grid has {len(grid)} dimensions.")
    return [lifter.scalar(var(grid[d]) if d < len(grid) else expr(0), i64) for d in range(count)]


def _members(lifter: Lifter, op: Op, key: str, groups: Array) -> Array:
    """For each group and program, whether the program is in the set `key`."""
    inside = membership(op, op.setting(key, AffineSet), [var("program")], [var("group")])
    programs = np.arange(_program_count(lifter, op))
    found = inside.evaluate({"program": programs.astype(object), "group": groups[:, None].astype(object)})
    return np.broadcast_to(found, (len(groups), len(programs))).astype(bool)


def _program_count(lifter: Lifter, op: Op) -> int:
    count = lifter.programs
    if count > MAX_COOPERATING:
        raise op.error(f"the grid has {count:,} programs, and at most {MAX_COOPERATING:,} can reduce together.")
    return count


def _group_of(lifter: Lifter, op: Op, members: Array) -> Expr:
    """Each member's group, by its place among the groups, as an expression of the program's ids."""
    groups, programs = np.nonzero(members)
    flat, count = lifter.program, len(members)
    for run in range(1, members.shape[1] + 1):
        if np.array_equal(programs // run % count, groups):
            return lifter.simplify(flat // run % count)
    raise op.error("each group must be one run of programs, or every so many of them, and no program may be in two.")


def _spacing(numbers: Array) -> int:
    return int(numbers[1] - numbers[0]) if len(numbers) > 1 else 0


def _produce(lifter: Lifter, op: Op) -> list[Future]:
    sets = [each.value for each in op.types[0].parameters if isinstance(each, Pair) and each.key == "groups"]
    if not sets or not isinstance(sets[0], AffineSet):
        raise op.error("a future's type must give its groups, as a set.")
    tried = np.arange(_program_count(lifter, op))
    inside = membership(op, sets[0], [var("group")], []).evaluate({"group": tried.astype(object)})
    groups = tried[np.broadcast_to(inside, tried.shape) != 0]
    members = _members(lifter, op, "producer_tiles_per_group", groups)
    sizes = set(members.sum(axis=1).tolist())
    if len(sizes) != 1 or 0 in sizes or len(set(np.diff(groups).tolist())) > 1:
        raise op.error(f"the groups must be evenly numbered and of one size; they have {sorted(sizes)} producers.")
    group = _group_of(lifter, op, members) * _spacing(groups) + int(groups[0])
    yielded = lifter.run(op.regions[0], [lifter.scalar(group, i64)], op)
    partials = [each for each in yielded if isinstance(each, Tensor)]
    if not partials or len(partials) < len(yielded):
        raise op.error("ktdp.inter_tile_produce must yield tensors.")
    return [Future(groups, np.nonzero(members)[1].reshape(len(groups), -1), partials)]


def _reduce(lifter: Lifter, op: Op) -> list[Tensor]:
    if len(op.operands) != 1:
        raise op.error("ktdp.inter_tile_reduce takes one future.")
    future, region = lifter.get(op.operands[0], Future), op.regions[0]
    count, producers = len(future.partials), future.producers
    if len(op.types) != count or len(region.arguments) != 2 * count:
        raise op.error(
            f"this future holds {count} values, so the reduction needs as many results and pairs of arguments."
        )
    group = _group_of(lifter, op, _members(lifter, op, "consumer_tiles_per_group", future.groups))
    groups, size = producers.shape
    first, apart, step = int(producers[0, 0]), _spacing(producers[:, 0]), _spacing(producers[0])
    if not np.array_equal(producers, first + np.add.outer(np.arange(groups) * apart, np.arange(size) * step)):
        raise op.error("the groups' producers must be evenly spaced.")
    strides, extents = lifter.strides, lifter.trace.draft.extents

    def result(number: int) -> Tensor:
        partial = future.partials[number]
        combiner, rest = combining(op, region, number, number)
        if rest.yielded[0].name != region.arguments[count + number][0].name:
            raise op.error("ktdp.inter_tile_reduce must combine its two arguments, and nothing else.")

        def recipe(index: Index, ask: Asking) -> Element:
            (rank,) = ask.drafting.lanes([size], ask.site, ask.variables(index))
            member = ask.own(group) * apart + rank * step + first
            ids = tuple((axis, ask.simplify(member // stride % extents[axis])) for axis, stride in strides.items())
            term = replace(ask, program=ids).data(partial, index)
            return reduced(ask, combiner.function, term, sorted(rank.variables), partial.dtype)

        kind = op.types[number]
        return checked(op, reshaped(op, lifter.tensor(partial.shape, partial.dtype, recipe), shape_of(kind, op)), kind)

    return [result(number) for number in range(count)]


HANDLERS: dict[str, Handler] = {
    "ktdp.get_compute_tile_id": _ids,
    "ktdp.inter_tile_produce": _produce,
    "ktdp.inter_tile_reduce": _reduce,
}
