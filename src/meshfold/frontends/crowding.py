"""Gives accesses other planes where their least blocks, with the planes of their tensors, could hardly fit a core.

A block has all the lanes of an axis that is taken whole, and a tile's worth of one that spans any access's tiles.
In an access whose tiles that axis does not span, each of those lanes is a tile of its own.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from meshfold.frontends.draft import TILE_EDGE, Draft
from meshfold.ir import tile
from meshfold.ir.access import UNIT, layout_of
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.layout import Layout

_ROOM = 1 << 20
"""Bytes. Scratchpads of tiled cores have little more."""
Layouts = Mapping[tile.LoadOp | tile.StoreOp, Layout]


def relieve_crowding(draft: Draft) -> None:
    layouts: Layouts = {op: op.access.data.layout for op in draft.accesses()}
    whole = set(draft.lanes())

    def need(layouts: Layouts) -> float:
        return _least_bytes(draft, whole, layouts)

    while need(layouts) > _ROOM:
        best = min(_changes(layouts), key=need, default=layouts)
        if need(best) >= need(layouts):
            return  # Other planes move slowly, which is only worth it to fit.
        layouts = best
    for op, layout in layouts.items():
        if layout != op.access.data.layout:
            op.access = AccessAttr(replace(op.access.data, plane=layout[-2:]))


def _changes(layouts: Layouts) -> Iterator[Layouts]:
    """One axis leaves every plane, or all the accesses of one layout bring an axis into theirs."""
    for axis in _spanning(layouts):
        yield {
            op: _with_plane(layout, [UNIT if each == axis else each for each in layout[-2:]])
            for op, layout in layouts.items()
        }
    for changed in dict.fromkeys(layouts.values()):
        *stack, rows, columns = changed
        for axis in stack:
            for plane in ([rows, axis], [axis, columns]):
                turned = _with_plane(changed, plane)
                yield {op: turned if layout == changed else layout for op, layout in layouts.items()}


def _with_plane(layout: Layout, plane: list[str]) -> Layout:
    return layout_of(set(layout) - {UNIT}, *plane)


def _spanning(layouts: Layouts) -> list[str]:
    return sorted({axis for layout in layouts.values() for axis in layout[-2:]} - {UNIT})


def _least_bytes(draft: Draft, whole: set[str], layouts: Layouts) -> float:
    lanes = {axis: min(draft.extents[axis], TILE_EDGE) for axis in _spanning(layouts)}
    lanes |= {axis: draft.extents[axis] for axis in whole} | draft.fixed
    total = 0.0
    for op, (*stack, rows, columns) in layouts.items():
        tiles_in_plane = math.prod(-(-lanes.get(axis, 1) // TILE_EDGE) for axis in (rows, columns))
        planes = math.prod(lanes.get(axis, 1) for axis in stack)
        dtype = tile.dtype_of(op.result if isinstance(op, tile.LoadOp) else op.value)
        total += planes * tiles_in_plane * dtype.nbytes(TILE_EDGE**2)
    return total
