"""The layers of neural networks, made of the graph's nodes."""

import math
from collections.abc import Sequence

import numpy as np

from meshfold.dtypes import boolean, f32, i64
from meshfold.errors import Error
from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.graph import Graph, axis_of, broadcast_shape, own, with_size
from meshfold.frontends.graph.nodes import Attention, Map, Node, Product, Reshape


def matmul(g: Graph, a: Node, b: Node) -> Node:
    """As `numpy.matmul`. The product with a softmax becomes one node, which never holds the weights."""
    left, right = g.reshape(a, (1, -1)) if a.rank == 1 else a, g.reshape(b, (-1, 1)) if b.rank == 1 else b
    if min(a.rank, b.rank) < 1 or left.shape[-1] != right.shape[-2]:
        raise Error(f"tensors of shapes {a.shape} and {b.shape} cannot be multiplied")
    batch, (rows, depth), columns = broadcast_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2:], right.shape[-1]
    shape = (*batch, *(rows,) * (a.rank > 1), *(columns,) * (b.rank > 1))
    if depth == 0:
        return g.broadcast(g.constant(0, a.dtype), shape)
    scores, safe = _scores_of(g, left) if g.fuses else (None, False)
    if scores and scores.shape[-2:] == (rows, depth) and scores.size == math.prod(batch) * rows * depth:
        values = g.reshape(g.broadcast(right, (*batch, depth, columns)), (*scores.shape[:-2], depth, columns))
        return g.reshape(g.add(Attention((*scores.shape[:-1], columns), a.dtype, (scores, values), safe=safe)), shape)
    if math.prod(right.shape[:-2]) == 1:
        return g.reshape(product(g, g.reshape(left, (-1, depth)), g.reshape(right, (depth, columns))), shape)
    return g.reshape(product(g, left, right), shape)


def product(g: Graph, a: Node, b: Node) -> Node:
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    operands = g.broadcast(a, (*batch, *a.shape[-2:])), g.broadcast(b, (*batch, *b.shape[-2:]))
    return g.add(Product((*batch, a.shape[-2], b.shape[-1]), a.dtype, operands))


def _scores_of(g: Graph, weights: Node) -> tuple[Node | None, bool]:
    """What these are the softmax of, if they are one, and whether its NaN are made zeros, as PyTorch exports it."""
    match weights:
        case Reshape(operands=(inner,)) | Map(function="copy", operands=(inner,)) if weights.dtype.is_float:
            return _scores_of(g, inner)
        case Map(function="select", operands=(Map(function="ne", operands=tested), zero, inner)):
            if tested == (inner, inner) and number_of(zero) == 0:
                return _scores_of(g, inner)[0], True
    return g.remarks.get(("softmax", weights)), False


def softmax(g: Graph, x: Node, axis: int, log: bool = False) -> Node:
    shifted = g.map("sub", wide := g.cast(x, f32), g.reduce("max", wide, [axis], keep=True))
    weights = g.map("exp", shifted)
    if log:
        return g.cast(g.map("sub", shifted, _log_of_sum(g, weights, axis)), x.dtype)
    result = g.map("mul", weights, g.map("recip", g.reduce("add", weights, [axis], keep=True)))
    if axis_of(x, axis) == x.rank - 1:
        g.remarks["softmax", result] = x
    return g.cast(result, x.dtype)


def _log_of_sum(g: Graph, weights: Node, axis: int) -> Node:
    """The largest weight is 1, which would swamp small ones, so whole ones are summed apart."""
    ones = g.map("floor", weights)
    whole, parts = (g.reduce("add", each, [axis], keep=True) for each in (ones, g.map("sub", weights, ones)))
    total = g.map("add", whole, parts)
    return g.map("add", g.map("log", total), g.map("div", g.map("sub", parts, g.map("sub", total, whole)), total))


def attention(
    g: Graph, q: Node, k: Node, v: Node, mask: Node | None = None, causal: bool = False, scale: float | None = None
) -> Node:
    """PyTorch's scaled dot product attention. `q` may have a multiple of the others' heads."""
    if q.rank > 2 and 1 < k.shape[-3] < q.shape[-3]:
        index = own(q.shape)
        index[-3] //= q.shape[-3] // k.shape[-3]
        k, v = (g.reindex(x, (*x.shape[:-3], q.shape[-3], *x.shape[-2:]), index) for x in (k, v))
    turned = g.transpose(k, [*range(k.rank - 2), -1, -2])
    scores = g.map("mul", product(g, q, turned), q.shape[-1] ** -0.5 if scale is None else scale)
    if mask:
        scores = g.map("select", mask, scores, -math.inf) if mask.dtype is boolean else g.map("add", scores, mask)
    values = g.broadcast(v, (*scores.shape[:-2], *v.shape[-2:]))
    return g.add(Attention((*scores.shape[:-1], v.shape[-1]), q.dtype, (scores, values), causal, safe=True))


def mean(g: Graph, x: Node, axes: Sequence[int], keep: bool = True) -> Node:
    total = g.reduce("add", g.cast(x, f32) if x.dtype.is_float else x, axes, keep)
    return g.cast(g.map("div" if x.dtype.is_float else "quotient", total, x.size // max(total.size, 1)), x.dtype)


def affine(g: Graph, x: Node, weight: Node | None, bias: Node | None) -> Node:
    scaled = g.map("mul", x, g.cast(weight, x.dtype)) if weight else x
    return g.map("add", scaled, g.cast(bias, x.dtype)) if bias else scaled


def normalise(g: Graph, x: Node, first_axis: int, eps: float, centred: bool = True) -> tuple[Node, Node, Node]:
    """Over the dimensions from `first_axis` on, in f32: the result, the mean, and one over the deviation."""
    wide, axes = g.cast(x, f32), range(axis_of(x, first_axis), x.rank)
    share = 1 / max(math.prod(x.shape[axes.start :]), 1)
    centre = g.map("mul", g.reduce("add", wide, axes, keep=True), share)
    offsets = g.map("sub", wide, centre) if centred else wide
    variance = g.map("mul", g.reduce("add", g.map("mul", offsets, offsets), axes, keep=True), share)
    scale = g.map("rsqrt", g.map("add", variance, eps))
    return g.map("mul", offsets, scale), centre, scale


def gelu(g: Graph, x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = g.map("mul", x, g.map("add", g.map("mul", g.map("mul", x, x), 0.044715), 1))
        return g.map("mul", x, g.map("sigmoid", g.map("mul", cubic, 2 * math.sqrt(2 / math.pi))))
    return g.map("mul", x, g.map("add", g.map("mul", g.map("erf", g.map("mul", x, math.sqrt(0.5))), 0.5), 0.5))


def clip(g: Graph, x: Node, low: Node | float | None, high: Node | float | None) -> Node:
    raised = x if low is None else g.map("max", x, low)
    return raised if high is None else g.map("min", raised, high)


def arg_extreme(g: Graph, combine: str, x: Node, axis: int, last: bool = False) -> Node:
    """The position of the first, or the last, `max` or `min` along a dimension, which is kept. NaN counts as both."""
    axis = axis_of(x, axis)
    is_it = g.map("or", g.map("eq", x, g.reduce(combine, x, [axis], keep=True)), g.map("ne", x, x))
    size = x.shape[axis] if x.rank else 1
    places = g.reshape(g.constant(np.arange(size), i64), with_size((1,) * x.rank, axis, size)[: x.rank])
    return g.reduce("max" if last else "min", g.map("select", is_it, places, 0 if last else size), [axis], keep=True)


def leaky_relu(g: Graph, x: Node, slope: Node | float) -> Node:
    return g.map("select", g.map("lt", x, 0), g.map("mul", x, slope), x)


def modulo(g: Graph, a: Node, b: Node) -> Node:
    """With the sign of `b`, as Python's."""
    f, rest = g.map, g.map("remainder", a, b)
    return f("select", f("and", f("ne", rest, 0), f("ne", f("lt", rest, 0), f("lt", b, 0))), f("add", rest, b), rest)


def in_f32(name: str, g: Graph, x: Node) -> Node:
    return g.cast(g.map(name, g.cast(x, f32)), x.dtype)


def running_sum(g: Graph, x: Node, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    if not x.rank:
        return g.reshape(running_sum(g, g.reshape(x, (1,)), 0, exclusive), ())
    axis = axis_of(x, axis)
    if x.shape[axis] > g.limits.running_sum:
        return _running_sum_by_doubling(g, x, axis, exclusive, reverse)
    *index, other = own(shape := (*x.shape, x.shape[axis]))
    margin = (other - index[axis]) * (-1 if reverse else 1)
    terms = g.reindex(x, shape, [*index[:axis], other, *index[axis + 1 :]], margin < (not exclusive))
    return g.reduce("add", terms, [-1])


def _running_sum_by_doubling(g: Graph, x: Node, axis: int, exclusive: bool, reverse: bool) -> Node:
    """Hillis and Steele's scan: each round adds the sums that lie twice as far back as the last round's."""
    length, none = x.shape[axis], (0,) * x.rank

    def shifted(sums: Node, by: int) -> Node:
        before = -by if reverse else by
        return g.pad(sums, with_size(none, axis, before), with_size(none, axis, -before))

    sums = g.cast(x, f32) if x.dtype.is_float else x
    for round_ in range((length - 1).bit_length()):
        sums = g.map("add", sums, shifted(sums, 1 << round_))
    return g.cast(shifted(sums, 1) if exclusive else sums, x.dtype)
