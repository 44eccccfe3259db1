"""Ways to find and change the operations and expressions within a Kernel or a Program."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, ExprAttr, RecordAttr, like
from meshfold.ir.expr import Expr
from meshfold.ir.tile.operations import ForOp, ValueOp

Kind = TypeVar("Kind")
Held = TypeVar("Held")


def walk(root: Operation | Block) -> list[Operation]:
    """What `root.walk()` yields. That passes each operation up through three generators a level, and is slow."""
    found: list[Operation] = []

    def visit(op: Operation) -> None:
        found.append(op)
        for region in op.regions:
            inner = region.first_block and region.first_block.first_op  # Our regions have one block.
            while inner:
                visit(inner)
                inner = inner.next_op

    for op in root.ops if isinstance(root, Block) else [root]:
        visit(op)
    return found


def find(root: Operation | Block, kind: type[Kind]) -> Iterator[Kind]:
    """The operations of one kind within `root`, in order. They may be changed along the way."""
    return (op for op in walk(root) if isinstance(op, kind))


def detach_all(ops: Iterable[Operation]) -> list[Operation]:
    taken = list(ops)
    for op in taken:
        assert op.parent
        op.parent.detach_op(op)
    return taken


def loops_around(op: Operation) -> list[ForOp]:
    """Outermost first."""
    parent = op.parent_op()
    if parent is None:
        return []
    return [*loops_around(parent), parent] if isinstance(parent, ForOp) else loops_around(parent)


def expressions_in(root: Operation | Block) -> Iterator[Expr]:
    for held in (each for op in walk(root) for each in op.properties.values()):
        if isinstance(held, ExprAttr):
            yield held.data
        elif isinstance(held, AccessAttr):
            yield from (*held.data.index, held.data.valid)


def replace_held(root: Operation | Block, kind: type[RecordAttr[Held]], changed: Callable[[Held], Held]) -> None:
    """In place: what each attribute of one kind holds."""
    for op in walk(root):
        for key, held in op.properties.items():
            if type(held) is kind:
                op.properties[key] = kind(changed(held.data))


def rewrite(root: Operation | Block, value: Callable[[Expr], Expr], access: Callable[[Access], Access]) -> None:
    """In place: every expression, those of accesses too, and then every access."""
    replace_held(root, ExprAttr, value)
    replace_held(root, AccessAttr, lambda each: access(each.with_expressions(value)))


def insert_before(user: Operation, op: ValueOp) -> SSAValue:
    """Puts `op` before `user`, at its source line, and gives its result."""
    Rewriter.insert_op(like(user, op), InsertPoint.before(user))
    return op.result


def sources_within(loop: Operation, value: SSAValue) -> set[SSAValue]:
    """The value, and all that the loop computes it from."""
    sources, pending = set[SSAValue](), [value]
    while pending:
        each = pending.pop()
        sources.add(each)
        if isinstance(each.owner, Operation) and loop.is_ancestor(each.owner):
            pending += {operand for op in each.owner.walk() for operand in op.operands} - sources
    return sources


def tables_in(root: Operation | Block) -> frozenset[str]:
    return frozenset().union(*(each.tables for each in expressions_in(root)))
