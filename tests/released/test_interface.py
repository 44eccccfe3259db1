"""A program written against the release 6b13f24: each public name, keyword, flag and JSON field. Only add to it."""

import importlib.util
import json
import math
import re
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
from support.cases import normal, softmax
from support.released import FILES, PLANS

import meshfold as mf

SMALL = {"target": "wormhole", "set": {"chip.array.shape": "2x2"}, "tune": False}
STEERING = {
    "pin": {"blocks.m": 32},
    "set": {"chip.array.shape": [2, 2]},
    "plan": None,
    "baseline": None,
    "layout": None,
    "no_cache": True,
    "tune": False,
    "fidelity": "HiFi4",
    "accumulate": "f32",
    "exp": "fast",
}
TIMING = {
    **dict.fromkeys(("cycles", "bound_cycles", "model_cycles", "dram_bytes", "scratchpad_bytes"), int),
    **{"seconds": float, "utilization": float, "bottleneck": str, "method": str, "plan": dict},
}
PLANNING_FLAGS = (
    "-t --target -i --input --pin --set --plan --save-plan --baseline --layout --no-cache --fidelity --accumulate "
    "--exp --out-dtype --print-ir --json --seed --no-tune --report --trace"
)
FLAGS = {
    "plan": PLANNING_FLAGS,
    "run": f"{PLANNING_FLAGS} --save",
    "emit": f"{PLANNING_FLAGS} --to -o --output --top",
    "explore": "-o --output --workers --scheduler",
    "opt": "-p --passes -t --target --plan --pin --set -o --output",
    "dataflow-scheduler": "-kEmitDFIR --kEmitDFIR -device --device -split-dfir-output-dir --split-dfir-output-dir -o "
    "-mlir-print-ir-before-all --mlir-print-ir-before-all -mlir-print-ir-after-all --mlir-print-ir-after-all "
    "-debug-only --debug-only -i --input --pin --layout",
}
STAGES = (
    "kernel specialize schedule-compute share-buffers distribute merge-partials insert-transfers order-signals "
    "assign-addresses split-engines"
)
PRESETS = (
    "blackhole blackhole-120 cerebras cpu cpu-avx2 cpu-avx512 cpu-neon h100 ipu softhier spyre tpu-v3 wormhole "
    "wormhole-galaxy wormhole-n300 xdna2"
)
LIBRARY = {
    "matmul": "a b bias activation transpose_a transpose_b",
    "softmax": "x",
    "rms_norm": "x weight eps",
    "layer_norm": "x weight bias eps",
    "swiglu": "gate up",
    "rope": "x cos sin",
    "embedding": "ids table",
    "attention": "q k v causal scale",
    "decode": "q k v scale",
    "paged_decode": "q k v table lengths scale",
    "conv2d": "x w bias stride padding dilation groups",
    "max_pool2d": "x size stride padding",
    "avg_pool2d": "x size stride padding",
    "chunk_scan": "cb x dt da c states skip",
}
A, B = normal((40, 64), "f32"), normal((64, 48), "f32")
MATMUL = ["matmul", "-t", "wormhole", "--set", "chip.array.shape=2x2", "-i", "a=40x64:bf16", "--input", "b=64x48:bf16"]
CLOSE = {"rtol": 2**-16, "atol": 2**-16}
"""Sums of 64 terms of size 1, each addition off by 2**-24 of up to 8, and a few roundings more."""


@mf.kernel
def whole_language(x, w, ids):
    (M, K), N = x.shape, w.shape[1]
    mf.require(x.ndim == 2, "x must be a matrix")
    y, summary = mf.empty((M, N), x.dtype, name="y"), mf.empty((M,), "f32")
    n = mf.axis(n=N)
    for m in mf.grid(m=M):
        total, top = mf.zeros((m, n), dtype="f32"), mf.full(m, -math.inf)
        for k in mf.loop(
            k=K, stop=K, combine=lambda a, b: {"total": a.total + b.total, "top": mf.maximum(a.top, b.top)}
        ):
            total += x[m, k] @ w[k, n] - mf.dot(x[m, k], w[k, n].T, k) / 2
            top = mf.maximum(top, x[m, k].max(k))
        steps = 0.0
        for j in mf.loop(j=3, block=1):
            steps = steps * 2 + x.load((m, j - 1), fill=0.0).sum(j)
        size = abs(total) + 1
        value = mf.exp(-size) + mf.log(size) + mf.sqrt(size) * mf.rsqrt(size) + mf.sin(total) ** 2 + mf.cos(total) ** 2
        value += mf.tanh(total) + mf.sigmoid(total) + mf.erf(total) + mf.minimum(total, 0)
        y.store((m, n), mf.where(((m + n) % 2 == 0) | ~(n // 8 < 2), value, 7.0), where=n < N - 1)
        picked = w.load((ids.reshape(-1)[m], n), 0.0, where=n >= 0)
        summary[m] = top + steps + picked.min(n) + ((top > 0) & (top <= 9) ^ (top != top)).to("f32")
    return y, summary


def test_the_language():
    ids = np.arange(40, dtype=np.int32).reshape(4, 10)
    y, summary = mf.compile(whole_language, A, B, ids, **SMALL)(A, B, ids)
    total = A.astype(float) @ B / 2
    value = np.exp(-abs(total) - 1) + np.log(abs(total) + 1) + 2 + np.tanh(total) + 1 / (1 + np.exp(-total))
    value += np.vectorize(math.erf)(total) + np.minimum(total, 0)
    m, n = np.indices(total.shape)
    np.testing.assert_allclose(y, np.where(((m + n) % 2 == 0) | (n >= 16), value, 7) * (n < 47), **CLOSE)
    np.testing.assert_allclose(summary, A.max(1) + 2 * A[:, 0] + A[:, 1] + B[:40].min(1) + 1, **CLOSE)


def test_a_compiled_kernel(tmp_path):
    tensor = mf.Tensor(shape=[40, 64], dtype=np.float32)
    assert (tensor.shape, tensor.dtype.name, tensor.size, str(tensor)) == ((40, 64), "f32", 2560, "40x64:f32")
    compiled = mf.compile("matmul", tensor, b=B, activation="relu", target="wormhole", **STEERING | {"layout": "dram"})
    assert isinstance(compiled, mf.Compiled) and isinstance(mf.__version__, str) and issubclass(mf.Error, Exception)
    np.testing.assert_allclose(compiled(A, b=B), np.maximum(A.astype(float) @ B, 0), **CLOSE)
    assert {name: type(getattr(compiled.timing, name)) for name in TIMING} == TIMING
    assert compiled.timing.kernels == () and compiled.timing.as_json().keys() >= TIMING.keys()
    assert "core grid" in str(compiled) and "<iframe" in compiled._repr_html_()

    plan, level = compiled.plan, compiled.plan.levels["core"]
    assert (plan.kernel, level.blocks["m"], plan.tensors["a"].memory) == ("matmul", 32, "dram")
    assert level.used == math.prod(digit.size for digit in level.fold) == math.prod(map(level.spread, "mnk"))
    for record, fields in (
        (level, "blocks order fold along width deal combine swap_from registers moves datapaths"),
        (level.moves["a"], "mover depth hold share fetcher ahead pack"),
        (plan.tensors["a"], "memory page pitch"),
    ):
        assert all(hasattr(record, name) for name in fields.split())

    compiled.save_plan(path=tmp_path / "plan.json")
    compiled.report(path=str(tmp_path / "plan.html"))
    compiled.trace(path=tmp_path / "trace.json")
    assert "<svg" in (tmp_path / "plan.html").read_text()
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for replayed in (plan, [plan], tmp_path / "plan.json", str(tmp_path / "plan.json")):
        assert mf.compile("matmul", A, B, activation="relu", plan=replayed, **SMALL).plan == plan
    files = compiled.emit(to="mlir", folder=tmp_path / "out", top=1)
    assert {path.name for path in files} >= {"kernel.mlir", "program.mlir"}


def test_other_forms_of_the_keywords():
    assert mf.compile("matmul", A, B, layout={"a": "l1"}, **SMALL).plan.tensors["a"].memory == "l1"
    for baseline in ("naive", "ttnn"):
        assert mf.compile("matmul", A, B, baseline=baseline, accumulate="bf16", **SMALL).timing.cycles > 0
    with pytest.raises(mf.Error):
        mf.compile("matmul", A, A, target=FILES / "machines/mesh.toml")


@mf.kernel
def doubled(x):
    y = mf.empty(x.shape, x.dtype)
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[m, n] = x[m, n] * 2
    return y


def test_launches_under_on_and_from_a_host_function():
    with mf.on(target="wormhole", **STEERING) as launches:
        np.testing.assert_array_equal(doubled(A), 2 * A)
        assert len(launches) == 1
        doubled(B)
    assert isinstance(launches, list) and [launch.plan.kernel for launch in launches] == ["doubled"] * 2
    launch = launches[0]
    assert {name: type(getattr(launch.timing, name)) for name in TIMING} == TIMING
    assert launch.problem.machine.name == "wormhole" and launch.problem.kernel.tensors["x"].shape == A.shape
    assert launch.program.buffers and launch.trace.cycles > 0
    assert (launch.runners_up, launch.executable) == ((), None)

    compiled = mf.compile(lambda x: doubled(doubled(x) + 1), A, **SMALL)
    np.testing.assert_array_equal(compiled(A), 2 * (2 * A + 1))
    assert len(compiled.plan) == len(compiled.timing.kernels) == 2


@pytest.mark.parametrize(("name", "parameters"), LIBRARY.items())
def test_the_library_keeps_its_arguments(name, parameters):
    with pytest.raises(mf.Error, match=re.escape(f"{name}({', '.join(parameters.split())}, out_dtype")):
        mf.compile(name, **SMALL)


def test_an_onnx_model():
    pytest.importorskip("onnx")
    inputs = {"x": A[:, :32], "w": normal((32, 64), "f32"), "v": B[:, :32]}
    model = mf.compile(FILES / "model.onnx", inputs["x"], **SMALL)
    np.testing.assert_allclose(model(*inputs.values()), PLANS["model"].expected(**inputs), **CLOSE)
    np.testing.assert_array_equal(model(**inputs), model(*inputs.values()))
    assert len(model.plan) == len(model.timing.as_json()["kernels"]) > 1


def test_the_options_of_torch_compile():
    torch = pytest.importorskip("torch")
    from meshfold.driver.torch_backend import backend

    x = torch.from_numpy(A)
    for name, options in (("meshfold", {"target": "wormhole", **STEERING}), (backend, {"tune": False})):
        torch.compiler.reset()
        run = torch.compile(lambda x: x.softmax(-1), backend=name, options=options | {"planned": (planned := [])})
        np.testing.assert_allclose(run(x), softmax(A), **CLOSE)
        assert isinstance(planned[0], mf.Compiled) and planned[0].timing.cycles > 0
        np.testing.assert_allclose(planned[0](A), softmax(A), **CLOSE)


@pytest.mark.parametrize("command", FLAGS)
def test_each_command_keeps_its_flags(command, call):
    assert set(re.findall(r"(?<=\s)--?\w[\w-]*", call(command, "--help")[1])) >= set(FLAGS[command].split())


def test_the_flags_work_and_the_json_keeps_its_fields(call, tmp_path):
    flags = "--pin blocks.k=32 --layout c=l1 --no-cache --fidelity LoFi --accumulate f32 --exp fast --out-dtype f32"
    flags += " --seed 3 --no-tune --json --print-ir all"
    files = {flag: tmp_path / name for flag, name in (("--save-plan", "p"), ("--report", "r"), ("--trace", "t"))}
    status, out, err = call("run", *MATMUL, *flags.split(), *sum(files.items(), ()), "--save", tmp_path / "v.npz")
    result = json.loads(out)
    fields = TIMING | {"ok": bool, "max_error": float, "tolerance": float}
    assert status == 0 and result["ok"] and {name: type(result[name]) for name in fields} == fields
    assert all(path.exists() for path in files.values())
    assert set(np.load(tmp_path / "v.npz")) == {"a", "b", "out0"}
    assert set(re.findall(r"^// (\S+)$", err, re.MULTILINE)) >= set(STAGES.split())
    assert "flow.engine" in call("plan", *MATMUL, "--baseline", "ttnn", "--print-ir", "program")[1]

    status, out, _ = call("plan", "matmul", "--target", "nowhere", "--json")
    assert (status, type(json.loads(out)["error"])) == (2, str)
    assert call("--version")[1].startswith("meshfold ")
    assert {line.split()[0] for line in call("targets")[1].splitlines()} >= set(PRESETS.split())


@pytest.mark.parametrize(
    ("to", "target", "names"),
    [
        ("metalium", "wormhole", "op.py check.py reader.cpp compute.cpp writer.cpp"),
        ("c", "wormhole", "Makefile main.c runtime.c"),
        ("dfir", "spyre", "global.mlir local-schedule-0.mlir"),
        ("llvm", "cpu", "kernel.ll kernel.s"),
        ("triton", "h100", "op.py"),
    ],
)
def test_each_back_end_keeps_its_files(to, target, names, call, tmp_path):
    dtype = "bf16" if target == "wormhole" else "f16"
    inputs = ["-i", f"a=64x64:{dtype}", "-i", f"b=64x64:{dtype}", "--no-tune"]
    status, out, err = call(
        "emit", "matmul", "-t", target, *inputs, "--to", to, "--output", tmp_path, "--top", 1, "--json"
    )
    assert status == 0, err
    assert {path.rpartition("/")[2] for path in json.loads(out)["files"]} >= set(names.split())


def test_emitted_metalium_keeps_its_functions(tmp_path, monkeypatch):
    mf.compile("matmul", A, B, **SMALL).emit("metalium", tmp_path)
    monkeypatch.setitem(sys.modules, "ttnn", ttnn := MagicMock())
    specification = importlib.util.spec_from_file_location("op", tmp_path / "op.py")
    specification.loader.exec_module(op := importlib.util.module_from_spec(specification))
    assert op.matmul is op.ENTRY and op.matmul.__code__.co_varnames[:3] == ("a", "b", "bias")
    assert op.memory_config("a") is ttnn.DRAM_MEMORY_CONFIG
    assert op.upload("a", A, ttnn.device) is ttnn.Tensor.return_value
    assert op.load_weights(ttnn.device) == {}
