"""A row of a table of measurements, whose cells name their place when they are wrong."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from meshfold.calibration.numbers import readings
from meshfold.errors import Error
from meshfold.support.documents import parse_sides

MAX_ELEMENTS = 1 << 32
_LEAST, _GREATEST = 1e-6, 1e15
_YES, _NO = ("true", "yes"), ("", "false", "no")


class Unrebuildable(Error):
    """A row that is well formed, of a program that meshfold cannot replay."""


@dataclass(frozen=True, eq=False)
class Row:
    table: Path
    line: int
    cells: dict[str, str]
    """By their columns' names, in lower case."""
    decimal_mark: str
    """Empty if the table does not show which it has."""
    has_semicolons: bool
    """Between its cells, as a spreadsheet writes where a point stands between thousands."""

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def __str__(self) -> str:
        return f"{self.table}:{self.line}"

    def refusal(self, column: str, remedy: str) -> Error:
        if column not in self.cells:
            return Error(f"{self}: it has no {column}. {remedy}")
        return Error(f"{self}: {column} is '{self[column]}'. {remedy}")

    def word(self, column: str) -> str:
        """A keyword, which may be typed in any case."""
        return self[column].lower()

    def _value(self, column: str, is_count: bool = False) -> float | None:
        """None if the cell is no number."""
        values = readings(self[column])
        if len(set(values.values())) < 2:
            return next(iter(values.values()), None)
        if self.decimal_mark:
            return values[self.decimal_mark]
        if "." in self[column] and not self.has_semicolons:
            return values["."]
        less, more = sorted(values.values())
        if is_count and not less.is_integer():
            return more
        raise self.refusal(column, f"It may mean {less:g} or {more:g}. Write {less:.4f}, or {more:g}.")

    def number(self, column: str) -> float:
        value = self._value(column)
        if value is None or not _LEAST <= value <= _GREATEST:
            raise self.refusal(column, f"Give a number from {_LEAST:g} to {_GREATEST:g}, without a unit.")
        return value

    def count(self, column: str, default: int | None = None) -> int:
        """An empty cell, or 0, stands for any default."""
        value = self._value(column, is_count=True) if self[column] else 0.0
        if default is not None and value == 0:
            return default
        if value is None or not value.is_integer() or not 0 < value <= _GREATEST:
            raise self.refusal(column, f"Give a whole number from 1 to {_GREATEST:g}.")
        return int(value)

    def sides(self, column: str, count: int = 0) -> tuple[int, ...]:
        """Of a cell such as `8x4`. It has none if it is empty, and otherwise `count` if that is given."""
        if not self[column]:
            return ()
        sides = parse_sides(self[column])
        if not all(re.fullmatch(r" *[1-9]\d{0,9} *", side) for side in sides) or count not in (0, len(sides)):
            raise self.refusal(column, f"Give sizes, such as {'x'.join('8' * (count or 2))}.")
        sizes = tuple(map(int, sides))
        if math.prod(map(float, sizes)) > MAX_ELEMENTS:
            raise self.refusal(column, f"Give sizes whose product is at most {MAX_ELEMENTS:,}.")
        return sizes

    def holds(self, column: str) -> bool:
        if self.word(column) in (*_YES, *_NO):
            return self.word(column) in _YES
        if (value := self._value(column)) not in (0, 1):
            raise self.refusal(column, "Give 1 or 0.")
        return value == 1

    def settings(self, column: str) -> "Row":
        """Those in a cell such as `depth=8;block=2x3`."""
        pairs = (part.partition("=") for part in self[column].split(";"))
        return replace(self, cells={key.strip().lower(): value.strip() for key, _, value in pairs})
