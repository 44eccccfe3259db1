"""Decides which values stay in registers, inside the group that uses them, and which need a buffer.

A group may come out too large for the registers. `assign-registers` then splits it.
"""

from xdsl.ir import Operation, SSAValue

from meshfold.ir import tile
from meshfold.ir.layout import Layouts
from meshfold.ir.tile import Kernel, axes_of
from meshfold.plan.problem import Problem

_DEEPEST = 64
"""A longer chain of operations goes through a buffer, at under 2% of its cost, as what reads a tree recurses."""


def is_generated(value: SSAValue) -> bool:
    """Whether a value is made afresh in each group that uses it."""
    return isinstance(value.owner, tile.ConstantOp | tile.IndexOp)


def values_in_registers(kernel: Kernel, problem: Problem, layouts: Layouts) -> set[SSAValue]:
    inner: set[SSAValue] = set()
    contracting: set[Operation] = set()  # A group holds at most one dot or reduction.
    depths: dict[Operation, int] = {}
    for op in kernel.walk():
        if isinstance(op, tile.DotOp | tile.ReduceOp):
            contracting.add(op)
        if not isinstance(op, tile.MapOp | tile.StoreOp) or _wants_buffers(op, problem):
            continue
        wanted = layouts[op.result] if isinstance(op, tile.MapOp) else op.access.data.layout
        for value in op.operands:
            source = value.owner
            if not isinstance(source, Operation) or not _can_move(source, op) or layouts[value] != wanted:
                continue
            if (source in contracting and op in contracting) or depths.get(source, 0) == _DEEPEST:
                continue
            inner.add(value)
            depths[op] = max(depths.get(op, 0), depths.get(source, 0) + 1)
            if source in contracting:
                contracting.add(op)
    return inner


def _wants_buffers(op: Operation, problem: Problem) -> bool:
    on_matrix = isinstance(op, tile.MapOp) and problem.units.is_on_matrix(op.function.data)
    return on_matrix and not any(map(is_generated, op.operands))


def _can_move(source: Operation, user: Operation) -> bool:
    if not isinstance(source, tile.MapOp | tile.ReduceOp | tile.DotOp) or not source.result.has_one_use():
        return False
    if isinstance(source, tile.DotOp) and source.addend:
        return False
    following = source.next_op
    while following is not user:
        if following is None or following.regions:
            return False
        following = following.next_op
    return not user.results or axes_of(source.result) == axes_of(*user.results)
