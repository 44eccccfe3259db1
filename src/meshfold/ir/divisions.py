"""Replaces the divisions that have a cheaper form, which is then what is priced, simulated and emitted.

    x / 4  =>  x * 0.25        1 / x  =>  recip(x)

Unless the divisor is a power of two, its reciprocal is rounded, and the product may differ from the quotient in the
last bit of an f32. So that is done only where the bit cannot show: at 41, floor(x / 41) must be 1, and
sqrt(x / 41 - 1) must be 0.
"""

import math

import numpy as np
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from meshfold.dtypes import f32
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.simplify import constant_of, remove_dead
from meshfold.ir.tile import Kernel, axes_of, dtype_of


def reduce_divisions(kernel: Kernel) -> Kernel:
    """A copy, or the kernel itself if no division has a constant operand."""
    if not _divisions(kernel):
        return kernel
    reduced = kernel.clone()
    exposed = _exposed_values(reduced)
    for op in _divisions(reduced):
        if replacement := _cheaper(op, needs_last_bit=op.result in exposed):
            Rewriter.replace_op(op, [like(op, each) for each in replacement])
    remove_dead(reduced.body.block)
    return reduced


def _divisions(kernel: Kernel) -> list[tile.MapOp]:
    return [
        op
        for op in tile.find(kernel, tile.MapOp)
        if op.function.data == "div"
        and dtype_of(op.result).is_float
        and any(constant_of(operand) is not None for operand in op.arguments)
    ]


def _cheaper(op: tile.MapOp, needs_last_bit: bool) -> list[Operation]:
    dividend, divisor = op.arguments
    dtype, axes = dtype_of(op.result), axes_of(op.result)
    if constant_of(dividend) == 1:
        return [tile.MapOp("recip", [divisor], dtype, axes)]
    written = constant_of(divisor)
    if written is None:
        return []
    number = float(dtype_of(divisor).round(np.asarray(written)))
    has_normal_reciprocal = 2.0**-126 <= abs(number) <= 2.0**126
    is_power_of_two = abs(math.frexp(number)[0]) == 0.5
    if not has_normal_reciprocal or (needs_last_bit and not is_power_of_two):
        return []
    reciprocal = tile.ConstantOp(1 / number, f32)
    return [reciprocal, tile.MapOp("mul", [dividend, reciprocal.result], dtype, axes)]


def _exposed_values(kernel: Kernel) -> set[SSAValue]:
    """Those whose last bit may show: in an f32 result or an integer, or at a function's jump or edge."""
    stores = tile.find(kernel, tile.StoreOp)
    pending = [op.value for op in stores if kernel.tensors[op.access.data.tensor].dtype is f32]
    for op in tile.find(kernel, tile.MapOp):
        function = FUNCTIONS[op.function.data]
        if function.jumps or function.has_edges or not dtype_of(op.result).is_float:
            pending += op.arguments
    exposed: set[SSAValue] = set()
    while pending:
        value = pending.pop()
        if value not in exposed:
            exposed.add(value)
            pending += _exact_sources(value)
    return exposed


def _exact_sources(value: SSAValue) -> list[SSAValue]:
    """The values whose last bits it hands on. No two libraries agree on the last bit of a product or an exponential."""
    owner = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
    if isinstance(owner, tile.CarryingOp):
        assert isinstance(value, OpResult | BlockArgument)
        position = value.index % len(owner.initial)  # A combine takes two sets of what is carried.
        return [owner.initial[position], *(tile.yielded(block)[position] for block in owner.blocks)]
    if isinstance(owner, tile.DotOp):
        return [owner.addend] if owner.addend else []
    if isinstance(owner, tile.MapOp) and FUNCTIONS[owner.function.data].ulps > 1:
        return []
    return list(owner.operands) if owner else []
