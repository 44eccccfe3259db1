"""Reads of a tensor at positions that another one holds."""

import math
from collections.abc import Sequence

import numpy as np

from meshfold.dtypes import boolean, i64
from meshfold.errors import Error
from meshfold.frontends.graph.folding import value_of
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.indexing import sizes_in
from meshfold.frontends.graph.nodes import Node, gathered
from meshfold.frontends.graph.origins import Gather
from meshfold.frontends.graph.shapes import axis_of, flat, lanes_of
from meshfold.ir.expr import OUTSIDE, Expr, select
from meshfold.ir.lengths import varies


def gather(g: Graph, x: Node, ids: Node, axis: int, wraps: bool = True) -> Node:
    """As `numpy.take`. With `wraps`, negative ids count from the end."""
    if not x.rank:
        raise Error("a scalar has no dimension to gather along")
    axis = axis_of(x, axis)
    size = x.shape[axis]
    shape = (*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :])
    lanes = lanes_of(shape)
    outer, in_ids, inner = lanes[:axis], lanes[axis : axis + ids.rank], lanes[axis + ids.rank :]

    # No table is needed for one id that follows from the lengths, or for constants that are evenly spaced.
    if varies([size]):
        only = sizes_in(ids) if ids.size == 1 else None
        if only is not None:
            start, *_ = g.steps_of(slice(only.item(), None), size, count=1)
            return g.reshape(g.stride(x, axis, start, 1), shape)
    elif spacing := _even_spacing(ids, size, wraps):
        first, step = spacing
        return g.reindex(x, shape, [*outer, flat(in_ids, ids.shape) * step + first, *inner])

    table = g.reindex(g.cast(ids, i64) if ids.dtype is boolean else ids, shape, in_ids)
    result = g.reindex(x, shape, [*outer, _looked_up(x, axis, wraps), *inner], tables=[table])
    g.origins.gathers[result] = Gather(x, ids, axis)
    return result


def gather_elements(g: Graph, x: Node, ids: Node, axis: int, wraps: bool = True) -> Node:
    """As `numpy.take_along_axis`."""
    if ids.rank != x.rank or not x.rank:
        raise Error(f"indices of shape {ids.shape} cannot pick elements of a tensor of shape {x.shape}")
    axis, index = axis_of(x, axis), lanes_of(ids.shape)
    index[axis] = _looked_up(x, axis, wraps)
    return g.reindex(x, ids.shape, index, tables=[ids])


def gather_points(g: Graph, x: Node, ids: Sequence[Node], axis: int) -> Node:
    """As NumPy's indexing by several tensors of positions, for the dimensions from `axis` on."""
    if len(ids) == 1:
        return gather(g, x, ids[0], axis)
    f, offset = g.map, g.constant(0, i64)
    for each, size in zip(ids, x.shape[axis:], strict=False):
        place = g.cast(each, i64)
        place = f("select", f("lt", place, 0), f("add", place, size), place)
        # One that is outside its own dimension must leave the whole tensor, and not land in the next row.
        is_inside = f("and", f("le", 0, place), f("lt", place, size))
        checked = f("select", is_inside, place, x.size)
        offset = f("add", f("mul", offset, size), checked)
    merged = g.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + len(ids) :]))
    return gather(g, merged, offset, axis, wraps=False)


def _even_spacing(ids: Node, size: int, wraps: bool) -> tuple[int, int] | None:
    """The first id and the step to each next one, if they are constants and all those steps are equal."""
    if not ids.is_constant or ids.is_absent or not ids.size:
        return None
    places = value_of(ids).ravel().astype(np.int64)
    if wraps:
        places = np.where(places < 0, places + size, places)
    if not 0 <= places.min() <= places.max() < size:
        raise Error(f"indices from {places.min()} to {places.max()} reach outside a dimension of {size}")
    steps = set(np.diff(places).tolist()) or {0}
    return (int(places[0]), steps.pop()) if len(steps) == 1 else None


def _looked_up(x: Node, axis: int, wraps: bool) -> Expr:
    """The index along `axis` that a table gives."""
    place, size = gathered(), x.shape[axis]
    if wraps:
        place = select(place < 0, place + size, place)
    # Past the outermost dimension is past the tensor, which is caught anyway. Past any other lies data, or padding.
    if math.prod(x.shape[:axis]) != 1 or varies([size]):
        place = select((place >= 0) & (place < size), place, OUTSIDE)
    return place
