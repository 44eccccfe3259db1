"""Windows that slide over images of batch x channels x height x width, each of whose planes is seen as one row."""

import math

from meshfold.frontends import dsl as mf
from meshfold.frontends.dsl.values import TensorRef
from meshfold.frontends.sliding import Sliding
from meshfold.library.common import product_type, require_floats, result_type, sum_type

Pair = int | tuple[int, int] | list[int]


def _pair(name: str, value: Pair, least: int) -> tuple[int, ...]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    is_sound = len(pair) == 2 and all(isinstance(each, int) and each >= least for each in pair)
    mf.require(is_sound, f"{name} is {value}. Pass a whole number of {least} or more, or two of them.")
    return pair


def _sliding(x: TensorRef, window: Pair, stride: Pair, padding: Pair, dilation: Pair = 1) -> Sliding:
    mf.require(x.ndim == 4, f"x is {x}, but it must be batch x channels x height x width.")
    sizes, pads = _pair("the window", window, 1), _pair("padding", padding, 0)
    sliding = Sliding(x.shape[2:], sizes, _pair("stride", stride, 1), pads, pads, _pair("dilation", dilation, 1))
    mf.require(min(sliding.result) > 0, f"x is {x}, which is smaller than a window of {window}. Add padding.")
    return sliding


@mf.kernel
def conv2d(
    x: TensorRef,
    w: TensorRef,
    bias: TensorRef | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    out_dtype: object = None,
) -> TensorRef:
    """As a product of the filters with the image's windows. `w` is filters x channels of a group x height x width."""
    mf.require(w.ndim == 4, f"w is {w}, but it must be filters x channels x height x width.")
    sliding = _sliding(x, list(w.shape[2:]), stride, padding, dilation)
    (B, C, *_), (F, depth, *_), taps = x.shape, w.shape, math.prod(sliding.window)
    agree = groups > 0 and depth * groups == C and F % groups == 0
    mf.require(agree, f"x is {x} and w is {w}. w needs {C} / {groups} channels, and filters for {groups} equal groups.")
    mf.require(bias is None or bias.shape == (F,), f"bias is {bias}, but there are {F} filters. Pass {F} values.")
    planes, filters = x.reshape(B, groups, depth, -1), w.reshape(groups, F // groups, -1)
    y = mf.empty((B, groups, F // groups, math.prod(sliding.result)), product_type(x, w, bias, out_dtype), "y")
    for b, g, m, p in mf.grid(batch=B, group=groups, m=F // groups, pixel=y.shape[-1]):
        total = mf.zeros((b, g, m, p), sum_type(x, w))
        for k in mf.loop(k=depth * taps):
            pixel, inside = sliding.pixel(p, k % taps)
            total += filters[g, m, k] @ planes.load((b, g, k // taps, pixel), where=inside)
        y[b, g, m, p] = total if bias is None else total + bias.reshape(groups, -1, 1)[g, m, 0]
    return y.reshape(B, F, *sliding.result)


@mf.kernel
def _pool(x: TensorRef, sliding: Sliding, is_mean: bool, out_dtype: object) -> TensorRef:
    require_floats(x)
    planes, taps = x.reshape(-1, math.prod(sliding.image)), math.prod(sliding.window)
    y = mf.empty((planes.shape[0], math.prod(sliding.result)), result_type(x, out_dtype), "y")
    for c, p in mf.grid(channel=y.shape[0], pixel=y.shape[1]):
        pooled = mf.full((c, p), 0.0 if is_mean else -math.inf)
        for t in mf.loop(tap=taps):
            pixel, inside = sliding.pixel(p, t)
            values = planes.load((c, pixel), fill=0.0 if is_mean else -math.inf, where=inside)
            pooled = pooled + values.sum(t) if is_mean else mf.maximum(pooled, values.max(t))
        y[c, p] = pooled * (1 / taps) if is_mean else pooled
    return y.reshape(*x.shape[:2], *sliding.result)


@mf.kernel
def max_pool2d(
    x: TensorRef, size: Pair, stride: Pair | None = None, padding: Pair = 0, out_dtype: object = None
) -> TensorRef:
    """The largest element of each window. The stride is the size unless it is given."""
    mf.require(x.dtype.has_infinity, f"x is {x}, which has no -inf to pad with. Pass bf16 or f32.")
    result: TensorRef = _pool(x, _sliding(x, size, size if stride is None else stride, padding), False, out_dtype)
    return result


@mf.kernel
def avg_pool2d(
    x: TensorRef, size: Pair, stride: Pair | None = None, padding: Pair = 0, out_dtype: object = None
) -> TensorRef:
    """The mean of each window, in which padding counts as zeros."""
    result: TensorRef = _pool(x, _sliding(x, size, size if stride is None else stride, padding), True, out_dtype)
    return result
