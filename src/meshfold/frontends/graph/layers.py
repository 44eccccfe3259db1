"""The layers of neural networks, made of the graph's nodes."""

import math
from collections.abc import Sequence

from meshfold.dtypes import DType, boolean, f32
from meshfold.errors import Error
from meshfold.frontends.graph import quantised
from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.indexing import Reader
from meshfold.frontends.graph.nodes import Attention, Map, Node, Product, Reindex, Reshape, dimension
from meshfold.frontends.graph.shapes import axis_of, broadcast_shape, lanes_of, with_size
from meshfold.ir.expr import TRUE, Expr, all_of
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.lengths import capacity, varies
from meshfold.ir.lines import line_of

_BLOCK_OF_SUMS = 16
_AS_GOOD_AS_MASKED = -1e9


def matmul(g: Graph, a: Node, b: Node, dtype: DType | None = None) -> Node:
    """As `numpy.matmul`. The product with a softmax becomes one node, which never holds the weights."""
    left, right = g.reshape(a, (1, -1)) if a.rank == 1 else a, g.reshape(b, (-1, 1)) if b.rank == 1 else b
    if min(a.rank, b.rank) < 1 or left.shape[-1] != right.shape[-2]:
        raise Error(f"tensors of shapes {a.shape} and {b.shape} cannot be multiplied")
    batch, (rows, depth), columns = broadcast_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2:], right.shape[-1]
    shape = (*batch, *(rows,) * (a.rank > 1), *(columns,) * (b.rank > 1))
    if depth == 0:
        return g.broadcast(g.constant(0, dtype or a.dtype), shape)
    scores, safe = _scores_of(g, left) if g.fuses else (None, False)
    if scores and scores.shape[-2:] == (rows, depth) and scores.size == math.prod(batch) * rows * depth:
        values = g.reshape(g.broadcast(right, (*batch, depth, columns)), (*scores.shape[:-2], depth, columns))
        scores, causal = _without_causal_mask(g, scores)
        mixed = Attention((*scores.shape[:-1], columns), dtype or a.dtype, (scores, values), causal, safe=safe)
        return g.reshape(g.add(mixed), shape)
    repeated = right if g.is_as_released else g.origins.broadcasts.get(right, right)
    if repeated.shape[-2:] == (depth, columns) and left.shape[:-2] == batch:  # As PyTorch has a strided input's weight.
        right = repeated
    if math.prod(right.shape[:-2]) == 1:
        return g.reshape(product(g, g.reshape(left, (-1, depth)), g.reshape(right, (depth, columns)), dtype), shape)
    return g.reshape(product(g, left, right, dtype), shape)


def product(g: Graph, a: Node, b: Node, dtype: DType | None = None) -> Node:
    a, b = quantised.as_stored(g, a, b)
    b, scale = quantised.scaled_by_column(g, b)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    operands = g.broadcast(a, (*batch, *a.shape[-2:])), g.broadcast(b, (*batch, *b.shape[-2:]))
    result = g.add(Product((*batch, a.shape[-2], b.shape[-1]), dtype or a.dtype, operands))
    return g.map("mul", result, scale) if scale else result


def _without_causal_mask(g: Graph, scores: Node) -> tuple[Node, bool]:
    """And whether they had one. Each row keeps a score, beside which those that are masked weigh nothing."""
    match scores:
        case Map(function="select", operands=(mask, kept, dropped)) if not g.is_as_released:
            row, column = lanes_of(scores.shape)[-2:]
            if (number_of(dropped) or 0) <= _AS_GOOD_AS_MASKED and _edges(g, mask) == (column <= row, [], True):
                return kept, True
    return scores, False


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
    shifted = g.map("sub", wide := g.cast(x, f32), g.reduce("max", wide, [axis], keep=True))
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
    return g.map("add", g.map("log", total), g.map("div", g.map("sub", parts, g.map("sub", total, whole)), total))


def attention(
    g: Graph, q: Node, k: Node, v: Node, mask: Node | None = None, causal: bool = False, scale: float | None = None
) -> Node:
    """PyTorch's scaled dot product attention. `q` may have a multiple of the others' heads."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if g.is_as_released:
        if q.rank > 2 and 1 < k.shape[-3] < q.shape[-3]:
            index = lanes_of(q.shape)
            index[-3] //= q.shape[-3] // k.shape[-3]
            k, v = (g.reindex(x, (*x.shape[:-3], q.shape[-3], *x.shape[-2:]), index) for x in (k, v))
        return _attention(g, q, k, v, mask, causal, scale)
    mask = mask and _as_truths(mask)
    if min(q.rank, k.rank) > 2 and _unrepeated(g, k).shape[-3] == _unrepeated(g, v).shape[-3]:
        k, v = _unrepeated(g, k), _unrepeated(g, v)
    if min(q.rank, k.rank) < 3 or k.shape[-3] == q.shape[-3] or q.shape[-3] % k.shape[-3]:
        return _attention(g, q, k, v, mask, causal, scale)

    # The heads that share their keys become a dimension, which is the rows where each has only one query.
    groups, are_rows = k.shape[-3], q.shape[-2] == 1 and not causal

    def grouped(x: Node) -> Node:
        if x.rank < 3:
            return x
        heads = (1, 1) if x.shape[-3] == 1 else (groups, x.shape[-3] // groups)
        return g.reshape(x, (*x.shape[:-3], *heads, *x.shape[-1 if are_rows else -2 :]))

    keys, values = (k, v) if are_rows else map(grouped, (k, v))
    result = _attention(g, grouped(q), keys, values, mask and grouped(mask), causal, scale)
    return g.reshape(result, (*result.shape[: -3 if are_rows else -4], *q.shape[-3:-1], v.shape[-1]))


def _attention(g: Graph, q: Node, k: Node, v: Node, mask: Node | None, causal: bool, scale: float) -> Node:
    scores = g.map("mul", product(g, q, g.transpose(k, [*range(k.rank - 2), -1, -2])), scale)
    keep, tables = TRUE, list[Node]()
    if mask and mask.dtype is boolean:
        scores = g.broadcast(scores, broadcast_shape(scores.shape, mask.shape))
        keep, tables, is_whole = (TRUE, [], False) if g.is_as_released else _edges(g, g.broadcast(mask, scores.shape))
        scores = scores if is_whole else g.map("select", mask, scores, -math.inf)
    elif mask:
        scores = g.map("add", scores, mask)
    operands = scores, g.broadcast(v, (*scores.shape[:-2], *v.shape[-2:])), *tables
    return g.add(Attention((*scores.shape[:-1], v.shape[-1]), q.dtype, operands, causal, safe=True, keep=keep))


def _as_truths(mask: Node) -> Node:
    """PyTorch turns a mask of truths into one of zeros and infinities, to be added."""
    match mask:
        case Map(function="select", operands=(truths, kept, dropped)):
            return truths if (number_of(kept), number_of(dropped)) == (0, -math.inf) else mask
    return mask


def _unrepeated(g: Graph, x: Node) -> Node:
    """Without the repeats of each head, if it was made by repeating them."""
    match x:
        case Reshape(operands=(Reindex() as spread,)) if spread.rank == x.rank + 1 and not spread.tables:
            is_repeat = all(str(dimension(x.rank - 2)) not in each.variables for each in spread.expressions)
            if is_repeat and (spread.shape[:-4], spread.shape[-2:]) == (x.shape[:-3], x.shape[-2:]):
                return g.reshape(g.slice(spread, -3, slice(1)), (*spread.shape[:-3], *x.shape[-2:]))
    return x


def _edges(g: Graph, mask: Node) -> tuple[Expr, list[Node], bool]:
    """The terms of a mask that are straight edges across each matrix, their tables, and whether that is all of it."""
    reader, (row, column) = Reader(mask.shape), map(str, lanes_of(mask.shape)[-2:])
    tests = reader.read(mask, lanes_of(mask.shape)).conjuncts()
    uniform = {
        str(variable)
        for (_, position), variable in reader.tables.items()
        if all(at.variables.isdisjoint((row, column)) for at in position)
    }

    def is_edge(test: Expr) -> bool:
        if not test.call or test.call.op != "neg" or not (line := line_of(test.call.args[0], (row, column))):
            return False
        return abs(line.across) == 1 and test.variables <= {row, column, *uniform}

    edges = list(filter(is_edge, tests))
    (keep,), elements = reader.used_by([all_of(edges)])
    return keep, g.tables_for(elements, mask.shape), len(edges) == len(tests)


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
    f, rest = g.map, g.map("remainder", a, b)
    return f("select", f("and", f("ne", rest, 0), f("ne", f("lt", rest, 0), f("lt", b, 0))), f("add", rest, b), rest)


def in_f32(name: str, g: Graph, x: Node) -> Node:
    return g.cast(g.map(name, g.cast(x, f32)), x.dtype)


def running_sum(g: Graph, x: Node, axis: int, exclusive: bool = False, reverse: bool = False) -> Node:
    if not x.rank:
        return g.reshape(running_sum(g, g.reshape(x, (1,)), 0, exclusive), ())
    axis = axis_of(x, axis)
    if capacity(x.shape[axis]) > g.limits.running_sum:
        return _running_sum_by_blocks(g, x, axis, exclusive, reverse)
    *index, other = lanes_of(shape := (*x.shape, x.shape[axis]))
    margin = (other - index[axis]) * (-1 if reverse else 1)
    terms = g.reindex(x, shape, [*index[:axis], other, *index[axis + 1 :]], margin < (not exclusive))
    return g.reduce("add", terms, [-1])


def _running_sum_by_blocks(g: Graph, x: Node, axis: int, exclusive: bool, reverse: bool) -> Node:
    """Each block's own running sum, plus the running sum of the blocks' totals. So the work is linear."""
    length, none = x.shape[axis], (0,) * x.rank
    blocks = (length + _BLOCK_OF_SUMS - 1) // _BLOCK_OF_SUMS
    wide = g.pad(
        g.cast(x, f32) if x.dtype.is_float else x, none, with_size(none, axis, blocks * _BLOCK_OF_SUMS - length)
    )
    cut = g.reshape(wide, (*x.shape[:axis], blocks, _BLOCK_OF_SUMS, *x.shape[axis + 1 :]))
    carried = running_sum(g, g.reduce("add", cut, [axis + 1], keep=True), axis, True, reverse)
    sums = g.map("add", running_sum(g, cut, axis + 1, exclusive, reverse), carried)
    return g.cast(g.stride(g.reshape(sums, wide.shape), axis, 0, length), x.dtype)


def rounded_quotient(g: Graph, a: Node, b: Node, rounding: str) -> Node:
    """Towards zero with `trunc`, and downwards with `floor`, as Python's `//`."""
    if not a.dtype.is_float:
        return g.map("quotient", a if rounding == "trunc" else g.map("sub", a, modulo(g, a, b)), b)
    left, right = g.cast(a, f32), g.cast(b, f32)
    plain = g.map(rounding, g.cast(g.cast(g.map("div", left, right), a.dtype), f32))
    if rounding == "floor":  # A quotient that is just short of a whole number may round up to it.
        exact = g.map("rint", g.map("div", g.map("sub", left, modulo(g, left, right)), right))
        plain = g.map("select", g.map("eq", exact, exact), exact, plain)
    return g.cast(plain, a.dtype)
