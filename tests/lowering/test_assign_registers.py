import numpy as np
import pytest
from support.cases import normal
from support.stages import TWO_BY_TWO, after, all_of, around, bf16, elementwise

import meshfold as mf
from meshfold.ir import flow
from meshfold.ir.steps import Immediate, Register


def steps_of(function, y=(64, 64), **keywords):
    program = after("assign-registers", elementwise(function), bf16(64, 64), bf16(*y), **keywords)
    return [[(step.unit, step.instruction) for step in group.steps] for group in all_of(program, flow.ComputeOp)]


def test_the_matrix_unit_broadcasts_only_its_second_operand():
    assert steps_of(lambda x, y: x - y, y=(64,)) == [[("matrix", "sub")]]
    assert steps_of(lambda x, y: y * x, y=(64,)) == [[("matrix", "mul")]]
    assert steps_of(lambda x, y: y - x, y=(64,)) == [
        [("matrix", "broadcast"), ("unpacker", "unpack"), ("vector", "sub")]
    ]


def test_a_constant_takes_a_register_only_where_the_instruction_cannot_hold_it():
    kernel = elementwise(lambda x, y: mf.where(x > 0, 1.0, 2.0))
    (group,) = all_of(after("assign-registers", kernel, bf16(32, 32), bf16(32, 32)), flow.ComputeOp)
    assert [step.instruction for step in group.steps] == ["unpack", "lt", "fill", "fill", "select"]
    assert group.steps[1].operands == (Immediate(0), Register(0)) and group.registers == 3


def test_a_product_on_the_matrix_unit_finds_its_register_cleared():
    steps = steps_of(lambda x, y: mf.maximum(mf.where(x > 0, x, y), x * y))[-1]
    assert steps[steps.index(("matrix", "mul")) - 1] == ("vector", "fill")


def tournament(depth, x, y, number=0):
    """A full tree, which takes a register for each level."""
    if not depth:
        return (x if number % 2 else y) * (1 + number / 8)
    sides = (tournament(depth - 1, x, y, 2 * number + side) for side in (0, 1))
    module = np if isinstance(x, np.ndarray) else mf
    return (module.maximum if depth % 2 else module.minimum)(*sides)


@pytest.mark.parametrize(("accumulate", "groups"), [("f32", 4), ("bf16", 1)])
def test_a_group_is_split_only_if_it_does_not_fit(accumulate, groups):
    """In f32, each of the four trees of depth 3 takes all four registers, so no two can share a group."""
    kernel = elementwise(lambda x, y: tournament(5, x, y))
    before, program = around("assign-registers", kernel, bf16(32, 32), bf16(32, 32), accumulate=accumulate)
    assert len(all_of(before, flow.ComputeOp)) == 1
    assert len(all_of(program, flow.ComputeOp)) == groups
    assert max(group.registers for group in all_of(program, flow.ComputeOp)) <= {"f32": 4, "bf16": 8}[accumulate]


def test_a_split_group_gives_the_same_values():
    x, y = normal((40, 40), "f32"), normal((40, 40), "f32", seed=1)
    compiled = mf.compile(elementwise(lambda x, y: tournament(6, x, y), "f32"), x, y, **TWO_BY_TWO)
    np.testing.assert_array_equal(compiled(x, y), tournament(6, x, y))


def test_a_mask_is_cut_along_each_of_its_lines_or_written_by_a_processor():
    from support.device_kernels import masked

    masks = all_of(after("assign-registers", masked, bf16(64, 64)), flow.MaskOp)
    assert [mask.unit.data for mask in masks] == ["vector", "vector", "scalar"]
