"""The rules that make a whole Kernel mean one thing, whatever its blocks and their order."""

from xdsl.ir import Operation

from meshfold.errors import Error
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import place_of
from meshfold.ir.expr import TRUE, Expr, var
from meshfold.ir.ranges import Extents, bounds, bounds_where, greatest
from meshfold.ir.storage import flat_offset
from meshfold.ir.tile import Kernel, names, refuse

MAX_EXTENT = 1 << 31


class Unordered(Error):
    """A kernel's result would depend on the order of two accesses to a tensor that is not `ordered`."""


def verify_kernel(kernel: Kernel) -> None:
    """Raises Error, with the source line, if the kernel breaks a rule."""
    for op in kernel.walk():
        op.verify_()
    check_extents(kernel)
    if not kernel.outputs:
        raise refuse(kernel, f"{kernel.title.data} stores nothing, so there is nothing to plan.")
    for op in kernel.body.walk():
        _check_axes(kernel, op)
    for access in kernel.accesses:
        check_bounds(access, kernel.tensors[access.access.data.tensor].shape, kernel.extents)
    if stored_tables := kernel.tables.intersection(kernel.outputs):
        raise refuse(kernel, f"{min(stored_tables)} is both used as an index and stored to. Store to a second tensor.")
    for store in tile.find(kernel, tile.StoreOp):
        _check_store(kernel, store)
    for loop in tile.find(kernel, tile.ForOp):
        if not kernel.axes[loop.axis.data].block:
            _check_carried(loop)


def check_extents(kernel: Kernel) -> None:
    for axis in kernel.axes.values():
        if not 0 < axis.extent <= MAX_EXTENT:
            raise refuse(kernel, f"axis {axis.name} has {axis.extent:,} elements; 1 to {MAX_EXTENT:,} work.")


def _check_carried(loop: tile.ForOp) -> None:
    """A value that changes in each step, whatever lanes the step has, counts the blocks."""
    for carried, following in zip(loop.block.args, tile.yielded(loop.block), strict=True):
        sources = tile.sources_within(loop, following)
        if following is not carried and carried in sources and loop.axis.data not in tile.axes_of(*sources):
            raise refuse(
                following.owner if isinstance(following.owner, Operation) else loop,
                f"this changes once for each block of {loop.axis.data}, so the result would depend on the plan. "
                "Sum over the block's lanes instead, or fix the loop's `block`.",
            )


def _check_axes(kernel: Kernel, op: Operation) -> None:
    open_loops = [loop.axis.data for loop in tile.loops_around(op)]
    used = tile.axes_of(*op.results)
    if isinstance(op, tile.StoreOp):
        used = op.access.data.axes
    if isinstance(op, tile.ForOp):
        used |= op.stop.data.variables
        if op.axis.data in (*kernel.grid, *open_loops):
            raise refuse(op, f"axis {op.axis.data} is already being iterated here. Give this loop its own.")
    if undeclared := used.difference(kernel.axes):
        raise refuse(op, f"the axes {names(undeclared)} are not declared.")
    if isinstance(op, tile.ForOp):
        box = {axis: (var(axis), var(axis)) for axis in op.stop.data.variables if kernel.axes[axis].block != 1}
        if greatest(op.stop.data, box) is None:
            raise refuse(op, f"the loop's end, {op.stop.data}, must only rise or only fall along each axis.")
    if closed := used.intersection(kernel.loop_axes).difference(open_loops):
        raise refuse(op, f"axis {names(closed)} is used outside its loop.")
    if isinstance(op, tile.DotOp | tile.ReduceOp) and (parallel := set(op.over.data) & set(kernel.grid)):
        raise refuse(op, f"axis {names(parallel)} is parallel, so it cannot be reduced. Make it a loop.")


def check_bounds(op: tile.LoadOp | tile.StoreOp, shape: tuple[int, ...], extents: Extents) -> None:
    access = op.access.data
    if len(shape) != len(access.index):
        raise refuse(op, f"{access.tensor} has {len(shape)} dimensions, and {len(access.index)} indices.")
    for dimension, (index, size) in enumerate(zip(access.index, shape, strict=True)):
        if not index.is_affine or access.valid != TRUE:
            continue  # Its bounds would not be exact. The simulator checks it.
        low, high = bounds(index, extents)
        if low < 0 or high >= size:
            raise refuse(
                op,
                f"index {index} runs from {low} to {high}, but dimension {dimension} of {access.tensor} has "
                f"{size} elements. Check the shapes, or mask the access.",
            )


def _check_store(kernel: Kernel, store: tile.StoreOp) -> None:
    tensor = store.access.data.tensor
    others = [op for op in kernel.accesses if op is not store and op.access.data.tensor == tensor]
    _check_indexed(kernel, store, is_alone=not others)
    if tensor in kernel.signature.data.ordered:
        return
    for other in others:
        if not _order_is_harmless(kernel, store, other):
            raise Unordered(
                f"{place_of(other)}: this access may touch elements of {tensor} that are stored at "
                f"{place_of(store)}, and blocks run in no fixed order. Use a second tensor, or a second kernel."
            )


def _check_indexed(kernel: Kernel, store: tile.StoreOp, is_alone: bool) -> None:
    """Each axis along which a store or its value changes must tell its elements apart."""
    access = store.access.data
    changing = {loop.axis.data for loop in tile.loops_around(store)} | tile.axes_of(store.value)
    # Blocks of the grid may all write one value to one place, so long as nothing else touches it.
    if access.combine or not is_alone:
        changing.update(kernel.grid)
    indexed = frozenset(access.repeats).union(*(index.variables for index in access.index))
    lost = {axis for axis in changing - indexed if kernel.extents[axis] > 1 and not _fixed_by_predicate(access, axis)}
    if lost:
        raise Unordered(
            f"{place_of(store)}: every position along {names(lost)} writes the same elements of {access.tensor}. "
            "Index the store by that axis, or reduce over it."
        )


def _order_is_harmless(kernel: Kernel, store: tile.StoreOp, other: tile.LoadOp | tile.StoreOp) -> bool:
    """For two accesses to one tensor: each lane updates an element of its own, or they commute, or they are apart."""
    ours, theirs = store.access.data, other.access.data
    if isinstance(other, tile.LoadOp) and theirs.index == ours.index:
        loads_first = kernel.accesses.index(other) < kernel.accesses.index(store)
        if loads_first and not ours.repeats and not ours.tables and _is_one_to_one(kernel, ours):
            return True
    if ours.combine and theirs.combine == ours.combine:
        return True
    return _disjoint(kernel, ours, theirs)


def _is_one_to_one(kernel: Kernel, access: Access) -> bool:
    """Whether each axis plainly steps over all that the axes within it reach."""
    for index in access.index:
        reach = 1
        for atom, stride in sorted(index.terms, key=lambda term: abs(term[1])):
            if not isinstance(atom, str) or abs(stride) < reach:
                return False
            reach += abs(stride) * bounds_where(var(atom), access.valid, kernel.extents)[1]
    return True


def _fixed_by_predicate(access: Access, axis: str) -> bool:
    return var(axis).equals(0) in access.valid.conjuncts()


def _disjoint(kernel: Kernel, first: Access, second: Access) -> bool:
    """Whether they keep apart along some dimension, or in the flat tensor."""
    shape, extents = kernel.tensors[first.tensor].shape, kernel.extents
    offsets = flat_offset(first.index, shape), flat_offset(second.index, shape)
    for one, other in (*zip(first.index, second.index, strict=True), offsets):
        if _are_apart(bounds_where(one, first.valid, extents), bounds_where(other, second.valid, extents)):
            return True
        if any(_interleave(one, other, abs(factor), extents) for _, factor in one.terms):
            return True
    return False


def _interleave(one: Expr, other: Expr, period: int, extents: Extents) -> bool:
    """Whether they keep to different parts of every period, as `2 * n` and `2 * n + 1` do."""
    ours, theirs = (bounds(each.divided(period)[1], extents) for each in (one, other))
    return all(0 <= end < period for end in (*ours, *theirs)) and _are_apart(ours, theirs)


def _are_apart(one: tuple[int, int], other: tuple[int, int]) -> bool:
    """For two ranges, each given by its least and its greatest value."""
    return one[1] < other[0] or other[1] < one[0]
