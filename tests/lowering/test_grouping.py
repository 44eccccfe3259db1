import numpy as np
import pytest
from support.stages import TWO_BY_TWO, elementwise

import meshfold as mf


def piecewise(where, x, y):
    result = y
    for piece in range(40):
        result = where(x < piece / 16, x * (piece + 2) + y, result)
    return result


def bisection(where, x, y, low=0, high=64):
    if high - low == 1:
        return x * (low + 2) + y
    middle = (low + high) // 2
    return where(x < middle / 16 - 2, bisection(where, x, y, low, middle), bisection(where, x, y, middle, high))


@pytest.mark.parametrize("function", [piecewise, bisection])
def test_choices_between_many_sums_need_few_buffers(function):
    x, y = np.random.default_rng(0).integers(-40, 40, (2, 32, 32)).astype(np.float32) / 16  # So nothing is rounded.
    compiled = mf.compile(elementwise(lambda x, y: function(mf.where, x, y), "f32"), x, y, **TWO_BY_TWO)
    np.testing.assert_array_equal(compiled(x, y), function(np.where, x, y))
