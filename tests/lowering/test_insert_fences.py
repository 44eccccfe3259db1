from support.device_kernels import masked, reduced_twice
from support.stages import after, all_of, bf16, elementwise, loops_around, matmul_around

import meshfold as mf
from meshfold.ir import flow


def kinds(program):
    return [fence.kind.data for fence in all_of(program, flow.FenceOp)]


def test_one_fence_covers_all_that_was_packed_before():
    kernel = elementwise(lambda x, y: mf.exp(x) * mf.exp(y))
    program = after("insert-fences", kernel, bf16(32, 32), bf16(32, 32))
    order = [type(op).__name__ for op in all_of(program, flow.ComputeOp | flow.FenceOp)]
    assert order == ["ComputeOp", "ComputeOp", "FenceOp", "ComputeOp"]


def test_the_packer_adds_without_a_fence():
    _, program = matmul_around("insert-fences")
    assert [loops_around(fence) for fence in all_of(program, flow.FenceOp)] == [["m.core", "n.core"]]


def test_a_step_waits_for_what_the_step_before_packed():
    program = after("insert-fences", "softmax", bf16(32, 128), pin={"fold": "", "blocks.n": 32})
    loop = next(op for op in all_of(program, flow.ForOp) if op.variable.data == "n.core")
    pending = {group.pack.slot.data.buffer for group in all_of(loop, flow.ComputeOp)}
    for op in all_of(loop, flow.ComputeOp | flow.FenceOp):
        if isinstance(op, flow.FenceOp):
            pending = set()
        else:
            assert not pending & op.sources.keys()
            pending.add(op.pack.slot.data.buffer)


def test_the_packer_is_held_while_a_processor_changes_lanes():
    assert "hold" in kinds(after("insert-fences", masked, bf16(32, 32)))
    assert "hold" not in kinds(after("insert-fences", reduced_twice, bf16(40, 32)))


def test_a_core_without_a_packer_needs_none():
    assert not kinds(after("insert-fences", "softmax", bf16(64, 64), target="softhier"))
