"""Index expressions as LLVM integers: scalars, or vectors where they vary from lane to lane."""

from collections.abc import Mapping
from typing import NamedTuple

from meshfold.backends.cpu.code import BIT, I32, I64, Code, Value, constant, lanes, vector
from meshfold.backends.cpu.numbers import STORED, convert, decode, load_alignment
from meshfold.dtypes import Tensor
from meshfold.ir.expr import OUTSIDE, Atom, Call, Expr, linear, product
from meshfold.ir.ranges import Extents, bounds

_NARROW = 1 << 30
"""Half of what 32 bits hold, as a strip's spare lanes count on past its axis."""
_TESTS = {"neg": "<", "zero": "=="}


class Table(NamedTuple):
    """A tensor that expressions look up. Among the values, its name has `@` before it."""

    base: Value
    tensor: Tensor


class Indices:
    """Evaluates expressions at one position. With `axis`, at `width` positions along it from there."""

    def __init__(
        self, code: Code, values: Mapping[str, Value], ranges: Extents, axis: str = "", width: int = 0
    ) -> None:
        self.code, self.values, self.ranges, self.axis, self.width = code, values, ranges, axis, width

    def scalar(self, value: Expr) -> Value:
        return self._sum(value, I64)

    def lanes(self, value: Expr) -> Value:
        """Lanes of 32 bits where those are enough, as vector units have little arithmetic on 64."""
        return self._sum(value, vector(I32 if self._is_narrow(value) else I64, self.width))

    def test(self, condition: Expr) -> Value:
        """One bit, or with `axis` one for each lane."""
        bit = self._test(condition)
        return self.code.splat(bit, self.width) if self.axis and bit.type == BIT else bit

    def _test(self, condition: Expr) -> Value:
        call = condition.call
        if call and call.op in ("and", "or"):
            sides = map(self.test if self.axis in condition.variables else self._test, call.args)
            return (self.code.and_ if call.op == "and" else self.code.or_)(*sides)
        tested, relation = (call.args[0], _TESTS[call.op]) if call and call.op in _TESTS else (condition, "!=")
        value = self.lanes(tested) if self.axis in tested.variables else self.scalar(tested)
        return self.code.compare(value, relation, 0)

    def _is_narrow(self, value: Expr) -> bool:
        within = (arg for atom, _ in value.terms if isinstance(atom, Call) for arg in atom.args)
        return (
            not value.lookups
            and max(map(abs, bounds(value, self.ranges))) < _NARROW
            and all(map(self._is_narrow, within))
        )

    def _sum(self, value: Expr, kind: Value) -> Value:
        code = self.code
        if kind == I64 or value.is_const:
            varying, total = value.terms, constant(kind, value.const)
        else:
            varying = tuple(term for term in value.terms if self.axis in linear([term]).variables)
            total = self._spread(self.scalar(value - linear(varying)), kind)
        flags = [] if value.lookups else ["nsw"]
        for atom, factor in varying:
            term = self._atom(atom, kind)
            if factor != 1:
                term = code.mul(term, constant(kind, factor), flags=flags)
            total = code.add(term, total, flags=flags)
        return total

    def _spread(self, scalar: Value, kind: Value) -> Value:
        return self.code.splat(self.code.trunc(scalar, kind.element), self.width)

    def _atom(self, atom: Atom, kind: Value) -> Value:
        code = self.code
        if isinstance(atom, str):
            if kind == I64:
                return self.values[atom]
            return code.add(self._spread(self.values[atom], kind), lanes(range(self.width), kind.element))
        if atom.dim:
            return self.values[atom.op]
        if atom.table:
            return self._look_up(self.values[atom.op], self._sum(atom.args[0], kind))
        if atom.op in ("and", "or", *_TESTS):
            return code.zext(self._as(kind).test(linear([(atom, 1)])), kind)
        if atom.op == "select":
            return code.select(self._as(kind).test(atom.args[0]), *(self._sum(arg, kind) for arg in atom.args[1:]))
        left, right = (self._sum(arg, kind) for arg in atom.args)
        match atom.op:
            case "*":
                return code.mul(left, right)
            case "<<":
                return code.shl(left, right)
            case "min" | "max":
                return code.intrinsic(f"s{atom.op}", left, right)
        assert atom.op in ("//", "%"), atom.op
        if bounds(atom.args[0], self.ranges)[0] >= 0 and atom.args[1].is_const and atom.args[1].const > 0:
            return (code.udiv if atom.op == "//" else code.urem)(left, right)
        quotient, remainder = truncating_divide(code, left, right)
        rounded_up = code.and_(code.compare(remainder, "!=", 0), code.compare(code.xor(remainder, right), "<", 0))
        if atom.op == "//":
            return code.sub(quotient, code.zext(rounded_up, kind))
        return code.select(rounded_up, code.add(remainder, right), remainder)

    def _look_up(self, table: Table, offset: Value) -> Value:
        code, dtype = self.code, table.tensor.dtype
        inside = code.icmp_unsigned("<", offset, self._sum(product(table.tensor.sizes), offset.type))
        safe = code.select(inside, offset, constant(offset.type, 0))
        if offset.type == I64:
            place = code.at(table.base, safe, STORED[dtype])
            found = code.load(place, typ=STORED[dtype], align=load_alignment(code, dtype))
        else:
            found = code.gather(table.base, safe, STORED[dtype], dtype.bits // 8)
        return code.select(inside, convert(code, decode(code, found, dtype), I64), constant(offset.type, OUTSIDE))

    def _as(self, kind: Value) -> "Indices":
        return Indices(self.code, self.values, self.ranges) if kind == I64 else self


def truncating_divide(code: Code, left: Value, right: Value) -> tuple[Value, Value]:
    """The quotient and the remainder. Neither traps, and both are 0 if `right` is."""
    trivial = code.or_(code.compare(right, "==", 0), code.compare(right, "==", -1))
    divisor = code.select(trivial, constant(right.type, 1), right)
    return code.select(trivial, code.mul(left, right), code.sdiv(left, divisor)), code.srem(left, divisor)
