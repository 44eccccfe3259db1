"""LLVM's own `mlir-opt` parses and verifies emitted Dataflow IR. It knows IBM's operations only in generic form."""

import os
import subprocess

import pytest
from support.cases import case
from support.devices import EXTRA_LEVEL, device
from support.dfir_cases import emitted
from support.runs import best

import meshfold as mf
from meshfold.backends.dfir.text import from_text, to_text

PRODUCT = case("matmul", "f16", a=(100, 200), b=(200, 300), bias=(300,), activation="relu")
ATTENTION = case("attention", "bf16", q=(1, 2, 100, 64), k=(1, 2, 200, 64), v=(1, 2, 200, 64), causal=True)
CASES = {
    "shared-product": (PRODUCT, "spyre", {"fold": "m:4 n:5"}),
    "split-product": (PRODUCT, "spyre", {"fold": "k:4"}),
    "attention": (ATTENTION, "spyre", {"blocks.n": 64}),
    "extra-level": (case("rms_norm", "f32", x=(20, 100)), device(EXTRA_LEVEL), {}),
}


def mlir_opt(text):
    command = [os.environ["MLIR_OPT"], "--allow-unregistered-dialect"]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=60, check=False)


def check(folder):
    files = sorted(folder.glob("*.mlir"))
    assert [file.name for file in files] == ["global.mlir", "local-schedule-0.mlir"]
    for file in files:
        finished = mlir_opt(generic := to_text(from_text(file.read_text()), generic=True))
        assert finished.returncode == 0, finished.stderr
    return generic


@pytest.mark.parametrize("name", CASES)
def test_library_kernels(name, tmp_path):
    problem, trial = best(*CASES[name])
    check(emitted(problem, trial.plan, trial.program, tmp_path))


def test_a_ktir_file_and_that_damage_to_it_is_noticed(tmp_path):
    mf.compile("examples/spyre/softmax.mlir", rows=100, target="examples/spyre/device.mlir").emit("dfir", tmp_path)
    assert mlir_opt(check(tmp_path).replace("(index, index) -> index", "(index, index) -> i32", 1)).returncode
