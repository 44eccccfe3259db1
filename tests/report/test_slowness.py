"""A slow launch's notes name the line and the cause, and the mended kernel lacks that note."""

import re

import pytest

import meshfold as mf

FEW = {"target": "wormhole", "set": {"chip.array.shape": "4x4"}, "tune": False}


def notes(kernel, *shapes, **arguments):
    compiled = mf.compile(kernel, *(mf.Tensor(shape, "bf16") for shape in shapes), **arguments, **FEW)
    return "\n".join(re.findall(r"test_slowness\.py:\d+ (.*)", str(compiled)))


@mf.kernel
def negated(x):
    y = mf.empty(x.shape, x.dtype)
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[m, n] = -x[m, n]
    return y


@mf.kernel
def some_columns(x, first, step):
    y = mf.empty((x.shape[0], 256), x.dtype)
    for m, n in mf.grid(m=x.shape[0], n=256):
        y[m, n] = -x[m, first + step * n]
    return y


@mf.kernel
def product(a, b):
    c = mf.empty((a.shape[0], b.shape[1]), a.dtype)
    k = mf.axis(k=a.shape[1])
    for m, n in mf.grid(m=a.shape[0], n=b.shape[1]):
        c[m, n] = a[m, k] @ b[k, n]
    return c


@pytest.mark.parametrize(("rows", "times"), [(1, 32), (4, 8)])
def test_a_tensor_that_fills_little_of_its_tiles(rows, times):
    assert f"moves x, whose {rows}x65536 lie in tiles of 32x32, so {times} times" in notes(negated, (rows, 65536))
    assert "moves" not in notes(negated, (256 * rows, 256))
    simulated = mf.compile(negated, mf.Tensor((rows, 65536), "bf16"), **FEW).timing.dram_bytes
    assert simulated == times * 2 * (rows * 65536 * 2)


def test_a_block_that_is_not_whole_tiles():
    assert "moves x row by row" in notes(some_columns, (1024, 512), first=3, step=1)
    assert "moves" not in notes(some_columns, (1024, 512), first=32, step=1)


def test_a_gather_is_not_also_said_to_move_by_rows():
    found = notes(some_columns, (1024, 512), first=0, step=2)
    assert "gathers x element by element, which is slow: it has up to 262,144 of them" in found
    assert "row by row" not in found


def test_a_product_that_fills_little_of_its_tiles():
    assert "so the matrix unit does 32 times the work" in notes(product, (1024, 1), (1, 1024))
    assert "the matrix unit" not in notes(product, (1024, 32), (32, 1024))
