"""The table of element-wise functions: each expansion against its meaning, and what a new row gets for nothing."""

import itertools
import math

import numpy as np
import pytest
from support.stages import TWO_BY_TWO, elementwise

import meshfold as mf
from meshfold.frontends.dsl.values import apply
from meshfold.ir.costs import function_cycles
from meshfold.ir.functions import FUNCTIONS, Function

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 3.0, 2.0**23 + 1, math.inf, -math.inf, math.nan]
SIZES = np.geomspace(1e-20, 30, 600)
VALUES = np.array([*SPECIAL, *SIZES, *-SIZES], np.float32)


def expanded(name, *operands):
    """All the way down, in f32."""
    given = [np.float32(x) if isinstance(x, int | float) else x for x in operands]
    row = FUNCTIONS[name]
    return row.expansion(expanded, *given) if row.expansion else row.evaluate(*given)


@pytest.mark.parametrize("name", [name for name, row in FUNCTIONS.items() if row.expansion and name != "xor"])
def test_an_expansion_has_its_functions_meaning(name):
    row = FUNCTIONS[name]
    operands = [VALUES, *(np.random.default_rng(seed).permutation(VALUES) for seed in range(row.arity - 1))]
    together = np.array(list(itertools.product(SPECIAL, repeat=row.arity)), np.float32).T
    operands = [np.concatenate(parts) for parts in zip(operands, together, strict=True)]
    with np.errstate(all="ignore"):
        exact = row.evaluate(*(x.astype(np.float64) for x in operands)).astype(np.float32)
        # At most ten roundings count. An exponential also magnifies that of its argument, by up to 30 here.
        allowed = 2.0**-24 * (10 + 30 * (name == "exp2")) * np.abs(exact)
        if name == "erfc":  # Its tail passes through the subnormal numbers, whose roundings are not relative.
            allowed += 2.0**-149
        if name == "fma":
            allowed += 2.0**-24 * np.abs(operands[0] * operands[1])
        if name.startswith("gelu"):  # Far below zero, it is a small difference of numbers the size of its argument.
            allowed += 2.0**-24 * 10 * np.abs(operands[0])
        computed = expanded(name, *operands).astype(np.float32)
        agrees = (computed == exact) | (np.isnan(computed) & np.isnan(exact)) | (np.abs(computed - exact) <= allowed)
    assert agrees.all(), (operands[0][~agrees], computed[~agrees], exact[~agrees])


def test_the_expansion_of_xor():
    a, b = np.meshgrid(*[np.array([0, 1, -1, 5, 2**31 - 1, -(2**31)], np.int32)] * 2)
    np.testing.assert_array_equal(expanded("xor", a, b), a ^ b)


def test_a_function_with_no_listed_cost_costs_its_expansion():
    listed = {"default": 1, "exp": 50, "recip": 20}
    assert function_cycles("sigmoid", listed) == 1 + 50 + 1 + 20
    assert function_cycles("sigmoid", listed | {"sigmoid": 7}) == 7
    assert all(function_cycles(name, {"default": 1}) > 4 for name, row in FUNCTIONS.items() if row.ulps > 0.5)


@pytest.mark.parametrize(("target", "backend"), [("wormhole", "metalium"), ("spyre", "dfir"), ("cpu", "llvm")])
def test_a_new_row_runs_and_emits(target, backend, monkeypatch, tmp_path):
    softsign = Function("x / (1 + np.abs(x))", 1, lambda f, x: f("div", x, f("add", f("abs", x), 1)), ulps=2)
    monkeypatch.setitem(FUNCTIONS, "softsign", softsign)
    x = np.linspace(-9, 9, 32 * 64, dtype=np.float32).reshape(32, 64)
    kernel = elementwise(lambda x, y: apply("softsign", x), "f32")
    compiled = mf.compile(kernel, x, x, **TWO_BY_TWO if target == "wormhole" else {"target": target, "tune": False})
    np.testing.assert_allclose(compiled(x, x), x / (1 + np.abs(x)), rtol=4 * 2.0**-24)
    assert compiled.emit(backend, tmp_path / backend) and compiled.emit("c", tmp_path / "c")
