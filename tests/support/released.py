"""What the files in `tests/released/6b13f24` are for. That release wrote them, and they are never written again."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.cases import numpy_attention, softmax

FILES = Path(__file__).parents[1] / "released/6b13f24"


class Stored(NamedTuple):
    source: str
    machine: str
    inputs: str
    expected: object
    """Of the inputs by name, in NumPy."""

    @property
    def arguments(self):
        inputs = [word for each in self.inputs.split() for word in ("-i", each)]
        return [self.source, "-t", str(FILES / "machines" / f"{self.machine}.toml"), *inputs]


def product(a, b):
    return a @ b


PLANS = {
    "matmul": Stored("matmul", "wormhole", "a=100x200:bf16 b=200x130:bf16", product),
    "split": Stored("matmul", "softhier", "a=32x2048:f16 b=2048x32:f16", product),
    "sharded": Stored("matmul", "wormhole", "a=128x128:bf16 b=128x128:bf16", product),
    "two-chips": Stored("matmul", "wormhole-n300", "a=128x64:bf16 b=64x128:bf16", product),
    "staged": Stored("matmul", "xdna2", "a=96x64:bf16 b=64x80:bf16", product),
    "gpu": Stored("matmul", "h100", "a=128x64:f16 b=64x128:f16", product),
    "native": Stored("matmul", "cpu-avx2", "a=50x70:f32 b=70x90:f32", product),
    "softmax": Stored("softmax", "spyre", "x=40x200:f16", softmax),
    "attention": Stored(
        "attention",
        "wormhole",
        "q=1x2x70x32:bf16 k=1x2x70x32:bf16 v=1x2x70x32:bf16 causal=true",
        lambda q, k, v, causal: numpy_attention(q, k, v, causal),
    ),
    "embedding": Stored("embedding", "mesh", "ids=20:i32:0..49 table=50x40:bf16", lambda ids, table: table[ids]),
    "model": Stored(
        str(FILES / "model.onnx"),
        "wormhole",
        "x=40x32:f32 w=32x64:f32 v=64x32:f32",
        lambda x, w, v: softmax(np.maximum(x @ w, 0) @ v / 64),
    ),
}
