import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from meshfold.ir.expr import expr, maximum, minimum, select, var
from meshfold.ir.expr_syntax import parse
from meshfold.ir.ranges import bounds, greatest, simplify

EXTENTS = {"a": 7, "b.core": 5}
POINTS = [dict(zip(EXTENTS, point, strict=True)) for point in itertools.product(*map(range, EXTENTS.values()))]
BINARY = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul, operator.lt)),
    (minimum, min),
    (maximum, max),
    (lambda x, y: select(x.equals(1), y, 3), lambda x, y: y if x == 1 else 3),
]


def _combine(choice, left, right):
    return choice[0](left[0], right[0]), lambda at: int(choice[1](left[1](at), right[1](at)))


def _divide(function, value, divisor):
    return function(value[0], divisor), lambda at: function(value[1](at), divisor)


# An expression, beside a plain Python function that it must equal.
pairs = st.recursive(
    st.integers(-9, 9).map(lambda n: (expr(n), lambda at: n))
    | st.sampled_from(list(EXTENTS)).map(lambda name: (var(name), lambda at: at[name])),
    lambda inner: (
        st.builds(_combine, st.sampled_from(BINARY), inner, inner)
        | st.builds(_divide, st.sampled_from([operator.floordiv, operator.mod]), inner, st.integers(1, 8))
    ),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(pairs)
def test_expressions_agree_with_python_through_every_rewrite(pair):
    value, plain = pair
    expected = [plain(at) for at in POINTS]
    for form in (value, simplify(value, EXTENTS), parse(str(value))):
        assert [form.at(at) for at in POINTS] == expected
    low, high = bounds(value, EXTENTS)
    assert low <= min(expected) and max(expected) <= high
    top = greatest(value, {name: (expr(0), expr(extent - 1)) for name, extent in EXTENTS.items()})
    assert top is None or top.const >= max(expected)
