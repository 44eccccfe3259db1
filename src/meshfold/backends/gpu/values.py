"""Triton expressions for blocks, and the element-wise functions on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation

from meshfold.backends.code import enclosed, filled
from meshfold.backends.gpu.writer import Dimensions, spread_to
from meshfold.dtypes import DType, bf16, boolean, f16, f32, fp8, i8, i16, i32, i64, u8
from meshfold.ir import tile

TYPES = {
    **{f32: "tl.float32", f16: "tl.float16", bf16: "tl.bfloat16", fp8: "tl.float8e4nv"},
    **{i8: "tl.int8", u8: "tl.uint8", i16: "tl.int16", i32: "tl.int32", i64: "tl.int64", boolean: "tl.int1"},
}

_COMPARISONS = {"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"}
_LOGIC = {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"}
_ON_NUMBERS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "remainder": "{} % {}", "neg": "-{}", "abs": "tl.abs({})"},
    **{"fmax": "tl.maximum({}, {})", "fmin": "tl.minimum({}, {})", **_COMPARISONS},
}
_ON_INTEGERS = {
    **{"max": "tl.maximum({}, {})", "min": "tl.minimum({}, {})", "quotient": "{} // {}", "floor": "{}", "ceil": "{}"},
    "pow": "whole_power({}, {})",
    **_ON_NUMBERS,
    **_LOGIC,
}
_ON_FLOATS = {
    **{name: f"tl.{name}({{}})" for name in ("floor", "ceil", "rsqrt", "exp2", "log", "log2", "sin", "cos", "erf")},
    **{"sqrt": "tl.sqrt_rn({})", "div": "{} / {}", "recip": "1 / {}", **_ON_NUMBERS},
    # These are in `support/helpers.py`.
    **{name: f"{name}({{}})" for name in ("exp", "tanh", "sigmoid")},
    **{"max": "maximum({}, {})", "min": "minimum({}, {})", "pow": "power({}, {})"},
}
INSTRUCTIONS = (*_ON_FLOATS, *_ON_INTEGERS, "copy", "select")
_FAST = {"exp": "tl.exp({})", "sigmoid": "tl.sigmoid({})"}


class Value(NamedTuple):
    text: str
    dtype: DType
    dimensions: Dimensions = ()
    """Those along which it varies. Once it is `aligned`, it has the others too, each of size 1."""
    number: float | None = None
    """If the text is a literal, which has no type of its own."""


def working(*dtypes: DType) -> DType:
    if any(dtype.is_float for dtype in dtypes):
        return f32
    return i64 if i64 in dtypes else i32


def constant(number: float, dtype: DType) -> Value:
    with np.errstate(all="ignore"):
        held = dtype.round(np.asarray(number)).item()
    if not dtype.is_float:
        text = repr(held)
    elif math.isfinite(held):
        text = str(np.float32(held))
    else:
        text = f'float("{held}")'
    return Value(text, dtype, (), held)


def typed(value: Value, shape: str = "[]") -> Value:
    """A tensor in place of a literal."""
    if value.number is None:
        return value
    if str(value.number) in ("0", "0.0"):  # Not -0.0.
        return Value(f"tl.zeros({shape}, {TYPES[value.dtype]})", value.dtype)
    wide = working(value.dtype)
    number = value.text if value.dtype.is_float else int(value.number)
    return converted(Value(f"tl.full({shape}, {number}, {TYPES[wide]})", wide), value.dtype)


def converted(value: Value, dtype: DType) -> Value:
    if value.number is not None:
        return constant(value.number, dtype)
    if value.dtype is dtype:
        return value
    # Triton's interpreter converts the narrow floats rightly only to and from f32.
    if f32 not in (value.dtype, dtype) and {value.dtype, dtype} & {bf16, fp8}:
        value = converted(value, f32)
    if dtype in (bf16, fp8):
        return Value(f"to_{dtype}({value.text})", dtype, value.dimensions)
    if dtype is boolean:
        return _compared(f"{enclosed(value.text)} != 0", value.dimensions)
    return Value(f"{enclosed(value.text)}.to({TYPES[dtype]})", dtype, value.dimensions)


def _compared(text: str, dimensions: Dimensions) -> Value:
    return Value(text if dimensions else f"truth({text})", boolean, dimensions)


def permuted(value: Value, order: Dimensions) -> Value:
    order = tuple(axis for axis in order if axis in value.dimensions)
    if order == value.dimensions:
        return value
    places = tuple(map(value.dimensions.index, order))
    text = f"tl.trans({value.text})" if len(order) == 2 else f"tl.permute({value.text}, {places})"
    return Value(text, value.dtype, order)


def aligned(value: Value, dimensions: Dimensions) -> Value:
    """A value that has exactly its own dimensions, made to broadcast against these."""
    value = permuted(value, dimensions)
    subscript = spread_to(value.dimensions, dimensions)
    return value._replace(text=enclosed(value.text) + subscript) if subscript else value


def apply(op: Operation, function: str, arguments: Sequence[Value], dtype: DType, is_fast: bool = False) -> Value:
    """A function of aligned values, rounded to `dtype`."""
    if function == "copy":
        return converted(arguments[0], dtype)
    dimensions = tuple(dict.fromkeys(axis for argument in arguments for axis in argument.dimensions))
    tests = [typed(converted(arguments[0], boolean))] if function == "select" else []
    operands = arguments[len(tests) :]
    dtypes = [dtype, *(operand.dtype for operand in operands)]
    kind = boolean if set(dtypes) == {boolean} and function in (*_LOGIC, "select") else working(*dtypes)
    operands = [converted(operand, kind) for operand in operands]
    needs_types = function == "pow" or all(operand.number is not None for operand in operands)
    texts = [(typed(each) if needs_types else as_operand(each)).text for each in (*tests, *operands)]
    forms = (_ON_FLOATS | (_FAST if is_fast else {})) if kind.is_float else _ON_INTEGERS
    form = "tl.where({}, {}, {})" if tests else forms.get(function)
    if form is None:
        raise tile.refuse(op, f"the Triton back end has no {function} of {dtypes[1]}. Convert its operands first.")
    text = filled(form, texts)
    return converted(_compared(text, dimensions) if function in _COMPARISONS else Value(text, kind, dimensions), dtype)


def as_operand(value: Value) -> Value:
    """A literal stays one if Triton would give it its type. It takes a subnormal number as f64."""
    is_plain = value.dtype is i32 or (value.dtype is f32 and not 0 < abs(value.number or 0) < f32.range[0])
    return value if is_plain else typed(value)
