"""What follows for an expression from the ranges of its variables."""

from collections.abc import Mapping
from typing import TypeAlias

from meshfold.ir.expr import FALSE, OUTSIDE, Atom, Call, Expr, all_of, apply, expr, maximum, select, var

Extents: TypeAlias = Mapping[str, int]
"""Each variable runs from 0 up to, and not including, its extent."""

Box: TypeAlias = Mapping[str, tuple[Expr, Expr]]
"""The first and last value of some variables, themselves expressions."""

_Known: TypeAlias = dict[Atom, tuple[int, int]]

_UNBOUNDED_BITS = 62
_UNBOUNDED = 1 << _UNBOUNDED_BITS
"""Stands for infinity, as the bound of a lookup or of a variable that has no extent."""
_LARGEST_BOUND = 1 << 44
"""It is beyond any tensor, and `_UNBOUNDED` stays beyond it even when divided by a block's size."""


def bounds(value: Expr, extents: Extents) -> tuple[int, int]:
    """A least and a greatest value; exact for affine expressions."""
    return _bounds(value, extents, {})


def _bounds(value: Expr, extents: Extents, known: _Known) -> tuple[int, int]:
    low = high = value.const
    for atom, k in value.terms:
        if atom not in known:
            known[atom] = _atom_bounds(atom, extents, known)
        ends = [end * k for end in known[atom]]
        low, high = low + min(ends), high + max(ends)
    return low, high


def bounds_where(value: Expr, condition: Expr, extents: Extents) -> tuple[int, int]:
    """As `bounds`, narrowed by the parts of `condition` that compare `value` with a constant."""
    low, high = bounds(value, extents)
    for part in condition.conjuncts():
        if part.excess is not None:
            high = min(high, bounds(value - part.excess, extents)[1] - 1)
            low = max(low, bounds(value + part.excess, extents)[0] + 1)
    return low, high


def is_bounded(value: Expr, extents: Extents) -> bool:
    low, high = bounds(value, extents)
    return max(-low, high) < _LARGEST_BOUND


def _atom_bounds(atom: Atom, extents: Extents, known: _Known) -> tuple[int, int]:
    if isinstance(atom, str):
        return (0, extents[atom] - 1) if atom in extents else (-_UNBOUNDED, _UNBOUNDED)
    if atom.dim:
        return 1, atom.args[0].const
    spans = [_bounds(arg, extents, known) for arg in atom.args]
    (a_low, a_high), (b_low, b_high) = spans[0], spans[-1]
    match atom.op:
        case "*":
            corners = [a * b for a in (a_low, a_high) for b in (b_low, b_high)]
        case "//" if b_low > 0:
            corners = [a // b for a in (a_low, a_high) for b in (b_low, b_high)]
        case "//":
            corners = [-max(a_high, -a_low), max(a_high, -a_low)]
        case "%" if b_low > 0:
            corners = [0, min(a_high, b_high - 1) if a_low >= 0 else b_high - 1]
        case "<<" if 0 <= b_low <= b_high < _UNBOUNDED_BITS:
            corners = [a_low << b_low, a_high << b_high]
        case "min":
            corners = [min(a_low, b_low), min(a_high, b_high)]
        case "max":
            corners = [max(a_low, b_low), max(a_high, b_high)]
        case "select":
            corners = [*spans[1], *spans[2]]
        case "neg":
            corners = [int(a_high < 0), int(a_low < 0)]
        case "zero":
            corners = [int(a_low == a_high == 0), int(a_low <= 0 <= a_high)]
        case "and" | "or":
            corners = [0, 1]
        case _:
            corners = [-_UNBOUNDED, _UNBOUNDED]
    return min(corners), max(corners)


def simplify(value: Expr, extents: Extents) -> Expr:
    """An equal expression without the wraps, clamps and tests that the ranges make needless."""
    return _Simplifier(extents).simplify(value)


class _Simplifier:
    def __init__(self, extents: Extents) -> None:
        self.extents = extents
        self.known: _Known = {}
        self.simplified: dict[Atom, Expr] = {}

    def bounds(self, value: Expr) -> tuple[int, int]:
        return _bounds(value, self.extents, self.known)

    def simplify(self, value: Expr) -> Expr:
        total = expr(value.const)
        for atom, k in value.terms:
            if atom not in self.simplified:
                simple = var(atom) if isinstance(atom, str) else self._call(atom)
                low, high = self.bounds(simple)
                self.simplified[atom] = expr(low) if low == high else simple
            total += self.simplified[atom] * k
        return total

    def _call(self, call: Call) -> Expr:
        args = [self.simplify(arg) for arg in call.args]
        first, last = args[0], args[-1]
        if call.op in ("min", "max"):
            low, high = self.bounds(first - last)
            if high <= 0:
                return first if call.op == "min" else last
            if low >= 0:
                return last if call.op == "min" else first
        if call.op in ("//", "%") and last.is_const and last.const > 0:
            whole, rest = first.divided(last.const)
            low, high = (end // last.const for end in self.bounds(rest))
            if low == high:
                return whole + low if call.op == "//" else rest - last * low
        return apply(call.op, *args)


def rejoined(offset: Expr) -> Expr:
    """`x // d * d + x % d` is `x`."""
    for atom, factor in offset.terms:
        if isinstance(atom, Call) and atom.op == "%" and atom.args[1].is_const:
            whole, divisor = atom.args
            quotient = whole // divisor * divisor * factor
            if quotient.terms and set(quotient.terms) <= set(offset.terms):
                return rejoined(offset - quotient - Expr.of(atom, factor) + whole * factor)
    return offset


def greatest(value: Expr, box: Box) -> Expr | None:
    """An upper bound on `value` over the box, or None if it is not monotonic there."""
    total = expr(value.const)
    for atom, k in value.terms:
        end = _extreme(atom, box, upper=k > 0)
        if end is None:
            return None
        total += end * k
    return total


def at_worst(value: Expr, extents: Extents) -> Expr:
    """An upper bound that holds whatever is looked up. It still depends on the variables, where it can."""
    if not value.lookups:
        return value
    names = {call: f"lookup.{number}" for number, call in enumerate(value.lookups)}
    box = dict.fromkeys(names.values(), (expr(-OUTSIDE), expr(OUTSIDE)))

    def named(part: Expr) -> Expr:
        return part.with_calls(lambda call: var(names[call]) if call.table else apply(call.op, *map(named, call.args)))

    most = greatest(named(value), box)
    return expr(bounds(value, extents)[1]) if most is None else simplify(most, extents)


def _extreme(atom: Atom, box: Box, upper: bool) -> Expr | None:
    whole = Expr.of(atom)
    if whole.variables.isdisjoint(box):
        return whole
    if isinstance(atom, str):
        first, last = box[atom]
        return last if upper else first
    if atom.op in ("neg", "and", "select"):
        return _greatest_choice(atom, box) if upper else None
    rises_with_arguments = atom.op in ("min", "max") or (atom.op == "//" and atom.divisor)
    if not rises_with_arguments:
        return None
    sign = 1 if upper else -1
    ends = [greatest(arg * sign, box) for arg in atom.args]
    known = [end * sign for end in ends if end is not None]
    return apply(atom.op, *known) if len(known) == len(ends) else None


def _greatest_choice(call: Call, box: Box) -> Expr | None:
    """A condition is greatest if it may hold anywhere."""
    ends = [greatest(-arg if call.op == "neg" else arg, box) for arg in call.args]
    known = [end for end in ends if end is not None]
    if len(known) < len(ends):
        return None
    if call.op == "select":
        return select(known[0], maximum(*known[1:]), known[2])
    return -known[0] < 0 if call.op == "neg" else all_of(known)


def holds_throughout(condition: Expr, box: Box) -> Expr:
    """A predicate which implies that `condition` holds all over the box."""
    parts = []
    for part in condition.conjuncts():
        worst = None if part.excess is None else greatest(part.excess, box)
        parts.append(FALSE if worst is None else worst < 0)
    return all_of(parts)
