from dataclasses import replace

import numpy as np
import pytest
from support.stages import TWO_BY_TWO, bf16, elementwise

import meshfold as mf
from meshfold.frontends.dsl.values import apply
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.text import to_text


@pytest.mark.parametrize("divisor", [4, 3])
def test_a_division_by_a_constant_costs_what_a_product_does(divisor):
    def cycles(function):
        return mf.compile(elementwise(function), bf16(256, 256), bf16(256, 256), **TWO_BY_TWO).timing.cycles

    assert cycles(lambda x, y: x / divisor) == cycles(lambda x, y: x * (1 / divisor)) < cycles(lambda x, y: x / y) / 2


@pytest.mark.parametrize("divisor", [41, 47, 1e-40, 0.0])
def test_a_quotient_whose_last_bit_shows_is_exact(divisor):
    x = (np.arange(1024, dtype=np.float32) * 41 * 47).reshape(32, 32)
    with np.errstate(all="ignore"):
        exact = x / np.float32(divisor)
    for function, expected in (
        (lambda q: q, exact),
        (lambda q: apply("floor", q * 1.0 + 0.0) * 2, np.floor(exact) * 2),
    ):
        kernel = elementwise(lambda x, y, function=function: function(x / divisor), "f32")
        np.testing.assert_array_equal(mf.compile(kernel, x, x, **TWO_BY_TWO)(x, x), expected)


@pytest.mark.parametrize("target", [TWO_BY_TWO, {"target": "cpu", "tune": False}])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda q: mf.sqrt(q - 1), 0),
        (lambda q: mf.rsqrt(q - 1), np.inf),
        (lambda q: mf.log(q - 1), -np.inf),
        (lambda q: (-2.0) ** q, -2),
        (lambda q: 1 / (q - 1), np.inf),
    ],
)
def test_a_quotient_at_a_functions_edge_is_exact(function, expected, target):
    x = np.full((32, 32), 41, np.float32)
    assert (mf.compile(elementwise(lambda x, y: function(x / 41)), x, x, **target)(x, x) == expected).all()


def test_the_scores_of_an_online_softmax_are_not_divided():
    @mf.kernel
    def log_sum_exp(x):
        y = mf.empty(x.shape[:1], "f32")
        for m in mf.grid(m=x.shape[0]):
            top, total = mf.full(m, -1e30), mf.zeros(m)
            for n in mf.loop(n=x.shape[1]):
                scores = x[m, n] / 41
                higher = mf.maximum(top, scores.max(n))
                top, total = higher, total * mf.exp(top - higher) + mf.exp(scores - higher).sum(n)
            y[m] = mf.log(total)
        return y

    assert "div" not in to_text(mf.compile(log_sum_exp, bf16(32, 64), **TWO_BY_TWO)._launches[0].problem.kernel)


def test_run_checks_the_kernel_as_it_was_written(call, monkeypatch):
    wrong = replace(FUNCTIONS["sigmoid"], expansion=lambda f, x: f("exp", x))
    command = ("run", "swiglu", "-t", "spyre", "-i", "gate=8x64:f32", "-i", "up=8x64:f32", "--no-tune", "--no-cache")
    assert call(*command)[0] == 0
    monkeypatch.setitem(FUNCTIONS, "sigmoid", wrong)
    assert call(*command)[0] == 1
