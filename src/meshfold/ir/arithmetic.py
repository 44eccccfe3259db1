"""The arithmetic of `tile` operations on NumPy blocks whose dimensions have names."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array, DType
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Tables, Window, arrange, block_shape, lane_indices
from meshfold.ir.expr import Expr
from meshfold.ir.functions import COMBINES, FUNCTIONS


class Block(NamedTuple):
    """A dimension of size 1 in `values`, or an axis missing from `layout`, repeats along that axis."""

    values: Array
    layout: tuple[str, ...] = ()

    def as_(self, layout: tuple[str, ...]) -> Array:
        return arrange(self.values, self.layout, layout)

    def spread(self, axes: Sequence[str], window: Window) -> "Block":
        """The same block with every lane along `axes` present."""
        layout = joint_layout([self], axes)
        values = self.as_(layout)
        shape = [window[axis][1] if axis in axes else n for axis, n in zip(layout, values.shape, strict=True)]
        return Block(np.broadcast_to(values, shape), layout)


def joint_layout(blocks: Sequence[Block], more: Sequence[str] = ()) -> tuple[str, ...]:
    """An order of all the blocks' axes that keeps the largest block's as it is."""
    by_size = sorted(blocks, key=lambda block: -block.values.size)
    axes = [axis for block in by_size for axis in block.layout if axis != UNIT]
    return tuple(dict.fromkeys([*axes, *more]))


def evaluate(
    op: tile.ValueOp, operands: Sequence[Block], window: Window, floats: type, tables: Tables | None = None
) -> Block:
    """The result of any operation but a load, in the precision `floats`, not rounded to its type."""
    dtype = tile.dtype_of(op.result)
    working = np.dtype(floats) if dtype.is_float else dtype.working
    match op:
        case tile.ConstantOp():
            return Block(dtype.round(np.asarray(op.value.data)).astype(working))
        case tile.IndexOp():
            lanes = index_block(op.index.data, window)
            return Block(lanes.values.astype(working), lanes.layout)
        case tile.MaskOp():
            return mask(operands[0], op.keep.data, op.fill.data, window, tables)
        case tile.DotOp():
            lhs, rhs = (Block(block.values.astype(working, copy=False), block.layout) for block in operands[:2])
            product = contract(lhs, rhs, op.over.data, window)
            return apply("add", [product, operands[2]]) if op.addend else product
        case tile.ReduceOp():
            return reduce(op.combine.data, operands[0], op.over.data, window, working)
    assert isinstance(op, tile.MapOp)
    return map_blocks(op.function.data, operands, dtype, floats)


def map_blocks(function: str, operands: Sequence[Block], dtype: DType, floats: type) -> Block:
    working = np.dtype(floats) if dtype.is_float else dtype.working
    if function != "select":
        # Truths are widened for an integer result too, as NumPy would add them as `or`.
        operands = [
            Block(x.values.astype(working, copy=False), x.layout) if dtype.is_float or x.values.dtype == bool else x
            for x in operands
        ]
    values, layout = apply(function, operands)
    return Block(values.astype(working, copy=False) if dtype.is_float else dtype.round(values), layout)


def apply(function: str, operands: Sequence[Block]) -> Block:
    layout = joint_layout(operands)
    return Block(np.asarray(FUNCTIONS[function].evaluate(*(block.as_(layout) for block in operands))), layout)


def index_block(index: Expr, window: Window, tables: Tables | None = None) -> Block:
    layout = tuple(sorted(index.variables))
    values = np.asarray(index.evaluate(lane_indices(layout, window) | dict(tables or {})))
    return Block(np.broadcast_to(values, block_shape(layout, window)), layout)


def mask(block: Block, keep: Expr, fill: float, window: Window, tables: Tables | None = None) -> Block:
    return apply("select", [index_block(keep, window, tables), block, Block(np.asarray(fill, block.values.dtype))])


def reduce(combine: str, block: Block, over: Sequence[str], window: Window, working: np.dtype) -> Block:
    values, layout = block.spread(over, window)
    dimensions = tuple(layout.index(axis) for axis in over)
    result = COMBINES[combine].reduce(values.astype(working, copy=False), dimensions)
    return Block(np.asarray(result, working), tuple(axis for axis in layout if axis not in over))


def contract(lhs: Block, rhs: Block, over: Sequence[str], window: Window) -> Block:
    lhs, rhs = lhs.spread(over, window), rhs.spread(over, window)
    shared = [axis for axis in lhs.layout if axis in rhs.layout and axis not in over]
    rows = [axis for axis in lhs.layout if axis not in rhs.layout]
    columns = [axis for axis in rhs.layout if axis not in lhs.layout]
    left, right = lhs.as_((*shared, *rows, *over)), rhs.as_((*shared, *over, *columns))
    batch, depth = len(shared), math.prod(window[axis][1] for axis in over)
    product = left.reshape(*left.shape[:batch], -1, depth) @ right.reshape(*right.shape[:batch], depth, -1)
    shape = (*product.shape[:batch], *left.shape[batch : batch + len(rows)], *right.shape[batch + len(over) :])
    return Block(product.reshape(shape), (*shared, *rows, *columns))
