"""Integer expressions over named variables: indices, predicates, loop bounds and costs.

An expression is kept as a sum of multiples of atoms, so equal affine forms compare equal. Predicates
are expressions worth 0 or 1. The text form is Python's syntax.

A lookup, `ids[offset]`, is an element of a *table*: a tensor of integers, in row-major order, that the
kernel does not write. To evaluate one, give the flattened table under the name `@ids`.

`dim('tokens', 4096)` is a length that each call chooses, from 1 to that maximum. It is no variable: it evaluates to
its maximum until `with_dims` puts a number in its place.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from meshfold.support.forking import cached_property


@dataclass(frozen=True, eq=False)
class Call:
    """An operation that is not affine. `neg` and `zero` test their argument against 0.

    One call often stands in many places of an expression. Every walk remembers the calls that it has seen, as it
    would otherwise take time exponential in the depth.
    """

    op: str
    args: tuple[Expr, ...]

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self.text == other.text

    @cached_property
    def text(self) -> str:
        return _call_text(self)

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*(arg.variables for arg in self.args))

    @property
    def table(self) -> str:
        """The tensor, if this is a lookup."""
        return self.op[1:] if self.op[0] == "@" else ""

    @property
    def dim(self) -> str:
        """The name, if this is a length chosen at run time."""
        return self.op[1:] if self.op[0] == "#" else ""

    @property
    def divisor(self) -> int:
        """If this is a quotient or a remainder by a positive constant, that constant. Otherwise 0."""
        if self.op not in ("//", "%") or not self.args[1].is_const:
            return 0
        return max(self.args[1].const, 0)


OUTSIDE = 1 << 40
"""What a lookup past its table gives. It is outside every tensor, so using it as an index is an error."""


Atom: TypeAlias = "str | Call"
ExprLike: TypeAlias = "Expr | Symbolic | int"

_ON_INTS: dict[str, Callable[..., int]] = {
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "<<": operator.lshift,
    "min": min,
    "max": max,
    "neg": lambda a: int(a < 0),
    "zero": lambda a: int(a == 0),
    "and": operator.and_,
    "or": operator.or_,
    "select": lambda condition, a, b: a if condition else b,
}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **_ON_INTS,
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": lambda a: np.less(a, 0).astype(np.int64),
    "zero": lambda a: np.equal(a, 0).astype(np.int64),
    "select": np.where,
}


@dataclass(frozen=True, repr=False)
class Expr:
    terms: tuple[tuple[Atom, int], ...] = ()
    """Each atom with its factor, in the order of their text."""
    const: int = 0

    @staticmethod
    def of(atom: Atom, factor: int = 1) -> Expr:
        """One term of another expression."""
        return Expr(((atom, factor),))

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of '{self}' is not known until the kernel runs")

    def __add__(self, other: ExprLike) -> Expr:
        other = expr(other)
        if not other.terms:
            return Expr(self.terms, self.const + other.const)
        return linear([*self.terms, *other.terms], self.const + other.const)

    def __mul__(self, other: ExprLike) -> Expr:
        other = expr(other)
        if self.terms and other.terms:
            return _call("*", self, other)
        scaled, factor = (self, other.const) if self.terms else (other, self.const)
        if factor == 0:
            return ZERO
        return Expr(tuple((atom, k * factor) for atom, k in scaled.terms), scaled.const * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: ExprLike) -> Expr:
        return self + -expr(other)

    def __rsub__(self, other: ExprLike) -> Expr:
        return -self + other

    def __floordiv__(self, other: ExprLike) -> Expr:
        divisor = expr(other)
        if divisor.terms or divisor.const <= 0:
            return _call("//", self, divisor)
        whole, rest = self.divided(divisor.const)
        return whole + _call("//", rest, divisor)

    def __mod__(self, other: ExprLike) -> Expr:
        divisor = expr(other)
        if divisor.terms or divisor.const <= 0:
            return _call("%", self, divisor)
        return _call("%", self.divided(divisor.const)[1], divisor)

    def __lt__(self, other: ExprLike) -> Expr:
        return _call("neg", self - other)

    def __le__(self, other: ExprLike) -> Expr:
        return self < expr(other) + 1

    def __gt__(self, other: ExprLike) -> Expr:
        return expr(other) < self

    def __ge__(self, other: ExprLike) -> Expr:
        return expr(other) <= self

    def equals(self, other: ExprLike) -> Expr:
        difference = self - other
        if difference.terms and difference.terms[0][1] < 0:  # So that a == b and b == a are one expression.
            difference = -difference
        return _call("zero", difference)

    def __and__(self, other: Expr) -> Expr:
        return all_of([self, other])

    def __or__(self, other: Expr) -> Expr:
        if TRUE in (self, other):
            return TRUE
        if self in (FALSE, other):
            return other
        return self if other == FALSE else _call("or", self, other)

    def __invert__(self) -> Expr:
        excess = self.excess
        return self.equals(0) if excess is None else excess >= 0

    def divided(self, divisor: int) -> tuple[Expr, Expr]:
        """`whole` and `rest`, with `self == whole * divisor + rest`, taking out exact multiples only."""
        whole = tuple((atom, k // divisor) for atom, k in self.terms if k % divisor == 0)
        rest = tuple((atom, k) for atom, k in self.terms if k % divisor)
        return Expr(whole, self.const // divisor), Expr(rest, self.const % divisor)

    @property
    def is_const(self) -> bool:
        return not self.terms

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, str) for atom, _ in self.terms)

    @property
    def call(self) -> Call | None:
        """The operation, if this expression is exactly one."""
        match self.terms, self.const:
            case ((Call() as only, 1),), 0:
                return only
        return None

    @property
    def excess(self) -> Expr | None:
        """If this is exactly one inequality: what is negative just where it holds."""
        call = self.call
        return call.args[0] if call and call.op == "neg" else None

    @property
    def calls(self) -> list[Call]:
        """Those among its terms, without the ones within them."""
        return [atom for atom, _ in self.terms if isinstance(atom, Call)]

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*(variables_of(atom) for atom, _ in self.terms))

    @cached_property
    def operations(self) -> int:
        """How many calls it has when it is written out."""
        return sum(1 + sum(arg.operations for arg in call.args) for call in self.calls)

    @cached_property
    def lookups(self) -> tuple[Call, ...]:
        """Those within another come before it."""
        inner = [found for call in self.calls for arg in call.args for found in arg.lookups]
        own = [call for call in self.calls if call.table]
        return tuple(dict.fromkeys(inner + own))

    @property
    def tables(self) -> frozenset[str]:
        return frozenset(call.table for call in self.lookups)

    @property
    def looked_up_by(self) -> frozenset[str]:
        """The variables that its lookups depend on."""
        return frozenset().union(*(call.variables for call in self.lookups))

    def with_lookups(self, replacement: Callable[[str, Expr], Expr]) -> Expr:
        """The same with `replacement(table, offset)` in place of each lookup."""
        if not self.lookups:
            return self

        def rebuilt(call: Call) -> Expr:
            args = [arg.with_lookups(replacement) for arg in call.args]
            return replacement(call.table, *args) if call.table else apply(call.op, *args)

        return self.with_calls(rebuilt)

    @cached_property
    def dims(self) -> Mapping[str, int]:
        """The lengths that are chosen at run time, with their maxima."""
        found: dict[str, int] = {}
        for call in self.calls:
            if call.dim:
                found[call.dim] = call.args[0].const
            for arg in call.args:
                found |= arg.dims
        return found

    def with_dims(self, values: Mapping[str, ExprLike]) -> Expr:
        if self.dims.keys().isdisjoint(values):
            return self

        def rebuilt(call: Call) -> Expr:
            if call.dim in values:
                return expr(values[call.dim])
            return apply(call.op, *(arg.with_dims(values) for arg in call.args))

        return self.with_calls(rebuilt)

    def with_calls(self, rebuilt: Callable[[Call], Expr]) -> Expr:
        """The same with `rebuilt(call)` in place of each of its `calls`."""
        terms = ((var(atom) if isinstance(atom, str) else rebuilt(atom)) * k for atom, k in self.terms)
        return sum(terms, expr(self.const))

    def replaced(self, part: Expr, by: Expr) -> Expr:
        """`part` is a single call."""

        def rebuilt(call: Call) -> Expr:
            return by if call == part.call else apply(call.op, *(arg.replaced(part, by) for arg in call.args))

        return self.with_calls(rebuilt) if part.variables <= self.variables else self

    def coefficient(self, name: str) -> int:
        return next((k for atom, k in self.terms if atom == name), 0)

    def divisors(self, name: str) -> set[int]:
        """The positive constants by which anything that depends on a variable is divided."""
        found = set()
        for call in self.calls:
            if name in call.variables:
                found.add(call.divisor)
                found.update(*(arg.divisors(name) for arg in call.args))
        return found - {0}

    def conjuncts(self) -> list[Expr]:
        call = self.call
        if call and call.op == "and":
            return [part for arg in call.args for part in arg.conjuncts()]
        return [] if self == TRUE else [self]

    def substitute(self, values: Mapping[str, ExprLike]) -> Expr:
        return self._substitute(values, {})

    def _substitute(self, values: Mapping[str, ExprLike], seen: dict[Call, Expr]) -> Expr:
        if self.variables.isdisjoint(values):
            return self
        total = expr(self.const)
        for atom, k in self.terms:
            if isinstance(atom, str):
                total += expr(values.get(atom, var(atom))) * k
                continue
            if atom not in seen:
                seen[atom] = apply(atom.op, *(arg._substitute(values, seen) for arg in atom.args))
            total += seen[atom] * k
        return total

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value for variables given as NumPy arrays (or numbers), which broadcast."""
        return self._evaluate(values, _ON_ARRAYS, {})

    @staticmethod
    def evaluate_all(expressions: Iterable[Expr], values: Mapping[str, Any]) -> list[Any]:
        """What they have in common is computed once."""
        seen: dict[Call, Any] = {}
        return [each._evaluate(values, _ON_ARRAYS, seen) for each in expressions]

    def at(self, values: Mapping[str, int]) -> int:
        result: int = self._evaluate(values, _ON_INTS, {})
        return result

    def _evaluate(
        self, values: Mapping[str, Any], operations: Mapping[str, Callable[..., Any]], seen: dict[Call, Any]
    ) -> Any:
        total = self.const
        for atom, k in self.terms:
            if isinstance(atom, str):
                value = values[atom]
            elif atom.dim:
                value = atom.args[0].const
            else:
                value = seen.get(atom)
                if value is None:
                    args = [arg._evaluate(values, operations, seen) for arg in atom.args]
                    operation = operations.get(atom.op)
                    value = seen[atom] = operation(*args) if operation else _element(values[atom.op], *args)
            total = total + (value if k == 1 else value * k)
        return total

    @cached_property
    def _text(self) -> str:
        if call := self.call:
            return call.text
        parts = [(k, _atom_text(atom) + (f" * {abs(k)}" if abs(k) != 1 else "")) for atom, k in self.terms]
        if self.const or not parts:
            parts.append((self.const, str(abs(self.const))))
        added = " + ".join(text for k, text in parts if k >= 0)
        subtracted = [text for k, text in parts if k < 0]
        return " - ".join([added, *subtracted]) if added else "-" + " - ".join(subtracted)


ZERO = FALSE = Expr((), 0)
ONE = TRUE = Expr((), 1)


class Symbolic:
    """Something that stands for an expression wherever one is wanted."""

    expr: Expr


def expr(value: ExprLike) -> Expr:
    if isinstance(value, Expr):
        return value
    return value.expr if isinstance(value, Symbolic) else Expr((), operator.index(value))


def dim(name: str, maximum: int) -> Expr:
    return _call(f"#{name}", expr(maximum))


def var(name: str) -> Expr:
    return Expr.of(name)


def lookup(table: str, offset: ExprLike) -> Expr:
    return _call(f"@{table}", expr(offset))


def as_tables(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors of integers among these, as `evaluate` and `at` look for them."""
    return {f"@{name}": array.reshape(-1) for name, array in tensors.items() if array.dtype.kind in "iub"}


def _element(table: Any, offset: Any) -> Any:
    inside = (offset >= 0) & (offset < len(table))
    found = np.where(inside, table[offset * inside].astype(np.int64), OUTSIDE)
    return int(found) if isinstance(offset, int) else found


def variables_of(atom: Atom) -> frozenset[str]:
    if isinstance(atom, str):
        return frozenset([atom])
    return atom.variables


def linear(terms: Iterable[tuple[Atom, int]], const: int = 0) -> Expr:
    sums: dict[Atom, int] = {}
    for atom, k in terms:
        sums[atom] = sums.get(atom, 0) + k
    remaining = [(atom, k) for atom, k in sums.items() if k]
    remaining.sort(key=lambda term: _atom_text(term[0]))
    return Expr(tuple(remaining), const)


def minimum(*values: ExprLike) -> Expr:
    return reduce(lambda a, b: _extreme("min", a, b), map(expr, values))


def maximum(*values: ExprLike) -> Expr:
    return reduce(lambda a, b: _extreme("max", a, b), map(expr, values))


def ceil_div(value: ExprLike, divisor: ExprLike) -> Expr:
    return (expr(value) + divisor - 1) // divisor


def product(values: Iterable[ExprLike]) -> Expr:
    return math.prod(map(expr, values), start=ONE)


def all_of(predicates: Iterable[Expr]) -> Expr:
    parts = sorted({part for predicate in predicates for part in predicate.conjuncts()}, key=str)
    if FALSE in parts:
        return FALSE
    return reduce(lambda a, b: _call("and", a, b), parts) if parts else TRUE


def select(condition: Expr, if_true: ExprLike, if_false: ExprLike) -> Expr:
    if condition.is_const or expr(if_true) == expr(if_false):
        return expr(if_true if condition.const else if_false)
    return _call("select", condition, expr(if_true), expr(if_false))


def power_of_two(exponent: Expr) -> Expr:
    return _call("<<", ONE, exponent)


_BUILDERS: dict[str, Callable[..., Expr]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
    "zero": lambda value: value.equals(0),
    "and": operator.and_,
    "or": operator.or_,
    "select": select,
}


def apply(op: str, *args: Expr) -> Expr:
    """The expression for `Call(op, args)`, simplified as its operator would."""
    return _BUILDERS[op](*args) if op in _BUILDERS else _call(op, *args)


def _extreme(op: str, a: Expr, b: Expr) -> Expr:
    if a.terms == b.terms:
        return Expr(a.terms, _ON_INTS[op](a.const, b.const))
    return _call(op, a, b)


def _call(op: str, *args: Expr) -> Expr:
    if op in _ON_INTS and all(arg.is_const for arg in args):
        return expr(_ON_INTS[op](*(arg.const for arg in args)))
    return Expr.of(Call(op, args))


def _atom_text(atom: Atom) -> str:
    if isinstance(atom, str):
        return atom
    return atom.text if atom.table or atom.dim or atom.op in ("min", "max", "select") else f"({atom.text})"


def _call_text(call: Call) -> str:
    if call.table:
        return f"{call.table}[{call.args[0]}]"
    if call.dim:
        return f"dim({call.dim!r}, {call.args[0]})"
    if call.op in ("min", "max", "select"):
        return f"{call.op}({', '.join(map(str, call.args))})"
    if call.op in ("neg", "zero"):
        left, right = sides(call.args[0])
        return f"{left} {'<' if call.op == 'neg' else '=='} {right}"
    operands = (str(arg) if " " not in str(arg) else f"({arg})" for arg in call.args)
    return f" {call.op} ".join(operands)


def sides(difference: Expr) -> tuple[str, str]:
    """The two sides of a comparison whose difference is given, as text without minus signs."""
    left = Expr(tuple(term for term in difference.terms if term[1] > 0), max(difference.const, 0))
    first, second = (_atom_text(side.call) if side.call else str(side) for side in (left, left - difference))
    return first, second
