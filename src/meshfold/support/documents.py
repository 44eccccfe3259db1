"""What machine files, plan files and dotted keys share: parsing, and errors that name the place."""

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
        inner = [document := loads(text)]
    except (ValueError, RecursionError) as error:
        raise Error(f"{file}: this is not valid {language}: {error}.") from None
    for _ in range(MAX_DEPTH):
        holders = (x.values() if isinstance(x, dict) else x for x in inner if isinstance(x, dict | list))
        inner = [value for holder in holders for value in holder]
    if inner:
        raise Error(f"{file}: its tables and lists are nested over {MAX_DEPTH} deep.")
    return document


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
    """A `*` in the key stands for every table at that place."""
    *tables, last = dotted.strip().split(".")
    for depth, key in enumerate(tables):
        if key == "*":
            if not (inner := [table for table in document.values() if isinstance(table, dict)]):
                raise Error(f"cannot set {dotted}: there is no table where the * stands.")
            for table in inner:
                assign(table, ".".join([*tables[depth + 1 :], last]), value)
            return
        document = document.setdefault(key, {})
        if not isinstance(document, dict):
            raise Error(f"cannot set {dotted}: {'.'.join(tables[: depth + 1])} is a value, not a table.")
    document[last] = value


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
    reason = _PLAINER.get(problem["type"], problem["msg"].removeprefix("Value error, "))
    given = "" if isinstance(problem["input"], dict) else f" is {problem['input']!r}"
    raise Error(f"{place}: {key}{given}: {reason[0].lower()}{reason[1:]}.")


_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_PLAINER = dict.fromkeys(("tuple_type", "list_type"), "expected a list, in square brackets")
_PLAINER |= dict.fromkeys(("model_type", "dataclass_type", "dict_type"), "expected a table of keys")
_PLAINER |= dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "expected a whole number")


def locate(file: str, text: str, path: Sequence[str]) -> str:
    """`file:line` of the key at `path` in TOML text, or just `file`."""
    table: list[str] = []
    for number, line in enumerate(text.splitlines(), 1):
        if header := re.match(r"\s*\[([\w. -]+)\]", line):
            table = here = [part.strip() for part in header[1].split(".")]
        elif key := re.match(r"\s*([\w.-]+)\s*=", line):
            here = [*table, *key[1].split(".")]
        else:
            continue
        if here[: len(path)] == list(path) or (not header and here == list(path[: len(here)])):
            return f"{file}:{number}"
    return file


def _keys_at(kind: Any, path: Sequence[int | str]) -> list[str]:
    for step in path:
        if get_origin(kind) in (dict, list, tuple):
            kind = get_args(kind)[get_origin(kind) is dict]
        else:
            kind = get_type_hints(kind)[str(step)]
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
    return list(getattr(kind, "model_fields", None) or kind.__dataclass_fields__)
