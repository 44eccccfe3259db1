"""Products of which each token's takes a matrix that it chooses, as in a mixture of experts.

    y[s] = x[s] @ w[ids[s]]      =>      y[s] = (x[tokens] @ w)[ids[s], ranks[s]], where tokens[e] chose e

Few tokens each read their own matrix. Many are grouped by expert, so that each matrix in use is read once, and one
that is not in use is never read.
"""

from meshfold.dtypes import i32
from meshfold.frontends.graph import layers
from meshfold.frontends.graph.graph import Graph, own
from meshfold.frontends.graph.nodes import Node, Product, gathered
from meshfold.frontends.graph.scatters import scatter_points
from meshfold.ir.expr import TRUE
from meshfold.ir.lengths import capacity

_SHARE_THAT_SELDOM_MEETS = 4
"""Where there are this many times as many experts as choices, few of them are chosen twice."""


def matmul(g: Graph, a: Node, b: Node) -> Node:
    """As `layers.matmul`, for operands of which one may be chosen from a stack."""
    for chosen, vectors, is_left in ((a, b, True), (b, a, False)):
        stack, ids, axis = g.remarks.get(("gather", chosen), (chosen, chosen, None))
        if axis != 0 or (stack.rank, ids.rank, vectors.rank) != (3, 1, 3) or g.is_as_released:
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
        return layers.product(g, g.reshape(x, (count, 1, depth)), g.gather(matrices, ids, 0))
    ids = g.map("select", g.map("lt", ids, 0), g.map("add", ids, experts), ids)
    choices = g.cast(g.map("eq", g.reshape(ids, (count, 1)), g.arange(experts, ids.dtype)), i32)
    earlier = layers.running_sum(g, choices, 0, exclusive=True)
    ranks = g.reduce("add", g.map("mul", earlier, choices), [1])
    tokens = scatter_points(g, g.broadcast(g.constant(0, i32), (experts, count)), [ids, ranks], g.arange(count, i32))
    shape = experts, count, width
    in_use = g.broadcast(g.reshape(g.reduce("add", choices, [0]), (experts, 1, 1)), shape)
    grouped = g.add(Product(shape, x.dtype, (g.gather(x, tokens, 0, wraps=False), matrices, in_use)))
    tables = (g.broadcast(g.reshape(table, (count, 1)), (count, width)) for table in (ids, ranks))
    return g.reindex(grouped, (count, width), [gathered(0), gathered(1), own((count, width))[1]], TRUE, 0.0, *tables)
