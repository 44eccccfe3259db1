"""One lane's arithmetic as C expressions, in the terms of `support/meshfold_numbers.h`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation

from meshfold.backends.code import enclosed, filled
from meshfold.dtypes import DType, bf16, boolean, f16, f32, fp8, i8, i16, i32, i64, u8
from meshfold.ir import tile

ELEMENTS = {
    **{f32: "float", f16: "mf_f16", bf16: "mf_bf16", fp8: "mf_fp8"},
    **{i8: "int8_t", u8: "uint8_t", i16: "int16_t", i32: "int32_t", i64: "int64_t", boolean: "uint8_t"},
}
"""The C type in which each type is stored."""

_COMPARISONS = {"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"}
_ON_FLOATS = {
    **{name: f"{name}f({{}})" for name in ("floor", "ceil", "sqrt", "exp", "exp2", "log", "log2")},
    **{name: f"{name}f({{}})" for name in ("sin", "cos", "tanh", "erf")},
    **{name: f"mf_{name}({{}})" for name in ("abs", "sigmoid")},
    **{name: f"mf_{name}({{}}, {{}})" for name in ("max", "min", "fmax", "fmin")},
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"rsqrt": "1 / sqrtf({})", "recip": "1 / {}", "pow": "powf({}, {})", "remainder": "fmodf({}, {})"},
    **_COMPARISONS,
}
_ON_INTEGERS = {
    **{name: f"mf_{name}({{}}, {{}})" for name in ("add", "sub", "mul", "quotient", "remainder")},
    **{"max": "most({}, {})", "min": "least({}, {})", "fmax": "most({}, {})", "fmin": "least({}, {})"},
    **{"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "neg": "mf_sub(0, {})", "abs": "mf_magnitude({})"},
    **{"floor": "{}", "ceil": "{}", "pow": "mf_power({}, {})"},
    **_COMPARISONS,
}
INSTRUCTIONS = (*_ON_FLOATS, *_ON_INTEGERS, "copy", "select")


class Scalar(NamedTuple):
    """An expression of type `float` or `int64_t`, whose value `dtype` holds exactly."""

    text: str
    dtype: DType


def tag(dtype: DType) -> str:
    return f"MF_{dtype.name.upper()}"


def working(dtype: DType) -> DType:
    return f32 if dtype.is_float else i64


def constant(value: float, dtype: DType) -> Scalar:
    with np.errstate(all="ignore"):
        held = dtype.round(np.asarray(value)).item()
    if not dtype.is_float:
        return Scalar("INT64_MIN" if held == -(2**63) else str(int(held)), dtype)  # C has no literal for the least.
    if math.isfinite(held):
        return Scalar(f"{np.float32(held)!s}f", dtype)
    if math.isnan(held):
        return Scalar("MF_NAN", dtype)
    return Scalar("-MF_INFINITY" if held < 0 else "MF_INFINITY", dtype)


def loaded(element: str, dtype: DType) -> Scalar:
    if dtype in (f32, i64):
        return Scalar(element, dtype)
    return Scalar(f"mf_from_{dtype}({element})" if dtype.is_float else f"(int64_t){element}", dtype)


def stored(value: Scalar, dtype: DType) -> str:
    """`value`, rounded to an element of type `dtype`."""
    if dtype is boolean:
        return f"(uint8_t)({enclosed(value.text)} != 0)"
    text = value.text
    if value.dtype.is_float != dtype.is_float:
        text = f"(float){enclosed(text)}" if dtype.is_float else f"mf_truncate({text})"
    if dtype in (f32, i64):
        return text
    return f"mf_to_{dtype}({text})" if dtype.is_float else f"({ELEMENTS[dtype]}){enclosed(text)}"


def converted(value: Scalar, dtype: DType) -> Scalar:
    if dtype in (value.dtype, working(value.dtype)):
        return Scalar(value.text, dtype)
    if dtype.is_float and dtype is not f32:
        return Scalar(f"mf_round_{dtype}({stored(value, f32)})", dtype)
    return loaded(stored(value, dtype), dtype)


def apply(op: Operation, function: str, arguments: Sequence[Scalar], dtype: DType) -> Scalar:
    """A function that is to give a `dtype`, before it is rounded to that."""
    if function == "copy":
        return arguments[0]
    operands = arguments[1:] if function == "select" else arguments
    kind = f32 if any(each.is_float for each in (dtype, *(operand.dtype for operand in operands))) else i64
    texts = [converted(operand, kind).text for operand in operands]
    if function == "select":
        return Scalar("{} != 0 ? {} : {}".format(*map(enclosed, [arguments[0].text, *texts])), kind)
    form = (_ON_FLOATS if kind.is_float else _ON_INTEGERS).get(function)
    if form is None:
        raise tile.refuse(op, f"the C back end has no {function} of {operands[0].dtype}. Convert its operands first.")
    text = filled(form, texts)
    return Scalar(f"(int64_t)({text})", boolean) if function in _COMPARISONS else Scalar(text, kind)
