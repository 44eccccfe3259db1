"""Scaled dot product attention, where the source has it as one operator. `layers.matmul` finds those written out."""

import math

from meshfold.dtypes import boolean
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.layers import product
from meshfold.frontends.graph.masks import Edges, as_truths, edges_of
from meshfold.frontends.graph.nodes import Attention, Node, Reindex, Reshape, dimension
from meshfold.frontends.graph.shapes import broadcast_shape, lanes_of, with_size
from meshfold.ir.expr import TRUE


def attention(
    g: Graph, q: Node, k: Node, v: Node, mask: Node | None = None, causal: bool = False, scale: float | None = None
) -> Node:
    """PyTorch's scaled dot product attention. `q` may have a multiple of the others' heads."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if g.is_as_released:
        return _attention(g, q, _repeated_for(g, k, q), _repeated_for(g, v, q), mask, causal, scale)
    mask = mask and as_truths(mask)
    if min(q.rank, k.rank) < 3:
        return _attention(g, q, k, v, mask, causal, scale)
    keys, values = _unrepeated(g, k), _unrepeated(g, v)
    if keys.shape[-3] == values.shape[-3]:
        k, v = keys, values
    shares_keys = k.shape[-3] != q.shape[-3] and q.shape[-3] % k.shape[-3] == 0
    return (_grouped_attention if shares_keys else _attention)(g, q, k, v, mask, causal, scale)


def _grouped_attention(g: Graph, q: Node, k: Node, v: Node, mask: Node | None, causal: bool, scale: float) -> Node:
    """The heads that share their keys become a dimension, which is the rows where each has only one query."""
    groups, are_rows = k.shape[-3], q.shape[-2] == 1 and not causal

    def grouped(x: Node) -> Node:
        if x.rank < 3:
            return x
        heads = (1, 1) if x.shape[-3] == 1 else (groups, x.shape[-3] // groups)
        within_head = x.shape[-1:] if are_rows else x.shape[-2:]
        return g.reshape(x, (*x.shape[:-3], *heads, *within_head))

    keys, values = (k, v) if are_rows else map(grouped, (k, v))
    result = _attention(g, grouped(q), keys, values, mask and grouped(mask), causal, scale)
    batch = result.shape[:-3] if are_rows else result.shape[:-4]
    return g.reshape(result, (*batch, *q.shape[-3:-1], v.shape[-1]))


def _attention(g: Graph, q: Node, k: Node, v: Node, mask: Node | None, causal: bool, scale: float) -> Node:
    scores = g.map("mul", product(g, q, g.transpose(k, [*range(k.rank - 2), -1, -2])), scale)
    edges = Edges(TRUE, tables=[], are_all=False)
    if mask and mask.dtype is boolean:
        scores = g.broadcast(scores, broadcast_shape(scores.shape, mask.shape))
        if not g.is_as_released:
            edges = edges_of(g, g.broadcast(mask, scores.shape))
        if not edges.are_all:
            scores = g.map("select", mask, scores, -math.inf)
    elif mask:
        scores = g.map("add", scores, mask)
    operands = scores, g.broadcast(v, (*scores.shape[:-2], *v.shape[-2:])), *edges.tables
    return g.add(Attention((*scores.shape[:-1], v.shape[-1]), q.dtype, operands, causal, safe=True, keep=edges.keep))


def _repeated_for(g: Graph, x: Node, q: Node) -> Node:
    """Keys or values, with a head for each of the queries'."""
    if q.rank < 3 or not 1 < x.shape[-3] < q.shape[-3]:
        return x
    index = lanes_of(q.shape)
    index[-3] //= q.shape[-3] // x.shape[-3]
    return g.reindex(x, with_size(x.shape, x.rank - 3, q.shape[-3]), index)


def _unrepeated(g: Graph, x: Node) -> Node:
    """Without the repeats of each head, if it was made by repeating them."""
    match x:
        case Reshape(operands=(Reindex() as spread,)) if spread.rank == x.rank + 1 and not spread.tables:
            is_repeat = all(str(dimension(x.rank - 2)) not in each.variables for each in spread.expressions)
            if is_repeat and (spread.shape[:-4], spread.shape[-2:]) == (x.shape[:-3], x.shape[-2:]):
                return g.reshape(g.slice(spread, -3, slice(1)), (*spread.shape[:-3], *x.shape[-2:]))
    return x
