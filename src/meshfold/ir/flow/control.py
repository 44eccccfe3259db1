"""Declarations, and the scopes that give a Program its shape: engines, loops and tests."""

from collections.abc import Iterable

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block, Operation, Region
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, region_def, traits_def
from xdsl.traits import NoTerminator

from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr import Expr, ExprLike, expr
from meshfold.ir.flow.attributes import BufferAttr, EngineAttr, HomeAttr, SemaphoreAttr
from meshfold.ir.flow.records import Buffer, Engine, PlacedTensor, Semaphore


class Statement(IRDLOperation):
    def _hold(self, body: Iterable[Operation] | None = None, **properties: Attribute) -> None:
        regions = [] if body is None else [Region(Block(body))]
        IRDLOperation.__init__(self, properties=properties, regions=regions)


@irdl_op_definition
class TensorOp(Statement):
    name = "flow.tensor"
    home = prop_def(HomeAttr)
    assembly_format = "$home attr-dict"

    def __init__(self, home: PlacedTensor) -> None:
        self._hold(home=HomeAttr(home))


@irdl_op_definition
class BufferOp(Statement):
    name = "flow.buffer"
    buffer = prop_def(BufferAttr)
    assembly_format = "$buffer attr-dict"

    def __init__(self, buffer: Buffer) -> None:
        self._hold(buffer=BufferAttr(buffer))


@irdl_op_definition
class SemaphoreOp(Statement):
    name = "flow.semaphore"
    semaphore = prop_def(SemaphoreAttr)
    assembly_format = "$semaphore attr-dict"

    def __init__(self, semaphore: Semaphore) -> None:
        self._hold(semaphore=SemaphoreAttr(semaphore))


class Scope(Statement):
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    @property
    def block(self) -> Block:
        return self.body.block


@irdl_op_definition
class EngineOp(Scope):
    name = "flow.engine"
    engine = prop_def(EngineAttr)
    assembly_format = "$engine $body attr-dict"

    def __init__(self, engine: Engine, body: Iterable[Operation]) -> None:
        self._hold(body, engine=EngineAttr(engine))


@irdl_op_definition
class ForOp(Scope):
    """Counts `variable` from 0 up to `count`. Until it is distributed, it stands for a kernel's loop."""

    name = "flow.for"
    variable = prop_def(StringAttr)
    count = prop_def(ExprAttr)
    assembly_format = "$variable `below` $count $body attr-dict"

    def __init__(self, variable: str, count: ExprLike, body: Iterable[Operation]) -> None:
        self._hold(body, variable=StringAttr(variable), count=ExprAttr(expr(count)))


@irdl_op_definition
class IfOp(Scope):
    name = "flow.if"
    condition = prop_def(ExprAttr)
    assembly_format = "$condition $body attr-dict"

    def __init__(self, condition: Expr, body: Iterable[Operation]) -> None:
        self._hold(body, condition=ExprAttr(condition))


def when(condition: Expr, *body: Operation) -> list[Operation]:
    """`body` under a condition, without the test if its outcome is known."""
    if condition.is_const or not body:
        return list(body) if condition.const else []
    return [IfOp(condition, body)]
