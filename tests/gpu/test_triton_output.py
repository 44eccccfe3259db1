"""Emitted Triton gives NumPy's values in Triton's interpreter, and compiles for sm_90. `make test-gpu` runs this."""

import pytest
from support import gpu
from support.emitted import EXAMPLES

SMALL = {"target": "h100", "set": {"chip.array.shape": "6x1"}}


def cubins(compiled, folder, configurations=slice(None)):
    compiled.emit("triton", folder)
    kernels = gpu.compile_for_sm90(folder, compiled._launches[0].problem.tensors.values(), configurations)
    assert kernels
    for kernel in kernels:
        assert kernel.asm["cubin"].startswith(b"\x7fELF")
        assert ".target sm_90a" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 227 * 1024
    return kernels


@pytest.mark.parametrize("name", EXAMPLES)
def test_kernels(name, interpret, tmp_path):
    example = EXAMPLES[name]()
    compiled = example.compile(**SMALL)
    for result in interpret(compiled, example.arguments):
        assert result.shape == example.expected.shape
        assert example.verdict(result.tobytes()).ok
    cubins(compiled, tmp_path / "emitted", slice(1))
