"""Which two axes span the tiles of an access whose index does not show it, where movers fetch runs."""

from dataclasses import replace

from meshfold.frontends.graph.body import Body
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access, layout_of
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.walks import run_walk


def plane_for(access: Access, body: Body) -> tuple[str, ...]:
    """For an access by one offset. The longest runs go along the columns, and the axis that best fills a tile down."""
    multiplies = any(tile.find(body.block, tile.DotOp))

    def lanes_per_request(axis: str) -> tuple[float, int]:
        walk = run_walk(access.index[0], access.valid, axis, body.extents)
        return max(1, walk.period / max(1, abs(walk.step))) * (walk.step != 0), body.extents[axis]

    def fitness_for_rows(axis: str) -> tuple[bool, int]:
        return multiplies or axis in body.grid, body.extents[axis]

    axes = sorted(access.axes.difference(body.batch if multiplies else ()))
    columns = max(axes, key=lanes_per_request, default=UNIT)
    return max((axis for axis in axes if axis != columns), key=fitness_for_rows, default=UNIT), columns


def follow_widest(body: Body) -> None:
    """A small operand takes the plane of a window that it is combined with, lest it be rearranged lane by lane."""
    loads = list(tile.find(body.block, tile.LoadOp))
    windows = [op.access.data for op in loads if op.access.data.plane]
    if not windows or any(tile.find(body.block, tile.DotOp)):
        return
    widest = max(windows, key=lambda access: len(access.axes))
    for op in loads:
        access = op.access.data
        if access.axes < widest.axes and not set(access.layout[-2:]).isdisjoint(widest.layout[:-2]):
            op.access = AccessAttr(replace(access, plane=layout_of(access.axes, *widest.plane)[-2:]))
