"""What machine, plan and sweep files and dotted keys share: parsing, and errors that name the place."""

import copy
import itertools
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

import pydantic

from meshfold.errors import Error, unknown

Model = TypeVar("Model")
MAX_DEPTH = 32
_LONGEST_QUOTE = 120
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_PLAINER_REASONS = {
    **dict.fromkeys(("tuple_type", "list_type"), "expected a list, in square brackets"),
    **dict.fromkeys(("model_type", "dataclass_type", "dict_type"), "expected a table of keys"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "expected a whole number"),
}
"""By pydantic's type of error. Its own words for these are Python's, and not a file's."""


def parse_toml(text: str, file: str) -> dict[str, Any]:
    # tomllib takes quadratic memory over a dotted key.
    if deep := re.search(rf"(?m)^[ \t\[]*+(?:[\w*\"' \t-]++\.){{{MAX_DEPTH}}}", text):
        line = text.count("\n", 0, deep.start()) + 1
        raise Error(f"{file}:{line}: this key has over {MAX_DEPTH} parts.")
    document: dict[str, Any] = _parse(tomllib.loads, "TOML", text, file)
    return document


def parse_json(text: str, file: str) -> Any:
    return _parse(json.loads, "JSON", text, file)


def _parse(loads: Callable[[str], Any], language: str, text: str, file: str) -> Any:
    try:
        document = loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{file}: this is not valid {language}: {error}.{_line_at_fault(error, text)}") from None
    if _is_too_deep(document):
        raise Error(f"{file}: its tables and lists are nested over {MAX_DEPTH} deep.")
    return document


def _line_at_fault(error: Exception, text: str) -> str:
    """With its escapes, as the fault may be a character that does not show, such as a no-break space."""
    if not (place := re.search(r"\(at line (\d+), column", str(error))):
        return ""
    number = int(place[1])
    line = text.split("\n", number)[number - 1]
    return f" The line is {line[:_LONGEST_QUOTE]!r}."


def _is_too_deep(document: Any) -> bool:
    """Goes down a depth at a time, as recursion is what a deep document would break."""
    values = [document]
    for _ in range(MAX_DEPTH):
        holders = (x.values() if isinstance(x, dict) else x for x in values if isinstance(x, dict | list))
        values = [value for holder in holders for value in holder]
    return bool(values)


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML if it reads as such, else the text itself."""
    try:
        return parse_toml(f"value = {text}", "")["value"]
    except Error:
        return text.strip()


def parse_sides(value: Any) -> Any:
    """`8x4` as a list."""
    return re.split("[xX×]", value) if isinstance(value, str) else value  # noqa: RUF001


def check_format(document: Any, newest: int, file: str) -> None:
    if not isinstance(document, dict):
        raise Error(f"{file}: expected a table of keys at the top of the file.")
    number = document.get("format", newest)
    if type(number) is not int or number < 1:
        raise Error(f"{file}: format is {number!r}, but it must be a whole number, such as {newest}.")
    if number > newest:
        raise Error(f"{file}: format {number} is not one that this meshfold reads (1 to {newest}). Upgrade it.")


def flatten(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def assign(document: dict[str, Any], dotted: str, value: Any) -> None:
    """A `*` in the key stands for every table at that place. Each gets a copy, which later keys may change."""
    *path, last = dotted.strip().split(".")
    for table in _tables_at(document, path, dotted):
        table[last] = copy.deepcopy(value)


def overlay(document: dict[str, Any], differences: Mapping[str, Any], prefix: str = "") -> None:
    """Assigns each value in `differences`, and adds its tables. An empty one, such as a mover's, counts too."""
    for key, value in differences.items():
        dotted = prefix + key
        if not isinstance(value, Mapping):
            assign(document, dotted, value)
        elif value:
            overlay(document, value, f"{dotted}.")
        else:
            _tables_at(document, dotted.split("."), dotted)


def _tables_at(document: dict[str, Any], path: Sequence[str], dotted: str) -> list[dict[str, Any]]:
    """Makes those that are missing."""
    tables = [document]
    for depth, key in enumerate(path, 1):
        if key == "*":
            found = [[inner for inner in table.values() if isinstance(inner, dict)] for table in tables]
            if not all(found):
                raise Error(f"cannot set {dotted}: there is no table where the * stands.")
            tables = list(itertools.chain.from_iterable(found))
        else:
            tables = [table.setdefault(key, {}) for table in tables]
            if not all(isinstance(table, dict) for table in tables):
                raise Error(f"cannot set {dotted}: {'.'.join(path[:depth])} is a value, not a table.")
    return tables


@cache
def adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def validate(kind: type[Model], data: Any, file: str, text: str = "", within: Sequence[str] = ()) -> Model:
    """`data` as a `kind`. `text`, if given, is searched for the line of a bad key."""
    try:
        return cast(Model, adapter(cast(Any, kind)).validate_python(data))
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the better news.
        problem = min(error.errors(), key=lambda e: e["type"] not in _UNKNOWN_KEY)
    path = [*within, *map(str, problem["loc"])]
    place, key = locate(file, text, path), ".".join(path)
    if problem["type"] in _UNKNOWN_KEY:
        table = ".".join(path[:-1]) or "the top level"
        raise unknown(f"key of {table}", path[-1], _keys_at(kind, problem["loc"][:-1]), place)
    if problem["type"] == "missing":
        raise Error(f"{place}: {key} is missing. Add it.")
    if problem["type"] == "too_long":
        raise Error(f"{place}: {key} has too many entries. Give at most {problem['ctx']['max_length']:,}.")
    reason = _PLAINER_REASONS.get(problem["type"], problem["msg"].removeprefix("Value error, "))
    given = "" if isinstance(problem["input"], dict) else f" is {problem['input']!r}"
    raise Error(f"{place}: {key}{given}: {reason[0].lower()}{reason[1:]}.")


def locate(file: str, text: str, path: Sequence[str]) -> str:
    """`file:line` of the key at `path` in TOML text, or just `file`. No TOML parser keeps its keys' lines."""
    wanted = _key_parts(".".join(path))
    table: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[([^][,]+)\]\s*(#|$)", line):
            table = here = _key_parts(header[1])
        elif key := re.match(r"""([\w\s.*"'-]+)=""", line):
            here = [*table, *_key_parts(key[1])]
        else:
            continue
        is_at_or_under = here[: len(wanted)] == wanted
        is_inside_its_value = not header and here == wanted[: len(here)]
        if is_at_or_under or is_inside_its_value:
            return f"{file}:{number}"
    return file


def _key_parts(dotted: str) -> list[str]:
    return [part.strip(" \t\"'") for part in dotted.split(".")] if dotted else []


def _keys_at(kind: Any, path: Sequence[int | str]) -> list[str]:
    """Those that the table at `path` in a `kind` may have."""
    for step in path:
        if get_origin(kind) is dict:
            _, kind = get_args(kind)
        elif get_origin(kind) in (list, tuple):
            kind = get_args(kind)[0]
        else:
            kind = get_type_hints(kind)[str(step)]
        if type(None) in get_args(kind):  # The table is optional.
            kind = get_args(kind)[0]
    return list(getattr(kind, "model_fields", None) or kind.__dataclass_fields__)
