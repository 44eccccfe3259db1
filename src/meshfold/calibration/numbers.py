"""Numbers as spreadsheets save them: `1234.5`, `1,234.5`, `1234,5`, `1.234,5` or `1 234,5`."""

import re
from collections.abc import Iterable
from contextlib import suppress

_THOUSANDS_MARKS = {".": ",'\u2019\\s", ",": ".'\u2019\\s"}
"""For each decimal mark, what may stand between groups of three digits."""
_PATTERNS = {
    mark: re.compile(rf"(?i)\+?(?:[1-9]\d{{0,2}}(?:[{others}]\d{{3}})+|[\d_]*)(?:[{mark}]\d*)?(?:e[+-]?\d+)?")
    for mark, others in _THOUSANDS_MARKS.items()
}


def readings(text: str) -> dict[str, float]:
    """The number that a cell is, for each decimal mark with which it is one. `1,234` is two different numbers."""
    found = {}
    for mark, pattern in _PATTERNS.items():
        if pattern.fullmatch(text):
            with suppress(ValueError):
                found[mark] = float(re.sub(f"[{_THOUSANDS_MARKS[mark]}]", "", text).replace(mark, "."))
    return found


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Those that some of the cells can only be read with."""
    possible = (readings(cell) for cell in set(cells) if "." in cell or "," in cell)
    return {mark for marks in possible if len(marks) == 1 for mark in marks}
