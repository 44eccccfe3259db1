"""What a DSL function's variables hold, down through containers and objects, so that a loop can see what it changed."""

from collections import deque
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from meshfold.frontends.dsl.values import Index, TensorRef, Tile

Snapshot = dict[str, Tile | str]
"""Tiles, and the text of every other value, by where they are held: `state.sums[0]`."""

_DEEPEST = 6


def snapshot(variables: Mapping[str, Any]) -> Snapshot:
    found: Snapshot = {}
    seen: dict[int, object] = {}
    pending = deque((name, value, 0) for name, value in variables.items())
    while pending:
        place, value, depth = pending.popleft()
        if isinstance(value, Tile):
            found[place] = value
        elif (text := _text_of(value)) is not None:
            found[place] = text
        elif id(value) not in seen and depth < _DEEPEST:
            seen[id(value)] = value
            pending += [(place + step, part, depth + 1) for step, part in _parts(value)]
    return found


def changes(before: Snapshot, after: Snapshot, tiles_alike: bool = False) -> list[str]:
    """The places that hold something else. Those that held anything before come first."""

    def is_same(old: Tile | str | None, new: Tile | str | None) -> bool:
        if isinstance(old, Tile) and isinstance(new, Tile):
            return tiles_alike or old is new
        return isinstance(old, str) and isinstance(new, str) and old == new

    return [place for place in before | after if not is_same(before.get(place), after.get(place))]


def _text_of(value: object) -> str | None:
    if isinstance(value, np.ndarray):
        return str(hash(value.tobytes()))
    is_plain = value is None or isinstance(value, int | float | complex | str | bytes | np.generic | Index | TensorRef)
    return repr(value) if is_plain else None


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]" if _text_of(key) else f"[{n}]", part) for n, (key, part) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque | set):
        return [(f"[{position}]", part) for position, part in enumerate(value)]
    if isinstance(value, ModuleType) or type(value).__module__.startswith("meshfold."):
        return []
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return [(f".{name}", getattr(value, name, None)) for name in names if not name.startswith("__")]
