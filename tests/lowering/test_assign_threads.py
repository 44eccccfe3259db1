import pytest
from support.device_kernels import squashed_product
from support.stages import TWO_BY_TWO, after, all_of, bf16, elementwise

import meshfold as mf
from meshfold.ir import flow


def on_the_packer(program):
    return [step.instruction for op in all_of(program, flow.ComputeOp) for step in op.steps if step.from_packer]


def test_only_a_function_of_a_product_goes_to_the_packers_thread():
    assert on_the_packer(after("assign-threads", squashed_product, bf16(64, 64), bf16(64, 64))) == ["tanh"]
    assert (
        on_the_packer(after("assign-threads", elementwise(lambda x, y: mf.tanh(x)), bf16(64, 64), bf16(64, 64))) == []
    )


def test_the_two_units_then_run_at_once():
    """A tile takes 17 x 32 cycles of tanh, and 16 x 32 of products."""
    tensors, pin = (bf16(128, 512), bf16(512, 256)), {"fold": "m:1", "blocks.m": 128, "blocks.n": 256}
    together = mf.compile(squashed_product, *tensors, pin=pin, **TWO_BY_TWO)
    changes = TWO_BY_TWO["set"] | {"core.vector.from_packer": []}
    in_turn = mf.compile(squashed_product, *tensors, target="wormhole", set=changes, plan=together.plan)
    assert in_turn.timing.cycles - together.timing.cycles == pytest.approx(32 * 17 * 32, rel=0.3)


def test_attentions_exponential_runs_under_the_product_that_reads_it():
    q, pin = bf16(1, 1, 256, 128), {"blocks.m": 256, "blocks.n": 256}
    settings = {"pin": pin, "accumulate": "bf16", "exp": "fast"}
    (overlap,) = all_of(after("assign-threads", "attention", q, q, q, **settings), flow.OverlapOp)
    leader, follower = overlap.groups
    assert "exp" in on_the_packer(overlap) and leader.pack.slot.data.buffer in follower.contracted
