"""TTIR's constants and element-wise operations, in terms of `tile.map`'s functions."""

from dataclasses import replace

from xdsl.ir import Operation

from meshfold.dtypes import boolean, f32, i64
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
_OTHERWISE_IN_LIBM = ("remainder",)
"""libm's rounds the quotient to the nearest, and ours towards zero."""
FUNCTIONS = {
    **{f"arith.{name}": function for name, function in _ARITH.items()},
    **{name: name for name in functions.FUNCTIONS if name not in _OTHERWISE_IN_LIBM},
    "nearbyint": "rint",
    **dict.fromkeys(("absf", "absi", "abs", "fabs"), "abs"),
    **dict.fromkeys(("tt.precise_divf", "divide"), "div"),
    "fmod": "remainder",
    "tt.precise_sqrt": "sqrt",
    "tt.fp_to_fp": "copy",
}
_ON_UNSIGNED = {
    "extui": "copy",
    "uitofp": "copy",
    "divui": "quotient",
    "remui": "remainder",
    "maxui": "max",
    "minui": "min",
}
_ORDERS = {"eq": ("eq", 1), "ne": ("ne", 1), "lt": ("lt", 1), "le": ("le", 1), "gt": ("lt", -1), "ge": ("le", -1)}
_PREDICATES = {
    "arith.cmpi": dict(enumerate(("eq", "ne", *("lt", "le", "gt", "ge") * 2))),
    "arith.cmpf": {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"},
}
"""By MLIR's numbers."""
_FIRST_UNSIGNED_PREDICATE = 6


def function_name(op: Operation) -> str:
    """libdevice's and the math dialect's functions go by their plain names."""
    if name_of(op) != "tt.extern_elementwise":
        return name_of(op).removeprefix("math.")
    name = str(setting(op, "symbol")).removeprefix("__nv_").removeprefix("fast_")
    return name if name in FUNCTIONS else name.removesuffix("f").replace("fdivide", "divide")


def function(lifter: TtirLifter, op: Operation, *operands: Known) -> Known:
    name, dtype = function_name(op), lifter.dtype(op.results[0]) if op.results else f32
    if name in functions.FUNCTIONS and functions.FUNCTIONS[name].gives_truth:  # libdevice gives it as an integer.
        return lifter.apply("copy", lifter.apply(name, *operands, dtype=boolean), dtype=dtype)
    if name == "arith.fptoui" and dtype is not i64:
        return lifter.apply("copy", lifter.apply("copy", *operands, dtype=i64), dtype=dtype)
    if on_unsigned := _ON_UNSIGNED.get(name.removeprefix("arith.")):
        widened = [unsigned(lifter, operand) for operand in operands]
        return lifter.apply("copy", lifter.apply(on_unsigned, *widened), dtype=dtype)
    if name not in FUNCTIONS or ("rounding" in op.properties and setting(op, "rounding") != 1):
        raise lifter.refuse(f"Triton's {name} is not supported here. See docs/triton.md for what is.")
    if name == "arith.select" and isinstance(first := operands[1], Symbolic) and first.tensor:
        return select_pointer(lifter, *operands)
    return lifter.apply(FUNCTIONS[name], *operands, dtype=dtype)


def select_pointer(lifter: TtirLifter, condition: Known, *pointers: Known) -> Known:
    one, other = (pointer for pointer in pointers if isinstance(pointer, Symbolic))
    if one.tensor != other.tensor:
        raise lifter.refuse(
            f"this chooses between pointers into {one.tensor} and {other.tensor}. Load from both instead."
        )
    chosen = lifter.index(condition, "the choice of a pointer")
    return replace(one, expr=other.expr + chosen * (one.expr - other.expr))


def order_of(op: Operation) -> tuple[str, int] | None:
    """A comparison's function, and -1 if that takes the operands the other way round."""
    return _ORDERS.get(_PREDICATES[name_of(op)].get(setting(op, "predicate"), ""))


def compares_unsigned(op: Operation) -> bool:
    return name_of(op) == "arith.cmpi" and setting(op, "predicate") >= _FIRST_UNSIGNED_PREDICATE


def _compare(lifter: TtirLifter, op: Operation, *operands: Known) -> Known:
    if not (order := order_of(op)):
        raise lifter.refuse("this kind of comparison is not supported. Use <, <=, ==, !=, >= or >.")
    if compares_unsigned(op):
        operands = tuple(in_unsigned_order(lifter, operand) for operand in operands)
    return lifter.apply(order[0], *operands[:: order[1]])


def _shift(lifter: TtirLifter, op: Operation, value: Known, places: Known) -> Known:
    f, dtype, count = lifter.apply, lifter.dtype(op.results[0]), lifter.number(places)
    if isinstance(value, Data) and value.as_bits and name_of(op) == "arith.shrui" and count == dtype.bits - 1:
        return f("copy", f("signbit", replace(value, as_bits=False), dtype=boolean), dtype=dtype)
    if name_of(op) == "arith.shli":
        return shifted_left(lifter, value, places, dtype)
    return (shifted_right_with_zeros if name_of(op) == "arith.shrui" else shifted_right)(lifter, value, places, dtype)


def _constant(lifter: TtirLifter, op: Operation) -> Known:
    text, result = setting(op, "value"), op.results[0]
    if "[" in text:
        raise lifter.refuse("a constant with differing elements is not supported.")
    return lifter.constant(parse_number(text, lifter.dtype(result)), lifter.dtype(result), shape_of(result))


def _undefined(lifter: TtirLifter, op: Operation) -> Known:
    return lifter.constant(0, lifter.dtype(op.results[0]), shape_of(op.results[0]))


def _clamp(lifter: TtirLifter, op: Operation, x: Known, low: Known, high: Known) -> Known:
    prefix = "" if setting(op, "propagateNan") else "f"
    return lifter.apply(f"{prefix}min", lifter.apply(f"{prefix}max", x, low), high)


def _bitcast(lifter: TtirLifter, op: Operation, value: Known) -> Known:
    """Triton reads and writes booleans as bytes, and takes the atomic maximum of floats on their bits."""
    dtype = lifter.dtype(op.results[0])
    if isinstance(value, Symbolic) and value.tensor:
        return replace(value, dtype=dtype)
    if dtype is value.dtype:
        return replace(value, as_bits=False) if isinstance(value, Data) else value
    if isinstance(value, Data) and value.dtype.is_float and not dtype.is_float:
        return replace(value, as_bits=True)
    bits = replace(value, as_bits=True) if isinstance(value, Data) and value.dtype.is_float else value
    return from_bits(lifter.apply, lifter.data(bits), dtype)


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
    **dict.fromkeys(_PREDICATES, _compare),
    **dict.fromkeys(("arith.shli", "arith.shrsi", "arith.shrui"), _shift),
}
