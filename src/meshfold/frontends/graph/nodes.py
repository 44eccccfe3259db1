"""The graph's few kinds of node. Each is a whole tensor, and none broadcasts by itself.

While a graph is built, its shapes may hold run-time lengths. `padding.py` then puts their capacities in their place.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshfold.dtypes import Array, DType
from meshfold.ir.expr import TRUE, Expr, var
from meshfold.ir.lengths import Size, dims_of, varies
from meshfold.support.forking import cached_property

Shape = tuple[Size, ...]
Factors = tuple[tuple[Size, ...], ...]
"""For each dimension, the sizes that were merged to make it. Each is padded to its own capacity."""


class Limits(NamedTuple):
    """How large one kernel may grow."""

    loads: int = 16
    """The search for its plan grows faster than this count, and a Tensix core has only 32 queues."""
    operations: int = 48
    """The divisions and the like in one of its indices, or the tests in a mask. A convolution's has up to half."""
    running_sum: int = 32
    """Up to this length, a running sum is one masked reduction. Its work is quadratic, but it is a single launch."""


UNLIMITED = Limits(sys.maxsize, sys.maxsize, sys.maxsize)
"""Release 0.1 had no limits, and the plan files that it saved are for the launches that this gives."""


def dimension(number: int) -> Expr:
    """The position along one dimension of a node."""
    return var(f"d{number}")


def gathered(number: int = 0) -> Expr:
    """In a node's expressions, the element of one of its tables."""
    return var(f"gathered{number}")


def runs(sizes: Sequence[Size]) -> Shape:
    """With each fixed size merged into the one before, which leaves no gap between the elements in use."""
    merged: list[Size] = [1]
    for size in sizes:
        if varies([size]) and merged[-1] != 1:
            merged.append(size)
        else:
            merged[-1] *= size
    return tuple(merged)


@dataclass(frozen=True, eq=False)
class Node:
    shape: Shape
    dtype: DType
    operands: tuple[Node, ...] = field(repr=False)
    factors: Factors = field(default=(), kw_only=True, repr=False)
    """Once it is padded, if its shape varies."""
    is_constant: bool = field(init=False, repr=False)
    is_absent: bool = field(init=False, repr=False)
    """Whether it needs a weight whose values are not at hand."""
    reads_inputs: bool = field(init=False, repr=False)
    is_widened_weight: bool = field(init=False, repr=False)
    """Whether it would be a constant, but that a narrow weight is widened only where it is used."""

    def __post_init__(self) -> None:
        # Each follows from the operands' own, so that no question walks the graph.
        is_source = isinstance(self, Input | Widen | Pattern) or self.varies
        reads_inputs = isinstance(self, Input) or any(x.reads_inputs for x in self.operands)
        widens = isinstance(self, Widen | Pattern) or any(x.is_widened_weight for x in self.operands)
        vars(self).update(
            is_constant=(not is_source and all(x.is_constant for x in self.operands)) or not self.size,
            is_absent=isinstance(self, Absent) or any(x.is_absent for x in self.operands),
            reads_inputs=reads_inputs,
            is_widened_weight=widens and not reads_inputs and isinstance(self, Map | View | Pattern),
        )

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    @property
    def tables(self) -> tuple[Node, ...]:
        """The operands that are looked up: integers, broadcast to the lanes of its expressions."""
        return ()

    @property
    def varies(self) -> bool:
        """Whether it has a run-time length of its own."""
        return bool(self.factors or varies(self.shape) or dims_of(self.expressions))

    @property
    def sizes(self) -> Shape:
        """Its shape in a call."""
        return tuple(map(math.prod, self.factors)) or self.shape

    @property
    def space(self) -> Shape:
        """The same with its factors apart. Each is an axis of the kernel that computes it."""
        return tuple(size for factors in self.factors for size in factors) or self.shape

    @cached_property
    def size(self) -> Size:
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
class Widen(Map):
    """The conversion of a narrow weight, which is not folded."""


@dataclass(frozen=True, eq=False)
class Index(Node):
    """An expression of its own positions and of run-time lengths, as data."""

    value: Expr

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Pattern(Index):
    """One that is not folded into a weight, as it repeats so soon that an unrolled loop has it as constants."""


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

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.index, self.valid

    @property
    def tables(self) -> tuple[Node, ...]:
        return self.operands[1:]

    @cached_property
    def order(self) -> tuple[int, ...] | None:
        """If this is a transpose, the operand's dimension for each of its own."""
        lanes = [dimension(d) for d in range(self.rank)]
        has_all = self.valid == TRUE and math.prod(self.sizes) == math.prod(self.operands[0].sizes)
        is_permuted = len(self.index) == self.rank and set(self.index) == set(lanes)
        return tuple(map(self.index.index, lanes)) if has_all and is_permuted else None


@dataclass(frozen=True, eq=False)
class Scatter(Node):
    """The first operand, with each element of the second written at `index`, or combined with what is there."""

    index: tuple[Expr, ...]
    combine: str = ""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.index

    @property
    def tables(self) -> tuple[Node, ...]:
        return self.operands[2:]


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """Combines each row of a matrix."""

    combine: str


@dataclass(frozen=True, eq=False)
class Product(Node):
    """Matrix products, of two operands with this node's leading dimensions.

    A table says how many rows of each are in use. The others are zeros, and a matrix with none is never read.
    """

    @property
    def tables(self) -> tuple[Node, ...]:
        return self.operands[2:]


@dataclass(frozen=True, eq=False)
class Attention(Node):
    """The product of the first operand's softmax with the second."""

    causal: bool = False
    """Whether row i sees only columns 0 to i."""
    safe: bool = False
    """Whether a row of nothing but -inf gives zeros rather than NaN."""
    keep: Expr = TRUE
    """Which scores count, by their row, their column and tables that are the same all over a matrix."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.keep,)

    @property
    def tables(self) -> tuple[Node, ...]:
        return self.operands[2:]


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
    if not node.is_constant:
        return False
    while isinstance(node, Reshape):
        node = node.operands[0]
    return not (isinstance(node, Reindex) and node.valid == TRUE and node.size > node.operands[0].size)
