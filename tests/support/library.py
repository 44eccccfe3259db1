"""An awkward instance of each of the library's later kernels, in f32, with what NumPy makes of it in float64."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import meshfold as mf
from meshfold.dtypes import f32
from meshfold.ir.interpreter import interpret
from meshfold.ir.verdict import judge
from meshfold.library import KERNELS
from support import cases


def random(**shapes):
    return {name: cases.normal(shape, "f32", seed) for seed, (name, shape) in enumerate(shapes.items())}


def wide(arguments):
    return [array.astype(np.float64) for array in arguments.values()]


def layer_norm():
    x, weight, bias = wide(given := random(x=(3, 15, 70), weight=(70,), bias=(70,)))
    return (
        "layer_norm",
        given,
        (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias,
    )


def swiglu():
    gate, up = wide(given := random(gate=(45, 70), up=(45, 70)))
    return "swiglu", given, gate / (1 + np.exp(-gate)) * up


def rope():
    x, cos, sin = wide(given := random(x=(2, 3, 37, 48), cos=(37, 24), sin=(37, 24)))
    turned = (x[..., :24] + 1j * x[..., 24:]) * (cos + 1j * sin)
    return "rope", given, np.concatenate([turned.real, turned.imag], -1)


def embedding():
    table, ids = cases.normal((50, 70), "f32"), np.random.default_rng(0).integers(0, 50, (3, 23))
    return "embedding", {"ids": ids, "table": table}, table[ids].astype(np.float64)


def image_windows(x, size, stride, padding, dilation=(1, 1), fill=0.0):
    padded = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in padding)], constant_values=fill)
    spans = [(n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True)]
    return sliding_window_view(padded, spans, (2, 3))[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv2d(size, groups=1, stride=(1, 1), padding=(1, 1), dilation=(1, 1)):
    x, w, bias = wide(given := random(x=(2, 6, 9, 11), w=(10, 6 // groups, *size), bias=(10,)))
    parts = zip(
        np.split(image_windows(x, size, stride, padding, dilation), groups, 1), np.split(w, groups), strict=True
    )
    y = np.concatenate([np.einsum("bchwij,fcij->bfhw", *pair) for pair in parts], 1) + bias[:, None, None]
    return "conv2d", given | {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}, y


def pool(kind):
    (x,) = wide(given := random(x=(2, 5, 9, 12)))
    seen = image_windows(x, (3, 3), (2, 2), (1, 1), fill=-np.inf if kind == "max" else 0.0)
    y = seen.max((4, 5)) if kind == "max" else seen.mean((4, 5))
    return f"{kind}_pool2d", given | {"size": 3, "stride": 2, "padding": 1}, y


def paged_decode():
    given, lengths = random(q=(3, 4, 40), k=(20, 2, 16, 40), v=(20, 2, 16, 40)), np.array([1, 96, 37], np.int32)
    table = np.random.default_rng(0).permutation(20)[:18].reshape(3, 6).astype(np.int32)
    rows = []
    for b, length in enumerate(lengths):
        k, v = (x[table[b]].swapaxes(0, 1).reshape(1, 2, -1, 40)[:, :, :length] for x in wide(given)[1:])
        rows.append(cases.numpy_attention(wide(given)[0][b][None, :, None], k, v)[0, :, 0])
        table[b, -(-length // 16) :] = -1
    return "paged_decode", given | {"table": table, "lengths": lengths}, np.stack(rows)


def chunk_scan():
    B, C, G, L, H, P, N = 1, 2, 2, 40, 4, 24, 20
    shapes = {"cb": (B, C, G, L, L), "x": (B, C * L, H, P), "dt": (B, H, C, L), "da": (B, H, C, L)}
    given = random(**shapes, c=(B, C * L, G, N), states=(B, C, H, P, N), skip=(H,))
    given["da"] = np.cumsum(-np.abs(given["da"]) / 10, -1)
    cb, x, dt, da, c, states, skip = wide(given)
    x, c, cb = x.reshape(B, C, L, H, P), np.repeat(c.reshape(B, C, L, G, N), H // G, 3), np.repeat(cb, H // G, 2)
    decay = np.tril(np.exp(da[..., :, None] - da[..., None, :]))
    y = np.einsum("bzhmk,bhzmk,bhzk,bzkhp->bzmhp", cb, decay, dt, x) + x * skip[:, None]
    y += np.einsum("bzmhn,bzhpn,bhzm->bzmhp", c, states, np.exp(da))
    return "chunk_scan", given, y.reshape(B, C * L, H, P)


CASES = {
    **{case.__name__: case for case in (layer_norm, swiglu, rope, embedding, paged_decode, chunk_scan)},
    "conv2d": partial(conv2d, (3, 3)),
    "conv2d, strided": partial(conv2d, (3, 2), groups=2, stride=(2, 3), padding=(2, 1), dilation=(2, 1)),
    "max_pool2d": partial(pool, "max"),
    "avg_pool2d": partial(pool, "avg"),
}


def tolerance_of(kernel, arguments):
    found = []
    traced = KERNELS[kernel].trace(arguments)
    shape = traced.call(arguments, lambda kernel, tensors: found.extend(interpret(kernel, tensors).values())).shape
    return found[0].tolerance.reshape(shape)


def check(name, **steering):
    kernel, arguments, expected = CASES[name]()
    result = mf.compile(kernel, **arguments, **steering)(**arguments)
    verdict = judge(result, expected, tolerance_of(kernel, arguments), f32)
    assert verdict.ok, verdict
