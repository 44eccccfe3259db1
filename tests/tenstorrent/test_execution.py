"""Emitted code, compiled by Tenstorrent's toolchain and executed on wolfpine. `quick` marks CI's subset."""

import json

import numpy as np
import pytest
from cases import CASES, FULL_ROWS, TRITON_MATMUL
from stack.install import CHIPS
from stack.session import run_on_stack

QUICK = {
    ("triton", "wormhole"),
    ("ragged-relu", "blackhole"),
    ("multicast-2d", "blackhole"),
    ("forward", "wormhole"),
    ("split-k-tree", "blackhole"),
    ("waves", "wormhole"),
    ("rms-norm", "blackhole"),
    ("causal-attention", "wormhole"),
}


def execute(case, chip, folder):
    return run_on_stack(case.release, chip, folder / "op.py", "--repeats", 0, "--save", folder / "run.npz")


def relative_error(case, folder):
    saved = np.load(folder / "run.npz")
    expected = case.expected(**{name: saved[name] for name in case.tensors})
    assert saved["out0"].shape == expected.shape
    return np.linalg.norm(saved["out0"] - expected) / np.linalg.norm(expected)


def check(case, chip, folder):
    if case.source == TRITON_MATMUL:
        pytest.importorskip("triton")
    files = case.compile(chip).emit("metalium", folder)
    kernels = "".join(path.read_text() for path in files if path.suffix == ".cpp" or path.name == "op.py")
    assert [text for text in case.spelled if text not in kernels] == []
    finished = execute(case, chip, folder)
    assert finished.status == 0, finished.output
    error = relative_error(case, folder)
    print(f"error {error:.4f} of {case.error:.4f} on {case.release}")
    assert error < case.error


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        pytest.param(name, chip, marks=[pytest.mark.quick] if (name, chip) in QUICK else [])
        for name in CASES
        for chip in CHIPS
    ],
)
def test_matches_numpy(name, chip, tmp_path):
    check(CASES[name], chip, tmp_path)


@pytest.mark.parametrize("chip", CHIPS)
def test_multicast_along_a_full_row(chip, tmp_path):
    check(FULL_ROWS[chip], chip, tmp_path)


@pytest.mark.quick
def test_a_broken_kernel_fails(tmp_path):
    case = CASES["multicast-2d"]
    case.compile("wormhole").emit("metalium", tmp_path)
    kernel = tmp_path / "kernels/compute.cpp"
    sound = kernel.read_text()
    kernel.write_text(sound.replace("pack_reconfig_l1_acc(0 < k_core)", "pack_reconfig_l1_acc(1 < k_core)"))
    assert kernel.read_text() != sound
    finished = execute(case, "wormhole", tmp_path)
    assert finished.status == 1 and "MISMATCH" in finished.output, finished.output
    assert relative_error(case, tmp_path) > case.error


def test_the_runner_checks_each_plan_and_keeps_the_fastest(tmp_path):
    case = CASES["multicast-2d"]
    case.compile("wormhole").emit("metalium", tmp_path, top=2)
    finished = execute(case, "wormhole", tmp_path)
    assert finished.status == 0, finished.output
    lines = [line for line in finished.output.splitlines() if ": matches" in line]
    times = {line.split(":")[0]: float(line.split()[-2].replace(",", "")) for line in lines}
    assert sorted(times) == ["kernels/plan1", "kernels/plan2"]
    assert json.loads((tmp_path / "fastest.json").read_text())["fastest"] == [min(times, key=times.get)]


def test_a_second_call_uses_its_own_tensors(tmp_path):
    """ttnn keeps the first call's program, and only gives it new addresses."""
    CASES["forward"].compile("wormhole").emit("metalium", tmp_path)
    (script := tmp_path / "twice.py").write_text(
        "import check, op, ttnn\n"
        "device = ttnn.open_device(device_id=0)\n"
        "for seed in (0, 1):\n"
        "    assert check._check(op, check.reference, device, seed)[0] < 1\n"
        "    taken = op._zeros('taken', (64, 1024), ttnn.bfloat16, device)\n"
    )
    finished = run_on_stack("current", "wormhole", script)
    assert finished.status == 0, finished.output
