"""Ways to find and change the operations and expressions within a Kernel or a Program."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from xdsl.ir import Block, Operation, SSAValue

from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, ExprAttr
from meshfold.ir.expr import Expr
from meshfold.ir.tile.operations import ForOp

Kind = TypeVar("Kind")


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


def rewrite(root: Operation | Block, value: Callable[[Expr], Expr], access: Callable[[Access], Access]) -> None:
    """In place: every expression, those of accesses too, and then every access."""
    for op in walk(root):
        for key, held in op.properties.items():
            if isinstance(held, ExprAttr):
                op.properties[key] = ExprAttr(value(held.data))
            elif isinstance(held, AccessAttr):
                index, valid = tuple(map(value, held.data.index)), value(held.data.valid)
                op.properties[key] = AccessAttr(access(replace(held.data, index=index, valid=valid)))


def sources_within(loop: Operation, value: SSAValue) -> set[SSAValue]:
    """The value, and all that the loop computes it from."""
    sources, pending = set[SSAValue](), [value]
    while pending:
        sources.add(each := pending.pop())
        if isinstance(each.owner, Operation) and loop.is_ancestor(each.owner):
            pending += {operand for op in each.owner.walk() for operand in op.operands} - sources
    return sources


def tables_in(root: Operation | Block) -> frozenset[str]:
    return frozenset().union(*(each.tables for each in expressions_in(root)))
