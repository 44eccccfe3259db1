"""A kernel that rounds bf16 values to those of a narrower float, for a processor that lacks the type."""

import math
from functools import cache

from xdsl.ir import Block, SSAValue

from meshfold.dtypes import EXPONENT_GROUP, BlockFloat, DType, bf16, f32
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import var
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature

_NUDGE = 1 + 2**-10
"""Lifts the logarithm of a power of two clear of it. The values have 8 bits, so no other reaches the next power."""
_LEAST_OF_A_GROUP = 2.0**-100
"""Stands for the largest of a group of zeros, which has no logarithm."""


@cache
def rounding_kernel(size: int, dtype: DType) -> Kernel:
    """In place. Each element becomes a whole number of the steps that its exponent, or its group's, gives."""
    is_grouped = isinstance(dtype, BlockFloat)
    shape = (size // EXPONENT_GROUP, EXPONENT_GROUP) if is_grouped else (size,)
    axes = tuple(map(Axis, "mn", shape))
    block = Block()

    def made(op: tile.ValueOp) -> SSAValue:
        block.add_op(op)
        return op.result

    def f(function: str, *operands: SSAValue | float, kind: DType = f32) -> SSAValue:
        values = [each if isinstance(each, SSAValue) else made(tile.ConstantOp(each, f32)) for each in operands]
        return made(tile.MapOp(function, values, kind))

    access = Access("x", tuple(var(axis.name) for axis in axes))
    x = made(tile.LoadOp(access, bf16))
    top = made(tile.ReduceOp("max", f("abs", x), "n", f32)) if is_grouped else f("abs", x)
    nudged = f("mul", f("max", top, _LEAST_OF_A_GROUP if is_grouped else dtype.range[0]), _NUDGE)
    exponent = f("floor", f("mul", f("log", nudged), 1 / math.log(2)))
    power = f("exp", f("mul", exponent, math.log(2)), kind=bf16)  # Rounding to bf16 makes it exact.
    step = f("mul", power, 2.0 ** (1 - dtype.significand))
    most = f("mul", step, 2**dtype.significand - 1) if is_grouped else made(tile.ConstantOp(dtype.range[1], f32))
    nearest = f("mul", f("rint", f("div", x, step)), step)
    block.add_op(tile.StoreOp(f("max", f("min", nearest, most), f("neg", most)), access))
    return Kernel("round", Signature((Parameter("x", shape, bf16),), axes, ("m",)), block)
