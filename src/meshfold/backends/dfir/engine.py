"""What all units do alike: the loop nest, places in queues, and signals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import BoolAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from meshfold.backends.dfir import memory
from meshfold.backends.dfir.builder import Builder, remove_dead_code
from meshfold.backends.dfir.dialects import dataflow, uniform
from meshfold.backends.dfir.dialects.syntax import INDEX
from meshfold.backends.dfir.memory import Element
from meshfold.backends.dfir.units import Unit, Units
from meshfold.backends.dfir.vectors import Inexpressible, Vectors, in_memory
from meshfold.backends.interface import unexpected
from meshfold.ir import flow, tile
from meshfold.ir.expr import Expr, var
from meshfold.ir.flow import Slot
from meshfold.machine.machine import Machine

ELSEWHERE = "It still plans and runs. Do that step on the host, or emit --to c."


@dataclass(frozen=True)
class Schedule:
    """What the units of one launch share."""

    program: flow.Program
    machine: Machine
    units: Units
    symbols: Mapping[str, int]
    """The symbol for each tensor's address."""


class UnitWriter:
    """Writes the program that all units of one type run for one engine."""

    uses_memory = True

    def __init__(self, schedule: Schedule, op: flow.EngineOp, type: str) -> None:
        self.schedule, self.machine, self.units = schedule, schedule.machine, schedule.units
        self.op, self.engine, self.buffers = op, op.engine.data, schedule.program.buffers
        self.members = self.units.running(self.engine, type)
        self.signals = self.members == self.units.running(self.engine)
        """Whether these are the units that exchange the engine's signals."""
        self.block = Block(arg_types=[INDEX])
        self.block.args[0].name_hint = "unit"
        self.code = Builder(self.block, {})
        self.lanes = self.machine.tile[1]
        self.vectors = Vectors(self.code, self.lanes)

    def write(self) -> dataflow.ProgramUnitOp:
        for name in self.units.coordinates(self.members[0].path):
            self.bind(name, [self.units.coordinates(unit.path)[name] for unit in self.members])
        for name in self._places_moved(self.op):
            self.code.variables[name] = self.code.constant(0)
            self.code.extents[name] = self._slots_of(name)
        self._block(self.op.block)
        remove_dead_code(self.block)
        self.block.add_op(dataflow.ReturnOp())
        return dataflow.ProgramUnitOp(
            operands=[list(map(self.units.handle, self.members))], regions=[Region(self.block)]
        )

    def statement(self, op: Operation) -> None:
        raise unexpected(op, "the Dataflow IR back end")

    def bind(self, name: str, numbers: Sequence[int]) -> None:
        """Gives a variable its value on each member."""
        self.code.variables[name] = self._each(list(map(self.code.constant, numbers)), name.replace(".", "_"))
        self.code.extents[name] = max(numbers) + 1

    def own(self, relative: Callable[[Unit], Unit]) -> SSAValue:
        """The handle of a unit that depends on which member is running."""
        return self._relative(list(map(relative, self.members)))

    def _relative(self, relatives: Sequence[Unit]) -> SSAValue:
        """`relatives` has one for each member."""
        return self._each(list(map(self.units.handle, relatives)), relatives[0].type)

    def mapping(self, keys: Sequence[SSAValue], values: Sequence[SSAValue]) -> SSAValue:
        return self.code.pure(uniform.MappingOp(operands=[keys, values], result_types=[INDEX]))

    def _each(self, values: Sequence[SSAValue], hint: str) -> SSAValue:
        if len(set(values)) == 1:
            return values[0]
        table = self.mapping(list(map(self.units.handle, self.members)), values)
        return self.code.pure(uniform.QueryOp(operands=[table, self.block.args[0]], result_types=[INDEX]), hint)

    def element(self, slot: Slot, index: Sequence[Expr], holder: SSAValue | None = None, flat: bool = False) -> Element:
        """In the memory `holder`, if not in this unit's own. A `flat` slot has one dimension."""
        buffer = self.buffers[slot.buffer]
        dtype, size = in_memory(buffer.dtype), buffer.dtype.bits // 8
        if not size or buffer.address % size:
            raise Inexpressible(f"an address in {buffer.name} that is no multiple of the size of {dtype}")
        holder = holder or self.own(lambda unit: self.units.memory(buffer.level, unit))
        shape = (buffer.slots, buffer.slot_bytes // size) if flat else (buffer.slots, *buffer.shape)
        view = memory.view(self.code, holder, self.code.constant(buffer.address // size), shape, dtype, buffer.name)
        place = f"{slot.buffer}.{slot.end}"
        number = (slot.offset + (var(place) if place in self.code.variables else 0)) % buffer.slots
        return Element(view, dtype, (number, *index))

    def send_signal(self, unit: SSAValue) -> None:
        waits = {"wait_immediately_for_async_transfers": BoolAttr.from_bool(True)}
        self.code.add(dataflow.SyncSendOp(operands=[unit], attributes=waits))

    def receive_signal(self, unit: SSAValue) -> None:
        self.code.add(dataflow.SyncRecvOp(operands=[unit]))

    def beside(self, others: Sequence[Unit]) -> list[SSAValue]:
        """Those of `others` that are in, or around, the running member's instance."""
        near = [[other for other in others if unit.is_beside(other)] for unit in self.members]
        return [self._relative(relatives) for relatives in zip(*near, strict=True)]

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, flow.ForOp):
                with self.code.loop(op.variable.data, op.count.data, self._places_moved(op)):
                    self._block(op.block)
            elif isinstance(op, flow.IfOp):
                with self.code.when(op.condition.data, self._places_moved(op)):
                    self._block(op.block)
            elif isinstance(op, flow.ReserveOp | flow.PushOp | flow.WaitOp | flow.PopOp):
                self._queue(op)
            else:
                try:
                    self.statement(op)
                except Inexpressible as missing:
                    raise tile.refuse(op, f"Dataflow IR cannot express {missing}. {ELSEWHERE}") from None

    def _queue(self, op: flow.CountingOp) -> None:
        """The signals that `order-signals` added are queues of empty blocks. Other queues never block."""
        for place in self._places_moved(op):
            self.code.variables[place] = self.code.index((var(place) + op.count.data) % self._slots_of(place))
        queue = op.subject.data
        if not self.signals or self.buffers[queue].nbytes or not isinstance(op, flow.PushOp | flow.WaitOp):
            return
        for unit in self.beside(self.units.running(self._other_end(queue))):
            if isinstance(op, flow.PushOp):
                self.send_signal(unit)
            else:
                self.receive_signal(unit)

    def _other_end(self, queue: str) -> flow.Engine:
        (other,) = (
            engine
            for engine in self.schedule.program.engines
            if engine is not self.op and any(use.subject.data == queue for use in tile.find(engine, flow.CountingOp))
        )
        return other.engine.data

    def _places_moved(self, root: Operation) -> list[str]:
        """Of the variables that say which slot is at each end of a queue, those that change within `root`."""
        places = set()
        for op in root.walk() if self.uses_memory else ():
            if isinstance(op, flow.PushOp | flow.PopOp):
                buffer, count = self.buffers[op.subject.data], op.count.data
                goes_right_round = count.is_const and count.const % buffer.slots == 0
                if buffer.nbytes and not goes_right_round:
                    places.add(f"{buffer.name}.{'back' if isinstance(op, flow.PushOp) else 'front'}")
        return sorted(places)

    def _slots_of(self, place: str) -> int:
        return self.buffers[place.rpartition(".")[0]].slots
