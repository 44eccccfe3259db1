"""Affine expressions, maps and sets: how they are read, and their values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from meshfold.errors import unknown
from meshfold.support.mlir_syntax.tokens import Cursor, Token

MAX_AFFINE_OPERATIONS = 200
"""In one expression, as `evaluate` recurses along it."""

_AFFINE: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "ceildiv": lambda a, b: (a + b - 1) // b,
}


class AffineCall(NamedTuple):
    op: str
    left: AffineExpr
    right: AffineExpr


AffineExpr: TypeAlias = "int | str | AffineCall"
"""A string is the name of a dimension, a symbol or an SSA value."""


def evaluate(expression: AffineExpr, lookup: Callable[[str], Any]) -> Any:
    """The value, for names that stand for anything with Python's arithmetic: integers, arrays or `Expr`s."""
    if isinstance(expression, AffineCall):
        return _AFFINE[expression.op](evaluate(expression.left, lookup), evaluate(expression.right, lookup))
    return lookup(expression) if isinstance(expression, str) else expression


@dataclass(frozen=True)
class AffineMap:
    dims: tuple[str, ...]
    symbols: tuple[str, ...]
    results: tuple[AffineExpr, ...]

    def __call__(self, *operands: Any) -> list[Any]:
        """The results, given the dimensions and then the symbols."""
        values = dict(zip(self.dims + self.symbols, operands, strict=True))
        return [evaluate(result, values.__getitem__) for result in self.results]


@dataclass(frozen=True)
class AffineSet:
    """The points at which each result of `constraints` is at least 0, or exactly 0 where `equalities` says so."""

    constraints: AffineMap
    equalities: tuple[bool, ...]


class AffineReader(Cursor):
    _affine_operations = 0

    def _affine_names(self, keyword: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        self.expect(keyword, "<")
        start = self.token
        dims = tuple(self.bracketed("(", lambda: self.take("word").text))
        symbols = tuple(self.bracketed("[", lambda: self.take("word").text)) if self.at("[") else ()
        if len({*dims, *symbols}) < len(dims) + len(symbols):
            raise self.error("a dimension or symbol is named twice.", start)
        return dims, symbols

    def affine_map(self) -> AffineMap:
        dims, symbols = self._affine_names("affine_map")
        self.expect("->")
        results = self.bracketed("(", lambda: self.affine(dims + symbols))
        self.expect(">")
        return AffineMap(dims, symbols, tuple(results))

    def affine_set(self) -> AffineSet:
        dims, symbols = self._affine_names("affine_set")

        def constraint() -> tuple[AffineExpr, bool]:
            left = self.affine(dims + symbols)
            if not self.at(">", "<", "="):
                raise self.expected("'>=', '<=' or '=='")
            relation = self.advance().text
            self.expect("=")
            right = self.affine(dims + symbols)
            larger, smaller = (right, left) if relation == "<" else (left, right)
            return larger if smaller == 0 else AffineCall("-", larger, smaller), relation == "="

        self.expect(":")
        constraints = self.bracketed("(", constraint)
        self.expect(">")
        differences = AffineMap(dims, symbols, tuple(difference for difference, _ in constraints))
        return AffineSet(differences, tuple(is_equality for _, is_equality in constraints))

    def affine(self, names: Sequence[str] | None = None) -> AffineExpr:
        """An expression of `names`; without them, of SSA values, as in the subscripts `[%i + 1, symbol(%n)]`."""
        self._affine_operations = 0
        return self._affine_sum(names)

    def _affine_sum(self, names: Sequence[str] | None) -> AffineExpr:
        total = self._affine_product(names)
        while self.at("+", "-"):
            total = self._affine_call(self.advance(), total, self._affine_product(names))
        return total

    def _affine_product(self, names: Sequence[str] | None) -> AffineExpr:
        total = self._affine_atom(names)
        while self.at("*", "floordiv", "ceildiv", "mod"):
            total = self._affine_call(self.advance(), total, self._affine_atom(names))
        return total

    def _affine_call(self, op: Token, left: AffineExpr, right: AffineExpr) -> AffineExpr:
        self._affine_operations += 1
        if self._affine_operations > MAX_AFFINE_OPERATIONS:
            raise self.error(f"this expression has more than {MAX_AFFINE_OPERATIONS} operations.", op)
        if op.kind == "word" and isinstance(right, int) and right <= 0:
            raise self.error(f"the divisor of {op.text} is {right}; it must be positive.", op)
        if isinstance(left, int) and isinstance(right, int):
            return int(_AFFINE[op.text](left, right))
        return AffineCall(op.text, left, right)

    def _affine_atom(self, names: Sequence[str] | None) -> AffineExpr:
        token = self.token
        if token.kind == "integer":
            return self.integer()
        if self.at("-"):
            with self.nested():
                return self._affine_call(self.advance(), 0, self._affine_atom(names))
        if self.at("(") or (names is None and self.accept("symbol")):
            self.expect("(")
            with self.nested():
                inner = self._affine_sum(names)
            self.expect(")")
            return inner
        if names is None:
            return self.take("value").text
        if token.kind != "word":
            raise self.expected("an affine expression")
        if token.text not in names:
            raise unknown("dimension or symbol", token.text, names, str(self.place()))
        return self.advance().text
