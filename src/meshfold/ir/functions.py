"""The element-wise functions of `tile.map`, and the ways to combine that reductions use."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from meshfold.dtypes import Array, DType


@dataclass(frozen=True)
class Function:
    arity: int
    evaluate: Callable[..., Array]
    ulps: float = 0.5
    """How far from the exact result a sound f32 implementation may be, in units in the last place."""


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


def _truncating_divide(a: Array, b: Array) -> Array:
    quotient: Array = (a - np.fmod(a, b)) // b
    return quotient


FUNCTIONS = {
    "copy": Function(1, lambda x: x),
    "neg": Function(1, np.negative),
    "abs": Function(1, np.abs),
    "floor": Function(1, np.floor),
    "ceil": Function(1, np.ceil),
    "sqrt": Function(1, np.sqrt, 1),
    "rsqrt": Function(1, lambda x: 1 / np.sqrt(x), 2),
    "recip": Function(1, lambda x: 1 / x, 1),
    "exp": Function(1, np.exp, 4),
    "exp2": Function(1, np.exp2, 4),
    "log": Function(1, np.log, 4),
    "log2": Function(1, np.log2, 4),
    "sin": Function(1, np.sin, 4),
    "cos": Function(1, np.cos, 4),
    "tanh": Function(1, np.tanh, 4),
    "erf": Function(1, _erf, 4),
    "sigmoid": Function(1, lambda x: 1 / (1 + np.exp(-x)), 4),
    "add": Function(2, np.add),
    "sub": Function(2, np.subtract),
    "mul": Function(2, np.multiply),
    "div": Function(2, np.divide, 1),
    "quotient": Function(2, _truncating_divide),
    "remainder": Function(2, np.fmod),
    "pow": Function(2, np.power, 4),
    "max": Function(2, np.maximum),
    "min": Function(2, np.minimum),
    "fmax": Function(2, np.fmax),
    "fmin": Function(2, np.fmin),
    "lt": Function(2, np.less),
    "le": Function(2, np.less_equal),
    "eq": Function(2, np.equal),
    "ne": Function(2, np.not_equal),
    "and": Function(2, np.bitwise_and),
    "or": Function(2, np.bitwise_or),
    "xor": Function(2, np.bitwise_xor),
    "select": Function(3, np.where),
}
"""`copy` converts to its result's type. `max` and `min` pass NaN on; `fmax` and `fmin` ignore it."""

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
