"""The positions of the greatest or the least elements along a dimension.

A long row is cut into chunks. One pass finds each chunk's extreme, and the rest of the work is on the few chunks
that can hold the answer. Within a chunk, positions are small enough to be floats, which every vector unit has.
"""

import math

import numpy as np

from meshfold.dtypes import DType, boolean, f32, i32, i64
from meshfold.errors import Error
from meshfold.frontends.graph import gathers
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.nodes import Node, dimension, gathered
from meshfold.frontends.graph.shapes import TILE_EDGE, along, axis_of, ceil_div, lanes_of, round_up
from meshfold.ir.expr import minimum
from meshfold.ir.functions import identity
from meshfold.ir.lengths import Size, capacity, varies

CHUNK = 256
"""Every position up to this is exact in the narrowest accumulator."""
_NARROWEST_CHUNK = TILE_EDGE
_MOST_BY_DIGITS = 4096
"""Up to this length, three passes over a row take less than cutting it into chunks does."""


def arg_extreme(g: Graph, combine: str, x: Node, axis: int, last: bool = False) -> Node:
    """The position of the first, or the last, `max` or `min` along a dimension, which is kept. NaN counts as both."""
    axis = axis_of(x, axis)
    size = x.shape[axis] if x.rank else 1
    is_long = not varies([size]) and size > CHUNK and not last and not g.is_as_released
    if is_long and size > _MOST_BY_DIGITS:
        return _from_rows(g, _in_long_rows(g, combine, _as_rows(g, x, axis)), x, axis)
    is_it = g.map("or", g.map("eq", x, g.reduce(combine, x, [axis], keep=True)), g.map("ne", x, x))
    if is_long:
        return _first_by_digits(g, is_it, axis)
    kind = i64 if g.is_as_released else type_for(size)
    places = g.reshape(g.arange(size, kind), along(axis, x.rank, size))
    candidates = g.map("select", is_it, places, 0 if last else capacity(size))
    return g.cast(g.reduce("max" if last else "min", candidates, [axis], keep=True), i64)


def _first_by_digits(g: Graph, truths: Node, axis: int) -> Node:
    """The position of the first that holds, as two digits, each of which is an exact float."""
    f, shape = g.map, along(axis, truths.rank, truths.shape[axis])
    highs, lows = (g.constant(digit.reshape(shape), f32) for digit in divmod(np.arange(shape[axis]), CHUNK))
    high = g.reduce("min", f("select", truths, highs, CHUNK), [axis], keep=True)
    low = g.reduce("min", f("select", f("and", truths, f("eq", highs, high)), lows, CHUNK), [axis], keep=True)
    return f("add", f("mul", g.cast(high, i64), CHUNK), g.cast(low, i64))


def _in_long_rows(g: Graph, combine: str, rows: Node) -> Node:
    """Each row is cut into at most `CHUNK` chunks. The best of those is found, and then the best within it."""
    (count, length), f = rows.shape, g.map
    width = round_up(ceil_div(length, CHUNK), CHUNK)
    best = arg_extreme(g, combine, reduced_chunks(g, combine, rows, width), 1)

    # The last chunk is moved back to lie within the row. What it then takes in of the one before cannot win.
    shape = count, width
    row, place = lanes_of(shape)
    step = math.gcd(width, length)  # Counting in these shows that every chunk starts at a multiple of it.
    column = minimum(gathered() * (width // step), (length - width) // step) * step + place
    chunk = g.barrier(g.reindex(rows, shape, [row, column], tables=[g.broadcast(best, shape)]))
    start = f("min", f("mul", best, width), length - width)
    return f("add", start, arg_extreme(g, combine, chunk, 1))


def reduced_chunks(g: Graph, combine: str, rows: Node, width: int) -> Node:
    """A row for each row, with a number for each chunk. While they are reduced, the rows stay down the tiles."""
    filled = g.pad_along(rows, 1, 0, -rows.shape[1] % width, identity(combine, rows.dtype))
    chunks = g.transpose(g.reshape(filled, (rows.shape[0], -1, width)), (1, 0, 2))
    return g.barrier(g.transpose(g.reduce(combine, chunks, [2]), (1, 0)))


def top_k(g: Graph, x: Node, count: int, axis: int, largest: bool = True) -> list[Node]:
    """The values in order, and their positions. Of equal ones the first comes first, and NaN counts as infinity."""
    axis = axis_of(x, axis)
    if not 0 <= count <= x.shape[axis]:
        raise Error(f"a dimension of {x.shape[axis]} has no {count} elements to choose")
    rows = _as_rows(g, x, axis)
    keys = g.map("select", g.map("ne", rows, rows), math.inf, rows) if x.dtype.is_float else rows
    places = _from_rows(g, _best(g, keys, count, "max" if largest else "min"), x, axis)
    return [gathers.gather_elements(g, x, places, axis, wraps=False), places]


def _best(g: Graph, keys: Node, count: int, combine: str) -> Node:
    """The best `count` elements lie in the `count` chunks whose own best are the best."""
    length = int(keys.shape[1])
    # At this width there are as many chunks to choose from as elements in the chosen ones.
    balanced = math.isqrt(length // max(count, 1))
    width = max(_NARROWEST_CHUNK, balanced - balanced % _NARROWEST_CHUNK)
    if length <= max(CHUNK, 2 * count * width):
        return _best_by_rank(g, keys, count, combine)

    chosen = _best(g, reduced_chunks(g, combine, keys, width), count, combine)
    # They are put in the row's own order, so that the first of equal elements still comes first.
    in_order = gathers.gather_elements(g, chosen, _best_by_rank(g, chosen, count, "min"), 1, wraps=False)
    within = _best(g, picked_chunks(g, keys, in_order, width, identity(combine, keys.dtype)), count, combine)
    chunk = gathers.gather_elements(g, in_order, g.map("quotient", within, width), 1, wraps=False)
    return g.map("add", g.map("mul", chunk, width), g.map("remainder", within, width))


def _best_by_rank(g: Graph, keys: Node, count: int, combine: str) -> Node:
    """Each element's rank is the number of those that beat it."""
    (rows, length), f = keys.shape, g.map
    each, other = g.reshape(keys, (rows, length, 1)), g.reshape(keys, (rows, 1, length))
    is_earlier = earlier_than(g, length)
    is_better = f("lt", each, other) if combine == "max" else f("lt", other, each)
    beats = f("or", is_better, f("and", f("eq", each, other), is_earlier))
    # A rank that is too large to be exact is also too large to be chosen.
    ranks = g.reduce("add", g.cast(beats, type_for(count)), [2])
    is_it = f("eq", g.reshape(ranks, (rows, 1, length)), g.reshape(g.arange(count, ranks.dtype), (count, 1)))
    return g.cast(g.reduce("max", f("select", is_it, g.arange(length, type_for(length)), 0), [2]), i64)


def earlier_than(g: Graph, length: Size) -> Node:
    """For each position of a row, which of the others come before it."""
    return g.cast(g.index((length, length), dimension(1) < dimension(0)), boolean)


def type_for(most: Size) -> DType:
    """In which to count up to a number: floats if they are exact, as every vector unit has them."""
    return f32 if capacity(most) <= CHUNK else i32


def _as_rows(g: Graph, x: Node, axis: int) -> Node:
    return g.reshape(g.transpose(x, [*(d for d in range(x.rank) if d != axis), axis]), (-1, x.shape[axis]))


def _from_rows(g: Graph, rows: Node, like: Node, axis: int) -> Node:
    turned = g.reshape(rows, (*like.shape[:axis], *like.shape[axis + 1 :], rows.shape[1]))
    return g.transpose(turned, [*range(axis), -1, *range(axis, like.rank - 1)])


def picked_chunks(g: Graph, rows: Node, chosen: Node, width: int, fill: float) -> Node:
    """For each row, its chosen chunks, one after another."""
    filled = g.pad_along(rows, 1, 0, -rows.shape[1] % width, fill)
    if filled is not rows:
        g.barriers.add(filled)  # A mask cannot be looked up.
    shape = rows.shape[0], chosen.shape[1] * width
    row, place = lanes_of(shape)
    chunks = g.reindex(chosen, shape, [row, place // width])
    return g.barrier(g.reindex(filled, shape, [row, gathered() * width + place % width], tables=[chunks]))
