"""From a front end's draft to a Kernel: axes are told apart, blocks merged, and offsets made indices."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from xdsl.rewriter import Rewriter

from meshfold.dtypes import Array, DType
from meshfold.frontends.coordinates import recover_coordinates
from meshfold.frontends.draft import Draft
from meshfold.frontends.merge import merge_blocks
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, like
from meshfold.ir.expr import TRUE, Expr, expr, var
from meshfold.ir.ranges import Extents, bounds_where, simplify
from meshfold.ir.simplify import infer_combines, simplify_block
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature
from meshfold.ir.verify import check_bounds, verify_kernel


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
            dims = sorted((dim for dim in dims if dim[0] != 1 and dim[1]), key=lambda dim: -dim[1])
        return Strided(tuple(size for size, _ in dims), tuple(stride for _, stride in dims), dtype)

    def with_shape(self, shape: tuple[int, ...]) -> "Strided":
        strides = tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
        return self if shape == self.shape else Strided(shape, strides, self.dtype)

    @property
    def is_dense(self) -> bool:
        return all(
            n == 1 or stride == math.prod(self.shape[d + 1 :])
            for d, (n, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        )

    def views(self) -> Iterator["Strided"]:
        """Itself, then with more and more leading dimensions joined."""
        yield self
        for kept in range(len(self.shape) - 2, 0, -1) if self.is_dense else ():
            yield self.with_shape((math.prod(self.shape[:-kept]), *self.shape[-kept:]))

    def view(self, array: Array, shape: tuple[int, ...]) -> Array:
        strides = [stride * array.itemsize for stride in self.with_shape(shape).strides]
        raw = np.lib.stride_tricks.as_strided(
            array.view(f"uint{8 * array.itemsize}"), shape, strides, writeable=array.flags.writeable
        )
        return raw.view(array.dtype)


def recover(draft: Draft, arrays: Mapping[str, Strided]) -> Kernel:
    for dims, op in draft.distinct:
        axes = [draft.resolved(var(dim)) for dim in dims if dim]
        if len(set(axes)) < len(axes):
            raise tile.refuse(op, "one loaded dimension is used along two dimensions of a value. Load it twice.")
    draft.substitute({axis: draft.resolved(var(axis)) for axis in draft.same})
    _tidy(draft)
    recover_coordinates(draft)
    merge_blocks(draft)
    _split_flat_axes(draft, arrays)
    draft.grid = [axis for axis in draft.grid if draft.extents[axis] > 1] or draft.grid[:1]
    _tidy(draft)
    draft.name_axes()
    parameters = [_index_tensor(draft, name, array) for name, array in arrays.items() if _accesses(draft, name)]
    _tidy(draft)
    declared = tuple(Axis(name, extent, draft.fixed.get(name, 0)) for name, extent in draft.extents.items())
    kernel = Kernel(draft.title, Signature(tuple(parameters), declared, tuple(draft.grid)), draft.body)
    kernel.location = draft.location
    infer_combines(kernel)
    verify_kernel(kernel)
    return kernel


def _tidy(draft: Draft) -> None:
    draft.rewrite(lambda value: simplify(value, draft.extents))
    for op in list(draft.body.walk()):
        if isinstance(op, tile.DotOp | tile.ReduceOp) and all(draft.extents[axis] == 1 for axis in op.over.data):
            _drop_sum_of_one_term(op)
        elif isinstance(op, tile.MaskOp) and op.keep.data == TRUE:
            Rewriter.replace_op(op, [], [op.value])
        elif isinstance(op, tile.LoadOp) and op.access.data.valid == TRUE:
            op.access = AccessAttr(replace(op.access.data, fill=0.0))
    iterated = {*draft.grid, *(loop.axis.data for loop in tile.find(draft.body, tile.ForOp))}
    draft.substitute({axis: expr(0) for axis, extent in draft.extents.items() if extent == 1 and axis not in iterated})
    simplify_block(draft.body)


def _drop_sum_of_one_term(op: tile.DotOp | tile.ReduceOp) -> None:
    dtype = tile.dtype_of(op.result)
    steps = [tile.MapOp("mul" if isinstance(op, tile.DotOp) else "copy", op.operands[:2], dtype)]
    steps += [tile.MapOp("add", [steps[0].result, addend], dtype) for addend in op.operands[2:]]
    Rewriter.replace_op(op, [like(op, step) for step in steps])


def _accesses(draft: Draft, tensor: str) -> list[tile.LoadOp | tile.StoreOp]:
    return [
        op for op in draft.body.walk() if isinstance(op, tile.LoadOp | tile.StoreOp) and op.access.data.tensor == tensor
    ]


def _split_flat_axes(draft: Draft, arrays: Mapping[str, Strided]) -> None:
    """A parallel axis that runs through a whole matrix becomes its rows and its columns."""
    for name, array in arrays.items():
        for op in _accesses(draft, name):
            axis, width = str(op.access.data.index[0]), array.shape[-1] if array.shape else 1
            is_flat = axis in draft.grid and axis not in draft.fixed and array.is_dense
            if is_flat and 1 < width < draft.extents[axis] and draft.extents[axis] % width == 0:
                rows, columns = draft.new_axis("row", draft.extents[axis] // width), draft.new_axis("column", width)
                draft.grid[draft.grid.index(axis) : draft.grid.index(axis) + 1] = rows, columns
                draft.substitute({axis: var(rows) * width + var(columns)})


def _index_tensor(draft: Draft, name: str, array: Strided) -> Parameter:
    """Gives a tensor's accesses an index for each dimension: windows if they can be, else gathers."""
    ops = _accesses(draft, name)
    for view in array.views():
        indices = [_delinearised(op.access.data, view, draft.extents) for op in ops]
        if None not in indices:
            break
    else:
        if not array.is_dense:
            raise tile.refuse(
                ops[0], f"the addresses into {name} do not follow its strides, {array.strides}. Pass a contiguous copy."
            )
        for op in ops:
            check_bounds(op, (math.prod(array.shape),), draft.extents)
        view, indices = array, [_divided(op.access.data.index[0], array) for op in ops]
    for op, index in zip(ops, indices, strict=True):
        assert index is not None
        op.access = AccessAttr(replace(op.access.data, index=index))
    return Parameter(name, view.shape, array.dtype)


def _delinearised(access: Access, array: Strided, extents: Extents) -> tuple[Expr, ...] | None:
    """Sorts an offset's terms by stride. That is right if no inner index leaves its dimension."""
    rest, index = access.index[0], list[Expr]()
    for size, stride in zip(array.shape, array.strides, strict=True):
        whole, rest = (expr(0), rest) if size == 1 else rest.divided(stride)
        # What is left must not reach the next stride; if it does, its constant may be a step back.
        if size > 1 and bounds_where(rest, access.valid, extents)[1] >= stride:
            whole, rest = whole + 1, rest - stride
        is_outermost = all(extent == 1 for extent in array.shape[: len(index)])
        low, high = bounds_where(whole, access.valid, extents)
        if not is_outermost and (low < 0 or high >= size):
            return None
        index.append(whole)
    return tuple(index) if bounds_where(rest, access.valid, extents) == (0, 0) else None


def _divided(offset: Expr, array: Strided) -> tuple[Expr, ...]:
    quotients = [offset // math.prod(array.shape[d + 1 :]) for d in range(len(array.shape))]
    return tuple(quotient % array.shape[d] if d else quotient for d, quotient in enumerate(quotients))
