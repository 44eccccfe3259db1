"""Which two axes span the tiles of an access whose index does not show it, where movers fetch runs."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from meshfold.frontends.graph.body import Body
from meshfold.frontends.graph.shapes import TILE_EDGE
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access, layout_of
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.walks import run_walk

_WIDEST_BLOCK = 1024
"""No run is longer than a block is wide."""
Site = tile.LoadOp | tile.StoreOp


def plane_for(access: Access, body: Body) -> tuple[str, ...]:
    """For an access by one offset. The longest runs go along the columns, and the axis that best fills a tile down."""
    multiplies = any(tile.find(body.block, tile.DotOp))

    def lanes_per_request(axis: str) -> tuple[float, int]:
        walk = run_walk(access.index[0], access.valid, axis, body.extents)
        lanes = max(1, min(walk.period, _WIDEST_BLOCK) / abs(walk.step)) if walk.step else 0
        return lanes, body.extents[axis]

    def fitness_for_rows(axis: str) -> tuple[bool, int]:
        return multiplies or axis in body.grid, body.extents[axis]

    axes = sorted(access.axes.difference(body.batch if multiplies else ()))
    columns = max(axes, key=lanes_per_request, default=UNIT)
    return max((axis for axis in axes if axis != columns), key=fitness_for_rows, default=UNIT), columns


def align_planes(body: Body) -> None:
    """Only a processor can move lanes between planes. A mover does so far sooner, if it can move whole rows."""
    if body.reduces_its_products:
        _keep_batch_out(body)
    elif not any(tile.find(body.block, tile.DotOp)):
        _share_rows(body)
        _follow_widest(body)
        _transpose_by_tiles(body)
    _follow_result(body)


def _lay(op: Site, rows: str, columns: str) -> None:
    access = op.access.data
    plane = layout_of(access.axes, rows, columns)[-2:]
    if plane != access.layout[-2:]:
        op.access = AccessAttr(replace(access, plane=plane))


def _keep_batch_out(body: Body) -> None:
    """With sequences or heads down its tiles, a block would hold 32 of them, each with products of its own."""
    for op in body.accesses:
        *_, rows, columns = op.access.data.layout
        if rows in body.batch:
            _lay(op, min(op.access.data.axes.difference([columns], body.batch), default=UNIT), columns)


def _share_rows(body: Body) -> None:
    """Accesses that have the same axes and the same columns take the same rows: those that fill a tile best."""
    alike: defaultdict[object, list[Site]] = defaultdict(list)
    for op in body.accesses:
        alike[op.access.data.axes, op.access.data.layout[-1]].append(op)
    for sites in alike.values():
        votes = Counter(op.access.data.layout[-2] for op in sites)
        rows = max(votes, key=lambda axis: (min(body.extents.get(axis, 1), TILE_EDGE), votes[axis]))
        for op in sites:
            _lay(op, rows, op.access.data.layout[-1])


def _follow_widest(body: Body) -> None:
    """A small operand takes the plane of a window that it is combined with, lest it be rearranged lane by lane."""
    loads = list(tile.find(body.block, tile.LoadOp))
    windows = [op.access.data for op in loads if op.access.data.plane]
    if not windows:
        return
    widest = max(windows, key=lambda access: len(access.axes))
    for op in loads:
        access = op.access.data
        if access.axes < widest.axes and not set(access.layout[-2:]).isdisjoint(widest.layout[:-2]):
            _lay(op, *widest.plane)


def _transpose_by_tiles(body: Body) -> None:
    """An operand whose columns are the result's rows takes the result's columns as its rows, however far apart."""
    *operands, result = body.accesses
    rows, columns = result.access.data.layout[-2:]
    for op in operands:
        if op.access.data.layout[-1] == rows != UNIT and columns in op.access.data.axes:
            _lay(op, columns, rows)


def _follow_result(body: Body) -> None:
    """An operand takes the result's plane, if its least block would otherwise be very many tiles.

    A block has a whole tile's lanes along any axis that spans the tiles of some access. In another access's layout,
    each of those lanes may be a tile of its own.
    """
    sites = body.accesses
    spanning = {axis for op in sites for axis in op.access.data.layout[-2:]}

    def least_tiles(layout: tuple[str, ...]) -> int:
        return math.prod(min(body.extents[axis], TILE_EDGE) for axis in spanning.intersection(layout[:-2]))

    for op in sites:
        access = op.access.data
        followed = layout_of(access.axes, *sites[-1].access.data.layout[-2:])
        if least_tiles(access.layout) > max(2 * TILE_EDGE, least_tiles(followed)):
            _lay(op, *followed[-2:])
