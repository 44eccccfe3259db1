"""Lets the packer's thread issue the vector work that follows a product, so that the two units run at once.

    r0 = dot a, b;  r0 = tanh r0      =>      r0 = dot a, b;  r0 = tanh r0 from the packer

The matrix unit then multiplies into one half of the registers while the vector unit works in the other. The vector
unit has one set of registers of its own, so either thread issues all of a Program's vector work.
"""

from dataclasses import replace

from meshfold.ir import flow
from meshfold.ir.flow import Program
from meshfold.ir.steps import VECTOR, Step
from meshfold.lowering.editing import work_in
from meshfold.plan.problem import Problem


def assign_threads(program: Program, problem: Problem) -> None:
    able, moved = problem.machine.vector.from_packer, []
    for op in work_in(program):
        if not isinstance(op, flow.ComputeOp):
            return  # Masks and padding are the vector unit's.
        on_vector_unit = [each for each in op.step_ops if each.step.data.unit == VECTOR]
        if not on_vector_unit:
            continue
        issued = [each for each in op.step_ops if each.step.data.is_issued_by_arithmetic]
        *earlier, last_on_matrix = issued[: -len(on_vector_unit)] or issued
        is_under_product = last_on_matrix.step.data.instruction == "dot" and on_vector_unit[0] not in earlier
        if not is_under_product or not all(_name(each.step.data) in able for each in on_vector_unit):
            return
        moved += on_vector_unit
    for each in moved:
        each.step = flow.StepAttr(replace(each.step.data, from_packer=True))


def _name(step: Step) -> str:
    return "relu" if step.is_relu else step.instruction
