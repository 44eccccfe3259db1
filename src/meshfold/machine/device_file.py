"""Turns a `ktdf_arch` device into a machine file, which lists what the device left unsaid under `assumed`.

The memories on the way from the outermost one to the compute units become the levels, and the units between two of
them the movers. The compute units that share the last memory are its datapaths.
"""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from meshfold.errors import Error
from meshfold.machine.device_graph import Device, Node, entries_of, number_of, read_device, shortest_paths
from meshfold.machine.schema import MAX_SIDE
from meshfold.support.mlir_syntax import Parametric, Type

_ASSUMED_RATE = 128
_ASSUMED_LANES = 64
_ASSUMED_HOME = {"size": 1 << 34, "latency_cycles": 200}
_ASSUMED_SCRATCHPAD = 1 << 20
_ASSUMED_REGISTERS = 2048


@dataclass(frozen=True)
class _Leg:
    """From one memory to the next, or between the last and a compute unit."""

    nodes: tuple[Node, ...]

    @property
    def unit(self) -> Node | None:
        """The one that moves the data."""
        units = [node for node in self.nodes[1:-1] if node.type == "exec_unit"]
        if len(units) > 1:
            raise Error(
                f"{units[1].place}: data from {self.nodes[0].name} to {self.nodes[-1].name} passes through both "
                f"{units[0].name} and {units[1].name}, and one unit must move it. Put a memory between them."
            )
        return units[0] if units else None

    def _property(self, name: str) -> list[Any]:
        return [source.links[target].get(f"ktdf_arch.{name}") for source, target in itertools.pairwise(self.nodes)]

    @property
    def rate(self) -> int | None:
        return min(filter(None, map(number_of, self._property("bandwidth"))), default=None)

    @property
    def granularity(self) -> int:
        """Each link offers some sizes of transfer, in bytes."""
        offers = (sizes for sizes in self._property("transfer_granularity") if isinstance(sizes, tuple))
        return math.lcm(*(min(filter(None, map(number_of, sizes)), default=1) for sizes in offers))


@dataclass(frozen=True)
class _Route:
    """A compute unit's legs each way, outermost first."""

    inward: list[_Leg]
    outward: list[_Leg]

    @property
    def memories(self) -> list[Node]:
        return [leg.nodes[0] for leg in self.inward]

    @property
    def unit(self) -> Node:
        return self.inward[-1].nodes[-1]


def as_machine_file(text: str, file: str) -> str:
    return _Translation(read_device(text, file)).text()


class _Translation:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.tables: dict[str, dict[str, Any]] = {}
        self.assumed = ["clock_ghz"]
        units = [node for node in device.nodes if node.type == "exec_unit"]
        marked = [unit for unit in units if unit.feature("compute")]
        self.computing = marked or [unit for unit in units if not (unit.feature("load") or unit.feature("store"))]
        memories = [node for node in device.nodes if node.type == "memory"]
        if not memories or not self.computing:
            raise Error(f"{device.place}: {device.name} has no {'compute unit' if memories else 'memory'}. Add one.")
        self.home = self._home_among(memories)
        self.routes = self._find_routes()

    def _home_among(self, memories: list[Node]) -> Node:
        """The one that KTIR's global space is mapped to. Else, of the outermost, the largest or the first."""
        spaces = entries_of(self.device.attributes.get("mem_space_mapping"))
        mapped = [kind for space, kind in spaces if isinstance(space, Parametric) and "global" in space.parameters]
        depth = min(len(memory.group) for memory in memories)
        outermost = [memory for memory in memories if len(memory.group) == depth]
        candidates = [memory for memory in memories if memory.name in mapped] or outermost
        sizes = [number_of(memory.attributes.get("size")) or 0 for memory in candidates]
        return candidates[sizes.index(max(sizes)) if all(sizes) else 0]

    def _find_routes(self) -> list[_Route]:
        computing = set(self.computing)
        inward, routes = shortest_paths(self.home, lambda node: node not in computing), list[_Route]()
        for unit in self.computing:
            outward = shortest_paths(unit, lambda node: node not in computing and node is not self.home)
            for paths, start, end in ((inward, self.home, unit), (outward, unit, self.home)):
                if end not in paths:
                    stuck = _names(node for node in paths if not node.links)
                    clue = f", and no datapath leaves {stuck}" if stuck else ""
                    raise Error(f"{end.place}: no path leads from {start.name} to {end.name}{clue}. Add a datapath.")
            route = _Route(_legs(inward[unit]), _legs(outward[self.home])[::-1])
            if route.memories != (back := [leg.nodes[-1] for leg in route.outward]):
                raise Error(
                    f"{unit.place}: {unit.name}'s operands come through {_names(route.memories)}, but its results "
                    f"leave through {_names(back)}. Both must use the same memories."
                )
            if len(route.memories) == 1:
                raise Error(f"{unit.place}: no scratchpad lies between {self.home.name} and {unit.name}. Add a memory.")
            if routes and _likeness(route) != _likeness(routes[0]):
                raise Error(
                    f"{unit.place}: this {unit.name} differs from the one at line {routes[0].unit.place.line} in its "
                    "lanes, or in the memories and units that feed it. All compute units must be alike."
                )
            routes.append(route)
        return routes

    def text(self) -> str:
        first = self.routes[0]
        middle = [_identifier(memory.name).lower() + "_group" for memory in first.memories[1:-1]]
        distinct = [name + "_" * middle[:place].count(name) for place, name in enumerate(middle)]
        levels = ["chip", *distinct, "core"]
        for depth, level in enumerate(levels):
            self._memory(level, depth)
            if depth:
                self._movers(level, depth)
            if depth + 1 < len(levels):
                self._array(level, depth)
        self._datapath()
        header = {"name": _identifier(self.device.name), "clock_ghz": 1.0, "levels": levels, "signals": "ordered"}
        sections = [_as_lines(header | {"assumed": self.assumed})]
        sections += [f"[{name}]\n{_as_lines(keys)}" for name, keys in self.tables.items()]
        return "\n".join(sections)

    def _set(self, table: str, key: str, given: object, assumed: object = None) -> Any:
        """To what the device gives, or else to what is assumed. Returns the value."""
        if given is None:
            self.assumed.append(f"{table}.{key}")
        return self.tables.setdefault(table, {}).setdefault(key, assumed if given is None else given)

    def _memory(self, level: str, depth: int) -> None:
        route, table = self.routes[0], f"{level}.memory"
        feeding = max(depth - 1, 0)  # Nothing feeds the home, so it has the legs that leave it.
        memory, legs = route.memories[depth], (route.inward[feeding], route.outward[feeding])
        self._set(table, "name", _identifier(memory.name))
        size = _ASSUMED_SCRATCHPAD if depth else _ASSUMED_HOME["size"]
        self._set(table, "size", number_of(memory.attributes.get("size")), size)
        # A device gives the rates of links. What a memory delivers to all of them together, it does not say.
        self._set(table, "bytes_per_cycle", _slowest(legs) if depth else None, _slowest(legs) or _ASSUMED_RATE)
        granularity = self._set(table, "transfer_bytes", math.lcm(*(leg.granularity for leg in legs)))
        self._set(table, "alignment", math.lcm(granularity, 8))
        if not depth:
            self._set(table, "latency_cycles", None, _ASSUMED_HOME["latency_cycles"])

    def _movers(self, level: str, depth: int) -> None:
        route = self.routes[0]
        inner, legs = route.memories[depth], (route.inward[depth - 1], route.outward[depth - 1])
        movers = [
            leg.unit.name if leg.unit else f"{inner.name}_{way}" for leg, way in zip(legs, ("in", "out"), strict=True)
        ]
        # Refuses a memory that several units fill.
        self._count(lambda route: route.memories[depth], lambda route: route.inward[depth - 1].unit, most=1)
        directions = ("both", "both") if movers[0] == movers[1] else ("in", "out")
        for mover, direction in zip(movers, directions, strict=True):
            self._set(f"{level}.movers.{_identifier(mover)}", "direction", direction)

    def _array(self, level: str, depth: int) -> None:
        count = self._count(lambda route: route.memories[depth], lambda route: route.memories[depth + 1], MAX_SIDE)
        outer, inner = self.routes[0].memories[depth : depth + 2]
        near = shortest_paths(inner, lambda node: node.type != "memory" and node not in self.computing)
        siblings = {route.memories[depth + 1] for route in self.routes} - {inner}
        is_joined = not siblings.isdisjoint(near)
        rate = _slowest((self.routes[0].inward[depth], self.routes[0].outward[depth]))
        self._set(f"{level}.array", "shape", [count, 1])
        table = f"{level}.networks.{_identifier(outer.name)}_paths"
        self._set(table, "peers", is_joined)
        self._set(table, "topology", None if is_joined else "mesh", "torus")
        # Without a ring, each instance has a path of its own, so only the ports at the ends can be full.
        paths = 1 if is_joined else count
        self._set(table, "bytes_per_cycle", rate and rate * paths, _ASSUMED_RATE * paths)
        self._set(table, "hop_cycles", None if is_joined else 0, 1)

    def _datapath(self) -> None:
        route, table = self.routes[0], "core.datapath"
        unit, legs = route.unit, (route.inward[-1], route.outward[-1])
        self._set(table, "count", self._count(lambda route: route.memories[-1], lambda route: route.unit, MAX_SIDE))
        self._set(table, "units", [_identifier((each or unit).name) for each in (legs[0].unit, unit, legs[1].unit)])
        used = {memory for route in self.routes for memory in route.memories}
        private = (node for node in self.device.nodes if node.type == "memory" and node.group == unit.group)
        if registers := next((node for node in private if node not in used), None):
            self._set(table, "register_file", _identifier(registers.name))
        self._set(table, "registers", registers and number_of(registers.attributes.get("size")), _ASSUMED_REGISTERS)
        for key, leg in zip(("unpack_bytes_per_cycle", "pack_bytes_per_cycle"), legs, strict=True):
            self._set(table, key, leg.rate, _ASSUMED_RATE)
        lanes = self._set("core.vector", "lanes", _lanes(unit), _ASSUMED_LANES)
        self._set(table, "tile", [1, lanes])
        # Products run on the vector unit, a multiply-add to a lane.
        self._set("core.matrix", "shape", [1, lanes, 1])
        for name in ("core.vector", "core.matrix"):
            self._set(name, "cycles.default", None, 1)
        for function in ("exp", "log", "recip", "rsqrt"):  # Dataflow IR has an operation for each.
            self._set("core.vector", f"cycles.{function}", 1)

    def _count(self, holder: Callable[[_Route], Node], member: Callable[[_Route], Node | None], most: int) -> int:
        """How many members each holder has. All must have the same number."""
        counts = Counter(outer for outer, _ in dict.fromkeys((holder(route), member(route)) for route in self.routes))
        first, count = next(iter(counts.items()))
        for other, own in counts.items():
            if own != count or own > most:
                limit = f"the one at line {first.place.line} has {count}" if own != count else f"the limit is {most}"
                raise Error(f"{other.place}: this {other.name} serves {own} memories or units, but {limit}.")
        return count


def _as_lines(keys: dict[str, Any]) -> str:
    """JSON spells these values as TOML does."""
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def _legs(path: list[Node]) -> list[_Leg]:
    ends = [0, *(n for n, node in enumerate(path[1:-1], 1) if node.type == "memory"), len(path) - 1]
    return [_Leg(tuple(path[start : end + 1])) for start, end in itertools.pairwise(ends)]


def _slowest(legs: Iterable[_Leg]) -> int | None:
    return min((leg.rate for leg in legs if leg.rate), default=None)


def _likeness(route: _Route) -> object:
    legs = (*route.inward, *route.outward)
    sizes = [number_of(memory.attributes.get("size")) for memory in route.memories]
    return sizes, [(leg.unit and leg.unit.attributes.get("kind"), leg.rate) for leg in legs], _lanes(route.unit)


def _lanes(unit: Node) -> int | None:
    """For f16, else for whichever type has the most."""
    simd = unit.feature("simd")
    entries = entries_of(simd.get("lanes")) if isinstance(simd, dict) else []
    halves = [lanes for kind, lanes in entries if kind == Type("f16")]
    return max(filter(None, map(number_of, halves or [lanes for _, lanes in entries])), default=None)


def _names(nodes: Iterable[Node]) -> str:
    return ", ".join(node.name for node in nodes)


def _identifier(name: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return plain if plain[:1].isalpha() else f"u{plain}"
