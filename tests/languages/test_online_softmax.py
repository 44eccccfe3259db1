"""However an online softmax is spelt, its values are NumPy's and its blocks are free."""

import numpy as np
import pytest
from support import triton_attention
from support.cases import normal, numpy_attention
from support.stages import TWO_BY_TWO

import meshfold as mf
from meshfold.ir import tile

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to some hundred f32 terms of size 1."""


def run(host, *args, **kwargs):
    with mf.on(**TWO_BY_TWO) as launches:
        return host(*args, **kwargs), launches[0].problem


def fixed_axes(problem):
    return sorted((axis.extent, axis.block) for axis in problem.kernel.axes.values() if axis.block)


@pytest.mark.parametrize(("causal", "rows", "keys"), [(False, 64, 32), (True, 64, 32), (True, 64, 64)])
def test_stages_become_one_loop_and_a_stored_statistic_leaves_the_heads_apart(causal, rows, keys):
    q, k, v = (normal((3, 2, 128, 32), "f32", seed) for seed in range(3))
    (out, lse), problem = run(triton_attention.in_stages, q, k, v, causal, rows, keys)
    scores = np.where(np.tri(128, dtype=bool) | (not causal), q.astype(float) @ k.swapaxes(-1, -2) / 32**0.5, -np.inf)
    np.testing.assert_allclose(out, numpy_attention(q, k, v, causal), **CLOSE)
    np.testing.assert_allclose(lse, np.log2(np.exp(scores).sum(-1)), **CLOSE)
    assert len(list(tile.find(problem.kernel, tile.ForOp))) == 1
    assert not fixed_axes(problem)
    assert [problem.granules[axis] for axis, extent in problem.extents.items() if extent == 6] == [1]


@pytest.mark.parametrize("normalised", [False, True])
def test_sequences_end_to_end_fix_only_which_sequence_it_is(normalised):
    q, k, v = (normal((203, 2, 32), "f32", seed) for seed in range(3))
    starts = np.array([0, 130, 130, 133, 203], np.int32)
    out, problem = run(triton_attention.packed, q, k, v, starts, 130, normalised)
    for first, end in ((0, 130), (130, 133), (133, 203)):
        own = (x[first:end].swapaxes(0, 1)[None] for x in (q, k, v))
        np.testing.assert_allclose(out[first:end], numpy_attention(*own, True)[0].swapaxes(0, 1), **CLOSE)
    assert fixed_axes(problem) == [(4, 1)]
    assert list(problem.extents.values()).count(192) == 2, "rows and keys are each one axis"


def test_rows_without_a_score_keep_what_the_source_leaves_in_them():
    x = normal((3, 256), "f32")
    (tops, totals), problem = run(triton_attention.statistics, x, np.array([0, 40, 130], np.int32))
    counted = x[2, 64:160].astype(float)
    np.testing.assert_array_equal(tops, np.float32([-np.inf, -1e20, counted.max()]))
    np.testing.assert_allclose(totals, [1, 0, np.exp(counted - counted.max()).sum()], **CLOSE)
    assert fixed_axes(problem) == [(3, 1)]


def test_a_guard_that_shows_in_a_stored_maximum_is_kept():
    x = normal((1, 256), "f32") - 9
    (tops, totals), _ = run(triton_attention.statistics, x, np.array([130], np.int32), 0.0)
    assert tops == 0
    np.testing.assert_allclose(totals, np.exp(x[0, 64:160].astype(float)).sum(), rtol=2**-14)
