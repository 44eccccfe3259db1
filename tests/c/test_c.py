"""Emitted C builds without a warning and gives NumPy's values. `make test-c` installs what this needs."""

import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from support import machines
from support.awkward_kernels import on_views
from support.device_kernels import two_layers
from support.emitted import EXAMPLES, QKV, converted, doubled_in_place, library
from support.plans import draw_plan
from support.runs import examples
from support.varying import CLOSE, VARYING

import meshfold as mf
from meshfold.dtypes import as_dtype
from meshfold.errors import Infeasible
from meshfold.plan.problem import Problem

MESH = {"target": "softhier", "set": {"chip.array.shape": "4x4"}}
MULTICAST = {"moves.a.share": "multicast", "moves.b.share": "multicast"}
DATAFLOWS = {
    "SUMMA": ("mf_send", "matmul", {"fold": "m:4 n:4", "blocks.k": 24, **MULTICAST}),
    "split-K-tree": ("mf_send", "matmul", {"fold": "m:2 n:2 k:4", "combine": "tree"}),
    "split-K-network": ("mf_collect", "matmul", {"fold": "m:2 n:2 k:4", "combine": "network"}),
    "attention": ("mf_send", "attention", {"fold": "batch:2 head:2 group:2 m:2", "moves.k.share": "forward"}),
}


def dataflow(name):
    _, kernel, pins = DATAFLOWS[name]
    example = (
        library("matmul", a=(250, 100), b=(100, 120)) if kernel == "matmul" else library(kernel, **QKV, causal=True)
    )
    return example, example.compile(**MESH, pin=pins)


@pytest.mark.parametrize("name", DATAFLOWS)
def test_dataflows_under_sanitizers_and_on_risc_v(name, folder):
    example, compiled = dataflow(name)
    files = compiled.emit("c", folder.path)
    assert any(DATAFLOWS[name][0] in path.read_text() for path in files if path.name.startswith("mover"))
    for how in ("optimised", "threads", "addresses", "risc-v"):
        assert example.verdict(folder.make(how).run(*example.arrays)).ok, how


@pytest.mark.parametrize(
    ("right", "wrong", "how", "complaint"),
    [
        (r"c_tensor, \(.*\) \* 2,", "c_tensor, 0,", "threads", "data race"),
        (r"(\[a_queue\] = \{.*), \d+(, \d+\})", r"\1, 64\2", "addresses", "heap-buffer-overflow"),
        (r"mf_await\(self, MF_WRITES\)", "", "quick", "without awaiting"),
    ],
    ids=["race", "overrun", "no-await"],
)
def test_a_broken_program_is_found(right, wrong, how, complaint, folder):
    example, compiled = dataflow("SUMMA")
    for path in compiled.emit("c", folder.path):
        path.write_text(re.sub(right, wrong, path.read_text()))
    finished = folder.make(how).attempt(*example.arrays)
    assert finished.returncode
    assert complaint in finished.stderr.decode()


def test_views_that_a_host_passes_and_unsigned_bytes(folder):
    x, y = (np.arange(6 * width).reshape(6, width).astype(np.uint8) for width in (50, 20))
    mf.compile(on_views, x, y, **MESH).emit("c", folder.path)
    assert folder.make("addresses").run(x, y) == np.hstack([0 * y, x[:, 5:25] + y]).tobytes()


def test_the_device_code_is_freestanding(folder):
    files = dataflow("attention")[1].emit("c", folder.path)
    sources = [path for path in files if path.suffix == ".c" and path.parent.name != "pthreads"]
    compiler, linked = ["riscv64-linux-gnu-gcc", "-march=rv32imf", "-mabi=ilp32f"], folder.path / "device.o"
    headers = subprocess.check_output([*compiler, "-print-file-name=include"], text=True).strip()
    flags = ["-std=c11", "-O2", "-ffreestanding", "-nostdinc", "-nostdlib", "-fno-pic", "-r", "-Wall", "-Werror"]
    subprocess.run([*compiler, *flags, "-isystem", headers, "-I", folder.path, *sources, "-o", linked], check=True)
    needed = subprocess.check_output(["riscv64-linux-gnu-nm", "-uj", linked], text=True).split()
    assert "mf_read" in needed
    assert {name for name in needed if not name.startswith(("mf_", "__"))} <= {"expf", "memset", "memcpy"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_kernels(name, folder):
    example = EXAMPLES[name]()
    compiled = example.compile("softhier", set={"chip.array.shape": "2x2"})
    assert example.verdict(folder.build(compiled).run(*example.arrays)).ok


@pytest.mark.parametrize("name", machines.TEXTS)
@settings(
    max_examples=examples(2),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_any_legal_plan(name, folder, tmp_path, data):
    (target := tmp_path / "machine.toml").write_text(machines.TEXTS[name])
    example = EXAMPLES[data.draw(st.sampled_from(list(EXAMPLES)))]()
    plan = draw_plan(data.draw, Problem.of(example.kernel.trace(example.arguments).kernel, machines.machine(name)))
    try:
        compiled = example.compile(target, plan=plan)
    except Infeasible:
        reject()
    how = data.draw(st.sampled_from(["threads", "addresses"]))
    assert example.verdict(folder.build(compiled, how).run(*example.arrays)).ok


def test_atomics_and_stores_that_are_loaded_again(folder):
    stateful = pytest.importorskip("support.stateful", reason="Triton is not installed")
    arguments, expected = stateful.tallied()
    raw = folder.build(mf.compile(stateful.tally, **arguments, **MESH), "threads").run(*arguments.values())
    assert raw == b"".join(values.tobytes() for values in expected.values())


def test_an_index_outside_its_tensor_is_reported(folder):
    example = EXAMPLES["embedding"]()
    folder.build(example.compile(**MESH))
    for outside in (-1, 50, 2**62):
        example.arguments["ids"][2, 5] = outside
        assert b"an index into table is outside 0 to 49" in folder.attempt(*example.arrays).stderr


def test_a_spyre_plan_with_its_ordered_signals(folder):
    example = library("matmul", "f16", a=(64, 256), b=(256, 128))
    assert example.verdict(folder.build(example.compile("spyre"), "threads").run(*example.arrays)).ok


def test_a_wormhole_plan_with_bf16_sums(folder):
    example = library("attention", **QKV, causal=True)
    compiled = example.compile("wormhole", set={"chip.array.shape": "4x2"}, accumulate="bf16")
    assert example.verdict(folder.build(compiled).run(*example.arrays), "bf16").ok


@pytest.mark.parametrize("dtype", ["f16", "bf16", "fp8"])
def test_narrow_floats_convert_as_ml_dtypes_does(dtype, folder):
    narrow = as_dtype(dtype).numpy
    every = np.arange(256**narrow.itemsize).astype(f"u{narrow.itemsize}").view(narrow).reshape(-1, 64)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        half_step = 1 << 22 - ml_dtypes.finfo(narrow).nmant
        ties = [(exact.view(np.int32) + half_step + nudge).view(np.float32) for nudge in (-1, 0, 1)]
        for source, target in ((every, np.dtype(np.float32)), (np.concatenate([*ties, exact / 2, exact * 3]), narrow)):
            raw = folder.build(mf.compile(converted, source, target, **MESH), "quick").run(source)
            got, wanted = np.frombuffer(raw, target), source.astype(target).ravel()
            np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))


def test_two_launches_and_their_other_plans(folder):
    x, w1, w2 = (np.random.default_rng(0).integers(-3, 4, shape).astype("f4") for shape in ((70, 9), (9, 40), (40, 20)))
    folder.build(mf.compile(two_layers, x, w1, w2, **MESH), top=2)
    assert (folder.path / "launch1/plan2/compute.c").exists()
    assert folder.run(x, w1, w2) == (x @ w1 @ w2).tobytes()
    folder.make("quick", CPPFLAGS="-DLAUNCH1=meshfold_two_layers_launch1_plan2")
    assert folder.run(x, w1, w2) == (x @ w1 @ w2).tobytes()


def test_a_model(folder, tmp_path):
    pytest.importorskip("onnx")
    models = pytest.importorskip("support.exported", reason="PyTorch is not installed")
    path, x, expected = models.exported("Block", tmp_path)
    folder.build(mf.compile(path, x, **MESH, tune=False))
    result = np.frombuffer(folder.run(x, *models.weights_in(folder.path).values()), np.float32)
    np.testing.assert_allclose(result, expected.ravel(), **models.CLOSE)


def test_an_argument_is_written_in_place_and_must_be_as_planned(folder):
    x = np.arange(35, dtype=np.float32).reshape(5, 7)
    assert folder.build(mf.compile(doubled_in_place, x, **MESH)).run(x) == (2 * x).tobytes()
    assert b"shorter" in folder.attempt(x[1:]).stderr
    main = folder.path / "pthreads/main.c"
    main.write_text(main.read_text().replace("{5, 7}", "{7, 5}"))
    assert folder.make("quick").attempt(x).stderr == b"x must be 5x7:f32, as it was planned\n"


def test_names_that_c_would_misread(folder, tmp_path):
    @mf.kernel
    def main(mf_, été):
        y = mf.empty(mf_.shape, "f32", '../*/"??/\n')
        for m, n in mf.grid(size=mf_.shape[0], floor=mf_.shape[1]):
            y[m, n] = mf_[m, n] - été[n]
        return y

    x = np.arange(6000, dtype=np.float32).reshape(60, 100)
    for level in ("t", "div"):
        (target := tmp_path / "machine.toml").write_text(machines.TEXTS["mesh"].replace("core", level))
        compiled = mf.compile(main, x, x[1], target=target, pin={"blocks.size": 8, "blocks.floor": 8})
        assert folder.build(compiled, "quick").run(x, x[1]) == (x - x[1]).tobytes()


def test_the_guide(tmp_path):
    text = Path("docs/c.md").read_text()
    commands, script = (re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1] for language in ("sh", "python"))
    subprocess.run(
        ["sh", "-ec", commands.replace("meshfold", f"{sys.executable} -m meshfold")], cwd=tmp_path, check=True
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_block_floats_are_refused(folder):
    compiled = mf.compile("softmax", mf.Tensor((32, 32), "bfp8"), target="wormhole")
    with pytest.raises(mf.Error, match="x is bfp8, which the C back end lacks"):
        compiled.emit("c", folder.path)
    assert not folder.path.exists()


@pytest.mark.parametrize("name", ["all-sides", "mean", "causal"])
def test_one_program_serves_every_length(name, folder):
    case = VARYING[name]
    command = folder.build(compiled := case.compile(**MESH, tune=False)).command
    for lengths, arrays, expected in case.calls():
        folder.command = [*command, *(str(lengths[key]) for key in compiled._planned.module.dims)]
        result = np.frombuffer(folder.run(*arrays.values()), np.float32)
        np.testing.assert_allclose(result.reshape(expected.shape), expected, **CLOSE)
