"""The element-wise functions, on vectors.

The tables of coefficients are minimax fits of relative error. `tests/backends/cpu` holds each function to its bound.
"""

import math
from collections.abc import Callable, Sequence

from meshfold.backends.cpu.code import (
    BFLOAT,
    BIT,
    FLOAT,
    I8,
    I32,
    Code,
    Splat,
    Type,
    Value,
    constant,
    element_of,
    shaped,
    vector,
)
from meshfold.backends.cpu.indices import truncating_divide
from meshfold.backends.cpu.numbers import STORED, convert, held
from meshfold.dtypes import DType
from meshfold.lowering.narrow_dots import NarrowDot

_FUSABLE = ["contract"]
_EXP = (1.0, 0.999999702, 0.499991477, 0.166676372, 0.0418979861, 0.00829029642)
"""For arguments within half of log 2 of zero."""
_ERF = (
    (1.12837911, 0.190407351, 0.0527488478, 0.00376565708, 0.00028488395, 2.05008473e-06),
    (1.0, 0.502076864, 0.114109486, 0.0149692977, 0.00116254587, 3.80917518e-05),
    4.25,
)
_TANH = (
    (1.0, 0.133810267, 0.00349558983, 2.06091099e-05, 1.33546969e-08),
    (1.0, 0.467143416, 0.0258769896, 0.000328563765, 7.77657306e-07),
    9.5,
)
"""For each, the arguments of `_odd_ratio`: the numerator, the denominator and the reach."""
_LOG2_HIGH = 0.693359375
"""log 2 to so few bits that its product with an exponent is exact."""
_ROUNDER = 1.5 * 2**23 + 126
"""Adding this leaves the nearest integer, biased as the exponent of half its power of two, in the lowest bits."""
_ROOT_OF_HALF = 0x3F3504F3
"""Its bits as an f32."""
_RELATIONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def narrow_multiply_add(code: Code, instruction: NarrowDot, left: Value, right: Value, total: Value) -> Value:
    """Each lane of `left` and `right` is a word of several terms."""
    element = BFLOAT if instruction.held.is_float else STORED[instruction.held]
    terms = [code.bitcast(side, vector(element, instruction.lanes * instruction.terms)) for side in (left, right)]
    if instruction.accumulates:
        return code.external(f"llvm.{instruction.intrinsic}", total.type, total, *terms)
    return code.add(total, code.external(f"llvm.{instruction.intrinsic}", total.type, *terms))


def multiply_add(code: Code, left: Value, right: Value, addend: Value) -> Value:
    if element_of(addend.type) == FLOAT:
        return code.intrinsic("fmuladd", left, right, addend)
    return code.add(code.mul(left, right), addend)


def _polynomial(code: Code, x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(x.type, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(code, total, x, constant(x.type, coefficient))
    return total


def _clamp(code: Code, x: Value, low: float, high: float) -> Value:
    """NaN passes through."""
    for relation, limit in (("<", constant(x.type, low)), (">", constant(x.type, high))):
        x = code.select(code.fcmp_ordered(relation, x, limit), limit, x)
    return x


def _exponential(code: Code, x: Value, base: float) -> Value:
    """As 2**n times the exponential of a small rest. Results under about 2**-125 are 0."""
    kind, octaves = x.type, math.log2(base)
    x = _clamp(code, x, -126 / octaves, 128.25 / octaves)
    shifted = multiply_add(code, x, constant(kind, octaves), constant(kind, _ROUNDER))
    whole = code.fsub(shifted, constant(kind, _ROUNDER))
    if base == 2:
        rest = code.fmul(code.fsub(x, whole), constant(kind, math.log(2)))
    else:
        rest = multiply_add(code, whole, constant(kind, -_LOG2_HIGH), x)
        rest = multiply_add(code, whole, constant(kind, _LOG2_HIGH - math.log(2)), rest)
    bits = code.bitcast(shifted, shaped(I32, x))
    half_power = code.bitcast(code.shl(bits, constant(bits.type, 23)), kind)
    return code.fmul(_polynomial(code, rest, [2 * each for each in _EXP]), half_power)


def _logarithm(code: Code, x: Value, base: float) -> Value:
    """As n log 2 plus 2 atanh((m - 1) / (m + 1)), for x = 2**n m with m within a factor of root 2 of 1."""
    kind, integers = x.type, shaped(I32, x)
    is_tiny = code.fcmp_ordered("<", x, constant(kind, 2.0**-126))
    bits = code.bitcast(code.select(is_tiny, code.fmul(x, constant(kind, 2.0**24)), x), integers)
    octaves = code.ashr(code.sub(bits, constant(integers, _ROOT_OF_HALF)), constant(integers, 23))
    mantissa = code.bitcast(code.sub(bits, code.shl(octaves, constant(integers, 23))), kind)
    whole = code.sitofp(code.select(is_tiny, code.plus(octaves, -24), octaves), kind)
    ratio = code.fdiv(code.fsub(mantissa, constant(kind, 1)), code.fadd(mantissa, constant(kind, 1)))
    series = _polynomial(code, code.fmul(ratio, ratio), [2 / n / math.log(base) for n in range(1, 11, 2)])
    result = multiply_add(code, ratio, series, code.fmul(whole, constant(kind, math.log(2, base))))
    for relation, edge, value in ((">=", math.inf, math.inf), ("==", 0, -math.inf)):
        result = code.select(code.fcmp_ordered(relation, x, constant(kind, edge)), constant(kind, value), result)
    return code.select(code.fcmp_unordered("<", x, constant(kind, 0)), constant(kind, math.nan), result)


def _odd_ratio(code: Code, x: Value, above: Sequence[float], below: Sequence[float], reach: float) -> Value:
    """A function that rises from -1 to 1, and is there by `reach`."""
    x = _clamp(code, x, -reach, reach)
    square = code.fmul(x, x)
    ratio = code.fdiv(code.fmul(x, _polynomial(code, square, above)), _polynomial(code, square, below))
    return _clamp(code, ratio, -1, 1)


def _reciprocal(code: Code, x: Value) -> Value:
    return code.fdiv(constant(x.type, 1), x)


def _sigmoid(code: Code, x: Value) -> Value:
    return _reciprocal(code, code.fadd(_exponential(code, code.fneg(x), math.e), constant(x.type, 1)))


def _extreme(code: Code, relation: str, a: Value, b: Value) -> Value:
    """Passes NaN on. This is three instructions on x86, where `llvm.maximum`, which orders zeros, is six."""
    if isinstance(a, Splat):
        a, b = b, a  # LLVM then drops the test for NaN.
    bits = shaped(I32, a)
    chosen = code.bitcast(code.select(code.fcmp_ordered(relation, b, a), b, a), bits)
    return code.bitcast(code.or_(chosen, code.sext(code.fcmp_unordered("uno", b, b), bits)), a.type)


def _extreme_number(code: Code, relation: str, a: Value, b: Value) -> Value:
    """Passes over NaN. LLVM 20 compiles its own `llvm.maximumnum` wrongly for x86."""
    takes_a = code.or_(code.fcmp_ordered(relation, a, b), code.fcmp_unordered("uno", b, b))
    return code.select(takes_a, a, b)


def _quotient(code: Code, a: Value, b: Value) -> Value:
    return code.intrinsic("rint", code.fdiv(code.fsub(a, code.frem(a, b)), b))


def _integer_power(code: Code, base: Value, exponent: Value) -> Value:
    """By squaring, once for each bit of the exponent. It wraps as a product does."""
    power, square = code.variable(constant(base.type, 1)), code.variable(base)
    with code.loop(base.type.element.width) as bit:
        shifted = code.lshr(exponent, code.splat(code.trunc(bit, base.type.element), base.type.count))
        before, factor = (code.load(each, typ=base.type) for each in (power, square))
        code.store(code.select(code.trunc(shifted, shaped(BIT, base)), code.mul(before, factor), before), power)
        code.store(code.mul(factor, factor), square)
    return code.load(power, typ=base.type)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda code, *arguments: code.intrinsic(name, *arguments)


_ON_FLOATS: dict[str, Callable[..., Value]] = {
    **{name: _intrinsic(name) for name in ("floor", "ceil", "sqrt", "sin", "cos", "pow")},
    "neg": Code.fneg,
    "abs": _intrinsic("fabs"),
    "rsqrt": lambda code, x: _reciprocal(code, code.intrinsic("sqrt", x)),
    "recip": _reciprocal,
    "exp": lambda code, x: _exponential(code, x, math.e),
    "exp2": lambda code, x: _exponential(code, x, 2),
    "log": lambda code, x: _logarithm(code, x, math.e),
    "log2": lambda code, x: _logarithm(code, x, 2),
    "tanh": lambda code, x: _odd_ratio(code, x, *_TANH),
    "erf": lambda code, x: _odd_ratio(code, x, *_ERF),
    "sigmoid": _sigmoid,
    "add": lambda code, a, b: code.fadd(a, b, flags=_FUSABLE),
    "sub": lambda code, a, b: code.fsub(a, b, flags=_FUSABLE),
    "mul": lambda code, a, b: code.fmul(a, b, flags=_FUSABLE),
    "div": Code.fdiv,
    "quotient": _quotient,
    "remainder": Code.frem,
    "max": lambda code, a, b: _extreme(code, ">", a, b),
    "min": lambda code, a, b: _extreme(code, "<", a, b),
    "fmax": lambda code, a, b: _extreme_number(code, ">", a, b),
    "fmin": lambda code, a, b: _extreme_number(code, "<", a, b),
}
_ON_INTEGERS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("floor", "ceil"), lambda code, x: x),
    **dict.fromkeys(("max", "fmax"), _intrinsic("smax")),
    **dict.fromkeys(("min", "fmin"), _intrinsic("smin")),
    **{name: getattr(Code, name) for name in ("neg", "add", "sub", "mul", "xor")},
    "and": Code.and_,
    "or": Code.or_,
    "pow": _integer_power,
    "abs": lambda code, x: code.intrinsic("abs", x, constant(BIT, 0)),
    "quotient": lambda code, a, b: truncating_divide(code, a, b)[0],
    "remainder": lambda code, a, b: truncating_divide(code, a, b)[1],
}


INSTRUCTIONS = (*_ON_FLOATS, *_ON_INTEGERS, *_RELATIONS, "copy", "select")


def is_known(function: str, dtypes: Sequence[DType]) -> bool:
    """`dtypes` are the result's and the arguments'."""
    table = _ON_FLOATS if any(dtype.is_float for dtype in dtypes) else _ON_INTEGERS
    return function in (*table, *_RELATIONS, "copy", "select")


def apply(code: Code, function: str, arguments: Sequence[Value], dtype: DType) -> Value:
    """The result, in a type at least as wide as `dtype` and the arguments'. The caller rounds it."""
    if function == "copy":
        return arguments[0]
    if function == "select":
        condition, *choices = arguments
        return code.select(convert(code, condition, BIT), *(convert(code, each, held(dtype)) for each in choices))
    common = _widest([held(dtype), *(element_of(each.type) for each in arguments)])
    if common == BIT and function not in ("and", "or", "xor"):
        common = I8
    arguments = [convert(code, each, common) for each in arguments]
    if relation := _RELATIONS.get(function):
        on_floats = code.fcmp_unordered if function == "ne" else code.fcmp_ordered
        return (on_floats if common == FLOAT else code.icmp_signed)(relation, *arguments)
    return (_ON_FLOATS if common == FLOAT else _ON_INTEGERS)[function](code, *arguments)


def _widest(elements: Sequence[Type]) -> Type:
    return FLOAT if FLOAT in elements else max(elements, key=lambda element: element.width)
