"""The graph's few kinds of node. Each is a whole tensor of a known shape, and none broadcasts by itself."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshfold.dtypes import Array, DType
from meshfold.ir.expr import TRUE, Expr, var
from meshfold.support.forking import cached_property

Shape = tuple[int, ...]

GATHERED = "gathered"
"""In a Reindex, the element of its second operand."""


class Limits(NamedTuple):
    """How large one kernel may grow."""

    loads: int = 16
    """The search for its plan grows faster than this count, and a Tensix core has only 32 queues."""
    operations: int = 48
    """The divisions and the like in one of its indices. A convolution's has up to half as many."""
    running_sum: int = 128
    """Up to this length, a running sum is one masked reduction. Its work is quadratic, but it is a single launch."""


UNLIMITED = Limits(sys.maxsize, sys.maxsize, sys.maxsize)
"""Release 0.1 had no limits, and the plan files that it saved are for the launches that this gives."""


def dimension(number: int) -> Expr:
    """The position along one dimension of a node."""
    return var(f"d{number}")


@dataclass(frozen=True, eq=False)
class Node:
    shape: Shape
    dtype: DType
    operands: tuple[Node, ...] = field(repr=False)
    is_constant: bool = field(init=False, repr=False)
    is_absent: bool = field(init=False, repr=False)
    """Whether it needs a weight whose values are not to be had."""

    def __post_init__(self) -> None:
        constant = not isinstance(self, Input) and all(operand.is_constant for operand in self.operands)
        object.__setattr__(self, "is_constant", constant or not self.size)
        object.__setattr__(self, "is_absent", isinstance(self, Absent) or any(x.is_absent for x in self.operands))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_owned(self) -> bool:
        """Whether this is a weight or state, or is folded from weights."""
        return self.is_constant or (isinstance(self, Input) and self.is_state)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.size)


@dataclass(frozen=True, eq=False)
class Input(Node):
    name: str
    is_state: bool = False


@dataclass(frozen=True, eq=False)
class Constant(Node):
    array: Array = field(repr=False)


@dataclass(frozen=True, eq=False)
class Absent(Node):
    """A constant of which only the shape and the type are known."""

    name: str


@dataclass(frozen=True, eq=False)
class Map(Node):
    """One of `tile.map`'s functions, of operands of this shape."""

    function: str


@dataclass(frozen=True, eq=False)
class Reshape(Node):
    """The same elements in row-major order."""


@dataclass(frozen=True, eq=False)
class Reindex(Node):
    """The first operand at `index` where `valid` holds, and `fill` elsewhere.

    Transposes, slices, broadcasts, padding, sliding windows and gathers are all this.
    """

    index: tuple[Expr, ...]
    valid: Expr = TRUE
    fill: float = 0.0

    @cached_property
    def order(self) -> tuple[int, ...] | None:
        """If this is a transpose, the operand's dimension for each of its own."""
        own = [dimension(d) for d in range(self.rank)]
        is_transpose = self.valid == TRUE and self.size == self.operands[0].size and set(self.index) == set(own)
        return tuple(map(self.index.index, own)) if is_transpose and len(self.index) == self.rank else None


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """Combines each row of a matrix."""

    combine: str


@dataclass(frozen=True, eq=False)
class Product(Node):
    """Matrix products, of two operands with this node's leading dimensions."""


@dataclass(frozen=True, eq=False)
class Attention(Node):
    """The product of the first operand's softmax with the second."""

    causal: bool = False
    """Whether row i sees only columns 0 to i."""
    safe: bool = False
    """Whether a row of nothing but -inf gives zeros rather than NaN."""


View = Reshape | Reindex


def in_order(outputs: Sequence[Node], is_leaf: Callable[[Node], bool]) -> list[Node]:
    """The nodes that the outputs need, each after its operands. A leaf's own operands are left out."""
    order: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(outputs)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready or is_leaf(node):
            order[node] = None
        elif node not in order:
            pending += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(order)


def is_folded(node: Node) -> bool:
    """Whether a node is computed ahead of time. A constant's broadcast is not: it would only grow."""
    source = node
    while isinstance(source, Reshape):
        source = source.operands[0]
    grows = isinstance(source, Reindex) and source.size > source.operands[0].size and source.valid == TRUE
    return node.is_constant and not grows
