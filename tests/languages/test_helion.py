"""Helion's kernels, called with no config, against PyTorch."""

import linecache

import helion
import helion.language as hl
import pytest
import torch
from support.stages import TWO_BY_TWO

import meshfold as mf
from meshfold.driver.sources import open_function
from meshfold.ir import tile

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to some hundred f32 terms of size 1."""


@helion.kernel
def matmul(a, b):
    c = torch.empty(a.size(0), b.size(1), dtype=a.dtype, device=a.device)
    for m, n in hl.tile([a.size(0), b.size(1)]):
        total = hl.zeros([m, n], dtype=torch.float32)
        for k in hl.tile(a.size(1)):
            total = torch.addmm(total, a[m, k], b[k, n])
        c[m, n] = total
    return c


@helion.kernel
def column_sums(x):
    y = torch.zeros(x.size(1), dtype=x.dtype, device=x.device)
    for m, n in hl.tile(x.size()):
        hl.atomic_add(y, [n], x[m, n].sum(0))
    return y


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_a_kernel_is_a_source():
    a, b = normal(100, 70), normal(70, 50)
    torch.testing.assert_close(mf.compile(matmul, a, b, **TWO_BY_TWO)(a, b), a @ b, **CLOSE)


def test_a_call_is_taken_over():
    x = normal(100, 70)
    with mf.on(**TWO_BY_TWO):
        torch.testing.assert_close(column_sums(x), x.sum(0), **CLOSE)


def test_operations_have_the_lines_that_the_user_wrote():
    (launch,) = open_function(matmul).to_module({"a": normal(64, 64), "b": normal(64, 64)}).launches
    (product,) = tile.find(launch.kernel, tile.DotOp)
    assert "addmm" in linecache.getline(product.location.filename.data, product.location.line.data)


def test_what_helion_refuses_is_a_clear_error():
    @helion.kernel
    def no_loop(x):
        return x + 1

    with pytest.raises(mf.Error, match=r"test_helion.py:\d+: Helion cannot compile this"):
        mf.compile(no_loop, normal(8), **TWO_BY_TWO)
