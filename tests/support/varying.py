"""Kernels with run-time lengths, in f32, each beside what NumPy makes of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import meshfold as mf
from meshfold.ir.lengths import dims_of, sizes_at
from support import cases

TOKENS, KEYS, BATCH = mf.Dim("tokens", max=150), mf.Dim("keys", max=100), mf.Dim("batch", max=3)
CLOSE = {"rtol": 2**-13, "atol": 2**-13}
"""Sums of up to 150 f32 terms of size 1, twice in a row."""


class Varying(NamedTuple):
    source: object
    shapes: dict
    expected: Callable
    scalars: dict = {}  # noqa: RUF012

    def compile(self, dtype="f32", **steering):
        tensors = {name: mf.Tensor(shape, dtype) for name, shape in self.shapes.items()}
        return mf.compile(self.source, **tensors, **self.scalars, **steering)

    def call(self, wanted):
        """The lengths, each near `wanted` or at its maximum, with the arrays and the result."""
        dims = dims_of(size for shape in self.shapes.values() for size in shape)
        lengths = {name: min(wanted + 3 * number, most) for number, (name, most) in enumerate(dims.items())}
        shapes = enumerate(self.shapes.items())
        arrays = {name: cases.normal(sizes_at(shape, lengths), "f32", seed) for seed, (name, shape) in shapes}
        wide = {name: array.astype(np.float64) for name, array in arrays.items()}
        return lengths, arrays, self.expected(**wide, **self.scalars)

    def calls(self):
        """At the shortest, the longest, and on both sides of a tile's edge."""
        return map(self.call, (1, 32, 33, 77, 1000))


@mf.kernel
def differences(x):
    """Each row but the first, less the one before, over how many rows there are."""
    M, N = x.shape
    y = mf.empty((M, N), x.dtype)
    for m, n in mf.grid(m=M, n=N):
        y[m, n] = (x[m, n] - x.load((m - 1, n), fill=0.0)) / M
    return y


def _layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _heads(queries, keys, batch=2):
    return {"q": (batch, 2, queries, 24), "k": (batch, 1, keys, 24), "v": (batch, 1, keys, 24)}


VARYING = {
    "rows": Varying("matmul", {"a": (TOKENS, 40), "b": (40, 70)}, cases.numpy_matmul),
    "depth": Varying("matmul", {"a": (40, TOKENS), "b": (TOKENS, 70)}, cases.numpy_matmul),
    "all-sides": Varying("matmul", {"a": (BATCH, TOKENS, KEYS), "b": (KEYS, TOKENS)}, cases.numpy_matmul),
    "softmax": Varying("softmax", {"x": (BATCH, 5, TOKENS)}, cases.softmax),
    "mean": Varying("layer_norm", {"x": (KEYS, TOKENS)}, _layer_norm),
    "causal": Varying("attention", _heads(TOKENS, TOKENS), cases.numpy_attention, {"causal": True}),
    "decode": Varying("decode", _heads(1, TOKENS, BATCH), cases.numpy_attention),
    "own": Varying(differences, {"x": (TOKENS, 40)}, lambda x: np.diff(x, axis=0, prepend=0) / len(x)),
}
