"""Where the unpacker finds a slot's tiles, and the part of the compute kernel's writer that knows."""

from collections.abc import Mapping

from xdsl.ir import Operation

from meshfold.backends.metalium.engine import EngineWriter
from meshfold.backends.metalium.resources import Resources, slot_tiles, tile_index
from meshfold.ir import flow
from meshfold.ir.expr import FALSE, Expr, expr, var
from meshfold.ir.flow import Buffer, Slot
from meshfold.ir.ranges import bounds
from meshfold.plan.problem import Problem

_SlotUser = flow.UnpackOp | flow.FillOp | flow.PackOp


class UnpackingWriter(EngineWriter):
    """Scratch buffers are circular buffers that are never pushed, so that their tiles keep their indices."""

    def __init__(self, engine: flow.EngineOp, resources: Resources, problem: Problem) -> None:
        super().__init__(engine, resources, problem)
        users = (op for op in engine.walk() if isinstance(op, _SlotUser))
        self.cursors = {self.buffers[op.slot.data.buffer].base for op in users if self._needs_cursor(op)}
        """The queues for which the kernel counts its place in the ring."""

    def body(self) -> None:
        for name in sorted(self.cursors):
            identifier = self.code.name(f"{name}.slot")
            self.declarations[identifier] = f"int32_t {identifier} = 0;"
            self.code.extents[f"{name}.slot"] = self.buffers[name].slots
        super().body()

    def statement(self, op: Operation) -> None:
        super().statement(op)
        if isinstance(op, flow.PushOp | flow.PopOp) and op.subject.data in self.cursors:
            cursor = var(f"{op.subject.data}.slot")
            following = (cursor + op.count.data) % self.buffers[op.subject.data].slots
            self.code.line(f"{self.code.text(cursor)} = {self.code.text(following)};")

    def unpack_index(self, slot: Slot, position: Mapping[str, Expr]) -> Expr:
        """Counts from the unpacker's pointer, which follows the front of an input and stays put otherwise."""
        buffer = self.buffers[slot.buffer]
        cursor = self._cursor(buffer)
        place = (cursor + slot.offset) % buffer.slots if buffer.base in self.cursors else slot.offset
        return (place - cursor if slot.end == "front" else place) * slot_tiles(buffer) + tile_index(buffer, position)

    def pack_index(self, slot: Slot, position: Mapping[str, Expr]) -> Expr:
        """Counts from the packer's pointer, which follows the back of an output and stays put otherwise."""
        buffer = self.buffers[slot.buffer]
        cursor = self._cursor(buffer)
        place = (cursor + slot.offset) % buffer.slots if slot.end == "front" else expr(0)
        return place * slot_tiles(buffer) + tile_index(buffer, position)

    def front_of(self, queue: str) -> str:
        """The unpacker tells the other two threads."""
        return f"get_tile_address({self.cb(queue)}, 0)"

    def _cursor(self, buffer: Buffer) -> Expr:
        return var(f"{buffer.base}.slot") if buffer.base in self.cursors else expr(0)

    def _needs_cursor(self, op: _SlotUser) -> bool:
        """Whether the unpacker's own pointer is not enough to find the slot."""
        group = op.parent_op()
        if isinstance(op, flow.PackOp) and not (isinstance(group, flow.ComputeOp) and group.is_scalar):
            return False  # The packer stores it.
        slot = op.slot.data
        buffer = self.buffers[slot.buffer]
        if slot.end == "back" or isinstance(op, flow.FillOp):
            return buffer.slots > 1
        # Pops of one size leave at least so many slots between the front and the ring's end.
        stride = self.stride(buffer.base, flow.PopOp)
        return slot.offset != FALSE and stride < buffer.slots and self._greatest_at(op, slot.offset) >= stride

    def _greatest_at(self, op: Operation, value: Expr) -> int:
        """Over all the steps of the loops around `op`."""
        extents, parent = dict(self.code.extents), op.parent_op()
        while parent:
            if isinstance(parent, flow.ForOp):
                extents[parent.variable.data] = bounds(parent.count.data, self.code.extents)[1]
            parent = parent.parent_op()
        return bounds(value, extents)[1]
