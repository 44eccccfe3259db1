"""On a core with a packer, rewrites what its units lack into what they have, where that is exact.

    min over n of x      =>      -(max over n of -x)
    x * i                =>      x * float(i)
    x == max of x        =>      top = max of x;  x - (top + max of (x - top)) == 0

After this, integers meet floats only in conversions. `selection` gives those, and all else on integers, to a processor.
"""

import math
from collections.abc import Iterator
from itertools import chain

from xdsl.ir import Operation, SSAValue, Use
from xdsl.rewriter import Rewriter

from meshfold.dtypes import bf16, boolean, f32
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.simplify import arguments
from meshfold.ir.tile import Kernel, axes_of, dtype_of, insert_before
from meshfold.plan.units import Units

_COMPARISONS = ("eq", "ne", "le", "lt")
_OPPOSITES = {"min": "max", "fmin": "fmax"}
_SELECTING = ("max", "fmax", "min", "fmin", "neg", "copy", "select")
"""These give one of their operands, or its opposite."""


def fit_to_units(kernel: Kernel, units: Units) -> None:
    for op in tile.walk(kernel):
        if isinstance(op, tile.MapOp | tile.DotOp | tile.ReduceOp):
            _convert_operands(op)
        if isinstance(op, tile.ReduceOp) and dtype_of(op.result).is_float:
            _reduce_by_opposite(op, units)
    if units.options.accumulate != "bf16":
        _keep_extremes_exact(kernel, units)


def _keep_extremes_exact(kernel: Kernel, units: Units) -> None:
    """Where a maximum's last bits matter, as in an argmax, it must be equal to the element that it came from."""
    cut = [op for op in tile.find(kernel, tile.ReduceOp) if _is_cut(op, units)]
    # Another kernel may have found the extreme, and stored it.
    loads = [op for op in tile.find(kernel, tile.LoadOp) if _is_wide(op.result)]
    uses = {op: list(_exact_uses(op.result, set())) for op in (*cut, *loads)}
    for user, side in dict(chain.from_iterable(uses.values())).items():
        if isinstance(user, tile.MapOp):
            _compare_by_difference(user, side)
    for op in cut:
        if uses[op]:
            _reduce_twice(op)


def _convert_operands(op: tile.MapOp | tile.DotOp | tile.ReduceOp) -> None:
    function = op.function.data if isinstance(op, tile.MapOp) else ""
    numbers = op.operands[1:] if function == "select" else op.operands
    values = [*numbers, op.result]
    if function == "copy" or not any(dtype_of(value).is_float for value in values):
        return
    for position, value in enumerate(op.operands):
        if dtype_of(value).is_integer:
            op.operands[position] = _as_float(value, op)
    if isinstance(op, tile.MapOp) and dtype_of(op.result).is_integer:
        in_floats = insert_before(op, tile.MapOp(function, op.arguments, f32))
        Rewriter.replace_op(op, like(op, tile.MapOp("copy", [in_floats], dtype_of(op.result), axes_of(op.result))))


def _as_float(value: SSAValue, user: Operation) -> SSAValue:
    dtype = bf16 if dtype_of(value).bits == 8 else f32  # Every byte is a bf16.
    if isinstance(value.owner, tile.ConstantOp):
        return insert_before(user, tile.ConstantOp(value.owner.value.data, dtype, axes_of(value)))
    return insert_before(user, tile.MapOp("copy", [value], dtype))


def _reduce_by_opposite(op: tile.ReduceOp, units: Units) -> None:
    opposite = _OPPOSITES.get(op.combine.data, "")
    if units.reduces_on_matrix(op.combine.data) or not units.reduces_on_matrix(opposite):
        return
    dtype = dtype_of(op.result)
    negated = insert_before(op, tile.MapOp("neg", [op.value], dtype))
    extreme = insert_before(op, tile.ReduceOp(opposite, negated, op.over.data, dtype))
    Rewriter.replace_op(op, like(op, tile.MapOp("neg", [extreme], dtype, axes_of(op.result))))


def _is_cut(op: tile.ReduceOp, units: Units) -> bool:
    """The matrix unit gives only as many bits of a maximum as bf16 has."""
    is_maximum = op.combine.data in _OPPOSITES.values()
    if not is_maximum or not units.reduces_on_matrix(op.combine.data) or not _is_wide(op.value):
        return False
    value = op.value
    while sources := arguments(value, "copy", "neg"):
        (value,) = sources
        if dtype_of(value).is_float and not _is_wide(value):  # It was only widened, so it has no more bits.
            return False
    return True


def _is_wide(value: SSAValue) -> bool:
    return dtype_of(value).is_float and dtype_of(value).significand > bf16.significand


def _exact_uses(value: SSAValue, seen: set[SSAValue]) -> Iterator[tuple[Operation, int]]:
    """The comparisons and stores that it may reach as it is, so that its last bit matters. With each, its side."""
    seen.add(value)
    for use in value.uses:
        user = use.operation
        if isinstance(user, tile.MapOp) and user.function.data in _COMPARISONS:
            other = user.arguments[1 - use.index]
            if not isinstance(other.owner, tile.ConstantOp) and axes_of(other) > axes_of(value):
                yield user, use.index
        elif isinstance(user, tile.StoreOp):
            yield user, 0
        for each in _passed_on(use):
            if each not in seen:
                yield from _exact_uses(each, seen)


def _passed_on(use: Use) -> list[SSAValue]:
    """The values that may hold the very bits that go into this use."""
    user = use.operation
    selects = isinstance(user, tile.MapOp) and user.function.data in _SELECTING
    if selects or isinstance(user, tile.MaskOp | tile.ReduceOp):
        return list(filter(_is_wide, user.results))
    carrier = user.parent_op() if isinstance(user, tile.YieldOp) else user
    if isinstance(carrier, tile.CarryingOp):
        return [carrier.block.args[use.index], carrier.final[use.index]]
    return []


def _reduce_twice(op: tile.ReduceOp) -> None:
    """What the first maximum lost has so few bits that the second keeps them all."""
    combine, over = op.combine.data, op.over.data
    top = insert_before(op, tile.ReduceOp(combine, op.value, over, f32))
    above_top = insert_before(op, tile.MapOp("sub", [op.value, top], f32))
    lost = insert_before(op, tile.ReduceOp(combine, above_top, over, f32))
    whole = insert_before(op, tile.MapOp("add", [top, lost], f32))
    Rewriter.replace_op(op, like(op, tile.MapOp("select", [_is_finite(top, op), whole, top], dtype_of(op.result))))


def _compare_by_difference(op: tile.MapOp, side: int) -> None:
    """The matrix unit cuts both operands of a difference alike. A broadcast, or a value in a register, may not be."""
    extreme, lanes, function = op.arguments[side], op.arguments[1 - side], op.function.data
    difference = insert_before(op, tile.MapOp("sub", [lanes, extreme], f32))
    zero = insert_before(op, tile.ConstantOp(0, f32))
    sides = [zero, difference] if side == 0 else [difference, zero]
    by_difference = insert_before(op, tile.MapOp(function, sides, boolean))
    direct = insert_before(op, tile.MapOp(function, op.arguments, boolean))
    chosen = tile.MapOp("select", [_is_finite(extreme, op), by_difference, direct], dtype_of(op.result))
    Rewriter.replace_op(op, like(op, chosen))


def _is_finite(value: SSAValue, user: Operation) -> SSAValue:
    size = insert_before(user, tile.MapOp("abs", [value], f32))
    infinity = insert_before(user, tile.ConstantOp(math.inf, f32))
    return insert_before(user, tile.MapOp("lt", [size, infinity], boolean))
