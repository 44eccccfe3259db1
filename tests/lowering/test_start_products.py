import numpy as np
import pytest
from support.stages import TWO_BY_TWO, after, all_of, bf16

import meshfold as mf
from meshfold.ir import flow, tile


@mf.kernel
def residual(a, b, x):
    y = mf.empty(x.shape, x.dtype)
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        total = mf.zeros((m, n), "f32")
        for k in mf.loop(k=a.shape[1]):
            total += a[m, k] @ b[k, n]
        y[m, n] = total + x[m, n]
    return y


@pytest.mark.parametrize(
    ("depth", "accumulate", "starts"), [(64, "bf16", True), (512, "bf16", False), (512, "f32", True)]
)
def test_a_product_starts_from_its_addend_unless_a_long_narrow_sum_would_round_at_its_size(depth, accumulate, starts):
    tensors, pin = (bf16(64, depth), bf16(depth, 64), bf16(64, 64)), {"fold": "m:2", "blocks.k": depth}
    program = after("assign-registers", residual, *tensors, pin=pin, accumulate=accumulate)
    (group,) = (op for op in all_of(program, flow.ComputeOp) if isinstance(op.contraction, tile.DotOp))
    assert ("x" in group.sources) == starts


def test_the_sum_is_the_same():
    a, b, x = (np.random.default_rng(0).integers(-4, 5, shape).astype("f4") for shape in ((50, 40), (40, 70), (50, 70)))
    np.testing.assert_array_equal(mf.compile(residual, a, b, x, pin={"blocks.k": 64}, **TWO_BY_TWO)(a, b, x), a @ b + x)
