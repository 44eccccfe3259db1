"""The constants of a machine file that measurements are to set, and the file with their new values.

Each belongs to a mechanism. None depends on a shape, a kernel or where a plan came from.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tomlkit

from meshfold.machine.machine import Machine
from meshfold.support.documents import flatten


class Constant(NamedTuple):
    name: str
    """A key, in which `*` stands for every network or mover."""
    keys: tuple[str, ...]
    value: float
    unit: float
    """A change that is small for it. It is fitted as the logarithm of itself plus this, so that it can leave zero."""
    least: float = 0.0
    most: float = math.inf


def constants_of(machine: Machine) -> list[Constant]:
    tables = {name: level.model_dump() for name, level in machine.levels.items()}
    values = dict(flatten(machine.header.model_dump() | tables))
    constants = []
    for name, unit, *bounds in _candidates(machine):
        start, _, end = name.partition("*")
        keys = tuple(key for key in values if key == name or (end and key.startswith(start) and key.endswith(end)))
        if keys and values[keys[0]] is not None:
            alike = len({values[key] for key in keys}) == 1
            groups = {name: keys} if alike else {key: (key,) for key in keys}
            constants += [Constant(title, own, values[own[0]], unit, *bounds) for title, own in groups.items()]
    return constants


def _candidates(machine: Machine) -> Iterator[tuple[Any, ...]]:
    home, leaf = machine.home, machine.leaf
    yield "start_cycles", 200
    yield f"{home}.memory.efficiency", 4, 0.05, 1
    yield f"{home}.memory.latency_cycles", 40
    yield f"{home}.memory.access_cycles", 5
    for name, level in machine.levels.items():
        yield f"{name}.networks.*.entry_cycles", 20
        yield f"{name}.networks.*.contention_loss", 0.3, 0, 10
        yield f"{name}.networks.*.reply_loss", 0.3, 0, 10
        yield f"{name}.networks.*.acknowledge_cycles", 1
        if all(network.multicast_setup_cycles for network in level.networks.values()):  # With 0, no path is reserved.
            yield f"{name}.networks.*.multicast_setup_cycles", 40, 0.1
        yield f"{name}.chips.start_cycles", 500
        yield f"{name}.chips.step_cycles", 500
        yield f"{name}.chips.fill_bytes", 4096
        yield f"{name}.chips.send_bytes_per_cycle", 1, 0.01
        for pattern in ("line_gather", "ring_gather", "line_sum", "ring_sum"):
            yield f"{name}.chips.{pattern}_efficiency", 0.01, 0.01, 1
        for cost in ("read", "write", "address", "sync"):
            yield f"{name}.movers.*.{cost}_cycles", 10, 1
    yield f"{leaf}.matrix.overhead_cycles", 3
    yield f"{leaf}.matrix.operand_bytes_per_cycle", 1, 1
    yield f"{leaf}.matrix.line_stall", 0.5, 0, 2
    yield f"{leaf}.datapath.setup_cycles", 20
    yield f"{leaf}.datapath.subblock_cycles", 20
    if machine.has_packer:
        yield f"{leaf}.datapath.accumulate_bytes_per_cycle", 1, 1
        yield f"{leaf}.datapath.pack_stall", 0.3, 0, 1
        yield f"{leaf}.datapath.fence_cycles", 40
    for function in ("default", "exp", "erf"):
        yield f"{leaf}.vector.cycles.{function}", 1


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
