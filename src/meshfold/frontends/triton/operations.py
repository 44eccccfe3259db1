"""TTIR's element-wise operations, as index expressions and as functions of data."""

import operator
from collections.abc import Callable

from meshfold.ir.expr import Expr, maximum, minimum, select


def _quotient(a: Expr, b: Expr) -> Expr:
    """Rounds toward zero, as C does."""
    magnitude = maximum(a, -a) // maximum(b, -b)
    return select(a < 0, select(b < 0, magnitude, -magnitude), select(b < 0, -magnitude, magnitude))


def _remainder(a: Expr, b: Expr) -> Expr:
    magnitude = maximum(a, -a) % maximum(b, -b)
    return select(a < 0, -magnitude, magnitude)


ON_INDICES: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "quotient": _quotient,
    "remainder": _remainder,
    "min": minimum,
    "max": maximum,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Expr.equals,
    "ne": lambda a, b: ~a.equals(b),
    "select": select,
}
ON_CONDITIONS: dict[str, Callable[..., Expr]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": lambda a, b: (~a if b.const else a) if b.is_const else ~a.equals(b),
}

_ARITH = {
    **{f"{name}{kind}": name for name in ("add", "sub", "mul") for kind in "if"},
    **{f"{name}i": name for name in ("and", "or", "xor")},
    **dict.fromkeys(("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi"), "copy"),
    "divf": "div",
    "divsi": "quotient",
    "remsi": "remainder",
    "remf": "remainder",
    "negf": "neg",
    "maxsi": "max",
    "minsi": "min",
    "maximumf": "max",
    "minimumf": "min",
    "maxnumf": "fmax",
    "minnumf": "fmin",
    "select": "select",
}
_MATHS = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "pow")
FUNCTIONS = {
    **{f"arith.{name}": function for name, function in _ARITH.items()},
    **{f"math.{name}": name for name in _MATHS},
    **{f"__nv_{name}f": name for name in (*_MATHS, "fmax", "fmin")},
    **dict.fromkeys(("math.absf", "math.absi", "__nv_fabsf"), "abs"),
    "tt.precise_sqrt": "sqrt",
    "tt.precise_divf": "div",
    "tt.fp_to_fp": "copy",
}
FROM_UNSIGNED = ("arith.extui", "arith.uitofp")

COMPARISONS = {
    "arith.cmpi": {0: "eq", 1: "ne", 2: "lt", 3: "le", 4: "gt", 5: "ge"},
    "arith.cmpf": {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"},
}
"""By MLIR's numbers for the signed and ordered predicates."""
SWAPPED = {"gt": "lt", "ge": "le"}
