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
        if not math.isclose(before, -own * factor, rel_tol=_CLOSE):
            total[value] = before + own * factor
    return total


def is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_CLOSE)


def scaled(value: SSAValue) -> tuple[SSAValue, float] | None:
    """What a value is a constant multiple of, or is rounded from, and that constant."""
    if (inner := arguments(value, "copy")) and all(tile.dtype_of(each).is_float for each in (value, *inner)):
        return inner[0], 1.0
    for kept, other in permutations(arguments(value, "mul"), 2):
        if (factor := constant_of(other)) and math.isfinite(factor):
            return kept, factor
    if (pair := arguments(value, "div")) and (divisor := constant_of(pair[1])) and math.isfinite(divisor):
        return pair[0], 1 / divisor
    return None


class Guard(NamedTuple):
    """`value`, or the constant `stand_in` where `tested` is -inf."""

    tested: SSAValue
    value: SSAValue
    stand_in: float


def guard_of(value: SSAValue) -> Guard | None:
    if not (parts := arguments(value, "select")):
        return None
    condition, when_true, when_false = parts
    sides = arguments(condition, "eq", "ne", "lt")
    tested = [each for each in sides if constant_of(each) != -math.inf]
    if len(tested) != 1 or arguments(condition, "lt")[:1] == (tested[0],):
        return None
    stand_in, kept = (when_true, when_false) if arguments(condition, "eq") else (when_false, when_true)
    number = constant_of(stand_in)
    return None if number is None or not math.isfinite(number) else Guard(tested[0], kept, number)


class Reader:
    """It passes over the guards of `maxima`, as those are needless once a maximum starts from a finite value."""

    def __init__(self, maxima: set[SSAValue]) -> None:
        self.maxima = maxima
        self.guards: list[Guard] = []

    def unguarded(self, value: SSAValue) -> SSAValue:
        if (guard := guard_of(value)) and guard.tested is guard.value and guard.value in self.maxima:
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
        is_zeroed = guard and guard.stand_in == 0 and self.unguarded(guard.tested) in emptied
        if guard and is_zeroed and (product := self.product_of(guard.value, emptied)).exponent:
            self.guards.append(guard)
            return product
        rounded = arguments(value, "copy") if tile.dtype_of(value).is_float else ()
        if rounded and (product := self.product_of(rounded[0], emptied)).exponent:  # Any other keeps its rounding.
            return product
        for function, rate in _RATES.items():
            if inner := arguments(value, function):
                return Product(added({}, self.sum_of(inner[0]), rate), {})
        for function, power in (("mul", 1), ("div", -1)):
            if pair := arguments(value, function):
                return self.product_of(pair[0], emptied).times(self.product_of(pair[1], emptied), power)
        return Product({}, {value: 1})
