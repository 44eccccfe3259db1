"""Kernels and host functions for the tests of back ends."""

import numpy as np

import meshfold as mf
from meshfold.library.matmul import matmul


@mf.kernel
def centre_columns(x):
    y = mf.empty(x.shape, x.dtype, "y")
    m = mf.axis(m=x.shape[0])
    for n in mf.grid(n=x.shape[1]):
        y[m, n] = x[m, n] - x[m, n].max(m)
    return y


@mf.kernel
def shifted(x):
    y = mf.empty((x.shape[0], x.shape[1] - 1), x.dtype, "y")
    for m, n in mf.grid(m=y.shape[0], n=y.shape[1]):
        y[m, n] = x[m, n + 1]
    return y


@mf.kernel
def rounded_down(x):
    y = mf.empty(x.shape, x.dtype, "y")
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[m, n] = mf.floor(x[m, n])
    return y


def two_layers(x, w1, w2):
    return matmul(matmul(x, w1), w2)


def scaled_between(x, w1, w2):
    hidden = np.negative(matmul(x, w1))
    return matmul(hidden, w2)


def scaled_after(x, w1, w2):
    return np.negative(two_layers(x, w1, w2))
