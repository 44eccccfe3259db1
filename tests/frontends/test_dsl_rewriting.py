"""A kernel's source is compiled again, and must still mean what it does in its own file."""

import runpy

import numpy as np
import pytest

import meshfold as mf

COMMENT_IN_THE_MARGIN = """
if True:
    @mf.kernel
    def doubled(x):
        y = mf.empty(x.shape, x.dtype)
#       y = x
        for m, n in mf.grid(m=2, n=3):
            y[m, n] = x[m, n] * 2
        return y
"""
CALLS_ITSELF = """
@mf.kernel
def doubled(x):
    if x.ndim > 1:
        return doubled(x.reshape(-1)).reshape(x.shape)
    y = mf.empty(x.shape, x.dtype)
    for m in mf.grid(m=6):
        y[m] = x[m] * 2
    return y
"""
UNEVALUATED_ANNOTATIONS = """
from __future__ import annotations

@mf.kernel
def doubled(x):
    def twice(value: Tile) -> Tile:
        return value * 2

    y = mf.empty(x.shape, x.dtype)
    for m, n in mf.grid(m=2, n=3):
        y[m, n] = twice(x[m, n])
    return y
"""
SOURCES = {"comment": COMMENT_IN_THE_MARGIN, "recursion": CALLS_ITSELF, "annotations": UNEVALUATED_ANNOTATIONS}
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def compiled(source, folder):
    path = folder / "kernel.py"
    path.write_text(source)
    return mf.compile(runpy.run_path(path, {"mf": mf})["doubled"], X, target="wormhole", tune=False)


@pytest.mark.parametrize("name", SOURCES)
def test_ordinary_python_is_traced(name, tmp_path):
    np.testing.assert_array_equal(compiled(SOURCES[name], tmp_path)(X), X * 2)


@pytest.mark.parametrize(("name", "line"), [("comment", 8), ("recursion", 8)])
def test_lines_keep_their_numbers(name, line, tmp_path):
    with pytest.raises(mf.Error, match=rf"kernel\.py:{line}: expected a tile or a number"):
        compiled(SOURCES[name].replace("* 2", "* 'two'"), tmp_path)


def test_a_lambda_is_refused():
    with pytest.raises(mf.Error, match="written with `def`"):
        mf.compile(mf.kernel(lambda x: x), X, target="wormhole")
