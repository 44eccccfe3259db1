"""A transfer that has a walk, as the loops that a mover goes round and the window that it asks for in each turn."""

from dataclasses import replace
from typing import NamedTuple

from meshfold.ir import flow
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, TRUE, Expr, ceil_div, expr, maximum, minimum, product, select, var
from meshfold.ir.flow import Buffer, PlacedTensor
from meshfold.ir.ranges import Extents, simplify
from meshfold.ir.walks import BAND, LINE, RunWalk, TileWalk, band_of
from meshfold.simulator.timing.windows import scattered
from meshfold.simulator.walking import WalkPrice, requests_to_fill

REQUEST = "walk.request"


class Turn(NamedTuple):
    loops: list[tuple[str, Expr]]
    valid: Expr
    matrix: Expr
    corners: tuple[Expr, ...]
    """Top, bottom, left and right."""
    runs: Expr
    lanes: Expr
    requests: Expr = TRUE
    """How many times over it asks for the window, which the variable `REQUEST` moves."""
    fills: Expr = FALSE
    """The requests that fill what is not valid."""


def by_tiles(
    op: flow.TensorTransferOp, walk: TileWalk, slot: Buffer, home: PlacedTensor, tile: tuple[int, int], is_known: bool
) -> Turn:
    """Along an axis whose tiles are adjacent in the tensor and valid together, one window takes them all."""
    valid, (rows, columns) = op.access.data.valid, slot.layout[-2:]
    loops, at, sides = [], {}, dict.fromkeys((rows, columns), expr(1))
    for axis, origin, size in op.span.data:
        edge = dict(zip((rows, columns), tile, strict=True)).get(axis, 1)
        others = (valid, walk.matrix, walk.row - var(rows), walk.column - var(columns))
        at[axis] = origin
        if axis in sides and not any(axis in other.variables for other in others):
            sides[axis] = size
        elif size != TRUE:
            loops.append((f"{axis}.lane", ceil_div(size, edge)))
            at[axis] += var(f"{axis}.lane") * edge
    corner = [each.substitute(at) for each in (walk.matrix, walk.row, walk.column)]
    _, height, width = sizes = home.stored.matrices
    matrix, top, left = corner if is_known else map(scattered, corner, sizes)
    bottom, right = minimum(top + sides[rows], height), minimum(left + sides[columns], width)
    tiles = product(ceil_div(sides[axis], edge) for axis, edge in zip((rows, columns), tile, strict=True))
    corners = maximum(top, 0), bottom, maximum(left, 0), right
    return Turn(loops, valid.substitute(at), maximum(matrix, 0), corners, tiles, tiles * tile[0] * tile[1])


def by_runs(
    op: flow.TensorTransferOp,
    walk: RunWalk,
    slot: Buffer,
    home: PlacedTensor,
    price: WalkPrice,
    ranges: Extents,
    is_known: bool,
) -> Turn:
    """The tensor is taken for one long row, whose pages are its contiguous pieces."""
    spans = {UNIT: (expr(0), expr(1))} | {axis: (origin, size) for axis, origin, size in op.span.data}
    if not is_known:  # At worst, a mask that is looked up keeps every lane.
        first, stop = (
            expr(0) if walk.first.lookups else walk.first,
            expr(walk.period) if walk.stop.lookups else walk.stop,
        )
        walk = replace(walk, first=first, stop=stop)
    outer = [axis for axis in slot.layout[:-1] if axis != UNIT]
    loops = [(f"{axis}.lane", spans[axis][1]) for axis in outer]
    at = {axis: spans[axis][0] + var(f"{axis}.lane") for axis in outer}
    origin, size = spans[slot.layout[-1]]
    first, lines = (simplify(each, ranges) for each in walk.lines(origin, size))
    loops.append((LINE, lines))
    _, count, offset, valid = (each.substitute(at) for each in walk.run(first + var(LINE), origin, size))
    valid &= size > 0
    if price.lanes_per_request == 1 and walk.period > 1:
        loops.append(("walk.element", count))
        offset, runs, count = offset + var("walk.element") * walk.step, var("walk.element").equals(0), expr(1)
    else:
        runs = expr(1)
    reach = (count - 1) * walk.step
    elements = product(home.stored.shape).const
    left = maximum((offset if is_known else scattered(offset, elements)) + minimum(reach, 0), 0)
    right = minimum(left + maximum(reach, -reach) + 1, elements)
    return Turn(loops, valid & (count > 0), expr(0), (expr(0), expr(1), left, right), runs, count)


def by_bands(op: flow.TensorTransferOp, walk: RunWalk, slot: Buffer, ranges: Extents) -> Turn:
    """Runs that follow each other at both ends go as one."""
    assert walk.bands
    spans = {axis: (origin, size) for axis, origin, size in op.span.data}
    *outer, rows, columns = slot.layout
    loops = [(f"{axis}.lane", spans[axis][1]) for axis in outer]
    at = {axis: spans[axis][0] + var(f"{axis}.lane") for axis in outer}
    first_band, bands = (simplify(each, ranges) for each in walk.bands.lines(*spans[rows]))
    first_line, lines = (simplify(each, ranges) for each in walk.lines(*spans[columns]))
    loops += [(BAND, bands), (LINE, lines)]

    line, pitch = first_line + var(LINE), walk.bands.step
    count = walk.run(line, *spans[columns]).length
    band = band_of(walk, first_band + var(BAND), line, spans[rows], spans[columns])
    taken, offset = band.taken.substitute(at), band.offset.substitute(at)
    is_joined = count.equals(pitch) if pitch == slot.shape[-1] else FALSE
    left = offset + var(REQUEST) * pitch
    corners = expr(0), expr(1), left, left + select(is_joined, taken * count, count)
    is_filled = isinstance(op, flow.ReadOp) and op.access.data.valid != TRUE
    fills = (band.rows - taken) * requests_to_fill(min(walk.period, slot.shape[-1]), slot.dtype) * is_filled
    valid = (spans[rows][1] > 0) & (count > 0)
    return Turn(loops, valid, expr(0), corners, expr(1), taken * count, select(is_joined, 1, taken), fills)
