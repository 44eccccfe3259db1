"""Emitted code on a mock card, where the real compiler, allocator and launch checks run, and nothing executes."""

import re

import pytest
from cases import FULL_SIZE
from stack.install import CHIPS, HERE
from stack.session import run_on_stack

from meshfold.machine.load import load_machine

PROGRAMS = {"brisc.elf", "ncrisc.elf", "trisc0.elf", "trisc1.elf", "trisc2.elf"}


@pytest.mark.parametrize("chip", ["wormhole", "blackhole-120"])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size_plans_compile_and_link(name, chip, tmp_path):
    case, built = FULL_SIZE[name], tmp_path / "built"
    case.compile(chip).emit("metalium", tmp_path)
    finished = run_on_stack(chip, HERE / "launch.py", tmp_path, mock=True, variables={"TT_METAL_CACHE": built})
    assert finished.status == 0, finished.output
    assert {path.name for path in built.rglob("*.elf") if "kernels" in path.relative_to(built).parts} >= PROGRAMS


@pytest.mark.parametrize("chip", CHIPS)
def test_the_machine_file_leaves_room_for_firmware_and_constants(chip, tmp_path):
    (script := tmp_path / "base.py").write_text(
        "import ttnn\nprint('base', ttnn.get_allocator_base_address(ttnn.open_device(device_id=0), ttnn.BufferType.L1))"
    )
    base = int(re.search(r"base (\d+)", run_on_stack(chip, script, mock=True).output)[1])
    constants, fence = 3 * 2048, 64
    assert base + constants + fence <= load_machine(chip).memory("core").reserved
