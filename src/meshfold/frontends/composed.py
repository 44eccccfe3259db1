"""libm's functions that `tile.map` lacks, made of those that it has.

`f` applies one of those to a front end's own values, and to numbers.
"""

import math
from collections.abc import Callable
from typing import Any

Apply = Callable[..., Any]


def _log1p(f: Apply, x: Any) -> Any:
    """Kahan's correction for the rounding of 1 + x."""
    u = f("add", x, 1)
    corrected = f("mul", f("log", u), f("div", x, f("sub", u, 1)))
    return f("select", f("or", f("eq", u, 1), f("eq", x, math.inf)), x, corrected)


def _expm1(f: Apply, x: Any) -> Any:
    half = f("tanh", f("mul", x, 0.5))
    near_zero = f("div", f("mul", half, 2), f("sub", 1, half))
    return f("select", f("lt", f("abs", x), 1), near_zero, f("sub", f("exp", x), 1))


def _truncated(f: Apply, x: Any) -> Any:
    return f("select", f("lt", x, 0), f("ceil", x), f("floor", x))


def _to_even(f: Apply, x: Any) -> Any:
    below = f("floor", x)
    rest, is_odd = f("sub", x, below), f("ne", f("remainder", below, 2), 0)
    return f("select", f("or", f("lt", 0.5, rest), f("and", f("eq", rest, 0.5), is_odd)), f("add", below, 1), below)


def _away_from_zero(f: Apply, x: Any) -> Any:
    whole = _truncated(f, x)
    return f("select", f("le", 0.5, f("abs", f("sub", x, whole))), f("add", whole, _sign(f, x)), whole)


def is_signed(f: Apply, x: Any) -> Any:
    return f("or", f("lt", x, 0), f("lt", f("div", 1, x), 0))


def _sign(f: Apply, x: Any) -> Any:
    return f("select", is_signed(f, x), -1, 1, dtype=x.dtype)


COMPOSED: dict[str, Callable[..., Any]] = {
    "fma": lambda f, a, b, c: f("add", f("mul", a, b), c),
    "log1p": _log1p,
    "expm1": _expm1,
    "log10": lambda f, x: f("mul", f("log", x), 1 / math.log(10)),
    "exp10": lambda f, x: f("pow", 10, x),
    "tan": lambda f, x: f("div", f("sin", x), f("cos", x)),
    "cosh": lambda f, x: f("mul", f("add", f("exp", x), f("exp", f("neg", x))), 0.5),
    "sinh": lambda f, x: f("mul", f("sub", _expm1(f, x), _expm1(f, f("neg", x))), 0.5),
    "trunc": _truncated,
    "rint": _to_even,
    "nearbyint": _to_even,
    "round": _away_from_zero,
    "copysign": lambda f, size, sign: f("mul", f("abs", size), _sign(f, sign)),
    "signbit": is_signed,
    "isnan": lambda f, x: f("ne", x, x),
    "isinf": lambda f, x: f("eq", f("abs", x), math.inf),
    "finite": lambda f, x: f("lt", f("abs", x), math.inf),
}
