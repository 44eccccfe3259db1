import numpy as np
import pytest
from support.stages import TWO_BY_TWO, bf16, elementwise

import meshfold as mf
from meshfold.frontends.dsl.values import apply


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
