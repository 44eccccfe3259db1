"""Writes into part of a tensor, as new values. `in_place.py` later makes them in place where it can."""

from collections.abc import Sequence

from meshfold.errors import Error
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.indexing import Reader
from meshfold.frontends.graph.nodes import Node, Reshape, Scatter
from meshfold.frontends.graph.shapes import axis_of, broadcast_shape, by_dimension, lanes_of
from meshfold.ir.expr import OUTSIDE, Expr, expr, select
from meshfold.ir.lengths import Size
from meshfold.ir.ranges import simplify


def scatter_points(g: Graph, x: Node, indices: Sequence[Node | None], values: Node, combine: str = "") -> Node:
    """As NumPy's `x[indices] = values`. None takes a dimension whole."""
    given = {d: ids for d, ids in enumerate(indices) if ids is not None}
    if not given or len(indices) > x.rank:
        raise Error(f"it has {len(indices)} indices for a tensor of shape {x.shape}")
    points = broadcast_shape(*(ids.shape for ids in given.values()))
    whole = [d for d in range(x.rank) if d not in given]
    # The points take the place of the dimensions that they index if those are adjacent, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*(x.shape[d] for d in whole[:first]), *points, *(x.shape[d] for d in whole[first:]))
    lanes = lanes_of(shape)
    places = {d: (g.broadcast(ids, points), lanes[first : first + len(points)]) for d, ids in given.items()}
    others = dict(zip(whole, [*lanes[:first], *lanes[first + len(points) :]], strict=True))
    trimmed = g.reshape(values, values.shape[max(0, values.rank - len(shape)) :])
    return _scatter(g, x, g.broadcast(trimmed, shape), places, others, combine)


def scatter_elements(g: Graph, x: Node, ids: Node, values: Node, axis: int, combine: str = "") -> Node:
    """As `numpy.put_along_axis`. `values` may be larger than `ids`."""
    if ids.rank != x.rank or not x.rank:
        raise Error(f"indices of shape {ids.shape} cannot pick elements of a tensor of shape {x.shape}")
    lanes, axis = lanes_of(ids.shape), axis_of(x, axis)
    taken = g.reindex(values, ids.shape, lanes) if values.rank else g.broadcast(values, ids.shape)
    return _scatter(g, x, taken, {axis: (ids, lanes)}, {d: at for d, at in enumerate(lanes) if d != axis}, combine)


def scatter_slice(g: Graph, x: Node, values: Node, axis: int, start: Size, step: int = 1) -> Node:
    """As `x[start::step] = values`, along one dimension."""
    if values.shape == x.shape and step > 0:
        return values
    if not values.size:
        return x
    index = lanes_of(x.shape)
    index[axis] = index[axis] * step + start
    return _joined(g, x, values, axis, index) or g.add(Scatter(x.shape, x.dtype, (x, values), tuple(index)))


def _joined(g: Graph, x: Node, values: Node, axis: int, index: Sequence[Expr]) -> Node | None:
    """PyTorch spells a write into a part of a part as two scatters, of which the inner one is into a view."""
    inner = values.operands[0] if isinstance(values, Reshape) else values
    lacks_axis = values.shape[axis] == 1 and inner.shape == (*x.shape[:axis], *x.shape[axis + 1 :])
    if not isinstance(inner, Scatter) or not (inner is values or lacks_axis):
        return None
    if inner.operands[0] is not g.reshape(g.reindex(x, values.shape, index), inner.shape):
        return None
    in_view = (*inner.index[:axis], expr(0), *inner.index[axis:]) if lacks_axis else inner.index
    joined = tuple(each.substitute(by_dimension(in_view)) for each in index)
    return g.add(Scatter(x.shape, x.dtype, (x, *inner.operands[1:]), joined, inner.combine))


def _scatter(
    g: Graph, x: Node, values: Node, places: dict[int, tuple[Node, list[Expr]]], others: dict[int, Expr], combine: str
) -> Node:
    """`places` has, for some dimensions, the ids and where in those each value's is. `others` has the rest's index."""
    if not values.size:
        return x
    if any(ids.dtype.is_float for ids, _ in places.values()):
        raise Error("its indices are floats")
    reader, index = Reader(values.shape), dict(others)
    for d, (ids, position) in places.items():
        place, size = reader.read(ids, position), x.shape[d]
        # The remainder counts a negative one from the end.
        index[d] = simplify(select((place >= -size) & (place < size), place % size, OUTSIDE), reader.extents)
    written, elements = reader.used_by([index[d] for d in range(x.rank)])
    operands = x, g.cast(values, x.dtype), *g.tables_for(elements, values.shape)
    return g.add(Scatter(x.shape, x.dtype, operands, tuple(written), combine))
