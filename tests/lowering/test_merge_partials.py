import pytest
from support.cases import case
from support.runs import checked
from support.stages import all_of, matmul_around

from meshfold.ir import flow


@pytest.mark.parametrize(("combine", "rounds"), [("chain", []), ("tree", [2])])
def test_a_merge_becomes_sends_and_signals(combine, rounds):
    before, program = matmul_around("merge-partials", {"fold": "k:4", "combine": combine})
    assert all_of(before, flow.MergeOp) and not all_of(program, flow.MergeOp)
    (send,) = all_of(program, flow.SendOp)
    assert isinstance(send.prev_op, flow.AcquireOp), "a sender waits for room"
    assert [op.count.data.const for op in all_of(program, flow.ForOp) if "merge" in op.variable.data] == rounds


@pytest.mark.parametrize("fold", ["n:4", "n:3", "m:2 n:2"])
@pytest.mark.parametrize("block", [32, 512])
@pytest.mark.parametrize("name", ["softmax", "rms_norm"])
@pytest.mark.slow
def test_every_pass_over_a_row_is_split(name, block, fold):
    checked(case(name, "f32", x=(40, 350)), "small-wormhole", {"fold": fold, "blocks.n": block})
