"""The operations that start to move a block, and the one that waits for them."""

from typing import ClassVar

from xdsl.dialects.builtin import StringAttr
from xdsl.irdl import AnyOf, BaseAttr, irdl_op_definition, opt_prop_def, prop_def

from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.flow.attributes import PeersAttr, RunWalkAttr, SlotAttr, SpanAttr, TileWalkAttr
from meshfold.ir.flow.control import Statement
from meshfold.ir.flow.records import Peers, Slot, Span
from meshfold.ir.walks import TileWalk, Walk


class TensorTransferOp(Statement):
    """It converts between the tensor's type and the slot's. `legalize-transfers` says `how` a mover walks it."""

    slot = prop_def(SlotAttr)
    access = prop_def(AccessAttr)
    span = prop_def(SpanAttr)
    how = opt_prop_def(AnyOf[TileWalkAttr | RunWalkAttr]((BaseAttr(TileWalkAttr), BaseAttr(RunWalkAttr))))
    assembly_format: ClassVar[str] = "$slot $access `over` $span (`by` $how^)? attr-dict"

    def __init__(self, slot: Slot, access: Access, span: Span) -> None:
        self._hold(slot=SlotAttr(slot), access=AccessAttr(access), span=SpanAttr(span))

    def go_by(self, walk: Walk) -> None:
        self.how = TileWalkAttr(walk) if isinstance(walk, TileWalk) else RunWalkAttr(walk)


@irdl_op_definition
class ReadOp(TensorTransferOp):
    """Starts to bring a block from its tensor. The slot's other lanes become undefined."""

    name = "flow.read"


@irdl_op_definition
class WriteOp(TensorTransferOp):
    """Starts to write a block to its tensor."""

    name = "flow.write"


class StagedTransferOp(Statement):
    slot = prop_def(SlotAttr)
    outer = prop_def(SlotAttr)
    span = prop_def(SpanAttr)
    assembly_format: ClassVar[str] = "$slot $outer `over` $span attr-dict"

    def __init__(self, slot: Slot, outer: Slot, span: Span) -> None:
        self._hold(slot=SlotAttr(slot), outer=SlotAttr(outer), span=SpanAttr(span))


@irdl_op_definition
class CopyInOp(StagedTransferOp):
    """A read from a buffer of an enclosing level. The span's origins count from that buffer's start."""

    name = "flow.copy_in"


@irdl_op_definition
class CopyOutOp(StagedTransferOp):
    """A write to a buffer of an enclosing level."""

    name = "flow.copy_out"


class PeerTransferOp(Statement):
    """The remote slot is the one at the address that it has on this instance."""

    source = prop_def(SlotAttr)
    target = prop_def(SlotAttr)
    peers = prop_def(PeersAttr)
    assembly_format: ClassVar[str] = "$source `to` $target `with` $peers attr-dict"

    def __init__(self, source: Slot, target: Slot, peers: Peers) -> None:
        self._hold(source=SlotAttr(source), target=SlotAttr(target), peers=PeersAttr(peers))


@irdl_op_definition
class SendOp(PeerTransferOp):
    """Starts to copy a whole slot to each peer's `target`, as a multicast if there are several."""

    name = "flow.send"


@irdl_op_definition
class CollectOp(PeerTransferOp):
    """Starts a read of the sum of the peers' `source` slots, which the network adds on the way."""

    name = "flow.collect"


@irdl_op_definition
class AwaitOp(Statement):
    """Blocks until this engine's `reads` have landed, `writes` are acknowledged, or `sends` have left.

    `earlier` are all its reads but the latest `flow.read`.
    """

    name = "flow.await"
    transfers = prop_def(StringAttr)
    assembly_format = "$transfers attr-dict"

    def __init__(self, transfers: str) -> None:
        self._hold(transfers=StringAttr(transfers))
