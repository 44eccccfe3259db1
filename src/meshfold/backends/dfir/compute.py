"""Compute operations as loops over vectors. A core's corelets divide each block, and meet before the next."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from meshfold.backends.dfir import memory
from meshfold.backends.dfir.engine import Schedule
from meshfold.backends.dfir.memory import Element
from meshfold.backends.dfir.streams import Position, StreamWriter
from meshfold.backends.dfir.vectors import LANE, Inexpressible, Vector, accumulator
from meshfold.backends.interface import unexpected
from meshfold.dtypes import DType
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, TRUE, Expr, all_of, ceil_div, maximum, minimum, var
from meshfold.ir.flow import Slot
from meshfold.ir.functions import identity
from meshfold.lowering.subblocks import divided_dimension, edges_of


class _Stretch(NamedTuple):
    start: Expr
    size: Expr

    @property
    def end(self) -> Expr:
        return self.start + self.size


Part = list[_Stretch]
"""What one corelet computes, along each dimension of a result."""
_CORELET, _TOTAL = "corelet.number", "running.total"


class ComputeWriter(StreamWriter):
    def __init__(self, schedule: Schedule, op: flow.EngineOp, type: str) -> None:
        super().__init__(schedule, op, type)
        self.bind(_CORELET, [unit.corelet or 0 for unit in self.members])
        self.code.extents[LANE] = self.lanes
        self.span: dict[str, flow.Extent] = {}
        self.layout: tuple[str, ...] = ()
        """The current operation's span, and its result's layout. Vectors run along the last axis of that."""

    def statement(self, op: Operation) -> None:
        if not isinstance(op, flow.ComputeOp | flow.MaskOp | flow.PadOp):
            super().statement(op)
            return
        self.span = {UNIT: flow.Extent(UNIT, FALSE, TRUE)} | {extent.axis: extent for extent in op.span.data}
        self.layout = self.buffers[_target_of(op).buffer].layout
        with self.code.when(all_of(extent.size > 0 for extent in op.span.data)):
            if isinstance(op, flow.ComputeOp):
                self._group(op)
            else:
                self._fill(op)
            self.finish_stores()

    def _group(self, op: flow.ComputeOp) -> None:
        if not any(tile.find(op, flow.UnpackOp)):
            self.hold_stores()
        if isinstance(op.contraction, tile.DotOp):
            self._product(op, op.contraction)
            return
        with self._each_vector(self._own_part(op)) as at:
            self._finish(op, at, self._reduction(op.contraction, at) if op.contraction else None)

    def _finish(self, op: flow.ComputeOp, at: Position, contracted: Vector | None) -> None:
        """Evaluates a group's tree for one vector, given the value of its dot or reduction."""
        values: dict[SSAValue, Vector | None] = {}
        for step in op.body.ops:
            if isinstance(step, tile.DotOp | tile.ReduceOp):
                values[step.result] = contracted and self.vectors.cast(contracted, tile.dtype_of(step.result))
            elif isinstance(step, flow.UnpackOp):
                if not (op.contraction and step.result in op.contraction.operands):
                    values[step.result] = self._operand(step.slot.data, at)
            elif step is not op.pack and self.computes:
                values[step.results[0]] = self._value(step, [values[each] for each in step.operands], at)
        result, target = values.get(op.pack.value), op.pack.slot.data
        if op.pack.accumulate.data != FALSE:
            dtype = accumulator(self.buffers[target.buffer].dtype)
            carried = self._start_total(result and self.vectors.cast(result, dtype))
            with self.code.when(op.pack.accumulate.data, carried):
                self._add_to_total("add", dtype, self._operand(target, at))
            result = self._total(dtype)
        self.store(result, target, at)

    def _value(self, op: Operation, operands: Sequence[Vector | None], at: Position) -> Vector:
        dtype = tile.dtype_of(op.results[0])
        match op:
            case tile.ConstantOp():
                return self.vectors.constant(op.value.data, dtype)
            case tile.IndexOp():
                return self.vectors.cast(self._of_position(op.index.data, at), dtype)
            case tile.MapOp():
                return self.vectors.apply(op.function.data, list(filter(None, operands)), dtype)
        raise unexpected(op, "the Dataflow IR back end")

    def _reduction(self, op: tile.ReduceOp, at: Position) -> Vector | None:
        """Lanes that are reduced together are combined last, once for each result."""
        source, function, dtype = _slot_of(op.value), op.combine.data, accumulator(tile.dtype_of(op.result))
        along = self.buffers[source.buffer].layout[-1]
        across_lanes = along in op.over.data and self.layout[-1] == UNIT
        carried = self._start_total(self.vectors.constant(identity(function, dtype), dtype) if self.computes else None)
        by_vectors = along if across_lanes else ""
        with self._each_term(op.over.data, by_vectors, carried) as term:
            self._add_to_total(function, dtype, self._operand(source, {**at, **term}, by_vectors))
        total = self._total(dtype)
        return self.vectors.across_lanes(function, total) if total and across_lanes else total

    def _product(self, op: flow.ComputeOp, dot: tile.DotOp) -> None:
        """A sub-block of sums stays in the registers while both operands stream past."""
        code, dtype, part = self.code, accumulator(tile.dtype_of(dot.result)), self._own_part(op)
        height, width = (count * edge for count, edge in zip(op.subblock.data, self.machine.matrix.shape, strict=False))
        (rows, columns), (left, right) = self.layout[-2:], map(_slot_of, (dot.lhs, dot.rhs))
        sums = self._registers(height, width, dtype)
        with self._each_vector(part, height, width) as corner:
            down = minimum(height, part[-2].end - corner[rows])
            across = ceil_div(minimum(width, part[-1].end - corner[columns]), self.lanes)

            def place(row: Expr, vector: Expr) -> tuple[Position, Element]:
                at = {**corner, rows: corner[rows] + row, columns: corner[columns] + vector * self.lanes}
                return at, Element(sums, dtype, (row, vector * self.lanes))

            if self.computes:
                with code.loop("sum.row", down) as row, code.loop("sum.vector", across) as vector:
                    memory.store(code, self.vectors.constant(0, dtype).value, place(row, vector)[1], self.lanes)
            is_shared = rows not in self.buffers[right.buffer].axes
            with self._each_term(dot.over.data) as term, code.loop("sum.vector", across) as vector:
                rhs = self._operand(right, {**place(FALSE, vector)[0], **term}) if is_shared else None
                with code.loop("sum.row", down) as row:
                    at, held = place(row, vector)
                    rhs = rhs if is_shared else self._operand(right, {**at, **term})
                    lhs = self._operand(left, {**at, **term})
                    if lhs and rhs:
                        total = self.vectors.multiply_add(lhs, rhs, Vector(memory.load(code, held, self.lanes), dtype))
                        memory.store(code, total.value, held, self.lanes)
            with code.loop("sum.row", down) as row, code.loop("sum.vector", across) as vector:
                at, held = place(row, vector)
                self._finish(op, at, Vector(memory.load(code, held, self.lanes), dtype) if self.computes else None)

    def _registers(self, height: int, width: int, dtype: DType) -> SSAValue:
        datapath = self.machine.core.datapath
        if dtype.nbytes(height * width) > datapath.registers:
            raise Inexpressible(f"{height}x{width} sums of {dtype} in {datapath.registers:,} bytes of registers")
        file = self.own(lambda unit: unit._replace(type=datapath.register_file.lower()))
        return memory.view(self.code, file, self.code.constant(0), (height, width), dtype, "sums")

    def _fill(self, op: flow.MaskOp | flow.PadOp) -> None:
        columns, part = self.span[self.layout[-1]], self._own_part(op)
        if isinstance(op, flow.PadOp):
            if op.axis.data != columns.axis:
                return  # Only rows are padded to whole vectors.
            ragged = columns.size % self.lanes
            part[-1] = _Stretch(columns.size - ragged, ragged)
            keep = var(columns.axis) < columns.origin + columns.size
        else:
            keep = op.keep.data
        with self._each_vector(part) as at:
            vector = self._operand(op.slot.data, at)
            if vector:
                fill = self.vectors.constant(op.fill.data, vector.dtype)
                vector = self.vectors.apply("select", [self._of_position(keep, at), vector, fill], vector.dtype)
            self.store(vector, op.slot.data, at)

    def _own_part(self, op: flow.ComputeOp | flow.MaskOp | flow.PadOp) -> Part:
        part = [_Stretch(FALSE, self.span[axis].size) for axis in self.layout]
        if isinstance(op, flow.PadOp):  # The first corelet pads it all.
            return [_Stretch(FALSE, part[0].size * var(_CORELET).equals(0)), *part[1:]]
        target = self.buffers[_target_of(op).buffer]
        edges = edges_of(op, target, self.machine)
        divided = divided_dimension(target.shape, edges).index(TRUE)
        size = part[divided].size
        share = ceil_div(ceil_div(size, edges[divided]), self.engine.datapaths) * edges[divided]
        if self.engine.datapaths > 1:
            start = var(_CORELET) * share
            part[divided] = _Stretch(start, maximum(minimum(share, size - start), 0))
        return part

    @contextmanager
    def _each_vector(self, part: Part, height: int = 1, width: int = 0) -> Iterator[Position]:
        """Or each sub-block of a given size."""
        steps = (*[1] * (len(part) - 2), height, width or self.lanes)
        with ExitStack() as loops:
            at = {}
            for number, (axis, (start, size), step) in enumerate(zip(self.layout, part, steps, strict=True)):
                name = f"{axis}.at" if axis != UNIT else f"unit{number}.at"
                at[axis] = start + loops.enter_context(self.code.loop(name, ceil_div(size, step))) * step
            yield at | {UNIT: FALSE}

    @contextmanager
    def _each_term(self, over: Sequence[str], by_vectors: str = "", carrying: Sequence[str] = ()) -> Iterator[Position]:
        with ExitStack() as loops:
            at = {}
            for axis in over:
                step = self.lanes if axis == by_vectors else 1
                count = ceil_div(self.span[axis].size, step)
                at[axis] = loops.enter_context(self.code.loop(f"{axis}.at", count, carrying)) * step
            yield at

    def _start_total(self, first: Vector | None) -> list[str]:
        """Gives the variables that loops must then carry."""
        if not first:
            return []
        self.code.variables[_TOTAL] = first.value
        return [_TOTAL]

    def _total(self, dtype: DType) -> Vector | None:
        return Vector(self.code.variables[_TOTAL], dtype) if self.computes else None

    def _add_to_total(self, function: str, dtype: DType, term: Vector | None) -> None:
        total = self._total(dtype)
        if term and total:
            self.code.variables[_TOTAL] = self.vectors.combine(function, total, term).value

    def _of_position(self, value: Expr, at: Position) -> Vector:
        lanes = {axis: self.span[axis].origin + offset for axis, offset in at.items()}
        lanes[self.layout[-1]] += var(LANE)
        return self.vectors.of_position(value.substitute(lanes))

    def _operand(self, slot: Slot, at: Position, along: str = "") -> Vector | None:
        return self.operand(slot, at, along or self.layout[-1])


def _target_of(op: flow.ComputeOp | flow.MaskOp | flow.PadOp) -> Slot:
    return op.pack.slot.data if isinstance(op, flow.ComputeOp) else op.slot.data


def _slot_of(operand: SSAValue) -> Slot:
    assert isinstance(operand.owner, flow.UnpackOp)
    return operand.owner.slot.data
