"""Integers as index expressions, and as data: each form from the other."""

import operator
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
from xdsl.ir import SSAValue

from meshfold.dtypes import DType, boolean, i64
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import FALSE, TRUE, Call, Expr, expr, linear, lookup, maximum, minimum, select, var
from meshfold.ir.lengths import Size
from meshfold.ir.ranges import Extents, bounds, is_bounded, simplify
from meshfold.ir.storage import flat_offset

Emit = Callable[[tile.ValueOp], object]

TESTS = ("neg", "zero", "and", "or")
"""The operations of an expression that are worth 0 or 1."""


def is_condition(value: Expr) -> bool:
    return value.call.op in TESTS if value.call else value in (TRUE, FALSE)


def truth_of(value: Expr) -> Expr:
    """1 where it is not 0. Conditions are joined bit by bit, so no other number may stand for one."""
    return value if is_condition(value) else ~value.equals(0)


def _quotient(a: Expr, b: Expr) -> Expr:
    """Rounds toward zero, as C does. The dividend, which may be long, stands in it only twice."""
    size = maximum(b, -b)
    return (a + (a < 0) * (size - 1)) // size * (1 - (b < 0) * 2)


def _remainder(a: Expr, b: Expr) -> Expr:
    magnitude = maximum(a, -a) % maximum(b, -b)
    return select(a < 0, -magnitude, magnitude)


def _differs(a: Expr, b: Expr) -> Expr:
    return truth_of(a) if b == FALSE else ~a.equals(b)


def _exactly_one(a: Expr, b: Expr) -> Expr:
    if b.is_const:
        return ~a if b.const else a
    return ~a.equals(b)


def _choice(condition: Expr, a: Expr, b: Expr) -> Expr:
    return truth_of(condition) if (a, b) == (TRUE, FALSE) else select(condition, a, b)


_ON_INTEGERS: dict[str, Callable[..., Expr]] = {
    "copy": lambda a: a,
    "neg": operator.neg,
    "abs": lambda a: maximum(a, -a),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "quotient": _quotient,
    "remainder": _remainder,
    "min": minimum,
    "max": maximum,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Expr.equals,
    "ne": _differs,
    "select": _choice,
}
_ON_CONDITIONS: dict[str, Callable[..., Expr]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": _exactly_one,
}
_MOST_BITS = 12
"""That are worked out one by one. Each is a term of the expression."""


def on_indices(function: str, operands: list[Expr], dtype: DType, extents: Extents) -> Expr | None:
    """One of `tile.map`'s functions as an expression, which does not wrap round. None if it is not one."""
    if dtype.is_float:
        return None
    found: Expr | None = None
    if function == "copy" and dtype is boolean:
        found = truth_of(*operands)
    elif function in _ON_CONDITIONS:
        found = _ON_CONDITIONS[function](*operands) if dtype is boolean else _bitwise(function, operands, extents)
    elif function in _ON_INTEGERS:
        found = _ON_INTEGERS[function](*operands)
    return None if found is None else simplify(found, extents)


def _bitwise(function: str, operands: list[Expr], extents: Extents) -> Expr | None:
    a, b = sorted(operands, key=lambda operand: operand.is_const)
    if a.is_const:
        return expr(getattr(operator, f"__{function}__")(a.const, b.const))
    if function == "and" and b.is_const and _is_power_of_two(b.const + 1):  # All the low bits.
        return a % (b.const + 1)
    common = _common_bits(a, b, extents)
    if common is None:
        return None
    return {"and": common, "or": a + b - common, "xor": a + b - common * 2}[function]


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number.bit_count() == 1


def _common_bits(a: Expr, b: Expr, extents: Extents) -> Expr | None:
    """`a & b`, if `b` is all the high bits, or either is small."""
    if b.is_const and _is_power_of_two(-b.const):
        return a - a % -b.const
    spans = [bounds(each, extents) for each in (a, b)]
    widths = [high.bit_length() for low, high in spans if low >= 0]
    if not widths or min(widths) > _MOST_BITS:
        return None
    bits = (1 << place for place in range(min(widths)))
    return sum(((a // bit % 2) * (b // bit % 2) * bit for bit in bits), expr(0))


def overflows(value: Expr, dtype: DType, extents: Extents) -> bool:
    """What is looked up is taken not to."""
    is_known = is_bounded(value, extents) or (not value.lookups and value.variables <= extents.keys())
    return dtype is not boolean and is_known and not _is_in_range(value, dtype, extents)


def _is_in_range(value: Expr, dtype: DType, extents: Extents) -> bool:
    low, high = bounds(value, extents)
    limits = np.iinfo(dtype.numpy)
    return limits.min <= low and high <= limits.max


def _wrapped(value: Expr, dtype: DType) -> Expr:
    """As the type wraps round. Expressions are themselves evaluated in 64 bits."""
    if dtype in (boolean, i64):
        return value
    least = np.iinfo(dtype.numpy).min
    return (value - least) % (1 << dtype.bits) + least


def as_index(
    root: SSAValue,
    shapes: Mapping[str, tuple[Size, ...]],
    extents: Extents,
    origins: Mapping[SSAValue, Expr] | None = None,
    magnitudes: Mapping[str, int] | None = None,
    otherwise: Callable[[SSAValue], Expr | None] = lambda _: None,
) -> Expr | None:
    """Integer data as an expression, in which loads are lookups. None if it comes of floats or of reductions.

    A scaled lookup is wrapped to its type only where more than addition follows: as an address, one that
    overflowed is refused for lying outside its tensor.

    `origins` has the expressions that `as_data` made values of. Working one out again would give a far longer one.
    If `magnitudes` are given, only those tensors are tables. What fits its type with such entries is not wrapped.
    `otherwise` is asked for the first integers that are no expression.
    """

    @cache
    def convert(value: SSAValue) -> Expr | None:
        dtype, op = tile.dtype_of(value), value.owner
        if dtype.is_float:
            return None
        if origins and value in origins:
            return origins[value]
        found = by_operation(op, dtype)
        return otherwise(value) if found is None else found

    def by_operation(op: object, dtype: DType) -> Expr | None:
        match op:
            case tile.ConstantOp():
                return expr(int(op.value.data))
            case tile.IndexOp():
                return op.index.data
            case tile.LoadOp() if magnitudes is None or op.access.data.tensor in magnitudes:
                return _looked_up(op.access.data, shapes.get(op.access.data.tensor, (1,)))
            case tile.MaskOp():
                kept = convert(op.value)
                return None if kept is None else select(op.keep.data, kept, int(op.fill.data))
            case tile.MapOp():
                return by_function(op, dtype)
        return None

    def by_function(op: tile.MapOp, dtype: DType) -> Expr | None:
        # Sums and products come out the same whether their operands wrap or only their result does.
        is_narrow = dtype.bits < 32
        may_wrap_later = op.function.data in ("add", "sub", "mul", "neg") and not is_narrow
        operands = [convert(each) if may_wrap_later else in_its_type(each) for each in op.arguments]
        known = [operand for operand in operands if operand is not None]
        found = on_indices(op.function.data, known, dtype, extents) if len(known) == len(operands) else None
        if found is None:
            return None
        return _wrapped(found, dtype) if is_narrow or overflows(found, dtype, extents) else found

    def in_its_type(value: SSAValue) -> Expr | None:
        found, dtype = convert(value), tile.dtype_of(value)
        if found is None or is_bounded(found, extents) or _fits(found, dtype, extents, magnitudes):
            return found
        return _wrapped(found, dtype) if _scales_a_lookup(found) else found

    return convert(root)


def _scales_a_lookup(value: Expr) -> bool:
    scaled = (atom for atom, k in value.terms if isinstance(atom, Call) and (abs(k) > 1 or atom.op == "*"))
    return any(linear([(atom, 1)]).lookups for atom in scaled)


def _fits(value: Expr, dtype: DType, extents: Extents, magnitudes: Mapping[str, int] | None) -> bool:
    """Whether it stays within its type for any entries of those magnitudes."""
    if magnitudes is None or dtype is boolean:
        return False
    ranges: dict[str, int] = {}

    def any_entry(table: str, _: Expr) -> Expr:
        name = f"entry.{len(ranges)}"
        ranges[name] = 2 * magnitudes[table] + 1
        return var(name) - magnitudes[table]

    anywhere = value.with_lookups(any_entry)
    return _is_in_range(anywhere, dtype, {**extents, **ranges})


def _looked_up(access: Access, shape: tuple[Size, ...]) -> Expr:
    return select(access.valid, lookup(access.tensor, flat_offset(access.index, shape)), int(access.fill))


def as_data(index: Expr, dtype: DType, tables: Mapping[str, DType], emit: Emit) -> SSAValue:
    """An expression as a value, in which each lookup is a load from the flat table."""

    def made(op: tile.ValueOp) -> SSAValue:
        emit(op)
        return op.result

    def apply(function: str, *values: SSAValue, kind: DType = i64) -> SSAValue:
        return made(tile.MapOp(function, values, kind))

    @cache
    def convert(value: Expr, kind: DType = i64) -> SSAValue:
        if not value.lookups:
            return made(tile.ConstantOp(value.const, kind) if value.is_const else tile.IndexOp(value, kind))
        plain = linear([term for term in value.terms if not linear([term]).lookups], value.const)
        total = convert(plain)
        for atom, k in (value - plain).terms:
            assert isinstance(atom, Call)
            total = apply("add", total, apply("mul", called(atom), convert(expr(k))))
        return apply("copy", total, kind=kind)

    @cache
    def called(call: Call) -> SSAValue:
        if call.table:
            return made(tile.LoadOp(Access(call.table, call.args), tables[call.table]))
        args = [convert(arg) for arg in call.args]
        if call.op in ("neg", "zero"):
            return apply("lt" if call.op == "neg" else "eq", args[0], convert(expr(0)), kind=boolean)
        if call.op == "select":
            return apply("select", apply("copy", args[0], kind=boolean), *args[1:])
        if call.op in ("//", "%"):  # These round down, and `tile.map`'s round toward zero.
            rest = apply("remainder", apply("add", apply("remainder", *args), args[1]), args[1])
            return rest if call.op == "%" else apply("quotient", apply("sub", args[0], rest), args[1])
        return apply({"*": "mul"}.get(call.op, call.op), *args)

    return convert(index, dtype)
