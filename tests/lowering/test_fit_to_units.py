import pytest
from support.awkward_kernels import argmax, reduced
from support.stages import after, all_of, bf16

import meshfold as mf
from meshfold.ir import tile


def float_reductions(kernel):
    return [op.combine.data for op in all_of(kernel, tile.ReduceOp) if tile.dtype_of(op.result).is_float]


def test_a_minimum_is_the_maximum_of_the_opposites():
    assert float_reductions(after("specialize", reduced, bf16(2, 32, 32), 2, "min")) == ["max"]
    assert float_reductions(after("specialize", reduced, bf16(2, 32, 32), 2, "min", target="softhier")) == ["min"]


@pytest.mark.parametrize(("source", "dtype", "count"), [(argmax, "f32", 2), (argmax, "bf16", 1), ("softmax", "f32", 1)])
def test_only_a_wide_maximum_that_is_compared_is_taken_twice(source, dtype, count):
    assert float_reductions(after("specialize", source, mf.Tensor((32, 32), dtype))).count("max") == count
