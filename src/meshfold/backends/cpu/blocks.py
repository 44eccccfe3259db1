"""One block of work, and the loops that cut it into strips that fit a register."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from meshfold.backends.cpu.code import Code, Value, index
from meshfold.backends.cpu.indices import Indices
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr
from meshfold.ir.flow import Span
from meshfold.ir.ranges import Extents, bounds


@dataclass(frozen=True)
class Position:
    """Counted from the block's corner: what loops have added, and a constant shift from there."""

    counters: Mapping[str, Value] = field(default_factory=dict)
    shifts: Mapping[str, int] = field(default_factory=dict)

    def at(self, axis: str, counter: Value) -> "Position":
        return Position({**self.counters, axis: counter}, self.shifts)

    def shifted(self, axis: str, shift: int) -> "Position":
        return Position(self.counters, {**self.shifts, axis: self.shifts.get(axis, 0) + shift})


@dataclass(frozen=True)
class Strip:
    """`count` elements along `axis`, in a vector of `width` lanes."""

    start: Position
    axis: str
    count: int
    width: int
    is_aligned: bool = True
    """Whether the spare lanes fall on a buffer's padding, so that it can be read and written whole."""

    def shifted(self, axis: str, shift: int) -> "Strip":
        return replace(self, start=self.start.shifted(axis, shift))


class Size(NamedTuple):
    value: Value
    possible: frozenset[int]
    """Where shapes are fixed a block has few sizes, and each ragged edge can have code of its own."""
    varies: bool = False
    """Whether it follows a run-time length, and so may be anything."""


class Block:
    def __init__(self, code: Code, values: Mapping[str, Value], ranges: Extents, span: Span) -> None:
        self.code, self.values, self.ranges = code, values, ranges
        self.scalars = scalars = Indices(code, values, ranges)
        self.origins = {axis: scalars.scalar(origin) for axis, origin, _ in span}
        self.sizes = {
            axis: Size(scalars.scalar(size), _possible(size, ranges), bool(size.dims)) for axis, _, size in span
        }
        self.sizes[UNIT] = Size(index(1), frozenset([1]))

    @contextmanager
    def unless_empty(self) -> Iterator[None]:
        with ExitStack() as tests:
            for size in self.sizes.values():
                if min(size.possible) <= 0:
                    tests.enter_context(self.code.when(self.code.compare(size.value, ">", 0)))
            yield

    def fills_vectors(self, strip: Strip) -> bool:
        """Whether a strip of a buffer can be read and written as a whole vector. A piece of a rest starts anywhere."""
        return strip.is_aligned and not self.sizes[strip.axis].varies

    def largest(self, axis: str) -> int:
        return max(self.sizes[axis].possible)

    def indices(self, position: Position, absolute: bool = True) -> Indices:
        """Expressions at one position. Its axes count from their own starts if `absolute`, else from the block's."""
        return Indices(self.code, self._values_at(position, absolute), self.ranges)

    def lanes_of(self, strip: Strip, absolute: bool = True) -> Indices:
        """Likewise, in each lane of a strip."""
        return Indices(self.code, self._values_at(strip.start, absolute), self.ranges, strip.axis, strip.width)

    def _values_at(self, position: Position, absolute: bool) -> dict[str, Value]:
        values = dict(self.values)
        for name, origin in self.origins.items():
            value = position.counters.get(name)
            if absolute:
                value = origin if value is None else self.code.add(origin, value, flags=["nuw", "nsw"])
            values[name] = self.code.plus(index(0) if value is None else value, position.shifts.get(name, 0))
        return values

    @contextmanager
    def each(self, axes: Sequence[str], start: Position) -> Iterator[Position]:
        """Loops over every position along `axes`."""
        with ExitStack() as loops:
            for axis in axes:
                if self.largest(axis) > 1:
                    start = start.at(axis, loops.enter_context(self.code.loop(self.sizes[axis].value, axis)))
            yield start

    def pieces(self, axis: str, start: Position, *steps: int) -> Iterator[tuple[Position, int]]:
        """Covers `axis` with a loop for each step in turn, and then the rest. Yields where to write each body."""
        code, (left, possible, varies), done = self.code, self.sizes[axis], index(0)
        if varies:  # Powers of two make up any rest.
            steps = (*steps, *(1 << bit for bit in reversed(range((steps[-1] - 1).bit_length()))))
        for step in steps:
            counts = {size // step for size in possible if size >= step}
            if counts:
                is_known = min(possible) >= step and len(counts) == 1
                trips = code.udiv(left, index(step))
                with code.loop(counts.pop() if is_known else trips, axis) as trip:
                    yield start.at(axis, code.add(done, code.times(trip, step), flags=["nuw", "nsw"])), step
                done, left = code.add(done, code.times(trips, step)), code.urem(left, index(step))
                possible = frozenset(size % step for size in possible)
        for rest in sorted(size for size in possible if size > 0):
            with code.when(code.compare(left, "==", rest)):
                yield start.at(axis, done), rest


def strips(start: Position, axis: str, count: int, width: int) -> list[Strip]:
    return [Strip(start.shifted(axis, at), axis, min(width, count - at), width) for at in range(0, count, width)]


def _possible(size: Expr, ranges: Extents) -> frozenset[int]:
    if size.dims:
        return frozenset(range(bounds(size, ranges)[1] + 1))
    names = sorted(size.variables)
    values = size.evaluate(dict(zip(names, np.ix_(*(np.arange(ranges[name]) for name in names)), strict=True)))
    return frozenset(np.unique(values).tolist())
