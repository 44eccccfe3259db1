"""Tokens, and a cursor over them that knows brackets, integers and strings."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from meshfold.errors import Error
from meshfold.support.mlir_syntax.attributes import Symbol

Item = TypeVar("Item")
MAX_NESTING = 48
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
_KINDS = {
    "word": "a name",
    "integer": "an integer",
    "value": "a value such as %x",
    "symbol": "a symbol such as @x",
    "string": "a string",
    "block": "a label such as ^bb0",
    "end": "the end of the file",
}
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


class Cursor:
    """A cursor over MLIR text. `token` is the next one; each method reads what it is named after."""

    def __init__(self, text: str, file: str) -> None:
        self.text, self.file = text, file
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._nesting = 0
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
        """Passes the next token if it is `text`, and says whether it was."""
        if not self.at(text):
            return False
        self.advance()
        return True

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


def _unescape(literal: str) -> str:
    def character(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return re.sub(rb"\\([0-9A-Fa-f]{2}|.)", character, literal[1:-1].encode()).decode(errors="replace")
