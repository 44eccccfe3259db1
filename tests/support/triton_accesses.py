"""Triton kernels with the accesses that the DSL has no word for, or that Triton's users write their own way."""

import torch
import triton
import triton.language as tl


@triton.jit
def _add_rows(x, ids, y, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.atomic_add(y + tl.load(ids + row) * WIDTH + columns, tl.load(x + row * WIDTH + columns))


def scatter_add(x, ids):
    y = torch.zeros(5, x.shape[1], dtype=x.dtype)
    _add_rows[(len(x),)](x, ids, y, x.shape[1])
    return y


@triton.jit
def _partial_product(a, b, c, DEPTH: tl.constexpr):
    m, n, k = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :], tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.atomic_add(c + m * 16 + n, tl.dot(tl.load(a + m * DEPTH + k[None, :]), tl.load(b + k[:, None] * 16 + n)))


def split_product(a, b):
    c = torch.zeros(16, 16)
    _partial_product[(a.shape[1] // 32,)](a, b, c, a.shape[1])
    return c


@triton.jit
def _scan(x, y, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(y + at, tl.cumsum(tl.load(x + at), 0))


def running_sums(x):
    y = torch.empty_like(x)
    _scan[(len(x),)](x, y, x.shape[1])
    return y


@triton.jit
def _row_statistic(x, y, ROWS: tl.constexpr):
    rows = tl.program_id(1) * ROWS + tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(y + rows, tl.sum(tl.load(x + rows[:, None] * 32 + tl.arange(0, 32)[None, :]).to(tl.float32), 1))


def row_statistic(x):
    y = torch.empty(x.shape[:2])
    _row_statistic[(x.shape[1] // 32, x.shape[0])](x, y, x.shape[1])
    return y


@triton.jit
def _unpack_halves(packed, y, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    pairs = tl.load(packed + at)
    tl.store(y + at, (pairs & 3).to(tl.float32) - pairs.to(tl.float32))


def low_bits_less_bytes(packed):
    y = torch.empty(packed.shape, dtype=torch.bfloat16)
    _unpack_halves[(len(packed),)](packed, y, packed.shape[1])
    return y


@triton.jit
def _copy(x, y, row_stride, column_stride, WIDTH: tl.constexpr):
    rows, columns = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None], tl.arange(0, WIDTH)[None, :]
    tl.store(y + rows * WIDTH + columns, tl.load(x + rows * row_stride + columns * column_stride))


def turned_half(x):
    """Its kernel is passed a transposed slice."""
    part = x[16:].T
    y = torch.empty(part.shape, dtype=x.dtype)
    _copy[(len(part) // 8,)](part, y, *part.stride(), part.shape[1])
    return y


@triton.jit
def _sum_pages(out, rows, table, lengths, PAGES: tl.constexpr, PAGE: tl.constexpr, STEP: tl.constexpr):
    sequence, lanes = tl.program_id(0), tl.arange(0, STEP)
    length, total = tl.load(lengths + sequence), tl.zeros([STEP], tl.float32)
    for start in range(0, length, STEP):
        page = tl.load(table + sequence * PAGES + start // PAGE)
        total += tl.load(rows + page * PAGE + start % PAGE + lanes, mask=start + lanes < length, other=0.0)
    tl.store(out + sequence, tl.sum(total))


def sum_pages(rows, table, lengths):
    out = torch.empty(len(table))
    _sum_pages[(len(table),)](out, rows, table, lengths, table.shape[1], rows.shape[1], 4)
    return out
