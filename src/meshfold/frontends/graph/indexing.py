"""Integers of a graph as index expressions, where they are made of positions, lengths and a few tables.

    arange(512) <= start + arange(tokens)[:, None]      =>      d1 <= gathered0 + d0, where the table is `start`

A mask then ends a loop, and a run of positions is known to be one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array, boolean
from meshfold.frontends.graph.folding import value_of
from meshfold.frontends.graph.nodes import Constant, Index, Map, Node, Reindex, Reshape, Shape, gathered
from meshfold.frontends.graph.shapes import by_dimension, extents_of
from meshfold.frontends.indices import on_indices
from meshfold.ir.expr import Expr, expr
from meshfold.ir.lengths import as_size, varies
from meshfold.ir.ranges import simplify
from meshfold.ir.storage import flat_offset, index_at

_DEEPEST = 48
"""Nodes are read by recursion. One that lies deeper becomes a table."""
_MOST_OPERATIONS = 24
"""So does one whose expression is longer. It is half of what `Limits` allows a whole index."""
_MOST_SIZES = 24
"""A tensor of more elements is data, and no shape."""


class Element(NamedTuple):
    node: Node
    position: tuple[Expr, ...]


class Reader:
    """For the lanes of one shape. What has no expression becomes one of the `tables`."""

    def __init__(self, shape: Shape) -> None:
        self.extents = extents_of(shape)
        self.tables: dict[Element, Expr] = {}
        self._known: dict[Element, Expr] = {}

    def read(self, node: Node, position: Sequence[Expr], depth: int = 0) -> Expr:
        element = Element(node, tuple(simplify(at, self.extents) for at in position))
        if element not in self._known:
            found = self._expression(*element, depth + 1) if depth < _DEEPEST else None
            if found is None or found.operations > _MOST_OPERATIONS:
                found = self.tables.setdefault(element, gathered(len(self.tables)))
            self._known[element] = found
        return self._known[element]

    def used_by(self, values: Sequence[Expr]) -> tuple[list[Expr], list[Element]]:
        """The same expressions, with just their own tables, numbered afresh."""
        named = frozenset[str]().union(*(value.variables for value in values))
        used = [element for element, variable in self.tables.items() if str(variable) in named]
        renamed = {str(self.tables[element]): gathered(number) for number, element in enumerate(used)}
        return [value.substitute(renamed) for value in values], used

    def _expression(self, node: Node, position: tuple[Expr, ...], depth: int) -> Expr | None:
        at = by_dimension(position)
        match node:
            case Index():
                return simplify(node.value.substitute(at), self.extents)
            case Constant():
                return _of_constant(node.array, position)
            case Reshape():
                inner = _reshaped(position, node.shape, node.operands[0].shape)
                return None if inner is None else self.read(node.operands[0], inner, depth)
            case Reindex() if not node.tables:
                valid = simplify(node.valid.substitute(at), self.extents)
                if not valid.is_const:
                    return None
                inner = [each.substitute(at) for each in node.index]
                return self.read(node.operands[0], inner, depth) if valid.const else expr(int(node.fill))
            case Map() if _is_on_indices(node):
                operands = [self.read(operand, position, depth) for operand in node.operands]
                return on_indices(node.function, operands, node.dtype, self.extents)
        if node.is_constant and not node.is_absent and all(each.is_const for each in position):
            return _of_constant(value_of(node), position)
        return None


def _is_on_indices(node: Map) -> bool:
    """Whether it takes integers, and gives ones that are too wide to wrap as no expression would."""
    is_wide = node.dtype.bits >= 32 or node.dtype is boolean
    return is_wide and not any(operand.dtype.is_float for operand in node.operands)


def sizes_in(node: Node) -> Array | None:
    """The elements of a small node, as ints and Lengths, if they follow from lengths alone."""
    if node.reads_inputs or node.dtype.is_float or varies(node.shape) or node.size > _MOST_SIZES:
        return None
    reader, sizes = Reader(()), np.empty(node.shape, object)
    for position in np.ndindex(node.shape):
        found = reader.read(node, list(map(expr, position)))
        if found.variables:
            return None
        sizes[position] = as_size(found)
    return sizes


def _of_constant(values: Array, position: Sequence[Expr]) -> Expr | None:
    """One element, or all if they rise evenly along each dimension."""
    if not values.size:
        return None
    if all(at.is_const for at in position):
        is_inside = all(0 <= at.const < size for at, size in zip(position, values.shape, strict=True))
        return expr(int(values[tuple(at.const for at in position)])) if is_inside else None
    steps = [np.unique(np.diff(values.astype(np.int64), axis=d)).tolist() or [0] for d in range(values.ndim)]
    if any(len(each) > 1 for each in steps):
        return None
    return sum((at * step for at, (step,) in zip(position, steps, strict=True)), expr(int(values.flat[0])))


def _reshaped(position: Sequence[Expr], shape: Shape, inner: Shape) -> Sequence[Expr] | None:
    long = [(at, size) for at, size in zip(position, shape, strict=True) if size != 1]
    if [size for _, size in long] == [size for size in inner if size != 1]:
        places = iter(at for at, _ in long)
        return [expr(0) if size == 1 else next(places) for size in inner]
    return None if varies(shape) or not math.prod(shape) else index_at(flat_offset(position, shape), inner)
