"""A way for every launch, and a shard map for every tensor, that together take the least time.

Launches and tensors are the nodes of one graph. A launch costs its own time, and a link the collectives between the map
in which a tensor is held and the one that the launch needs. Weights never travel: they are stored as they are needed,
at a price for each byte.

Entries are solved in turn, the one that does least with its weights first. It settles the state for the others.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array, Tensor
from meshfold.ir import tile
from meshfold.ir.lengths import varies
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.sharding import WHOLE, ShardMap, shard_shape
from meshfold.ir.tile import Kernel
from meshfold.search.mesh.elimination import Table, cheapest
from meshfold.search.mesh.pins import MeshPins
from meshfold.search.mesh.routes import NEVER, Router
from meshfold.search.mesh.ways import Way, Ways

_READS_FOR_A_COPY = 4
"""A weight is stored a second time only to save the time in which it could be read so often."""
_TIE = 1e-3
"""Of the time to read a tensor. Where nothing else differs, the smaller shard wins."""


Needs = tuple[tuple[ShardMap, ...], ...]
"""For each of a launch's ways, the maps in which its pieces need a tensor."""


class Choice(NamedTuple):
    ways: Sequence[Way]
    homes: Mapping[str, ShardMap]
    cycles: float
    """Roughly, and without the price of memory. It is NEVER or more if the pins cannot all be met."""


class _Use(NamedTuple):
    """All that decides what passes between a launch and one of its tensors."""

    needs: Needs
    tensor: Tensor
    is_written: bool
    can_travel: bool


class _Binding(NamedTuple):
    """A launch, by its number, with its own name for a variable and the Module's."""

    number: int
    own: str
    name: str


class Chooser:
    def __init__(
        self, module: Module, ways: Ways, router: Router, pins: MeshPins, cycles_of: Callable[[int, Kernel], float]
    ) -> None:
        """`cycles_of` times a kernel that a launch, by its number, comes to."""
        self.module, self.router, self.cycles_of = module, router, cycles_of
        self.whole: ShardMap = (WHOLE,) * len(router.sizes)
        self.last_writers = {name: number for number, x in enumerate(module.launches) for name in x.written}
        self.writes = Counter(name for launch in module.launches for name in launch.written)
        self._link = cache(self._costs_of_use)
        self._copies = cache(self._bytes_copied)
        # Like launches have the very same list of ways, so those two go by its identity, and keep it alive.
        self._known_needs: dict[tuple[int, str], tuple[Sequence[Way], Needs]] = {}
        self._known_times: dict[tuple[int, float], Array] = {}

        possible = [[ways.unsplit(x.kernel)] if x.views else ways.of(x.kernel) for x in module.launches]
        self.ways = [pins.allowed_ways(number, each) for number, each in enumerate(possible)]
        self.maps = {name: pins.allowed_maps(name, each) for name, each in self._maps_of_use(possible, pins).items()}

    def choose(self, entries: Sequence[str], scarcity: float) -> Choice:
        """With a `scarcity` of 1, to keep a byte on a chip costs as much as to read it once."""
        ways: dict[int, Way] = {}
        homes: dict[str, ShardMap] = {}
        stored: defaultdict[str, set[ShardMap]] = defaultdict(set)
        cycles = 0.0
        for entry in entries:
            numbers = [number for number, launch in enumerate(self.module.launches) if launch.entry == entry]
            chosen, held, more = self._solve(numbers, scarcity, homes, stored)
            ways, homes, cycles = ways | chosen, homes | held, cycles + more
            for number, way in chosen.items():
                for own, runs in way.uses():
                    stored[self.module.launches[number].bound[own]].add(runs)
        unused = {name: maps[0] for name, maps in self.maps.items() if name not in homes}
        return Choice([ways[number] for number in sorted(ways)], homes | unused, cycles)

    def conflict_in(self, choice: Choice) -> str:
        """Says what is at odds in a choice whose cycles are NEVER."""
        for number, (launch, way) in enumerate(zip(self.module.launches, choice.ways, strict=True)):
            place = self.ways[number].index(way)
            for own, name in launch.bound.items():
                if self._is_weight(name):
                    is_met = set(self._needs(self.ways[number], own)[place]) <= set(self.maps[name])
                else:
                    is_met = self._link(self._use(number, own), (choice.homes[name],))[place, 0] < NEVER
                if not is_met:
                    called = self.module.variables[name].source_name or name
                    return f"launch {number}, split as '{way}', cannot have {called} as it must lie"
        return "a sum cannot be scattered so"

    def _solve(
        self, numbers: list[int], scarcity: float, homes: Mapping[str, ShardMap], stored: Mapping[str, set[ShardMap]]
    ) -> tuple[dict[int, Way], dict[str, ShardMap], float]:
        launches, variables = self.module.launches, self.module.variables
        price = (scarcity + _TIE) / self.router.chip.peak_bandwidth
        passing_price = scarcity / self.router.chip.peak_bandwidth / len(numbers)  # For what lasts about one launch.
        bindings = [
            _Binding(number, own, name)
            for number in numbers
            for own, name in launches[number].bound.items()
            if not self._is_weight(name)
        ]
        maps = {name: (homes[name],) if name in homes else self.maps[name] for _, _, name in bindings}
        nodes = {key: node for node, key in enumerate([*numbers, *maps])}

        times = [self._times(number) for number in numbers]
        costs = [
            time + self._weights_cost(number, price, stored) + self._bytes_of_sums(number) * passing_price
            for number, time in zip(numbers, times, strict=True)
        ]
        for name, own_maps in maps.items():
            nbytes = np.array([self.router.shard_bytes(variables[name].tensor, runs) for runs in own_maps])
            costs.append(nbytes * (passing_price if variables[name].role is Role.TEMPORARY else price))

        # Like launches that read one tensor share the collective that brings it to them.
        alike = Counter((launches[number].kernel, own, name) for number, own, name in bindings)
        links, links_with_memory = [], []
        for number, own, name in bindings:
            use, ends = self._use(number, own), (nodes[number], nodes[name])
            travel = _shared(self._link(use, maps[name]), alike[launches[number].kernel, own, name])
            memory = self._copies(use, maps[name]) * passing_price if scarcity else 0
            links.append(Table(ends, travel))
            links_with_memory.append(Table(ends, travel + memory))

        chosen = cheapest(costs, links_with_memory)
        cycles = sum(time[way] for time, way in zip(times, chosen, strict=False))
        cycles += sum(link.costs[tuple(chosen[node] for node in link.nodes)] for link in links)
        ways = {number: self.ways[number][chosen[nodes[number]]] for number in numbers}
        return ways, {name: each[chosen[nodes[name]]] for name, each in maps.items()}, float(cycles)

    def _is_weight(self, name: str) -> bool:
        return self.module.variables[name].role is Role.WEIGHT

    def _maps_of_use(self, possible: Sequence[Sequence[Way]], pins: MeshPins) -> dict[str, tuple[ShardMap, ...]]:
        """The maps in which each variable may be held.

        Some launch must have a use for one. A launch that the variable cannot travel to must be able to take it.
        """
        wanted = {name: dict.fromkeys([self.whole, pins.map_of(name) or self.whole]) for name in self.module.variables}
        required: dict[str, set[ShardMap]] = {}
        for number, (launch, ways) in enumerate(zip(self.module.launches, possible, strict=True)):
            for own, name in launch.bound.items():
                maps = dict.fromkeys(chain.from_iterable(self._needs(ways, own)))
                wanted[name] |= maps
                if not self._is_weight(name) and not self._can_travel(number, own):
                    required[name] = required.get(name, set(maps)) & maps.keys()
        # What one entry returns may be passed to another.
        passed = self.module.having(Role.INPUT, Role.OUTPUT) if self.module.entries else ()
        required |= {name: {self.whole} for name in passed}
        for name, shape in self.module.results:
            if varies(shape):  # Its whole shape can be known only from that of a shard.
                wanted[name] = {runs: None for runs in wanted[name] if shard_shape(shape, runs, self.router.sizes)}

        def can_hold(name: str, runs: ShardMap) -> bool:
            is_taken = name not in required or runs in required[name]
            return is_taken and self.router.shard(self.module.variables[name].tensor, runs) is not None

        return {name: tuple(runs for runs in maps if can_hold(name, runs)) for name, maps in wanted.items()}

    def _needs(self, ways: Sequence[Way], own: str) -> Needs:
        key = id(ways), own
        if key not in self._known_needs:
            needs = tuple(tuple(runs for name, runs in way.uses() if name == own) for way in ways)
            self._known_needs[key] = ways, needs
        return self._known_needs[key][1]

    def _can_travel(self, number: int, own: str) -> bool:
        """Only a tensor's final values do. All that write it by turns, or read it meanwhile, need it as it lies."""
        launch = self.module.launches[number]
        name = launch.bound[own]
        if name not in self.writes:
            return self.module.variables[name].role is Role.INPUT
        if self.module.variables[name].role not in (Role.TEMPORARY, Role.OUTPUT):
            return False
        return number > self.last_writers[name] or (self.writes[name] == 1 and _only_writes(launch, name))

    def _use(self, number: int, own: str) -> _Use:
        launch = self.module.launches[number]
        name = launch.bound[own]
        tensor = self.module.variables[name].tensor
        return _Use(self._needs(self.ways[number], own), tensor, name in launch.written, self._can_travel(number, own))

    def _costs_of_use(self, use: _Use, maps: tuple[ShardMap, ...]) -> Array:
        """By way, and by the map in which the tensor is held."""

        def cycles(needed: ShardMap, held: ShardMap) -> float:
            if not use.can_travel:
                return NEVER * (needed != held)
            return self.router.route(use.tensor, *((needed, held) if use.is_written else (held, needed))).cycles

        return np.array([[sum(cycles(needed, held) for needed in needs) for held in maps] for needs in use.needs])

    def _bytes_copied(self, use: _Use, maps: tuple[ShardMap, ...]) -> Array:
        """The same for the memory of the copies that travel brings."""
        sizes = {runs: self.router.shard_bytes(use.tensor, runs) for needs in use.needs for runs in needs}
        return np.array([[sum(sizes[runs] for runs in needs if runs != held) for held in maps] for needs in use.needs])

    def _times(self, number: int) -> Array:
        """Of each way, with its own collectives. One that needs a weight as it may not lie never ends."""
        launch, ways = self.module.launches[number], self.ways[number]
        key = id(ways), self.cycles_of(number, launch.kernel)  # The same kernel may have another fidelity.
        if key not in self._known_times:
            pieces = (way.pieces[: 1 if way.sum and way.sum.is_result else None] for way in ways)
            working = [sum(self.cycles_of(number, piece.kernel) for piece in each) for each in pieces]
            self._known_times[key] = np.add(working, [self.router.summing(way).cycles for way in ways])
        times = self._known_times[key]
        for own, name in launch.bound.items():
            if self._is_weight(name):
                times = times + [NEVER * (not set(each) <= set(self.maps[name])) for each in self._needs(ways, own)]
        return times

    def _bytes_of_sums(self, number: int) -> Array:
        """Of the partial sums that each way leaves on a chip."""
        sums = (way.pieces[0].kernel.tensors[way.sum.tensor] if way.sum else None for way in self.ways[number])
        return np.array([each.dtype.nbytes(each.size) if each else 0 for each in sums])

    def _weights_cost(self, number: int, price: float, stored: Mapping[str, set[ShardMap]]) -> Array:
        costs = np.zeros(len(self.ways[number]))
        for own, name in self.module.launches[number].bound.items():
            if self._is_weight(name):
                tensor, copies = self.module.variables[name].tensor, stored.get(name, ())
                each = price + bool(copies) * _READS_FOR_A_COPY / self.router.chip.peak_bandwidth
                for way, needs in enumerate(self._needs(self.ways[number], own)):
                    lacking = (runs for runs in needs if runs not in copies and runs in self.maps[name])
                    costs[way] += each * sum(self.router.shard_bytes(tensor, runs) for runs in lacking)
        return costs


def _shared(cycles: Array, launches: int) -> Array:
    return np.where(cycles < NEVER, cycles / launches, NEVER)


def _only_writes(launch: Launch, name: str) -> bool:
    reads = (op for op in launch.kernel.accesses if isinstance(op, tile.LoadOp))
    return name in launch.written and all(launch.bound[op.access.data.tensor] != name for op in reads)
