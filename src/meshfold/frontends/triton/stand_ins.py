"""What `tl.flip`, `tl.sort` and `tl.topk` are traced as.

Triton's own exchange bits between the corners of a hypercube, which suits a warp's shuffles and nothing else.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _positions(x: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Each lane's own, along one dimension."""
    positions = tl.arange(0, x.shape[dim])
    for _ in tl.static_range(dim + 1, len(x.shape)):
        positions = tl.expand_dims(positions, -1)
    return positions + tl.zeros(x.shape, tl.int32)


@triton.jit
def _flip(x: tl.tensor, dim: tl.constexpr = None) -> tl.tensor:
    along: tl.constexpr = len(x.shape) - 1 if dim is None else dim % len(x.shape)
    return tl.gather(x, x.shape[along] - 1 - _positions(x, along), along)


@triton.jit
def _topk(x: tl.tensor, k: tl.constexpr, dim: tl.constexpr = None, descending: tl.constexpr = True) -> tl.tensor:
    """Each lane counts those that go before it. NaN is the largest."""
    last: tl.constexpr = len(x.shape) - 1
    tl.static_assert(dim is None or dim % len(x.shape) == last, "only the last dimension can be sorted")
    positions = tl.arange(0, x.shape[last])
    own, other = tl.expand_dims(x, -1), tl.expand_dims(x, -2)
    is_less = (other < own) | ((own != own) & (other == other))
    is_more = (own < other) | ((other != other) & (own == own))
    is_earlier = (positions[None, :] < positions[:, None]) & ~is_less & ~is_more
    rank = tl.sum(((is_more if descending else is_less) | is_earlier).to(tl.int32), -1)
    return tl.sum(tl.where(tl.expand_dims(rank, -1) == tl.arange(0, k), own, 0), -2).to(x.dtype)


@triton.jit
def _sort(x: tl.tensor, dim: tl.constexpr = None, descending: tl.constexpr = False) -> tl.tensor:
    return _topk(x, x.shape[len(x.shape) - 1], dim, descending)


STAND_INS = {tl.flip.fn: _flip, tl.sort.fn: _sort, tl.topk.fn: _topk}
"""By the Python function of Triton's own."""
