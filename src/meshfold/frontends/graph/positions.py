"""Where in a node a kernel's lanes are, as expressions of the kernel's axes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshfold.frontends.graph.nodes import Reindex, Shape, gathered
from meshfold.frontends.graph.shapes import by_dimension, flat
from meshfold.ir.expr import TRUE, Expr, all_of, expr
from meshfold.ir.ranges import Extents, rejoined, simplify
from meshfold.ir.storage import flat_offset


@dataclass(frozen=True)
class Position:
    """An index into any shape with the node's number of elements, so that a reshape changes nothing."""

    shape: Shape
    index: tuple[Expr, ...]
    valid: Expr = TRUE
    """The lanes whose values matter. In those, the index is within the shape."""

    def offset(self, extents: Extents) -> Expr:
        return rejoined(flat(self.index, self.shape, extents))

    def within(self, shape: Shape, extents: Extents) -> list[Expr]:
        """The same elements' index in another shape. Only dimensions that are cut otherwise are divided."""
        index: list[Expr] = []
        for ours, theirs in _equal_stretches(self.shape, shape):
            offset, sizes = flat_offset(self.index[ours], self.shape[ours]), shape[theirs]
            # Dividing one dimension at a time gives digits that `rejoined` can put together again.
            last_first = []
            for d in reversed(range(len(sizes))):
                digit = offset % sizes[d] if math.prod(sizes[:d]) > 1 else offset
                last_first.append(simplify(digit, extents) * (sizes[d] > 1))
                offset = simplify(offset // sizes[d], extents)
            index += reversed(last_first)
        return index

    def variables(self, shape: Shape, extents: Extents, elements: Sequence[Expr] = ()) -> dict[str, Expr]:
        """What a node's expressions are written in. `elements` are its tables'."""
        at = by_dimension(self.within(shape, extents))
        return at | {str(gathered(number)): element for number, element in enumerate(elements)}

    def through(self, node: Reindex, extents: Extents, elements: Sequence[Expr] = ()) -> tuple["Position", Expr]:
        """The position in the node's operand, and the node's own predicate."""
        at = self.variables(node.shape, extents, elements or [expr(0)] * len(node.tables))
        index = tuple(simplify(each.substitute(at), extents) for each in node.index)
        keep = simplify(node.valid.substitute(at), extents)
        return Position(node.operands[0].shape, index, self.valid & keep), keep

    def facts(self) -> Expr:
        """What holds in the lanes that matter."""
        inside = ((at >= 0) & (at < size) for at, size in zip(self.index, self.shape, strict=True))
        return all_of([self.valid, *inside])

    def at(self, shape: Sequence[int], index: Sequence[Expr]) -> "Position":
        """Another position, for the same lanes."""
        return Position(tuple(shape), tuple(index), self.valid)


def _equal_stretches(ours: Shape, theirs: Shape) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes of one size into the shortest stretches of dimensions that have equal sizes.

    (6, 4, 5) and (2, 3, 20)      =>      (6,) with (2, 3), then (4, 5) with (20,)
    """
    our_start = their_start = 0
    while their_start < len(theirs):
        our_stop, their_stop = our_start, their_start + 1
        while excess := math.prod(ours[our_start:our_stop]) - math.prod(theirs[their_start:their_stop]):
            if excess > 0:
                their_stop += 1
            else:
                our_stop += 1
        yield slice(our_start, our_stop), slice(their_start, their_stop)
        our_start, their_start = our_stop, their_stop
