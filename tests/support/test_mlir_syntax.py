import math
import re

import pytest

from meshfold.errors import Error
from meshfold.ir.expr import var
from meshfold.support.mlir_syntax import Constant, Pair, Parametric, Reader, Type, evaluate
from support.mutations import mutants

ALIASES = """
#set = affine_set<(i)[g] : (i - 4*g >= 0, i <= 4*g + 3, g == 1)>  // a comment
#map = affine_map<(d0, d1)[s0] -> (d0 floordiv 4 + s0, -d1 mod 3, (d0 + 1) ceildiv 2)>
!view = memref<?x64xf16, strided<[64, 1], offset: ?>, "L1">
#all = {flag, "a b" = "x\\22\\n", sizes = array<i64: 64, 2>, low = dense<0xFC00> : tensor<2x0x4xf16>, set = #set,
        lanes = #arch.map<f16 = 64, @unit = [1.5e1, -2 : i32]>, future = !k.future<tensor<8xf32>, groups = #set>,
        tile = !k.tile<1x64xindex>, call = (index, !view) -> f32, space = #k.space<global>}
#place = loc("file.py":3:4)
"""


def aliases(text=ALIASES):
    reader = Reader(text, "in.mlir")
    reader.read_aliases()
    reader.take("end")
    return reader.aliases


def test_types_and_attributes():
    found = aliases()
    view, table = found["!view"], found["#all"]
    assert (str(view), view.shape, view.parameters[1]) == ("memref<?x64xf16>", (None, 64), "L1")
    assert view.parameters[0] == Parametric("strided", ((64, 1), Pair("offset", None)))
    assert (table["flag"], table["a b"], table["sizes"]) == (True, 'x"\n', (64, 2))
    assert table["low"] == Constant(-math.inf, Type("tensor", (2, 0, 4), Type("f16")))
    assert dict(table["lanes"].parameters) == {Type("f16"): 64, "unit": (15.0, Constant(-2, Type("i32")))}
    assert table["future"].parameters == (Type("tensor", (8,), Type("f32")), Pair("groups", found["#set"]))
    assert table["tile"] == Type("!k.tile", (1, 64), Type("index"))
    assert table["call"].parameters == ((Type("index"), view), (Type("f32"),))
    assert table["space"] == Parametric("#k.space", ("global",))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0xFF800000 : f32", -math.inf),
        ("0x3C00 : f16", 1.0),
        ("0xBF80 : bf16", -1.0),
        ("0x10 : i32", 16),
        ("3 : f32", 3),
    ],
)
def test_hexadecimal_floats_are_bits(text, value):
    assert Reader(text, "").attribute().value == value


def test_affine_forms_evaluate_on_integers_and_on_expressions():
    found = aliases()
    assert found["#map"](9, 4, 100) == [102, 2, 5]
    assert found["#map"](var("x"), 0, 1)[0] == var("x") // 4 + 1
    assert (found["#set"].constraints(6, 1), found["#set"].equalities) == ([2, 1, 0], (False, False, True))
    assert evaluate(Reader("%i * 2 - symbol(%n#1)", "").affine(), {"%i": 5, "%n#1": 3}.get) == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\n#a = "' + "never closed " * 20, "2:6: this string"),
        ("#a = {x = 1,\n  x = 2}", "2:3: the key 'x' is given twice"),
        ("#a = 1\n#b = #aa", "2:6: unknown alias '#aa'. Did you mean '#a'?"),
        ("#a = affine_map<(d0) -> (d1)>", "1:26: unknown dimension or symbol 'd1'"),
        ("#a = affine_map<(d0) -> (d0 mod 0)>", "1:29: the divisor of mod is 0"),
        ("#a = affine_map<(d0) -> (d0" + " + 1" * 5000 + ")>", "1:829: this expression has more than 200"),
        ("#a = 0x1FC00 : f16", "1:6: 0x1FC00 has more than the 16 bits of f16"),
        ("#a = " + "[" * 5000, "1:55: this is nested more than 48 deep"),
        ("!a = tensor<4x", "1:15: expected a type, found the end of the file"),
    ],
    ids=range(9),
)
def test_malformed_text_gets_its_place(text, message):
    with pytest.raises(Error, match=re.escape(f"in.mlir:{message}")):
        aliases(text)


def test_mutants_are_read_or_refused_with_a_place():
    refused = 0
    for text in mutants(ALIASES, 500):
        try:
            aliases(text)
        except Error as error:
            assert re.match(r"in\.mlir:\d+:\d+: ", str(error))
            refused += 1
    assert refused > 250
