"""`arith`, `math` and `affine`: constants and element-wise functions."""

from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import SSAValue

from meshfold.dtypes import DType, boolean, i64
from meshfold.errors import Error
from meshfold.frontends import arith
from meshfold.frontends.indices import on_indices, overflows
from meshfold.frontends.ktir.lifter import Handler, Lifter
from meshfold.frontends.ktir.syntax import Op
from meshfold.frontends.ktir.values import Asking, Element, Index, Tensor, dtype_of, refuse_missing, shape_of
from meshfold.ir import tile
from meshfold.ir.expr import Expr, all_of, ceil_div, expr, maximum, minimum
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.ranges import bounds, is_bounded
from meshfold.ir.simplify import constant_of
from meshfold.support.mlir_syntax import AffineMap, Constant, Type

MAX_LISTED = 64
_MATHS = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "floor", "ceil")
_LINALG = ("add", "sub", "mul", "div", "max", "min", "abs", "select", "copy")
NAMED = {
    **arith.PLAIN,
    **arith.ON_UNSIGNED,
    **{f"math.{name}": name for name in _MATHS},
    **{"math.absf": "abs", "math.absi": "abs", "math.powf": "pow"},
    **{f"linalg.{name}": name for name in (*_LINALG, *_MATHS) if name not in ("exp2", "log2")},
    **{"linalg.negf": "neg", "linalg.reciprocal": "recip", "linalg.powf": "pow"},
}
"""The function of `tile.map` that each operation is."""
_PREDICATES = {
    "arith.cmpi": {"eq": "eq", "ne": "ne"} | {sign + name: name for sign in "su" for name in ("lt", "le", "gt", "ge")},
    "arith.cmpf": {"une": "ne"} | {f"o{name}": name for name in ("eq", "lt", "le", "gt", "ge")},
}
_OPPOSITES = {"ult": "oge", "ule": "ogt", "ugt": "ole", "uge": "olt", "ueq": "one", "uno": "ord"}
"""Each of these predicates of `arith.cmpf` holds for NaN, and so is the negation of one that does not."""
_ON_FLOATS = {"div", "pow", "recip", "fmax", "fmin", *_MATHS}
_ON_INTEGERS = {"and", "or", "xor", "quotient"}
_NOT_ON_TRUTHS = {"add", "sub", "neg", "lt", "le", "max", "min"}
"""An i1 wraps, and as a signed number true is -1."""


def apply(ask: Asking, function: str, operands: Sequence[tuple[Element, DType]], dtype: DType) -> Element:
    elements, extents = [element for element, _ in operands], ask.drafting.draft.extents
    indices = [element for element in elements if isinstance(element, Expr)]
    if len(indices) == len(elements):
        found = on_indices(function, indices, dtype, extents)
        if found is not None and not overflows(found, dtype, extents):
            return found
    keep, *choices = elements
    if function == "select" and isinstance(keep, Expr):
        if keep.is_const:
            return choices[0] if keep.const else choices[1]
        fill = constant_of(choices[1]) if isinstance(choices[1], SSAValue) else None
        if fill is not None and not keep.lookups:
            refuse_missing(ask.site.op, keep)
            return ask.made(tile.MaskOp(ask.as_data(choices[0], dtype), keep, fill))
    return ask.made(tile.MapOp(function, [ask.as_data(*operand) for operand in operands], dtype))


def select(ask: Asking, condition: Element, chosen: Element, other: Element, dtype: DType) -> Element:
    return apply(ask, "select", [(condition, boolean), (chosen, dtype), (other, dtype)], dtype)


def mapped(
    lifter: Lifter, op: Op, function: str, operands: Sequence[Tensor], dtype: DType, unsigned: bool = False
) -> Tensor:
    if len(operands) != FUNCTIONS[function].arity:
        raise op.error(f"{op.name} takes {FUNCTIONS[function].arity} operands, not {len(operands)}.")
    if not _is_well_typed(function, operands, dtype, unsigned):
        raise op.error(f"{op.name} cannot make {dtype} of {' and '.join(map(str, operands))}.")

    def recipe(index: Index, ask: Asking) -> Element:
        elements = [(ask.element(x, index[: len(x.shape)]), x.dtype) for x in operands]
        if unsigned and not all(_is_natural(*element, ask) for element in elements):
            raise _may_be_negative(op)
        return apply(ask, function, elements, dtype)

    return lifter.tensor(operands[-1].shape, dtype, recipe)


def _is_well_typed(function: str, operands: Sequence[Tensor], dtype: DType, unsigned: bool) -> bool:
    conditions, values = (operands[:1], operands[1:]) if function == "select" else ([], operands)
    shape, given = values[0].shape, values[0].dtype
    if any((each.shape, each.dtype) != (shape, given) for each in values):
        return False
    if any(each.dtype is not boolean or each.shape not in ((), shape) for each in conditions):
        return False
    if dtype is not given and function != "copy" and not FUNCTIONS[function].gives_truth:
        return False
    if given is boolean and function in _NOT_ON_TRUTHS and not unsigned:
        return False
    return function not in (_ON_INTEGERS if dtype.is_float else _ON_FLOATS)


def _is_natural(element: Element, dtype: DType, ask: Asking) -> bool:
    if isinstance(element, Expr) and not is_bounded(element, ask.drafting.draft.extents):
        refuse_missing(ask.site.op, element)
    return dtype is boolean or (isinstance(element, Expr) and bounds(element, ask.drafting.draft.extents)[0] >= 0)


def _may_be_negative(op: Op) -> Error:
    return op.error(f"{op.name} is supported only for values that plainly are not negative. Use its signed form.")


def checked(op: Op, result: Tensor, kind: Type | None = None) -> Tensor:
    """`result`, if it has the type that the operation declares."""
    kind = kind or op.types[-1]
    if (shape_of(kind, op), dtype_of(kind, op)) != (result.shape, result.dtype):
        raise op.error(f"{op.name} gives {result} here, but is declared to give {kind}.")
    return result


def _function(lifter: Lifter, op: Op) -> list[Tensor]:
    operands, dtype = lifter.operands(op), dtype_of(op.types[0], op)
    result = mapped(lifter, op, NAMED[op.name], operands, dtype, op.name in arith.ON_UNSIGNED)
    if op.name in ("arith.extsi", "arith.sitofp", "arith.index_cast") and operands[0].dtype is boolean:
        result = mapped(lifter, op, "neg", [result], dtype)  # As a signed number, true is -1.
    if op.name == "arith.trunci" and dtype is boolean:
        raise op.error("arith.trunci to i1 is not supported. Compare instead.")
    return [checked(op, result)]


def _compare(lifter: Lifter, op: Op) -> list[Tensor]:
    predicate, plain = op.settings["predicate"], _PREDICATES[op.name]
    known = [*plain, "one", "ord", *_OPPOSITES] if op.name == "arith.cmpf" else list(plain)
    if predicate not in known:
        raise op.error(f"{op.name}'s predicate {predicate} is not supported. Use {', '.join(known)}.")
    operands = lifter.operands(op)

    def holds(predicate: str) -> Tensor:
        if predicate in plain:
            comparison = arith.COMPARISONS[plain[predicate]]
            is_unsigned = op.name == "arith.cmpi" and predicate[0] == "u"
            return mapped(lifter, op, comparison.function, comparison.in_order(operands), boolean, is_unsigned)
        if predicate in _OPPOSITES:
            opposite = holds(_OPPOSITES[predicate])
            true = constant(lifter, 1, boolean).spread(opposite.shape)
            return mapped(lifter, op, "xor", [opposite, true], boolean)
        return mapped(lifter, op, "or", [holds("olt"), holds("ogt" if predicate == "one" else "oge")], boolean)

    return [holds(predicate)]


def _of_indices(lifter: Lifter, op: Op, dtype: DType, function: Callable[..., Expr]) -> Tensor:
    """A scalar that only index arithmetic can compute."""
    operands = lifter.operands(op)
    return lifter.tensor((), dtype, lambda index, ask: function(*map(ask.index, operands, op.operands)))


def _rounding_division(lifter: Lifter, op: Op) -> list[Tensor]:
    operands, dtype = lifter.operands(op, 2), dtype_of(op.types[0], op)

    def recipe(index: Index, ask: Asking) -> Expr:
        dividend, divisor = map(ask.index, operands, op.operands)
        refuse_missing(op, divisor)
        if not divisor.is_const or divisor.const <= 0:
            raise op.error(f"{op.name}'s divisor must be a positive constant, not {divisor}.")
        if op.name == "arith.ceildivui" and not _is_natural(dividend, dtype, ask):
            raise _may_be_negative(op)
        return dividend // divisor if op.name == "arith.floordivsi" else ceil_div(dividend, divisor)

    return [lifter.tensor((), dtype, recipe)]


def _fma(lifter: Lifter, op: Op) -> list[Tensor]:
    a, b, c = lifter.operands(op, 3)
    return [checked(op, mapped(lifter, op, "add", [mapped(lifter, op, "mul", [a, b], c.dtype), c], c.dtype))]


def constant(lifter: Lifter, number: float, dtype: DType) -> Tensor:
    if dtype.is_float:
        return lifter.tensor((), dtype, lambda index, ask: ask.made(tile.ConstantOp(float(number), dtype)))
    if dtype is boolean:
        return lifter.scalar(expr(int(number) % 2), dtype)
    half = 1 << (dtype.bits - 1)  # MLIR's integers have no sign, so 255 is an i8 too.
    return lifter.scalar(expr((int(number) + half) % (2 * half) - half), dtype)


def _constant(lifter: Lifter, op: Op) -> list[Tensor]:
    value = op.settings["value"]
    if isinstance(value, int | float):
        value = Constant(value, Type({bool: "i1", int: "i64", float: "f64"}[type(value)]))
    if not isinstance(value, Constant):
        raise op.error("arith.constant needs a number and its type.")
    shape, dtype = shape_of(value.type, op), dtype_of(value.type, op)
    if not isinstance(value.value, tuple):
        return [constant(lifter, value.value, dtype).spread(shape)]
    numbers = np.array(value.value, object)
    if numbers.shape != shape or numbers.size > MAX_LISTED or any(isinstance(each, tuple) for each in numbers.flat):
        raise op.error(f"a constant must list all of {value.type}, and at most {MAX_LISTED} elements.")
    return [listed(lifter, [constant(lifter, number, dtype) for number in numbers.flat], shape, dtype)]


def listed(lifter: Lifter, scalars: Sequence[Tensor], shape: tuple[int, ...], dtype: DType) -> Tensor:
    """The tensor that has these elements, in row-major order."""
    choices = list(zip(np.ndindex(shape), scalars, strict=True))

    def recipe(index: Index, ask: Asking) -> Element:
        found = ask.element(choices[0][1], ())
        for at, choice in choices[1:]:
            is_there = all_of(position.equals(wanted) for position, wanted in zip(index, at, strict=True))
            found = select(ask, is_there, ask.element(choice, ()), found, dtype)
        return found

    return lifter.tensor(shape, dtype, recipe)


def _bitcast(lifter: Lifter, op: Op) -> list[Tensor]:
    (source,) = lifter.operands(op, 1)
    dtype = dtype_of(op.types[0], op)
    is_alike = not source.dtype.is_float and source.dtype.bits == dtype.bits
    bits = lifter.index(op.operands[0]) if is_alike else None
    if bits is None or not bits.is_const:
        raise op.error("arith.bitcast is supported only from a constant integer of the same width.")
    return [constant(lifter, np.array(bits.const, source.dtype.numpy).view(dtype.numpy).item(), dtype)]


def _affine(lifter: Lifter, op: Op) -> list[Tensor]:
    function = op.setting("map", AffineMap)
    extreme = maximum if op.name == "affine.max" else minimum  # That of `affine.apply`'s one result is itself.
    lifter.operands(op, len(function.dims + function.symbols))
    if not function.results or (op.name == "affine.apply" and function.results[1:]):
        raise op.error(f"{op.name}'s map has {len(function.results)} results.")
    return [_of_indices(lifter, op, i64, lambda *operands: extreme(*function(*operands)))]


HANDLERS: dict[str, Handler] = {
    **{name: _function for name in NAMED if not name.startswith("linalg.")},
    **dict.fromkeys(_PREDICATES, _compare),
    **dict.fromkeys(("arith.floordivsi", "arith.ceildivsi", "arith.ceildivui"), _rounding_division),
    **dict.fromkeys(("affine.apply", "affine.min", "affine.max"), _affine),
    "arith.constant": _constant,
    "arith.bitcast": _bitcast,
    "math.fma": _fma,
}
