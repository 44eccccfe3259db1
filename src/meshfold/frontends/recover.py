"""From a front end's draft to a Kernel: axes are told apart, blocks merged, and offsets made indices."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.errors import Error
from meshfold.frontends.accumulators import reduce_within_loops
from meshfold.frontends.coordinates import recover_coordinates
from meshfold.frontends.draft import Draft
from meshfold.frontends.merge import merge_blocks
from meshfold.frontends.races import check_races
from meshfold.frontends.softmax.fusing import fuse_softmaxes
from meshfold.frontends.strided import Strided, delinearised, divided
from meshfold.frontends.subdivide import subdivide
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, like
from meshfold.ir.expr import TRUE, Expr, expr, var
from meshfold.ir.implication import implies
from meshfold.ir.ranges import greatest, simplify
from meshfold.ir.simplify import infer_combines, simplify_block, widen_types
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature
from meshfold.ir.verify import Unordered, check_bounds, verify_kernel

_ROW_WIDTHS = (1024, 512, 256, 128, 64, 32)


def recover(draft: Draft, arrays: Mapping[str, Strided]) -> Kernel:
    for dims, op in draft.distinct:
        axes = [draft.resolved(var(dim)) for dim in dims if dim]
        if len(set(axes)) < len(axes):
            raise tile.refuse(op, "one loaded dimension is used along two dimensions of a value. Load it twice.")
    draft.substitute({axis: draft.resolved(var(axis)) for axis in draft.same})
    _tidy(draft)
    fuse_softmaxes(draft)
    _inline_single_steps(draft)
    reduce_within_loops(draft)
    _tidy(draft)
    recover_coordinates(draft)
    if not draft.in_order:
        try:
            return _kernel(draft.copy(), dict(arrays))
        except Unordered:
            if draft.is_regridded:
                raise
            draft.in_order = True
    kernel = _kernel(draft, dict(arrays))
    check_races(kernel)
    return kernel


def _kernel(draft: Draft, arrays: dict[str, Strided]) -> Kernel:
    _mark_repeated_stores(draft)
    merge_blocks(draft)
    _mask_steps_past_stops(draft)
    if not draft.in_order:
        _split_flat_axes(draft, arrays)
        subdivide(draft)
    draft.grid = [axis for axis in draft.grid if draft.extents[axis] > 1] or draft.grid[:1]
    _tidy(draft)
    draft.name_axes()
    tables = tile.tables_in(draft.body)
    for name in sorted(name for name in tables if not arrays[name].is_dense):
        raise Error(
            f"{draft.title}: {name} holds indices, and has the strides {arrays[name].strides}. Pass a contiguous copy."
        )
    used = [name for name in arrays if name in tables or _accesses(draft, name)]
    parameters = [_index_tensor(draft, name, arrays[name]) for name in used]
    _tidy(draft)
    stored = {op.access.data.tensor for op in tile.find(draft.body, tile.StoreOp)}
    ordered = tuple(name for name in used if draft.in_order and name in stored)
    declared = tuple(Axis(name, extent, draft.fixed.get(name, 0)) for name, extent in draft.extents.items())
    kernel = Kernel(draft.title, Signature(tuple(parameters), declared, tuple(draft.grid), ordered), draft.body)
    kernel.location = draft.location
    infer_combines(kernel)
    verify_kernel(kernel)
    return kernel


def _inline_single_steps(draft: Draft) -> None:
    for loop in [loop for loop in tile.find(draft.body, tile.ForOp) if loop.stop.data == expr(1)]:
        end, draft.extents[loop.axis.data] = loop.block.last_op, 1
        assert end
        Rewriter.inline_block(loop.block, InsertPoint.before(loop), loop.initial)
        Rewriter.replace_op(loop, [], list(end.operands))
        Rewriter.erase_op(end)


def _mark_repeated_stores(draft: Draft) -> None:
    for op in tile.find(draft.body, tile.StoreOp):
        access, steps = op.access.data, {loop.axis.data for loop in tile.loops_around(op)}
        repeating = (
            {*draft.grid, *steps, *tile.axes_of(op.value)} if access.combine else steps if draft.in_order else ()
        )
        repeats = sorted(
            axis for axis in repeating if draft.extents[axis] > 1 and axis not in access.index[0].variables
        )
        op.access = AccessAttr(replace(access, repeats=tuple(repeats)))


def _mask_steps_past_stops(draft: Draft) -> None:
    """Cores may take steps beyond their own loop's end, to stay in step, and must touch nothing new there."""
    for loop in tile.find(draft.body, tile.ForOp):
        stop = loop.stop.data
        for op in (op for op in loop.walk() if isinstance(op, tile.LoadOp | tile.StoreOp) and not stop.is_const):
            access = op.access.data
            is_own = isinstance(op, tile.StoreOp) or stop.lookups or not stop.variables.isdisjoint(access.axes)
            # A load is for all the lanes of an axis that it lacks, so it goes as far as any of them does.
            lacked = (axis for axis in stop.variables - access.axes if draft.fixed.get(axis) != 1)
            furthest = greatest(stop, {axis: (expr(0), expr(draft.extents[axis] - 1)) for axis in lacked})
            if is_own and loop.axis.data in access.axes:
                counts = var(loop.axis.data) < (stop if furthest is None or isinstance(op, tile.StoreOp) else furthest)
                if not implies(access.valid, counts, draft.extents):
                    op.access = AccessAttr(replace(access, valid=access.valid & counts))
    widen_types(draft.body)


def _tidy(draft: Draft) -> None:
    draft.rewrite(lambda value: simplify(value, draft.extents))
    for op in list(draft.body.walk()):
        if isinstance(op, tile.DotOp | tile.ReduceOp) and all(draft.extents[axis] == 1 for axis in op.over.data):
            _drop_sum_of_one_term(op)
        elif isinstance(op, tile.MaskOp) and op.keep.data == TRUE:
            Rewriter.replace_op(op, [], [op.value])
        elif isinstance(op, tile.LoadOp) and op.access.data.valid == TRUE:
            op.access = AccessAttr(replace(op.access.data, fill=0.0))
    iterated = {*draft.grid, *(loop.axis.data for loop in tile.find(draft.body, tile.ForOp))}
    draft.substitute({axis: expr(0) for axis, extent in draft.extents.items() if extent == 1 and axis not in iterated})
    simplify_block(draft.body)


def _drop_sum_of_one_term(op: tile.DotOp | tile.ReduceOp) -> None:
    dtype = tile.dtype_of(op.result)
    steps = [tile.MapOp("mul" if isinstance(op, tile.DotOp) else "copy", op.operands[:2], dtype)]
    steps += [tile.MapOp("add", [steps[0].result, addend], dtype) for addend in op.operands[2:]]
    Rewriter.replace_op(op, [like(op, step) for step in steps])


def _accesses(draft: Draft, tensor: str) -> list[tile.LoadOp | tile.StoreOp]:
    return [
        op for op in draft.body.walk() if isinstance(op, tile.LoadOp | tile.StoreOp) and op.access.data.tensor == tensor
    ]


def _split_flat_axes(draft: Draft, arrays: dict[str, Strided]) -> None:
    """A parallel axis that runs through whole tensors becomes rows and columns, and vectors become matrices."""
    for axis in [axis for axis in draft.grid if axis not in draft.fixed]:
        extent, offsets = (
            draft.extents[axis],
            {name: {op.access.data.index[0] for op in _accesses(draft, name)} for name in arrays},
        )
        flat = [name for name, array in arrays.items() if var(axis) in offsets[name] and array.is_dense]
        widths = [arrays[name].shape[-1] for name in flat if len(arrays[name].shape) > 1]
        if flat and len(draft.used_axes()) - sum(draft.extents[other] == 1 for other in draft.used_axes()) == 1:
            widths += [width for width in _ROW_WIDTHS if extent >= 32 * width]
        if width := next((width for width in widths if 1 < width < extent and extent % width == 0), 0):
            rows, columns = draft.new_axis("row", extent // width), draft.new_axis("column", width)
            draft.grid[draft.grid.index(axis) : draft.grid.index(axis) + 1] = rows, columns
            draft.substitute({axis: var(rows) * width + var(columns)})
            for name in flat:
                if arrays[name].shape == (extent,) and len(offsets[name]) == 1:
                    arrays[name] = arrays[name].with_shape((extent // width, width))


class _Awkwardness(NamedTuple):
    """Of a view of a tensor, the worst first."""

    gathers: int
    stacks_in_tiles: int
    """Tiles that span the axis of a stack of products, such as heads. A block would have a tile's worth of those."""
    thinness: float


def _index_tensor(draft: Draft, name: str, array: Strided) -> Parameter:
    """Gives a tensor's accesses an index for each dimension: windows where they can be, else gathers."""
    ops = _accesses(draft, name)

    def best_of(views: Iterable[Strided]) -> tuple[_Awkwardness, Strided, list[tuple[Expr, ...] | None]]:
        tried = ((view, [delinearised(op.access.data, view, draft.extents) for op in ops]) for view in views)
        return min(((_awkwardness(draft, found), view, found) for view, found in tried), key=itemgetter(0))

    usual, view, indices = best_of(array.views())
    if usual.stacks_in_tiles and array.is_dense and (thin := best_of(array.thin_views()))[0][:2] < usual[:2]:
        _, view, indices = thin
    for op, index in zip(ops, indices, strict=True):
        if index is None:
            if not array.is_dense:
                raise tile.refuse(
                    op, f"the addresses into {name} do not follow its strides, {array.strides}. Pass a contiguous copy."
                )
            check_bounds(op, (math.prod(array.shape),), draft.extents)
            index = divided(op.access.data.index[0], view)
        op.access = AccessAttr(replace(op.access.data, index=index))
    return Parameter(name, view.shape, array.dtype)


def _awkwardness(draft: Draft, indices: Sequence[tuple[Expr, ...] | None]) -> _Awkwardness:
    windows = [index for index in indices if index is not None]
    dots = tile.find(draft.body, tile.DotOp)
    stacked = {
        axis for dot in dots for axis in tile.axes_of(dot.lhs) & tile.axes_of(dot.rhs) & tile.axes_of(dot.result)
    }
    spanned = (axis for index in windows for axis in Access("", index).layout[-2:])
    spoilt = sum(axis in stacked and not draft.fixed.get(axis) for axis in spanned)
    return _Awkwardness(len(indices) - len(windows), spoilt, sum(_thinness(draft, index) for index in windows if index))


def _thinness(draft: Draft, index: tuple[Expr, ...]) -> float:
    """Blocks move best as many long rows. Lanes make better rows than programs, which may be dealt one to a core."""
    rows = (None, *Access("", index).runs)[-2]
    height = 1 if rows is None else draft.fixed.get(rows) or draft.extents[rows]
    return 1 / min(height, _ROW_WIDTHS[-1]) + (rows in draft.grid) / 1000
