"""The interpreter agrees with NumPy, and its tolerance lets through rounding and nothing more."""

import numpy as np
import pytest
from support.cases import case

import meshfold as mf
from meshfold.dtypes import bf16, f32, i64
from meshfold.ir import arithmetic
from meshfold.ir.interpreter import interpret
from meshfold.ir.verdict import judge


def reference(example, accumulator=f32):
    found = []
    example.traced.call(
        example.arguments, lambda kernel, tensors: found.extend(interpret(kernel, tensors, accumulator).values())
    )
    return found[0]


@pytest.mark.parametrize(
    "example",
    [
        case("matmul", a=(3, 100, 70), b=(50, 70), bias=(50,), activation="gelu", transpose_b=True),
        case("matmul", a=(2, 1, 9, 7), b=(3, 7, 5)),
        case("softmax", x=(2, 9, 3000)),
        case("rms_norm", x=(9, 77), weight=(77,)),
        case("attention", q=(1, 4, 1500, 8), k=(1, 2, 1500, 8), v=(1, 2, 1500, 4), causal=True),
        case("decode", q=(2, 8, 1, 16), k=(2, 2, 99, 16), v=(2, 2, 99, 16)),
    ],
    ids=lambda example: example.kernel.title.data,
)
def test_the_interpreter_agrees_with_numpy(example):
    # Constants such as a scale are f32, so they are within 2**-24 of NumPy's.
    values = reference(example).values.reshape(example.expected.shape)
    np.testing.assert_allclose(values, example.expected, rtol=2**-21, atol=2**-21)


@pytest.mark.parametrize("accumulator", [f32, bf16])
def test_one_dropped_step_of_a_4096_deep_product_fails(accumulator):
    example = case("matmul", a=(256, 4096), b=(4096, 256))
    a, b = (example.arguments[name].astype(np.float32) for name in "ab")
    steps = [a[:, k : k + 32] @ b[k : k + 32] for k in range(0, 4096, 32)]

    def result(terms):
        total = np.zeros((256, 256), np.float32)
        for term in terms:
            total = accumulator.round(total + term)
        return judge(bf16.round(total), *reference(example, accumulator), bf16)

    assert result(steps).ok
    assert not result(steps[1:]).ok


@pytest.mark.parametrize("wrong", [0.0, np.nan, np.inf])
def test_one_wrong_element_fails(wrong):
    exact, tolerance = reference(case("softmax", x=(4, 1000)))
    computed = bf16.round(exact)
    assert judge(computed, exact, tolerance, bf16).ok
    computed[3, 17] = wrong
    verdict = judge(computed, exact, tolerance, bf16)
    assert not verdict.ok and verdict.max_error > verdict.tolerance


def test_a_large_integer_that_is_off_by_one_fails():
    exact = np.array([2**60, 5])
    assert judge(exact, exact, np.zeros(2), i64).ok
    assert not judge(np.array([2**60 + 1, 5]), exact, np.zeros(2), i64).ok


@mf.kernel
def doubled_rows(x, ids):
    y = mf.empty(x.shape, x.dtype)
    for m, n in mf.grid(m=x.shape[0], n=x.shape[1]):
        y[m, n] = x[ids[m], n] * 2
    return y


def interpret_doubled_rows(*ids):
    arguments = {"x": np.ones((2, 4), np.float32), "ids": np.array(ids, np.int32)}
    doubled_rows.trace(arguments).call(arguments, interpret)


def test_an_index_past_its_tensor_is_the_kernels_error():
    with pytest.raises(mf.Error, match="index 2 is outside dimension 0 of x"):
        interpret_doubled_rows(0, 2)


def test_an_index_error_of_ours_is_not_blamed_on_the_kernel(monkeypatch):
    monkeypatch.setattr(arithmetic, "evaluate", lambda *arguments: [][0])
    with pytest.raises(IndexError):
        interpret_doubled_rows(0, 1)
