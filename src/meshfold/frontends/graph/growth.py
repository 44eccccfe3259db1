"""Keeps kernels small, as fusion takes node after node into them.

A node that is computed inline is computed at each position where the kernel needs it. Every round of a stencil adds
positions, and every round of reshapes and transposes makes their indices several times longer.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Generic, TypeVar

from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.nodes import Limits, Map, Node, Reindex, Reshape, Scatter
from meshfold.frontends.graph.positions import Position
from meshfold.ir.expr import Expr, lookup, var

Group = TypeVar("Group", bound=Hashable)
Needs = dict[Node, dict[tuple[Expr, Expr], Position]]
"""For each node, the positions at which it is needed, by their offsets and predicates."""


def loaded_operands(node: Node) -> list[Node]:
    """The others are plain numbers, or the base that a scatter only writes."""
    read = node.operands[1:] if isinstance(node, Scatter) else node.operands
    return [operand for operand in read if number_of(operand) is None]


class Growth(Generic[Group]):
    """Nodes join a group from its root back, each after its users there."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.loads: defaultdict[Group, Needs] = defaultdict(dict)
        """What each group would load, if no more nodes joined it."""
        self.extents: dict[str, int] = {}

    def allows(self, group: Group, node: Node) -> bool:
        before, after = self.loads[group], self._with(group, node)
        is_simple = all(self._is_simple(*access) for operand in node.operands for access in after.get(operand, ()))
        return is_simple and _count(after) <= max(self.limits.loads, _count(before))

    def _is_simple(self, offset: Expr, valid: Expr) -> bool:
        """Every padding adds a test to the predicate, though it may leave the offset as plain as it was."""
        return max(offset.operations, len(valid.conjuncts())) <= self.limits.operations

    def join(self, group: Group, node: Node) -> None:
        self.loads[group] = self._with(group, node)

    def _with(self, group: Group, node: Node) -> Needs:
        loads = dict(self.loads[group])
        positions = list(loads.pop(node, {}).values()) or [self._anywhere_in(node)]
        for operand in loaded_operands(node):
            if isinstance(node, Reindex) and operand is node.operands[0]:
                needed = [self._through(node, position) for position in positions]
            elif isinstance(node, Map | Reshape | Reindex):
                needed = positions
            else:
                needed = [self._anywhere_in(operand)]
            by_offset = {(each.offset(self.extents), each.valid): each for each in needed}
            loads[operand] = loads.get(operand, {}) | by_offset
        return loads

    def _through(self, node: Reindex, position: Position) -> Position:
        """A gather's index has its position within it, so gathers of gathers grow too."""
        elements = [lookup("ids", position.offset(self.extents)) for _ in node.tables]
        return position.through(node, self.extents, elements)[0]

    def _anywhere_in(self, node: Node) -> Position:
        """Nodes of one shape share their axes, so that equal positions count once."""
        axes = {f"d{d}_{size}": max(size, 1) for d, size in enumerate(node.shape)}
        self.extents |= axes
        return Position(node.shape, tuple(map(var, axes)))


def _count(loads: Needs) -> int:
    return sum(map(len, loads.values()))
