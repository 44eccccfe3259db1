"""How a tensor lies in memory, which need not be in the shape that a kernel sees it in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshfold.dtypes import DType, Tensor
from meshfold.ir.expr import Expr, expr
from meshfold.ir.lengths import Size, as_lengths, as_sizes, capacity
from meshfold.ir.ranges import Extents, rejoined, simplify

TILES, ROWS = "tiles", "rows"
"""The formats: each matrix is cut into the machine's tiles, or each row is one run of elements."""


@dataclass(frozen=True)
class Strides:
    """Where the elements of a slice or a transpose are, among all of its tensor's in row-major order."""

    start: int
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Storage:
    shape: tuple[int, ...]
    dtype: DType
    format: str = TILES
    view: Strides | None = None
    """The kernel's. Without one it sees every element, in order."""
    lengths: tuple[Expr, ...] = ()
    """Its shape in a call, if that varies."""

    @staticmethod
    def of(tensor: Tensor, format: str = TILES) -> "Storage":
        return Storage(tensor.shape, tensor.dtype, format, lengths=as_lengths(tensor.sizes))

    def shaped(self, sizes: Sequence[Size]) -> "Storage":
        return replace(self, shape=tuple(map(capacity, sizes)), lengths=as_lengths(sizes))

    @property
    def sizes(self) -> tuple[Size, ...]:
        return as_sizes(self.shape, self.lengths)

    @property
    def matrices_in_call(self) -> tuple[Size, Size, Size]:
        *stack, rows, columns = (1, 1, *self.sizes)
        return math.prod(stack), rows, columns

    @property
    def matrices(self) -> tuple[int, int, int]:
        """How many there are, their rows and their columns, at the most."""
        *stack, rows, columns = (1, 1, *self.shape)
        return math.prod(stack), rows, columns

    def coordinates(self, index: Sequence[Expr], seen: tuple[Size, ...], extents: Extents) -> tuple[Expr, Expr, Expr]:
        """The matrix, row and column of an element, for a kernel that sees the shape `seen`."""
        if seen == self.sizes and not self.view:
            *stack, row, column = (expr(0), expr(0), *index)
            return flat_offset(stack, (1, 1, *seen)[:-2]), row, column
        count, rows, columns = self.matrices_in_call
        offset = flat_offset(index, seen, self.view)
        line, column = simplify(offset // columns, extents), simplify(offset % columns, extents)
        if count == 1:
            return expr(0), line, column
        return simplify(line // rows, extents), simplify(line % rows, extents), column


def flat_offset(index: Sequence[Expr], shape: Sequence[Size], view: Strides | None = None) -> Expr:
    view = view or Strides(0, tuple(math.prod(shape[d + 1 :]) for d in range(len(shape))))
    return rejoined(sum((at * step for at, step in zip(index, view.steps, strict=True)), expr(view.start)))


def index_at(offset: Expr, shape: Sequence[Size]) -> tuple[Expr, ...]:
    """The inverse of `flat_offset`, for an offset within the shape."""
    index: list[Expr] = []
    for dimension in reversed(range(len(shape))):
        size = shape[dimension]
        if size == 1:
            index.insert(0, expr(0))
        else:
            is_outermost = math.prod(shape[:dimension]) == 1
            index.insert(0, offset if is_outermost else offset % size)
        offset //= size
    return tuple(index)


def have_same_tiles(one: Sequence[Size], other: Sequence[Size], height: int) -> bool:
    """For two shapes of one tensor, and tiles of this many rows."""
    rows, columns = (1, 1, *one)[-2:]
    other_rows, other_columns = (1, 1, *other)[-2:]
    return bool(columns == other_columns and (rows == other_rows or rows % height == other_rows % height == 0))
