"""An integer argument may be a length that each call chooses."""

import numpy as np
import pytest
from support.ktir import Text

import meshfold as mf

SMALL = {"target": "examples/spyre/device.mlir", "tune": False}


@pytest.fixture
def squares(tmp_path):
    """Two programs, which cover 16 elements."""
    text = Text("x y n", grid=(2,)).add("%id = ktdp.get_compute_tile_id : index")
    for name in "xy":
        text.views[name] = "memref<?xf32>"
        text.add(f"%{name}_view = ktdp.construct_memory_view %{name}, sizes: [%n], strides: [1] : memref<?xf32>")
    text.load("t", "x", "%id * 8", (8,)).add("%u = arith.mulf %t, %t : T<8>").store("u", "y", "%id * 8", (8,))
    (path := tmp_path / "kernel.mlir").write_text(str(text))
    return path


def test_one_compilation_serves_every_length(squares):
    n = mf.Dim("n", max=16)
    compiled = mf.compile(squares, x=mf.Tensor((n,), "f32"), n=n, **SMALL)
    for length in (1, 8, 9, 16):
        x = np.arange(2, length + 2, dtype=np.float32)
        np.testing.assert_array_equal(compiled(x), x * x)


def test_lengths_that_cannot_be_served_are_refused(squares):
    n = mf.Dim("n", max=40)
    x = mf.Tensor((n,), "f32")
    with pytest.raises(mf.Error, match="one plan cannot serve every n"):
        mf.compile(squares, x=x, n=n, **SMALL)
    with pytest.raises(mf.Error, match="x cannot be left out"):
        mf.compile(squares, n=n, **SMALL)
    with pytest.raises(mf.Error, match="give the length to the argument that sizes its view"):
        mf.compile(squares, x=x, n=16, **SMALL)
