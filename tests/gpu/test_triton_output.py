"""Emitted Triton gives NumPy's values in Triton's interpreter, and compiles for sm_90. `make test-gpu` runs this."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.testing
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from support import gpu, varying
from support.device_kernels import centre_columns, two_layers
from support.emitted import EXAMPLES, converted
from support.exported import CLOSE, exported, weights_in
from support.plans import draw_plan
from support.runs import examples
from support.stateful import tallied, tally

import meshfold as mf
from meshfold.dtypes import as_dtype
from meshfold.errors import Infeasible
from meshfold.machine.load import load_machine
from meshfold.plan.problem import Problem

SMALL = {"target": "h100", "set": {"chip.array.shape": "6x1"}}


def cubins(compiled, folder, configurations=slice(None)):
    compiled.emit("triton", folder)
    kernels = gpu.compile_for_sm90(folder, compiled._launches[0].problem.tensors.values(), configurations)
    assert kernels
    for kernel in kernels:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert ".target sm_90a" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 227 * 1024
    return kernels


@pytest.mark.parametrize("name", EXAMPLES)
def test_kernels(name, interpret, tmp_path):
    example = EXAMPLES[name]()
    compiled = example.compile(**SMALL)
    for result in interpret(compiled, example.arguments):
        assert result.shape == example.expected.shape
        assert example.verdict(result.tobytes()).ok
    cubins(compiled, tmp_path / "emitted", slice(1))


def test_a_product_is_pipelined_on_the_tensor_cores(tmp_path):
    a = mf.Tensor((768, 768), "bf16")
    pins = {"fold": "m:2 n:3", "blocks.m": 128, "blocks.n": 256, "blocks.k": 64, "moves.a.depth": 3}
    (kernel,) = cubins(mf.compile("matmul", a, a, **SMALL, pin=pins), tmp_path, slice(1))
    assert "wgmma.mma_async" in kernel.asm["ptx"]
    assert kernel.metadata.shared == 3 * (128 + 256) * 64 * 2


@pytest.mark.parametrize(
    ("name", "fold"), [("matmul-transposed", "k:2"), ("decode", "n:5"), ("max_pool2d", "channel:2 tap:3")]
)
def test_a_split_loop_is_merged_by_the_last_part(name, fold, interpret, tmp_path):
    example = EXAMPLES[name]()
    compiled = example.compile(**SMALL, pin={"fold": fold})
    (result,) = interpret(compiled, example.arguments, top=1)
    assert example.verdict(result.tobytes()).ok
    assert "acq_rel" in cubins(compiled, tmp_path / "compiled", slice(1))[0].asm["ptx"]


@settings(max_examples=examples(10), derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_legal_plan(interpret, data):
    example = EXAMPLES[data.draw(st.sampled_from(list(EXAMPLES)))]()
    problem = Problem.of(example.kernel.trace(example.arguments).kernel, load_machine(SMALL["target"], SMALL["set"]))
    try:
        compiled = example.compile(**SMALL, plan=draw_plan(data.draw, problem))
    except Infeasible:
        reject()
    (result,) = interpret(compiled, example.arguments)
    assert example.verdict(result.tobytes()).ok


def test_atomics_and_stores_that_are_loaded_again(interpret, tmp_path):
    arguments, expected = tallied()
    compiled = mf.compile(tally, **arguments, **SMALL)
    (tensors,) = interpret(compiled, arguments, top=1)
    for name, values in expected.items():
        np.testing.assert_array_equal(tensors[name], values)
    cubins(compiled, tmp_path / "compiled", slice(1))


def test_a_maximum_passes_nan_on(interpret):
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    x[2, 1] = np.nan
    (result,) = interpret(mf.compile(centre_columns, x, **SMALL), {"x": x}, top=1)
    np.testing.assert_array_equal(result, x - x.max(0))


@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_the_interpreter_rounds_narrow_floats_to_even(dtype, interpret):
    x = (np.arange(-2048, 2048) * 2.0 ** np.array([[-18], [-12], [-3]])).astype(np.float32)
    (result,) = interpret(mf.compile(converted, x, dtype, **SMALL), {"x": x}, top=1)
    np.testing.assert_array_equal(result.astype(np.float32), x.astype(as_dtype(dtype).numpy).astype(np.float32))


@mf.kernel
def squares_of_a_row(x, row, limit, fill):
    y = mf.empty(x.shape[1:], "f32")
    for n in mf.grid(n=x.shape[1]):
        y[n] = mf.where((limit[0] < 0) | (x[row[0], n] < limit[0]), x[row[0], n] ** 2, fill)
    return y


@pytest.mark.parametrize("fill", [float("inf"), np.float32(7)])
def test_scalars_meet_blocks_and_arguments_have_no_literal(fill, interpret):
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    arguments = {"x": x, "row": np.int32([1]), "limit": np.float32([8]), "fill": fill}
    (result,) = interpret(mf.compile(squares_of_a_row, **arguments, **SMALL), arguments, top=1)
    np.testing.assert_array_equal(result, [25, 36, 49, fill, fill])


def test_an_index_outside_its_tensor_is_reported(interpret, tmp_path):
    example = EXAMPLES["embedding"]()
    compiled = example.compile(**SMALL)
    example.arguments["ids"][2, 5] = 50
    with pytest.raises(Exception, match="an index into table is outside 0 to 49"):
        interpret(compiled, example.arguments)
    assert "__assertfail" in cubins(compiled, tmp_path / "compiled", slice(1))[0].asm["ptx"]


def test_two_launches(interpret, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"x": (70, 9), "w1": (9, 40), "w2": (40, 20)}
    arguments = {name: random.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()}
    for result in interpret(mf.compile(two_layers, **arguments, **SMALL), arguments):
        np.testing.assert_array_equal(result, np.linalg.multi_dot(list(arguments.values())))
    assert (tmp_path / "emitted/launch1/kernel.py").exists()


@pytest.mark.parametrize("name", ["Block", "Convolutions"])
def test_a_model(name, interpreter, tmp_path):
    path, x, expected = exported(name, tmp_path)
    model = mf.compile(path, x, **SMALL, tune=False)
    model.emit("triton", tmp_path, top=1)
    (result,) = interpreter(gpu.interpret, tmp_path, {"x": x, **weights_in(tmp_path)})
    np.testing.assert_allclose(result, expected, **CLOSE)
    assert {placement.memory for plan in model.plan for placement in plan.tensors.values()} == {"dram"}


def test_offsets_past_32_bits(tmp_path):
    @mf.kernel
    def sampled(x):
        y = mf.empty((64, 64), x.dtype)
        for m, n in mf.grid(m=64, n=64):
            y[m, n] = x[m * 1024, n]
        return y

    for columns, is_wide in ((2**14, False), (2**16, True)):
        (kernel,) = cubins(mf.compile(sampled, mf.Tensor((2**16, columns), "i8"), **SMALL), tmp_path, slice(1))
        assert bool(re.search(r"arith.muli .*xi64>", kernel.asm["ttir"])) == is_wide


def test_names_that_python_would_misread(interpret):
    @mf.kernel
    def place(tl, device):
        y = mf.empty(tl.shape, "f32", '"""\n../exp')
        for m, n in mf.grid(range=tl.shape[0], program=tl.shape[1]):
            y[m, n] = tl[m, n] - device[n] * device[m]
        return y

    x = np.arange(3600, dtype=np.float32).reshape(60, 60)
    (result,) = interpret(mf.compile(place, x, x[1], **SMALL), {"tl": x, "device": x[1]}, top=1)
    np.testing.assert_array_equal(result, x - np.outer(x[1], x[1]))


@pytest.fixture
def softmax(tmp_path):
    mf.compile("softmax", mf.Tensor((64, 100), "f32"), **SMALL).emit("triton", tmp_path)
    return gpu.load(tmp_path)


def test_other_arguments_are_refused(softmax):
    x = torch.zeros(64, 100)
    for arguments, message in (
        ([x[1:]], r"x is \(63, 100\) torch.float32, but this was planned for \(64, 100\)"),
        ([x.half()], "torch.float16"),
        ([x.T.contiguous().T], "contiguous"),
        ([x.numpy()], "must be a torch tensor"),
        ([x, "bf16"], "out_dtype is 'bf16', but this was planned for None"),
        ([x], "on one GPU"),
    ):
        with pytest.raises(ValueError, match=message):
            softmax["ENTRY"](*arguments)


def test_a_written_argument_may_not_overlap_another(tmp_path, monkeypatch):
    @mf.kernel
    def copy(x, y):
        for n in mf.grid(n=8):
            y[n] = x[n]

    mf.compile(copy, *[mf.Tensor((8,), "f32")] * 2, **SMALL).emit("triton", tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    op, room = gpu.load(tmp_path), torch.zeros(16)
    op["LAUNCHES"][0][:] = [lambda x, y: None]
    op["copy"](room[:8], room[8:])
    for x, y in ((room[:8], room[7:15]), (room[7:15], room[:8])):
        with pytest.raises(ValueError, match="y is written, and overlaps"):
            op["copy"](x, y)


def test_tuning_keeps_the_fastest_configuration_that_fits(softmax, monkeypatch):
    def too_large(x, y):
        raise triton.OutOfResources(2, 1, "shared memory")

    def slow(x, y):
        return y.fill_(5).max()

    def quick(x, y):
        return y.fill_(3).max()

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton.testing, "do_bench", lambda call, return_mode: float(call()))
    x, (configs,) = torch.zeros(64, 100), softmax["LAUNCHES"]
    configs[:] = [too_large, slow, quick]
    assert softmax["tune"](x) == [[3, 5, float("inf")]]
    assert (softmax["ENTRY"](x) == 3).all()
    configs[:] = [too_large, slow, quick]
    assert (softmax["ENTRY"](x) == 5).all()


def test_a_plan_for_another_machine_is_refused(tmp_path):
    with pytest.raises(mf.Error, match="Use -t h100"):
        mf.compile("softmax", mf.Tensor((32, 32), "f32"), target="wormhole").emit("triton", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_benchmark_checks_values_without_a_gpu():
    command = [sys.executable, "benchmarks/gpu.py", "causal"]
    rows = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, text=True).splitlines()
    assert rows[-1].startswith("attention")


def test_the_guide(tmp_path):
    text = Path("docs/gpu.md").read_text()
    command, script = (re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1] for language in ("sh", "python"))
    subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("name", varying.VARYING)
def test_one_op_serves_every_length(name, interpret):
    case = varying.VARYING[name]
    compiled = case.compile(**SMALL, tune=False)
    for _, arrays, expected in list(case.calls())[::2]:
        (result,) = interpret(compiled, arrays, top=1)
        np.testing.assert_allclose(result, expected, **varying.CLOSE)
