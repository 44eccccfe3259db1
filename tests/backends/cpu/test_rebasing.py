"""Launches that differ only in where their loads start share their code, and still read the right elements."""

import numpy as np

import meshfold as mf


@mf.kernel
def window(x, top, left):
    y = mf.empty((5, 19), x.dtype)
    for m, n in mf.grid(m=5, n=19):
        y[m, n] = x[m + top, n + left] - x[2 * m + top + 1, n + left]
    return y


def test_windows_of_one_tensor_share_their_code():
    x = np.random.default_rng(0).standard_normal((20, 30), np.float32)
    corners = [(0, 0), (3, 0), (10, 11)]
    compiled = [mf.compile(window, x, *corner, target="cpu", tune=False, no_cache=True) for corner in corners]
    assert len({id(each._launches[0].executable.compiled) for each in compiled}) == 1
    for each, (top, left) in zip(compiled, corners, strict=True):
        expected = (x[top : top + 5] - x[top + 1 : top + 10 : 2])[:, left : left + 19]
        for given in (x, np.asfortranarray(x)):
            np.testing.assert_array_equal(each(given, top, left), expected)
