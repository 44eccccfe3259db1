"""JAX's functions and StableHLO's text, against JAX itself."""

import math
import pickle
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from support.jax_block import block_for
from support.stages import TWO_BY_TWO

import meshfold as mf

CLOSE = {"rtol": 2**-14, "atol": 2**-14}
"""A few chained sums of up to some hundred f32 terms of size 1."""
RANDOM = np.random.default_rng(0)
X, W, IMAGE, FILTERS = (
    RANDOM.standard_normal(s, np.float32) for s in ((6, 20), (3, 20, 20), (2, 7, 9, 3), (3, 2, 3, 4))
)
IDS = np.array([5, 0, -1, 2, 9], np.int32)
NHWC = "NHWC", "HWIO", "NHWC"


def elementwise(x):
    shaped = jax.nn.gelu(x, approximate=False) + jax.nn.softplus(x) * jnp.sign(x) - jnp.clip(x, -0.5, 0.5) ** 3
    return shaped, jnp.floor(x * 3).astype(jnp.int32) // 2, ~(x > 0) | (x < -1)


def moving(x):
    padded = lax.pad(x[1::2, ::-3].T, 7.0, [(1, -1, 1), (0, 2, 0)])
    return padded, jnp.concatenate([x, x.T.reshape(6, 20)], 1), jnp.tril(x), jnp.roll(x, 3, 1)


def reducing(x):
    turned = x.reshape(3, 2, 20).transpose(2, 0, 1)
    return turned.max(1), x.var(0), (x > 2).any(1), x.argmin(1), x.cumsum(1), lax.top_k(x, 2), jax.nn.softmax(turned, 1)


def looking_up(x, ids):
    window = lax.dynamic_slice(x, (ids[0], ids[3]), (3, 4))
    along = jnp.take_along_axis(x[:5], ids[:, None] % 20, 1)
    return x[ids], along, lax.dynamic_update_slice(x, window * 2, (ids[3], ids[4])), x.at[ids].add(x[:5])


def products(x, w):
    return jnp.einsum("ik,bkj->jbi", x, w), jnp.einsum("bij,bjk,lk->bl", w, w / 8, x / 8), x[0] @ x[1]


def images(x, w):
    y = lax.conv_general_dilated(x, w, (2, 1), "SAME", rhs_dilation=(1, 2), dimension_numbers=NHWC)
    wider = lax.conv_transpose(x, w, (2, 2), "VALID")
    pooled = lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 3, 1), (1, 2, 2, 1), "SAME")
    return pooled, lax.reduce_window(wider, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def control(x, w):
    last, all_steps = lax.scan(lambda h, each: (jnp.tanh(h @ each / 4), h.sum(1)), x, w)
    return {"last": lax.cond(x[0, 0] > 0, jnp.cos, jnp.sin, last), "steps": [all_steps]}


def assert_agrees(function, *inputs, **settings):
    compiled = mf.compile(jax.jit(function), *inputs, **settings)
    results, expected = compiled(*inputs), jax.jit(function)(*inputs)
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, strict=True, **CLOSE), results, expected)
    return compiled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "inputs"),
    [(elementwise, [X]), (moving, [X]), (reducing, [X]), (looking_up, [X, IDS]), (products, [X, W]),
     (images, [IMAGE, FILTERS]), (control, [X, W])],
    ids=lambda each: getattr(each, "__name__", ""),
)  # fmt: skip
def test_operators(function, inputs):
    assert_agrees(function, *inputs, target="cpu", tune=False)


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "key_heads"), [({"target": "cpu", "tune": False}, 4), (TWO_BY_TWO, 2)])
def test_a_transformer_block_is_fused_as_pytorchs_is(settings, key_heads):
    x = jnp.asarray(RANDOM.standard_normal((2, 24, 64), np.float32))
    compiled = assert_agrees(block_for(64, 4, key_heads), x, **settings)
    (attention,) = (each.problem.kernel for each in compiled._launches if "attention" in each.plan.kernel)
    assert {"n", "d"} <= attention.axes.keys()  # It computes its own scores.
    assert sum("rows" in each.plan.kernel for each in compiled._launches) == 2
    assert isinstance(pickle.loads(pickle.dumps(compiled))(x), jax.Array)


def test_exported_text(tmp_path, call):
    weights = jnp.asarray(W[0], jnp.bfloat16)
    text = jax.jit(lambda x: jax.nn.relu(x @ weights.astype(jnp.float32))).lower(X).as_text()
    (path := tmp_path / "layer.mlir").write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    expected = np.maximum(X @ np.asarray(weights, np.float32), 0)
    np.testing.assert_allclose(mf.compile(path, target="cpu", tune=False)(X), expected, **CLOSE)

    path.write_text(text[:-40])
    status, _, err = call("plan", path, "-t", "cpu")
    assert status == 2 and re.search(r"layer\.mlir:\d+:\d+: this is not sound StableHLO", err)


def test_what_is_not_supported_is_refused_by_line():
    with pytest.raises(mf.Error, match=r"test_stablehlo.py:\d+: stablehlo.while .* depends on data"):
        mf.compile(jax.jit(lambda x: lax.while_loop(lambda y: y.sum() < 9, jnp.exp, x)), X, target="cpu")


@pytest.mark.parametrize(("cubic", "is_gelu"), [(0.044715, True), (0.05, False)])
def test_a_gelu_that_is_spelt_out_is_one_function(cubic, is_gelu):
    def spelt(x):
        return 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + cubic * x**3)))

    (launch,) = assert_agrees(spelt, X, **TWO_BY_TWO)._launches
    assert ("gelu_tanh" in str(launch.written)) == is_gelu


def test_the_exact_gelu_is_one_function():
    (launch,) = assert_agrees(lambda x: jax.nn.gelu(x, approximate=False), X, **TWO_BY_TWO)._launches
    assert "gelu" in str(launch.written) and "erfc" not in str(launch.written)


@pytest.mark.parametrize("where", [{"target": "cpu", "tune": False}, TWO_BY_TWO], ids=["cpu", "wormhole"])
def test_erfc_keeps_the_digits_of_its_tail(where):
    x = np.linspace(-3, 9, 64, dtype=np.float32)
    compiled = mf.compile(jax.jit(jax.scipy.special.erfc), x, **where)
    # Two exponentials of 2^-21 each, and some ten roundings.
    np.testing.assert_allclose(compiled(x), [math.erfc(each) for each in x], rtol=2 * 2.0**-21 + 10 * 2.0**-24)


def test_a_window_s_sum_of_integers_is_exact():
    def sums(x):
        return lax.reduce_window(x, 0, lax.add, (2, 3), (1, 1), "VALID")

    x = np.arange(24, dtype=np.int32).reshape(4, 6) ** 2 + 2**25
    np.testing.assert_array_equal(mf.compile(jax.jit(sums), x, target="cpu", tune=False)(x), sums(x))


@pytest.mark.parametrize("groups", [1, 2, 16])
@pytest.mark.parametrize(("narrow", "wide"), [(np.int8, np.int32), (np.float16, np.float32)])
def test_a_convolution_sums_in_the_type_of_its_result(narrow, wide, groups):
    def convolved(x, w):
        return lax.conv_general_dilated(x, w, (1,), "VALID", feature_group_count=groups, preferred_element_type=wide)

    x, w = np.full((1, 16, 7), 127, narrow), np.full((16, 16 // groups, 5), 127, narrow)
    result = mf.compile(jax.jit(convolved), x, w, target="cpu", tune=False)(x, w)
    np.testing.assert_array_equal(result, np.full((1, 16, 3), w[0].size * 127**2, wide), strict=True)


def test_a_loop_may_take_the_most_steps():
    assert_agrees(lambda x: lax.fori_loop(0, 1024, lambda _, y: y, x) + 1, X, target="cpu", tune=False)


def test_weights_that_are_cut_to_integers_make_no_softmax():
    def shares(x):
        weights = jnp.exp(x - x.max(1, keepdims=True))
        return weights / weights.astype(jnp.int32).sum(1, keepdims=True).astype(x.dtype)

    assert_agrees(shares, X, target="cpu", tune=False)


def test_the_steps_of_nested_loops_count_together():
    def nested(x):
        return jax.lax.fori_loop(0, 1000, lambda _, y: jax.lax.fori_loop(0, 1000, lambda _, z: z + 1, y), x)

    with pytest.raises(mf.Error, match="over 1,024 steps"):
        mf.compile(jax.jit(nested), np.zeros(4, np.float32), target="cpu", tune=False)
