import numpy as np
import pytest
from support.stages import TWO_BY_TWO

import meshfold as mf
from meshfold.simulator.timing.run import run_timing, time_together
from meshfold.simulator.timing.state import Run

torch = pytest.importorskip("torch")

from support.across import Branches  # noqa: E402

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""Sums of a few hundred f32 terms of size 1."""


@pytest.fixture(scope="module")
def branches():
    torch.manual_seed(0)
    return Branches().requires_grad_(False), torch.randn(32, 256)


@pytest.fixture(scope="module")
def pinned(branches):
    return mf.compile(*branches, pin={"launches.2.beside": 2}, **TWO_BY_TWO)


def test_they_keep_their_values_on_cores_of_their_own(branches, pinned):
    model, x = branches
    first, _, third = (set(launch.plan.levels["core"].at) for launch in pinned._launches[:3])
    assert first and third and first.isdisjoint(third)
    torch.testing.assert_close(pinned(x), model(x), **CLOSE)


def test_a_group_counts_once_with_one_gap(pinned):
    first, second, third, *rest = (launch.timing.cycles for launch in pinned._launches)
    gaps = (1 + len(rest)) * pinned._planned.machine.header.gap_cycles
    assert max(first, third) * 0.99 < pinned.timing.cycles - second - sum(rest) - gaps < first + third


def test_it_replays(branches, pinned, tmp_path):
    pinned.save_plan(tmp_path / "plan.json")
    replayed = mf.compile(*branches, plan=tmp_path / "plan.json", **TWO_BY_TWO)
    assert (replayed.timing.plan, replayed.timing.cycles) == (pinned.timing.plan, pinned.timing.cycles)


@pytest.mark.slow
def test_a_launch_cannot_start_before_the_one_that_makes_its_operand(branches):
    with pytest.raises(mf.Error, match=r"launches\.3\.beside is 3, but it must wait for launch 1 to end\. Set it to 0"):
        mf.compile(*branches, pin={"launches.3.beside": 3}, **TWO_BY_TWO)


def test_one_that_waits_to_be_woken_streams_its_weights_meanwhile():
    """The norm, and then the products, must take their turns. Only the weights' time can hide."""
    model, x = torch.nn.Sequential(torch.nn.LayerNorm(512), torch.nn.Linear(512, 128, False)), torch.zeros(32, 512)
    settings = TWO_BY_TWO | {"set": TWO_BY_TWO["set"] | {"chip.memory.bytes_per_cycle": 1}}
    compiled = mf.compile(model, x, pin={"launches.1.beside": 1, "launches.1.blocks.k": 128}, **settings)
    norm, product = (launch.trace for launch in compiled._launches)
    in_turn = norm.cycles + product.loads["matrix"] * product.cycles
    memory_idle = (1 - norm.loads["dram"]) * norm.cycles
    assert in_turn < compiled.timing.cycles < norm.cycles + product.cycles - memory_idle / 2
    replayed = mf.compile(model, x, plan=compiled.plan, **settings)
    assert replayed.timing == compiled.timing


@pytest.mark.slow
def test_the_search_finds_it():
    class Narrow(torch.nn.Module):
        def forward(self, x, y):
            return x.exp(), y.softmax(-1)

    x, y = torch.randn(32, 32), torch.randn(32, 64)
    compiled = mf.compile(Narrow(), x, y, **TWO_BY_TWO | {"tune": True})
    assert compiled.plan[1].beside == 1
    assert compiled.timing.cycles < sum(launch.cycles for launch in compiled.timing.kernels)
    torch.testing.assert_close(compiled(x, y), Narrow()(x, y), **CLOSE)


@pytest.mark.parametrize(("function", "slowdown"), [(mf.exp, 1), (lambda x: x, 2)], ids=["computing", "moving"])
def test_programs_that_run_together_share_only_the_memory(function, slowdown):
    @mf.kernel
    def apply(x):
        y = mf.empty(x.shape, x.dtype)
        for m, n in mf.grid(m=512, n=512):
            y[m, n] = function(x[m, n])
        return y

    # A copy on two cores keeps one bank busy. An exponential takes 1,500 cycles a tile, and the bank 340 for all.
    settings = {"target": "wormhole", "set": {"chip.memory.banks": [[0, 1]]}}
    pins = ({"fold": "m:2", "blocks.m": 32, "blocks.n": 128, "at": at} for at in ("0x0 1x0", "0x4 1x4"))
    x = mf.Tensor((512, 512), "bf16")
    one, other = (mf.compile(apply, x, pin=pin, tune=False, **settings)._launches[0] for pin in pins)
    machine = one.problem.machine
    together = time_together([Run(one.program, {}), Run(other.program, {})], machine)
    np.testing.assert_allclose(together, slowdown * run_timing(one.program, machine).cycles, rtol=0.05)
