"""Decides which values stay in registers, inside the group that uses them, and which need a buffer."""

import math

from xdsl.ir import Operation, SSAValue

from meshfold.ir import tile
from meshfold.ir.layout import Layouts
from meshfold.ir.tile import Kernel, axes_of
from meshfold.plan.problem import Problem


def is_generated(value: SSAValue) -> bool:
    """Whether a value is made afresh in each group that uses it."""
    return isinstance(value.owner, tile.ConstantOp | tile.IndexOp)


def registers_needed(op: Operation, inner: set[SSAValue] | None = None) -> int:
    """Registers for each tile of `op`'s result, by Sethi and Ullman. Constants are immediates."""
    if isinstance(op, tile.DotOp | tile.ReduceOp):
        return 1
    needs = [
        registers_needed(value.owner, inner) if (inner is None or value in inner) else 1
        for value in op.operands
        if isinstance(value.owner, Operation) and not isinstance(value.owner, tile.ConstantOp)
    ] + [1 for value in op.operands if not isinstance(value.owner, Operation)]
    return max((need + held for held, need in enumerate(sorted(needs, reverse=True))), default=1)


def register_tiles(problem: Problem) -> int:
    """How many of the matrix unit's result tiles fit in the registers."""
    machine = problem.machine
    elements = max(math.prod(machine.matrix.shape[:2]), math.prod(machine.tile))
    return max(1, machine.core.datapath.registers // (elements * (4 if problem.options.accumulate == "f32" else 2)))


def values_in_registers(kernel: Kernel, problem: Problem, layouts: Layouts) -> set[SSAValue]:
    inner: set[SSAValue] = set()
    contracting: set[Operation] = set()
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
            if source in contracting and op in contracting:
                continue
            inner.add(value)
            if registers_needed(op, inner) > max(register_tiles(problem), 2):
                inner.remove(value)
            elif source in contracting:
                contracting.add(op)
    return inner


def _wants_buffers(op: Operation, problem: Problem) -> bool:
    """The matrix unit is quickest at the functions that it offers, but reads them only from memory."""
    offered = isinstance(op, tile.MapOp) and op.function.data in problem.machine.matrix.elementwise
    return offered and not any(map(is_generated, op.operands))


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
