"""The library's kernels against plain NumPy in float64, on awkward shapes."""

import numpy as np
import pytest
from support import machines
from support.library import CASES, check

import meshfold as mf

SMALL = {"target": "wormhole", "set": {"chip.array.shape": [2, 2]}, "tune": False}


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    check(name, **SMALL)


@pytest.mark.parametrize("name", ["conv2d, strided", "embedding", "paged_decode"])
@pytest.mark.slow
def test_values_through_an_extra_memory(name, tmp_path):
    (path := tmp_path / "machine.toml").write_text(machines.TEXTS["extra-memory"])
    check(name, target=path)


def test_a_loaded_bound_is_timed_on_its_integers_or_at_worst():
    _, arguments, _ = CASES["paged_decode"]()
    arguments = arguments | {"pin": {"blocks.page": 1}}
    short = mf.compile("paged_decode", **arguments | {"lengths": np.ones(3, np.int32)}, **SMALL)
    unknown = mf.compile("paged_decode", **arguments | {"lengths": mf.Tensor((3,), "i32")}, **SMALL)
    assert short.timing.bound_cycles <= short.timing.cycles < unknown.timing.cycles / 2
    assert "worst case" in str(unknown)
    assert "worst case" not in str(short)


def test_an_id_past_the_table_is_refused():
    ids, table = np.array([1, 7], np.int32), np.ones((7, 8), np.float32)
    with pytest.raises(mf.Error, match="index 7 is outside dimension 0 of table"):
        mf.compile("embedding", ids, table, **SMALL)(ids, table)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"q": 3}, "q is 3. Pass a tensor"), ({"causal": "no"}, "causal is 'no'. Pass true or false")],
)
def test_an_argument_of_the_wrong_kind(arguments, message):
    with pytest.raises(mf.Error, match=message):
        mf.compile("attention", **dict.fromkeys("qkv", mf.Tensor((1, 1, 8, 8), "bf16")) | arguments, **SMALL)


BYTES, QUARTERS = np.ones((2, 3), np.int8), np.full((3, 2), 0.25, np.float32)


@pytest.mark.parametrize(
    ("kernel", "arguments", "expected"),
    [
        ("matmul", {"a": BYTES, "b": QUARTERS}, 0.75),
        ("matmul", {"a": BYTES, "b": BYTES.T.copy(), "bias": QUARTERS[0]}, 3.25),
        ("matmul", {"a": BYTES, "b": BYTES.T * 0, "activation": "sigmoid"}, 0.5),
        ("conv2d", {"x": BYTES[None, None], "w": QUARTERS.reshape(1, 1, 2, 3)}, 1.5),
    ],
)
def test_a_product_of_integers_with_floats_is_not_cut(kernel, arguments, expected):
    result = mf.compile(kernel, **arguments, target="cpu", tune=False)(**arguments)
    np.testing.assert_allclose(result, expected, rtol=2**-22)
