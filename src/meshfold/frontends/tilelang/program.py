"""One program of a TileLang kernel as it is interpreted: its variables, its buffers, and the lanes that are open.

The loops of `T.Parallel` are the dimensions of a block, so a statement within them acts on all lanes at once. A shared
buffer or a fragment is one value, which each store to it replaces.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tilelang import tvm
from tvm import tirx

from meshfold.dtypes import DType, as_dtype, boolean
from meshfold.errors import Error
from meshfold.frontends.lanes import memory
from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.tables import Tensors
from meshfold.frontends.lanes.values import Known, Shape, Symbolic
from meshfold.frontends.positions import dense_strides, lane, lanes
from meshfold.ir import tile
from meshfold.ir.attributes import location
from meshfold.ir.expr import Expr, all_of, expr, maximum, minimum, var

THREAD_LEVEL = "which is code for single threads. Write it for whole blocks, with T.Parallel and T.copy."


def size_of(value: Any, numbers: Mapping[Any, int]) -> int:
    """For an expression of nothing but the launch's own integers."""
    if not isinstance(value, tirx.IntImm):
        given = {name: tirx.IntImm(name.dtype, number) for name, number in numbers.items()}
        value = tvm.arith.Analyzer().simplify(tirx.stmt_functor.substitute(value, given))
    if not isinstance(value, tirx.IntImm):
        raise Error(f"the size {value} is not known from the arguments. Give it as a number.")
    return int(value.value)


def type_name(dtype: Any) -> str:
    return "fp8" if str(dtype) in ("float8_e4m3", "float8_e4m3fn") else str(dtype)


def line_of(span: Any) -> tile.YieldOp:
    """An operation that stands for a line of the source."""
    marker = tile.YieldOp([])
    marker.location = location(span.source_name.name, span.line) if span else location("<TileLang>", 1)
    return marker


class Program(Lifter):
    def __init__(
        self, title: str, span: Any, grid: Sequence[int], tensors: Tensors, numbers: Mapping[Any, int]
    ) -> None:
        super().__init__(title, line_of(span), grid, tensors)
        self.numbers = numbers
        self.variables: dict[Any, Known] = {}
        self.names: dict[Any, str] = {}
        """Of the buffers that are tensors, by their memory, which a buffer's views share."""
        self.contents: dict[Any, Known] = {}
        """What any other buffer holds, by its memory too."""
        self.shape: Shape = ()
        """Of the lanes that are open."""
        self.mask: Known | None = None
        """The lanes in which the current statement runs, if they are not all."""

    def dtype_named(self, name: Any) -> DType:
        try:
            return as_dtype(type_name(name))
        except Error:
            raise self.refuse(
                f"the type {name} is not supported. Use f32, f16, bf16, fp8, i8, u8, i16, i32 or i64."
            ) from None

    @contextmanager
    def over(self, *extents: int) -> Iterator[list[Expr]]:
        """Opens more dimensions of lanes, and gives their positions."""
        outer, self.shape = self.shape, (*self.shape, *extents)
        yield lanes(self.shape)[len(outer) :]
        self.shape = outer

    def spread(self, known: Known) -> Known:
        """Over all the lanes that are open."""
        if known.shape != self.shape[: len(known.shape)]:
            raise self.refuse(f"this reads a variable that was set in each lane of an earlier loop, {THREAD_LEVEL}")
        return known if known.shape == self.shape else self.moved(known, lanes(known.shape), self.shape)

    def sizes(self, values: Sequence[Any]) -> Shape:
        """Of a buffer's shape or strides."""
        return tuple(size_of(each, self.numbers) for each in values)

    def read(self, buffer: Any, index: Sequence[Expr]) -> Known:
        """Outside a tensor, that gives zero."""
        if buffer.data in self.names:
            return memory.load(self, *self._pointer(buffer, index))
        if buffer.data not in self.contents:
            raise self.refuse(f"{buffer.name} is read before it is sure to be written. Clear it first.")
        if _is_variable(buffer):
            return self.spread(self.contents[buffer.data])
        return self.moved(self._held(buffer), index, self.shape)

    def write(self, buffer: Any, index: Sequence[Expr], value: Known, combine: str = "") -> None:
        value = self.spread(self.apply("copy", value, dtype=self.dtype_named(buffer.dtype)))
        if buffer.data not in self.names:
            combined = self.apply(combine, self.read(buffer, index), value) if combine else value
            self._write_locally(buffer, index, combined)
            return
        pointer, mask = self._pointer(buffer, index)
        if combine:
            memory.combine_into(self, pointer, combine, value, mask)
        else:
            memory.store(self, pointer, value, mask)

    def _pointer(self, buffer: Any, index: Sequence[Expr]) -> tuple[Symbolic, Known]:
        shape = self.sizes(buffer.shape)
        strides = self.sizes(buffer.strides) or dense_strides(shape)
        offset = sum((at * stride for at, stride in zip(index, strides, strict=True)), expr(0))
        inside = Symbolic(self.simple(_inside(index, shape), self.shape), self.shape, boolean)
        pointer = Symbolic(offset, self.shape, self.dtype_named(buffer.dtype), self.names[buffer.data])
        return pointer, self.apply("and", inside, self.spread(self.mask)) if self.mask else inside

    def whole(self, buffer: Any) -> Known:
        """All that a buffer holds. A variable has a value in each lane that is open."""
        return self.spread(self.contents[buffer.data]) if _is_variable(buffer) else self._held(buffer)

    def shaped_like(self, known: Known, other: Known) -> Known:
        if math.prod(known.shape) != math.prod(other.shape):
            raise self.refuse(f"this sets one variable in each lane of a loop, and reads it outside, {THREAD_LEVEL}")
        return known if known.shape == other.shape else self.reshaped(known, other.shape)

    def _held(self, buffer: Any) -> Known:
        held, shape = self.contents[buffer.data], self.sizes(buffer.shape)
        if held.dtype is not self.dtype_named(buffer.dtype):
            raise self.refuse(f"{buffer.name} sees a buffer's bytes as another type. Convert its values instead.")
        return held if held.shape == shape else self.reshaped(held, shape)

    def _write_locally(self, buffer: Any, index: Sequence[Expr], value: Known) -> None:
        if _is_variable(buffer):
            if self.mask and buffer.data in self.contents:
                value = self.apply("select", self.spread(self.mask), value, self.read(buffer, index))
            self.contents[buffer.data] = value
            return
        shape = self.sizes(buffer.shape)
        writers, reached = self._writers(buffer, index, shape)
        is_written: Known = Symbolic(self.simple(reached, shape), shape, boolean)
        if self.mask:
            is_written = self.apply("and", is_written, self.moved(self.spread(self.mask), writers, shape))
        value = self.moved(value, writers, shape)
        if self.number(is_written) != 1:
            value = self.apply("select", is_written, value, self._held(buffer) if buffer.data in self.contents else 0)
        self.contents[buffer.data] = value

    def _writers(self, buffer: Any, index: Sequence[Expr], shape: Shape) -> tuple[list[Expr], Expr]:
        """For each element of a buffer, the lane that writes it, and whether any does.

        For `buffer[3 + i * 8 + j]`, element `e` is written by `i = (e - 3) // 8` and `j = (e - 3) % 8`.
        """
        names = [lane(d) for d in range(len(self.shape))]
        writers = {name: expr(0) for name, size in zip(names, self.shape, strict=True) if size == 1}
        tests = []
        for at, element in zip(index, lanes(shape), strict=True):
            at = self.simple(at, self.shape)
            steps = sorted(((at.coefficient(name), name) for name in at.variables.intersection(names)), reverse=True)
            rest = element - at.substitute(dict.fromkeys(names, 0))
            is_linear = (at - sum(var(name) * step for step, name in steps)).variables.isdisjoint(names)
            if not is_linear or any(step < 1 or name in writers for step, name in steps):
                raise self.refuse(f"this scatters into {buffer.name}. Loop over its own elements instead.")
            for step, name in steps:
                writers[name], rest = rest // step, rest % step
            tests.append(rest.equals(0))
        if len(writers) < len(names):
            raise self.refuse(f"several lanes write each element of {buffer.name}. Use T.reduce_sum or the like.")
        positions = [writers[name] for name in names]
        # An element that none writes still names a lane, whose loads are within their tensors.
        nearest = [minimum(maximum(at, 0), size - 1) for at, size in zip(positions, self.shape, strict=True)]
        return nearest, all_of([*tests, _inside(positions, self.shape)])


def _is_variable(buffer: Any) -> bool:
    return bool(buffer.scope() == "local.var")


def _inside(index: Sequence[Expr], shape: Shape) -> Expr:
    return all_of(test for at, size in zip(index, shape, strict=True) for test in (at >= 0, at < size))
