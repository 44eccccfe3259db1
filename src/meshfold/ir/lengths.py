"""Sizes that each call chooses: a `Dim`, and what arithmetic makes of it.

A Length is kept as a polynomial, so sizes that are equal for every call compare equal, and no others do. Sizes are
ordered only where their ranges decide it.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

from meshfold.errors import Error
from meshfold.ir.expr import ZERO, Atom, Call, Expr, ExprLike, Symbolic, dim, expr, minimum, product
from meshfold.ir.ranges import bounds, simplify

Size: TypeAlias = Any
"""An int or a Length."""
Lengths: TypeAlias = Mapping[str, int]
"""The value of each Dim in one call."""
_Polynomial: TypeAlias = Counter[tuple[Atom, ...]]
_LARGEST = 1 << 31
_DIM_TEXT = re.compile(r"""dim\(['"](.*?)['"], \d+\)""")


class Undecided(Error):
    """Something had to be known of a length before the call that chooses it."""


class Length(Symbolic):
    def __init__(self, value: Expr) -> None:
        self.expr = value
        self.min, self.max = bounds(value, {})

    def __repr__(self) -> str:
        return in_words(self.expr)

    def __hash__(self) -> int:
        return hash(self.expr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Length) and self.expr == other.expr

    def __add__(self, other: Size) -> Size:
        return self._like(self.expr + other) if _is_size(other) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return self._like(self.expr * other) if _is_size(other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return self._like(_floor(self, other)) if _is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return self._like(_floor(other, self)) if _is_size(other) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        if not _is_size(other):
            return NotImplemented
        return self._like(self.expr % other) if quotient(self, other) is None else 0

    def __rmod__(self, other: Size) -> Size:
        return self._like(expr(other) % self) if _is_size(other) else NotImplemented

    def __lt__(self, other: Size) -> bool:
        return self._decide(self.expr < other) if _is_size(other) else NotImplemented

    def __le__(self, other: Size) -> bool:
        return self._decide(self.expr <= other) if _is_size(other) else NotImplemented

    def __gt__(self, other: Size) -> bool:
        return self._decide(self.expr > other) if _is_size(other) else NotImplemented

    def __ge__(self, other: Size) -> bool:
        return self._decide(self.expr >= other) if _is_size(other) else NotImplemented

    def __index__(self) -> NoReturn:
        raise self._undecided(f"a fixed number is needed where the size is {self}")

    __int__ = __float__ = __index__

    def _like(self, value: Expr) -> Size:
        """The result of arithmetic on it."""
        return as_size(value)

    def _decide(self, test: Expr) -> bool:
        known = simplify(test, {})
        if not known.is_const:
            raise self._undecided(f"whether {in_words(test)} must be known")
        return bool(known.const)

    def _undecided(self, need: str) -> Error:
        return Undecided(f"{need}, and each call chooses {' and '.join(self.expr.dims)}. Give that size as a number.")


class Dim(Length):
    """A length that each call chooses, from 1 to `max`. It stands in the shape of an `mf.Tensor`."""

    def __init__(self, name: str, max: int) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable() or set(name) & set("'\"\\"):
            raise Error(f"a Dim is named {name!r}. Give it a plain name, as in mf.Dim('tokens', max=4096).")
        if not isinstance(max, Integral) or not 1 <= max <= _LARGEST:
            raise Error(f"the maximum of {name} is {max!r}. Give a whole number from 1 to {_LARGEST:,}.")
        super().__init__(dim(name, int(max)))
        self.name = name


def as_size(value: ExprLike) -> Size:
    """For an expression of lengths alone."""
    total = ZERO
    for atoms, k in _polynomial(expr(value)).items():
        total += product(map(Expr.of, atoms)) * k
    return Length(total) if total.terms else total.const


def capacity(size: Size) -> int:
    return size.max if isinstance(size, Length) else operator.index(size)


def varies(sizes: Iterable[Size]) -> bool:
    return any(isinstance(size, Length) for size in sizes)


def as_lengths(sizes: Iterable[Size]) -> tuple[Expr, ...]:
    """As the IR holds a shape beside its capacity: as nothing, if it is fixed."""
    given = tuple(sizes)
    return tuple(map(expr, given)) if varies(given) else ()


def as_sizes(shape: tuple[int, ...], lengths: tuple[Expr, ...]) -> tuple[Size, ...]:
    """The inverse of `as_lengths`."""
    return tuple(map(as_size, lengths)) or shape


def sizes_at(sizes: Iterable[Size], lengths: Mapping[str, ExprLike]) -> tuple[Size, ...]:
    return tuple(as_size(size.expr.with_dims(lengths)) if isinstance(size, Length) else size for size in sizes)


def dims_of(sizes: Iterable[ExprLike]) -> dict[str, int]:
    return {name: most for size in sizes for name, most in expr(size).dims.items()}


def least(one: Size, other: Size) -> Size:
    return as_size(simplify(minimum(one, other), {}))


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it is exact in every call. This is the long division of polynomials."""
    rest, terms = _polynomial(expr(dividend)), _polynomial(expr(divisor))
    if not terms:
        return None
    lead, found = max(terms, key=_degree), ZERO
    while rest:
        highest = max(rest, key=_degree)
        if not Counter(lead) <= Counter(highest) or rest[highest] % terms[lead]:
            return None
        other_atoms = (Counter(highest) - Counter(lead)).elements()
        found += product(map(Expr.of, other_atoms)) * (rest[highest] // terms[lead])
        rest = _polynomial(expr(dividend) - found * divisor)
    return as_size(found)


def in_words(value: Expr) -> str:
    """With each length by its bare name."""
    return _DIM_TEXT.sub(r"\1", str(value))


def _is_size(value: object) -> bool:
    return isinstance(value, Length | Integral)


def _floor(dividend: Size, divisor: Size) -> Expr:
    exact = quotient(dividend, divisor)
    return simplify(expr(dividend) // divisor, {}) if exact is None else expr(exact)


def _degree(atoms: tuple[Atom, ...]) -> tuple[int, list[str]]:
    return len(atoms), list(map(_text, atoms))


def _text(atom: Atom) -> str:
    return atom.text if isinstance(atom, Call) else atom


def _polynomial(value: Expr) -> _Polynomial:
    """The factor of each product of atoms."""
    total: _Polynomial = Counter({(): value.const})
    for atom, k in value.terms:
        if not (isinstance(atom, Call) and atom.op == "*"):
            total[atom,] += k
            continue
        left, right = map(_polynomial, atom.args)
        for ours, theirs in itertools.product(left, right):
            atoms = tuple(sorted((*ours, *theirs), key=_text))
            total[atoms] += k * left[ours] * right[theirs]
    return Counter({atoms: k for atoms, k in total.items() if k})
