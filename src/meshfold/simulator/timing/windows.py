"""An access's block as the rectangles of its tensor that a mover asks for.

Axes that run along the tensor's last two dimensions make a rectangle, and the rest are looped over. A gather
that is dense enough asks for the piece of the row that it spans, and then picks an element a cycle.
"""

from typing import NamedTuple

from meshfold.ir.access import Access
from meshfold.ir.expr import Expr, expr, maximum, minimum, var
from meshfold.ir.flow import PlacedTensor, Span
from meshfold.ir.ranges import Extents, bounds

_SCATTER = 7919
"""A prime by which to spread addresses that are not known."""


class Windows(NamedTuple):
    loops: list[tuple[str, Expr]]
    matrix: Expr
    corners: tuple[Expr, ...]
    """Top, bottom, left and right."""
    picked: Expr


def scattered(index: Expr, size: int) -> Expr:
    """An index below `size`, in place of one that looks up tables which are not known."""
    return index.with_lookups(lambda _, offset: offset * _SCATTER) % size if index.lookups else index


def windows(access: Access, home: PlacedTensor, span: Span, ranges: Extents, is_known: bool) -> Windows:
    """`is_known` says whether the tables that the access looks up are."""
    *stack, rows, columns = shape = (1, 1, *home.shape)
    *_, down, across = (None, None, *access.runs)
    span = tuple(extent for extent in span if extent.axis in access.axes)
    sizes = {None: expr(1)} | {axis: size for axis, _, size in span}
    width, picked = sizes[across], expr(0)
    largest = {axis: max(bounds(size, ranges)[1], 2) for axis, _, size in span}
    if access.is_gather and (pace := access.pace(largest)):
        across = access.layout[-1]
        width, picked = sizes[across] * pace, sizes[across] * sizes[down]
    looped = [axis for axis, _, size in span if axis not in (down, across) and size != expr(1)]
    at = {axis: origin + (var(f"{axis}.lane") if axis in looped else 0) for axis, origin, _ in span}
    if across in at and access.index[-1].coefficient(across) < 0:  # It runs backwards, so its last lane lies first.
        at[across] += sizes[across] - 1
    indices = [index.substitute(at) for index in (expr(0), expr(0), *access.index)]
    if not is_known:
        indices = list(map(scattered, indices, shape))
    *leading, top, left = indices
    matrix = expr(0)
    for index, size in zip(leading, stack, strict=True):
        matrix = matrix * size + index
    corners = (maximum(top, 0), minimum(top + sizes[down], rows), maximum(left, 0), minimum(left + width, columns))
    return Windows([(f"{axis}.lane", sizes[axis]) for axis in looped], maximum(matrix, 0), corners, picked)
