"""Arrays as they lie in memory, and the indices that offsets into them stand for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from meshfold.dtypes import Array, DType
from meshfold.frontends.positions import dense_strides
from meshfold.ir.access import Access
from meshfold.ir.expr import Expr, expr
from meshfold.ir.ranges import Extents, bounds_where


@dataclass(frozen=True)
class Strided:
    """An array as it lies in memory: its dimensions by falling stride, in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @staticmethod
    def of(array: Array, dtype: DType) -> "Strided":
        dims = [(size, stride // array.itemsize) for size, stride in zip(array.shape, array.strides, strict=True)]
        if not array.flags.c_contiguous:
            dims = [(size, stride) for size, stride in dims if size != 1 and stride != 0]
            dims.sort(key=lambda dim: -dim[1])
        return Strided(tuple(size for size, _ in dims), tuple(stride for _, stride in dims), dtype)

    @staticmethod
    def dense(shape: tuple[int, ...], dtype: DType) -> "Strided":
        return Strided(shape, dense_strides(shape), dtype)

    def with_shape(self, shape: tuple[int, ...]) -> "Strided":
        return self if shape == self.shape else Strided.dense(shape, self.dtype)

    @property
    def is_dense(self) -> bool:
        dims = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in dims)

    def views(self) -> Iterator["Strided"]:
        """Itself, then with more and more leading dimensions joined, then those with their last two joined."""
        yield self
        if self.is_dense:
            kept = range(len(self.shape) - 2, 0, -1)
            shapes = [self.shape, *((math.prod(self.shape[:-n]), *self.shape[-n:]) for n in kept)]
            shapes += [(*shape[:-2], math.prod(shape[-2:])) for shape in shapes if len(shape) > 2]
            yield from map(self.with_shape, shapes[1:])

    def thin_views(self) -> Iterator["Strided"]:
        """Those whose matrices are single rows, columns or elements."""
        for shape in (view.shape for view in self.views() if self.is_dense and view.shape):
            yield from map(self.with_shape, ((*shape[:-1], 1, shape[-1]), (*shape, 1), (*shape, 1, 1)))

    def view(self, array: Array, shape: tuple[int, ...]) -> Array:
        strides = [stride * array.itemsize for stride in self.with_shape(shape).strides]
        bits = array.view(f"uint{8 * array.itemsize}")  # `as_strided` knows only NumPy's own types.
        return np.lib.stride_tricks.as_strided(bits, shape, strides, writeable=array.flags.writeable).view(array.dtype)


def delinearised(access: Access, array: Strided, extents: Extents) -> tuple[Expr, ...] | None:
    """Sorts an offset's terms by stride. That is right if no inner index leaves its dimension."""
    rest, index = access.index[0], list[Expr]()
    for size, stride in zip(array.shape, array.strides, strict=True):
        whole, rest = (expr(0), rest) if size == 1 else rest.divided(stride)
        # What is left must not reach the next stride; if it does, its constant may be some steps back.
        if size > 1 and bounds_where(rest, access.valid, extents)[1] >= stride:
            steps = max(1, bounds_where(rest, access.valid, extents)[0] // stride)
            whole, rest = whole + steps, rest - steps * stride
        is_outermost = all(extent == 1 for extent in array.shape[: len(index)])
        low, high = bounds_where(whole, access.valid, extents)
        if not is_outermost and (low < 0 or high >= size):
            return None
        index.append(whole)
    return tuple(index) if bounds_where(rest, access.valid, extents) == (0, 0) else None


def divided(offset: Expr, array: Strided) -> tuple[Expr, ...]:
    """The index for any offset. Its outermost part does not wrap, so that one past the end is still reported."""
    quotients = [offset // stride for stride in dense_strides(array.shape)]
    return tuple(quotient % array.shape[d] if d else quotient for d, quotient in enumerate(quotients))
