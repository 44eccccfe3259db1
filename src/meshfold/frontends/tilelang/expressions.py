"""TIR's expressions, in each of the lanes that are open."""

import math
from typing import Any

from tvm import tirx

from meshfold.dtypes import DType, boolean
from meshfold.frontends.arith import COMPARISONS
from meshfold.frontends.lanes.integers import floor_divided, shifted_left, shifted_right
from meshfold.frontends.lanes.values import Known
from meshfold.frontends.tilelang.program import THREAD_LEVEL, Program
from meshfold.ir.expr import Expr
from meshfold.ir.functions import FUNCTIONS

_OF_TWO = {"Add": "add", "Sub": "sub", "Mul": "mul", "And": "and", "Or": "or", "Mod": "remainder"}
_SHIFTS = {"shift_left": shifted_left, "shift_right": shifted_right}
_CALLED = {
    "fabs": "abs",
    "nearbyint": "rint",
    "round": "rint",
    "fmod": "remainder",
    "isfinite": "finite",
    "pow_of_int": "pow",
    "if_then_else": "select",
    "likely": "copy",
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
}


def value_of(program: Program, node: Any) -> Known:
    f, kind, dtype = program.apply, type(node).__name__, program.dtype_named(node.dtype)

    def of(*nodes: Any) -> list[Known]:
        return [program.spread(value_of(program, each)) for each in nodes]

    match kind:
        case "IntImm" | "FloatImm":
            return program.constant(node.value, dtype)
        case "Var" | "SizeVar" if node not in program.variables:
            raise program.refuse(f"this uses a thread's index, {THREAD_LEVEL}")
        case "Var" | "SizeVar":
            return program.variables[node]
        case "BufferLoad":
            return program.read(node.buffer, index_of(program, node.indices))
        case "Call":
            return _called(program, node, dtype)
        case "Cast":
            return f("ne", *of(node.value), 0) if dtype is boolean else f("copy", *of(node.value), dtype=dtype)
        case "Not":
            return f("xor", *of(node.a), 1)
        case "Select":
            return f("select", *of(node.condition, node.true_value, node.false_value))
        case "Div":
            return f("div" if dtype.is_float else "quotient", *of(node.a, node.b))
        case "FloorDiv" | "FloorMod" if not dtype.is_float:
            quotient, remainder = floor_divided(program, *of(node.a, node.b))
            return quotient if kind == "FloorDiv" else remainder
        case "Min":  # As CUDA's, these two pass over a NaN.
            return f("fmin" if dtype.is_float else "min", *of(node.a, node.b))
        case "Max":
            return f("fmax" if dtype.is_float else "max", *of(node.a, node.b))
        case "Mul" if _is_infinity(node.a) and isinstance(node.b, tirx.FloatImm):  # That is how it spells -inf.
            return program.constant(math.inf * node.b.value, dtype)
        case "EQ" | "NE" | "LT" | "LE" | "GT" | "GE":
            comparison = COMPARISONS[kind.lower()]
            return f(comparison.function, *of(*comparison.in_order([node.a, node.b])))
        case _ if kind in _OF_TWO:
            return f(_OF_TWO[kind], *of(node.a, node.b))
    raise program.refuse(f"TileLang's {kind} is not supported. See docs/tilelang.md for what is.")


def index_of(program: Program, nodes: Any) -> list[Expr]:
    return [program.index(program.spread(value_of(program, each)), "an index") for each in nodes]


def constant(program: Program, node: Any, role: str) -> int:
    number = program.number(value_of(program, node))
    if number is None:
        raise program.refuse(f"{role} here differs from program to program. Make it a constant.")
    return int(number)


def name_of(call: Any) -> str:
    return str(call.op.name).rpartition(".")[2].removeprefix("__")


def _is_infinity(node: Any) -> bool:
    return isinstance(node, tirx.Call) and name_of(node) == "infinity"


def _called(program: Program, call: Any, dtype: DType) -> Known:
    name = _CALLED.get(name_of(call), name_of(call))
    if name == "infinity":
        return program.constant(math.inf, dtype)
    if name not in (*FUNCTIONS, *_SHIFTS, "bitwise_not"):
        raise program.refuse(
            f"T.{name} is not supported here. It may be code for single threads; see docs/tilelang.md."
        )
    operands = [program.spread(value_of(program, each)) for each in call.args]
    if name in _SHIFTS:
        return _SHIFTS[name](program, operands[0], operands[1], dtype)
    if name == "bitwise_not":
        return program.apply("xor", *operands, dtype.all_ones)
    if name == "pow":
        operands[1] = program.apply("copy", operands[1], dtype=dtype)
    return program.apply(name, *operands, dtype=dtype)
