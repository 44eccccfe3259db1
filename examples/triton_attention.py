"""Flash attention, as it is written for a GPU: a program for each head's block of queries."""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, queries, keys, scale,
    CAUSAL: tl.constexpr, DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    pid_m, head = tl.program_id(0), tl.program_id(1)
    rows, dims = pid_m * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, DIM)
    own = (head * queries + rows[:, None]) * DIM + dims[None, :]
    q = tl.load(q_ptr + own, mask=rows[:, None] < queries, other=0.0)
    top = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, DIM), tl.float32)
    end = tl.minimum((pid_m + 1) * BLOCK_M, keys) if CAUSAL else keys
    for start_n in range(0, end, BLOCK_N):
        cols = start_n + tl.arange(0, BLOCK_N)
        theirs = (head * keys + cols[:, None]) * DIM + dims[None, :]
        k = tl.load(k_ptr + theirs, mask=cols[:, None] < keys, other=0.0)
        v = tl.load(v_ptr + theirs, mask=cols[:, None] < keys, other=0.0)
        visible = cols[None, :] < keys
        if CAUSAL:
            visible = visible & (cols[None, :] <= rows[:, None])
        scores = tl.where(visible, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        fade = tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None])
        top = new_top
    tl.store(out_ptr + own, acc / total[:, None], mask=rows[:, None] < queries)


def attention(q, k, v, causal=False):
    """Each tensor is batch x heads x length x dim."""
    batch, heads, queries, dim = q.shape
    assert k.shape == v.shape == (batch, heads, k.shape[2], dim), "k and v must have q's batch, heads and dim"
    q, k, v = map(np.ascontiguousarray, (q, k, v))
    out = np.empty_like(q)
    grid = (triton.cdiv(queries, 128), batch * heads)
    attention_kernel[grid](q, k, v, out, queries, k.shape[2], dim**-0.5, causal, dim, BLOCK_M=128, BLOCK_N=64)
    return out
