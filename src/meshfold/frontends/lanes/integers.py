"""Arithmetic on integers that `tile.map` has no function for."""

from dataclasses import replace

from meshfold.dtypes import DType, boolean, i64, u8
from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.values import Data, Known, Symbolic
from meshfold.ir import tile
from meshfold.ir.expr import expr
from meshfold.ir.ranges import bounds
from meshfold.ir.simplify import arguments

_MOST_PLACES = 62
"""Two to this power is the largest that is positive in 64 bits."""


def unsigned(lifter: Lifter, value: Known) -> Known:
    """The number that the same bits spell without a sign, in a type that holds it."""
    value = lifter.with_bits_worked_out(value)
    if value.dtype is boolean:
        return value
    if isinstance(value, Data) and value.dtype.is_integer:
        for source in arguments(value.value, "copy"):
            if tile.dtype_of(source) is u8:  # It was unsigned until it was loaded.
                return replace(value, value=source)
    if value.dtype is i64:
        if not _is_never_negative(lifter, value):
            raise lifter.refuse("this needs all 64 bits of an unsigned integer, which is not supported. Use int64.")
        return value
    wide = lifter.apply("copy", value, dtype=i64)
    return lifter.apply("and", wide, (1 << value.dtype.bits) - 1)


def _is_never_negative(lifter: Lifter, value: Known) -> bool:
    index = lifter.try_index(value)
    return index is not None and bounds(index, lifter.extents(value.shape))[0] >= 0


def in_unsigned_order(lifter: Lifter, value: Known) -> Known:
    """Signed integers that compare as these do without their sign."""
    if value.dtype is i64:
        return lifter.apply("xor", lifter.data(value), lifter.data(lifter.constant(-(1 << 63), i64)))
    return unsigned(lifter, value)


def high_product(lifter: Lifter, a: Known, b: Known) -> Known:
    """The upper half of the unsigned product."""
    product = lifter.apply("mul", *(lifter.data(unsigned(lifter, each)) for each in (a, b)))
    return shifted_right(lifter, product, lifter.constant(a.dtype.bits, i64), a.dtype)


def shifted_right_with_zeros(lifter: Lifter, value: Known, places: Known, dtype: DType) -> Known:
    if dtype is not i64:
        return shifted_right(lifter, unsigned(lifter, value), places, dtype)
    f = lifter.apply
    halved = f("and", shifted_right(lifter, value, lifter.constant(1, i64), i64), (1 << 63) - 1)
    return f("select", f("eq", places, 0), value, shifted_right(lifter, halved, f("sub", places, 1), i64))


def _power_of_two(lifter: Lifter, places: Known) -> Known:
    """Of up to `_MOST_PLACES`."""
    f, count = lifter.apply, lifter.number(places)
    if count is not None:
        return Symbolic(expr(1 << min(max(int(count), 0), _MOST_PLACES)), (), i64)
    return f("pow", 2, f("min", f("max", f("copy", places, dtype=i64), 0), _MOST_PLACES))


def _may_reach_sign(lifter: Lifter, places: Known, dtype: DType) -> bool:
    count = lifter.number(places)
    return dtype is i64 and (count is None or count > _MOST_PLACES)


def shifted_left(lifter: Lifter, value: Known, places: Known, dtype: DType) -> Known:
    f = lifter.apply
    shifted = f("mul", f("copy", value, dtype=i64), _power_of_two(lifter, places))
    if _may_reach_sign(lifter, places, dtype):
        shifted = f("mul", lifter.data(shifted), f("select", f("lt", _MOST_PLACES, places), 2, 1, dtype=i64))
    return f("copy", shifted, dtype=dtype)


def shifted_right(lifter: Lifter, value: Known, places: Known, dtype: DType) -> Known:
    f, factor = lifter.apply, _power_of_two(lifter, places)
    wide = f("copy", value, dtype=i64)
    lost = f("and", wide, f("sub", factor, 1))  # Without these bits, it does not matter which way a quotient rounds.
    shifted = f("quotient", f("sub", wide, lost), factor)
    if _may_reach_sign(lifter, places, dtype):
        sign = f("select", f("lt", wide, 0), -1, 0, dtype=i64)
        shifted = f("select", f("lt", _MOST_PLACES, places), sign, shifted)
    return f("copy", shifted, dtype=dtype)


def floor_divided(lifter: Lifter, a: Known, b: Known) -> tuple[Known, Known]:
    """As Python's `divmod`."""
    f, shape = lifter.apply, max(a.shape, b.shape, key=len)
    if isinstance(a, Symbolic) and isinstance(b, Symbolic):
        quotient, remainder = (lifter.simple(each, shape) for each in (a.expr // b.expr, a.expr % b.expr))
        return Symbolic(quotient, shape, a.dtype), Symbolic(remainder, shape, a.dtype)
    # `quotient` rounds toward zero, and so upwards wherever it leaves a rest whose sign is not the divisor's.
    whole, rest = f("quotient", a, b), f("remainder", a, b)
    is_too_high = f("and", f("ne", rest, 0), f("ne", f("lt", rest, 0), f("lt", b, 0)))
    return f("select", is_too_high, f("sub", whole, 1), whole), f("select", is_too_high, f("add", rest, b), rest)
