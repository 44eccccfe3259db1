"""Kernels that reach their tensors by more than whole tiles, or compute with what the units lack."""

import numpy as np

import meshfold as mf


@mf.kernel
def strided(x):
    """Every third column, backwards, from every other row."""
    y = mf.empty((x.shape[0] // 2, x.shape[1] // 3), x.dtype, "y")
    for m, n in mf.grid(m=y.shape[0], n=y.shape[1]):
        y[m, n] = x[2 * m + 1, x.shape[1] - 1 - 3 * n]
    return y


@mf.kernel
def interleaved(x, y):
    out = mf.empty((x.shape[0], 2 * x.shape[1]), x.dtype)
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        out[m, 2 * n] = x[m, n]
        out[m, 2 * n + 1] = y[m, n]
    return out


@mf.kernel
def joined(x, y):
    """Side by side, and below them a row that nothing writes."""
    rows, first = x.shape
    out = mf.empty((rows + 1, first + y.shape[1]), x.dtype)
    for m, n in mf.grid(m=rows, n=out.shape[1]):
        out[m, n] = x.load((m, n), fill=0.0) + y.load((m, n - first), fill=1.0)
    return out


@mf.kernel
def heads_first(x):
    tokens, heads, width = x.shape
    y = mf.empty((heads, tokens, width), x.dtype, "y")
    for h, m, d in mf.grid(h=heads, m=tokens, d=width):
        y[h, m, d] = x[m, h, d]
    return y


@mf.kernel
def reduced(x, axis, combine):
    shape = [size for each, size in enumerate(x.shape) if each != axis]
    y = mf.empty(shape, x.dtype, "y")
    k = mf.axis(k=x.shape[axis])
    for m, n in mf.grid(m=shape[0], n=shape[1]):
        y[m, n] = getattr(x[(*(m, n)[:axis], k, *(m, n)[axis:])], combine)(k)
    return y


@mf.kernel
def argmax(x):
    y = mf.empty(x.shape[:1], "i64", "y")
    n = mf.axis(n=x.shape[1])
    for m in mf.grid(m=x.shape[0]):
        y[m] = mf.where(x[m, n] == x[m, n].max(n), n, x.shape[1]).min(n)
    return y


@mf.kernel
def taken(x, ids):
    y = mf.empty(ids.shape, x.dtype, "y")
    for m, n in mf.grid(m=ids.shape[0], n=ids.shape[1]):
        y[m, n] = x[m, ids[m, n]]
    return y


@mf.kernel
def scattered(x, ids, rows):
    y = mf.empty((rows, x.shape[1]), x.dtype, "y")
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[ids[m], n] = x[m, n]
    return y


@mf.kernel
def integer_arithmetic(a, b):
    y = mf.empty(a.shape, a.dtype, "y")
    for m, n in mf.grid(m=a.shape[0], n=a.shape[1]):
        large = a[m, n] * 1_000_003 + b[n] + m
        y[m, n] = mf.where(a[m, n] < b[n], large // 7, large ^ 0x55555)
    return y


@mf.kernel
def converted(x, dtype, scale):
    y = mf.empty(x.shape, dtype, "y")
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[m, n] = x[m, n] * scale
    return y


@mf.kernel
def shifted_truths(keep, x):
    y = mf.empty((x.shape[0], x.shape[1] - 1), "bool", "y")
    for m, n in mf.grid(m=y.shape[0], n=y.shape[1]):
        y[m, n] = keep[m, n + 1] & (x[m, n] > 0)
    return y


@mf.kernel
def masked_by_integers(x, mask):
    y = mf.empty(x.shape, x.dtype, "y")
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[m, n] = mf.where(mask[n] < 0, -8.0, x[m, n])
    return y


def on_views(x, y):
    """A host function that passes a slice of an argument, and writes one of a tensor that it makes."""
    out = np.zeros((x.shape[0], 2 * y.shape[1]), x.dtype)
    added(x[:, 5 : 5 + y.shape[1]], y, out[:, y.shape[1] :])
    return out


@mf.kernel
def added(x, y, out):
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        out[m, n] = x[m, n] + y[m, n]


@mf.kernel
def argmin_in_steps(x):
    """The value is computed again for the comparison, and the extreme is carried round a loop."""
    y = mf.empty(x.shape[:1], "i32", "y")
    for m in mf.grid(m=x.shape[0]):
        least, place = mf.full(m, np.inf), mf.full(m, x.shape[1], "i32")
        for n in mf.loop(n=x.shape[1]):
            least = mf.minimum(least, (x[m, n].to("f32") * 0.3).min(n))
        for n in mf.loop(n=x.shape[1]):
            place = mf.minimum(place, mf.where(x[m, n].to("f32") * 0.3 <= least, n, x.shape[1]).min(n))
        y[m] = place
    return y
