"""Matrix products."""

import math
from collections.abc import Callable

from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import TensorRef, Tile
from meshfold.library.common import as_vector, result_type

ACTIVATIONS: dict[str, Callable[[Tile], Tile]] = {
    "none": lambda x: x,
    "relu": lambda x: mf.maximum(x, 0),
    "gelu": lambda x: x * (0.5 + 0.5 * mf.erf(x * math.sqrt(0.5))),
    "silu": lambda x: x * mf.sigmoid(x),
    "sigmoid": mf.sigmoid,
    "tanh": mf.tanh,
}


@mf.kernel
def matmul(
    a: TensorRef,
    b: TensorRef,
    bias: TensorRef | None = None,
    activation: str = "none",
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: object = None,
) -> TensorRef:
    """`activation(a @ b + bias)`. Leading dimensions are a batch, which broadcasts as in NumPy."""
    mf.require(a.ndim >= 2 and b.ndim >= 2, f"a is {a} and b is {b}, but each needs 2 or more dimensions.")
    M, K = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    depth, N = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    mf.require(depth == K, f"a is {a} and b is {b}: a has {K} columns to b's {depth} rows. Make them equal.")
    mf.require(activation in ACTIVATIONS, f"unknown activation '{activation}'. Choices: {', '.join(ACTIVATIONS)}.")
    bias = as_vector(bias, N, "the product")
    rank = max(a.ndim, b.ndim) - 2
    a_batch, b_batch = (((1,) * rank + x.shape[:-2])[x.ndim - 2 :] for x in (a, b))
    batch = tuple(map(max, a_batch, b_batch))
    broadcasts = all(1 in pair or pair[0] == pair[1] for pair in zip(a_batch, b_batch, strict=True))
    mf.require(broadcasts, f"a is {a} and b is {b}, whose batches differ. Each pair must be equal, or have a 1.")

    c = mf.empty((*batch, M, N), result_type(a, out_dtype), "c")
    names = ["batch"] if rank == 1 else [f"batch{d}" for d in range(rank)]
    for *outer, m, n in mf.grid(**dict(zip(names, batch, strict=True)), m=M, n=N):
        at_a, at_b = (
            [index if size > 1 else 0 for index, size in zip(outer[rank + 2 - x.ndim :], x.shape, strict=False)]
            for x in (a, b)
        )
        total = mf.zeros((*outer, m, n), "f32" if a.dtype.is_float or b.dtype.is_float else "i32")
        for k in mf.loop(k=K):
            left = a[*at_a, k, m].T if transpose_a else a[*at_a, m, k]
            right = b[*at_b, n, k].T if transpose_b else b[*at_b, k, n]
            total += left @ right
        if bias is not None:
            total += bias[n]
        c[*outer, m, n] = ACTIVATIONS[activation](total)
    return c
