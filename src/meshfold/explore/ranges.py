"""A range in a sweep file, as the list of values that it stands for."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshfold.errors import Error, unknown
from meshfold.machine.schema import parse_size
from meshfold.support.documents import parse_sides

MAX_VALUES = 10_000
_LEAST, _GREATEST = 1e-15, 2e15
"""Of a range's numbers, other than 0. No key of a machine takes more, and floats count exactly that far."""
_KEYS = ("from", "to", "step", "factor")
_SLACK = 1e-6
"""Of a step, so that steps of 0.1 reach their end."""


class _Series(NamedTuple):
    first: float
    last: float
    stride: float
    multiplies: bool
    """Whether the stride is a factor, or a step."""

    @property
    def rises(self) -> bool:
        if self.multiplies:
            return 0 < self.first <= self.last and self.stride > 1
        return 0 <= self.first <= self.last and self.stride > 0

    @property
    def length(self) -> int:
        """It stops counting just past the limit."""
        if self.multiplies:
            strides = math.log(self.last / self.first, self.stride)
        else:
            strides = (self.last - self.first) / self.stride
        return math.floor(min(strides + _SLACK, MAX_VALUES)) + 1

    @property
    def has_whole_ends(self) -> bool:
        return isinstance(self.first, int) and isinstance(self.last, int)

    def values(self) -> list[float]:
        places = range(self.length)
        exact = (self.first * self.stride**n if self.multiplies else self.first + n * self.stride for n in places)
        is_whole = self.has_whole_ends and (self.multiplies or isinstance(self.stride, int))
        # Twelve digits drop what binary fractions add, as in 0.30000000000000004.
        return list(dict.fromkeys(round(value) if is_whole else float(f"{value:.12g}") for value in exact))


def values_in(given: Mapping[str, Any], what: str) -> list[Any]:
    """Of numbers, of sizes, or of shapes, whose sides vary apart."""
    sides = _series_in(given, what)
    is_shape = len(sides) > 1
    is_size = not is_shape and any(isinstance(given[end], str) for end in ("from", "to"))
    if is_shape and not all(side.has_whole_ends and (side.multiplies or type(side.stride) is int) for side in sides):
        raise Error(f"{what} is of shapes, so its ends and its step must be whole numbers.")
    if not given.keys() & {"step", "factor"} and (is_size or not sides[0].has_whole_ends):
        raise Error(f"{what} needs a step, or a factor such as 2.")
    if not all(side.rises for side in sides):
        raise Error(f"{what} must rise: by a step above 0, or from above 0 by a factor above 1.")
    if math.prod(float(side.length) for side in sides) > MAX_VALUES:
        raise Error(f"{what} has over {MAX_VALUES:,} values. Use a larger step or factor.")
    values = [side.values() for side in sides]
    if is_shape:
        return ["x".join(map(str, shape)) for shape in sorted(itertools.product(*values), key=math.prod)]
    return [_as_size(nbytes) for nbytes in dict.fromkeys(map(round, values[0]))] if is_size else values[0]


def _series_in(given: Mapping[str, Any], what: str) -> list[_Series]:
    """One, or one for each side of a shape."""
    for key in sorted(given.keys() - set(_KEYS)):
        raise unknown("key", key, _KEYS, what)
    if not {"from", "to"} <= given.keys() or {"step", "factor"} <= given.keys():
        raise Error(f"{what} needs from and to, and a step or a factor, as in {{ from = 8, to = 64, factor = 2 }}.")
    firsts, lasts = _numbers(given["from"], what), _numbers(given["to"], what)
    if len(firsts) != len(lasts):
        raise Error(f"{what} runs from {given['from']!r} to {given['to']!r}. Give two numbers, or two like shapes.")
    stride = given.get("factor", given.get("step", 1))
    strides = _numbers(stride, what)
    if len(strides) == 1:
        strides *= len(firsts)
    if len(strides) != len(firsts):
        raise Error(f"{what} rises by {stride!r}. Give one number, or one for each side of a shape.")
    return [_Series(*side, multiplies="factor" in given) for side in zip(firsts, lasts, strides, strict=True)]


def _numbers(given: Any, what: str) -> list[float]:
    sides = parse_sides(given) if isinstance(given, str | list) else [given]
    try:
        numbers = [parse_size(side) for side in sides]
    except ValueError:
        numbers = []
    if not numbers or not all(type(number) in (int, float) for number in numbers):
        raise Error(f"{what} has {given!r}, which is not a number, a size or a shape. List the values instead.")
    if not all(number == 0 or _LEAST <= abs(number) <= _GREATEST for number in numbers):
        raise Error(f"{what} has {given!r}. Its numbers must be 0, or from {_LEAST:g} to {_GREATEST:g}.")
    return numbers


def _as_size(nbytes: int) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1))
    return next(f"{nbytes // unit} {name}" for name, unit in units if nbytes % unit == 0)
