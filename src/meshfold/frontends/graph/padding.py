"""Gives a graph whose shapes hold run-time lengths the fixed shapes of their capacities.

    (batch, tokens, 64) -> (batch * tokens, 64)      =>      (8, 512, 64) -> (4096, 64), of the factors 8 and 512

Each tensor between launches then lies as it would at the longest, so fusion and layouts work on plain numbers. A
reshape stays free where it only merges or splits the runs of elements in use. Kernels get an axis for each factor.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from meshfold.frontends.graph.graph import Entry, Graph
from meshfold.frontends.graph.nodes import (
    Attention,
    Factors,
    Map,
    Node,
    Product,
    Reduce,
    Reindex,
    Reshape,
    Scatter,
    Shape,
    dimension,
    in_order,
    runs,
)
from meshfold.frontends.graph.shapes import lanes_of
from meshfold.ir.expr import TRUE, Expr, all_of
from meshfold.ir.lengths import capacity, quotient, varies
from meshfold.ir.ranges import bounds
from meshfold.ir.storage import flat_offset, index_at


def padded(graph: Graph) -> Graph:
    return _Padding(graph).result()


def _apart(shape: Shape) -> Factors:
    """With each dimension as its own one factor."""
    return tuple((size,) for size in shape)


def _factors(node: Node) -> Factors:
    return node.factors or _apart(node.shape)


def _widest(choices: Sequence[Factors]) -> Factors:
    """For each dimension, the choice that has the most factors."""
    return tuple(max(each, key=len) for each in zip(*choices, strict=True))


def _physical(position: Expr, factors: Shape) -> Expr:
    """Where an element lies along a dimension, once each factor is padded to its capacity."""
    return flat_offset(index_at(position, factors), list(map(capacity, factors))) if factors[1:] else position


def _logical(position: Expr, factors: Shape) -> Expr:
    """The inverse."""
    return flat_offset(index_at(position, list(map(capacity, factors))), factors) if factors[1:] else position


class _Padding:
    def __init__(self, source: Graph) -> None:
        self.source, self.graph = source, copy(source)
        self.graph.labels, self.graph.results = dict(source.labels), set(source.results)
        self.graph.barriers = set(source.barriers)
        self.nodes: dict[Node, Node] = {}
        self.label = ""

    def result(self) -> Graph:
        entries = self.source.all_entries
        roots = [
            node for each in entries for node in (*each.inputs, *each.outputs, *each.updates, *each.updates.values())
        ]
        order = in_order(roots, lambda node: node.is_constant)
        if not any(node.varies for node in order):
            return self.source
        for node in order:
            self.label = self.source.labels.get(node, "")
            operands = [] if node.is_constant else [self.nodes[operand] for operand in node.operands]
            is_same = node.is_constant or (not node.varies and operands == list(node.operands))
            self.nodes[node] = node if is_same else self._padded(node, operands)
            for marked in (self.graph.results, self.graph.barriers):
                if node in marked:
                    marked.add(self.nodes[node])
        self.graph.typical = {self.nodes[node]: x for node, x in self.source.typical.items() if node in self.nodes}
        self.graph.entries = list(map(self._entry, entries))
        return self.graph

    def _entry(self, entry: Entry) -> Entry:
        def whole(node: Node) -> Node:
            return self._conformed(self.nodes[node], _apart(node.shape))

        updates = {self.nodes[target]: whole(value) for target, value in entry.updates.items()}
        return Entry(entry.name, [self.nodes[node] for node in entry.inputs], list(map(whole, entry.outputs)), updates)

    def _padded(self, node: Node, operands: list[Node]) -> Node:
        factors, plane = _apart(node.shape), _apart(node.shape[-2:])
        match node:
            case Map():
                factors = _widest(list(map(_factors, operands)))
                wanted = [factors] * len(operands)
            case Reshape():
                return self._reshaped(node, operands[0])
            case Reindex():
                return self._reindexed(node, operands)
            case Reduce():
                factors = _factors(operands[0])[:1]
                wanted = [(*factors, node.operands[0].shape[1:])]
            case Product() | Attention():
                batch = _widest([_factors(operand)[:-2] for operand in operands])
                wanted = [(*batch, *_apart(operand.shape[-2:])) for operand in node.operands]
                if isinstance(node, Product) and not node.tables:  # Its rows may be several sequences'.
                    plane = _factors(operands[0])[-2], plane[1]
                    wanted[0] = (*batch, plane[0], wanted[0][-1])
                factors = (*batch, *plane)
            case Scatter():
                factors = _factors(operands[0])
                wanted = [factors, *(_apart(operand.shape) for operand in node.operands[1:])]
                node = replace(node, index=tuple(map(_physical, node.index, factors)))
            case _:
                wanted = []
        return self._made(node, factors, list(map(self._conformed, operands, wanted)))

    def _made(self, node: Node, factors: Factors, operands: Sequence[Node], **changes: Any) -> Node:
        shape = tuple(math.prod(map(capacity, each)) for each in factors)
        kept = factors if any(map(varies, factors)) else ()
        made = replace(node, shape=shape, operands=tuple(operands), factors=kept, **changes)
        self.graph.labels[made] = self.label
        return made

    def _reshaped(self, node: Reshape, operand: Node) -> Node:
        if factors := _regrouped(operand, node.shape):
            return self._made(node, factors, [operand.operands[0] if isinstance(operand, Reshape) else operand])
        index = index_at(flat_offset(lanes_of(node.shape), node.shape), node.operands[0].shape)
        return self._reindexed(Reindex(node.shape, node.dtype, node.operands, index), [operand])

    def _reindexed(self, node: Reindex, operands: list[Node]) -> Node:
        """A dimension that only passes through keeps its factors."""
        source, *tables = operands
        factors, index = list(_apart(node.shape)), []
        for at, theirs in zip(node.index, _factors(source), strict=True):
            users = [each for each in node.expressions if at.variables & each.variables]
            passed = [d for d, size in enumerate(node.shape) if users == [dimension(d)] and size == math.prod(theirs)]
            for d in passed:
                factors[d] = theirs
            index.append(at if passed else _physical(at, theirs))
        # What a condition keeps within its tensor in every call may leave it at the capacity.
        extents = {str(dimension(d)): math.prod(map(capacity, each)) for d, each in enumerate(factors)}
        sides = zip(index, source.shape, strict=True) if node.valid == TRUE and not tables else ()
        ends = [at < size for at, size in sides if at.is_affine and bounds(at, extents)[1] >= size]
        tables = [self._conformed(table, tuple(factors)) for table in tables]
        valid = all_of([node.valid, *ends])
        return self._made(node, tuple(factors), [source, *tables], index=tuple(index), valid=valid)

    def _conformed(self, node: Node, wanted: Factors) -> Node:
        """The same elements, lying as these factors say."""
        had = _factors(node)
        differing = {str(dimension(d)) for d in range(node.rank) if had[d] != wanted[d]}
        if not differing:
            return node
        repeats_there = all(differing.isdisjoint(each.variables) for each in node.expressions)
        if isinstance(node, Reindex) and not node.tables and repeats_there:
            return self._made(node, wanted, node.operands)
        sides = zip(lanes_of(node.shape), had, wanted, strict=True)
        index = tuple(at if theirs == ours else _physical(_logical(at, ours), theirs) for at, theirs, ours in sides)
        return self._made(Reindex(node.shape, node.dtype, (node,), index), wanted, [node])


def _regrouped(node: Node, shape: Shape) -> Factors | None:
    """The factors of another shape in which a node's elements lie just as they do, if there are any."""
    rest, found = list(runs(node.space)), list[Shape]()
    for size in reversed(shape):
        taken: list[Any] = []
        while size != 1 and rest:
            run = rest.pop()
            left_of_run = None if varies([size]) else quotient(run, size)
            left_of_size = quotient(size, run)
            if left_of_run is not None:  # A fixed size is split off the run.
                taken, size = [size, *taken], 1
                if left_of_run != 1:
                    rest.append(left_of_run)
            elif left_of_size is not None:  # The whole run is one of the dimension's factors.
                taken, size = [run, *taken], left_of_size
            else:
                return None
        found.insert(0, runs(taken))
    room = math.prod(capacity(size) for factors in found for size in factors)
    return tuple(found) if room == node.size else None
