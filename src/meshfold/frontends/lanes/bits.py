"""Floats as the integers that their bits spell, and back, by exact arithmetic that every back end has.

All NaNs are one, so the payload of a NaN is lost.
"""

import math
from typing import NamedTuple

from meshfold.dtypes import DType, boolean, f32, i32
from meshfold.frontends.lanes.values import Apply, Known

_LARGEST_STEP = 64
"""Of an exponent. Two to the power of 128 is past f32."""


class _Format(NamedTuple):
    fraction_bits: int
    exponent_bits: int

    @staticmethod
    def of(dtype: DType) -> "_Format":
        return _Format(dtype.significand - 1, dtype.bits - dtype.significand)

    @property
    def least_exponent(self) -> int:
        return 2 - (1 << (self.exponent_bits - 1))

    @property
    def steps(self) -> list[int]:
        """Falling powers of two, some of which add up to any exponent."""
        return [1 << place for place in reversed(range(self.exponent_bits)) if 1 << place <= _LARGEST_STEP]

    @property
    def infinity(self) -> int:
        return ((1 << self.exponent_bits) - 1) << self.fraction_bits

    @property
    def magnitude(self) -> int:
        """All bits but the sign's. As a float, that is NaN."""
        return (1 << (self.exponent_bits + self.fraction_bits)) - 1


def bits_of(f: Apply, value: Known, dtype: DType) -> Known:
    """`dtype` is the signed integer of the same width."""
    form, x = _Format.of(value.dtype), f("copy", value, dtype=f32)
    size = f("abs", x)
    exponent = f("select", f("eq", size, size), 0, 0, dtype=f32)  # Zeros, along the same axes.
    for step in form.steps:  # The size comes to lie from 1 to 2, or lower at the least exponent.
        is_large = f("le", 2.0**step, size)
        is_small = f("and", f("lt", size, 2.0 ** (1 - step)), f("le", form.least_exponent + step, exponent))
        size = f("mul", size, f("select", is_large, 2.0**-step, f("select", is_small, 2.0**step, 1, dtype=f32)))
        exponent = f("add", exponent, f("select", is_large, step, f("select", is_small, -step, 0, dtype=f32)))
    is_finite = f("lt", f("abs", x), math.inf)
    significand = f("copy", f("mul", f("select", is_finite, size, 0), 2.0**form.fraction_bits), dtype=i32)
    field = f("copy", f("sub", exponent, form.least_exponent), dtype=i32)
    finite = f("add", f("mul", field, 1 << form.fraction_bits), significand)  # Its leading one adds to the field.
    magnitude = f("select", is_finite, finite, f("select", f("eq", x, x), form.infinity, form.magnitude, dtype=i32))
    signed = f("select", f("signbit", x, dtype=boolean), f("add", magnitude, -form.magnitude - 1), magnitude)
    return f("copy", signed, dtype=dtype)


def from_bits(f: Apply, bits: Known, dtype: DType) -> Known:
    form = _Format.of(dtype)
    magnitude, one = f("and", f("copy", bits, dtype=i32), form.magnitude), 1 << form.fraction_bits
    above_least = f("max", f("sub", f("quotient", magnitude, one), 1), 0)
    significand = f("copy", f("sub", magnitude, f("mul", above_least, one)), dtype=f32)
    size = f("mul", significand, 2.0**-form.fraction_bits)
    exponent = f("add", above_least, form.least_exponent)
    is_small, distance = f("lt", exponent, 0), f("abs", exponent)
    for step in form.steps:
        factor = f("select", is_small, 2.0**-step, 2.0**step, dtype=f32)
        size = f("select", f("eq", f("and", distance, step), 0), size, f("mul", size, factor))
    if dtype.has_infinity:
        size = f("select", f("eq", magnitude, form.infinity), math.inf, size)
    last_number = form.infinity if dtype.has_infinity else form.magnitude - 1
    size = f("select", f("lt", last_number, magnitude), math.nan, size)
    return f("copy", f("select", f("lt", bits, 0), f("neg", size), size), dtype=dtype)
