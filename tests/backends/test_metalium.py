"""What needs no Tenstorrent stack: the files, the refusals, and op.py's reference. tests/tenstorrent runs the code."""

import ast
import importlib.util
import itertools
import re
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
from support import device_kernels
from support.cases import normal, numpy_attention
from support.runs import meshfold

import meshfold as mf
from meshfold.backends.metalium.processors import rectangles

SMALL = {"target": "wormhole", "set": {"chip.array.shape": "2x2"}}


def bf16(*shape):
    return mf.Tensor(shape, "bf16")


def load(name, folder, monkeypatch):
    """An emitted module, with a ttnn that only records calls."""
    monkeypatch.setitem(sys.modules, "ttnn", MagicMock())
    specification = importlib.util.spec_from_file_location(name, folder / f"{name}.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.mark.slow
def test_the_command_writes_readable_kernels_whose_size_does_not_grow(tmp_path):
    lengths = []
    for size in (1024, 8192):
        shape, folder = f"{size}x{size}:bf16", tmp_path / str(size)
        arguments = ["-t", "wormhole", "-i", f"a={shape}", "-i", f"b={shape}", "--baseline", "ttnn"]
        finished = meshfold("emit", "matmul", *arguments, "--to", "metalium", "-o", folder)
        assert finished.returncode == 0, finished.stderr
        kernels = [(folder / f"kernels/{name}.cpp").read_text() for name in ("reader", "compute", "writer")]
        assert all("core grid" in kernel for kernel in kernels) and "matmul_block(a_cb, b_cb" in kernels[1]
        lengths.append(sum(kernel.count("\n") for kernel in kernels))
        assert set(re.findall(r"^(?:import|from) (\w+)", (folder / "op.py").read_text(), re.MULTILINE)) <= {
            "ttnn",
            "numpy",  # ttnn depends on it.
            *sys.stdlib_module_names,
        }
    assert lengths[1] < 1.3 * lengths[0]


def expected(folder, monkeypatch, *inputs):
    check = load("check", folder, monkeypatch)
    with np.errstate(all="ignore"):
        return check.expect(check.CASES[0].reference, inputs)[0][0]


def test_the_reference_agrees_with_numpy_and_catches_small_faults(tmp_path, monkeypatch):
    shape = (1, 2, 70, 32)
    mf.compile("attention", *[bf16(*shape)] * 3, causal=True, **SMALL).emit("metalium", tmp_path)
    q, k, v = (normal(shape, seed=seed).astype(float) for seed in range(3))
    result = expected(tmp_path, monkeypatch, q, k, v)
    np.testing.assert_allclose(result.values, numpy_attention(q, k, v, causal=True), atol=1e-7)
    assert result.worst(numpy_attention(q, k[:, :, :64], v[:, :, :64], causal=True)) > 1
    assert result.worst(result.values * 1.25) > 1


@pytest.mark.parametrize("accumulate", ["f32", "bf16"])
def test_a_dropped_step_of_a_long_sum_is_a_mismatch(accumulate, tmp_path, monkeypatch):
    mf.compile("matmul", bf16(64, 4096), bf16(4096, 64), accumulate=accumulate, **SMALL).emit("metalium", tmp_path)
    a, b = normal((64, 4096)).astype(float), normal((4096, 64)).astype(float)
    result = expected(tmp_path, monkeypatch, a, b)
    assert result.worst(a @ b) < 1e-6
    assert result.worst(a[:, 32:] @ b[32:]) > 1


def test_op_py_refuses_other_shapes_and_frees_its_temporaries(tmp_path, monkeypatch):
    mf.compile(device_kernels.two_layers, bf16(64, 32), bf16(32, 64), bf16(64, 32), **SMALL).emit("metalium", tmp_path)
    op = load("op", tmp_path, monkeypatch)
    with pytest.raises(ValueError, match=r"x is \(32, 32\).*planned for \(64, 32\)"):
        op.two_layers(*[MagicMock(shape=(32, 32))] * 3)
    assert [plans[0].folder for plans in op.LAUNCHES] == ["launch0", "launch1"]
    assert re.search(r"_launch\(1, \[c, w2, c_\]\)\n +del c\n", (tmp_path / "op.py").read_text())


def test_names_from_a_users_file_stay_text(tmp_path, monkeypatch):
    name = '../x"\nassert False; */ #error \\'

    @mf.kernel
    def copy(x):
        y = mf.empty(x.shape, x.dtype, name)
        for m, n in mf.grid(m=32, n=32):
            y[m, n] = x[m, n]
        return y

    files = mf.compile(copy, bf16(32, 32), **SMALL).emit("metalium", tmp_path / "out")
    assert all(tmp_path / "out" in path.resolve().parents for path in files)
    code = [line.partition("//")[0] for path in files if path.suffix == ".cpp" for line in path.read_text().split("\n")]
    assert not any("#error" in line or "False;" in line for line in code)
    assert load("op", tmp_path / "out", monkeypatch).ENTRY and load("check", tmp_path / "out", monkeypatch).reference


@pytest.mark.parametrize(("to", "target"), [("metalium", "wormhole"), ("triton", "h100")])
def test_no_argument_hides_a_name_that_the_entry_point_uses(to, target, tmp_path):
    @mf.kernel
    def clipped(LAUNCHES, min, max):
        y = mf.empty(LAUNCHES.shape, LAUNCHES.dtype)
        for m, n in mf.grid(m=LAUNCHES.shape[0], n=32):
            y[m, n] = mf.minimum(mf.maximum(LAUNCHES[m, n], min), max)
        return y

    x = bf16(mf.Dim("rows", max=32), 32)
    mf.compile(clipped, x, 0.0, 1.0, **SMALL | {"target": target, "tune": False}).emit(to, tmp_path)
    source = ast.parse((tmp_path / "op.py").read_text())
    (entry,) = (node for node in source.body if getattr(node, "name", "") == "clipped")
    expected = ["LAUNCHES_" if to == "metalium" else "LAUNCHES", "min_", "max_"]
    assert [argument.arg for argument in entry.args.args] == expected


@pytest.mark.parametrize(("errors", "status", "kept"), [((0.5, 0.5), 0, "plan2"), ((0.5, 3.0), 1, "plan1")])
def test_the_check_keeps_the_fastest_plan_that_matches(errors, status, kept, tmp_path, monkeypatch):
    mf.compile("matmul", bf16(64, 64), bf16(64, 64), **SMALL).emit("metalium", tmp_path, top=2)
    op, check = load("op", tmp_path, monkeypatch), load("check", tmp_path, monkeypatch)
    outcomes = {"kernels/plan1": (errors[0], {}, 2.0), "kernels/plan2": (errors[1], {}, 1.0)}
    monkeypatch.setattr(check, "holds_values", lambda *_: True)
    monkeypatch.setattr(check, "check", lambda *_: outcomes[op.LAUNCHES[0][0].folder])
    assert check.main(op, ["--repeats", "0"]) == status
    assert op.LAUNCHES[0][0].folder == f"kernels/{kept}"
    assert op.FASTEST.exists() == (status == 0)


LAYERS = (bf16(32, 32),) * 3


@pytest.mark.parametrize(
    ("source", "tensors", "steering", "message"),
    [
        ("softmax", [bf16(32, 32)], {"target": "softhier", "set": {}}, "not a chip of Tensix cores"),
        ("softmax", [bf16(32, 32)], {"set": SMALL["set"] | {"signals": "ordered"}}, "signals have names"),
        (device_kernels.shifted, [mf.Tensor((32, 64), "bfp8")], {}, r"device_kernels\.py:\d+: x is bfp8, .* part them"),
        (device_kernels.shifted, [bf16(1 << 16, 1 << 15)], {"tune": False}, r"x has 2\*\*31 elements or more"),
        (device_kernels.scaled_between, LAYERS, {}, r"device_kernels\.py:\d+: a is computed on the host"),
        (device_kernels.scaled_after, LAYERS, {}, r"device_kernels\.py:\d+: the result .* on the host"),
    ],
)
def test_refusals_name_the_place_and_write_nothing(source, tensors, steering, message, tmp_path):
    compiled = mf.compile(source, *tensors, **SMALL | steering)
    with pytest.raises(mf.Error, match=message):
        compiled.emit("metalium", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_rectangles_cover_each_core_once():
    cores = [(x, y) for x in range(8) for y in range(7) if not (x >= 5 and y >= 1) and (x, y) != (2, 3)]
    covered = [
        core
        for left, top, right, bottom in rectangles(cores)
        for core in itertools.product(range(left, right + 1), range(top, bottom + 1))
    ]
    assert sorted(covered) == cores
