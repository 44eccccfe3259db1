"""One compilation serves every length up to its maximum."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support import cases
from support.stages import TWO_BY_TWO
from support.varying import CLOSE, TOKENS, VARYING

import meshfold as mf

CPU = {"target": "cpu", "tune": False}
TRITON_MATMUL = f"{Path(__file__).parents[2]}/examples/triton_matmul.py:matmul"


def check(case, compiled):
    for _, arrays, expected in case.calls():
        np.testing.assert_allclose(compiled(**arrays), expected, **CLOSE)


@pytest.mark.parametrize("steering", [CPU, TWO_BY_TWO], ids=["cpu", "wormhole"])
@pytest.mark.parametrize("name", VARYING)
@pytest.mark.slow
def test_kernels(name, steering):
    check(VARYING[name], VARYING[name].compile(**steering))


@pytest.mark.slow
@pytest.mark.parametrize("steering", [CPU, TWO_BY_TWO], ids=["cpu", "wormhole"])
@pytest.mark.parametrize("name", ["rows", "depth"])
def test_a_triton_host(name, steering):
    pytest.importorskip("triton")
    case = VARYING[name]._replace(source=TRITON_MATMUL)
    check(case, case.compile(**steering))


def test_a_triton_kernel_with_a_program_for_each_row():
    kernels = pytest.importorskip("support.triton_kernels")
    case = VARYING["softmax"]._replace(source=kernels.online_softmax, shapes={"x": (TOKENS, 50)})
    check(case, case.compile(**TWO_BY_TWO))


def test_a_shorter_call_is_quicker_and_the_plans_replay(tmp_path):
    case = VARYING["rows"]
    compiled = case.compile(**TWO_BY_TWO)
    assert compiled.timing_at(tokens=10).cycles < compiled.timing_at(tokens=150).cycles == compiled.timing.cycles
    compiled.save_plan(tmp_path / "plan.json")
    replayed = case.compile(**TWO_BY_TWO, plan=tmp_path / "plan.json")
    assert replayed.timing_at(tokens=70).cycles == compiled.timing_at(tokens=70).cycles
    check(case, pickle.loads(pickle.dumps(replayed)))


@pytest.mark.parametrize(
    ("rows", "complaint"), [(0, r"tokens is 0, and matmul takes 1 to 150\."), (151, "151.*with a larger maximum")]
)
def test_a_length_outside_its_range_is_refused(rows, complaint):
    compiled = VARYING["rows"].compile(**TWO_BY_TWO)
    with pytest.raises(mf.Error, match=complaint):
        compiled(np.zeros((rows, 40), np.float32), np.zeros((40, 70), np.float32))
    with pytest.raises(mf.Error, match=complaint):
        compiled.timing_at(tokens=rows)


def test_sizes_that_share_a_length_must_agree():
    with pytest.raises(mf.Error, match="b is 6x70:f32, but this was compiled for 5x70:f32"):
        VARYING["depth"].compile(**CPU)(cases.normal((40, 5), "f32"), cases.normal((6, 70), "f32"))


def test_a_branch_on_a_length_is_refused():
    @mf.kernel
    def branching(x):
        for m in mf.grid(m=x.shape[0]):
            x[m] = x[m] * (2 if x.shape[0] > 7 else 3)

    with pytest.raises(mf.Error, match=r"test_run_time_lengths.py:\d+: whether 7 < tokens must be known"):
        mf.compile(branching, mf.Tensor((TOKENS,), "f32"), **CPU)


def test_the_command_line(call):
    inputs = ["-i", "a=tokensx40:bf16", "-i", "b=40x70:bf16", "--dim", "tokens=150", "--no-tune"]
    status, output, _ = call("run", "matmul", "-t", "wormhole", *inputs, "--at", "tokens=45")
    assert status == 0
    assert "tokens=45:" in output and "values      ok" in output
    status, _, complaint = call("plan", "matmul", "-t", "wormhole", *inputs, "--at", "token=45")
    assert status == 2 and "unknown length 'token'" in complaint
