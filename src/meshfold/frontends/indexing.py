"""Gives a draft's flat tensors their dimensions: the view of each in which its blocks move best."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from meshfold.frontends.draft import Draft
from meshfold.frontends.strided import Strided, delinearised, divided
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.expr import Expr, var
from meshfold.ir.tile import Parameter
from meshfold.ir.verify import check_bounds

_ROW_WIDTHS = (1024, 512, 256, 128, 64, 32)


def accesses_of(draft: Draft, tensor: str) -> list[tile.LoadOp | tile.StoreOp]:
    return [
        op for op in draft.body.walk() if isinstance(op, tile.LoadOp | tile.StoreOp) and op.access.data.tensor == tensor
    ]


def split_flat_axes(draft: Draft, arrays: dict[str, Strided]) -> None:
    """A parallel axis that runs through whole tensors becomes rows and columns, and vectors become matrices."""
    for axis in [axis for axis in draft.grid if axis not in draft.fixed]:
        extent, offsets = (
            draft.extents[axis],
            {name: {op.access.data.index[0] for op in accesses_of(draft, name)} for name in arrays},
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


def index_tensor(draft: Draft, name: str, array: Strided) -> Parameter:
    """Gives a tensor's accesses an index for each dimension: windows where they can be, else gathers."""
    ops = accesses_of(draft, name)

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
        op.access = AccessAttr(_with_lanes_for_rows(draft, replace(op.access.data, index=index)))
    return Parameter(name, view.shape, array.dtype)


def _with_lanes_for_rows(draft: Draft, access: Access) -> Access:
    """A block has one lane of some axes. Its tiles would be nearly empty if that was their only row."""
    *stack, rows, columns = access.layout
    others = [axis for axis in stack if draft.fixed.get(axis) != 1 and axis not in _stacked_axes(draft)]
    is_thin = draft.fixed.get(rows) == 1 and any(index.lookups for index in access.index)
    return (
        replace(access, plane=(max(others, key=draft.extents.__getitem__), columns)) if is_thin and others else access
    )


def _stacked_axes(draft: Draft) -> set[str]:
    """Those along which a product is a stack of products, as attention's is along its heads."""
    dots = tile.find(draft.body, tile.DotOp)
    return {axis for dot in dots for axis in tile.axes_of(dot.lhs) & tile.axes_of(dot.rhs) & tile.axes_of(dot.result)}


def _awkwardness(draft: Draft, indices: Sequence[tuple[Expr, ...] | None]) -> _Awkwardness:
    windows = [index for index in indices if index is not None]
    stacked = _stacked_axes(draft)
    by_element = sum(_has_tile_for_each_lane(draft, Access("", index), stacked) for index in windows)
    spanned = (axis for index in windows for axis in Access("", index).layout[-2:])
    spoilt = sum(axis in stacked and not draft.fixed.get(axis) for axis in spanned)
    return _Awkwardness(
        len(indices) - len(windows) + by_element, spoilt, sum(_thinness(draft, index) for index in windows if index)
    )


def _has_tile_for_each_lane(draft: Draft, access: Access, stacked: set[str]) -> bool:
    """That is as bad as a gather."""
    lanes = [axis for axis in access.axes - stacked if draft.fixed.get(axis) != 1]
    return bool(lanes) and access.layout[-2:] == (UNIT, UNIT)


def _thinness(draft: Draft, index: tuple[Expr, ...]) -> float:
    """Blocks move best as many long rows. Lanes make better rows than programs, which may be dealt one to a core."""
    rows = (None, *Access("", index).runs)[-2]
    height = 1 if rows is None else draft.fixed.get(rows) or draft.extents[rows]
    return 1 / min(height, _ROW_WIDTHS[-1]) + (rows in draft.grid) / 1000
