"""KTIR on the command line, IBM's driver flags, and passes on our own text."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.cases import normal, softmax
from support.devices import TWO_CORES, device
from support.dfir import execute
from support.ktir import Text
from support.ktir_kernels import KERNELS
from typer.testing import CliRunner

import meshfold as mf
from meshfold.cli import app
from meshfold.lowering.pipeline import STAGES

DEVICE, SOFTMAX = "examples/spyre/device.mlir", "examples/spyre/softmax.mlir"


def meshfold(*arguments, given=None):
    finished = CliRunner().invoke(app, list(map(str, arguments)), input=given, catch_exceptions=False)
    assert finished.exit_code == 0, finished.output
    return finished


@pytest.fixture
def shifted_copy(tmp_path):
    """Its argument `row` has no value, and only moves the tiles."""
    text = Text("row", element="f16").add("%x = arith.constant 1024 : index\n%y = arith.constant 8192 : index")
    text.view("x", (16, 64)).view("y", (16, 64)).load("t", "x", "%row + 1, 0", (2, 64)).store(
        "t", "y", "%row, 0", (2, 64)
    )
    (path := tmp_path / "in" / "copy.mlir").parent.mkdir()
    path.write_text(str(text))
    return path


def test_the_driver_takes_one_function_of_a_file(shifted_copy):
    shifted_copy.write_text(Path(SOFTMAX).read_text() + shifted_copy.read_text())
    meshfold("dataflow-scheduler", "-kEmitDFIR", f"--device={DEVICE}", f"{shifted_copy}:kernel")
    assert "func.func @kernel(%row" in (shifted_copy.parent / "global.mlir").read_text()


def test_tensors_that_are_left_out_are_drawn_and_saved(tmp_path):
    meshfold("run", SOFTMAX, "-t", DEVICE, "-i", "rows=128", "--save", tmp_path / "out.npz")
    saved = np.load(tmp_path / "out.npz")
    np.testing.assert_allclose(saved["out0"], softmax(saved["x"].astype(np.float64)), rtol=2.0**-10, atol=2.0**-24)


def test_tables_that_are_left_out_hold_valid_indices(tmp_path):
    (path := tmp_path / "gather.mlir").write_text(str(KERNELS["an_indirect_view"]()[0]))
    meshfold("run", f"{path}:kernel", "-t", DEVICE, "--save", tmp_path / "out.npz")
    saved = np.load(tmp_path / "out.npz")
    np.testing.assert_array_equal(saved["out0"], saved["pages"][saved["table"]].reshape(2, 12, 8))


def test_ibms_flags(shifted_copy, tmp_path):
    flags = ["-kEmitDFIR", f"--device={DEVICE}", f"--split-dfir-output-dir={tmp_path / 'out'}"]
    dumps = ["--mlir-print-ir-before-all", "-mlir-print-ir-after-all", "--debug-only=address-assignment"]
    finished = meshfold("dataflow-scheduler", *flags, shifted_copy, *dumps, "-allow-unregistered-dialect")
    for when in ("Before", "After"):
        assert re.findall(rf"IR Dump {when} (\S+)", finished.stderr) == [*STAGES, "emit-dfir"]
    assert re.search(r"^\[assign-addresses\] \+.*name=x,.*address=0", finished.stderr, re.MULTILINE)
    assert (tmp_path / "out" / "local-schedule-0.mlir").read_text() in finished.stdout

    # The interpreter puts each tensor where `global.mlir` says that it starts: 5 rows on.
    x, y = normal((16, 64), "f16"), np.zeros((16, 64), np.float16)
    starts = execute(tmp_path / "out", device(TWO_CORES), {"x": x, "y": y}, row=5)
    assert starts == {"x": 1024 + 5 * 64, "y": 8192 + 5 * 64}
    np.testing.assert_array_equal(y, np.vstack([x[1:3], 0 * x[2:]]))


def test_the_device_and_the_folder_default_to_the_inputs(shifted_copy):
    with pytest.raises(mf.Error, match="names no device"):
        meshfold("dataflow-scheduler", "-kEmitDFIR", shifted_copy)
    shutil.copy(DEVICE, shifted_copy.parent)
    shifted_copy.write_text(f'ktdf_arch.device @two_cores import("device.mlir")\n{shifted_copy.read_text()}')
    meshfold("dataflow-scheduler", "-kEmitDFIR", shifted_copy)
    assert "C0-FETCH" in (shifted_copy.parent / "local-schedule-0.mlir").read_text()


def test_an_argument_that_does_more_than_move_addresses_needs_a_value(tmp_path):
    with pytest.raises(mf.Error, match="-i rows=1"):
        meshfold("dataflow-scheduler", "-kEmitDFIR", "--device", DEVICE, "--split-dfir-output-dir", tmp_path, SOFTMAX)


def test_passes_in_two_runs_give_the_program_of_one(tmp_path):
    meshfold("emit", SOFTMAX, "-t", DEVICE, "-i", "rows=64", "--to", "mlir", "-o", tmp_path)
    first = meshfold("opt", tmp_path / "kernel.mlir", "-t", DEVICE, "-p", ",".join(["simplify", *STAGES[1:5]])).stdout
    second = meshfold("opt", "-", "-t", DEVICE, "-p", ",".join(STAGES[5:]), given=first).stdout
    program = meshfold("opt", tmp_path / "program.mlir").stdout
    assert "flow.engine" in program and "flow.engine" not in first
    assert program.rstrip() in second
    with pytest.warns(UserWarning, match="--pin moves.x.depth: the plan in <stdin> differs"):
        meshfold("opt", "-", "-t", DEVICE, "-p", STAGES[5], "--pin", "moves.x.depth=7", given=first)
    with pytest.raises(mf.Error, match=f"After {STAGES[4]} come: {STAGES[5]}"):
        meshfold("opt", "-", "-t", DEVICE, "-p", STAGES[-1], given=first)
    with pytest.raises(mf.Error, match=r"<stdin>:1:13: this string has a bad escape, or does not end"):
        meshfold("opt", "-", given='tile.kernel "' + "x" * 100)


@pytest.mark.parametrize("command", re.findall(r"^meshfold (.* -.*)", Path("docs/spyre.md").read_text(), re.MULTILINE))
def test_the_manuals_commands(command, tmp_path):
    meshfold(*command.replace("build/", f"{tmp_path}/").split())
