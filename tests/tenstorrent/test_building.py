"""Emitted code that is compiled by Tenstorrent's toolchain, and not run."""

import re

import pytest
from cases import CASES, FULL_SIZE
from stack.install import CHIPS, HERE
from stack.session import run_on_stack

from meshfold.machine.load import load_machine

PROGRAMS = {"brisc.elf", "ncrisc.elf", "trisc0.elf", "trisc1.elf", "trisc2.elf"}


def build(release, chip, folder, **variables):
    return run_on_stack(release, chip, HERE / "build_only.py", folder, execute=False, variables=variables)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size_plans_compile_and_link(name, chip, tmp_path):
    case, built = FULL_SIZE[name], tmp_path / "built"
    case.compile(chip).emit("metalium", tmp_path)
    finished = build(case.release, chip, tmp_path, TT_METAL_CACHE=built)
    assert finished.status == 0, finished.output
    assert {path.name for path in built.rglob("*.elf") if "kernels" in path.relative_to(built).parts} >= PROGRAMS


@pytest.mark.parametrize(
    "name", ["causal-attention", "ragged-gelu", "positions", "held-softmax", "exact-functions", "approximate-functions"]
)
def test_vector_unit_calls_fit_the_current_headers(name, tmp_path):
    """The old compiler rejects the insides of those functions. It must find no fault in our files but a planted one."""
    CASES[name].compile("wormhole").emit("metalium", tmp_path)
    with (tmp_path / "kernels/compute.cpp").open("a") as kernel:
        kernel.write("void planted() { tile_regs_acquire(1, 2); }\n")
    output = build("current", "wormhole", tmp_path).output
    faults = set(re.findall(rf"{re.escape(str(tmp_path))}/\S+ (?:fatal )?error: (.*)", output))
    assert faults and all("tile_regs_acquire" in fault for fault in faults), faults


@pytest.mark.parametrize("chip", CHIPS)
def test_the_machine_file_leaves_room_for_firmware_and_constants(chip, tmp_path):
    (script := tmp_path / "base.py").write_text(
        "import ttnn\nprint('base', ttnn.get_allocator_base_address(ttnn.open_device(device_id=0), ttnn.BufferType.L1))"
    )
    base = int(re.search(r"base (\d+)", run_on_stack("current", chip, script, execute=False).output)[1])
    constants, fence = 3 * 2048, 64
    assert base + constants + fence <= load_machine(chip).memory("core").reserved
