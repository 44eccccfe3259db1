"""Operations that mark where data is needed or complete, until a pass puts transfers in their place."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation
from xdsl.irdl import irdl_op_definition, prop_def

from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, NamesAttr
from meshfold.ir.flow.control import Scope, Statement


class SiteOp(Statement):
    """Where the kernel had an access. `insert-transfers` decides where its block really moves."""

    subject = prop_def(StringAttr)
    access = prop_def(AccessAttr)
    assembly_format: ClassVar[str] = "$subject $access attr-dict"

    def __init__(self, subject: str, access: Access) -> None:
        self._hold(subject=StringAttr(subject), access=AccessAttr(access))


@irdl_op_definition
class LoadOp(SiteOp):
    """From here on, a block is needed at the front of the queue `subject`."""

    name = "flow.load"


@irdl_op_definition
class StoreOp(SiteOp):
    """The block at the back of the queue `subject` is complete."""

    name = "flow.store"


class ExchangeOp(Scope):
    """Between the cores that split `axis`. What one sends from `partial`, another finds in `received`."""

    axis = prop_def(StringAttr)
    partial = prop_def(NamesAttr)
    received = prop_def(NamesAttr)
    assembly_format = "$axis $partial `from` $received $body attr-dict"

    def __init__(self, axis: str, partial: Sequence[str], received: Sequence[str], body: Iterable[Operation]) -> None:
        queues = {"partial": NamesAttr(tuple(partial)), "received": NamesAttr(tuple(received))}
        self._hold(body, axis=StringAttr(axis), **queues)


@irdl_op_definition
class MergeOp(ExchangeOp):
    """Gathers the `partial` results on one core. `body` merges in one set of `received`."""

    name = "flow.merge"


@irdl_op_definition
class SpreadOp(ExchangeOp):
    """Gives that core's merged results to the others, where `body` takes them out of `received`."""

    name = "flow.spread"
