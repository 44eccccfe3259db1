"""Lets the packer's thread issue the vector work that follows a product, so that the two units run at once.

    r0 = dot a, b;  r0 = tanh r0      =>      r0 = dot a, b;  r0 = tanh r0 from the packer

The matrix unit then multiplies into one half of the registers while the vector unit works in the other. The vector
unit has one set of registers of its own, so either thread issues all of a Program's vector work.
"""

from dataclasses import replace

from meshfold.ir import flow
from meshfold.ir.flow import Program
from meshfold.ir.steps import VECTOR
from meshfold.lowering.editing import work_in
from meshfold.plan.problem import Problem


def assign_threads(program: Program, problem: Problem) -> None:
    able, moved = problem.machine.vector.from_packer, []
    for op in work_in(program):
        if not isinstance(op, flow.ComputeOp):
            return  # Masks and padding are the vector unit's.
        first, *later = (each for each in op.step_ops if each.step.data.unit)
        if all(step.unit != VECTOR for step in op.steps):
            continue
        if first.step.data.instruction != "dot" or any(each.step.data.instruction not in able for each in later):
            return
        moved += later
    for each in moved:
        each.step = flow.StepAttr(replace(each.step.data, from_packer=True))
