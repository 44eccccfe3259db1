"""Compute operations as plain loops. They cover the span's lanes exactly, so no padding is ever read."""

import math
from collections.abc import Mapping

from xdsl.ir import SSAValue

from meshfold.backends.c import scalars
from meshfold.backends.c.scalars import Scalar
from meshfold.backends.c.writer import Window, Writer
from meshfold.backends.code import enclosed
from meshfold.backends.interface import unexpected
from meshfold.dtypes import DType, as_dtype, f32, i64
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, Expr, expr, minimum
from meshfold.ir.functions import identity
from meshfold.ir.ranges import bounds
from meshfold.lowering.subblocks import unit_of


def mask(code: Writer, op: flow.MaskOp) -> None:
    slot = op.slot.data
    buffer = code.buffers[slot.buffer]
    fill = scalars.stored(scalars.constant(op.fill.data, buffer.dtype), buffer.dtype)
    with (
        code.over(op.span.data, [slot]) as window,
        code.lanes({axis: window.sizes[axis] for axis in buffer.axes}) as lanes,
        code.when(~op.keep.data.substitute(window.positions(lanes))),
    ):
        code.line(f"{code.element(slot, lanes)} = {fill};")


def compute(code: Writer, op: flow.ComputeOp) -> None:
    slots = [slot for step in op.body.ops for slot in flow.slots_of(step)]
    with code.over(op.span.data, slots, op.contraction.over.data if op.contraction else ()) as window:
        _Group(code, op, window).write()


def accumulator_bytes(code: Writer, op: flow.ComputeOp) -> int:
    if not op.contraction:
        return 0
    return scalars.working(tile.dtype_of(op.contraction.result)).nbytes(math.prod(_subblock(code, op).values()))


def _subblock(code: Writer, op: flow.ComputeOp) -> dict[str, int]:
    """The lanes of the result that are summed at one time."""
    target = code.buffers[op.pack.slot.data.buffer]
    sides = zip(target.layout[-2:], target.shape[-2:], op.subblock.data, unit_of(op, code.machine), strict=True)
    return {axis: min(count * edge, whole) for axis, whole, count, edge in sides if axis != UNIT}


class _Group:
    def __init__(self, code: Writer, op: flow.ComputeOp, window: Window) -> None:
        self.code, self.op, self.window = code, op, window
        self.target = code.buffers[op.pack.slot.data.buffer]
        self.sum = ""
        """The current lane's accumulator."""

    def write(self) -> None:
        if self.op.contraction:
            self._contract(self.op.contraction)
            return
        with self.code.lanes({axis: self.window.sizes[axis] for axis in self.target.axes}) as lanes:
            self._pack(lanes)

    def _contract(self, contraction: tile.DotOp | tile.ReduceOp) -> None:
        code, sizes, subblock = self.code, self.window.sizes, _subblock(self.code, self.op)
        dtype = scalars.working(tile.dtype_of(contraction.result))
        combine = contraction.combine.data if isinstance(contraction, tile.ReduceOp) else "add"
        with (
            code.lanes({axis: sizes[axis] for axis in self.target.layout[:-2]}) as fixed,
            code.loops("start", {axis: sizes[axis] for axis in subblock}, subblock) as starts,
        ):
            counts = {
                axis: code.let(f"{axis}.count", minimum(step, sizes[axis] - starts[axis]))
                for axis, step in subblock.items()
            }

            def visit(inner: Mapping[str, Expr]) -> dict[str, Expr]:
                """Makes a lane of the subblock the current one, and gives its place in the block."""
                self.sum = "sums" + "".join(f"[{code.text(inner[axis])}]" for axis in subblock)
                return fixed | {axis: starts.get(axis, expr(0)) + lane for axis, lane in inner.items()}

            # Zeroing it all spares compilers a proof that only the lanes in use are read.
            dimensions = "".join(f"[{size}]" for size in subblock.values())
            code.line(f"{scalars.ELEMENTS[dtype]} sums{dimensions} = {'{' * len(subblock)}0{'}' * len(subblock)};")
            start = identity(combine, dtype)
            if start != 0:
                with code.lanes(counts) as inner:
                    visit(inner)
                    code.line(f"{self.sum} = {scalars.constant(start, dtype).text};")
            with code.lanes({axis: sizes[axis] for axis in contraction.over.data} | counts) as inner:
                lanes = visit(inner)
                terms = [self._value(operand, lanes) for operand in contraction.operands]
                term = scalars.apply(contraction, "mul", terms, dtype) if len(terms) > 1 else terms[0]
                total = scalars.apply(contraction, combine, [Scalar(self.sum, dtype), term], dtype)
                code.line(f"{self.sum} = {scalars.stored(total, dtype)};")
            with code.lanes(counts) as inner:
                self._pack(visit(inner))

    def _pack(self, lanes: Mapping[str, Expr]) -> None:
        code, pack, dtype = self.code, self.op.pack, self.target.dtype
        element, held = code.element(pack.slot.data, lanes), self._held(tile.dtype_of(pack.value))
        value = self._unrounded(pack.value, lanes)
        if held is not dtype or pack.accumulate.data != FALSE:
            value = scalars.converted(value, held)
        if pack.accumulate.data != FALSE:
            before = scalars.loaded(element, dtype)
            if bounds(pack.accumulate.data, code.extents)[0] < 1:
                before = Scalar(f"{enclosed(code.text(pack.accumulate.data))} ? {before.text} : 0", dtype)
            value = scalars.apply(pack, "add", [before, value], dtype)
        code.line(f"{element} = {scalars.stored(value, dtype)};")

    def _value(self, value: SSAValue, lanes: Mapping[str, Expr]) -> Scalar:
        exact = self._unrounded(value, lanes)
        is_unpacked = isinstance(value.owner, flow.UnpackOp)
        return exact if is_unpacked else scalars.converted(exact, self._held(tile.dtype_of(value)))

    def _unrounded(self, value: SSAValue, lanes: Mapping[str, Expr]) -> Scalar:
        code, dtype = self.code, tile.dtype_of(value)
        match op := value.owner:
            case flow.UnpackOp():
                return scalars.loaded(code.element(op.slot.data, lanes), code.buffers[op.slot.data.buffer].dtype)
            case tile.ConstantOp():
                return scalars.constant(op.value.data, dtype)
            case tile.IndexOp():
                index = code.text(op.index.data.substitute(self.window.positions(lanes)))
                return Scalar(f"(int64_t){enclosed(index)}", i64)
            case tile.MapOp():
                return scalars.apply(op, op.function.data, [self._value(each, lanes) for each in op.arguments], dtype)
            case tile.DotOp() | tile.ReduceOp():
                return Scalar(self.sum, scalars.working(dtype))
        assert isinstance(op, tile.ValueOp)
        raise unexpected(op, "the C back end")

    def _held(self, dtype: DType) -> DType:
        """The type to which an intermediate value is rounded."""
        return as_dtype(self.code.program.options.data.accumulate) if dtype is f32 else dtype
