"""Comments, and Python's identifiers and literals, for what came from a user's file."""

import ast
import keyword
import re
from collections.abc import Iterable


def plain(text: str) -> str:
    """Text from a user's file, made safe to stand in a comment or a docstring."""
    return re.sub(r'(?:[^ -~]|[\\"?])+', "?", text)  # Two question marks could begin a trigraph.


def identifiers(names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """A distinct identifier for each name: the name itself wherever it can be."""
    chosen: dict[str, str] = {}
    used = set(taken)
    for name in dict.fromkeys(names):
        wanted = re.sub(r"\W", "_", name, flags=re.ASCII)
        wanted = wanted if wanted[:1].isalpha() else f"v{wanted}"
        while wanted in used or keyword.iskeyword(wanted):
            wanted += "_"
        used.add(wanted)
        chosen[name] = wanted
    return chosen


def literal(value: object) -> str:
    """The value, or its text if Python has no literal for it."""
    try:
        return ascii(value) if ast.literal_eval(ascii(value)) == value else ascii(str(value))
    except (ValueError, SyntaxError):
        return ascii(str(value))


def names_in(source: str) -> set[str]:
    """The global names that a module's text defines or imports."""
    found = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            found |= {alias.asname or alias.name for alias in node.names}
        else:
            found |= {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
    return found
