"""Flash attention and flash decoding. Query heads may outnumber key heads, and share them in groups."""

import math
from functools import partial
from typing import Any

from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import Index, TensorRef, Tile
from meshfold.library.common import LOWEST, require_floats, require_integers, result_type


def _check_shapes(q: TensorRef, k: TensorRef, v: TensorRef) -> None:
    require_floats(q, k, v)
    given = f"q is {q}, k is {k} and v is {v}"
    mf.require(q.ndim == k.ndim == v.ndim == 4, f"{given}. Each must be batch x heads x length x dim.")
    mf.require(k.shape[:3] == v.shape[:3], f"{given}. k and v must agree in batch, heads and length.")
    mf.require(q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3], f"{given}. q and k must agree in batch and dim.")
    mf.require(q.shape[1] % max(k.shape[1], 1) == 0, f"{given}. q's heads must be a multiple of k's.")


def _scales(scale: float | None, dim: int) -> tuple[float, float]:
    """For the scores, and for the exponentials' arguments. A positive one waits, as those may take it for free."""
    scale = dim**-0.5 if scale is None else scale
    return (1, scale) if scale > 0 else (scale, 1)


def _times(values: Tile, scale: float) -> Tile:
    return values if scale == 1 else values * scale


def _attend(
    scores: Tile, values: Tile, scale: float, top: Tile, total: Tile, mixed: Tile, *keys: Index
) -> tuple[Tile, Tile, Tile]:
    """Takes one more block of keys into a running softmax."""
    new_top = mf.maximum(top, scores.max(*keys))
    weights, fade = (mf.exp(_times(each - new_top, scale)) for each in (scores, top))
    if values.dtype.bits <= 16:
        weights = weights.to("f16" if values.dtype.name == "f16" else "bf16")
    return new_top, total * fade + weights.sum(*keys), mixed * fade + mf.dot(weights, values, *keys)


def _merge(scale: float, one: Any, other: Any) -> dict[str, Tile]:
    top = mf.maximum(one.top, other.top)
    fade, other_fade = (mf.exp(_times(each.top - top, scale)) for each in (one, other))
    return {
        "top": top,
        "total": one.total * fade + other.total * other_fade,
        "mixed": one.mixed * fade + other.mixed * other_fade,
    }


@mf.kernel
def attention(
    q: TensorRef, k: TensorRef, v: TensorRef, causal: bool = False, scale: float | None = None, out_dtype: object = None
) -> TensorRef:
    """`softmax(q @ k.T * scale) @ v`. If `causal`, query i sees keys 0 to i."""
    _check_shapes(q, k, v)
    (B, H, M, D), (_, G, N, E) = q.shape, v.shape
    queries = q.reshape(B, G, H // G, M, D)
    out = mf.empty((B, G, H // G, M, E), result_type(q, out_dtype))
    d, e = mf.axis(d=D, e=E)
    early, late = _scales(scale, D)
    for b, h, g, m in mf.grid(batch=B, head=G, group=H // G, m=M):
        query = queries[b, h, g, m, d]
        top, total, mixed = mf.full((b, h, g, m), LOWEST), mf.zeros((b, h, g, m)), mf.zeros((b, h, g, m, e))
        for n in mf.loop(n=N, stop=m + 1 if causal else N, combine=partial(_merge, late)):
            scores = _times(query @ k[b, h, n, d].T, early)
            if causal:
                scores = mf.where(n <= m, scores, -math.inf)
            top, total, mixed = _attend(scores, v[b, h, n, e], late, top, total, mixed, n)
        out[b, h, g, m, e] = mixed * (1 / total)
    return out.reshape(B, H, M, E)


@mf.kernel
def decode(q: TensorRef, k: TensorRef, v: TensorRef, scale: float | None = None, out_dtype: object = None) -> TensorRef:
    """Attention of a few new tokens to a whole cache. `q` may leave out its length dimension."""
    tokens = q.reshape(*q.shape[:2], 1, q.shape[2]) if q.ndim == 3 else q
    _check_shapes(tokens, k, v)
    # The heads that share a cache become the rows of one tile.
    B, G, _, E = v.shape
    out = attention(tokens.reshape(B, G, -1, q.shape[-1]), k, v, scale=scale, out_dtype=out_dtype)
    result: TensorRef = out.reshape(*q.shape[:-1], E)
    return result


@mf.kernel
def paged_decode(
    q: TensorRef,
    k: TensorRef,
    v: TensorRef,
    table: TensorRef,
    lengths: TensorRef,
    scale: float | None = None,
    out_dtype: object = None,
) -> TensorRef:
    """Caches are pages x heads x tokens x dim. Sequence b is the first `lengths[b]` tokens of pages `table[b]`."""
    require_floats(q, k, v)
    require_integers(table, lengths)
    given = f"q is {q}, k is {k}, v is {v}, table is {table} and lengths is {lengths}"
    ranks = (q.ndim, k.ndim, v.ndim, table.ndim, lengths.ndim)
    mf.require(ranks == (3, 4, 4, 2, 1), f"{given}. They must have 3, 4, 4, 2 and 1 dimensions.")
    (B, H, D), (_, G, T, E) = q.shape, v.shape
    mf.require(
        k.shape == (*v.shape[:3], D) and H % G == 0, f"{given}. k must agree with v, and with q's dim and heads."
    )
    mf.require(table.shape[0] == lengths.shape[0] == B, f"{given}. table and lengths need a row for each of q's.")
    queries, out = q.reshape(B, G, H // G, D), mf.empty((B, G, H // G, E), result_type(q, out_dtype))
    ends = lengths.reshape(B, 1, 1)
    t, d, e = mf.axis(t=T, d=D, e=E)
    early, late = _scales(scale, D)
    for b, h, m in mf.grid(batch=B, head=G, m=H // G):
        query, length = queries[b, h, m, d], ends[b, 0, 0]
        top, total, mixed = mf.full((b, h, m), LOWEST), mf.zeros((b, h, m)), mf.zeros((b, h, m, e))
        for p in mf.loop(page=table.shape[1], stop=(length + (T - 1)) // T):
            page, is_cached = table[b, p], p * T + t < length
            keys, values = k.load((page, h, t, d), where=is_cached), v.load((page, h, t, e), where=is_cached)
            scores = mf.where(is_cached, _times(mf.dot(query, keys, d), early), -math.inf)
            top, total, mixed = _attend(scores, values, late, top, total, mixed, p, t)
        out[b, h, m, e] = mixed * (1 / total)
    return out.reshape(B, H, E)
