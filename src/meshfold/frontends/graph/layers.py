"""The layers of neural networks, made of the graph's nodes: products, softmax, norms, activations and sums."""

import math
from collections.abc import Sequence

from meshfold.dtypes import DType, f32
from meshfold.errors import Error
from meshfold.frontends.graph import quantised
from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.masks import without_causal_mask
from meshfold.frontends.graph.nodes import Attention, Map, Node, Product, Reshape
from meshfold.frontends.graph.shapes import axis_of, broadcast_shape, lanes_of
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.lengths import capacity, varies

_BLOCK_OF_SUMS = 16
"""Each element of a long running sum takes so many additions. The blocks' totals are as many times fewer."""


def matmul(g: Graph, a: Node, b: Node, dtype: DType | None = None) -> Node:
    """As `numpy.matmul`. The product with a softmax becomes one node, which never holds the weights."""
    left = g.reshape(a, (1, -1)) if a.rank == 1 else a
    right = g.reshape(b, (-1, 1)) if b.rank == 1 else b
    if min(a.rank, b.rank) < 1 or left.shape[-1] != right.shape[-2]:
        raise Error(f"tensors of shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    shape = (*batch, *a.shape[-2:-1], *([columns] if b.rank > 1 else []))
    if depth == 0:
        return g.broadcast(g.constant(0, dtype or a.dtype), shape)

    scores, safe = _scores_of(g, left) if g.purpose.fuses else (None, False)
    if scores and scores.shape[-2:] == (rows, depth) and scores.size == math.prod(batch) * rows * depth:
        values = g.reshape(g.broadcast(right, (*batch, depth, columns)), (*scores.shape[:-2], depth, columns))
        scores, causal = without_causal_mask(g, scores)
        mixed = Attention((*scores.shape[:-1], columns), dtype or a.dtype, (scores, values), causal, safe=safe)
        return g.reshape(g.add(mixed), shape)

    # PyTorch repeats a weight for each matrix of a strided input. Those can be the rows of one product.
    repeated = right if g.is_as_released else g.origins.broadcasts.get(right, right)
    if repeated.shape[-2:] == (depth, columns) and left.shape[:-2] == batch:
        right = repeated
    if math.prod(right.shape[:-2]) == 1:
        left, right = g.reshape(left, (-1, depth)), g.reshape(right, (depth, columns))
    return g.reshape(product(g, left, right, dtype), shape)


def product(g: Graph, a: Node, b: Node, dtype: DType | None = None) -> Node:
    a, b = quantised.as_stored(g, a, b)
    b, scale = quantised.scaled_by_column(g, b)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    operands = g.broadcast(a, (*batch, *a.shape[-2:])), g.broadcast(b, (*batch, *b.shape[-2:]))
    result = g.add(Product((*batch, a.shape[-2], b.shape[-1]), dtype or a.dtype, operands))
    return g.map("mul", result, scale) if scale else result


def _scores_of(g: Graph, weights: Node) -> tuple[Node | None, bool]:
    """What these are the softmax of, if they are one, and whether its NaN are made zeros, as PyTorch exports it."""
    match weights:
        case Reshape(operands=(inner,)) | Map(function="copy", operands=(inner,)) if weights.dtype.is_float:
            return _scores_of(g, inner)
        case Map(function="select", operands=(Map(function="ne", operands=tested), zero, inner)):
            if tested == (inner, inner) and number_of(zero) == 0:
                return _scores_of(g, inner)[0], True
    return g.origins.softmaxes.get(weights), False


def softmax(g: Graph, x: Node, axis: int, log: bool = False) -> Node:
    wide = g.cast(x, f32)
    shifted = g.map("sub", wide, g.reduce("max", wide, [axis], keep=True))
    weights = g.map("exp", shifted)
    if log:
        return g.cast(g.map("sub", shifted, _log_of_sum(g, weights, axis)), x.dtype)
    result = g.map("mul", weights, g.map("recip", g.reduce("add", weights, [axis], keep=True)))
    if axis_of(x, axis) == x.rank - 1:
        g.origins.softmaxes[result] = x
    return g.cast(result, x.dtype)


def _log_of_sum(g: Graph, weights: Node, axis: int) -> Node:
    """The largest weight is 1, which would swamp small ones, so whole ones are summed apart."""
    ones = g.map("floor", weights)
    whole, parts = (g.reduce("add", each, [axis], keep=True) for each in (ones, g.map("sub", weights, ones)))
    total = g.map("add", whole, parts)
    # What that sum rounded away is put back by the logarithm's slope.
    logarithm = g.map("log", total)
    lost = g.map("sub", parts, g.map("sub", total, whole))
    return g.map("add", logarithm, g.map("div", lost, total))


def mean(g: Graph, x: Node, axes: Sequence[int], keep: bool = True) -> Node:
    total = g.reduce("add", g.cast(x, f32) if x.dtype.is_float else x, axes, keep)
    return g.cast(g.map("div" if x.dtype.is_float else "quotient", total, x.size // (total.size or 1)), x.dtype)


def affine(g: Graph, x: Node, weight: Node | None, bias: Node | None) -> Node:
    scaled = g.map("mul", x, g.cast(weight, x.dtype)) if weight else x
    return g.map("add", scaled, g.cast(bias, x.dtype)) if bias else scaled


def normalise(g: Graph, x: Node, first_axis: int, eps: float, centred: bool = True) -> tuple[Node, Node, Node]:
    """Over the dimensions from `first_axis` on, in f32: the result, the mean, and one over the deviation."""
    wide, axes = g.cast(x, f32), range(axis_of(x, first_axis), x.rank)
    count = math.prod(x.shape[axes.start :])
    share = g.map("recip", g.constant(count, f32)) if varies([count]) else 1 / max(count, 1)
    centre = g.map("mul", g.reduce("add", wide, axes, keep=True), share)
    offsets = g.map("sub", wide, centre) if centred else wide
    variance = g.map("mul", g.reduce("add", g.map("mul", offsets, offsets), axes, keep=True), share)
    scale = g.map("rsqrt", g.map("add", variance, eps))
    return g.map("mul", offsets, scale), centre, scale


def gelu(g: Graph, x: Node, approximate: str = "none") -> Node:
    function = "gelu_tanh" if approximate == "tanh" else "gelu"
    expansion = FUNCTIONS[function].expansion
    assert expansion
    result: Node = expansion(g.map, x) if g.is_as_released else g.map(function, x)
    return result


def clip(g: Graph, x: Node, low: Node | float | None, high: Node | float | None) -> Node:
    raised = x if low is None else g.map("max", x, low)
    return raised if high is None else g.map("min", raised, high)


def leaky_relu(g: Graph, x: Node, slope: Node | float) -> Node:
    return g.map("select", g.map("lt", x, 0), g.map("mul", x, slope), x)


def modulo(g: Graph, a: Node, b: Node) -> Node:
    """With the sign of `b`, as Python's."""
    rest = g.map("remainder", a, b)
    return g.map("select", _has_other_sign(g, rest, b), g.map("add", rest, b), rest)


def _has_other_sign(g: Graph, rest: Node, divisor: Node) -> Node:
    """Where a division that rounds towards zero, and leaves this, has rounded upwards."""
    f = g.map
    return f("and", f("ne", rest, 0), f("ne", f("lt", rest, 0), f("lt", divisor, 0)))


def in_f32(name: str, g: Graph, x: Node) -> Node:
    return g.cast(g.map(name, g.cast(x, f32)), x.dtype)


def running_sum(g: Graph, x: Node, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    if not x.rank:
        return g.reshape(running_sum(g, g.reshape(x, (1,)), 0, exclusive), ())
    axis = axis_of(x, axis)
    if capacity(x.shape[axis]) > g.purpose.limits.running_sum:
        return _running_sum_by_blocks(g, x, axis, exclusive, reverse)
    shape = (*x.shape, x.shape[axis])
    *index, term = lanes_of(shape)
    ahead = index[axis] - term if reverse else term - index[axis]
    terms = g.reindex(x, shape, [*index[:axis], term, *index[axis + 1 :]], ahead < 0 if exclusive else ahead <= 0)
    return g.reduce("add", terms, [-1])


def _running_sum_by_blocks(g: Graph, x: Node, axis: int, exclusive: bool, reverse: bool) -> Node:
    """Each block's own running sum, plus the running sum of the blocks' totals. So the work is linear."""
    length = x.shape[axis]
    blocks = (length + _BLOCK_OF_SUMS - 1) // _BLOCK_OF_SUMS
    wide = g.pad_along(g.cast(x, f32) if x.dtype.is_float else x, axis, 0, blocks * _BLOCK_OF_SUMS - length)
    cut = g.reshape(wide, (*x.shape[:axis], blocks, _BLOCK_OF_SUMS, *x.shape[axis + 1 :]))
    carried = running_sum(g, g.reduce("add", cut, [axis + 1], keep=True), axis, exclusive=True, reverse=reverse)
    sums = g.map("add", running_sum(g, cut, axis + 1, exclusive, reverse), carried)
    return g.cast(g.stride(g.reshape(sums, wide.shape), axis, 0, length), x.dtype)


def rounded_quotient(g: Graph, a: Node, b: Node, rounding: str) -> Node:
    """Towards zero with `trunc`, and downwards with `floor`, as Python's `//`."""
    if not a.dtype.is_float:
        truncated = g.map("quotient", a, b)
        if rounding == "trunc":
            return truncated
        is_too_high = _has_other_sign(g, g.map("remainder", a, b), b)
        return g.map("select", is_too_high, g.map("sub", truncated, 1), truncated)
    left, right = g.cast(a, f32), g.cast(b, f32)
    plain = g.map(rounding, g.cast(g.cast(g.map("div", left, right), a.dtype), f32))
    if rounding == "floor":  # A quotient that is just short of a whole number may round up to it.
        exact = g.map("rint", g.map("div", g.map("sub", left, modulo(g, left, right)), right))
        plain = g.map("select", g.map("eq", exact, exact), exact, plain)
    return g.cast(plain, a.dtype)
