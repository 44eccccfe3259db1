"""The constants of a machine file that measurements are to set, and the file with their new values.

Each belongs to a mechanism. None depends on a shape, a kernel or where a plan came from.
"""

import math
import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from meshfold.machine.machine import Machine
from meshfold.machine.process import names_a_table
from meshfold.support.documents import flatten


class Constant(NamedTuple):
    name: str
    """A key, in which `*` stands for every network or mover."""
    keys: tuple[str, ...]
    value: float
    unit: float
    """A change that is small for it. It is fitted as the logarithm of itself plus this, so that it can leave zero."""
    least: float
    most: float


class _Candidate(NamedTuple):
    """A constant, if the machine has its key."""

    name: str
    unit: float
    least: float = 0.0
    most: float = math.inf


def constants_of(machine: Machine) -> list[Constant]:
    """Networks or movers whose values are alike share one constant. Otherwise each has its own."""
    tables = {name: level.model_dump() for name, level in machine.levels.items()}
    values = dict(flatten(machine.header.model_dump() | tables))
    constants = []
    for name, unit, least, most in _candidates(machine):
        keys = tuple(key for key in values if fnmatchcase(key, name) and values[key] is not None)
        are_alike = len({values[key] for key in keys}) == 1
        groups = {name: keys} if are_alike else {key: (key,) for key in keys}
        constants += [Constant(title, own, values[own[0]], unit, least, most) for title, own in groups.items()]
    return constants


def _candidates(machine: Machine) -> Iterator[_Candidate]:
    home, leaf = machine.home, machine.leaf
    yield _Candidate("start_cycles", unit=200)
    yield _Candidate(f"{home}.memory.efficiency", unit=4, least=0.05, most=1)
    yield _Candidate(f"{home}.memory.latency_cycles", unit=40)
    yield _Candidate(f"{home}.memory.access_cycles", unit=5)
    for name, level in machine.levels.items():
        yield _Candidate(f"{name}.networks.*.entry_cycles", unit=20)
        yield _Candidate(f"{name}.networks.*.contention_loss", unit=0.3, most=10)
        yield _Candidate(f"{name}.networks.*.reply_loss", unit=0.3, most=10)
        yield _Candidate(f"{name}.networks.*.acknowledge_cycles", unit=1)
        if all(network.multicast_setup_cycles for network in level.networks.values()):  # With 0, no path is reserved.
            yield _Candidate(f"{name}.networks.*.multicast_setup_cycles", unit=40, least=0.1)
        yield _Candidate(f"{name}.chips.start_cycles", unit=500)
        yield _Candidate(f"{name}.chips.step_cycles", unit=500)
        yield _Candidate(f"{name}.chips.fill_bytes", unit=4096)
        yield _Candidate(f"{name}.chips.send_bytes_per_cycle", unit=1, least=0.01)
        for pattern in ("line_gather", "ring_gather", "line_sum", "ring_sum"):
            yield _Candidate(f"{name}.chips.{pattern}_efficiency", unit=0.01, least=0.01, most=1)
        for cost in ("read", "write", "address", "sync"):
            yield _Candidate(f"{name}.movers.*.{cost}_cycles", unit=10, least=1)
    yield _Candidate(f"{leaf}.matrix.overhead_cycles", unit=3)
    yield _Candidate(f"{leaf}.matrix.operand_bytes_per_cycle", unit=1, least=1)
    yield _Candidate(f"{leaf}.matrix.line_stall", unit=0.5, most=2)
    yield _Candidate(f"{leaf}.datapath.setup_cycles", unit=20)
    yield _Candidate(f"{leaf}.datapath.subblock_cycles", unit=20)
    if machine.has_packer:
        yield _Candidate(f"{leaf}.datapath.accumulate_bytes_per_cycle", unit=1, least=1)
        yield _Candidate(f"{leaf}.datapath.pack_stall", unit=0.3, most=1)
        yield _Candidate(f"{leaf}.datapath.fence_cycles", unit=40)
    for function in ("default", "exp", "erf"):
        yield _Candidate(f"{leaf}.vector.cycles.{function}", unit=1)


def with_values(text: str, fitted: Mapping[str, float], errors: Mapping[str, tuple[float, float]]) -> str:
    """A machine file's text, with its other lines and comments as they were."""
    document = tomlkit.parse(text)
    for key, value in fitted.items():
        *path, last = key.split(".")
        table: Any = document
        for name in path:
            table = table.setdefault(name, tomlkit.table(is_super_table=name != path[-1]))
        table[last] = value
        if not isinstance(table, tomlkit.items.InlineTable):
            table.item(last).comment("fitted").trivia.comment_ws = "  "
    document["calibrated"] = list(errors)
    document["errors"] = {name: [round(error, 3) for error in pair] for name, pair in errors.items()}
    return tomlkit.dumps(document)


def moved(text: str, origin: Path, folder: Path) -> str:
    """A machine file's text for another folder. It names its process's table from its own."""
    document = tomlkit.parse(text)
    process = document.get("process")
    table, key = (process, "node") if isinstance(process, dict) else (document, "process")
    node = str(table.get(key, "")).strip()
    if names_a_table(node) and not Path(node).is_absolute():
        table[key] = os.path.relpath((origin / node).resolve(), folder.resolve())
    return tomlkit.dumps(document)
