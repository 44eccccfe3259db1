"""Reads types, attributes and their aliases."""

from __future__ import annotations

import re
from typing import Any

import ml_dtypes
import numpy as np

from meshfold.errors import unknown
from meshfold.support.mlir_syntax.affine import AffineReader
from meshfold.support.mlir_syntax.attributes import Attribute, Constant, Pair, Parametric, Type, Word
from meshfold.support.mlir_syntax.tokens import Token

_DIMENSION = re.compile(r"(\d{1,18}|\?)\s*x\s*", re.ASCII)
_SCALAR = re.compile(r"index|none|[su]?i\d{1,4}|bf16|tf32|f(16|32|64|80|128)|f[468]E\dM\d\w*")
_KEYWORDS = {"?": None, "true": True, "false": False, "unit": True}
_FLOATS: dict[str, Any] = {
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
}


class Reader(AffineReader):
    def __init__(self, text: str, file: str) -> None:
        super().__init__(text, file)
        self.aliases: dict[str, Attribute] = {}

    def read_aliases(self) -> None:
        """Any definitions such as `#name = ...` and `!name = ...` at the cursor."""
        while self.token.kind in ("attribute", "type"):
            name = self.advance()
            if name.text in self.aliases:
                raise self.error(f"{name.text} is defined twice.", name)
            self.expect("=")
            self.aliases[name.text] = self.type() if name.kind == "type" else self.attribute()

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
            # A builtin type always has an element. A dialect's may go straight to its parameters.
            has_element = shape or token.kind == "word" or _SCALAR.fullmatch(self.token.text)
            element = self.type() if has_element else None
            parameters = self.separated(self._parameter) if element is None or self.accept(",") else []
        self.expect(">")
        return Type(token.text, shape, element, tuple(parameters))

    def result_types(self) -> list[Type]:
        """What follows an arrow: one type, or any number in parentheses."""
        return self.bracketed("(", self.type) if self.at("(") else [self.type()]

    def _dimensions(self) -> tuple[int | None, ...]:
        """`4x?x`, which is read from the text, as it does not fall into tokens."""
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
            case _, word if word in _KEYWORDS:
                self.advance()
                return _KEYWORDS[word]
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
                return self.affine_map()
            case _, "affine_set":
                return self.affine_set()
            case ("type", _) | (_, "(" | "tensor" | "memref" | "vector"):
                return self.type()
            case "word", name:
                return self.type() if _SCALAR.fullmatch(name) else Word(self.advance().text)
        raise self.expected("an attribute")

    def dictionary(self) -> dict[str, Attribute]:
        """`{key = value, flag}`, or an alias of one."""
        start = self.token
        if start.kind == "attribute":
            aliased = self._alias()
            if not isinstance(aliased, dict):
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
        digits = self.peek() if self.at("-") else start
        if digits.kind != "float":
            return start, self.integer()
        sign = -1 if self.accept("-") else 1
        return start, sign * float(self.advance().text)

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
