"""A table of measurements, as rows whose cells name their place when they are wrong."""

import csv
import io
import math
import re
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

from meshfold.errors import Error
from meshfold.support.files import read_text

_YES, _NO = ("1", "1.0", "true", "yes"), ("", "0", "0.0", "false", "no")


class Unrebuildable(Error):
    """A row that is well formed, of a program that meshfold cannot replay."""


@dataclass(frozen=True, eq=False)
class Row:
    table: Path
    line: int
    cells: dict[str, str]
    """By their columns' names, in lower case."""

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def __str__(self) -> str:
        return f"{self.table}:{self.line}"

    def number(self, column: str) -> float:
        try:
            value = float(self[column])
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise Error(f"{self}: {column} is '{self[column]}'. Give a positive number, with a point for its decimals.")
        return value

    def count(self, column: str, default: int | None = None) -> int:
        if default is not None and self[column] in ("", "0"):
            return default
        if not self.number(column).is_integer():
            raise Error(f"{self}: {column} is '{self[column]}'. Give a whole number.")
        return int(self.number(column))

    def sides(self, column: str, count: int = 0) -> tuple[int, ...]:
        """Of a cell such as `8x4`. It has none if it is empty, and otherwise `count` if that is given."""
        later = f"{{{count - 1}}}" if count else "*"
        if not re.fullmatch(rf"([1-9]\d{{0,9}}(x[1-9]\d{{0,9}}){later})?", text := self[column].lower()):
            raise Error(f"{self}: {column} is '{self[column]}'. Give sizes, such as {'x'.join('8' * (count or 2))}.")
        return tuple(map(int, text.split("x"))) if text else ()

    def holds(self, column: str) -> bool:
        if self[column].lower() not in (*_YES, *_NO):
            raise Error(f"{self}: {column} is '{self[column]}'. Give 1 or 0.")
        return self[column].lower() in _YES

    def settings(self, column: str) -> "Row":
        """Those in a cell such as `depth=8;block=2x3`."""
        pairs = (part.partition("=") for part in self[column].split(";"))
        return Row(self.table, self.line, {key.strip().lower(): value.strip() for key, _, value in pairs})


def read_rows(table: Path) -> list[Row]:
    text = re.sub(r"\Asep=.", "", read_text(table))  # Excel's own note of the delimiter.
    heading = next((line for line in text.splitlines() if line.strip()), "")
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=heading.count), skipinitialspace=True, strict=True)
    try:
        filled = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise Error(f"{table}:{reader.line_num}: {error}. Check that each quote is closed at its cell's end.") from None
    (_, names), *lines = filled or [(0, [])]
    columns = [name.lower() for name in names]
    for name in (name for name in columns if name and columns.count(name) > 1):
        raise Error(f"{table}: there are two columns called {name}. Keep one.")
    for line, cells in lines:
        if any(cells[len(columns) :]):
            raise Error(
                f"{table}:{line}: this has {len(cells)} cells, and there are {len(columns)} columns. Quote any commas."
            )
    return [Row(table, line, dict(zip(columns, chain(cells, repeat("")), strict=False))) for line, cells in lines]
