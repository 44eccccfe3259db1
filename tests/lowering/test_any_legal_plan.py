"""Any legal plan, of any kernel on any machine, gives NumPy's values and takes no less than the bound."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st
from support import machines
from support.cases import numpy_attention
from support.drawn import check_library_kernel
from support.runs import examples

import meshfold as mf
from meshfold.errors import Fault, Infeasible
from meshfold.ir import flow, tile
from meshfold.lowering import pipeline


def check_any_plan(machine, data):
    try:
        check_library_kernel(data.draw, machine)
    except Infeasible:
        reject()


SEEDED = {"derandomize": True, "deadline": None, "suppress_health_check": list(HealthCheck)}


@pytest.mark.parametrize("name", machines.NAMES)
@settings(max_examples=examples(12), **SEEDED)
@given(data=st.data())
def test_any_legal_plan_gives_the_right_values(name, data):
    check_any_plan(machines.machine(name), data)


def undeclare_a_semaphore(program):
    program.block.erase_op(next(tile.find(program, flow.SemaphoreOp)))


def forget_to_send(program):
    for send in tile.find(program, flow.SendOp):
        send.parent.erase_op(send)


@pytest.mark.parametrize("damage", [undeclare_a_semaphore, forget_to_send])
@pytest.mark.slow
def test_a_pass_that_is_broken_in_a_rare_case_is_caught(damage, monkeypatch):
    sound = pipeline._PLAN_PASSES["merge-partials"]

    def broken(program, nest):
        sound(program, nest)
        if nest.split_axes() and nest.levels["core"].combine == "chain":
            damage(program)

    @settings(max_examples=100, phases=[Phase.generate], report_multiple_bugs=False, **SEEDED)
    @given(data=st.data())
    def check(data):
        check_any_plan(machines.machine("ring"), data)

    monkeypatch.setitem(pipeline._PLAN_PASSES, "merge-partials", broken)
    with pytest.raises((Fault, AssertionError)):
        check()


def test_a_pad_of_a_held_block_keeps_the_keys_that_a_later_wave_needs():
    q, k, v = (np.random.default_rng(seed).standard_normal((1, 1, 150, 32), np.float32) for seed in range(3))
    steering = {"target": "wormhole", "set": {"chip.array.shape": "1x1"}, "pin": {"blocks.m": 64, "blocks.n": 160}}
    compiled = mf.compile("attention", q, k, v, causal=True, tune=False, **steering)
    np.testing.assert_allclose(compiled(q, k, v, causal=True), numpy_attention(q, k, v, True), atol=2**-16)


@pytest.mark.parametrize("depth", [100, mf.Dim("k", max=130)])
def test_a_ragged_depth_where_tiles_are_not_square(depth):
    a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32) for shape in ((9, 100), (100, 70)))
    tensors = mf.Tensor((9, depth), "f32"), mf.Tensor((depth, 70), "f32")
    compiled = mf.compile("matmul", *tensors, target="spyre", pin={"blocks.k": 64, "fold": "m:3"}, tune=False)
    np.testing.assert_array_equal(compiled(a, b), a @ b)


def test_a_backward_read_moves_as_many_bytes_as_a_forward_one():
    @mf.kernel
    def flipped(x):
        y = mf.empty(x.shape, x.dtype)
        for m, n in mf.grid(m=8, n=64):
            y[m, n] = x[m, 63 - n]
        return y

    compiled = mf.compile(flipped, mf.Tensor((8, 64), "f32"), target="softhier", pin={"blocks.n": 64}, tune=False)
    assert compiled.timing.dram_bytes == 2 * 8 * 64 * 4
