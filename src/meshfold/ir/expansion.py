"""Replaces each function that a back end has no instruction for by its expansion in the table of functions.

y = sigmoid(x)  =>  y = recip(add(exp(neg(x)), 1))
"""

from collections.abc import Collection

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from meshfold.dtypes import DType, boolean, f32, i32
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.simplify import merge_equal, remove_dead
from meshfold.ir.tile import Kernel, axes_of, dtype_of


def expand_functions(kernel: Kernel, instructions: Collection[str]) -> Kernel:
    """A copy, or the kernel itself if it has nothing to expand."""
    if not any(_is_lacking(op.function.data, instructions) for op in tile.find(kernel, tile.MapOp)):
        return kernel
    expanded = kernel.clone()
    for op in tile.find(expanded, tile.MapOp):
        if _is_lacking(op.function.data, instructions):
            _Expander(op, instructions).replace()
    merge_equal(expanded.body.block)
    remove_dead(expanded.body.block)
    return expanded


def _is_lacking(function: str, instructions: Collection[str]) -> bool:
    return function not in instructions and FUNCTIONS[function].expansion is not None


class _Expander:
    def __init__(self, op: tile.MapOp, instructions: Collection[str]) -> None:
        self.op, self.instructions = op, instructions
        self.working = _working_type(op)

    def replace(self) -> None:
        """Only the last operation rounds to the result's type."""
        op = self.op
        last = self.apply(op.function.data, *op.arguments).owner
        assert isinstance(last, tile.MapOp)
        rounded = tile.MapOp(last.function.data, last.arguments, dtype_of(op.result), axes_of(op.result))
        Rewriter.replace_op(op, like(op, rounded))

    def apply(self, function: str, *operands: SSAValue | float) -> SSAValue:
        row = FUNCTIONS[function]
        if row.expansion and function not in self.instructions:
            result: SSAValue = row.expansion(self.apply, *operands)
            return result
        values = [x if isinstance(x, SSAValue) else self._insert(tile.ConstantOp(x, self.working)) for x in operands]
        is_logical = function in ("and", "or") and all(dtype_of(value) is boolean for value in values)
        return self._insert(tile.MapOp(function, values, boolean if row.gives_truth or is_logical else self.working))

    def _insert(self, op: tile.ValueOp) -> SSAValue:
        return tile.insert_before(self.op, op)


def _working_type(op: tile.MapOp) -> DType:
    """An expansion rounds several times, so floats are widened."""
    dtypes = [dtype_of(value) for value in (op.result, *op.arguments)]
    if any(dtype.is_float for dtype in dtypes):
        return f32
    return next((dtype for dtype in dtypes if dtype is not boolean), i32)
