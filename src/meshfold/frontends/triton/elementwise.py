"""TTIR's constants and element-wise operations, in terms of `tile.map`'s functions."""

import math
from collections.abc import Callable
from dataclasses import replace

from xdsl.ir import Operation

from meshfold.dtypes import boolean, f32, i64
from meshfold.frontends.triton.lifter import Handler, Lifter, name_of, setting
from meshfold.frontends.triton.values import Data, Known, Symbolic, parse_number, shape_of
from meshfold.ir.expr import expr

Apply = Callable[..., Known]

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
    **{name: name for name in (*_MATHS, "fmax", "fmin")},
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
"""By MLIR's numbers. Those of `cmpi` from 6 on are unsigned."""


def _log1p(f: Apply, x: Known) -> Known:
    """Kahan's correction for the rounding of 1 + x."""
    u = f("add", x, 1)
    corrected = f("mul", f("log", u), f("div", x, f("sub", u, 1)))
    return f("select", f("or", f("eq", u, 1), f("eq", x, math.inf)), x, corrected)


def _expm1(f: Apply, x: Known) -> Known:
    half = f("tanh", f("mul", x, 0.5))
    near_zero = f("div", f("mul", half, 2), f("sub", 1, half))
    return f("select", f("lt", f("abs", x), 1), near_zero, f("sub", f("exp", x), 1))


def _truncated(f: Apply, x: Known) -> Known:
    return f("select", f("lt", x, 0), f("ceil", x), f("floor", x))


def _to_even(f: Apply, x: Known) -> Known:
    below = f("floor", x)
    rest, is_odd = f("sub", x, below), f("ne", f("remainder", below, 2), 0)
    return f("select", f("or", f("lt", 0.5, rest), f("and", f("eq", rest, 0.5), is_odd)), f("add", below, 1), below)


def _away_from_zero(f: Apply, x: Known) -> Known:
    whole = _truncated(f, x)
    return f("select", f("le", 0.5, f("abs", f("sub", x, whole))), f("add", whole, _sign(f, x)), whole)


def _is_signed(f: Apply, x: Known) -> Known:
    return f("or", f("lt", x, 0), f("lt", f("div", 1, x), 0))


def _sign(f: Apply, x: Known) -> Known:
    return f("select", _is_signed(f, x), -1, 1, dtype=x.dtype)


_COMPOSED: dict[str, Callable[..., Known]] = {
    "fma": lambda f, a, b, c: f("add", f("mul", a, b), c),
    "log1p": _log1p,
    "expm1": _expm1,
    "log10": lambda f, x: f("mul", f("log", x), 1 / math.log(10)),
    "exp10": lambda f, x: f("pow", 10, x),
    "tan": lambda f, x: f("div", f("sin", x), f("cos", x)),
    "cosh": lambda f, x: f("mul", f("add", f("exp", x), f("exp", f("neg", x))), 0.5),
    "sinh": lambda f, x: f("mul", f("sub", _expm1(f, x), _expm1(f, f("neg", x))), 0.5),
    "trunc": _truncated,
    "rint": _to_even,
    "nearbyint": _to_even,
    "round": _away_from_zero,
    "copysign": lambda f, size, sign: f("mul", f("abs", size), _sign(f, sign)),
    "signbit": _is_signed,
    "isnan": lambda f, x: f("ne", x, x),
    "isinf": lambda f, x: f("eq", f("abs", x), math.inf),
    "finite": lambda f, x: f("lt", f("abs", x), math.inf),
}


def function_name(op: Operation) -> str:
    """libdevice's and the math dialect's functions go by their plain names."""
    if name_of(op) != "tt.extern_elementwise":
        return name_of(op).removeprefix("math.")
    name = str(setting(op, "symbol")).removeprefix("__nv_").removeprefix("fast_")
    return name if name in FUNCTIONS else name.removesuffix("f").replace("fdivide", "divide")


def function(lifter: Lifter, op: Operation, *operands: Known) -> Known:
    name, dtype = function_name(op), lifter.dtype(op.results[0]) if op.results else f32
    if name in _COMPOSED:
        result = _COMPOSED[name](lifter.apply, *operands)
        return result if result.dtype is dtype else lifter.apply("copy", result, dtype=dtype)
    if on_unsigned := _ON_UNSIGNED.get(name.removeprefix("arith.")):
        widened = [_unsigned(lifter, operand) for operand in operands]
        return lifter.apply("copy", lifter.apply(on_unsigned, *widened), dtype=dtype)
    if name not in FUNCTIONS or ("rounding" in op.properties and setting(op, "rounding") != 1):
        raise lifter.refuse(f"Triton's {name} is not supported here. See docs/triton.md for what is.")
    if name == "arith.select" and isinstance(first := operands[1], Symbolic) and first.tensor:
        return select_pointer(lifter, *operands)
    return lifter.apply(FUNCTIONS[name], *operands, dtype=dtype)


def select_pointer(lifter: Lifter, condition: Known, *pointers: Known) -> Known:
    one, other = (pointer for pointer in pointers if isinstance(pointer, Symbolic))
    if one.tensor != other.tensor:
        raise lifter.refuse(
            f"this chooses between pointers into {one.tensor} and {other.tensor}. Load from both instead."
        )
    chosen = lifter.index(condition, "the choice of a pointer")
    return replace(one, expr=other.expr + chosen * (one.expr - other.expr))


def _unsigned(lifter: Lifter, value: Known) -> Known:
    if value.dtype is boolean:
        return value
    if value.dtype is i64:
        raise lifter.refuse("unsigned arithmetic on 64 bits is not supported. Use int64.")
    wide = lifter.apply("copy", value, dtype=i64)
    return lifter.apply("and", wide, (1 << value.dtype.bits) - 1)


def order_of(op: Operation) -> tuple[str, int] | None:
    """A comparison's function, and -1 if that takes the operands the other way round."""
    return _ORDERS.get(_PREDICATES[name_of(op)].get(setting(op, "predicate"), ""))


def _compare(lifter: Lifter, op: Operation, *operands: Known) -> Known:
    if not (order := order_of(op)):
        raise lifter.refuse("this kind of comparison is not supported. Use <, <=, ==, !=, >= or >.")
    if name_of(op) == "arith.cmpi" and setting(op, "predicate") >= 6:
        operands = tuple(_unsigned(lifter, operand) for operand in operands)
    return lifter.apply(order[0], *operands[:: order[1]])


def _shift(lifter: Lifter, op: Operation, value: Known, places: Known) -> Known:
    f, dtype, count = lifter.apply, lifter.dtype(op.results[0]), lifter.number(places)
    if isinstance(value, Data) and value.as_bits and name_of(op) == "arith.shrui" and count == dtype.bits - 1:
        return f("copy", _is_signed(f, replace(value, as_bits=False)), dtype=dtype)
    if count is not None:
        factor: Known = Symbolic(expr(1 << min(max(int(count), 0), 62)), (), i64)
    else:
        factor = f("pow", 2, f("max", f("copy", places, dtype=i64), 0))
    wide = _unsigned(lifter, value) if name_of(op) == "arith.shrui" else f("copy", value, dtype=i64)
    if name_of(op) == "arith.shli":
        return f("copy", f("mul", wide, factor), dtype=dtype)
    return f("copy", f("quotient", f("sub", wide, f("and", wide, f("sub", factor, 1))), factor), dtype=dtype)


def _constant(lifter: Lifter, op: Operation) -> Known:
    text, result = setting(op, "value"), op.results[0]
    if "[" in text:
        raise lifter.refuse("a constant with differing elements is not supported.")
    return lifter.constant(parse_number(text, lifter.dtype(result)), lifter.dtype(result), shape_of(result))


def _undefined(lifter: Lifter, op: Operation) -> Known:
    return lifter.constant(0, lifter.dtype(op.results[0]), shape_of(op.results[0]))


def _clamp(lifter: Lifter, op: Operation, x: Known, low: Known, high: Known) -> Known:
    prefix = "" if setting(op, "propagateNan") else "f"
    return lifter.apply(f"{prefix}min", lifter.apply(f"{prefix}max", x, low), high)


def _bitcast(lifter: Lifter, op: Operation, value: Known) -> Known:
    """Triton reads and writes booleans as bytes, and takes the atomic maximum of floats on their bits."""
    dtype = lifter.dtype(op.results[0])
    if isinstance(value, Symbolic) and value.tensor:
        return replace(value, dtype=dtype)
    if dtype is value.dtype:
        return replace(value, as_bits=False) if isinstance(value, Data) else value
    if isinstance(value, Data) and value.dtype.is_float and not dtype.is_float:
        return replace(value, as_bits=True)
    raise lifter.refuse("reinterpreting bits as a float is not supported.")


HANDLERS: dict[str, Handler] = {
    "arith.constant": _constant,
    "ub.poison": _undefined,
    "tt.clampf": _clamp,
    "tt.bitcast": _bitcast,
    **dict.fromkeys(_PREDICATES, _compare),
    **dict.fromkeys(("arith.shli", "arith.shrsi", "arith.shrui"), _shift),
}
