"""Small Triton kernels with random index arithmetic and masks, against Triton's own interpreter."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.runs import examples

import meshfold as mf

triton = pytest.importorskip("triton")

SIZE = 96
SOURCE = """
import triton
import triton.language as tl

@triton.jit
def kernel(x, ids, y):
    p, q = tl.program_id(0), tl.program_id(1)
    r, c = tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]
    everywhere = r * 0 + c * 0
    total = tl.zeros((4, 8), tl.float32)
    for i in range({start}, {stop}):
        at = ({address}) + everywhere
        total += tl.load(x + at, (at >= 0) & (at < {size}) & ({mask}), {fill}) * (i + 1)
    i = 0
    tl.store(y + {place}, {result}, ({keep}) & (everywhere == 0))
"""
LEAVES = ["p", "q", "r", "c", "i", "(p * 4 + r)", "(q * 8 + c)", "(i * 8 + c)", "tl.load(ids + p * 4 + r)"]
CONSTANT = st.sampled_from([1, 2, 3, 5, 8, 12, 32])
INDEX = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "^"]), inner)
        | st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "//", "%", "&"]), CONSTANT)
        | st.builds("tl.{}({}, {})".format, st.sampled_from(["minimum", "maximum"]), inner, CONSTANT)
        | st.builds("{}.to(tl.int64)".format, inner.map("({} + p * 0)".format))
    ),
    max_leaves=4,
)
TEST = st.builds(
    "({} {} {})".format, INDEX.map("({} + everywhere)".format), st.sampled_from(["<", ">=", "!="]), CONSTANT
)
MASK = TEST | st.builds("{} {} {}".format, TEST, st.sampled_from("&|"), TEST)
KERNELS = st.fixed_dictionaries(
    {
        "start": st.sampled_from(["0", "q"]),
        "stop": st.sampled_from(["1", "3", "p + 1", "tl.load(ids + p) % 4"]),
        "address": INDEX | st.builds("{} * 12 + {}".format, INDEX, INDEX),
        "mask": MASK,
        "fill": st.sampled_from([0.0, -3.0]),
        "place": st.sampled_from(
            ["(p * 4 + r) * 16 + q * 8 + c", "(q * 8 + c) * 12 + p * 4 + r", "(q * 3 + p) * 32 + r * 8 + c"]
        ),
        "result": st.sampled_from(["total", "total - tl.max(total, 1)[:, None]", "tl.cumsum(total, 0)"]),
        "keep": MASK,
    }
)


@pytest.fixture(scope="module")
def interpreter():
    pytest.importorskip("torch")
    command = [sys.executable, "tests/support/triton_interpreter.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


@settings(
    phases=[Phase.generate],
    max_examples=examples(25),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(KERNELS)
@pytest.mark.slow
def test_random_kernels(tmp_path, interpreter, parts):
    (path := tmp_path / f"kernel{abs(hash(str(parts)))}.py").write_text(SOURCE.format(size=SIZE, **parts))
    kernel, random = runpy.run_path(path)["kernel"], np.random.default_rng(0)
    x, ids = random.integers(-50, 50, (8, 12)).astype(np.float32), random.integers(0, 20, 12).astype(np.int32)
    ours = np.full((12, 16), 7, np.float32)
    np.savez(f"{path}.npz", x=x, ids=ids, y=ours)
    print(path, 3, 2, file=interpreter.stdin, flush=True)
    try:
        with mf.on("wormhole", set={"chip.array.shape": [2, 1], "core.memory.size": "16 MiB"}, tune=False):
            kernel[(3, 2)](x, ids, ours)
    except mf.Error as error:
        assert "stores nothing" in str(error)  # Then Triton must leave the result untouched too.
    assert interpreter.stdout.readline() == "done\n"
    np.testing.assert_array_equal(ours, np.load(f"{path}.npz")["y"])
