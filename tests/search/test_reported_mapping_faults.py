"""Poor mappings, lost precision, hangs and races that users have reported in other tools."""

import numpy as np
import pytest
from support.cases import Case, case, normal, verdict
from support.runs import best, checked

import meshfold as mf
from meshfold.ir import flow, tile
from meshfold.ir.text import from_text
from meshfold.library import matmul
from meshfold.machine.load import load_machine
from meshfold.simulator.values.run import run_values


def bf16(*shape):
    return mf.Tensor(shape, "bf16")


def wormhole(changes):
    return load_machine("wormhole", changes)


@pytest.mark.parametrize(("m", "k", "n"), [(2048, 2048, 2048), (4096, 2432, 2432)])
@pytest.mark.slow
def test_large_products_are_well_used_and_fuse_their_bias(m, k, n):
    """tenstorrent/tt-metal#29716, where the default settings average 32%"""
    timing = mf.compile("matmul", bf16(m, k), bf16(k, n), bf16(n), target="wormhole").timing
    assert timing.utilization > 0.45
    assert not timing.kernels and "bias" in timing.plan["launches"][0]["levels"]["core"]["moves"]


@pytest.mark.slow
def test_every_plan_offered_fits(tmp_path):
    """tenstorrent/tt-metal#36426"""
    compiled = mf.compile("matmul", bf16(8192, 11008), bf16(8192, 4096), transpose_a=True, target="wormhole")
    programs = [from_text(path.read_text())[0] for path in compiled.emit("mlir", tmp_path, top=9)[1:]]
    assert len(programs) > 1
    assert all(buffer.address + buffer.nbytes <= 1_499_136 for each in programs for buffer in each.buffers.values())


@pytest.mark.parametrize("shape", [(5, 2), (8, 8)])
@pytest.mark.slow
def test_cores_may_stay_idle(shape):
    """tenstorrent/tt-metal#25909"""
    machine = wormhole({"chip.array.shape": shape})
    checked(case("matmul", a=(5376, 288), b=(288, 288)), machine)
    assert checked(case("matmul", a=(96, 32), b=(32, 32)), machine).plan.levels["core"].used < shape[0] * shape[1]


def test_each_synchronised_block_costs_time():
    """tenstorrent/tt-metal#55443"""
    a, b = bf16(32, 4096), mf.Tensor((4096, 1024), "bfp8")
    chained = {"fold": "n:32", "blocks.k": 32, "moves.a.share": "multicast"}
    many, chosen = (mf.compile("matmul", a, b, target="wormhole", pin=pins).timing.cycles for pins in (chained, {}))
    assert many > 1.5 * chosen


def test_where_senders_stand_changes_link_loads():
    """tenstorrent/tt-mlir#6982"""
    a = bf16(2048, 2048)
    plan = mf.compile("matmul", a, a, target="wormhole", baseline="ttnn").plan
    loads = []
    for fetcher in ("first", "diagonal"):
        pins = {"moves.a.fetcher": fetcher, "moves.a.mover": "reader", "moves.b.fetcher": fetcher}
        trace = mf.compile("matmul", a, a, target="wormhole", plan=plan, pin=pins)._launches[0].trace
        loads.append(trace.loads["noc"] * trace.cycles)
    assert loads[0] > 1.1 * loads[1]


def test_buffers_near_the_top_stay_clear():
    """torch-spyre/torch-spyre#3222"""
    example, pins = case("rms_norm", "f16", x=(32, 2048)), {"fold": "", "blocks.n": 2048}
    pins |= {f"moves.{name}.depth": 1 for name in "xy"}
    need = max(buffer.address + buffer.nbytes for buffer in best(example, "wormhole", pins)[1].program.buffers.values())
    for size in (need, int(need / 0.95)):
        buffers = sorted(
            checked(example, wormhole({"core.memory.size": size}), pins).program.buffers.values(),
            key=lambda b: b.address,
        )
        edges = [
            103_712,
            *(edge for buffer in buffers for edge in (buffer.address, buffer.address + buffer.nbytes)),
            size,
        ]
        assert edges == sorted(edges)
    with pytest.raises(mf.Error, match=": 1 short"):
        best(example, wormhole({"core.memory.size": need - 1}), pins)


@pytest.mark.parametrize("accumulate", ["f32", "bf16"])
@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.slow
def test_a_long_sum_has_no_bias(accumulate, uniform):
    """tenstorrent/tt-metal#46101"""
    a, b = normal((32, 32768)), normal((32768, 32))
    if uniform:
        a, b = (np.random.default_rng(n).random(x.shape).astype(x.dtype) for n, x in enumerate((a, b)))
    example = Case(matmul.trace({"a": a, "b": b}), {"a": a, "b": b}, a.astype(float) @ b.astype(float))
    program = checked(example, "wormhole", accumulate=accumulate).program
    result = example.traced.call(
        example.arguments, lambda _, tensors: run_values(program, load_machine("wormhole"), tensors)
    )
    # Unbiased errors average out to well under one rounding of a typical result.
    assert abs((result.astype(float) - example.expected).mean()) < 2**-9 * np.abs(example.expected).mean()


def test_precision_does_not_depend_on_the_block():
    """tenstorrent/tt-lang#490"""
    a, b = normal((32, 4096)), normal((4096, 256))
    for width in (128, 256):
        result = mf.compile("matmul", a, b, out_dtype="f32", target="wormhole", pin={"fold": "", "blocks.n": width})(
            a, b
        )
        # A random walk of 4,096 roundings of sums near 64, at six deviations.
        np.testing.assert_allclose(result, a.astype(float) @ b.astype(float), atol=6 * 64 * 64 * 2**-24, rtol=2**-22)


@pytest.mark.parametrize("depth", [1, 2])
def test_carried_tiles_run_within_real_capacity(depth):
    """tenstorrent/tt-lang#548"""
    example = case("attention", q=(1, 1, 32, 32), k=(1, 1, 128, 32), v=(1, 1, 128, 32))
    pins = {"fold": "", "blocks.n": 32} | {
        f"moves.{name}.{key}": v for name in "kv" for key, v in (("depth", depth), ("hold", ""))
    }
    assert checked(example, "wormhole", pins).program.buffers["k"].slots == depth


@mf.kernel
def two_row_sums(x):
    y, n = mf.empty((32,), "f32"), mf.axis(n=32)
    for m in mf.grid(m=32):
        y[m] = (x[m, n] * (x[m, n] * 2).sum(n)).sum(n)
    return y


def test_successive_sums_share_a_buffer():
    """tenstorrent/tt-lang#519"""
    x = normal((32, 32), "f32")
    program = checked(Case(two_row_sums.trace({"x": x}), {"x": x}, 2 * x.sum(1, float) ** 2), "wormhole").program
    written = [pack.slot.data.buffer for pack in tile.find(program, flow.PackOp)]
    assert len(set(written)) < len(written)


def test_two_movers_multicasting_on_one_network_are_diagnosed():
    """tenstorrent/tt-mlir#7297"""
    a = mf.Tensor((512, 512), "f32")
    pins = {"fold": "m:8 n:8", "moves.a.mover": "reader", "moves.b.mover": "writer"}
    pins |= {"moves.a.share": "multicast", "moves.b.share": "multicast"}
    with pytest.raises(mf.Error, match="reader and writer multicast on one network"):
        mf.compile("matmul", a, a, target="wormhole", pin=pins, set={"core.movers.writer.network": "noc0"})


@pytest.mark.slow
def test_forwarding_is_the_same_in_any_order():
    """tenstorrent/tt-metal#52284"""
    example = case("attention", q=(2, 3, 197, 64), k=(2, 3, 197, 64), v=(2, 3, 197, 64))
    pins = {"fold": "head:3 m:4", "blocks.n": 64, "moves.k.share": "forward", "moves.v.share": "forward"}
    problem, trial = best(example, "wormhole", pins)
    assert verdict(example, trial.program, problem.machine).ok
    runs = (
        lambda _, tensors, seed=seed: run_values(trial.program, problem.machine, tensors, seed) for seed in range(20)
    )
    assert len({example.traced.call(example.arguments, run).tobytes() for run in runs}) == 1


def test_reserved_cores_are_never_used():
    """tenstorrent/tt-metal#7613"""
    example = case("matmul", a=(256, 64), b=(64, 256))
    with pytest.raises(mf.Error, match=r"lays 64 instances .* has 8 columns and 7 rows"):
        best(example, wormhole({"chip.array.shape": "8x7"}), {"fold": "m:8 n:8"})
    with pytest.raises(mf.Error, match="shape needs 8 rows, and 7 are enabled"):
        wormhole({"chip.array.disabled_rows": [3, 10, 11]})
    pins = {"fold": "m:8 n:8", "moves.a.share": "multicast", "moves.b.share": "multicast"}
    assert checked(example, wormhole({"chip.array.disabled_rows": [3]}), pins).plan.levels["core"].used == 64
