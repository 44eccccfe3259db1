"""Finds, reads and checks machine files."""

import copy
import os
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from meshfold.errors import Error, unknown
from meshfold.machine import host
from meshfold.machine.kinds import read_kinds
from meshfold.machine.machine import Machine
from meshfold.machine.process import gives_every_figure, overruling_keys, read_process, with_energies
from meshfold.machine.schema import MAX_BANKS, Array, Header, Level, Position
from meshfold.machine.structure import structural_problems
from meshfold.support import documents
from meshfold.support.files import read_text

FORMAT = 1
NODE_KEY = "process.node"
_PRESETS = Path(__file__).parent / "presets"


@cache
def presets() -> tuple[str, ...]:
    return tuple(sorted([*host.TARGETS, *(path.stem for path in _PRESETS.glob("*.toml"))]))


def machine_file(target: str | os.PathLike[str]) -> Path:
    name = os.fspath(target)
    if name.strip().lower() in presets():
        return _PRESETS / f"{name.strip().lower()}.toml"
    if Path(name).suffix or Path(name).is_file():
        return Path(name)
    raise Error(f"{unknown('target', name, presets())} Or give the path of a machine file.")


def machine_text(target: str | os.PathLike[str]) -> str:
    path = machine_file(target)
    if _is_device(path):
        from meshfold.machine.device_file import as_machine_file

        return as_machine_file(read_text(path), str(path))
    if _is_preset(path) and path.stem in host.TARGETS:
        return host.host_text(path.stem)
    return read_text(path)


def load_machine(target: str | os.PathLike[str], changes: Mapping[str, Any] | None = None) -> Machine:
    """A preset or a machine file, with `changes` made to its dotted keys."""
    path = machine_file(target)
    return parse_machine(machine_text(target), _name_in_messages(path), changes, _is_preset(path))


def changed_text(target: str | os.PathLike[str], changes: Mapping[str, Any]) -> str:
    """A machine file that needs no other, and describes the same machine as `load_machine` gives."""
    import tomlkit

    path = machine_file(target)
    document = _document(machine_text(target), str(path), changes, _is_preset(path))
    if "process" not in document["levels"]:  # A level may have taken the name.
        document["process"] = load_machine(target, changes).process.model_dump()
    return tomlkit.dumps(document)


def _is_preset(path: Path) -> bool:
    return path.parent == _PRESETS


def _name_in_messages(path: Path) -> str:
    """A line's number in a device's translation is one of what `meshfold targets` prints."""
    if _is_device(path):
        return f"meshfold targets {path}"
    return path.name if _is_preset(path) else str(path)


def _is_device(path: Path) -> bool:
    """Whether this is one of IBM's device files, which is translated to a machine file."""
    return path.suffix.lower() == ".mlir"


def parse_machine(text: str, file: str, changes: Mapping[str, Any] | None = None, is_preset: bool = False) -> Machine:
    document, folder = _document(text, file, changes or {}, is_preset), Path(file).parent
    if changes:
        file, text = f"{file} with --set", ""  # A bad key's line may not be to blame.
        documents.check_format(document, FORMAT, file)

    tables = {key: document.pop(key) for key in list(document) if _is_level(document, key)}
    process = read_process(document.pop("process", {}), file, text, folder)
    header = documents.validate(Header, document | {"process": process}, file, text)
    for name in tables.keys() - header.levels:
        raise unknown("level", name, header.levels, documents.locate(file, text, [name]))

    leaf = header.levels[-1]
    given_kinds = tables.get(leaf, {}).pop("kinds", {})
    stated = {name: _read_level(tables.get(name, {}), name, file, text) for name in header.levels}
    home = next((name for name, level in stated.items() if level.memory), "")
    levels = {name: with_energies(level, process, is_home=name == home) for name, level in stated.items()}
    machine = Machine(header, levels, read_kinds(given_kinds, tables.get(leaf, {}), leaf, process, file, text))

    for key, problem in structural_problems(machine):
        raise Error(f"{documents.locate(file, text, key.split('.'))}: {key} {problem}.")
    for key in map(full_key, changes or {}):
        if key.startswith("process.") and (own := overruling_keys(key.removeprefix("process."), stated, home)):
            raise Error(f"{key} would have no effect, as the machine states {' and '.join(own)}. Set that instead.")
    return machine


def full_key(key: str) -> str:
    """`process` is short for its `node`."""
    return NODE_KEY if key.strip() == "process" else key.strip()


def _document(text: str, file: str, changes: Mapping[str, Any], is_preset: bool) -> dict[str, Any]:
    """A file's tables, with its base's beneath them and the changes above."""
    document = copy.deepcopy(_unchanged_document(text, file, is_preset))
    if NODE_KEY in map(full_key, changes) and _states_its_process(document):
        raise Error(f"{NODE_KEY} would have no effect, as {file} states every figure of its process. Leave those out.")
    for typed, value in changes.items():
        key = full_key(typed)
        _check_names_a_part(document, key)
        documents.assign(document, key, value)
        if isinstance(assumed := document.get("assumed"), list) and key in assumed:
            assumed.remove(key)
    return document


@lru_cache(maxsize=8)
def _unchanged_document(text: str, file: str, is_preset: bool) -> dict[str, Any]:
    """A sweep loads one file for every machine, and parsing it is most of that work."""
    document = documents.parse_toml(text, file)
    documents.check_format(document, FORMAT, file)
    document.setdefault("name", Path(file).stem)
    if isinstance(document.get("process"), str):
        document["process"] = {"node": document["process"]}
    return _on_base(document, file, text, is_preset)


def _states_its_process(document: dict[str, Any]) -> bool:
    return isinstance(table := document.get("process"), dict) and gives_every_figure(table)


def _is_level(document: dict[str, Any], key: str) -> bool:
    """The header has two tables of its own, unless a level has taken the name."""
    levels = document.get("levels")
    is_the_headers = key in ("errors", "process") and not (isinstance(levels, list) and key in levels)
    return isinstance(document[key], dict) and not is_the_headers


def _on_base(document: dict[str, Any], file: str, text: str, is_preset: bool) -> dict[str, Any]:
    """A file may give only its differences from a preset. Only our own are known to leave its calibration valid."""
    if "base" not in document:
        return document
    if (name := str(document.pop("base")).lower()) not in presets():
        raise unknown("preset", name, presets(), documents.locate(file, text, ["base"]))
    base = documents.parse_toml(machine_text(name), name)
    merged = _on_base(base, name, "", is_preset=True) | {"description": ""}
    merged |= {} if is_preset else {"calibrated": [], "errors": {}}
    documents.overlay(merged, document)
    return merged


def _check_names_a_part(document: dict[str, Any], key: str) -> None:
    """A misspelt network or mover would otherwise be added beside the one that was meant."""
    match key.split("."):
        case [level, "networks" | "movers" | "kinds" as parts, name, _, *_] if name != "*":
            known = table.get(parts) if isinstance(table := document.get(level), dict) else None
            if isinstance(known, dict) and name not in known:
                raise unknown(parts.removesuffix("s"), name, known, f"--set {key}")


def _read_level(table: dict[str, Any], name: str, file: str, text: str) -> Level:
    if isinstance(memory := table.get("memory"), dict) and isinstance(memory.get("banks"), str):
        array = documents.validate(Array, table.get("array", {}), file, text, [name, "array"])
        place = documents.locate(file, text, [name, "memory", "banks"])
        memory["banks"] = _banks_at(memory["banks"].lower().split(), array, place)
    return documents.validate(Level, table, file, text, [name])


def _banks_at(words: list[str], array: Array, place: str) -> list[Position]:
    """Banks that are given by words follow the array's shape: one at each instance, or at each along some edges."""
    columns, rows = array.positions
    regions = {
        "each": (columns, rows),
        "west": (columns[:1], rows),
        "east": (columns[-1:], rows),
        "north": (columns, rows[:1]),
        "south": (columns, rows[-1:]),
    }
    for word in set(words) - regions.keys():
        raise unknown("place for banks", word, regions, place)
    chosen = [regions[word] for word in words]
    if (count := sum(len(xs) * len(ys) for xs, ys in chosen)) > MAX_BANKS:
        raise Error(f"{place}: this makes {count:,} banks; the limit is {MAX_BANKS:,}. Use fewer, or a smaller array.")
    return [(x, y) for xs, ys in chosen for y in ys for x in xs]
