"""Where in a node a kernel's lanes are, as expressions of the kernel's axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from meshfold.frontends.graph.graph import flat
from meshfold.frontends.graph.nodes import Reindex, Shape, gathered
from meshfold.ir.expr import TRUE, Expr, all_of, expr
from meshfold.ir.ranges import Extents, rejoined, simplify


@dataclass(frozen=True)
class Position:
    """An index into any shape with the node's number of elements, so that a reshape changes nothing."""

    shape: Shape
    index: tuple[Expr, ...]
    valid: Expr = TRUE
    """The lanes whose values matter. In those, the index is within the shape."""

    def offset(self, extents: Extents) -> Expr:
        return rejoined(flat(self.index, self.shape, dict(extents)))

    def within(self, shape: Shape, extents: Extents) -> list[Expr]:
        """The same elements' index in another shape. Only dimensions that are cut otherwise are divided."""
        found, mine = list[Expr](), 0
        while len(found) < len(shape):
            start, end, stop = len(found), len(found) + 1, mine
            while (theirs := math.prod(shape[start:end])) != (ours := math.prod(self.shape[mine:stop])):
                end, stop = (end + 1, stop) if theirs < ours else (end, stop + 1)
            offset = rejoined(flat(self.index[mine:stop], self.shape[mine:stop]))
            # Dividing one dimension at a time gives digits that `rejoined` can put together again.
            for d in reversed(range(start, end)):
                digit = offset % shape[d] if math.prod(shape[start:d]) > 1 else offset
                found.insert(start, simplify(digit, extents) * (shape[d] > 1))
                offset = simplify(offset // shape[d], extents)
            mine = stop
        return found

    def variables(self, shape: Shape, extents: Extents, elements: Sequence[Expr] = ()) -> dict[str, Expr]:
        """What a node's expressions are written in. `elements` are its tables'."""
        at = {f"d{d}": each for d, each in enumerate(self.within(shape, extents))}
        return at | {str(gathered(number)): element for number, element in enumerate(elements)}

    def through(self, node: Reindex, extents: Extents, elements: Sequence[Expr] = ()) -> tuple["Position", Expr]:
        """The position in the node's operand, and the node's own predicate."""
        at = self.variables(node.shape, extents, elements or [expr(0)] * len(node.tables))
        index, keep = (
            (simplify(each.substitute(at), extents) for each in node.index),
            simplify(node.valid.substitute(at), extents),
        )
        return Position(node.operands[0].shape, tuple(index), self.valid & keep), keep

    def facts(self) -> Expr:
        inside = ((at >= 0) & (at < size) for at, size in zip(self.index, self.shape, strict=True))
        return all_of([self.valid, *inside])

    def at(self, shape: Sequence[int], index: Sequence[Expr]) -> "Position":
        return Position(tuple(shape), tuple(index), self.valid)
