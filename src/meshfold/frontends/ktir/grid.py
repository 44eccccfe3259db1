"""A KTIR grid has a program for each core. This makes of it, and of the lanes, the axes of the tensors themselves."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from meshfold.dtypes import Array
from meshfold.frontends.draft import Draft
from meshfold.frontends.ktir.memory import steps_clear
from meshfold.frontends.positions import count_positions, every_position
from meshfold.frontends.strided import Strided
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import NamesAttr
from meshfold.ir.expr import Call, Expr, all_of, expr, var
from meshfold.ir.ranges import simplify
from meshfold.ir.verify import Unordered

_MOST_TESTED = 1 << 24


def drop_idle_programs(draft: Draft) -> None:
    """Those that store nothing, as when one member of a group writes its result, and those that repeat another."""
    for axis in draft.grid:
        if not any(axis in value.variables for value in draft.expressions()) and not _is_touched_twice(draft):
            draft.extents[axis] = 1
        if draft.extents[axis] > _MOST_TESTED:
            continue
        busy = _busy_programs(draft, axis)
        gaps = np.unique(np.diff(busy)).tolist() or [0]
        if 0 < len(busy) < draft.extents[axis] and len(gaps) == 1:
            draft.extents[axis] = len(busy)
            _replace(draft, axis, var(axis) * gaps[0] + int(busy[0]))


def _busy_programs(draft: Draft, axis: str) -> Array:
    """The ids along one axis that some store's mask does not rule out."""
    programs = np.arange(draft.extents[axis])
    is_busy = np.zeros(programs.shape, bool)
    for store in _stores(draft):
        test = all_of(part for part in store.valid.conjuncts() if part.variables == {axis} and not part.lookups)
        is_busy |= test.evaluate({axis: programs}) != 0
    return programs[is_busy]


def split_lanes(draft: Draft) -> None:
    """Makes two lanes of one that an address divides, as after a reshape, so that rows stay rows.

    x[l // 64, l % 64], l < 128   =>   x[h, l], h < 2, l < 64
    """
    while found := next(_divided_lanes(draft), None):
        lane, size = found
        outer = draft.new_axis("lane", draft.extents[lane] // size)
        draft.extents[lane] = size
        _replace(draft, lane, var(outer) * size + var(lane))


def _divided_lanes(draft: Draft) -> Iterator[tuple[str, int]]:
    """Each with the number of its positions that share a quotient."""
    constants = _axes_of_constants(draft)
    free = [lane for lane in draft.lanes() if lane not in constants and not draft.reductions(lane)]
    calls = (atom for access in _accesses(draft) for atom, _ in access.index[0].terms if isinstance(atom, Call))
    for call in calls:
        if call.op not in ("//", "%") or not call.args[1].is_const:
            continue
        dividend, divisor = call.args[0], call.args[1].const
        for lane in free:
            step = dividend.coefficient(lane)
            size = divisor // step if step > 0 and divisor % step == 0 else 1
            if 1 < size < draft.extents[lane] and draft.extents[lane] % size == 0:
                yield lane, size


def widen_grid(draft: Draft, arrays: Mapping[str, Strided]) -> None:
    """Raises Unordered if blocks of the new grid could store to one element."""
    if not any(map(tile.loops_around, draft.stores())):
        in_all = frozenset.intersection(*(store.index[0].variables for store in _stores(draft)))
        draft.grid += [lane for lane in draft.lanes() if lane in in_all and not draft.reductions(lane)]
    while found := next(_joins(draft, arrays), None):
        _join(draft, *found)
    if not all(_lanes_stay_apart(draft, store) for store in _stores(draft)):
        raise Unordered


def _accesses(draft: Draft) -> list[Access]:
    return [op.access.data for op in draft.accesses()]


def _stores(draft: Draft) -> list[Access]:
    return [op.access.data for op in draft.stores()]


def _axes_of_constants(draft: Draft) -> frozenset[str]:
    """These are in types alone, which `_replace` leaves as they are."""
    return tile.axes_of(*(op.result for op in tile.find(draft.body, tile.ConstantOp)))


def _is_touched_twice(draft: Draft) -> bool:
    """Whether any tensor that is stored to has another access."""
    stored = draft.stored_tensors()
    return sum(access.tensor in stored for access in _accesses(draft)) > len(stored)


def _replace(draft: Draft, axis: str, value: Expr) -> None:
    draft.rewrite(lambda each: simplify(each.substitute({axis: value}), draft.extents))


def _joins(draft: Draft, arrays: Mapping[str, Strided]) -> Iterator[tuple[str, str, int]]:
    """Each inner and outer axis that could be one, with the outer's step."""
    bound = _axes_of_constants(draft).union(*(loop.stop.data.variables for loop in draft.loops()))
    summed = [lane for lane in draft.lanes() if draft.reductions(lane)]
    axes = [axis for axis in (*draft.grid, *summed) if draft.extents[axis] > 1 and axis not in bound]
    for inner, outer in itertools.permutations(axes, 2):
        if step := _step(draft, arrays, inner, outer):
            yield inner, outer, step


def _step(draft: Draft, arrays: Mapping[str, Strided], inner: str, outer: str) -> int:
    """The `step` with which two axes occur only as `inner + step * outer`, in one dimension of each tensor, or 0."""
    strides = {
        (access.tensor, access.index[0].coefficient(inner), access.index[0].coefficient(outer))
        for access in _accesses(draft)
    }
    step = min((far // near for _, near, far in strides if near), default=0)
    if not 0 < step <= draft.extents[inner] or draft.reductions(inner) != draft.reductions(outer):
        return 0
    if any(near < stride <= far for tensor, near, far in strides for stride in arrays[tensor].strides):
        return 0
    # Where blocks overlap, they compute the same values twice. Once is enough, unless something counts them.
    if step < draft.extents[inner] and (draft.reductions(inner) or _is_touched_twice(draft)):
        return 0
    shifted = {inner: var(inner) - var(outer) * step}
    return 0 if any(outer in value.substitute(shifted).variables for value in draft.expressions()) else step


def _join(draft: Draft, inner: str, outer: str, step: int) -> None:
    for op in draft.reductions(outer):
        op.over = NamesAttr(tuple(axis for axis in op.over.data if axis != outer))
    draft.extents[inner] += step * (draft.extents[outer] - 1)
    draft.extents[outer] = 1
    _replace(draft, outer, expr(0))
    if outer in draft.grid:
        draft.grid[:] = [inner if axis == outer else axis for axis in draft.grid if axis != inner]
    if draft.hints[inner] in ("", "lane"):
        draft.hints[inner] = draft.hints[outer]


def _lanes_stay_apart(draft: Draft, store: Access) -> bool:
    """Indices that are loaded are taken on trust."""
    (offset,), axes = store.index, sorted(store.axes)
    if store.tables or (offset.is_affine and steps_clear(offset, {a: draft.extents[a] for a in offset.variables})):
        return True
    if count_positions(axes, draft.extents) > _MOST_TESTED:
        return False
    lanes = every_position(axes, draft.extents)
    elements, valid = np.broadcast_arrays(offset.evaluate(lanes), store.valid.evaluate(lanes))
    written = elements[valid != 0]
    return len(np.unique(written)) == len(written)
