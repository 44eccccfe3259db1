"""Lets the packer's thread issue vector work, so that it runs while the matrix unit multiplies.

    r0 = dot a, b;  r0 = tanh r0            =>      r0 = dot a, b;  r0 = tanh r0 from the packer
    p = exp(s - top);  total;  y += p @ v   =>      overlap { p = exp(s - top) from the packer;  y += p @ v };  total

The matrix unit then works in one half of the registers, and the vector unit in the other. The vector unit has one set
of registers of its own, so the two threads must never drive it at once. An overlap's last products wait for all its
vector work. Outside overlaps, either thread issues all of a Program's.
"""

from dataclasses import replace

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.attributes import like
from meshfold.ir.flow import Program
from meshfold.ir.steps import VECTOR, Immediate, Step
from meshfold.ir.tile import detach_all
from meshfold.lowering.editing import work_in
from meshfold.plan.problem import Problem


def assign_threads(program: Program, problem: Problem) -> None:
    able = problem.machine.vector.from_packer
    if problem.transfers.are_walked:
        for group in tile.find(program, flow.ComputeOp):
            if _ends_on_vector_unit(group, able) and not group.contraction and not group.accumulates:
                _overlap_with_its_product(group, program)

    alone = [op for op in work_in(program) if not isinstance(op.parent_op(), flow.OverlapOp)]
    groups = [op for op in alone if isinstance(op, flow.ComputeOp)]
    drivers = [group for group in groups if any(step.unit == VECTOR for step in group.steps)]
    follow_products = all(isinstance(x.contraction, tile.DotOp) and _ends_on_vector_unit(x, able) for x in drivers)
    if len(groups) == len(alone) and follow_products:  # Masks and padding are the vector unit's too.
        for group in drivers:
            _give_to_packer(group)


def _ends_on_vector_unit(group: flow.ComputeOp, able: tuple[str, ...]) -> bool:
    """Whether it has vector work, all of which comes last, and is of kinds that the packer's thread can issue."""
    issued = [step for step in group.steps if step.is_issued_by_arithmetic]
    count = sum(step.unit == VECTOR for step in issued)
    return 0 < count < len(issued) and all(_kind_of(step) in able for step in issued[-count:])


def _kind_of(step: Step) -> str:
    """As a machine file's `from_packer` names it."""
    if step.unit != VECTOR or step.form in ("row", "column"):
        return ""
    if step.is_relu:
        return "relu"
    if step.instruction == "mul" and any(isinstance(operand, Immediate) for operand in step.operands):
        return "scale"
    return step.instruction


def _give_to_packer(group: flow.ComputeOp) -> None:
    for op in group.step_ops:
        if op.step.data.unit == VECTOR:
            op.step = flow.StepAttr(replace(op.step.data, from_packer=True))


def _overlap_with_its_product(leader: flow.ComputeOp, program: Program) -> None:
    """What lies between the two goes before both, or if it needs the leader's result, after both."""
    before: list[Operation] = []
    after: list[Operation] = []
    op = leader.next_op
    while op and not _multiplies_by_rows(op, leader, program):
        if not isinstance(op, flow.ComputeOp | flow.LoadOp | flow.ReserveOp):
            return
        if any(_conflict(op, earlier) for earlier in (leader, *after)):
            after.append(op)
        else:
            before.append(op)
        op = op.next_op
    if not isinstance(op, flow.ComputeOp) or any(_conflict(op, earlier) for earlier in after):
        return
    anchor, block = op.next_op, leader.parent
    assert block
    detach_all([leader, op])
    overlap = like(leader, flow.OverlapOp(leader, op))
    ordered = [*detach_all(before), overlap, *detach_all(after)]
    Rewriter.insert_op(ordered, InsertPoint(block, anchor))
    _give_to_packer(leader)


def _multiplies_by_rows(op: Operation, leader: flow.ComputeOp, program: Program) -> bool:
    """Whether it is a bare product, each row of which needs only that row of the leader's result."""
    if not isinstance(op, flow.ComputeOp) or [step.instruction for step in op.steps] != ["dot"] or op.is_scalar:
        return False
    made, result = (program.buffers[group.target] for group in (leader, op))
    has_its_rows = made.layout[:-1] == result.layout[:-1] and UNIT not in (*made.layout, *result.layout)
    assert op.contraction
    is_left = op.contracted[0] == made.name != op.contracted[1] and op.contraction.over.data == made.layout[-1:]
    return has_its_rows and is_left and result.name not in leader.sources


def _conflict(one: Operation, other: Operation) -> bool:
    """Whether their order matters."""
    return _written(one) in _touched(other) or _written(other) in _touched(one)


def _written(op: Operation) -> str:
    assert isinstance(op, flow.ComputeOp | flow.LoadOp | flow.ReserveOp)
    return op.target if isinstance(op, flow.ComputeOp) else op.subject.data


def _touched(op: Operation) -> set[str]:
    return {_written(op), *(op.sources if isinstance(op, flow.ComputeOp) else ())}
