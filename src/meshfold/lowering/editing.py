"""Small tools that the passes over a Program share."""

from collections.abc import Iterable, Iterator

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.expr import ONE, Expr
from meshfold.ir.tile import detach_all

_ENGINE = "engine"
Work = flow.ComputeOp | flow.MaskOp | flow.PadOp


def on(level: str, engine: str, ops: Iterable[Operation]) -> list[Operation]:
    """Gives operations to an engine. Those that are given to none run on the cores' compute engine."""
    given = list(ops)
    for op in given:
        for inner in tile.walk(op):
            inner.attributes[_ENGINE] = StringAttr(f"{level}.{engine}")
    return given


def engine_of(op: Operation) -> str:
    """As `LEVEL.MOVER`, or nothing for the compute engine."""
    given = op.attributes.get(_ENGINE)
    return given.data if isinstance(given, StringAttr) else ""


def guard(op: Operation, condition: Expr) -> None:
    """Makes `op` run only if `condition` holds."""
    if condition.is_const and condition.const:
        return
    test = flow.IfOp(condition, [])
    Rewriter.insert_op(test, InsertPoint.before(op))
    test.block.add_ops(detach_all([op]))


def runs_once(op: Operation) -> bool:
    return isinstance(op, flow.ForOp) and op.count.data == ONE


def packed_by(op: Operation) -> str:
    """The buffer that an operation writes through the packer, if it does."""
    return op.target if isinstance(op, Work) and not op.is_scalar else ""


def loops_around(op: Operation) -> dict[str, flow.ForOp]:
    """By their variables, outermost first."""
    parent = op.parent_op()
    if parent is None:
        return {}
    outer = loops_around(parent)
    return outer | {parent.variable.data: parent} if isinstance(parent, flow.ForOp) else outer


def fetch_into(queue: str, read: flow.ReadOp) -> list[Operation]:
    """A mover's part in filling one slot, if it shares the block with no other."""
    return [flow.ReserveOp(queue), read, flow.AwaitOp("reads"), flow.PushOp(queue)]


def guarded_in(root: Operation) -> list[Operation]:
    """The work within it that runs or not as a whole."""
    found = (op for op in tile.walk(root) if isinstance(op, Work | flow.OverlapOp))
    return [op for op in found if not isinstance(op.parent_op(), flow.OverlapOp)]


def work_in(scope: flow.Scope) -> Iterator[Work]:
    for op in scope.block.ops:
        if isinstance(op, flow.Scope):
            yield from work_in(op)
        elif isinstance(op, Work):
            yield op
