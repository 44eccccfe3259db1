"""The vector unit's functions in Metalium's compute API."""

import math
import struct
from typing import NamedTuple


class Call(NamedTuple):
    header: str
    function: str
    init: str
    constants: tuple[str, ...] = ()
    """Its arguments after the registers."""


def float_bits(value: float) -> str:
    largest = 3.4028235e38
    held = value if not abs(value) > largest else value * float("inf")
    return f"0x{struct.unpack('<I', struct.pack('<f', held))[0]:08x} /* {value:g} */"


def _call(header: str, name: str, template: str = "", init: str = "") -> Call:
    return Call(f"api/compute/{header}.h", f"{name}_tile{template}", f"{init or name}_tile_init{template}")


_GENERAL = "compute_kernel_api"
_OURS = "meshfold_functions.h"
"""Has the functions that Metalium gets wrong for some arguments."""

FILL = Call("api/compute/eltwise_unary/fill.h", "fill_tile_bitcast", "fill_tile_init")
TO_TRUTH = _call("eltwise_unary/comp", "nez")
FAST_EXP = _call("eltwise_unary/exp", "exp", "<true>")

UNARY = {
    "neg": _call("eltwise_unary/negative", "negative"),
    "abs": _call(_GENERAL, "abs"),
    "floor": _call("eltwise_unary/rounding", "floor", init="rounding_op"),
    "ceil": _call("eltwise_unary/rounding", "ceil", init="rounding_op"),
    "sqrt": _call("eltwise_unary/sqrt", "sqrt"),
    "rsqrt": _call("eltwise_unary/rsqrt", "rsqrt"),
    "recip": _call("eltwise_unary/recip", "recip"),
    "exp": _call("eltwise_unary/exp", "exp"),
    "exp2": _call(_GENERAL, "exp2"),
    "log": _call(_GENERAL, "log"),
    "log2": _call(_GENERAL, "log_with_base")._replace(constants=(float_bits(1 / math.log(2)),)),
    "sin": Call(_OURS, "any_sin_tile", "sin_tile_init"),
    "cos": Call(_OURS, "any_cos_tile", "cos_tile_init"),
    "tanh": _call(_GENERAL, "tanh"),
    "erf": _call("eltwise_unary/erf_erfc", "erf", "<false>"),
    "sigmoid": _call(_GENERAL, "sigmoid"),
}

_ARITHMETIC = ("add", "sub", "rsub", "mul")
_EXTREMES = {"max": "max", "fmax": "max", "min": "min", "fmin": "min"}

BINARY = {
    **{name: _call("eltwise_binary_sfpu", f"{name}_binary") for name in (*_ARITHMETIC, "div", "lt", "le", "eq", "ne")},
    **{name: _call("binary_max_min", f"binary_{kind}") for name, kind in _EXTREMES.items()},
    "pow": Call(_OURS, "any_power_tile", "power_binary_tile_init"),
    # Truth values are 0.0 and 1.0 in the registers.
    "and": _call("eltwise_binary_sfpu", "mul_binary"),
    "or": _call("binary_max_min", "binary_max"),
    "xor": _call("eltwise_binary_sfpu", "ne_binary"),
}

WITH_SCALAR = {
    **{
        name: _call("eltwise_unary/binop_with_scalar", f"{name}_unary", init="binop_with_scalar")
        for name in _ARITHMETIC
    },
    **{name: _call(_GENERAL, f"unary_{kind}") for name, kind in _EXTREMES.items()},
}
"""The second operand is the bits of a float."""

INDEX_TESTS = {
    "neg": _call("eltwise_unary/comp", "unary_lt"),
    "zero": _call("eltwise_unary/comp", "unary_eq"),
}
"""An index expression's tests, as comparisons with the bits of a float."""

SWAPPED = {"add": "add", "mul": "mul", "sub": "rsub", **_EXTREMES}
"""The function that gives the same with its operands exchanged."""

SELECT = Call("api/compute/eltwise_unary/where.h", "where_tile<DataFormat::{}>", "where_tile_init")
