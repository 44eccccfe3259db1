"""Plainly written Triton kernels, each with its host function."""

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def axpy_kernel(x_ptr, y_ptr, out_ptr, alpha, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    tl.store(out_ptr + offsets, alpha * tl.load(x_ptr + offsets, inside) + tl.load(y_ptr + offsets, inside), inside)


def axpy(x, y, out=None):
    out = np.empty_like(x) if out is None else out
    axpy_kernel[(triton.cdiv(x.size, 256),)](x, y, out, 2.5, x.size, BLOCK=256)
    return out


@triton.jit
def softmax_kernel(x_ptr, y_ptr, rows, columns, stride, BLOCK: tl.constexpr):
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0)):
        cols = tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * stride + cols, mask=cols < columns, other=float("-inf")).to(tl.float32)
        weights = tl.exp(x - tl.max(x, 0))
        tl.store(y_ptr + row * columns + cols, weights / tl.sum(weights, 0), mask=cols < columns)


def softmax(x, programs=None):
    y = np.empty(x.shape, x.dtype)
    rows, columns = x.size // x.shape[-1], x.shape[-1]
    block = triton.next_power_of_2(columns)
    softmax_kernel[(programs or rows,)](x, y, rows, columns, x.strides[-2] // x.itemsize, BLOCK=block)
    return y


@triton.jit
def online_softmax_kernel(x_ptr, y_ptr, columns, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0).to(tl.int64) * columns
    y_ptr += tl.program_id(0).to(tl.int64) * columns
    top, total = float("-inf"), 0.0
    for start in range(0, columns, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, cols < columns, float("-inf"))
        new_top = tl.maximum(top, tl.max(x, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top), 0)
        top = new_top
    for start in range(0, columns, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        tl.store(y_ptr + cols, tl.exp(tl.load(x_ptr + cols, cols < columns) - top) / total, cols < columns)


def online_softmax(x):
    y = np.empty_like(x)
    online_softmax_kernel[(len(x),)](x, y, x.shape[1], BLOCK=16)
    return y


@triton.jit
def linear_kernel(x_ptr, w_ptr, bias_ptr, y_ptr, M, N, K, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, K, BLOCK):
        ks = k + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + rows[:, None] * K + ks[None, :], (rows[:, None] < M) & (ks[None, :] < K), 0.0)
        w = tl.load(w_ptr + cols[:, None] * K + ks[None, :], (cols[:, None] < N) & (ks[None, :] < K), 0.0)
        total += tl.dot(x, tl.trans(w))
    total = libdevice.tanh(total * 0.1 + tl.load(bias_ptr + cols, cols < N)[None, :])
    tl.store(
        y_ptr + rows[:, None] * N + cols[None, :],
        tl.where(total > 0, total, 0.0),
        (rows[:, None] < M) & (cols[None, :] < N),
    )


def linear(x, w, bias):
    (M, K), N = x.shape, len(w)
    y = np.empty((M, N), x.dtype)
    linear_kernel[triton.cdiv(M, 32), triton.cdiv(N, 32)](x, w, bias, y, M, N, K, BLOCK=32)
    return y


@triton.jit
def row_sums_kernel(x_ptr, y_ptr, columns, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    partial = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tl.minimum(row + 1, columns), BLOCK):
        cols = start + tl.arange(0, BLOCK)
        partial += tl.load(x_ptr + row * columns + cols, (cols <= row) & (cols < columns), 0.0)
    tl.store(y_ptr + row, tl.sum(partial, 0))


def triangular_row_sums(x):
    y = np.empty(len(x), x.dtype)
    row_sums_kernel[(len(x),)](x, y, x.shape[1], BLOCK=8)
    return y


@triton.jit
def block_means_kernel(x_ptr, y_ptr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets % 96 % 32)
    tl.store(y_ptr + offsets, x - tl.sum(x, 0) / BLOCK)


def centre_blocks(x):
    y = np.empty(192, x.dtype)
    block_means_kernel[(12,)](x, y, BLOCK=16)
    return y


@triton.jit
def interleave_kernel(x_ptr, y_ptr, rows):
    row, cols = tl.program_id(0), tl.arange(0, 8)
    if row >= rows:
        return
    x = tl.load(x_ptr + row * 8 + cols)
    tl.store(y_ptr + row * 16 + 2 * cols, x)
    if row % 2 == 1:
        x = -x
    tl.store(y_ptr + row * 16 + 2 * cols + 1, x)


def interleave(x):
    y = np.empty((len(x), 16), x.dtype)
    interleave_kernel[(len(x) + 3,)](x, y, len(x))
    return y


@triton.jit
def exchange_kernel(x_ptr, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.atomic_xchg(x_ptr + offsets, 1.0)


def exchange(x):
    exchange_kernel[(1,)](x, BLOCK=x.size)


def overrun(x):
    axpy_kernel[(1,)](x, x, np.empty_like(x), 1.0, x.size + 1, BLOCK=256)


@triton.jit
def histogram_kernel(ids_ptr, counts_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts_ptr + tl.load(ids_ptr + at, mask=at < n, other=0), 1.0, mask=at < n)


def histogram(ids, bins):
    counts = np.zeros(bins, np.float32)
    histogram_kernel[(triton.cdiv(ids.size, 128),)](ids, counts, ids.size, BLOCK=128)
    return counts
