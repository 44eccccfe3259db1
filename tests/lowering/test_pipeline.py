import pytest
from support.stages import TWO_BY_TWO, all_of, bf16

import meshfold as mf
from meshfold.errors import Fault
from meshfold.ir import flow
from meshfold.lowering import pipeline


def test_a_broken_pass_is_our_fault_and_no_search_passes_over_it(monkeypatch, call):
    def loses_a_buffer(program, nest):
        program.block.erase_op(all_of(program, flow.BufferOp)[0])

    monkeypatch.setitem(pipeline._PLAN_PASSES, "merge-partials", loses_a_buffer)
    with pytest.raises(Fault, match="the pass merge-partials made IR that is not valid"):
        mf.compile("softmax", bf16(32, 32), **TWO_BY_TWO)
    status, _, complaint = call("plan", "softmax", "-t", "wormhole", "-i", "x=32x32:bf16")
    assert status == 3 and "fault in meshfold" in complaint
