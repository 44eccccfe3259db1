"""The three units of a datapath: one streams vectors from memory, one computes, and one stores the results.

All three run the same loops, and each keeps its own part of the work in them, so a vector is None wherever it is
another unit's. A machine may give two or all of the parts to one unit.
"""

from collections.abc import Mapping

from xdsl.ir import SSAValue

from meshfold.backends.dfir import memory
from meshfold.backends.dfir.dialects import dataflow
from meshfold.backends.dfir.engine import Schedule, UnitWriter
from meshfold.backends.dfir.units import Unit
from meshfold.backends.dfir.vectors import Vector, in_memory, vector_type
from meshfold.dtypes import DType
from meshfold.ir import flow
from meshfold.ir.expr import Expr
from meshfold.ir.flow import Slot

Position = Mapping[str, Expr]
"""Where a vector starts along each axis, counted from the start of the block."""
_LOADED = "loaded.vector"


class StreamWriter(UnitWriter):
    def __init__(self, schedule: Schedule, op: flow.EngineOp, type: str) -> None:
        super().__init__(schedule, op, type)
        self.type = type
        self.loader, self.computer, self.storer = self.machine.core.datapath.units
        self.computes = type == self.computer
        self.uses_memory = type in (self.loader, self.storer)

    def operand(self, slot: Slot, at: Position, along: str) -> Vector | None:
        """A vector along one axis. If the slot lacks that axis, one element is repeated."""
        dtype = self.buffers[slot.buffer].dtype
        loaded = self._load(slot, at, along) if self.type == self.loader else None
        value = self._pass_on(loaded, in_memory(dtype), self.loader, self.computer)
        return self.vectors.cast(Vector(value, in_memory(dtype)), dtype) if value and self.computes else None

    def store(self, result: Vector | None, slot: Slot, at: Position) -> None:
        buffer = self.buffers[slot.buffer]
        dtype = in_memory(buffer.dtype)
        rounded = self.vectors.cast(self.vectors.cast(result, buffer.dtype), dtype).value if result else None
        value = self._pass_on(rounded, dtype, self.computer, self.storer)
        if value and self.type == self.storer:
            memory.store(self.code, value, self.element(slot, [at[axis] for axis in buffer.layout]), self.lanes)

    def hold_stores(self) -> None:
        """Keeps the storer behind the loader, where no operand does."""
        if self.loader != self.storer:
            self._signal(self.loader, self.storer, range(1))

    def finish_stores(self) -> None:
        """No corelet loads again until all have stored."""
        nearest = 1 if self.storer == self.loader else 0  # A unit need not signal to itself.
        self._signal(self.storer, self.loader, range(nearest, self.engine.datapaths))

    def _load(self, slot: Slot, at: Position, along: str) -> SSAValue:
        code, buffer = self.code, self.buffers[slot.buffer]
        first = self.element(slot, [at[axis] for axis in buffer.layout])
        if along not in buffer.axes:
            return self.vectors.shuffle(memory.load(code, first, 1), first.dtype, [0], self.lanes)
        dimension = buffer.layout.index(along) - len(buffer.layout)
        whole, rest = divmod(buffer.shape[dimension], self.lanes)
        if not rest:
            return memory.load(code, first, self.lanes, dimension)
        # Only a buffer's rows are padded, so the last vector down any other dimension is short.
        code.variables[_LOADED] = self.vectors.constant(0, first.dtype).value
        with code.when(at[along] < whole * self.lanes, [_LOADED]):
            code.variables[_LOADED] = memory.load(code, first, self.lanes, dimension)
        with code.when(at[along] >= whole * self.lanes, [_LOADED]):
            picks = [min(lane, rest - 1) for lane in range(self.lanes)]
            short = memory.load(code, first, rest, dimension)
            code.variables[_LOADED] = self.vectors.shuffle(short, first.dtype, picks, 1)
        return code.variables[_LOADED]

    def _pass_on(self, value: SSAValue | None, dtype: DType, sender: str, receiver: str) -> SSAValue | None:
        if self.type == sender != receiver:
            self.code.add(dataflow.SendOp(operands=[self._partner(receiver), value]))
        if self.type == receiver != sender:
            kind = vector_type(dtype, self.lanes)
            return self.code.add(dataflow.ReceiveOp(operands=[self._partner(sender)], result_types=[kind])).vector
        return value

    def _signal(self, sender: str, receiver: str, shifts: range) -> None:
        """To the corelets that are each of `shifts` places on, and from those."""
        for shift in shifts if self.type == sender else ():
            self.send_signal(self._partner(receiver, shift))
        for shift in shifts if self.type == receiver else ():
            self.receive_signal(self._partner(sender, shift))

    def _partner(self, type: str, shift: int = 0) -> SSAValue:
        """A unit of the running one's corelet, or of the corelet `shift` places on."""

        def partner(unit: Unit) -> Unit:
            corelet = None if unit.corelet is None else (unit.corelet + shift) % self.engine.datapaths
            return Unit(type, unit.path, corelet)

        return self.own(partner)
