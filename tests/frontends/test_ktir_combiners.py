"""Comparisons, and the maxima and minima that reductions spell with them."""

import functools
import math

import numpy as np
import pytest
from support.ktir import Text, interpreted, kernels_in

import meshfold as mf

NAN = math.nan
TERMS = np.float32([[1, 5, -2], [1, 5, -2], [1, 5, -2], [1, 5, -2], [3, 4, NAN], [NAN, NAN, NAN]])
STARTS = np.float32([0, 9, -9, NAN, 0, 2])
CHOICES = {
    "%k = arith.cmpf ogt, %x, %r : f32\n%n = arith.select %k, %x, %r : f32": lambda r, x: x if x > r else r,
    "%k = arith.cmpf oge, %r, %x : f32\n%n = arith.select %k, %r, %x : f32": lambda r, x: r if r >= x else x,
    "%k = arith.cmpf ogt, %r, %x : f32\n%n = arith.select %k, %x, %r : f32": lambda r, x: x if r > x else r,
    "%k = arith.cmpf ult, %x, %r : f32\n%n = arith.select %k, %x, %r : f32": lambda r, x: r if x >= r else x,
    """%larger = arith.cmpf ogt, %r, %x : f32
    %nan = arith.cmpf une, %r, %r : f32
    %k = arith.ori %larger, %nan : i1
    %n = arith.select %k, %r, %x : f32""": np.maximum,
    """%k = arith.cmpf ult, %r, %x : f32
    %m = arith.select %k, %x, %r : f32
    %nan = arith.cmpf uno, %x, %x : f32
    %n = arith.select %nan, %r, %m : f32""": np.fmax,
}


def reduction(body, element="f32"):
    text = Text("terms y", element=element).view("terms", TERMS.shape).view("y", STARTS.shape)
    text.load("t", "terms", "0, 0", TERMS.shape).load("start", "y", "0", STARTS.shape).add(f"""
        %all = linalg.reduce ins(%t : T<6x3>) outs(%start : T<6>) dimensions = [1] (%x: {element}, %r: {element}) {{
          {body}
          linalg.yield %n : {element}
        }}""")
    return text.store("all", "y", "0", STARTS.shape)


@pytest.mark.parametrize("body", CHOICES, ids=range(len(CHOICES)))
def test_a_choice_is_folded_as_it_is_written(body, tmp_path):
    expected = [functools.reduce(CHOICES[body], row, start) for row, start in zip(TERMS, STARTS, strict=True)]
    np.testing.assert_array_equal(interpreted(reduction(body), tmp_path, terms=TERMS, y=STARTS)["y"], expected)


def test_a_choice_among_integers_with_a_computed_term(tmp_path):
    body = "%s = arith.muli %x, %x : i32\n%k = arith.cmpi slt, %s, %r : i32\n%n = arith.select %k, %s, %r : i32"
    terms = np.arange(-8, 10, dtype=np.int32).reshape(TERMS.shape)
    found = interpreted(reduction(body, "si32"), tmp_path, terms=terms, y=np.full(6, 40, np.int32))
    np.testing.assert_array_equal(found["y"], (terms**2).min(1, initial=40))


@pytest.mark.parametrize(
    ("element", "body"),
    [
        ("f32", "%k = arith.cmpf one, %x, %r : f32\n%n = arith.select %k, %x, %r : f32"),
        ("f32", "%s = arith.negf %x : f32\n%k = arith.cmpf ogt, %s, %r : f32\n%n = arith.select %k, %x, %r : f32"),
        ("i32", "%k = arith.cmpi ugt, %x, %r : i32\n%n = arith.select %k, %x, %r : i32"),
    ],
)
def test_other_choices_are_refused(element, body, tmp_path):
    with pytest.raises(mf.Error, match="must end in a sum, a product, a maximum or a minimum"):
        kernels_in(reduction(body, element), tmp_path)


@pytest.mark.parametrize(
    ("predicate", "expected"),
    {"ult": "1001", "ule": "1101", "ugt": "0011", "uge": "0111", "ueq": "0101", "one": "1010", "uno": "0001"}.items(),
)
def test_predicates_on_less_equal_greater_and_nan(predicate, expected, tmp_path):
    text = Text("x y").view("x", (4,)).view("y", (4,)).load("t", "x", "0", (4,))
    text.add(f"""
        %zero = arith.constant dense<0.0> : T<4>
        %holds = arith.cmpf {predicate}, %t, %zero : T<4>
        %r = arith.uitofp %holds : tensor<4xi1> to T<4>""").store("r", "y", "0", (4,))
    assert interpreted(text, tmp_path, x=np.float32([-1, 0, 1, NAN]))["y"].tolist() == list(map(int, expected))
