"""Writes into part of a tensor, as new values. `in_place.py` later makes them in place where it can."""

from collections.abc import Sequence

from meshfold.errors import Error
from meshfold.frontends.graph.graph import Graph, axis_of, broadcast_shape, own
from meshfold.frontends.graph.indexing import Reader
from meshfold.frontends.graph.nodes import Node, Reshape, Scatter, dimension
from meshfold.ir.expr import FALSE, OUTSIDE, Expr, select
from meshfold.ir.lengths import Size
from meshfold.ir.ranges import simplify


def scatter_points(g: Graph, x: Node, indices: Sequence[Node | None], values: Node, combine: str = "") -> Node:
    """As NumPy's `x[indices] = values`. None takes a dimension whole."""
    given = {d: ids for d, ids in enumerate(indices) if ids is not None}
    points, whole = (
        broadcast_shape(*(ids.shape for ids in given.values())),
        [d for d in range(x.rank) if d not in given],
    )
    first = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*(x.shape[d] for d in whole[:first]), *points, *(x.shape[d] for d in whole[first:]))
    lanes = own(shape)
    places = {d: (g.broadcast(ids, points), lanes[first : first + len(points)]) for d, ids in given.items()}
    others = dict(zip(whole, [*lanes[:first], *lanes[first + len(points) :]], strict=True))
    trimmed = g.reshape(values, values.shape[max(0, values.rank - len(shape)) :])
    return _scatter(g, x, g.broadcast(trimmed, shape), places, others, combine)


def scatter_elements(g: Graph, x: Node, ids: Node, values: Node, axis: int, combine: str = "") -> Node:
    """As `numpy.put_along_axis`. `values` may be larger than `ids`."""
    lanes, axis = own(ids.shape), axis_of(x, axis)
    taken = g.reindex(values, ids.shape, lanes) if values.rank else g.broadcast(values, ids.shape)
    return _scatter(g, x, taken, {axis: (ids, lanes)}, {d: at for d, at in enumerate(lanes) if d != axis}, combine)


def scatter_slice(g: Graph, x: Node, values: Node, axis: int, start: Size, step: int = 1) -> Node:
    if values.shape == x.shape and step > 0:
        return values
    index = own(x.shape)
    index[axis] = index[axis] * step + start
    # PyTorch spells a write into a part of a part as two scatters, of which the inner one is into a view.
    view, inner = g.reindex(x, values.shape, index), values.operands[0] if isinstance(values, Reshape) else values
    is_selected = values.shape[axis] == 1 and inner.shape == (*x.shape[:axis], *x.shape[axis + 1 :])
    if (
        isinstance(inner, Scatter)
        and (inner is values or is_selected)
        and inner.operands[0] is g.reshape(view, inner.shape)
    ):
        kept = [*inner.index[:axis], *[FALSE] * is_selected, *inner.index[axis:]]
        at = {str(dimension(d)): place for d, place in enumerate(kept)}
        joined = tuple(each.substitute(at) for each in index)
        return g.add(Scatter(x.shape, x.dtype, (x, *inner.operands[1:]), joined, inner.combine))
    return g.add(Scatter(x.shape, x.dtype, (x, values), tuple(index))) if values.size else x


def _scatter(
    g: Graph, x: Node, values: Node, places: dict[int, tuple[Node, list[Expr]]], others: dict[int, Expr], combine: str
) -> Node:
    if not values.size:
        return x
    if any(ids.dtype.is_float for ids, _ in places.values()):
        raise Error("its indices are floats")
    reader, index = Reader(values.shape), dict(others)
    for d, (ids, position) in places.items():
        place, size = reader.read(ids, position), x.shape[d]
        index[d] = simplify(select((place >= -size) & (place < size), place % size, OUTSIDE), reader.extents)
    written, elements = reader.used_by([index[d] for d in range(x.rank)])
    operands = x, g.cast(values, x.dtype), *g.tables_for(elements, values.shape)
    return g.add(Scatter(x.shape, x.dtype, operands, tuple(written), combine))
