"""Floats as sums and products of other values, up to rounding, and without their guards against -inf."""

import math
from collections import Counter
from collections.abc import Mapping, Set
from itertools import permutations
from typing import NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from meshfold.ir import tile
from meshfold.ir.simplify import arguments, constant_of

Sum: TypeAlias = Mapping[SSAValue, float]
"""Each term's coefficient."""

_RATES = {"exp": 1.0, "exp2": math.log(2)}
_CLOSE = 2**-20
"""Coefficients are products of a few constants in f32."""


class Product(NamedTuple):
    """The exponential of a sum, times powers of other values."""

    exponent: Sum
    powers: Mapping[SSAValue, int]

    def times(self, other: "Product", power: int = 1) -> "Product":
        powers = Counter(self.powers)
        powers.update({value: own * power for value, own in other.powers.items()})
        return Product(added(self.exponent, other.exponent, power), {value: n for value, n in powers.items() if n})


def added(one: Sum, other: Sum, factor: float = 1) -> Sum:
    total = dict(one)
    for value, own in other.items():
        before = total.pop(value, 0)
        if not is_close(before, -own * factor):
            total[value] = before + own * factor
    return total


def is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_CLOSE)


def scaled(value: SSAValue) -> tuple[SSAValue, float] | None:
    """What a value is a constant multiple of, or is rounded from, and that constant."""
    for source in arguments(value, "copy"):
        if tile.dtype_of(value).is_float and tile.dtype_of(source).is_float:
            return source, 1.0
    for kept, other in permutations(arguments(value, "mul"), 2):
        if factor := _finite_constant(other):
            return kept, factor
    if pair := arguments(value, "div"):
        divisor = _finite_constant(pair[1])
        return (pair[0], 1 / divisor) if divisor else None
    return None


def _finite_constant(value: SSAValue) -> float | None:
    number = constant_of(value)
    return number if number is not None and math.isfinite(number) else None


class Guard(NamedTuple):
    """`value`, or the constant `stand_in` where `tested` is -inf."""

    tested: SSAValue
    value: SSAValue
    stand_in: float


def guard_of(value: SSAValue) -> Guard | None:
    """If it is a selection by `x == -inf`, `x != -inf` or `-inf < x`."""
    parts = arguments(value, "select")
    if not parts:
        return None
    condition, when_true, when_false = parts
    sides = arguments(condition, "eq", "ne", "lt")
    tested = [each for each in sides if constant_of(each) != -math.inf]
    if len(tested) != 1 or (arguments(condition, "lt") and sides[0] is tested[0]):
        return None
    stand_in, kept = (when_true, when_false) if arguments(condition, "eq") else (when_false, when_true)
    number = _finite_constant(stand_in)
    return None if number is None else Guard(tested[0], kept, number)


class Reader:
    """It passes over the guards of `maxima`, as those are needless once a maximum starts from a finite value."""

    def __init__(self, maxima: set[SSAValue]) -> None:
        self.maxima = maxima
        self.guards: list[Guard] = []

    def unguarded(self, value: SSAValue) -> SSAValue:
        guard = guard_of(value)
        if guard and guard.tested is guard.value and guard.value in self.maxima:
            self.guards.append(guard)
            return guard.value
        return value

    def sum_of(self, value: SSAValue) -> Sum:
        value = self.unguarded(value)
        if multiple := scaled(value):
            return added({}, self.sum_of(multiple[0]), multiple[1])
        for function, sign in (("add", 1), ("sub", -1)):
            if pair := arguments(value, function):
                return added(self.sum_of(pair[0]), self.sum_of(pair[1]), sign)
        return {value: 1.0}

    def product_of(self, value: SSAValue, emptied: Set[SSAValue]) -> Product:
        """It is 0 anyway where one of the `emptied` maxima is -inf, or else multiplies nothing there."""
        guard = guard_of(value)
        if guard and guard.stand_in == 0 and self.unguarded(guard.tested) in emptied:
            product = self.product_of(guard.value, emptied)
            if product.exponent:
                self.guards.append(guard)
                return product
        rounded = arguments(value, "copy")
        if rounded and tile.dtype_of(value).is_float:
            product = self.product_of(rounded[0], emptied)
            if product.exponent:  # Any other keeps its rounding.
                return product
        for function, rate in _RATES.items():
            if inner := arguments(value, function):
                return Product(added({}, self.sum_of(inner[0]), rate), {})
        for function, power in (("mul", 1), ("div", -1)):
            if pair := arguments(value, function):
                return self.product_of(pair[0], emptied).times(self.product_of(pair[1], emptied), power)
        return Product({}, {value: 1})
