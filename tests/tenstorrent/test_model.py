"""A model of several launches, emitted with one runner, against PyTorch."""

import warnings

import numpy as np
import pytest
from cases import ATTENDED
from stack.install import CHIPS
from stack.session import run_on_stack

import meshfold as mf


@pytest.mark.parametrize("chip", CHIPS)
def test_a_transformer_block(chip, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnx")
    from support.modules import Block

    torch.manual_seed(0)
    block, path = Block(width=64, heads=2).eval().requires_grad_(False), tmp_path / "block.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(block, (torch.zeros(1, 32, 64),), path, dynamo=False, opset_version=20, input_names=["x"])
    mf.compile(path, target=chip, set={"chip.array.shape": "2x2"}).emit("metalium", tmp_path)
    assert "Shards((32, 32)" in (tmp_path / "op.py").read_text()
    arguments = ("--repeats", 0, "--save", tmp_path / "run.npz")
    finished = run_on_stack(chip, tmp_path / "op.py", *arguments, seconds=1200)
    assert finished.status == 0, finished.output
    saved = np.load(tmp_path / "run.npz")
    # The block adds to its input, which would hide errors in what it adds.
    added = block.double()(torch.from_numpy(saved["x"])).numpy() - saved["x"]
    error = np.linalg.norm(saved["out0"] - saved["x"] - added) / np.linalg.norm(added)
    print(f"error {error:.4f} of {ATTENDED:.4f};", finished.output.splitlines()[-1])
    assert error < ATTENDED
