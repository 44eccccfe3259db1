import pytest
from support.stages import all_of, matmul_around

from meshfold.ir import flow


@pytest.mark.parametrize(("combine", "rounds"), [("chain", []), ("tree", [2])])
def test_a_merge_becomes_sends_and_signals(combine, rounds):
    before, program = matmul_around("merge-partials", {"fold": "k:4", "combine": combine})
    assert all_of(before, flow.MergeOp) and not all_of(program, flow.MergeOp)
    (send,) = all_of(program, flow.SendOp)
    assert isinstance(send.prev_op, flow.AcquireOp), "a sender waits for room"
    assert [op.count.data.const for op in all_of(program, flow.ForOp) if "merge" in op.variable.data] == rounds
