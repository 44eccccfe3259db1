"""From a front end's draft to a Kernel: axes are told apart, blocks merged, and offsets made indices."""

from collections.abc import Mapping
from dataclasses import replace

from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.errors import Error
from meshfold.frontends.accumulators import reduce_within_loops
from meshfold.frontends.bit_fields import unpack_in_floats
from meshfold.frontends.coordinates import recover_coordinates
from meshfold.frontends.crowding import relieve_crowding
from meshfold.frontends.draft import Draft
from meshfold.frontends.indexing import index_tensor, split_flat_axes
from meshfold.frontends.masks import join_stores_of_branches, mask_by_lookups
from meshfold.frontends.merge import merge_blocks
from meshfold.frontends.races import check_races
from meshfold.frontends.softmax.fusing import fuse_softmaxes
from meshfold.frontends.strided import Strided
from meshfold.frontends.subdivide import subdivide
from meshfold.frontends.trimming import trim_axes
from meshfold.ir import tile
from meshfold.ir.attributes import AccessAttr, like
from meshfold.ir.expr import TRUE, expr, var
from meshfold.ir.implication import implies
from meshfold.ir.ranges import greatest, simplify
from meshfold.ir.simplify import infer_combines, simplify_block, widen_types
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature
from meshfold.ir.verify import Unordered, verify_kernel


def recover(draft: Draft, arrays: Mapping[str, Strided]) -> Kernel:
    _settle_axes(draft)
    _tidy(draft)
    fuse_softmaxes(draft)
    _inline_single_steps(draft)
    reduce_within_loops(draft)
    _tidy(draft)
    recover_coordinates(draft)
    _tidy(draft)
    join_stores_of_branches(draft)
    _tidy(draft)
    # Free blocks give the most plans. If some accesses turn out to need their order, the source's blocks are kept.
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


def _settle_axes(draft: Draft) -> None:
    """Leaves one name for each axis that has turned out to have several."""
    for dims, op in draft.distinct:
        axes = [draft.resolved(var(dim)) for dim in dims if dim]
        if len(set(axes)) < len(axes):
            raise tile.refuse(op, "one loaded dimension is used along two dimensions of a value. Load it twice.")
    draft.substitute({axis: draft.resolved(var(axis)) for axis in draft.same})
    draft.origins = {}  # They are in terms of axes that are gone.


def _kernel(draft: Draft, arrays: dict[str, Strided]) -> Kernel:
    _mark_repeated_stores(draft)
    merge_blocks(draft)
    trim_axes(draft)
    _mask_steps_past_stops(draft)
    mask_by_lookups(draft)
    unpack_in_floats(draft)
    if not draft.in_order:
        split_flat_axes(draft, arrays)
    subdivide(draft)
    draft.grid = [axis for axis in draft.grid if draft.extents[axis] > 1] or draft.grid[:1]
    _tidy(draft)
    draft.name_axes()
    parameters = _index_tensors(draft, arrays)
    _tidy(draft)
    relieve_crowding(draft)

    kernel = Kernel(draft.title, _signature(draft, parameters), draft.body)
    kernel.location = draft.location
    infer_combines(kernel)
    verify_kernel(kernel)
    return kernel


def _index_tensors(draft: Draft, arrays: Mapping[str, Strided]) -> tuple[Parameter, ...]:
    """Those that the draft uses."""
    tables = tile.tables_in(draft.body)
    for name in sorted(tables):
        if not arrays[name].is_dense:
            strides = arrays[name].strides
            raise Error(f"{draft.title}: {name} holds indices, and has the strides {strides}. Pass a contiguous copy.")
    used = [name for name in arrays if name in tables or draft.accesses(name)]
    return tuple(index_tensor(draft, name, arrays[name]) for name in used)


def _signature(draft: Draft, parameters: tuple[Parameter, ...]) -> Signature:
    stored = draft.stored_tensors()
    ordered = tuple(each.name for each in parameters if draft.in_order and each.name in stored)
    axes = tuple(Axis(name, extent, draft.fixed.get(name, 0)) for name, extent in draft.extents.items())
    return Signature(parameters, axes, tuple(draft.grid), ordered)


def _inline_single_steps(draft: Draft) -> None:
    for loop in draft.loops():
        if loop.stop.data != expr(1):
            continue
        draft.extents[loop.axis.data] = 1
        end = loop.block.last_op
        assert end
        Rewriter.inline_block(loop.block, InsertPoint.before(loop), loop.initial)
        Rewriter.replace_op(loop, [], list(end.operands))
        Rewriter.erase_op(end)


def _mark_repeated_stores(draft: Draft) -> None:
    """An atomic counts each time that it runs, and so does any store whose order is kept."""
    for op in draft.stores():
        access = op.access.data
        steps = {loop.axis.data for loop in tile.loops_around(op)}
        if access.combine:
            counted = {*draft.grid, *steps, *tile.axes_of(op.value)}
        else:
            counted = steps if draft.in_order else set()
        repeats = sorted(axis for axis in counted - access.index[0].variables if draft.extents[axis] > 1)
        op.access = AccessAttr(replace(access, repeats=tuple(repeats)))


def _mask_steps_past_stops(draft: Draft) -> None:
    """Cores may take steps beyond their own loop's end, to stay in step, and must touch nothing new there."""
    for loop in draft.loops():
        if loop.stop.data.is_const:
            continue
        for op in tile.walk(loop):
            if isinstance(op, tile.LoadOp | tile.StoreOp) and loop.axis.data in op.access.data.axes:
                _mask_past_stop(draft, op, loop)
    widen_types(draft.body)


def _mask_past_stop(draft: Draft, op: tile.LoadOp | tile.StoreOp, loop: tile.ForOp) -> None:
    access, stop = op.access.data, loop.stop.data
    if isinstance(op, tile.LoadOp):
        if not stop.lookups and stop.variables.isdisjoint(access.axes):
            return  # Some other program loads the same.
        # A load is for all the lanes of an axis that it lacks, so it goes as far as any of them does.
        lacked = (axis for axis in stop.variables - access.axes if draft.fixed.get(axis) != 1)
        furthest = greatest(stop, {axis: (expr(0), expr(draft.extents[axis] - 1)) for axis in lacked})
        stop = stop if furthest is None else furthest
    is_before_stop = var(loop.axis.data) < stop
    if not implies(access.valid, is_before_stop, draft.extents):
        op.access = AccessAttr(replace(access, valid=access.valid & is_before_stop))


def _tidy(draft: Draft) -> None:
    """Drops what the axes' extents make needless, as each step's patterns expect."""
    draft.rewrite(lambda value: simplify(value, draft.extents))
    for op in tile.walk(draft.body):
        if isinstance(op, tile.DotOp | tile.ReduceOp) and all(draft.extents[axis] == 1 for axis in op.over.data):
            _drop_sum_of_one_term(op)
        elif isinstance(op, tile.MaskOp) and op.keep.data == TRUE:
            Rewriter.replace_op(op, [], [op.value])
        elif isinstance(op, tile.LoadOp) and op.access.data.valid == TRUE:
            op.access = AccessAttr(replace(op.access.data, fill=0.0))
    iterated = draft.iterated_axes()
    draft.substitute({axis: expr(0) for axis, extent in draft.extents.items() if extent == 1 and axis not in iterated})
    simplify_block(draft.body)


def _drop_sum_of_one_term(op: tile.DotOp | tile.ReduceOp) -> None:
    dtype = tile.dtype_of(op.result)
    steps = [tile.MapOp("mul" if isinstance(op, tile.DotOp) else "copy", op.operands[:2], dtype)]
    steps += [tile.MapOp("add", [steps[0].result, addend], dtype) for addend in op.operands[2:]]
    Rewriter.replace_op(op, [like(op, step) for step in steps])
