"""Emits a case, executes it on the stack, and compares what it saved with NumPy."""

import re

import numpy as np
import pytest
from stack.session import run_on_stack


def execute(chip, folder, repeats=0):
    return run_on_stack(chip, folder / "op.py", "--repeats", repeats, "--save", folder / "run.npz")


def relative_error(case, folder):
    saved = np.load(folder / "run.npz")
    expected = case.expected(**{name: saved[name] for name in case.tensors})
    assert saved["out0"].shape == expected.shape
    return np.linalg.norm(saved["out0"] - expected) / np.linalg.norm(expected)


def check(case, chip, folder):
    pytest.importorskip(case.needs)
    files = case.compile(chip).emit("metalium", folder)
    kernels = "".join(path.read_text() for path in files if path.suffix == ".cpp" or path.name == "op.py")
    for text in case.spelled:
        assert text in kernels, f"the emitted code lacks {text}"
    finished = execute(chip, folder)
    assert finished.status == 0, finished.output
    error = relative_error(case, folder)
    print(f"error {error:.4f} of {case.error:.4f};", *re.findall(r"matches, (.*);", finished.output))
    assert error < case.error, error
