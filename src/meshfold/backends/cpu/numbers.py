"""Element types in memory and in registers, where every float is an f32 and a boolean is one bit."""

import numpy as np

from meshfold.backends.cpu.code import (
    BIT,
    FLOAT,
    HALF,
    I8,
    I16,
    I32,
    I64,
    Code,
    Type,
    Value,
    constant,
    element_of,
    shaped,
    vector,
)
from meshfold.dtypes import DType, bf16, boolean, f16, f32, i8, i16, i32, i64, u8

STORED = {f32: FLOAT, f16: HALF, bf16: I16, i8: I8, u8: I8, i16: I16, i32: I32, i64: I64, boolean: I8}
_QUIET_NAN = 0x7FC00000


def held(dtype: DType) -> Type:
    """LLVM's integers have no sign of their own, and these are all taken as signed. So u8 is held wider."""
    return FLOAT if dtype.is_float else {boolean: BIT, u8: I32}.get(dtype) or STORED[dtype]


def number(value: float, dtype: DType, width: int) -> Value:
    return constant(vector(held(dtype), width), dtype.round(np.asarray(value)).item())


def decode(code: Code, stored: Value, dtype: DType) -> Value:
    if dtype is bf16:
        bits = code.zext(stored, shaped(I32, stored))
        return code.bitcast(code.shl(bits, constant(bits.type, 16)), shaped(FLOAT, stored))
    if dtype is f16:
        return code.fpext(stored, shaped(FLOAT, stored))
    if dtype is u8:
        return code.zext(stored, shaped(I32, stored))
    return code.compare(stored, "!=", 0) if dtype is boolean else stored


def encode(code: Code, value: Value, dtype: DType) -> Value:
    """Floats are rounded to the nearest, and ties to even."""
    value = convert(code, value, held(dtype))
    if dtype is bf16:
        kind = shaped(I32, value)
        bits, sixteen = code.bitcast(value, kind), constant(kind, 16)
        # Just under half of the last place, and one more if that place is odd.
        half = code.add(code.and_(code.lshr(bits, sixteen), constant(kind, 1)), constant(kind, 0x7FFF))
        is_nan = code.fcmp_unordered("uno", value, value)
        nearest = code.select(is_nan, constant(kind, _QUIET_NAN), code.add(bits, half))
        return code.trunc(code.lshr(nearest, sixteen), shaped(I16, value))
    if dtype is f16:
        return code.fptrunc(value, shaped(HALF, value))
    if dtype is u8:
        return code.trunc(value, shaped(I8, value))
    return code.zext(value, shaped(I8, value)) if dtype is boolean else value


def rounded(code: Code, value: Value, dtype: DType) -> Value:
    """The nearest value of `dtype`, in a register."""
    if dtype in (f16, bf16, u8):
        return decode(code, encode(code, value, dtype), dtype)
    return convert(code, value, held(dtype))


def convert(code: Code, value: Value, element: Type) -> Value:
    source, kind = element_of(value.type), shaped(element, value)
    if source == element:
        return value
    if element == BIT:
        zero = constant(value.type, 0)
        return code.fcmp_unordered("!=", value, zero) if source == FLOAT else code.compare(value, "!=", zero)
    if source == FLOAT:
        return code.intrinsic("fptosi.sat", value, returns=kind, overloads=[kind, value.type])
    if source == BIT:
        return code.uitofp(value, kind) if element == FLOAT else code.zext(value, kind)
    if element == FLOAT:
        return code.sitofp(value, kind)
    return code.sext(value, kind) if source.width < element.width else code.trunc(value, kind)


def load_alignment(code: Code, dtype: DType) -> int:
    """Weights that are mapped from a file may start at any byte. These processors load from there as quickly."""
    return 1 if code.module.triple.startswith(("x86", "aarch64", "arm64")) else dtype.bits // 8
