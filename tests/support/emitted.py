"""Kernels for the back ends whose code runs anywhere, each beside what NumPy makes of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import meshfold as mf
from meshfold.driver.sources import open_function
from meshfold.dtypes import as_dtype
from meshfold.frontends import dsl
from meshfold.ir.interpreter import interpret
from meshfold.ir.verdict import judge
from meshfold.library import KERNELS
from support.cases import case, normal
from support.library import CASES


class Example(NamedTuple):
    kernel: Callable
    arguments: dict
    expected: np.ndarray

    @property
    def arrays(self):
        """In the order of the kernel's signature."""
        given = (self.arguments.get(name) for name in open_function(self.kernel).signature.parameters)
        return [value for value in given if isinstance(value, np.ndarray)]

    def compile(self, target, **steering):
        return mf.compile(self.kernel, **self.arguments, target=target, **steering)

    def verdict(self, raw, accumulate="f32"):
        """The result's bytes against NumPy's values, at the tolerance that the reference interpreter derives."""
        traced, references = self.kernel.trace(self.arguments), {}
        traced.call(self.arguments, lambda *launch: references.update(interpret(*launch, as_dtype(accumulate))))
        ((name, reference),) = references.items()
        dtype, shape = traced.kernel.tensors[name].dtype, self.expected.shape
        result = np.frombuffer(raw, dtype.numpy).reshape(shape)
        return judge(result, self.expected.astype(np.float64), reference.tolerance.reshape(shape), dtype)


def library(name, dtype="bf16", **arguments):
    made = case(name, dtype, **arguments)
    return Example(KERNELS[name], made.arguments, made.expected)


def own(kernel, reference, **arguments):
    wide = {key: array.astype(np.float64) for key, array in arguments.items()}
    return Example(kernel, arguments, np.asarray(reference(**wide)))


@mf.kernel
def strided_window(x):
    """Reads past both ends of both dimensions, backwards along one and in steps of two along the other."""
    M, N = x.shape
    y = mf.empty((M, N), x.dtype)
    for m, n in mf.grid(m=M, n=N):
        y[m, n] = x.load((M - m, 2 * n - 3), fill=7.0) + x.load((m - 2, n + 1), fill=0.0)
    return y


def numpy_strided_window(x):
    M, N = x.shape
    m, n = np.ogrid[:M, :N]
    return np.pad(x, N + M, constant_values=7)[N + 2 * M - m, 2 * n - 3 + N + M] + np.pad(x, 2)[m, n + 3]


@mf.kernel
def wrapped(x):
    """Floor division and remainders of negative indices, and an index as data."""
    M, N = x.shape
    y = mf.empty((N, M), x.dtype)
    for m, n in mf.grid(m=M, n=N):
        y[n, m] = x[(5 - m) % M, (3 - n) // 4 + 9] + mf.where(m < n, 1.0, 0.0) * (m - n)
    return y


def numpy_wrapped(x):
    m, n = np.ogrid[: x.shape[0], : x.shape[1]]
    return (x[(5 - m) % len(x), (3 - n) // 4 + 9] + (m < n) * (m - n)).T


@mf.kernel
def one_column(x):
    """Leaves the rest of its result as zeros."""
    y = mf.empty(x.shape, "f32")
    n = mf.axis(n=x.shape[1])
    for m in mf.grid(m=x.shape[0]):
        y[m, 1] = x[m, n].min(n) - x[m, n].max(n)
    return y


@mf.kernel
def integers(x, w):
    y = mf.empty(x.shape, "i32")
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        a, b = x[m, n], w[n]
        y[m, n] = mf.where((a > b) & ~(a == 3), a * b - (a ^ b), mf.minimum(-a, b | 1))
    return y


def numpy_integers(x, w):
    a, b = x.astype(int), w.astype(int)
    return np.where((a > b) & (a != 3), a * b - (a ^ b), np.minimum(-a, b | 1))


FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "tanh")},
    "rsqrt": lambda x: x**-0.5,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@mf.kernel
def functions(x):
    y = mf.empty(x.shape, "f32")
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        total = mf.where(m == 0, x[m, n] ** x[m, n], 0.0)
        for row, name in enumerate(FUNCTIONS, 1):
            total = mf.where(m == row, getattr(dsl, name)(x[m, n]), total)
        y[m, n] = total
    return y


def numpy_functions(x):
    return [x[0] ** x[0], *(function(row) for function, row in zip(FUNCTIONS.values(), x[1:], strict=True))]


@mf.kernel
def fixed_blocks(x):
    """Its result depends on a block that is no power of two."""
    y = mf.empty(x.shape[:1], "f32")
    for m in mf.grid(m=x.shape[0]):
        total = mf.zeros(m)
        for n in mf.loop(n=x.shape[1], block=24):
            total += x[m, n].max(n)
        y[m] = total
    return y


@mf.kernel
def converted(x, dtype):
    y = mf.empty(x.shape, dtype)
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[m, n] = x[m, n]
    return y


@mf.kernel
def doubled_in_place(x):
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        x[m, n] = x[m, n] * 2


def _positive(shape):
    return np.geomspace(1e-4, 9, math.prod(shape), dtype=np.float32).reshape(shape[::-1]).T.copy()


def _later(make):
    name, arguments, expected = make()
    return Example(KERNELS[name], arguments, expected)


QKV = {"q": (2, 4, 70, 24), "k": (2, 2, 90, 24), "v": (2, 2, 90, 40)}
EXAMPLES = {
    "matmul": lambda: library("matmul", a=(3, 70, 100), b=(100, 50), bias=(50,), activation="gelu"),
    "matmul-transposed": lambda: library("matmul", "f32", a=(33, 70), b=(50, 33), transpose_a=True, transpose_b=True),
    "matmul-fp8": lambda: library("matmul", "fp8", a=(70, 20), b=(20, 50)),
    "matmul-i8": lambda: library("matmul", "i8", a=(70, 100), b=(100, 50)),
    "matmul-thin": lambda: library("matmul", "f16", a=(1, 3), b=(3, 1)),
    "softmax": lambda: library("softmax", "f16", x=(37, 300)),
    "rms_norm": lambda: library("rms_norm", x=(3, 11, 130), weight=(130,)),
    "attention": lambda: library("attention", **QKV, causal=True),
    "decode": lambda: library("decode", "f16", q=(1, 8, 1, 32), k=(1, 2, 700, 32), v=(1, 2, 700, 32)),
    **{name: partial(_later, make) for name, make in CASES.items()},
    "strided-window": lambda: own(strided_window, numpy_strided_window, x=normal((37, 45), "f32")),
    "wrapped": lambda: own(wrapped, numpy_wrapped, x=normal((21, 35), "f32")),
    "one-column": lambda: own(one_column, lambda x: np.outer(-np.ptp(x, 1), np.arange(9) == 1), x=normal((21, 9))),
    "integers": lambda: own(integers, numpy_integers, x=normal((21, 35), "i8"), w=normal((35,), "i32")),
    "functions": lambda: own(functions, numpy_functions, x=_positive((len(FUNCTIONS) + 1, 200))),
    "fixed-blocks": lambda: own(
        fixed_blocks, lambda x: np.maximum.reduceat(x, range(0, 100, 24), 1).sum(1), x=normal((21, 100), "f32")
    ),
}
