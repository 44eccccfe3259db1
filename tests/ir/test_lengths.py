"""Arithmetic on run-time lengths agrees with Python's on their values."""

import itertools
import operator
import random

import pytest

import meshfold as mf
from meshfold.ir.expr import expr
from meshfold.ir.expr_syntax import parse
from meshfold.ir.lengths import Undecided, capacity, quotient, sizes_at

ROWS, TOKENS = mf.Dim("rows", max=5), mf.Dim("tokens", max=9)
CALLS = [{"rows": rows, "tokens": tokens} for rows, tokens in itertools.product(range(1, 6), range(1, 10))]


def drawn(choose, depth):
    """A size, as a function of the two lengths."""
    if not depth:
        number = choose.randint(1, 6)
        return choose.choice([lambda rows, _: rows, lambda _, tokens: tokens, lambda *_: number])
    operation = choose.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    divides = operation in (operator.floordiv, operator.mod)
    left, right = drawn(choose, depth - 1), drawn(choose, 0 if divides else depth - 1)
    return lambda *lengths: operation(left(*lengths), right(*lengths))


@pytest.mark.parametrize("seed", range(40))
def test_a_size_has_the_value_of_its_formula_and_stays_within_its_capacity(seed):
    formula = drawn(random.Random(seed), 3)
    size = formula(ROWS, TOKENS)
    assert parse(str(expr(size))) == expr(size)
    for call in CALLS:
        assert sizes_at([size], call) == (formula(*call.values()),)
        assert formula(*call.values()) <= capacity(size)


def test_sizes_that_are_equal_in_every_call_compare_equal():
    assert (ROWS + 1) * (TOKENS * 2) == 2 * TOKENS + TOKENS * ROWS * 2
    assert quotient(ROWS * TOKENS * 6 + ROWS * 3, ROWS * 3) == TOKENS * 2 + 1
    assert quotient(TOKENS * 3, 2) is None


def test_an_order_that_depends_on_the_call_is_refused():
    assert TOKENS < 10
    with pytest.raises(Undecided, match="whether tokens < 9 must be known"):
        assert TOKENS < 9


@pytest.mark.parametrize("most", [0, -1, 2.5, "8", None])
def test_a_maximum_is_a_positive_whole_number(most):
    with pytest.raises(mf.Error, match="Give a whole number from 1"):
        mf.Dim("tokens", max=most)
