"""Emitted code, compiled by Tenstorrent's toolchain and executed on wolfpine. `quick` marks CI's subset."""

import json

import numpy as np
import pytest
from access_cases import ACCESS_CASES
from cases import ATTENDED, CASES, FULL_ROWS
from checking import check, execute, relative_error
from stack.install import CHIPS
from stack.session import run_on_stack
from support.varying import VARYING

QUICK = {
    ("triton", "wormhole"),
    ("triton-attention", "blackhole"),
    ("ragged-relu", "blackhole"),
    ("forward", "wormhole"),
    ("split-k-tree", "blackhole"),
    ("waves", "wormhole"),
    ("read-ahead-in-turn", "blackhole"),
    ("swapped-networks", "wormhole"),
    ("bfp8", "blackhole"),
    ("rms-norm", "blackhole"),
    ("split-row", "wormhole"),
    ("joined", "blackhole"),
    ("embedding-in-rows", "wormhole"),
    ("integer-arithmetic", "blackhole"),
    ("paged-decode", "wormhole"),
    ("scatter-add", "blackhole"),
    ("f16", "wormhole"),
    ("slabs-beside-banks", "wormhole"),
    ("in-place", "blackhole"),
    ("tanh-under-products", "blackhole"),
}


@pytest.mark.parametrize(
    ("name", "chip"),
    [
        pytest.param(name, chip, marks=[pytest.mark.quick] if (name, chip) in QUICK else [])
        for name in CASES | ACCESS_CASES
        for chip in CHIPS
    ],
)
def test_matches_numpy(name, chip, tmp_path):
    check((CASES | ACCESS_CASES)[name], chip, tmp_path)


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
    finished = execute("wormhole", tmp_path)
    assert finished.status == 1 and "MISMATCH" in finished.output, finished.output
    assert relative_error(case, tmp_path) > case.error


def test_the_runner_checks_each_plan_and_keeps_the_fastest(tmp_path):
    case = CASES["multicast-2d"]
    case.compile("wormhole").emit("metalium", tmp_path, top=2)
    finished = execute("wormhole", tmp_path, repeats=1)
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
        "    assert check.check(op, check.CASES[0], device, seed)[0] < 1\n"
        "    taken = op._zeros('taken', (64, 1024), ttnn.bfloat16, device)\n"
    )
    finished = run_on_stack("wormhole", script)
    assert finished.status == 0, finished.output


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.quick] * (name == "rows")) for name in VARYING])
def test_one_op_serves_every_length(name, tmp_path):
    case = VARYING[name]
    case.compile("bf16", target="wormhole", set={"chip.array.shape": "2x2"}, tune=False).emit("metalium", tmp_path)
    calls = list(case.calls())[::2]
    for number, (_, arrays, _) in enumerate(calls):
        np.savez(tmp_path / f"call{number}.npz", **arrays)
    (script := tmp_path / "calls.py").write_text(
        "import numpy as np, op, ttnn\n"
        "device = ttnn.open_device(device_id=0)\n"
        "for path in sorted(op.HERE.glob('call*.npz')):\n"
        "    given = {name: op.upload(name, x, device, np.nan) for name, x in np.load(path).items()}\n"
        "    np.save(path.with_suffix('.npy'), op.download(op.ENTRY(**given)))\n"
    )
    finished = run_on_stack("wormhole", script)
    assert finished.status == 0, finished.output
    for number, (lengths, _, expected) in enumerate(calls):
        error = np.linalg.norm(np.load(tmp_path / f"call{number}.npy") - expected)
        assert error <= ATTENDED * max(np.linalg.norm(expected), 1), lengths
