"""The closed-form model of a whole plan, for a batch of candidate blocks.

A run fills its pipeline, goes as fast as its slowest resource allows, and drains. `Terms` has each way in which that
can be limited. `work.py` models the computing, and `traffic.py` each access's transfers.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from meshfold.ir.flow import Buffer, ComputeOp, MergeOp, SpreadOp, overlays
from meshfold.lowering.holding import limited_parts
from meshfold.lowering.interleave_units import is_product
from meshfold.lowering.keep_in_place import overwritten_loads
from meshfold.plan.plan import Placement
from meshfold.plan.tiling import Count, Tiling, round_up
from meshfold.search.objective import score
from meshfold.search.traffic import Traffic, estimate_traffic
from meshfold.search.work import Work, estimate_work

_SHARPNESS = 12
"""Resources that are nearly as slow as the slowest still delay it now and then: a norm, not a maximum."""
_SHARPNESS_OF_QUEUES = 5
"""Packets queue for banks and for links in turn, so those delay each other more than computing and moving do."""
_RIVALS_IN_THE_WAY = 1 / 2
"""The share of another mover's reads that a multicast finds ahead of it."""
_JITTER = 0.2
"""Writes vary in length, so even a double-buffered one sometimes holds its core up."""
_SLACK = 0.01
"""Among equals, prefer the plan whose engines have least to do."""
_PASSING_IN_THE_WAY = 1 / 8
"""The share of passing blocks on that delays reads which are ahead, as both use the same links."""


class Cost(NamedTuple):
    cycles: Count
    """Or, for another objective than time, the score."""
    fullness: Count
    """The fullest memory's need over its room. A plan fits if this is at most 1."""
    holder_fullness: Count = 0.0
    """The same for the memory that keeps tensors between launches."""


class Terms(NamedTuple):
    """In cycles. The first four are whole runs, each as one resource would limit it. The rest add to the longest."""

    by_computing: Count
    by_writing: Count
    by_feeding: Count
    """The busiest mover that loads."""
    by_moving: Count
    """The busiest bank, link or mover."""
    rivalry: Count
    """Computing and moving delay each other where they are nearly level."""
    raggedness: Count
    """A ragged last wave computes less, yet still waits for whole blocks of its other operands."""
    slack: Count
    start: Count

    @property
    def cycles(self) -> Count:
        longest = _largest([self.by_computing, self.by_writing, self.by_feeding, self.by_moving])
        return longest + self.rivalry + self.raggedness + self.slack + self.start


class Model:
    """For one batch of blocks, in any family that spreads the axes as the first does."""

    def __init__(self, first: Tiling) -> None:
        self.work = estimate_work(first)
        self._overwritten = overwritten_loads(self.work.program)
        self._known: dict[object, Traffic] = {}
        """Most transfers are the same in similar plans."""

    def __call__(self, tiling: Tiling, placements: Mapping[str, Placement | None]) -> Cost:
        flows = self._flows(tiling, placements)
        fullness = {level: _fullness(tiling, self.work, own, level, placements) for level, own in flows.items()}
        of_holder = fullness.get(tiling.problem.machine.holder or "", 0.0)
        cycles = self._terms(tiling, flows).cycles
        if tiling.problem.objective != "time":
            cycles = score(tiling.problem, cycles, self._joules(tiling, flows))
        return Cost(cycles, _largest(fullness.values()), of_holder)

    def _joules(self, tiling: Tiling, flows: Mapping[str, list[Traffic]]) -> Count:
        machine = tiling.problem.machine
        moving = sum(flow.blocks * flow.picojoules for own in flows.values() for flow in own)
        datapaths = math.prod(level.used for level in tiling.levels.values()) * machine.core.datapath.count
        computing: Count = 0.0
        for op, cycles in self.work.by_operation.items():
            unit = machine.matrix if isinstance(op, ComputeOp) and is_product(op) else machine.vector
            computing = computing + cycles * unit.picojoules_a_cycle
        return (moving + datapaths * computing) * 1e-12

    def terms(self, tiling: Tiling, placements: Mapping[str, Placement | None]) -> Terms:
        return self._terms(tiling, self._flows(tiling, placements))

    def _flows(self, tiling: Tiling, placements: Mapping[str, Placement | None]) -> dict[str, list[Traffic]]:
        """Each level's transfers. One depends on its own move, and on the decisions that are no access's."""
        flows: dict[str, list[Traffic]] = {}
        common = tuple(level.common_decisions() for level in tiling.levels.values())
        for level in tiling.problem.machine.staged:
            flows[level] = []
            for name, access in tiling.problem.accesses.items():
                placement = placements[access.access.tensor]
                if level not in tiling.problem.path(placement):
                    continue
                key = level, name, tiling.levels[level].moves[name], placement, common
                if key not in self._known:
                    self._known[key] = estimate_traffic(tiling, access, level, placement, name in self._overwritten)
                flows[level].append(self._known[key])
        return flows

    def _terms(self, tiling: Tiling, flows: Mapping[str, list[Traffic]]) -> Terms:
        work, transfers = self.work, _Transfers()
        for own in filter(None, flows.values()):
            transfers.add_level(own, work)
        waves = tiling.trips(tiling.waves())
        merging = _merging(tiling, work)
        computing = work.cycles + transfers.exposed + merging
        feeding = _largest([0.0, *transfers.loading])
        moving = _largest(transfers.limits)

        # The first wave loads all that is held, and nothing can be written before it ends.
        first_loaded = _largest([0.0, *transfers.first_waves]) + work.last_step
        first_computed = transfers.fill + work.cycles / waves
        first_wave = np.maximum(first_loaded, first_computed) + merging / waves
        later_waves = computing - (work.cycles + merging) / waves
        after_last_load = work.last_step + merging / waves
        first_written = _before_first_write(tiling, transfers.fill, first_loaded, first_wave)

        peak = np.maximum(computing, moving)
        cuts = [tiling.cuts[loop] for loop in tiling.waves()]
        unused_share = sum(1 - cut.share / (cut.block * cut.trips) for cut in cuts)
        return Terms(
            by_computing=first_wave + later_waves + transfers.drain,
            by_writing=first_written + transfers.writing,
            by_feeding=feeding + after_last_load + transfers.drain,
            by_moving=moving + after_last_load + transfers.pauses,
            rivalry=_norm(computing, moving, _SHARPNESS) - peak,
            raggedness=feeding * unused_share * feeding / peak / 2,
            slack=(computing + feeding) * _SLACK,
            start=tiling.problem.machine.header.start_cycles,
        )


@dataclass
class _Transfers:
    """Cycles, summed over the levels that blocks pass through."""

    fill: Count = 0.0
    """Until the first blocks have arrived."""
    drain: Count = 0.0
    """To write the last blocks."""
    writing: Count = 0.0
    exposed: Count = 0.0
    """For which the cores wait, between the first block and the last."""
    pauses: Count = 0.0
    """Between one step's last packet and the next one's first, the busiest resource may stand idle."""
    limits: list[Count] = field(default_factory=list)
    """How long each bank, link and mover is busy."""
    loading: list[Count] = field(default_factory=list)
    """For each mover that loads, until its last block."""
    first_waves: list[Count] = field(default_factory=list)
    """The same until the last block of the first wave."""

    def add_level(self, flows: list[Traffic], work: Work) -> None:
        loads, stores = _loads(flows), _stores(flows)
        self.fill = self.fill + _first_blocks(loads)
        self.drain = self.drain + sum(store.alone for store in stores)
        self.writing = self.writing + sum(store.blocks * store.alone for store in stores)
        self.pauses = self.pauses + _largest((1 + flow.count / flow.move.depth**2) * flow.latency for flow in flows)
        at_banks = sum(flow.blocks * flow.at_banks for flow in flows)
        self.limits.append(_norm(at_banks, _largest(_link_times(flows, with_sharing=True)), _SHARPNESS_OF_QUEUES))
        for mover in sorted({flow.move.mover for flow in flows}):
            own = [flow for flow in flows if flow.move.mover == mover]
            rivals = [load for load in loads if load.move.mover != mover]
            self._add_mover(own, rivals, work)

    def _add_mover(self, flows: list[Traffic], rivals: list[Traffic], work: Work) -> None:
        loads, stores = _loads(flows), _stores(flows)
        reading = _reading(loads) + _behind_rivals(loads, rivals)
        if loads:
            self.first_waves.append(reading * _share_in_first_wave(loads))
            self.loading.append(reading + sum((store.blocks - 1) * store.alone for store in stores))
        self.limits.append(reading + sum(store.blocks * store.alone for store in stores))
        self.exposed = self.exposed + sum(_exposed_load(load, work) for load in loads)
        self.exposed = self.exposed + sum(_exposed_store(store, loads, work) for store in stores)


def _before_first_write(tiling: Tiling, fill: Count, first_loaded: Count, first_wave: Count) -> Count:
    """A store within a loop starts with that loop, which may be a last pass over what earlier loops have read."""
    accesses = tiling.problem.accesses.values()
    moves = tiling.levels[tiling.problem.machine.leaf].moves
    if not any(access.is_store and access.loops for access in accesses):
        return first_wave
    reread = [access for access in accesses if len(access.sites) > 1]
    read_before = [1.0 if moves[access.name].hold else 1 - 1 / len(access.sites) for access in reread]
    return np.maximum(fill, first_loaded * max(read_before, default=0))


def _loads(flows: list[Traffic]) -> list[Traffic]:
    return [flow for flow in flows if not flow.access.is_store]


def _stores(flows: list[Traffic]) -> list[Traffic]:
    return [flow for flow in flows if flow.access.is_store]


def _largest(values: Iterable[Count]) -> Count:
    return reduce(np.maximum, values)


def _share_in_first_wave(loads: list[Traffic]) -> Count:
    first = sum(load.first_wave * (load.alone + load.sharing.passing) for load in loads)
    total = sum(load.blocks * (load.alone + load.sharing.passing) for load in loads)
    return np.minimum(first / total, 1)


def _first_blocks(loads: list[Traffic]) -> Count:
    if not loads:
        return 0.0
    fetched = np.maximum(sum(load.at_banks for load in loads), _largest(load.alone for load in loads))
    return fetched + _largest(load.sharing.spreading for load in loads)


def _reading(loads: list[Traffic]) -> Count:
    """A mover reads all its blocks of a step together, then passes on those that are shared."""
    if not loads:
        return 0.0
    fetchers = [load.move.fetcher for load in loads if load.is_shared]
    are_on_different_cores = "turn" in fetchers or set(fetchers) == {"diagonal", "antidiagonal"}
    on_one_core = _largest if are_on_different_cores and len(fetchers) == len(loads) else sum
    at_port = on_one_core(load.blocks * load.at_port for load in loads)
    at_banks = sum(load.blocks * load.at_banks for load in loads)
    on_links = _largest(_link_times(loads, with_sharing=False))
    latency = _largest(load.count * _unhidden_latency(load) for load in loads)
    reading = np.maximum(at_port + latency, at_banks)
    # Groups that cross and start at different places keep each other in step, so a chain holds one block at a time.
    in_step = len(fetchers) > 1 and set(fetchers) not in ({"first"}, {"last"})
    passing = sum(load.blocks * (load.sharing.spreading if in_step else load.sharing.passing) for load in loads)
    if not all(load.move.ahead for load in loads):
        return np.maximum(reading, on_links) + passing
    # Even when read ahead, a block shares links with the one that is being passed on.
    issuing = 0.0 if set(fetchers) == {"turn"} else on_one_core(load.blocks * load.issuing for load in loads)
    first_read = _largest(load.alone * load.is_shared for load in loads)
    return np.maximum(reading, _largest([issuing, on_links, first_read]) + passing) + passing * _PASSING_IN_THE_WAY


def _behind_rivals(loads: list[Traffic], rivals: list[Traffic]) -> Count:
    """A multicast takes its whole tree at once, so it waits for other movers' reads anywhere on it."""
    multicasts = [load for load in loads if load.sharing.is_multicast]
    networks = {network for load in multicasts for network, shares in enumerate(load.link_shares) if shares.any()}
    waits = [
        sum(rival.blocks * rival.on_links * rival.link_shares[network].max() for rival in rivals)
        for network in networks
    ]
    return _largest([0.0, *waits]) * _RIVALS_IN_THE_WAY


def _norm(one: Count, other: Count, sharpness: float) -> Count:
    larger = np.maximum(np.maximum(one, other), 1e-9)
    return larger * ((one / larger) ** sharpness + (other / larger) ** sharpness) ** (1 / sharpness)


def _unhidden_latency(load: Traffic) -> Count:
    return np.where(load.overlaps, np.maximum(load.latency - load.at_port, 0) / 2, load.latency)


def _link_times(flows: list[Traffic], with_sharing: bool) -> list[Count]:
    """For each network, how long its few busiest links are in use: each flow's own, and that of all together."""
    times = []
    all_shares: Count = sum(flow.link_shares for flow in flows)
    for network, together in enumerate(all_shares):
        users = [flow for flow in flows if flow.link_shares[network].any()]
        sharers = [flow for flow in flows if with_sharing and flow.is_shared and flow.network == network]
        together = together + sum(flow.sharing.crossings for flow in sharers)
        busiest = {int(np.argmax(together)), *(int(np.argmax(flow.link_shares[network])) for flow in users)}
        for link in busiest:
            carrying = sum(flow.blocks * flow.on_links * flow.link_shares[network, link] for flow in users)
            sharing = sum(flow.blocks * flow.sharing.sending * flow.sharing.crossings[link] for flow in sharers)
            times.append(sharing + carrying)
    return times


def _refills(flow: Traffic) -> Count:
    """How many times its slots are used again."""
    return np.maximum(flow.blocks / flow.slots - 1, 0)


def _exposed_load(load: Traffic, work: Work) -> Count:
    """The time, between the first block and the last, for which the cores wait on a load."""
    move = load.move
    has_no_spare_slot = move.depth == 1 + (move.ahead and not move.hold)
    waits = _refills(load) * (load.alone + load.sharing.spreading) if has_no_spare_slot else 0.0
    if not move.hold:
        return waits
    # Held blocks all arrive in the first pass over them, which may be too short for that.
    arriving = np.maximum(load.alone, load.sharing.passing) if move.ahead else load.alone + load.sharing.passing
    using = work.cycles / (load.blocks * load.passes)
    late_blocks = np.maximum((load.blocks if has_no_spare_slot else load.slots) - load.first_wave, 0)
    return np.maximum(waits, late_blocks * (arriving - using))


def _exposed_store(store: Traffic, same_mover: list[Traffic], work: Work) -> Count:
    if same_mover:
        return _exposed_on_shared_mover(store, same_mover, work)
    if store.move.depth > 1:
        return _refills(store) * store.alone * _JITTER / store.move.depth**2
    if store.access.name in work.in_place:
        return _refills(store) * store.alone
    until_slot_is_needed = work.cycles / store.count - work.last_step
    return _refills(store) * np.maximum(store.alone - until_slot_is_needed, 0)


def _exposed_on_shared_mover(store: Traffic, loads: list[Traffic], work: Work) -> Count:
    """It cannot fetch the next wave's blocks while it waits to write this one's, unless it writes behind."""
    fetches = (np.where(load.count >= store.count, load.alone + load.sharing.spreading, 0) for load in loads)
    refetch = _largest(fetches)
    at_end = _refills(store) * np.where(refetch > 0, store.alone + refetch, 0)
    if not store.move.behind:
        return at_end
    steps = _largest(load.count for load in loads)
    queued = work.cycles / steps * (min(load.move.depth for load in loads) - 1)
    behind = (store.blocks - 1) * np.maximum(store.latency + store.at_port - queued, 0)
    return np.where(steps > store.count, behind, at_end)


def _merging(tiling: Tiling, work: Work) -> Count:
    """Gathering the partial results of split loops, in every wave."""
    if not tiling.split_axes():
        return 0.0
    machine = tiling.problem.machine
    queues = [buffer for buffer in work.own_buffers if buffer.queue]
    sent_bytes = sum(_bytes_of(buffer, tiling) for buffer in queues) / 2  # Each has a twin that receives.
    mover = next(iter(machine.core.movers.values()))
    merges = sum(isinstance(op, MergeOp) for op in work.program.block.ops)
    spreads = sum(isinstance(op, SpreadOp) for op in work.program.block.ops)
    total = 0.0
    for axis in tiling.split_axes():
        for name, level in tiling.levels.items():
            size, network = level.spread(axis), machine.network(name, 0)
            rounds = {"chain": size - 1, "tree": (size - 1).bit_length(), "network": min(size - 1, 1)}[level.combine]
            sending = sent_bytes / network.bytes_per_cycle
            crossing = sum(machine.routers(name)) / 2 * network.hop_cycles
            handshake = 2 * network.entry_cycles + 4 * mover.write_cycles
            total = total + rounds * (sending + merges * (crossing + handshake) + work.merge)
            if spreads and size > 1:
                grid = tiling.grids[name]
                sends = 1 if grid.can_multicast(grid.dimensions_of(axis), network.multicast) else size - 1
                total = total + sends * (sending + spreads * (2 * crossing + handshake))
    return total * tiling.trips(tiling.waves())


def _bytes_of(buffer: Buffer, tiling: Tiling) -> Count:
    return math.prod(tiling.shape(buffer.layout, tiling.problem.machine.leaf)) * buffer.dtype.bytes_per_element


def _fullness(
    tiling: Tiling, work: Work, flows: list[Traffic], level: str, placements: Mapping[str, Placement | None]
) -> Count:
    """A memory's need over its room, or that of a part of it with a limit of its own, if that is fuller."""
    problem, memory = tiling.problem, tiling.problem.machine.memory(level)
    sizes = [flow.buffer_bytes for flow in flows]
    for tensor, placement in placements.items():
        if placement and placement.memory == memory.name:
            sizes.append(problem.bytes_per_instance(tensor, placement))
    if level == problem.machine.holder:
        sizes.append(problem.foreign_bytes)
    parts = []
    if level == problem.machine.leaf:
        for buffers in overlays(work.own_buffers).values():
            sizes.append(_largest([_bytes_of(buffer, tiling) for buffer in buffers]))
        sizes += [buffer.nbytes for buffer in problem.transfers.buffers]
        slots = {load.access.name: load.slots * load.move.depth for load in _loads(flows)}
        parts = [part.need / part.limit for part in limited_parts(tiling, work.program, slots)]
    needed = sum(round_up(size, memory.alignment) for size in sizes)
    return _largest([needed / memory.usable, *parts])
