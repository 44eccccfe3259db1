"""The one table of element-wise functions, and the ways to combine that reductions use.

A row gives a function's meaning, edge cases included, as NumPy code. It may also give an expansion into other rows.
A back end with no instruction for a function is handed its expansion (`ir/expansion.py`), and a machine with no cost
for one is charged for its expansion (`ir/costs.py`). So a row with an expansion is all that a new function needs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from meshfold.dtypes import Array, DType

Apply = Callable[..., Any]
"""`f(name, *operands)` applies a row of the table to values and numbers. Expansions are written with it."""


@dataclass(frozen=True)
class Function:
    meaning: str
    """A NumPy expression of the operands `x`, `y` and `z`."""
    arity: int = 1
    expansion: Callable[..., Any] | None = None
    """Takes an `Apply` and the operands. It must agree with `meaning` at zeros, infinities and NaN too."""
    operations: int | None = None
    """How many simple vector operations it takes, if a machine file does not say. None: those of its expansion."""
    ulps: float = 0.5
    """How far from the exact result a sound f32 implementation may be, in units in the last place."""
    jumps: bool = False
    """Whether it is not continuous, so that a tiny error in an operand can make a large one."""
    has_edges: bool = False
    """Whether it has a pole, or is NaN past some point. An operand's last bit decides on which side it falls."""
    gives_truth: bool = False
    is_public: bool = False
    """Whether DSL kernels can call it as `mf.NAME`."""

    def evaluate(self, *operands: Array) -> Array:
        return _compiled(self.meaning, self.arity)(*operands)


OPERANDS = ("x", "y", "z")


@cache
def _compiled(meaning: str, arity: int) -> Callable[..., Array]:
    """Meanings are text so that emitted checks can quote them."""
    source = f"lambda {', '.join(OPERANDS[:arity])}: {meaning}"
    function: Callable[..., Array] = eval(source, {"np": np, "math": math, "erf": _erf})
    return function


def _erf(x: Array) -> Array:
    # Abramowitz and Stegun 7.1.6, a series of positive terms, so it is accurate at every size.
    clipped = np.clip(x, -6, 6).astype(np.float64)
    square = 2 * clipped**2
    term, total, n = clipped, clipped, 1
    while np.any(np.abs(term) > 1e-17 * np.abs(total)):
        n += 2
        term = term * square / n
        total = total + term
    result: Array = (2 / math.sqrt(math.pi) * np.exp(-square / 2) * total).astype(x.dtype)
    return result


def _polynomial(f: Apply, x: Any, *coefficients: float) -> Any:
    """By Horner's rule. The constant term comes first."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = f("add", f("mul", x, total), coefficient)
    return total


def _with_sign_of(f: Apply, size: Any, x: Any) -> Any:
    return f("select", f("lt", x, 0), f("neg", size), size)


def _expanded_tanh(f: Apply, x: Any) -> Any:
    """1 - 2 / (exp(2x) + 1) cancels near zero, so Taylor's series stands in there."""
    series = f("mul", x, _polynomial(f, f("mul", x, x), 1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925))
    far = f("sub", 1, f("mul", f("recip", f("add", f("exp", f("mul", x, 2)), 1)), 2))
    return f("select", f("lt", f("abs", x), 0.4), series, far)


def _expanded_erf(f: Apply, x: Any) -> Any:
    """Abramowitz and Stegun 7.1.26, whose error is under 1.5e-7, and near zero their series 7.1.5."""
    size, square = f("abs", x), f("mul", x, x)
    terms = (2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7))
    series = f("mul", x, _polynomial(f, square, *terms))
    t = f("recip", f("add", f("mul", size, 0.3275911), 1))
    tail = f("mul", t, _polynomial(f, t, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    far = f("sub", 1, f("mul", tail, f("exp", f("neg", square))))
    return f("select", f("lt", size, 0.6), series, _with_sign_of(f, far, x))


def _expanded_erfc(f: Apply, x: Any) -> Any:
    """Its tail is exp(-x²) times a gentle function of t = 2 / (2 + x). A polynomial has that within 6e-8."""
    size = f("min", f("abs", x), 11)  # Past this the tail is 0 in f32.
    t = f("recip", f("add", f("mul", size, 0.5), 1))
    # The exponential would magnify the rounding of x², so x is cut into a head whose square is exact, and a rest.
    head = f("mul", f("floor", f("mul", size, 64)), 1 / 64)
    of_head = f("exp", f("neg", f("mul", head, head)))
    of_rest = f("exp", f("mul", f("sub", head, size), f("add", head, size)))
    tail = f("mul", of_head, f("mul", of_rest, f("mul", t, _polynomial(f, t, *_ERFC_TAIL))))
    return f("select", f("lt", x, 0), f("sub", 2, tail), tail)


def _expanded_log1p(f: Apply, x: Any) -> Any:
    """Kahan's correction for the rounding of 1 + x."""
    u = f("add", x, 1)
    corrected = f("mul", f("log", u), f("div", x, f("sub", u, 1)))
    return f("select", f("or", f("eq", u, 1), f("eq", x, math.inf)), x, corrected)


def _expanded_expm1(f: Apply, x: Any) -> Any:
    half = f("tanh", f("mul", x, 0.5))
    near_zero = f("div", f("mul", half, 2), f("sub", 1, half))
    return f("select", f("lt", f("abs", x), 1), near_zero, f("sub", f("exp", x), 1))


def _expanded_rint(f: Apply, x: Any) -> Any:
    below = f("floor", x)
    rest, half_of_below = f("sub", x, below), f("mul", below, 0.5)
    is_odd = f("ne", f("floor", half_of_below), half_of_below)
    goes_up = f("or", f("lt", 0.5, rest), f("and", f("eq", rest, 0.5), is_odd))
    return f("select", goes_up, f("add", below, 1), below)


def _expanded_round(f: Apply, x: Any) -> Any:
    whole = f("trunc", x)
    goes_out = f("le", 0.5, f("abs", f("sub", x, whole)))
    return f("select", goes_out, f("add", whole, f("select", f("lt", x, 0), -1, 1)), whole)


def _expanded_gelu(f: Apply, x: Any) -> Any:
    return f("mul", x, f("add", f("mul", f("erf", f("mul", x, math.sqrt(0.5))), 0.5), 0.5))


def _expanded_gelu_tanh(f: Apply, x: Any) -> Any:
    cubic = f("mul", x, f("add", f("mul", f("mul", x, x), 0.044715), 1))
    return f("mul", x, f("sigmoid", f("mul", cubic, 2 * math.sqrt(2 / math.pi))))


def _ignoring_nan(extreme: str) -> Callable[..., Any]:
    return lambda f, x, y: f(extreme, f("select", f("eq", x, x), x, y), f("select", f("eq", y, y), y, x))


def _simple(meaning: str, arity: int = 1, **more: Any) -> Function:
    """One operation of any vector unit."""
    return Function(meaning, arity, operations=1, **more)


def _comparison(meaning: str) -> Function:
    return _simple(meaning, 2, jumps=True, gives_truth=True)


_LOG_2 = math.log(2)
_ERFC_TAIL = (
    0.282080835, 0.282481631, 0.242274846, 0.206155178, -0.0351902354,
    0.290923961, -0.498723408, 0.290242763, -0.0602456163,
)  # fmt: skip

FUNCTIONS: dict[str, Function] = {
    "copy": _simple("x"),  # It converts to its result's type.
    "neg": _simple("np.negative(x)"),
    "add": _simple("np.add(x, y)", 2),
    "sub": _simple("np.subtract(x, y)", 2),
    "mul": _simple("np.multiply(x, y)", 2),
    "max": _simple("np.maximum(x, y)", 2),
    "min": _simple("np.minimum(x, y)", 2),
    "fmax": _simple("np.fmax(x, y)", 2, expansion=_ignoring_nan("max")),
    "fmin": _simple("np.fmin(x, y)", 2, expansion=_ignoring_nan("min")),
    "abs": _simple("np.abs(x)", expansion=lambda f, x: f("max", x, f("neg", x))),
    "floor": _simple("np.floor(x)", jumps=True),
    "ceil": _simple("np.ceil(x)", jumps=True, expansion=lambda f, x: f("neg", f("floor", f("neg", x)))),
    "lt": _comparison("np.less(x, y)"),
    "le": _comparison("np.less_equal(x, y)"),
    "eq": _comparison("np.equal(x, y)"),
    "ne": _comparison("np.not_equal(x, y)"),
    "and": _simple("np.bitwise_and(x, y)", 2),
    "or": _simple("np.bitwise_or(x, y)", 2),
    "xor": _simple("np.bitwise_xor(x, y)", 2, expansion=lambda f, x, y: f("sub", f("or", x, y), f("and", x, y))),
    "select": _simple("np.where(x, y, z)", 3),
    # These have no expansion. Their operations are those of the usual algorithm: a first guess and two of Newton's
    # steps, or a reduction of the range and a polynomial.
    "recip": Function("1 / x", operations=5, ulps=1, has_edges=True),
    "rsqrt": Function("1 / np.sqrt(x)", operations=8, ulps=2, has_edges=True, is_public=True),
    "exp": Function("np.exp(x)", operations=12, ulps=4, is_public=True),
    "log": Function("np.log(x)", operations=16, ulps=4, has_edges=True, is_public=True),
    "sin": Function("np.sin(x)", operations=16, ulps=4, is_public=True),
    "cos": Function("np.cos(x)", operations=16, ulps=4, is_public=True),
    "pow": Function("np.power(x, y)", 2, operations=32, ulps=4, has_edges=True),
    "quotient": Function("(x - np.fmod(x, y)) // y", 2, operations=8),
    "remainder": Function("np.fmod(x, y)", 2, operations=10, jumps=True),
    # The rest are made of those above.
    "div": Function("np.divide(x, y)", 2, lambda f, x, y: f("mul", x, f("recip", y)), ulps=1, has_edges=True),
    "sqrt": Function("np.sqrt(x)", 1, lambda f, x: f("recip", f("rsqrt", x)), ulps=1, has_edges=True, is_public=True),
    "exp2": Function("np.exp2(x)", 1, lambda f, x: f("exp", f("mul", x, _LOG_2)), ulps=4),
    "exp10": Function("np.power(10, x)", 1, lambda f, x: f("pow", 10, x), ulps=4),
    "expm1": Function("np.expm1(x)", 1, _expanded_expm1, ulps=4),
    "log2": Function("np.log2(x)", 1, lambda f, x: f("mul", f("log", x), 1 / _LOG_2), ulps=4, has_edges=True),
    "log10": Function("np.log10(x)", 1, lambda f, x: f("mul", f("log", x), 1 / math.log(10)), ulps=4, has_edges=True),
    "log1p": Function("np.log1p(x)", 1, _expanded_log1p, ulps=4, has_edges=True),
    "tan": Function("np.tan(x)", 1, lambda f, x: f("div", f("sin", x), f("cos", x)), ulps=4),
    "tanh": Function("np.tanh(x)", 1, _expanded_tanh, ulps=4, is_public=True),
    "cosh": Function("np.cosh(x)", 1, lambda f, x: f("mul", f("add", f("exp", x), f("exp", f("neg", x))), 0.5), ulps=4),
    "sinh": Function(
        "np.sinh(x)", 1, lambda f, x: f("mul", f("sub", f("expm1", x), f("expm1", f("neg", x))), 0.5), ulps=4
    ),
    "erf": Function("erf(x)", 1, _expanded_erf, ulps=4, is_public=True),
    "erfc": Function("np.vectorize(math.erfc, otypes=[np.result_type(x)])(x)", 1, _expanded_erfc, ulps=8),
    "sigmoid": Function(
        "1 / (1 + np.exp(-x))", 1, lambda f, x: f("recip", f("add", f("exp", f("neg", x)), 1)), ulps=4, is_public=True
    ),
    "gelu": Function("x * np.maximum(erf(x * 0.5**0.5) + 1, 0) / 2", 1, _expanded_gelu, ulps=4),
    "gelu_tanh": Function(
        "x / (1 + np.exp(-(8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))", 1, _expanded_gelu_tanh, ulps=4
    ),
    "fma": Function("x * y + z", 3, lambda f, x, y, z: f("add", f("mul", x, y), z)),
    "trunc": Function(
        "np.trunc(x)", 1, lambda f, x: f("select", f("lt", x, 0), f("ceil", x), f("floor", x)), jumps=True
    ),
    "rint": Function("np.rint(x)", 1, _expanded_rint, jumps=True),
    "round": Function("np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5)", 1, _expanded_round, jumps=True),
    "copysign": Function(
        "np.copysign(x, y)", 2, lambda f, x, y: f("mul", f("abs", x), f("select", f("signbit", y), -1, 1)), jumps=True
    ),
    "signbit": Function(
        "np.signbit(x)", 1, lambda f, x: f("or", f("lt", x, 0), f("lt", f("recip", x), 0)), jumps=True, gives_truth=True
    ),
    "isnan": Function("np.isnan(x)", 1, lambda f, x: f("ne", x, x), gives_truth=True),
    "isinf": Function("np.isinf(x)", 1, lambda f, x: f("eq", f("abs", x), math.inf), gives_truth=True),
    "finite": Function("np.isfinite(x)", 1, lambda f, x: f("lt", f("abs", x), math.inf), gives_truth=True),
}

GELUS = ("gelu", "gelu_tanh")
"""They differ by 0.0005 at most, so one table of straight pieces is the fast form of both."""

COMBINES: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "fmax": np.fmax,
    "fmin": np.fmin,
}


def identity(combine: str, dtype: DType) -> float:
    """The value that `combine` ignores."""
    if combine in ("add", "mul"):
        return float(combine == "mul")
    lowest = combine.endswith("max")
    if dtype.is_float:
        return -math.inf if lowest else math.inf
    if dtype.numpy.kind == "b":
        return float(not lowest)
    return np.iinfo(dtype.numpy).min if lowest else np.iinfo(dtype.numpy).max
