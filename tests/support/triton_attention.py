"""Attention in Triton, spelt in the ways that production kernels spell it."""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def _steps(mixed, total, top, q, k, v, rows, first, end, scale, D: tl.constexpr, N: tl.constexpr, MASKED: tl.constexpr):
    for start in range(first, end, N):
        keys = start + tl.arange(0, N)
        at = keys[:, None] * D + tl.arange(0, D)[None, :]
        scores = tl.dot(q, tl.trans(tl.load(k + at)))
        if MASKED:
            scores = scores * scale + tl.where(rows[:, None] >= keys[None, :], 0, -1.0e6)
            new_top = tl.maximum(top, tl.max(scores, 1))
            scores -= new_top[:, None]
        else:
            new_top = tl.maximum(top, tl.max(scores, 1) * scale)
            scores = scores * scale - new_top[:, None]
        weights, fade = tl.exp2(scores), tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(q.dtype), tl.load(v + at), mixed * fade[:, None])
        total, top = total * fade + tl.sum(weights, 1), new_top
    return mixed, total, top


@triton.jit
def _in_stages(q, k, v, out, lse, scale, T, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr, CAUSAL: tl.constexpr):
    block, head = tl.program_id(0), tl.program_id(1)
    rows = block * M + tl.arange(0, M)
    at = (head * T + rows[:, None]) * D + tl.arange(0, D)[None, :]
    query, k, v = tl.load(q + at), k + head * T * D, v + head * T * D
    mixed, total = tl.zeros((M, D), tl.float32), tl.zeros((M,), tl.float32) + 1
    top = tl.zeros((M,), tl.float32) - float("inf")
    end = block * M if CAUSAL else T
    mixed, total, top = _steps(mixed, total, top, query, k, v, rows, 0, end, scale, D, N, False)
    if CAUSAL:
        mixed, total, top = _steps(mixed, total, top, query, k, v, rows, end, end + M, scale, D, N, True)
    tl.store(lse + head * T + rows, top + tl.log2(total))
    tl.store(out + at, mixed / total[:, None])


def in_stages(q, k, v, causal=False, rows=128, keys=64):
    """Only the blocks on the diagonal are masked, by a large number. Each row's log-sum-exp is in base 2."""
    batch, heads, length, dim = q.shape
    out, lse = np.empty_like(q), np.empty(q.shape[:3], np.float32)
    scale = dim**-0.5 / np.log(2)
    _in_stages[length // rows, batch * heads](q, k, v, out, lse, scale, length, dim, rows, keys, causal)
    return out, lse


@triton.jit
def _packed(q, k, v, out, starts, scale, H: tl.constexpr, D: tl.constexpr, B: tl.constexpr, NORMALISED: tl.constexpr):
    sequence, head, block = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - first
    if block * B >= length:
        return
    rows, columns = block * B + tl.arange(0, B), head * D + tl.arange(0, D)[None, :]
    query = tl.load(q + (first + rows[:, None]) * H * D + columns, rows[:, None] < length, 0.0)
    mixed, total = tl.zeros((B, D), tl.float32), tl.zeros((B,), tl.float32)
    top = tl.full((B,), -float("inf"), tl.float32)
    for start in range(0, tl.minimum(length, (block + 1) * B), B):
        keys = start + tl.arange(0, B)
        at, is_key = (first + keys[:, None]) * H * D + columns, keys[:, None] < length
        scores = tl.dot(query, tl.trans(tl.load(k + at, is_key, 0.0))) * scale
        scores += tl.where(keys[None, :] < length, 0, -float("inf"))
        scores = tl.where(rows[:, None] >= keys[None, :], scores, -float("inf"))
        peak, values = tl.max(scores, 1), tl.load(v + at, is_key, 0.0)
        new_top = tl.maximum(top, peak)
        if NORMALISED:
            weights, fade, gain = tl.exp(scores - peak[:, None]), tl.exp(top - new_top), tl.exp(peak - new_top)
            new_total = fade * total + gain * tl.sum(weights, 1)
            weights, fade = weights * (gain / new_total)[:, None], total / new_total * fade
        else:
            new_top = tl.where(new_top > -float("inf"), new_top, 0.0)
            weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
            new_total = total * fade + tl.sum(weights, 1)
        mixed, total, top = mixed * fade[:, None] + tl.dot(weights.to(values.dtype), values), new_total, new_top
    if not NORMALISED:
        mixed /= total[:, None]
    tl.store(out + (first + rows[:, None]) * H * D + columns, mixed, rows[:, None] < length)


def packed(q, k, v, starts, longest, normalised=False):
    """Causal, for sequences end to end. Either the result is divided in each step, or the maximum is guarded."""
    out, (_, heads, dim) = np.zeros_like(q), q.shape
    grid = len(starts) - 1, heads, triton.cdiv(longest, 64)
    _packed[grid](q, k, v, out, starts, dim**-0.5, heads, dim, 64, normalised)
    return out


@triton.jit
def _statistics(x, tops, totals, ends, N: tl.constexpr, STAND_IN: tl.constexpr):
    row = tl.program_id(0)
    top, total = -float("inf"), 1.0
    for start in range(0, tl.load(ends + row), 32):
        columns = start + tl.arange(0, 32)
        scores = tl.where(columns >= 64, tl.load(x + row * N + columns), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        new_top = tl.where(new_top > -float("inf"), new_top, STAND_IN)
        total, top = total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top)), new_top
    tl.store(tops + row, top)
    tl.store(totals + row, total)


def statistics(x, ends, stand_in=-1e20):
    """Of each row's columns from 64 on, in whole steps of 32 up to its end."""
    tops, totals = np.zeros(len(x), np.float32), np.zeros(len(x), np.float32)
    _statistics[(len(x),)](x, tops, totals, ends, x.shape[1], stand_in)
    return tops, totals
