"""The Program, its verifier, and the dialect's list of operations."""

from collections.abc import Container, Iterable

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Dialect, Operation
from xdsl.irdl import irdl_op_definition, prop_def

from meshfold.ir import tile
from meshfold.ir.flow.attributes import (
    BufferAttr,
    CountsAttr,
    EngineAttr,
    HomeAttr,
    OptionsAttr,
    PeersAttr,
    RunWalkAttr,
    SemaphoreAttr,
    SettingAttr,
    SlotAttr,
    SpanAttr,
    StepAttr,
    TileWalkAttr,
)
from meshfold.ir.flow.compute import (
    ComputeOp,
    ConfigureOp,
    FenceOp,
    InterleaveOp,
    MaskOp,
    OverlapOp,
    PackOp,
    PadOp,
    StepOp,
    UnpackOp,
)
from meshfold.ir.flow.control import BufferOp, EngineOp, ForOp, IfOp, Scope, SemaphoreOp, TensorOp
from meshfold.ir.flow.placeholders import LoadOp, MergeOp, SiteOp, SpreadOp, StoreOp
from meshfold.ir.flow.records import Buffer, Options, PlacedTensor, Semaphore, Slot
from meshfold.ir.flow.synchronization import AcquireOp, CountingOp, PopOp, PushOp, ReserveOp, SignalOp, WaitOp
from meshfold.ir.flow.transfers import AwaitOp, CollectOp, CopyInOp, CopyOutOp, ReadOp, SendOp, WriteOp


@irdl_op_definition
class Program(Scope):
    name = "flow.program"
    title = prop_def(StringAttr)
    options = prop_def(OptionsAttr)
    assembly_format = "$title $options $body attr-dict"

    def __init__(self, title: str, options: Options, body: Iterable[Operation]) -> None:
        self._hold(body, title=StringAttr(title), options=OptionsAttr(options))

    @property
    def homes(self) -> dict[str, PlacedTensor]:
        return {op.home.data.name: op.home.data for op in self.block.ops if isinstance(op, TensorOp)}

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {op.buffer.data.name: op.buffer.data for op in self.block.ops if isinstance(op, BufferOp)}

    @property
    def semaphores(self) -> dict[str, Semaphore]:
        declared = [op.semaphore.data for op in self.block.ops if isinstance(op, SemaphoreOp)]
        return {semaphore.name: semaphore for semaphore in declared}

    @property
    def engines(self) -> list[EngineOp]:
        return [op for op in self.block.ops if isinstance(op, EngineOp)]

    @property
    def statements(self) -> list[Operation]:
        return [op for op in self.block.ops if not isinstance(op, TensorOp | BufferOp | SemaphoreOp)]

    def declare(self, declaration: PlacedTensor | Buffer | Semaphore) -> None:
        """Adds a declaration. A buffer replaces the one of its name."""
        op: Operation
        match declaration:
            case PlacedTensor():
                op = TensorOp(declaration)
            case Semaphore():
                op = SemaphoreOp(declaration)
            case Buffer():
                for known in self.block.ops:
                    if isinstance(known, BufferOp) and known.buffer.data.name == declaration.name:
                        known.buffer = BufferAttr(declaration)
                        return
                op = BufferOp(declaration)
        self.block.insert_op_before(op, self.statements[0])

    def verify_(self) -> None:
        buffers, semaphores = self.buffers, self.semaphores
        for op in tile.walk(self.block):
            if isinstance(op, CountingOp | SignalOp | SiteOp):
                _check_declared(op, op.subject.data, semaphores if isinstance(op, AcquireOp | SignalOp) else buffers)
            for slot in slots_of(op):
                _check_declared(op, slot.buffer, buffers)
                if buffers[slot.buffer].queue != (slot.end in ("front", "back")):
                    raise tile.refuse(op, f"a slot of {slot.buffer} has an end exactly if that is a queue.")


def _check_declared(op: Operation, name: str, declared: Container[str]) -> None:
    if name not in declared:
        raise tile.refuse(op, f"{op.name} uses {name}, which is not declared.")


def slots_of(op: Operation) -> list[Slot]:
    return [held.data for held in op.properties.values() if type(held) is SlotAttr]


Flow = Dialect(
    "flow",
    [
        *(Program, TensorOp, BufferOp, SemaphoreOp, EngineOp, ForOp, IfOp),
        *(ReserveOp, PushOp, WaitOp, PopOp, AcquireOp, SignalOp, AwaitOp),
        *(ReadOp, WriteOp, CopyInOp, CopyOutOp, SendOp, CollectOp),
        *(ComputeOp, OverlapOp, InterleaveOp, UnpackOp, PackOp, StepOp, ConfigureOp, FenceOp, MaskOp, PadOp),
        *(LoadOp, StoreOp, MergeOp, SpreadOp),
    ],
    [
        *(OptionsAttr, HomeAttr, BufferAttr, SemaphoreAttr, SlotAttr, SpanAttr, PeersAttr),
        *(EngineAttr, CountsAttr, StepAttr, SettingAttr, TileWalkAttr, RunWalkAttr),
    ],
)
