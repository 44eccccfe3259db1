"""Gives a draft's flat tensors their dimensions: the view of each in which its blocks move best.

x[m * 64 + n]      =>      x[m, n]
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from meshfold.frontends.draft import TILE_EDGE, Draft
from meshfold.frontends.strided import Strided, delinearised, divided
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.expr import Expr, var
from meshfold.ir.tile import Parameter
from meshfold.ir.verify import check_bounds

_ROW_WIDTHS = (1024, 512, 256, 128, 64, 32)
"""For a vector that is made a matrix: whole tiles, the longest rows first."""
_TIE_BREAK = 1 / 1000
"""Less than the thinness of a whole tile's rows differs from that of one row fewer, which is 1/31 - 1/32."""


def split_flat_axes(draft: Draft, arrays: dict[str, Strided]) -> None:
    """A parallel axis that runs through whole tensors becomes rows and columns, and vectors become matrices."""
    for axis in [axis for axis in draft.grid if axis not in draft.fixed]:
        extent = draft.extents[axis]
        offsets = {name: {op.access.data.index[0] for op in draft.accesses(name)} for name in arrays}
        flat = [name for name, array in arrays.items() if var(axis) in offsets[name] and array.is_dense]
        width = _row_width(draft, extent, [arrays[name] for name in flat])
        if width is None:
            continue

        rows, columns = draft.new_axis("row", extent // width), draft.new_axis("column", width)
        place = draft.grid.index(axis)
        draft.grid[place : place + 1] = rows, columns
        draft.substitute({axis: var(rows) * width + var(columns)})
        for name in flat:
            if arrays[name].shape == (extent,) and len(offsets[name]) == 1:
                arrays[name] = arrays[name].with_shape((extent // width, width))


def _row_width(draft: Draft, extent: int, flat: list[Strided]) -> int | None:
    """That of one of the tensors. Else, if the kernel has no other axis, any that leaves a tile's worth of rows."""
    widths = [array.shape[-1] for array in flat if len(array.shape) > 1]
    if flat and sum(draft.extents[axis] != 1 for axis in draft.used_axes()) == 1:
        widths += [width for width in _ROW_WIDTHS if extent >= TILE_EDGE * width]
    return next((width for width in widths if 1 < width < extent and extent % width == 0), None)


class _Cost(NamedTuple):
    """Of a view of a tensor. The fields are compared in order."""

    gathers: int
    stacks_in_tiles: int
    """Tiles that span the axis of a stack of products, such as heads. A block would have a tile's worth of those."""
    thinness: float


class _Indexing(NamedTuple):
    view: Strided
    indices: list[tuple[Expr, ...] | None]
    """For each access, if it is a window of the view."""
    cost: _Cost


def index_tensor(draft: Draft, name: str, array: Strided) -> Parameter:
    """Gives a tensor's accesses an index for each dimension: windows where they can be, else gathers."""
    ops = draft.accesses(name)
    view, indices, _ = _best_indexing(draft, [op.access.data for op in ops], array)
    for op, index in zip(ops, indices, strict=True):
        if index is None:
            if not array.is_dense:
                raise tile.refuse(
                    op, f"the addresses into {name} do not follow its strides, {array.strides}. Pass a contiguous copy."
                )
            check_bounds(op, (math.prod(array.shape),), draft.extents)
            index = divided(op.access.data.index[0], view)
        op.access = AccessAttr(_with_lanes_for_rows(draft, replace(op.access.data, index=index)))
    return Parameter(name, view.shape, array.dtype)


def _best_indexing(draft: Draft, accesses: list[Access], array: Strided) -> _Indexing:
    def indexing(view: Strided) -> _Indexing:
        indices = [delinearised(access, view, draft.extents) for access in accesses]
        return _Indexing(view, indices, _cost(draft, indices))

    def best_of(views: Iterable[Strided]) -> _Indexing:
        return min(map(indexing, views), key=lambda each: each.cost)

    usual = best_of(array.views())
    if not usual.cost.stacks_in_tiles or not array.is_dense:
        return usual
    # Thin views leave their tiles nearly empty, so thinness alone is no reason to take one.
    thin = best_of(array.thin_views())
    return thin if thin.cost._replace(thinness=0) < usual.cost._replace(thinness=0) else usual


def _with_lanes_for_rows(draft: Draft, access: Access) -> Access:
    """A block has one lane of some axes. Its tiles would be nearly empty if that was their only row."""
    *stack, rows, columns = access.layout
    others = [axis for axis in stack if draft.fixed.get(axis) != 1 and axis not in _stacked_axes(draft)]
    is_thin = draft.fixed.get(rows) == 1 and any(index.lookups for index in access.index)
    if not is_thin or not others:
        return access
    return replace(access, plane=(max(others, key=draft.extents.__getitem__), columns))


def _stacked_axes(draft: Draft) -> set[str]:
    """Those along which a product is a stack of products, as attention's is along its heads."""
    dots = tile.find(draft.body, tile.DotOp)
    return {axis for dot in dots for axis in tile.axes_of(dot.lhs) & tile.axes_of(dot.rhs) & tile.axes_of(dot.result)}


def _cost(draft: Draft, indices: list[tuple[Expr, ...] | None]) -> _Cost:
    windows = [Access("", index) for index in indices if index is not None]
    stacked = _stacked_axes(draft)
    by_element = sum(_has_tile_for_each_lane(draft, window, stacked) for window in windows)
    spanned = [axis for window in windows for axis in window.layout[-2:]]
    return _Cost(
        gathers=len(indices) - len(windows) + by_element,
        stacks_in_tiles=sum(axis in stacked and not draft.fixed.get(axis) for axis in spanned),
        thinness=sum(_thinness(draft, window) for window in windows if window.index),
    )


def _has_tile_for_each_lane(draft: Draft, access: Access, stacked: set[str]) -> bool:
    """That is as bad as a gather."""
    lanes = [axis for axis in access.axes - stacked if draft.fixed.get(axis) != 1]
    return bool(lanes) and access.layout[-2:] == (UNIT, UNIT)


def _thinness(draft: Draft, access: Access) -> float:
    """Blocks move best as many long rows. Lanes make better rows than programs, which may be dealt one to a core."""
    rows = access.runs[-2] if len(access.runs) > 1 else None
    height = 1 if rows is None else draft.fixed.get(rows) or draft.extents[rows]
    return 1 / min(height, TILE_EDGE) + (_TIE_BREAK if rows in draft.grid else 0)
