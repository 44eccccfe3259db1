"""Element-wise expressions on the stack: drawn at random, as PyTorch's activations, and at extreme arguments."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from cases import Case
from checking import check
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from stack.install import CHIPS
from stack.session import run_on_stack
from support.expressions import draw_expression, in_numpy, kernel_of
from support.stages import TWO_BY_TWO, bf16, elementwise

import meshfold as mf
from meshfold.frontends.dsl.values import apply

EACH_STEP = 2**-7
"""The most that one product or one function is off by, as a part of its result."""
DEPTH = 4
NESTED_WHERE = ("select", ("lt", 0.0, "x"), 1.0, ("select", ("lt", "x", 0.0), -1.0, 0.0))


def case_of(expressions, accumulate="f32"):
    def expected(x, y, row):
        return np.stack([in_numpy(expression, x, y, row) for expression in expressions])

    tensors = {"x": "40x64:bf16", "y": "40x64:bf16", "row": "64:bf16"}
    return Case(kernel_of(*expressions), tensors, expected, options={"accumulate": accumulate}, error=DEPTH * EACH_STEP)


@settings(
    max_examples=int(os.environ.get("MESHFOLD_EXAMPLES", 6)),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_expression(data):
    case = case_of([draw_expression(data.draw, DEPTH) for _ in range(2)], data.draw(st.sampled_from(["f32", "bf16"])))
    with tempfile.TemporaryDirectory() as folder:
        check(case, data.draw(st.sampled_from(CHIPS)), Path(folder))


@pytest.mark.quick
def test_a_nested_where_and_a_group_that_is_split(tmp_path):
    crowded = ("select", ("le", "y", "row"), NESTED_WHERE, ("select", ("ne", "x", "y"), NESTED_WHERE[3], "position"))
    wide = ("max", ("select", ("lt", "x", "y"), 3.0, 0.25), ("select", ("le", "y", 0.25), -1.0, 3.0))
    case = case_of([NESTED_WHERE, crowded, ("min", wide, ("max", (*wide[2][:2], 1.0, 0.0), (*wide[1][:2], 0.0, 1.0)))])
    check(case, "wormhole", tmp_path)
    assert "spill" in (tmp_path / "kernels/compute.cpp").read_text()


@pytest.mark.parametrize("layer", ["Softplus", "ELU", "Mish"])
def test_an_activation(layer, tmp_path):
    torch = pytest.importorskip("torch")
    module, planned = getattr(torch.nn, layer)(), []
    torch.compiler.reset()
    torch.compile(module, backend="meshfold", options=TWO_BY_TWO | {"planned": planned})(torch.ones(64, 64).bfloat16())
    planned[0].emit("metalium", tmp_path)
    finished = run_on_stack("wormhole", tmp_path / "op.py", "--repeats", 0, "--save", tmp_path / "run.npz")
    assert finished.status == 0, finished.output
    x, computed = np.load(tmp_path / "run.npz").values()
    # The result is rounded to bf16. Before that come up to two products, for which HiFi2 cuts an f32 to 7 bits,
    # and half a dozen readings from L1, which cut it to 11.
    np.testing.assert_allclose(computed, module(torch.from_numpy(x)), rtol=2**-8 + 2 * 2**-6 + 6 * 2**-10)


EXTREMES = {
    "sin": (np.sin, [2.0**33, -(2.0**100), 2.0**20, 3.0], [0.0] * 4),
    "cos": (np.cos, [2.0**33, -(2.0**100), 2.0**20, 3.0], [0.0] * 4),
    "pow": (np.power, [1.0, -2.0, 0.5, 0.0], [math.inf, 3.0, math.inf, 0.0]),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_arguments(name, tmp_path):
    reference, *columns = EXTREMES[name]
    operands = np.array(columns)[: reference.nin]
    kernel = elementwise(lambda x, y: apply(name, *(x, y)[: reference.nin]))
    mf.compile(kernel, bf16(1, 4), bf16(1, 4), **TWO_BY_TWO).emit("metalium", tmp_path)
    np.save(tmp_path / "given.npy", np.array(columns)[:, None])
    (script := tmp_path / "script.py").write_text(
        "import numpy as np, op, ttnn\n"
        "device = ttnn.open_device(device_id=0)\n"
        "x, y = (op.upload('x', each, device) for each in np.load(op.HERE / 'given.npy'))\n"
        "np.save(op.HERE / 'result.npy', op.mapped(x, y).cpu().to_list())\n"
    )
    finished = run_on_stack("wormhole", script)
    assert finished.status == 0, finished.output
    np.testing.assert_allclose(np.load(tmp_path / "result.npy")[0], reference(*operands), rtol=EACH_STEP)
