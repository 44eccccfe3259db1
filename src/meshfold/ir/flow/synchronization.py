"""The operations by which engines wait for each other: on queues within an instance, and semaphores between them."""

from typing import ClassVar

from xdsl.dialects.builtin import StringAttr
from xdsl.irdl import irdl_op_definition, prop_def

from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr import ExprLike, expr
from meshfold.ir.flow.attributes import PeersAttr
from meshfold.ir.flow.control import Statement
from meshfold.ir.flow.records import Peers


class CountingOp(Statement):
    """An operation on `count` slots of a queue, or on a semaphore."""

    subject = prop_def(StringAttr)
    count = prop_def(ExprAttr)
    assembly_format: ClassVar[str] = "$subject $count attr-dict"

    def __init__(self, subject: str, count: ExprLike = 1) -> None:
        self._hold(subject=StringAttr(subject), count=ExprAttr(expr(count)))


@irdl_op_definition
class ReserveOp(CountingOp):
    """Blocks until `count` slots at the back are free. Reserving twice claims no more than once."""

    name = "flow.reserve"


@irdl_op_definition
class PushOp(CountingOp):
    name = "flow.push"


@irdl_op_definition
class WaitOp(CountingOp):
    """Blocks until `count` slots at the front are ready."""

    name = "flow.wait"


@irdl_op_definition
class PopOp(CountingOp):
    name = "flow.pop"


@irdl_op_definition
class AcquireOp(CountingOp):
    """Blocks until a semaphore reaches `count`, then takes that much from it: one signal from each of `peers`."""

    name = "flow.acquire"
    peers = prop_def(PeersAttr)
    assembly_format = "$subject $count `from` $peers attr-dict"

    def __init__(self, subject: str, peers: Peers, count: ExprLike = 1) -> None:
        self._hold(subject=StringAttr(subject), count=ExprAttr(expr(count)), peers=PeersAttr(peers))


@irdl_op_definition
class SignalOp(Statement):
    """Adds 1 to each peer's semaphore, arriving behind all the sends that this engine has awaited."""

    name = "flow.signal"
    subject = prop_def(StringAttr)
    peers = prop_def(PeersAttr)
    assembly_format = "$subject `of` $peers attr-dict"

    def __init__(self, subject: str, peers: Peers) -> None:
        self._hold(subject=StringAttr(subject), peers=PeersAttr(peers))
