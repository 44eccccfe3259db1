"""TTIR's constants and element-wise operations, in terms of `tile.map`'s functions."""

from dataclasses import replace

from xdsl.ir import Operation

from meshfold.dtypes import boolean, f32, i64
from meshfold.frontends import arith
from meshfold.frontends.lanes.bits import from_bits
from meshfold.frontends.lanes.integers import (
    high_product,
    in_unsigned_order,
    shifted_left,
    shifted_right,
    shifted_right_with_zeros,
    unsigned,
)
from meshfold.frontends.lanes.values import Data, Known, Symbolic
from meshfold.frontends.triton.lifter import Handler, TtirLifter, name_of, parse_number, setting, shape_of
from meshfold.ir import functions

_OTHERWISE_IN_LIBM = ("remainder",)
"""libm's rounds the quotient to the nearest, and ours towards zero."""
FUNCTIONS = {
    **arith.PLAIN,
    **{name: name for name in functions.FUNCTIONS if name not in _OTHERWISE_IN_LIBM},
    "nearbyint": "rint",
    **dict.fromkeys(("absf", "absi", "abs", "fabs"), "abs"),
    **dict.fromkeys(("tt.precise_divf", "divide"), "div"),
    "fmod": "remainder",
    "tt.precise_sqrt": "sqrt",
    "tt.fp_to_fp": "copy",
}
_ROUND_TO_NEAREST = 1
PREDICATES = {
    "arith.cmpi": dict(enumerate(("eq", "ne", *("lt", "le", "gt", "ge") * 2))),
    "arith.cmpf": {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"},
}
"""By MLIR's numbers."""
_FIRST_UNSIGNED_PREDICATE = 6
_SHIFTS = {"arith.shli": shifted_left, "arith.shrsi": shifted_right, "arith.shrui": shifted_right_with_zeros}


def function_name(op: Operation) -> str:
    """libdevice's and the math dialect's functions go by their plain names."""
    if name_of(op) != "tt.extern_elementwise":
        return name_of(op).removeprefix("math.")
    name = str(setting(op, "symbol")).removeprefix("__nv_").removeprefix("fast_")
    return name if name in FUNCTIONS else name.removesuffix("f").replace("fdivide", "divide")


def function(lifter: TtirLifter, op: Operation, *operands: Known) -> Known:
    """The handler of every operation that has no other."""
    name = function_name(op)
    dtype = lifter.dtype(op.results[0]) if op.results else f32
    if name in functions.FUNCTIONS and functions.FUNCTIONS[name].gives_truth:  # libdevice gives it as an integer.
        return lifter.apply("copy", lifter.apply(name, *operands, dtype=boolean), dtype=dtype)
    if name == "arith.fptoui" and dtype is not i64:
        return lifter.apply("copy", lifter.apply("copy", *operands, dtype=i64), dtype=dtype)
    if name in arith.ON_UNSIGNED:
        widened = [unsigned(lifter, operand) for operand in operands]
        return lifter.apply("copy", lifter.apply(arith.ON_UNSIGNED[name], *widened), dtype=dtype)
    if name not in FUNCTIONS or ("rounding" in op.properties and setting(op, "rounding") != _ROUND_TO_NEAREST):
        raise lifter.refuse(f"Triton's {name} is not supported here. See docs/triton.md for what is.")
    if name == "arith.select":
        return selected(lifter, *operands)
    return lifter.apply(FUNCTIONS[name], *operands, dtype=dtype)


def selected(lifter: TtirLifter, condition: Known, one: Known, other: Known) -> Known:
    """Between values, or between pointers into one tensor."""
    if not isinstance(one, Symbolic) or not one.tensor:
        return lifter.apply("select", condition, one, other)
    assert isinstance(other, Symbolic)
    if one.tensor != other.tensor:
        raise lifter.refuse(
            f"this chooses between pointers into {one.tensor} and {other.tensor}. Load from both instead."
        )
    chosen = lifter.index(condition, "the choice of a pointer")
    return replace(one, expr=other.expr + chosen * (one.expr - other.expr))


def comparison_of(op: Operation) -> arith.Comparison | None:
    relation = PREDICATES[name_of(op)].get(setting(op, "predicate"))
    return arith.COMPARISONS[relation] if relation else None


def compares_unsigned(op: Operation) -> bool:
    return name_of(op) == "arith.cmpi" and setting(op, "predicate") >= _FIRST_UNSIGNED_PREDICATE


def _compare(lifter: TtirLifter, op: Operation, *operands: Known) -> Known:
    comparison = comparison_of(op)
    if comparison is None:
        raise lifter.refuse("this kind of comparison is not supported. Use <, <=, ==, !=, >= or >.")
    if compares_unsigned(op):
        operands = tuple(in_unsigned_order(lifter, operand) for operand in operands)
    return lifter.apply(comparison.function, *comparison.in_order(operands))


def _shift(lifter: TtirLifter, op: Operation, value: Known, places: Known) -> Known:
    f, dtype, count = lifter.apply, lifter.dtype(op.results[0]), lifter.number(places)
    if isinstance(value, Data) and value.as_bits and name_of(op) == "arith.shrui" and count == dtype.bits - 1:
        # A float's sign needs none of its other bits worked out.
        return f("copy", f("signbit", value.held), dtype=dtype)
    return _SHIFTS[name_of(op)](lifter, value, places, dtype)


def _constant(lifter: TtirLifter, op: Operation) -> Known:
    text, result = setting(op, "value"), op.results[0]
    if "[" in text:
        raise lifter.refuse("a constant with differing elements is not supported.")
    return lifter.constant(parse_number(text, lifter.dtype(result)), lifter.dtype(result), shape_of(result))


def _undefined(lifter: TtirLifter, op: Operation) -> Known:
    return lifter.constant(0, lifter.dtype(op.results[0]), shape_of(op.results[0]))


def _clamp(lifter: TtirLifter, op: Operation, x: Known, low: Known, high: Known) -> Known:
    smaller, larger = ("min", "max") if setting(op, "propagateNan") else ("fmin", "fmax")
    return lifter.apply(smaller, lifter.apply(larger, x, low), high)


def _bitcast(lifter: TtirLifter, op: Operation, value: Known) -> Known:
    """Triton reads and writes booleans as bytes, and takes the atomic maximum of floats on their bits."""
    dtype = lifter.dtype(op.results[0])
    if isinstance(value, Symbolic) and value.tensor:
        return replace(value, dtype=dtype)
    if isinstance(value, Data) and value.held.dtype is dtype:
        return value.held
    bits = replace(value, as_bits=True) if isinstance(value, Data) and value.dtype.is_float else value
    return from_bits(lifter.apply, lifter.data(bits), dtype) if dtype.is_float else bits


def _high_product(lifter: TtirLifter, op: Operation, a: Known, b: Known) -> Known:
    if lifter.dtype(op.results[0]) is i64:
        raise lifter.refuse("the upper half of a product of 64 bits is not supported. Multiply halves of 32 bits.")
    return high_product(lifter, a, b)


HANDLERS: dict[str, Handler] = {
    "arith.constant": _constant,
    "ub.poison": _undefined,
    "tt.clampf": _clamp,
    "tt.bitcast": _bitcast,
    "tt.mulhiui": _high_product,
    **dict.fromkeys(PREDICATES, _compare),
    **dict.fromkeys(_SHIFTS, _shift),
}
