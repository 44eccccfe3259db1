"""Reads a CSV file as people and spreadsheets save it."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from meshfold.calibration.numbers import decimal_marks
from meshfold.calibration.rows import Row
from meshfold.errors import Error
from meshfold.support.files import read_text

MAX_ROWS = 20_000
MAX_COLUMNS = 256
_DELIMITERS = ",;\t"
_HEADING_WITHIN = 100
"""Lines from the top. Above it may stand a title, or Excel's note of the delimiter."""


def read_rows(table: Path, known: Collection[str]) -> list[Row]:
    """Its heading is the line that names the most of the `known` columns. There is at least one row."""
    text = read_text(table)
    skipped, heading = _heading_in(text, known)
    delimiter = max(_DELIMITERS, key=heading.count)
    lines = _filled_lines(table, text, skipped, delimiter)
    _, titles = next(lines, (0, []))
    columns = _columns(table, titles)

    records: dict[int, dict[str, str]] = {}
    for line, cells in lines:
        if len(records) == MAX_ROWS:
            raise Error(f"{table} has over {MAX_ROWS:,} rows, which is the limit. Keep fewer.")
        if any(cells[len(titles) :]):
            raise Error(
                f"{table}:{line}: this has {len(cells)} cells, and there are {len(titles)} columns. Quote any commas."
            )
        records[line] = {name: cells[place] if place < len(cells) else "" for name, place in columns.items()}
    if not records:
        raise Error(f"{table} has no rows under its heading.")

    marks = decimal_marks(cell for cells in records.values() for cell in cells.values())
    mark = marks.pop() if len(marks) == 1 else ""
    return [Row(table, line, cells, mark, has_semicolons=delimiter == ";") for line, cells in records.items()]


def _name_of(title: str) -> str:
    """`Time (us)` is `time_us`."""
    return re.sub(r"\W+", "_", title.casefold().replace("\N{GREEK SMALL LETTER MU}", "u")).strip("_")


def _heading_in(text: str, known: Collection[str]) -> tuple[int, str]:
    """How many lines stand above it, and its own text."""

    def names_known(line: str) -> int:
        titles = re.split(f"[{_DELIMITERS}]", line, maxsplit=MAX_COLUMNS)
        return len(set(map(_name_of, titles)).intersection(known))

    top = text.split("\n", _HEADING_WITHIN)[:_HEADING_WITHIN]
    return max(enumerate(top), key=lambda numbered: names_known(numbered[1]))


def _filled_lines(table: Path, text: str, skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each."""
    lines = itertools.islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield skipped + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        place = f"{table}:{skipped + reader.line_num}"
        raise Error(f"{place}: {error}. Check that each quote is closed at its cell's end.") from None


def _columns(table: Path, titles: list[str]) -> dict[str, int]:
    """The place of each that has a name."""
    if (count := sum(map(bool, titles))) > MAX_COLUMNS:
        raise Error(f"{table} has {count:,} columns, and the limit is {MAX_COLUMNS}. Keep fewer.")
    named = [(name, place) for place, title in enumerate(titles) if title and (name := _name_of(title))]
    for name, count in Counter(name for name, _ in named).items():
        if count > 1:
            raise Error(f"{table}: there are two columns called {name}. Keep one.")
    return dict(named)
