"""What the importer knows of a StableHLO value: a node, how its dimensions are permuted, and whether it is a reduction.

JAX leaves transposes wherever `vmap` and `einsum` put them, and writes softmax out. So transposes are put off until an
operator needs the order, and a reduction is remembered while it is broadcast back over what it was taken of.
"""

from collections.abc import Sequence
from typing import NamedTuple

from meshfold.dtypes import DType
from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.nodes import Map, Node, Shape
from meshfold.frontends.graph.shapes import lanes_of


class Reduction(NamedTuple):
    combine: str
    source: "Value"
    axes: tuple[int, ...]
    kept: tuple[int | None, ...]
    """For each dimension of the value that has it, the source's that it is."""


class Value(NamedTuple):
    node: Node
    order: tuple[int, ...]
    """For each of its dimensions, the node's."""
    reduction: Reduction | None = None

    @staticmethod
    def of(node: Node) -> "Value":
        return Value(node, tuple(range(node.rank)))

    @property
    def shape(self) -> Shape:
        return tuple(self.node.shape[d] for d in self.order)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def number(self) -> float | None:
        return number_of(self.node)

    def plain(self, g: Graph) -> Node:
        return self.arranged(g, range(len(self.order)))

    def arranged(self, g: Graph, dimensions: Sequence[int]) -> Node:
        """With its dimensions in this order."""
        return g.transpose(self.node, [self.order[d] for d in dimensions])

    def laid_like(self, g: Graph, other: "Value") -> Node:
        return self.arranged(g, inverse(other.order)) if self.order else self.node

    def is_spread(self, combine: str, source: "Value") -> bool:
        """Whether each element is that reduction of the source's line through it. Changes of type do not count."""
        reduction = self.reduction
        if not reduction or reduction.combine != combine or len(reduction.axes) != 1 or self.shape != source.shape:
            return False
        is_of_source = uncast(reduction.source.node) is uncast(source.node) and reduction.source.order == source.order
        others = (d for d, size in enumerate(self.shape) if size > 1 and d not in reduction.axes)
        return is_of_source and all(reduction.kept[d] == d for d in others)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def uncast(node: Node) -> Node:
    """Without any conversions from one float to another."""
    while isinstance(node, Map) and node.function == "copy" and node.dtype.is_float and node.operands[0].dtype.is_float:
        node = node.operands[0]
    return node


def mapped(g: Graph, function: str, *operands: Value, dtype: DType | None = None) -> Value:
    """Computed in the order of the first operand that is no broadcast, so that a transpose passes through."""
    whole = (each for each in operands if each.order and not each.node.is_constant and not is_broadcast(g, each))
    lead = next(whole, None) or max(operands, key=lambda each: len(each.order))
    return Value(g.map(function, *(each.laid_like(g, lead) for each in operands), dtype=dtype), lead.order)


def is_broadcast(g: Graph, value: Value) -> bool:
    return value.node in g.origins.repeats


def broadcast_in_dim(g: Graph, x: Value, shape: Shape, dimensions: Sequence[int]) -> Value:
    lanes = lanes_of(shape)
    index = [lanes[dimensions[d]] * (x.shape[d] != 1) for d in inverse(x.order)]
    node = g.reindex(x.node, shape, index)
    if node.size > x.node.size or is_broadcast(g, x):
        g.origins.repeats.add(node)
    reduction = x.reduction
    if reduction:
        kept = dict(zip(dimensions, reduction.kept, strict=True))
        reduction = reduction._replace(kept=tuple(map(kept.get, range(len(shape)))))
    return Value.of(node)._replace(reduction=reduction)
