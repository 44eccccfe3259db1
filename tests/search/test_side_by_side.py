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


def test_a_launch_cannot_start_before_its_operand_is_made(branches):
    with pytest.raises(mf.Error, match=r"launches\.1\.beside is 1, but it must wait for launch 0\. Set it to 0\."):
        mf.compile(*branches, pin={"launches.1.beside": 1}, **TWO_BY_TWO)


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
