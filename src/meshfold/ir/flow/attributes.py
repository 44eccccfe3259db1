"""An attribute for each kind of record, by which an operation holds it and the text names it."""

from xdsl.irdl import irdl_attr_definition

from meshfold.ir.attributes import RecordAttr
from meshfold.ir.flow.records import Buffer, Engine, Options, Peers, PlacedTensor, Semaphore, Slot, Span
from meshfold.ir.steps import Setting, Step
from meshfold.ir.walks import RunWalk, TileWalk


@irdl_attr_definition
class OptionsAttr(RecordAttr[Options]):
    name = "flow.options"


@irdl_attr_definition
class HomeAttr(RecordAttr[PlacedTensor]):
    name = "flow.home"


@irdl_attr_definition
class BufferAttr(RecordAttr[Buffer]):
    name = "flow.storage"


@irdl_attr_definition
class SemaphoreAttr(RecordAttr[Semaphore]):
    name = "flow.counter"


@irdl_attr_definition
class SlotAttr(RecordAttr[Slot]):
    name = "flow.slot"


@irdl_attr_definition
class SpanAttr(RecordAttr[Span]):
    name = "flow.span"


@irdl_attr_definition
class PeersAttr(RecordAttr[Peers]):
    name = "flow.peers"


@irdl_attr_definition
class EngineAttr(RecordAttr[Engine]):
    name = "flow.runner"


@irdl_attr_definition
class CountsAttr(RecordAttr[tuple[int, ...]]):
    name = "flow.counts"


@irdl_attr_definition
class StepAttr(RecordAttr[Step]):
    name = "flow.instruction"


@irdl_attr_definition
class SettingAttr(RecordAttr[Setting]):
    name = "flow.setting"


@irdl_attr_definition
class TileWalkAttr(RecordAttr[TileWalk]):
    name = "flow.tiles"


@irdl_attr_definition
class RunWalkAttr(RecordAttr[RunWalk]):
    name = "flow.runs"
