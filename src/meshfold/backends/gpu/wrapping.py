"""Breaks long lines of emitted Python inside their brackets."""

from collections.abc import Iterator
from itertools import pairwise

WIDTH = 120
_INDENT = "    "
_SEPARATORS = ((", ",), (" & ", " | "), (" + ", " - "))
"""Those that bind least come first."""


def wrap(line: str) -> list[str]:
    code, mark, comment = line.partition("  # ")
    if len(code) <= WIDTH or line.lstrip().startswith("#"):
        return [line]
    lines = _broken(code.lstrip(), code[: len(code) - len(code.lstrip())], is_enclosed=False)
    return [*lines[:-1], lines[-1] + mark + comment]


def _depths(text: str) -> Iterator[tuple[int, int]]:
    """Each place outside a string, and how many brackets are open just after it."""
    depth, is_quoted = 0, False
    for place, character in enumerate(text):
        is_quoted ^= character == '"'
        if not is_quoted:
            depth += (character in "([") - (character in ")]")
            yield place, depth


def _broken(text: str, indent: str, is_enclosed: bool) -> list[str]:
    if len(indent + text) <= WIDTH:
        return [indent + text]
    outside = [place for place, depth in _depths(text) if not depth]
    for separators in _SEPARATORS if is_enclosed else ():
        # A comma ends its line, and an operator starts the next.
        cuts = [place + 1 if text[place] == "," else place for place in outside if text.startswith(separators, place)]
        if cuts:
            pieces = (text[start:end].strip() for start, end in pairwise([0, *cuts, len(text)]))
            return [line for piece in pieces for line in _broken(piece, indent, is_enclosed=True)]
    # Failing that, open the longest pair of round brackets.
    pairs = [(before + 1, end) for before, end in pairwise([-1, *outside]) if text[end] == ")"]
    if not pairs:
        return [indent + text]
    start, end = max(pairs, key=lambda pair: pair[1] - pair[0])
    return [indent + text[: start + 1], *_broken(text[start + 1 : end], indent + _INDENT, True), indent + text[end:]]
