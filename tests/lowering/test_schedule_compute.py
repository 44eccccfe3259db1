import pytest
from support.stages import after, all_of, bf16, elementwise

import meshfold as mf
from meshfold.ir import flow


def test_a_chain_is_one_group_and_a_value_used_twice_has_a_buffer():
    chain = after("schedule-compute", elementwise(lambda x, y: mf.exp(mf.tanh(x) * 2)), bf16(32, 32), bf16(32, 32))
    twice = elementwise(lambda x, y: mf.maximum(e := mf.exp(x), -e))
    assert len(all_of(chain, flow.ComputeOp)) == 1
    first, second = all_of(after("schedule-compute", twice, bf16(32, 32), bf16(32, 32)), flow.ComputeOp)
    assert list(second.sources) == [first.pack.slot.data.buffer]


@pytest.mark.parametrize(("depth", "pads"), [(64, 0), (70, 2)])
def test_only_a_ragged_sum_is_padded(depth, pads):
    program = after("schedule-compute", "matmul", bf16(32, depth), bf16(depth, 32))
    assert [pad.fill.data for pad in all_of(program, flow.PadOp)] == [0] * pads
