"""The positions of the greatest or the least elements along a dimension.

A long row is cut into chunks. One pass finds each chunk's extreme, and the rest of the work is on the few chunks
that can hold the answer. Within a chunk, positions are small enough to be floats, which every vector unit has.
"""

import math

from meshfold.dtypes import DType, boolean, f32, i32, i64
from meshfold.errors import Error
from meshfold.frontends.graph.graph import Graph, axis_of, own, with_size
from meshfold.frontends.graph.nodes import Node, dimension, gathered
from meshfold.ir.expr import TRUE
from meshfold.ir.functions import identity
from meshfold.ir.lengths import Size, capacity, varies

_CHUNK = 256
"""Every position up to this is exact in the narrowest accumulator."""
_NARROWEST_CHUNK = 32


def arg_extreme(g: Graph, combine: str, x: Node, axis: int, last: bool = False) -> Node:
    """The position of the first, or the last, `max` or `min` along a dimension, which is kept. NaN counts as both."""
    axis = axis_of(x, axis)
    size = x.shape[axis] if x.rank else 1
    if not varies([size]) and size > _CHUNK and not last and not g.is_as_released:
        return _from_rows(g, _in_long_rows(g, combine, _as_rows(g, x, axis)), x, axis)
    is_it = g.map("or", g.map("eq", x, g.reduce(combine, x, [axis], keep=True)), g.map("ne", x, x))
    kind = i64 if g.is_as_released else _type_for(size)
    places = g.reshape(g.arange(size, kind), with_size((1,) * x.rank, axis, size)[: x.rank])
    candidates = g.map("select", is_it, places, 0 if last else capacity(size))
    return g.cast(g.reduce("max" if last else "min", candidates, [axis], keep=True), i64)


def _in_long_rows(g: Graph, combine: str, rows: Node) -> Node:
    chunks = _chunks(g, rows, _CHUNK, combine)
    best = arg_extreme(g, combine, g.reduce(combine, chunks, [2]), 1)
    within = arg_extreme(g, combine, _picked(g, chunks, best), 1)
    return g.map("add", g.map("mul", best, _CHUNK), within)


def top_k(g: Graph, x: Node, count: int, axis: int, largest: bool = True) -> list[Node]:
    """The values in order, and their positions. Of equal ones the first comes first, and NaN counts as infinity."""
    axis = axis_of(x, axis)
    if not 0 <= count <= x.shape[axis]:
        raise Error(f"a dimension of {x.shape[axis]} has no {count} elements to choose")
    rows = _as_rows(g, x, axis)
    keys = g.map("select", g.map("ne", rows, rows), math.inf, rows) if x.dtype.is_float else rows
    places = _from_rows(g, _best(g, keys, count, "max" if largest else "min"), x, axis)
    return [g.gather_elements(x, places, axis, wraps=False), places]


def _best(g: Graph, keys: Node, count: int, combine: str) -> Node:
    length = int(keys.shape[1])
    width = max(_NARROWEST_CHUNK, math.isqrt(length // max(count, 1)) // _NARROWEST_CHUNK * _NARROWEST_CHUNK)
    if length <= max(_CHUNK, 2 * count * width):
        return _best_by_rank(g, keys, count, combine)
    chunks = _chunks(g, keys, width, combine)
    chosen = _best(g, g.reduce(combine, chunks, [2]), count, combine)
    in_order = g.gather_elements(chosen, _best_by_rank(g, chosen, count, "min"), 1, wraps=False)  # For the ties.
    within = _best(g, _picked(g, chunks, in_order), count, combine)
    chunk = g.gather_elements(in_order, g.map("quotient", within, width), 1, wraps=False)
    return g.map("add", g.map("mul", chunk, width), g.map("remainder", within, width))


def _best_by_rank(g: Graph, keys: Node, count: int, combine: str) -> Node:
    """Each element's rank is the number of those that beat it."""
    (rows, length), f = keys.shape, g.map
    each, other = g.reshape(keys, (rows, length, 1)), g.reshape(keys, (rows, 1, length))
    is_earlier = g.cast(g.index((length, length), dimension(1) < dimension(0)), boolean)
    beats = f(
        "or",
        f("lt", each, other) if combine == "max" else f("lt", other, each),
        f("and", f("eq", each, other), is_earlier),
    )
    # A rank that is too large to be exact is also too large to be chosen.
    ranks = g.reduce("add", g.cast(beats, _type_for(count)), [2])
    is_it = f("eq", g.reshape(ranks, (rows, 1, length)), g.reshape(g.arange(count, ranks.dtype), (count, 1)))
    return g.cast(g.reduce("max", f("select", is_it, g.arange(length, _type_for(length)), 0), [2]), i64)


def _type_for(most: Size) -> DType:
    return f32 if capacity(most) <= _CHUNK else i32


def _as_rows(g: Graph, x: Node, axis: int) -> Node:
    return g.reshape(g.transpose(x, [*(d for d in range(x.rank) if d != axis), axis]), (-1, x.shape[axis]))


def _from_rows(g: Graph, rows: Node, like: Node, axis: int) -> Node:
    turned = g.reshape(rows, (*like.shape[:axis], *like.shape[axis + 1 :], rows.shape[1]))
    return g.transpose(turned, [*range(axis), -1, *range(axis, like.rank - 1)])


def _chunks(g: Graph, rows: Node, width: int, combine: str) -> Node:
    padded = g.pad(rows, (0, 0), (0, -rows.shape[1] % width), identity(combine, rows.dtype))
    if padded is not rows:
        g.barriers.add(padded)  # A mask cannot be looked up.
    return g.reshape(padded, (rows.shape[0], -1, width))


def _picked(g: Graph, chunks: Node, chosen: Node) -> Node:
    """For each row, its chosen chunks, one after another."""
    (rows, _, width), count = chunks.shape, chosen.shape[1]
    row, place = own(shape := (rows, count * width))
    picked = g.reindex(
        chunks, shape, [row, gathered(), place % width], TRUE, 0.0, g.reindex(chosen, shape, [row, place // width])
    )
    g.barriers.add(picked)
    return picked
