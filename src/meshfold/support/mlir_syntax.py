"""The part of MLIR's custom syntax that all dialects share: tokens, types, attributes, affine maps and sets.

Each format's reader subclasses `Reader` and adds its operations. Whatever is malformed raises `Error` with file, line
and column. xDSL's lexer does not serve: it takes exponential time over an unclosed string, and its parser reads
hexadecimal floats as integers.
"""

from __future__ import annotations

import bisect
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import ml_dtypes
import numpy as np

from meshfold.errors import Error, unknown

Item = TypeVar("Item")
MAX_NESTING = 48
MAX_AFFINE_OPERATIONS = 200
MAX_DIGITS = 40

_BLANK = re.compile(r"(?:\s++|//[^\n]*+)*+")
_STRING = r'"(?:[^"\\\n]|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"'
_TOKEN = re.compile(
    r"(?P<word>[A-Za-z_][\w$.]*)"
    r"|(?P<float>\d+\.\d*(?:[eE][+-]?\d+)?)"
    r"|(?P<integer>0x[0-9A-Fa-f]+|\d+)"
    rf"|(?P<string>{_STRING})"
    r"|(?P<value>%[\w$.-]+(?:#\d{1,9})?)"
    rf"|(?P<symbol>@(?:[A-Za-z_][\w$.]*|{_STRING}))"
    r"|(?P<attribute>#[\w$.-]+)"
    r"|(?P<type>![\w$.-]+)"
    r"|(?P<block>\^[\w$.-]+)"
    r"|(?P<punctuation>->|[-+*?|:,=<>(){}\[\]])"
    r"|(?P<end>\Z)",
    re.ASCII,
)
_DIMENSION = re.compile(r"(\d{1,18}|\?)\s*x\s*", re.ASCII)
_SCALAR = re.compile(r"index|none|[su]?i\d{1,4}|bf16|tf32|f(16|32|64|80|128)|f[468]E\dM\d\w*")
_FLOATS: dict[str, Any] = {"f16": np.float16, "f32": np.float32, "f64": np.float64, "bf16": ml_dtypes.bfloat16}
_FLOATS |= {"f8E4M3FN": ml_dtypes.float8_e4m3fn, "f8E5M2": ml_dtypes.float8_e5m2}
_KINDS = {"word": "a name", "integer": "an integer", "value": "a value such as %x", "symbol": "a symbol such as @x"}
_KINDS |= {"string": "a string", "block": "a label such as ^bb0", "end": "the end of the file"}
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class Place(NamedTuple):
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Token(NamedTuple):
    kind: str
    """The name of a group of `_TOKEN`."""
    text: str
    start: int


@dataclass(frozen=True)
class Type:
    """`f16`, `memref<?x64xf16, "L1">`, `!dialect.name<4xindex, key = ...>`, or a `function` of inputs and results."""

    name: str
    shape: tuple[int | None, ...] = ()
    """None stands for `?`."""
    element: Type | None = None
    parameters: tuple[Attribute, ...] = ()

    def __str__(self) -> str:
        if self.element is None:
            return self.name
        return f"{self.name}<{''.join(f'{size}x' for size in self.shape).replace('None', '?')}{self.element}>"


class Word(str):
    """A bare keyword where an attribute stands, as in `#ktdp.memory_space<global>`."""


class Symbol(str):
    """A reference such as `@name`, without its `@`."""


class Pair(NamedTuple):
    """`key = value` or `key -> value` among the parameters of a type or attribute."""

    key: Attribute
    value: Attribute


@dataclass(frozen=True)
class Parametric:
    """`#dialect.name<...>`, named with its `#`, or `strided<...>`."""

    name: str
    parameters: tuple[Attribute, ...] = ()


@dataclass(frozen=True)
class Constant:
    """A number with its type, or `dense<...>`, whose value is one number or nested tuples of them."""

    value: Any
    type: Type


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


Attribute: TypeAlias = Any
"""A bool, int, float, str, tuple (for `[...]` and `array<...>`), dict, None (for `?`), or one of the classes above.

A unit attribute is True.
"""


class Reader:
    """A cursor over MLIR text. `token` is the next one; each method reads what it is named after."""

    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self.aliases: dict[str, Attribute] = {}
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._nesting = self._affine_operations = 0
        self.token = self._token_at(0)

    def place(self, token: Token | None = None) -> Place:
        start = (token or self.token).start
        line = bisect.bisect_right(self._line_starts, start)
        return Place(self.file, line, start - self._line_starts[line - 1] + 1)

    def error(self, message: str, token: Token | None = None) -> Error:
        return Error(f"{self.place(token)}: {message}")

    def expected(self, what: str) -> Error:
        found = _KINDS["end"] if self.token.kind == "end" else f"'{self.token.text[:40]}'"
        return self.error(f"expected {what}, found {found}.")

    def _token_at(self, position: int) -> Token:
        blank = _BLANK.match(self.text, position)
        assert blank
        if match := _TOKEN.match(self.text, blank.end()):
            return Token(str(match.lastgroup), match[0], match.start())
        stray = Token("", self.text[blank.end()], blank.end())
        unclosed = "this string has a bad escape, or does not end on its line."
        raise self.error(unclosed if stray.text == '"' else f"unexpected character {stray.text!r}.", stray)

    def peek(self) -> Token:
        """The token after the next."""
        return self._token_at(self.token.start + len(self.token.text))

    def advance(self) -> Token:
        token, self.token = self.token, self.peek()
        return token

    def at(self, *texts: str) -> bool:
        return self.token.text in texts

    def accept(self, text: str) -> bool:
        return self.at(text) and bool(self.advance())

    def expect(self, *texts: str) -> None:
        """Each of `texts`, in turn."""
        for text in texts:
            if not self.accept(text):
                raise self.expected(f"'{text}'")

    def take(self, kind: str) -> Token:
        if self.token.kind != kind:
            raise self.expected(_KINDS.get(kind, kind))
        return self.advance()

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Surrounds each recursive rule, so that no file exhausts Python's stack."""
        if self._nesting >= MAX_NESTING:
            raise self.error(f"this is nested more than {MAX_NESTING} deep.")
        self._nesting += 1
        try:
            yield
        finally:
            self._nesting -= 1

    def separated(self, read: Callable[[], Item]) -> list[Item]:
        """One item or more, with commas between."""
        items = [read()]
        while self.accept(","):
            items.append(read())
        return items

    def bracketed(self, opener: str, read: Callable[[], Item]) -> list[Item]:
        """Any number of items, with commas between, inside `opener` and its partner."""
        self.expect(opener)
        with self.nested():
            items = [] if self.at(_CLOSERS[opener]) else self.separated(read)
        self.expect(_CLOSERS[opener])
        return items

    def skip_bracketed(self) -> None:
        """Passes the bracket at the cursor, all that it holds, and its partner."""
        opener = self.advance()
        depth = 1
        while depth:
            if self.token.kind == "end":
                raise self.error(f"this '{opener.text}' is never closed.", opener)
            depth += self.at(opener.text) - self.at(_CLOSERS[opener.text])
            self.advance()

    def skip_location(self) -> None:
        if self.at("loc") and self.peek().text == "(":
            self.advance()
            self.skip_bracketed()

    def read_aliases(self) -> None:
        """Any definitions such as `#name = ...` and `!name = ...` at the cursor."""
        while self.token.kind in ("attribute", "type"):
            name = self.advance()
            if name.text in self.aliases:
                raise self.error(f"{name.text} is defined twice.", name)
            self.expect("=")
            self.aliases[name.text] = self.type() if name.kind == "type" else self.attribute()

    def integer(self) -> int:
        sign = -1 if self.accept("-") else 1
        token = self.take("integer")
        if len(token.text) > MAX_DIGITS:
            raise self.error(f"this number has more than {MAX_DIGITS} digits.", token)
        return sign * int(token.text, 16 if token.text.startswith("0x") else 10)

    def string(self) -> str:
        return _unescape(self.take("string").text)

    def symbol(self) -> Symbol:
        name = self.take("symbol").text[1:]
        return Symbol(_unescape(name) if name.startswith('"') else name)

    def type(self) -> Type:
        token = self.token
        if self.at("("):
            inputs = self.bracketed("(", self.type)
            self.expect("->")
            return Type("function", parameters=(tuple(inputs), tuple(self.result_types())))
        if token.kind == "word" and _SCALAR.fullmatch(token.text):
            return Type(self.advance().text)
        if token.kind != "type" and not self.at("tensor", "memref", "vector"):
            raise self.expected("a type")
        if token.kind == "type" and "." not in token.text:
            alias: Type = self._alias()
            return alias
        self.advance()
        if token.kind == "type" and not self.at("<"):
            return Type(token.text)
        self.expect("<")
        with self.nested():
            shape = self._dimensions()
            element = self.type() if shape or token.kind == "word" or _SCALAR.fullmatch(self.token.text) else None
            parameters = self.separated(self._parameter) if element is None or self.accept(",") else []
        self.expect(">")
        return Type(token.text, shape, element, tuple(parameters))

    def result_types(self) -> list[Type]:
        """What follows an arrow: one type, or any number in parentheses."""
        return self.bracketed("(", self.type) if self.at("(") else [self.type()]

    def _dimensions(self) -> tuple[int | None, ...]:
        position, sizes = self.token.start, []
        while match := _DIMENSION.match(self.text, position):
            sizes.append(None if match[1] == "?" else int(match[1]))
            position = match.end()
        self.token = self._token_at(position)
        return tuple(sizes)

    def _parameter(self) -> Attribute:
        if shape := self._dimensions():
            return Type("", shape, self.type())
        first = self.attribute()
        if self.accept("=") or self.accept("->") or (isinstance(first, Word) and self.accept(":")):
            return Pair(first, self.attribute())
        return first

    def _alias(self) -> Attribute:
        if self.token.text not in self.aliases:
            defined = [name for name in self.aliases if name[0] == self.token.text[0]]
            raise unknown("alias", self.token.text, defined, str(self.place()))
        return self.aliases[self.advance().text]

    def attribute(self) -> Attribute:
        token = self.token
        match token.kind, token.text:
            case "string", _:
                return self.string()
            case "symbol", _:
                return self.symbol()
            case ("integer" | "float", _) | (_, "-"):
                literal = self._literal()
                return self._typed(literal) if self.accept(":") else literal[1]
            case "attribute", name if "." not in name:
                return self._alias()
            case ("attribute", name) | (_, "strided" as name):
                self.advance()
                return Parametric(name, tuple(self.bracketed("<", self._parameter)) if self.at("<") else ())
            case _, "[":
                return tuple(self.bracketed("[", self.attribute))
            case _, "{":
                return self.dictionary()
            case _, "?" | "true" | "false" | "unit":
                return None if self.accept("?") else self.advance().text != "false"
            case _, "loc":
                self.advance()
                if not self.at("("):
                    raise self.expected("'('")
                self.skip_bracketed()
                return Word("loc")
            case _, "dense":
                self.expect("dense", "<")
                elements = self._elements()
                self.expect(">", ":")
                return self._typed(elements)
            case _, "array":
                self.expect("array", "<")
                element = self.type()
                literals = self.separated(self._literal) if self.accept(":") else []
                self.expect(">")
                return self._convert(literals, element)
            case _, "affine_map":
                return self._affine_map()
            case _, "affine_set":
                return self._affine_set()
            case ("type", _) | (_, "(" | "tensor" | "memref" | "vector"):
                return self.type()
            case "word", name:
                return self.type() if _SCALAR.fullmatch(name) else Word(self.advance().text)
        raise self.expected("an attribute")

    def dictionary(self) -> dict[str, Attribute]:
        """`{key = value, flag}`, or an alias of one."""
        start = self.token
        if start.kind == "attribute":
            if not isinstance(aliased := self._alias(), dict):
                raise self.error(f"{start.text} is not a dictionary.", start)
            return dict(aliased)
        entries: dict[str, Attribute] = {}

        def entry() -> None:
            token = self.token
            key = self.string() if token.kind == "string" else self.take("word").text
            if key in entries:
                raise self.error(f"the key '{key}' is given twice.", token)
            entries[key] = self.attribute() if self.accept("=") else True

        self.bracketed("{", entry)
        return entries

    def optional_dictionary(self) -> dict[str, Attribute]:
        return self.dictionary() if self.at("{") else {}

    def _literal(self) -> tuple[Token, int | float]:
        start = self.token
        if self.at("true", "false"):
            return start, self.advance().text == "true"
        if (self.peek() if self.at("-") else start).kind != "float":
            return start, self.integer()
        return start, (-1 if self.accept("-") else 1) * float(self.advance().text)

    def _elements(self) -> Any:
        return self.bracketed("[", self._elements) if self.at("[") else self._literal()

    def _typed(self, literals: Any) -> Constant:
        kind = self.type()
        return Constant(self._convert(literals, kind.element or kind), kind)

    def _convert(self, literals: Any, element: Type) -> Any:
        """A literal, or nested lists of them, as numbers of a type. For floats, hexadecimal gives the bits."""
        if isinstance(literals, list):
            return tuple(self._convert(literal, element) for literal in literals)
        token, number = literals
        if element.name not in _FLOATS:
            if isinstance(number, float):
                raise self.error(f"{number} is not a value of type {element}.", token)
            return number
        if not token.text.startswith("0x"):
            return float(number)
        dtype = np.dtype(_FLOATS[element.name])
        if number >> 8 * dtype.itemsize:
            raise self.error(f"{token.text} has more than the {8 * dtype.itemsize} bits of {element}.", token)
        return float(np.array(number, f"u{dtype.itemsize}").view(dtype))

    def _affine_names(self, keyword: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        self.expect(keyword, "<")
        start = self.token
        dims = tuple(self.bracketed("(", lambda: self.take("word").text))
        symbols = tuple(self.bracketed("[", lambda: self.take("word").text)) if self.at("[") else ()
        if len({*dims, *symbols}) < len(dims) + len(symbols):
            raise self.error("a dimension or symbol is named twice.", start)
        return dims, symbols

    def _affine_map(self) -> AffineMap:
        dims, symbols = self._affine_names("affine_map")
        self.expect("->")
        results = self.bracketed("(", lambda: self.affine(dims + symbols))
        self.expect(">")
        return AffineMap(dims, symbols, tuple(results))

    def _affine_set(self) -> AffineSet:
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


def _unescape(literal: str) -> str:
    def character(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return re.sub(rb"\\([0-9A-Fa-f]{2}|.)", character, literal[1:-1].encode()).decode(errors="replace")
