"""Matrix products."""

import math
from collections.abc import Callable
from itertools import zip_longest

from meshfold.dtypes import f32
from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import Index, TensorRef, Tile, is_always
from meshfold.library.common import as_vector, product_type, sum_type

ACTIVATIONS: dict[str, Callable[[Tile], Tile]] = {
    "none": lambda x: x,
    "relu": lambda x: mf.maximum(x, 0),
    "gelu": lambda x: x * (0.5 + 0.5 * mf.erf(x * math.sqrt(0.5))),
    "silu": lambda x: x * mf.sigmoid(x),
    "sigmoid": mf.sigmoid,
    "tanh": mf.tanh,
}
_KEEP_INTEGERS = ("none", "relu")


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
    M, K = _matrix_shape(a, transpose_a)
    depth, N = _matrix_shape(b, transpose_b)
    mf.require(depth == K, f"a is {a} and b is {b}: a has {K} columns to b's {depth} rows. Make them equal.")
    mf.require(activation in ACTIVATIONS, f"unknown activation '{activation}'. Choices: {', '.join(ACTIVATIONS)}.")
    bias = as_vector(bias, N, "the product")
    batch = _batch_axes(a, b)

    dtype = product_type(a, b, bias, out_dtype)
    if not dtype.is_float and not out_dtype and activation not in _KEEP_INTEGERS:
        dtype = f32
    c = mf.empty((*batch.values(), M, N), dtype, "c")
    for *outer, m, n in mf.grid(**batch, m=M, n=N):
        at_a, at_b = _within_batch(a, outer), _within_batch(b, outer)
        total = mf.zeros((*outer, m, n), sum_type(a, b))
        for k in mf.loop(k=K):
            left = a[*at_a, k, m].T if transpose_a else a[*at_a, m, k]
            right = b[*at_b, n, k].T if transpose_b else b[*at_b, k, n]
            total += left @ right
        if bias is not None:
            total += bias[n]
        c[*outer, m, n] = ACTIVATIONS[activation](total)
    return c


def _matrix_shape(x: TensorRef, is_transposed: bool) -> tuple[int, int]:
    rows, columns = x.shape[-2:]
    return (columns, rows) if is_transposed else (rows, columns)


def _batch_axes(a: TensorRef, b: TensorRef) -> dict[str, int]:
    pairs = list(zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1))
    broadcasts = all(is_always(one, 1) or is_always(other, 1) or one == other for one, other in pairs)
    mf.require(broadcasts, f"a is {a} and b is {b}, whose batches differ. Each pair must be equal, or have a 1.")
    sizes = [other if is_always(one, 1) else one for one, other in reversed(pairs)]
    return {"batch": sizes[0]} if len(sizes) == 1 else {f"batch{d}": size for d, size in enumerate(sizes)}


def _within_batch(x: TensorRef, outer: list[Index]) -> list[Index | int]:
    """The index of an operand's matrix. It may lack the batch's first dimensions, and repeats along those of size 1."""
    sizes = x.shape[:-2]
    own = outer[len(outer) - len(sizes) :]
    return [0 if is_always(size, 1) else index for index, size in zip(own, sizes, strict=True)]
