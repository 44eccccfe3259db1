"""Work that the unpacker's processor does lane by lane: integers, odd masks, and moves that tiles cannot make."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from meshfold.backends.metalium.functions import float_bits
from meshfold.backends.metalium.resources import EDGE, slot_tiles, tile_index, tile_side, type_in_cpp
from meshfold.backends.metalium.unpacker import UnpackingWriter
from meshfold.dtypes import DType, boolean, fp8, i64
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, Expr, expr
from meshfold.ir.flow import Slot
from meshfold.ir.functions import identity
from meshfold.ir.ranges import bounds
from meshfold.ir.steps import Immediate, Operand, Register, Step, Tiles

_NAMED = ("add", "sub", "mul", "neg", "abs", "max", "min", "fmax", "fmin", "quotient", "remainder", "pow")
_OPERATORS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"}
_UNCHANGING = ("unpack", "fill", "copy", "floor", "ceil")
INSTRUCTIONS = (*_NAMED, *_OPERATORS, *_UNCHANGING, "select", "index", "dot", "reduce")


def value_type(dtype: DType) -> str:
    return "float" if dtype.is_float else "bool" if dtype is boolean else f"{dtype.numpy_name}_t"


def _literal(value: float, dtype: DType) -> str:
    if dtype.is_float:
        return f"float_of({float_bits(value)})"
    if dtype is boolean:
        return str(bool(value)).lower()
    return f"{value_type(dtype)}({hex(int(value) % (1 << 64)) if abs(value) >= 1 << 31 else int(value)})"


def group(op: flow.ComputeOp, writer: UnpackingWriter) -> None:
    with _Lanes(op, op.pack.slot.data, writer).visiting() as lanes:
        registers: dict[int, tuple[str, DType]] = {}
        for number, step in enumerate(op.steps):
            registers[step.result] = lanes.compute(f"value{number}", step, registers), step.dtype
        result, dtype = registers[0]
        if op.pack.accumulate.data != FALSE:
            adding = f"scalar::add<{value_type(dtype)}>({lanes.load(lanes.target)}, {result})"
            result = f"{writer.code.text(op.pack.accumulate.data)} ? {adding} : {result}"
        lanes.store(result)


def fill(op: flow.MaskOp | flow.PadOp, writer: UnpackingWriter) -> None:
    lanes = _Lanes(op, op.slot.data, writer)
    value = _literal(op.fill.data, writer.buffers[op.slot.data.buffer].dtype)
    if isinstance(op, flow.PadOp):
        with lanes.visiting(past=op.axis.data):
            lanes.store(value)
        return
    with lanes.visiting(), writer.code.when(~lanes.evaluated(op.keep.data)):
        lanes.store(value)


class _Lanes:
    """A loop over the lanes of one operation's slot."""

    def __init__(self, op: flow.ComputeOp | flow.FillOp, target: Slot, writer: UnpackingWriter) -> None:
        self.op, self.target, self.writer, self.code = op, target, writer, writer.code
        self.spans = {axis: (origin, size) for axis, origin, size in op.span.data}
        self.sources = op.sources if isinstance(op, flow.ComputeOp) else {}
        self.at: dict[str, Expr] = {UNIT: expr(0)}
        """The lane within the block, along each axis that is being visited."""

    @contextmanager
    def visiting(self, past: str = "") -> Iterator["_Lanes"]:
        """Along the axis `past`, it visits the padding in place of the block."""
        code, buffers = self.code, self.writer.buffers
        with code.block("if constexpr (IS_UNPACKER)"):
            for slot in dict.fromkeys([*self.sources.values(), self.target]):
                buffer = buffers[slot.buffer]
                first = code.text(self.writer.unpack_index(slot, dict.fromkeys(buffer.axes, expr(0))))
                kind = f"Lanes<{type_in_cpp(buffer.dtype)}>"
                code.line(f"const {kind} {self._name(slot)}({self.writer.cb(slot.buffer)}, {first});")
            with ExitStack() as loops:
                for axis in buffers[self.target.buffer].axes:
                    size = self.spans[axis][1]
                    start, count = (size, -size % EDGE) if axis == past else (expr(0), size)
                    self.at[axis] = start + loops.enter_context(code.loop(f"{axis}.lane", count))
                yield self
            code.line(f"{self._name(self.target)}.finish({slot_tiles(buffers[self.target.buffer])});")

    def evaluated(self, value: Expr) -> Expr:
        """An expression of positions, in the current lane."""
        extents = self.writer.problem.extents
        is_wide = max(map(abs, bounds(_without_wraps(value), extents))) >= 1 << 31
        at = {axis: self.spans[axis][0] + self.at[axis] for axis in value.variables}
        if is_wide:  # The line's number keeps apart the names of several expressions in one scope.
            at = {axis: self.code.let(f"{axis}.wide{len(self.code.lines)}", at[axis], is_wide) for axis in sorted(at)}
        return value.substitute(at)

    def load(self, slot: Slot) -> str:
        return f"{self._name(slot)}.load({self._place(slot)})"

    def store(self, value: str) -> None:
        held = value_type(self.writer.buffers[self.target.buffer].dtype)
        self.code.line(f"{self._name(self.target)}.store({self._place(self.target)}, converted<{held}>({value}));")

    def compute(self, name: str, step: Step, registers: Mapping[int, tuple[str, DType]]) -> str:
        kind = value_type(step.dtype)
        if step.instruction in ("dot", "reduce"):
            return self._contract(name, step)
        operands = [self._operand(operand, step, registers) for operand in step.operands]
        if step.instruction == "index":
            value = self.code.text(self.evaluated(step.position))
        else:
            value = _applied(step, operands)
        if step.dtype is fp8 and step.instruction == "copy":
            value = f"Fp8Type::decode(Fp8Type::encode(converted<float>({value})))"
        self.code.line(f"const {kind} {name} = converted<{kind}>({value});")
        return name

    def _contract(self, name: str, step: Step) -> str:
        assert isinstance(self.op, flow.ComputeOp) and self.op.contraction
        contraction, kind = self.op.contraction, value_type(step.dtype)
        combine = contraction.combine.data if isinstance(contraction, tile.ReduceOp) else "add"
        self.code.line(f"{kind} {name} = {_literal(identity(combine, step.dtype), step.dtype)};")
        with self.code.loops("lane", {axis: self.spans[axis][1] for axis in contraction.over.data}) as summed:
            self.at |= summed
            terms = ", ".join(self.load(self.sources[buffer]) for buffer in step.buffers)
            term = f"scalar::mul<{kind}>({terms})" if step.instruction == "dot" else terms
            self.code.line(f"{name} = scalar::{combine}<{kind}>({name}, {term});")
        return name

    def _operand(self, operand: Operand, step: Step, registers: Mapping[int, tuple[str, DType]]) -> tuple[str, DType]:
        match operand:
            case Tiles(buffer):
                return self.load(self.sources[buffer]), step.dtype
            case Immediate(value):
                return _literal(value, step.dtype), step.dtype
            case Register(number):
                return registers[number]

    def _name(self, slot: Slot) -> str:
        return self.code.name(slot.buffer, "lanes")

    def _place(self, slot: Slot) -> str:
        buffer = self.writer.buffers[slot.buffer]
        tiles = {axis: self.at[axis] // tile_side(buffer, axis) for axis in buffer.axes}
        row, column = (self.at[axis] for axis in buffer.layout[-2:])
        return ", ".join(map(self.code.text, (tile_index(buffer, tiles), row, column)))


def _applied(step: Step, operands: list[tuple[str, DType]]) -> str:
    texts = [text for text, _ in operands]
    if step.instruction in _UNCHANGING:
        return texts[0]
    if step.instruction == "select":
        kind = value_type(step.dtype)
        return f"{texts[0]} ? converted<{kind}>({texts[1]}) : converted<{kind}>({texts[2]})"
    if step.instruction in _OPERATORS:
        return f" {_OPERATORS[step.instruction]} ".join(texts)
    is_wide = i64 in (step.dtype, *(dtype for _, dtype in operands))
    return f"scalar::{step.instruction}<{'int64_t' if is_wide else 'int32_t'}>({', '.join(texts)})"


def _without_wraps(value: Expr) -> Expr:
    """A sum that is as large as any part of `value` gets."""
    total = expr(abs(value.const))
    for atom, k in value.terms:
        if isinstance(atom, str):
            total += Expr(((atom, abs(k)),))
        else:
            parts = list(map(_without_wraps, atom.args))
            total += (math.prod(parts, start=expr(1)) if atom.op == "*" else sum(parts, expr(0))) * abs(k)
    return total
