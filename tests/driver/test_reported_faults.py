"""Faults that users have reported in other tools. Each test names its report."""

import os

import numpy as np
import pytest
from support.cases import case, normal
from support.runs import as_json, best

import meshfold as mf
from meshfold.simulator.values.run import run_values


def bf16(*shape):
    return mf.Tensor(shape, "bf16")


@mf.kernel
def sum_of_exponentials(x):
    y = mf.empty(x.shape[:1], "f32")
    n = mf.axis(n=x.shape[1])
    for m in mf.grid(m=x.shape[0]):
        y[m] = mf.exp(x[m, n]).sum(n)
    return y


def test_padding_is_not_counted():
    """tenstorrent/tt-metal#16272"""
    zeros = normal((1, 10)) * 0
    assert mf.compile(sum_of_exponentials, zeros, target="wormhole")(zeros) == [10]


@pytest.mark.slow
def test_a_block_taller_than_the_matrix_writes_nothing_beyond_it():
    """tenstorrent/tt-metal#51550"""
    example = case("matmul", a=(128, 2048), b=(2048, 2048))
    problem, trial = best(example, "wormhole", {"blocks.m": 256})
    guarded = np.full((3, 128, 2048), 7, example.arguments["a"].dtype)
    run_values(trial.program, problem.machine, {**example.arguments, "c": guarded[1]})
    assert (guarded[[0, 2]] == 7).all()
    np.testing.assert_allclose(guarded[1].astype(float), example.expected, rtol=2**-8, atol=2048 * 2**-20)


@mf.kernel
def convolve(x, w):
    y = mf.empty((x.shape[0] - 2, x.shape[1] - 2), "f32")
    for i, j in mf.grid(i=y.shape[0], j=y.shape[1]):
        total = mf.zeros((i, j))
        for r in mf.loop(r=3):
            for s in mf.loop(s=3):
                total += (x[i + r, j + s] * w[r, s]).sum(r, s)
        y[i, j] = total
    return y


def test_pins_never_omit_work():
    """NVlabs/timeloop#187"""
    x, w = np.ones((10, 12), np.float32), 2.0 ** np.arange(9, dtype=np.float32).reshape(3, 3)
    steps = {"blocks.r": 1, "blocks.s": 1}
    for impossible in (steps, {"fold": "r:0"}, {"blocks.r": 0}, {"order": "i"}):
        with pytest.raises(mf.Error):
            mf.compile(convolve, x, w, target="wormhole", pin=impossible)
    # Each of the nine taps sets its own bit, once.
    assert (mf.compile(convolve, x, w, target="softhier", pin=steps)(x, w) == 511).all()


def test_a_kernel_that_cannot_fit_names_the_shortfall():
    """NVlabs/timeloop#99"""
    tiny = {"core.memory.size": "1 KiB", "core.memory.reserved": 0}
    with pytest.raises(mf.Error, match=r"needs [\d,]+ bytes of l1 .* has 1,024: [\d,]+ short.*core\.memory\.size"):
        mf.compile("matmul", bf16(256, 256), bf16(256, 256), target="wormhole", set=tiny)


@pytest.mark.slow
def test_narrower_links_cost_time():
    """NVlabs/timeloop#136"""
    times = []
    for width in (32, 8, 2):
        links = {f"chip.networks.{name}.bytes_per_cycle": width for name in ("noc0", "noc1")}
        times.append(
            mf.compile("matmul", bf16(1024, 1024), bf16(1024, 1024), target="wormhole", set=links).timing.cycles
        )
    assert times[0] < times[1] < times[2] / 2


@pytest.mark.slow
def test_the_same_inputs_give_the_same_plan():
    """KULeuven-MICAS/zigzag#72"""
    arguments = ["plan", "matmul", "-t", "wormhole", "-i", "a=104x104:bf16", "-i", "b=104x104:bf16", "--no-cache"]
    settings = [
        {"PYTHONHASHSEED": str(n), "OPENBLAS_NUM_THREADS": str(n), "NUMBA_NUM_THREADS": str(n)} for n in (1, 2, 3)
    ]
    first, *others = (as_json(*arguments, env=os.environ | setting) for setting in settings)
    assert others == [first, first]
