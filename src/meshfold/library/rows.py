"""Kernels that normalise each row: one loop to gather its statistics, and one to apply them."""

from typing import Any

from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import TensorRef, Tile
from meshfold.library.common import LOWEST, as_rows, as_vector, result_type


def _merge(one: Any, other: Any) -> dict[str, Tile]:
    top = mf.maximum(one.top, other.top)
    return {"top": top, "total": one.total * mf.exp(one.top - top) + other.total * mf.exp(other.top - top)}


@mf.kernel
def softmax(x: TensorRef, out_dtype: object = None) -> TensorRef:
    """Along the last dimension."""
    rows = as_rows(x)
    M, N = rows.shape
    y = mf.empty((M, N), result_type(x, out_dtype), "y")
    for m in mf.grid(m=M):
        top, total = mf.full(m, LOWEST), mf.zeros(m)
        for n in mf.loop(n=N, combine=_merge):
            new_top = mf.maximum(top, rows[m, n].max(n))
            total = total * mf.exp(top - new_top) + mf.exp(rows[m, n] - new_top).sum(n)
            top = new_top
        scale = 1 / total
        for n in mf.loop(n=N):
            y[m, n] = mf.exp(rows[m, n] - top) * scale
    return y.reshape(x.shape)


@mf.kernel
def rms_norm(x: TensorRef, weight: TensorRef | None = None, eps: float = 1e-6, out_dtype: object = None) -> TensorRef:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last dimension."""
    rows = as_rows(x)
    M, N = rows.shape
    weight = as_vector(weight, N, "x")
    y = mf.empty((M, N), result_type(x, out_dtype), "y")
    for m in mf.grid(m=M):
        squares = mf.zeros(m)
        for n in mf.loop(n=N):
            squares += (rows[m, n] * rows[m, n]).sum(n)
        scale = mf.rsqrt(squares * (1 / N) + eps)
        for n in mf.loop(n=N):
            scaled = rows[m, n] * scale
            y[m, n] = scaled if weight is None else scaled * weight[n]
    return y.reshape(x.shape)


@mf.kernel
def layer_norm(
    x: TensorRef,
    weight: TensorRef | None = None,
    bias: TensorRef | None = None,
    eps: float = 1e-5,
    out_dtype: object = None,
) -> TensorRef:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last dimension."""
    rows = as_rows(x)
    M, N = rows.shape
    weight, bias = as_vector(weight, N, "x"), as_vector(bias, N, "x")
    y = mf.empty((M, N), result_type(x, out_dtype), "y")
    for m in mf.grid(m=M):
        total, squares = mf.zeros(m), mf.zeros(m)
        for n in mf.loop(n=N):
            total += rows[m, n].sum(n)
        mean = total * (1 / N)
        for n in mf.loop(n=N):
            squares += ((rows[m, n] - mean) * (rows[m, n] - mean)).sum(n)
        scale = mf.rsqrt(squares * (1 / N) + eps)
        for n in mf.loop(n=N):
            scaled = (rows[m, n] - mean) * scale
            scaled = scaled if weight is None else scaled * weight[n]
            y[m, n] = scaled if bias is None else scaled + bias[n]
    return y.reshape(x.shape)
