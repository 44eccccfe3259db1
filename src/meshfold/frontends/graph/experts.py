"""Products of which each token's takes a matrix that it chooses, as in a mixture of experts.

    y[s] = x[s] @ w[ids[s]]      =>      y[s] = (x[tokens] @ w)[ids[s], ranks[s]], where tokens[e] chose e

Few tokens each read their own matrix. Many are grouped by expert, so that each matrix in use is read once, and one
that is not in use is never read.
"""

import numpy as np

from meshfold.dtypes import f32, i32
from meshfold.frontends.graph import gathers, layers
from meshfold.frontends.graph.extremes import CHUNK, earlier_than, type_for
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.nodes import Node, Product, dimension, gathered
from meshfold.frontends.graph.scatters import scatter_points
from meshfold.frontends.graph.shapes import ceil_div
from meshfold.ir.lengths import capacity

_SHARE_THAT_SELDOM_MEETS = 4
"""Where there are this many times as many experts as choices, few of them are chosen twice."""


def matmul(g: Graph, a: Node, b: Node) -> Node:
    """As `layers.matmul`, for operands of which one may be chosen from a stack."""
    for chosen, vectors, is_left in ((a, b, True), (b, a, False)):
        if g.is_as_released or chosen not in g.origins.gathers:
            continue
        stack, ids, axis = g.origins.gathers[chosen]
        if axis != 0 or (stack.rank, ids.rank) != (3, 1):
            continue
        count, depth = ids.shape[0], stack.shape[2 if is_left else 1]
        if vectors.shape == ((count, depth, 1) if is_left else (count, 1, depth)):
            matrices = g.transpose(stack, (0, 2, 1)) if is_left else stack
            y = _by_experts(g, g.reshape(vectors, (count, depth)), matrices, ids)
            return g.reshape(y, (count, -1, 1) if is_left else (count, 1, -1))
    return layers.matmul(g, a, b)


def _by_experts(g: Graph, x: Node, matrices: Node, ids: Node) -> Node:
    (count, depth), (experts, _, width) = x.shape, matrices.shape
    if capacity(count) <= max(2, experts // _SHARE_THAT_SELDOM_MEETS) or depth == 1:
        return layers.product(g, g.reshape(x, (count, 1, depth)), gathers.gather(g, matrices, ids, 0))
    ids = g.map("select", g.map("lt", ids, 0), g.map("add", ids, experts), ids)
    ranks, totals = _ranks(g, ids, experts)
    g.typical[totals] = np.full(experts, ceil_div(capacity(count), experts))
    unused = g.broadcast(g.constant(0, i32), (experts, count))
    tokens = scatter_points(g, unused, [ids, ranks], g.arange(count, i32))
    shape = experts, count, width
    in_use = g.broadcast(g.reshape(totals, (experts, 1, 1)), shape)
    grouped = g.add(Product(shape, x.dtype, (gathers.gather(g, x, tokens, 0, wraps=False), matrices, in_use)))
    tables = [g.broadcast(g.reshape(table, (count, 1)), (count, width)) for table in (ids, ranks)]
    return g.reindex(grouped, (count, width), [gathered(0), gathered(1), dimension(1)], tables=tables)


def _ranks(g: Graph, ids: Node, experts: int) -> tuple[Node, Node]:
    """For each choice, how many before it are the same; and for each expert, how many chose it.

    Within a chunk the counts are small enough to be floats. Only the sums over chunks need integers.
    """
    (count,), kind = ids.shape, type_for(experts)
    width = count if capacity(count) <= CHUNK else CHUNK
    chunks = (count + CHUNK - 1) // CHUNK
    filled = g.pad_along(g.cast(ids, kind), 0, 0, chunks * width - count, fill=-1)
    chosen = g.reshape(filled, (chunks, 1, width))

    def how_many(truths: Node) -> Node:
        return g.cast(g.reduce("add", g.cast(truths, f32), [2]), i32)

    is_earlier = earlier_than(g, width)
    within = how_many(g.map("and", g.map("eq", g.reshape(chosen, (chunks, width, 1)), chosen), is_earlier))
    totals = how_many(g.map("eq", g.reshape(g.arange(experts, kind), (experts, 1)), chosen))
    ranks = g.stride(g.reshape(within, (-1,)), 0, 0, count)
    if chunks != 1:
        earlier = layers.running_sum(g, totals, 0, exclusive=True)
        ranks = g.map("add", ranks, g.reindex(earlier, (count,), [dimension(0) // CHUNK, gathered()], tables=[ids]))
    return ranks, g.reduce("add", totals, [0])
