"""The vector unit's functions in Metalium's compute API."""

import math
from typing import NamedTuple

import numpy as np

from meshfold.ir.functions import GELUS
from meshfold.ir.steps import Immediate, Step


class Call(NamedTuple):
    header: str
    function: str
    init: str
    constants: tuple[str, ...] = ()
    """Its arguments after the registers."""


def float_bits(value: float) -> str:
    """As an f32, in which what is too large is infinite."""
    with np.errstate(over="ignore"):
        bits = int(np.float32(value).view(np.uint32))
    return f"0x{bits:08x} /* {value:g} */"


def _call(header: str, name: str, template: str = "", init: str = "") -> Call:
    return Call(f"api/compute/{header}.h", f"{name}_tile{template}", f"{init or name}_tile_init{template}")


_GENERAL = "compute_kernel_api"
_OURS = "meshfold_functions.h"
"""Has the functions that Metalium gets wrong for some arguments."""

FILL = Call("api/compute/eltwise_unary/fill.h", "fill_tile_bitcast", "fill_tile_init")
TO_TRUTH = _call("eltwise_unary/comp", "nez")
FROM_PACKER = {
    "sigmoid": Call(f"api/compute/{_GENERAL}.h", "sigmoid_tile_pack", "sigmoid_tile_init_pack"),
    "tanh": Call(f"api/compute/{_GENERAL}.h", "tanh_tile_pack", "tanh_tile_init_pack"),
    "mul": Call("meshfold_scale.h", "scale_tile_pack", "scale_tile_init_pack"),
    **dict.fromkeys(
        GELUS, Call("api/compute/eltwise_unary/gelu.h", "gelu_tile_pack<true>", "gelu_tile_init_pack<true>")
    ),
}
_RELU_FROM_PACKER = Call(
    "api/compute/eltwise_unary/relu.h", "relu_max_tile_pack", "relu_max_tile_init_pack", (float_bits(math.inf),)
)
ON_SOME_FACES = {
    "exp": _call("eltwise_unary/exp", "exp"),
    "recip": _call("eltwise_unary/recip", "recip"),
    "rsqrt": Call(_OURS, "rsqrt_faces", "rsqrt_tile_init"),
}
_FACES = {"row": "VectorMode::R", "column": "VectorMode::C"}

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
    **dict.fromkeys(GELUS, _call("eltwise_unary/gelu", "gelu", "<true>")),
}

_ARITHMETIC = ("add", "sub", "mul")
_EXTREMES = {"max": "max", "fmax": "max", "min": "min", "fmin": "min"}
_TURNED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}
"""Each comparison, and the one that gives the same with its operands exchanged."""

BINARY = {
    **{name: _call("eltwise_binary_sfpu", f"{name}_binary") for name in (*_ARITHMETIC, "div", *_TURNED)},
    **{name: _call("binary_max_min", f"binary_{kind}") for name, kind in _EXTREMES.items()},
    "pow": Call(_OURS, "any_power_tile", "power_binary_tile_init"),
    "remainder": _call("binary_fmod", "fmod_binary"),
    # Truth values are 0.0 and 1.0 in the registers.
    "and": _call("eltwise_binary_sfpu", "mul_binary"),
    "or": _call("binary_max_min", "binary_max"),
    "xor": _call("eltwise_binary_sfpu", "ne_binary"),
}


def _with_scalar(name: str) -> Call:
    return _call("eltwise_unary/binop_with_scalar", f"{name}_unary", init="binop_with_scalar")


IMMEDIATE_LAST = {
    **{name: _with_scalar(name) for name in _ARITHMETIC},
    **{name: _call(_GENERAL, f"unary_{kind}") for name, kind in _EXTREMES.items()},
    **{name: _call("eltwise_unary/comp", f"unary_{name}") for name in _TURNED},
}
"""These take a register, and the bits of a float."""
IMMEDIATE_FIRST = {
    **IMMEDIATE_LAST,
    "sub": _with_scalar("rsub"),
    **{name: _call("eltwise_unary/comp", f"unary_{turned}") for name, turned in _TURNED.items()},
}

SELECT = Call("api/compute/eltwise_unary/where.h", "where_tile<DataFormat::{}>", "where_tile_init")
_HELD_AS = {"f32": "Float32", "bf16": "Float16_b"}

INSTRUCTIONS = (*UNARY, *BINARY, "copy", "select")


def call_for(step: Step, accumulate: str) -> Call | None:
    """The call that a step of the vector unit is, if Metalium has one."""
    immediates = [isinstance(operand, Immediate) for operand in step.operands]
    if step.instruction == "fill" or step.form == "uniform":
        return FILL
    if step.instruction == "exp" and (step.from_packer or step.form in ("fast", "narrow")):
        return _exponential(step)
    if step.from_packer:
        return _RELU_FROM_PACKER if step.is_relu else FROM_PACKER.get(step.instruction)
    if step.form in _FACES:
        call = ON_SOME_FACES.get(step.instruction)
        return call and call._replace(constants=(_FACES[step.form],))
    if any(immediates):
        return (IMMEDIATE_FIRST if immediates[0] else IMMEDIATE_LAST).get(step.instruction)
    if step.instruction == "copy":
        return TO_TRUTH
    if step.instruction == "select":
        return SELECT._replace(function=SELECT.function.format(_HELD_AS[accumulate]))
    return UNARY.get(step.instruction) or BINARY.get(step.instruction)


def _exponential(step: Step) -> Call:
    """The fast one has its argument's scale among the constants that it is set up with."""
    call = _call("eltwise_unary/exp", "exp_packthread" if step.from_packer else "exp")
    if step.form == "narrow":  # Metalium chooses the polynomial by what it is told of the registers.
        clamping = "InputClamping::ClampToNegative"
        function, init = f"<false, false, {clamping}, 8, false>", f"<false, {float_bits(1)}, {clamping}, false>"
        return call._replace(function=call.function + function, init=call.init + init)
    approximate = str(step.form == "fast").lower()
    scale = f", {float_bits(step.scale)}" if step.scale != 1 else ""
    return call._replace(function=f"{call.function}<{approximate}>", init=f"{call.init}<{approximate}{scale}>")
