"""Each kind of plan can be asked for, and gives the right values."""

import runpy

import pytest
from support.cases import case
from support.runs import best, checked

import meshfold as mf
from meshfold.ir import flow, tile
from meshfold.machine.load import load_machine

EXAMPLE = runpy.run_path("examples/dataflows.py")


def count(trial, kind):
    return len(list(tile.find(trial.program, kind)))


@pytest.mark.parametrize("name", list(EXAMPLE["DATAFLOWS"])[:-1])
def test_the_classic_dataflows(name):
    machine = load_machine("softhier", EXAMPLE["MACHINE"]["set"])
    trial = checked(case("matmul", "fp8", a=(512, 96), b=(96, 128)), machine, EXAMPLE["DATAFLOWS"][name], {"*": "free"})
    fanouts = {send.peers.data.columns * send.peers.data.rows > 1 for send in tile.find(trial.program, flow.SendOp)}
    assert count(trial, flow.CollectOp) == (name == "split-K")
    if name != "split-K":
        assert (True in fanouts, False in fanouts) == ("SUMMA" in name, "systolic" in name)


@pytest.mark.parametrize("combine", ["chain", "tree"])
@pytest.mark.slow
def test_flash_decoding_merges_by_its_declared_combine(combine):
    example = case("decode", q=(1, 8, 1, 64), k=(1, 2, 700, 64), v=(1, 2, 700, 64))
    assert count(checked(example, "wormhole", {"fold": "head:2 n:6", "combine": combine}), flow.SendOp) >= 3


def test_sharded_tensors_never_touch_dram():
    trial = checked(case("matmul", a=(256, 256), b=(256, 256)), "wormhole", layouts={"*": "l1"})
    assert trial.trace.dram_bytes == 0


def test_a_held_operand_is_read_once():
    pins = {"fold": "", "order": "m n", "blocks.m": 64, "blocks.n": 32, "blocks.k": 32, "moves.b.hold": ""}
    example, each = case("matmul", a=(64, 128), b=(128, 128)), 64 * 128 * 2
    held, again = (checked(example, "wormhole", pins | {"moves.a.hold": hold}).trace.dram_bytes for hold in ("n", ""))
    assert (held, again) == (4 * each, 7 * each)


@pytest.mark.slow
def test_snaking_balances_causal_work():
    example = case("attention", q=(1, 1, 1024, 32), k=(1, 1, 1024, 32), v=(1, 1, 1024, 32), causal=True)
    pins = {"fold": "m:4", "blocks.m": 64, "blocks.n": 64}
    snake, blocked = (
        checked(example, "small-wormhole", pins | {"deal": deal}).trace.cycles for deal in ("snake", "blocked")
    )
    # The last quarter of a triangle has 7/16 of it, against a fair 4/16.
    assert blocked / snake > 1.4


@pytest.mark.slow
def test_the_naive_baseline_reuses_nothing():
    a = mf.Tensor((512, 512), "bf16")
    naive, searched = (mf.compile("matmul", a, a, target="wormhole", baseline=name) for name in ("naive", None))
    assert all(move.share == ("separate",) and not move.hold for move in naive.plan.levels["core"].moves.values())
    assert naive.timing.dram_bytes > 2 * searched.timing.dram_bytes


def test_options_change_time_and_types():
    example = case("softmax", x=(256, 1024))
    fast, accurate = (best(example, "small-wormhole", exp=exp)[1].trace.cycles for exp in ("fast", "accurate"))
    assert fast < accurate
    a = mf.Tensor((256, 256), "bf16")
    low, high = (
        mf.compile("matmul", a, a, target="wormhole", set={"chip.array.shape": "1x1"}, fidelity=f)
        for f in ("lofi", "HiFi4")
    )
    assert high.timing.bound_cycles == 4 * low.timing.bound_cycles and high.timing.cycles > low.timing.cycles
    x = example.arguments["x"]
    assert mf.compile("softmax", x, out_dtype="f32", target="wormhole")(x).dtype == "float32"


def test_reading_ahead_with_one_slot_under_a_hold_that_adds_none():
    pins = {"fold": "", "order": "m n", "blocks.m": 32, "blocks.n": 32, "blocks.k": 32}
    pins |= {"moves.a.hold": "n", "moves.a.depth": 1, "moves.a.ahead": True}
    assert checked(case("matmul", a=(64, 32), b=(32, 64)), "wormhole", pins).plan.levels["core"].moves["a"].ahead
