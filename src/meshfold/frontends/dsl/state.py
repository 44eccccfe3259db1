"""What a DSL function's variables hold, down through containers and objects, so that a loop can see what it changed."""

import array
import contextlib
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from meshfold.frontends.dsl.values import Index, TensorRef, Tile
from meshfold.ir.lengths import Length

Snapshot = dict[str, Tile | str]
"""Tiles, and the text of every other value, by where they are held: `state.sums[0]`."""

_DEEPEST = 6
_PLAIN = (
    int,
    float,
    complex,
    str,
    bytes,
    bytearray,
    array.array,
    itertools.count,
    np.generic,
    Length,
    Index,
    TensorRef,
)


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


def changes(before: Snapshot, after: Snapshot, is_own: Callable[[Tile], bool] = lambda tile: False) -> list[str]:
    """The places that hold something else. Those that held anything before come first.

    One step's own tile may give way to the next step's own. That is a temporary, where any other change is state.
    """
    earlier = {held.value for held in before.values() if isinstance(held, Tile)}

    def is_same(old: Tile | str | None, new: Tile | str | None) -> bool:
        if isinstance(old, Tile) and isinstance(new, Tile):
            return old.value is new.value or (is_own(old) and is_own(new) and new.value not in earlier)
        return isinstance(old, str) and isinstance(new, str) and old == new

    return [place for place in before | after if not is_same(before.get(place), after.get(place))]


def globals_of(code: CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Those that some code names, or code within it."""
    named = {name: namespace[name] for name in code.co_names if name in namespace}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            named |= globals_of(inner, namespace)
    return named


def _text_of(value: object) -> str | None:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return str(hash(value.tobytes()))
    return repr(value) if value is None or isinstance(value, _PLAIN) else None


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]" if _text_of(key) else f"[{n}]", part) for n, (key, part) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque | set | np.ndarray):
        items = value.flat if isinstance(value, np.ndarray) else value
        return [(f"[{position}]", part) for position, part in enumerate(items)]
    module = value.__module__ if isinstance(value, FunctionType | type) else type(value).__module__
    if isinstance(value, ModuleType) or str(module).startswith("meshfold."):
        return []
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in names if not name.startswith("__")}
    return [(f".{name}", part) for name, part in (attributes | _hidden_in(value)).items()]


def _hidden_in(value: Any) -> dict[str, Any]:
    """What functions and iterators remember between calls."""
    if isinstance(value, FunctionType):
        remembered = {"defaults": value.__defaults__}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                remembered[name] = cell.cell_contents
        return remembered
    if isinstance(value, GeneratorType) and value.gi_frame:
        return {"position": value.gi_frame.f_lasti, **value.gi_frame.f_locals}
    return {"remaining": operator.length_hint(value)} if isinstance(value, Iterator) else {}
