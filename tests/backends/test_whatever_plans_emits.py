"""Any expression and any access, under any legal plan for Wormhole, has NumPy's values and can be emitted."""

import re
import tempfile
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from support.accesses import draw_copy, under_a_drawn_plan
from support.cases import normal
from support.expressions import draw_expression, in_numpy, kernel_of
from support.plans import draw_plan
from support.runs import as_json, examples
from support.stages import TWO_BY_TWO, all_of, bf16, elementwise

import meshfold as mf
from meshfold.dtypes import as_dtype
from meshfold.errors import Infeasible
from meshfold.ir import flow
from meshfold.ir.interpreter import interpret


@settings(max_examples=examples(20), derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_expression_under_any_plan(data):
    expression = draw_expression(data.draw, data.draw(st.integers(2, 5)))
    shape = data.draw(st.sampled_from([(64, 64), (40, 100), (96, 32)]))
    inputs = {"x": normal(shape), "y": normal(shape, seed=1), "row": normal(shape[1:])}
    steering = TWO_BY_TWO | {"accumulate": data.draw(st.sampled_from(["f32", "bf16"]))}
    searched = mf.compile(kernel_of(expression), **inputs, **steering)
    problem = searched._launches[0].problem
    try:
        plan = replace(draw_plan(data.draw, problem), tensors=searched.plan.tensors)
        drawn = mf.compile(kernel_of(expression), **inputs, **steering, plan=plan)
    except Infeasible:
        reject()
    for compiled in (searched, drawn):
        with tempfile.TemporaryDirectory() as folder:
            assert compiled.emit("metalium", folder)
    blank = {"out": np.zeros((1, *shape), np.float32)}
    tolerance = interpret(problem.kernel, inputs | blank, as_dtype(steering["accumulate"]))["out"].tolerance
    expected = in_numpy(expression, *(each.astype(float) for each in inputs.values()))
    assert (np.abs(drawn(**inputs) - expected) <= tolerance).all(), expression


@settings(max_examples=examples(30), derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_access_under_any_plan(data):
    drawn = draw_copy(data.draw)
    try:
        compiled = under_a_drawn_plan(data.draw, drawn, **TWO_BY_TWO)
    except Infeasible:
        reject()
    np.testing.assert_array_equal(compiled(**drawn.inputs), drawn.in_numpy(**drawn.inputs))
    with tempfile.TemporaryDirectory() as folder:
        assert compiled.emit("metalium", folder)


def test_the_compute_kernel_has_exactly_the_programs_fences_settings_and_steps(tmp_path):
    q = bf16(1, 2, 200, 64)
    compiled = mf.compile("attention", q, q, q, causal=True, pin={"blocks.n": 64}, **TWO_BY_TWO)
    compiled.emit("metalium", tmp_path)
    program, code = compiled._launches[0].program, (tmp_path / "kernels/compute.cpp").read_text()
    calls = Counter(re.findall(r"^ +(\w+)(?:<.*>)?\(", code, re.MULTILINE))

    def emitted(pattern):
        return sum(count for name, count in calls.items() if re.fullmatch(pattern, name))

    parts = Counter(op.setting.data.part for op in all_of(program, flow.ConfigureOp))
    steps = [op for op in all_of(program, flow.StepOp) if op.step.data.unit]
    counts = {
        r"\w+_packer": len(all_of(program, flow.FenceOp)),
        r"\w*reconfig_data_format\w*": parts["first"] + parts["second"] + parts["packer"],
        r"pack_reconfig_l1_acc": parts["accumulate"],
        r"\w+_init": parts["unit"],
        r"matmul_block|(?!pack_)\w+_tiles?(_bcast_\w+|_bitcast)?": len(steps),
        r"start_cutting": len(all_of(program, flow.FillOp)),
        r"pack_tile": len(all_of(program, flow.ComputeOp)),
    }
    assert all(counts.values())
    assert {pattern: emitted(pattern) for pattern in counts} == counts


def test_plan_lists_every_obstacle_with_its_line(tmp_path):
    (source := tmp_path / "kernels.py").write_text(
        "import meshfold as mf\n"
        "@mf.kernel\n"
        "def awkward(x, h):\n"
        "    y = mf.empty((32, 32), 'bf16')\n"
        "    for m, n in mf.grid(m=32, n=32):\n"
        "        shifted = x[m, n + 1]\n"
        "        half = h[m, 2 * n]\n"
        "        y[m, n] = shifted + half\n"
        "    return y\n"
    )
    found = as_json("plan", f"{source}:awkward", "-t", "wormhole", "-i", "x=32x64:bfp8", "-i", "h=32x64:bfp4")
    assert (found["backend"], found["emittable"]) == ("metalium", False)
    assert sorted(re.search(r"kernels\.py:(\d+)", each)[1] for each in found["obstacles"]) == ["6", "7"]


def test_dataflow_ir_lists_every_function_that_it_lacks():
    kernel = elementwise(lambda x, y: mf.sin(x) + mf.cos(x) ** y)
    compiled = mf.compile(kernel, bf16(8, 64), bf16(8, 64), target="spyre", tune=False)
    assert re.findall(r"express the function (\w+)", str(compiled)) == ["sin", "cos", "pow"]


@pytest.mark.parametrize("steering", [{"layout": "free"}, {"accumulate": "bf16"}])
def test_the_search_keeps_to_what_can_be_emitted(steering, tmp_path):
    compiled = mf.compile("matmul", bf16(512, 512), bf16(512, 512), **TWO_BY_TWO | steering)
    assert "ready for --to metalium" in str(compiled) and compiled.emit("metalium", tmp_path)


def test_a_plan_that_is_pinned_to_what_cannot_be_emitted_still_plans_and_says_so(tmp_path):
    with_gaps = {"tensors.a.page": "64x64", "tensors.a.pitch": 4}
    compiled = mf.compile("matmul", bf16(128, 128), bf16(128, 128), pin=with_gaps, **TWO_BY_TWO)
    assert "--layout a=dram" in str(compiled)
    with pytest.raises(mf.Error, match="--layout a=dram"):
        compiled.emit("metalium", tmp_path)


def test_the_advice_for_several_chips_fits_their_grid(tmp_path):
    with pytest.raises(mf.Error, match=r"-t wormhole .*chip\.array\.shape=8x7"):
        mf.compile("softmax", bf16(32, 32), target="wormhole-n300", tune=False).emit("metalium", tmp_path)
