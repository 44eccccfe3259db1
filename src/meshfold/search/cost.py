"""The closed-form model: fill, a steady state as slow as its slowest resource, and drain."""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np

from meshfold.plan.plan import Placement
from meshfold.plan.tiling import Count, Tiling, round_up
from meshfold.search.traffic import Traffic, estimate_traffic
from meshfold.search.work import Work

_SHARPNESS = 12
"""Resources that are nearly as slow as the slowest still delay it now and then: a norm, not a maximum."""
_LINKS_COMPARED = 3


class Cost(NamedTuple):
    cycles: Count
    fullness: Count
    """The fullest memory's need over its room. A plan fits if this is at most 1."""


def estimate(tiling: Tiling, work: Work, placements: Mapping[str, Placement | None]) -> Cost:
    machine = tiling.problem.machine
    fill = drain = exposed = fullness = 0.0
    loading, limits = [], []
    for level in machine.staged:
        flows = [
            estimate_traffic(tiling, access, level, placements[access.access.tensor])
            for access in tiling.problem.accesses.values()
        ]
        loads, stores = ([flow for flow in flows if flow.access.is_store == kind] for kind in (False, True))
        fill = fill + _first_blocks(loads)
        drain = drain + sum(store.alone for store in stores)
        limits += [sum(flow.blocks * flow.at_banks for flow in flows), *_link_times(flows)]
        for _, group in groupby(sorted(flows, key=lambda flow: flow.move.mover), lambda flow: flow.move.mover):
            own = list(group)
            busy = _reading([flow for flow in own if not flow.access.is_store])
            writing = sum(flow.blocks * flow.alone for flow in own if flow.access.is_store)
            loading.append(busy + writing - sum(flow.alone for flow in own if flow.access.is_store))
            limits.append(busy + writing)
            exposed = exposed + sum(_exposed(flow, own, work) for flow in own)
        fullness = np.maximum(
            fullness, _bytes_needed(tiling, work, flows, level, placements) / machine.memory(level).usable
        )
    merging = _merging(tiling, work)
    computing = work.cycles + exposed + merging
    ends = [fill + computing + drain, *(time + work.last_step + merging + drain for time in loading)]
    slowest = reduce(np.maximum, [*ends, *(time + work.last_step for time in limits)])
    steady = [computing, reduce(np.maximum, loading), reduce(np.maximum, limits)]
    peak = reduce(np.maximum, steady)
    rivalry = (np.minimum(steady[0], np.maximum(steady[1], steady[2])) / peak) ** _SHARPNESS
    # Among equals, prefer the plan that leaves its resources more slack.
    return Cost(slowest + peak * ((1 + rivalry) ** (1 / _SHARPNESS) - 1) + 0.002 * sum(steady), fullness)


def _first_blocks(loads: list[Traffic]) -> Count:
    if not loads:
        return 0.0
    shared = np.maximum(sum(load.at_banks for load in loads), reduce(np.maximum, (load.alone for load in loads)))
    return shared + reduce(np.maximum, (load.spreading for load in loads))


def _reading(loads: list[Traffic]) -> Count:
    """A mover reads all its blocks of a step together, then passes on those that are shared."""
    if not loads:
        return 0.0
    at_ports = [load.blocks * load.at_port for load in loads]
    fetchers = [load.move.fetcher for load in loads if load.is_shared]
    apart = len(fetchers) == len(loads) and set(fetchers) == {"diagonal", "antidiagonal"}
    at_port = reduce(np.maximum, at_ports) if apart else sum(at_ports)
    elsewhere = np.maximum(sum(load.blocks * load.at_banks for load in loads), reduce(np.maximum, _link_times(loads)))
    latency = reduce(np.maximum, (load.count * load.latency for load in loads))
    return np.maximum(at_port + latency, elsewhere) + sum(load.blocks * load.passing for load in loads)


def _link_times(flows: list[Traffic]) -> list[Count]:
    times = []
    for network in sorted({flow.network for flow in flows}):
        users = [flow for flow in flows if flow.network == network]
        together = np.argsort(sum(flow.link_shares for flow in users))[-_LINKS_COMPARED:]
        for link in {*together.tolist(), *(int(flow.link_shares.argmax()) for flow in users)}:
            times.append(sum(flow.blocks * flow.on_links * flow.link_shares[link] for flow in users))
    return times


def _exposed(flow: Traffic, same_mover: list[Traffic], work: Work) -> Count:
    """The time, between the first block and the last, for which the cores wait on this transfer."""
    again = np.maximum(flow.blocks / flow.slots - 1, 0)
    if not flow.access.is_store:
        return again * (flow.alone + flow.spreading) if flow.move.depth == 1 else 0.0
    # A mover cannot fetch the next wave's blocks while it waits to write this one's.
    blocked = [other for other in same_mover if not other.access.is_store]
    if blocked:
        refetch = reduce(np.maximum, (np.where(o.count >= flow.count, o.alone + o.spreading, 0) for o in blocked))
        return again * np.where(refetch > 0, flow.alone + refetch, 0)
    if flow.move.depth > 1:
        return 0.0
    return again * (
        flow.alone
        if flow.access.name in work.in_place
        else np.maximum(flow.alone - work.cycles / flow.count + work.last_step, 0)
    )


def _merging(tiling: Tiling, work: Work) -> Count:
    machine, total = tiling.problem.machine, 0.0
    partials = [
        buffer
        for buffer in work.program.buffers.values()
        if buffer.queue and buffer.name not in tiling.problem.accesses
    ]
    nbytes = sum(math.prod(tiling.shape(b.layout, machine.leaf)) * b.dtype.bytes_per_element for b in partials) / 2
    mover = next(iter(machine.core.movers.values()))
    for axis in tiling.split_axes():
        for name, level in tiling.levels.items():
            size, network = level.spread(axis), machine.network(name, 0)
            rounds = {"chain": size - 1, "tree": (size - 1).bit_length(), "network": min(size - 1, 1)}[level.combine]
            latency = (
                sum(machine.routers(name)) / 2 * network.hop_cycles + 2 * network.entry_cycles + 4 * mover.write_cycles
            )
            total = total + rounds * (nbytes / network.bytes_per_cycle + latency + work.merge)
    return total * tiling.trips(tiling.waves())


def _bytes_needed(
    tiling: Tiling, work: Work, flows: list[Traffic], level: str, placements: Mapping[str, Placement | None]
) -> Count:
    problem, memory = tiling.problem, tiling.problem.machine.memory(level)
    sizes = [flow.buffer_bytes for flow in flows]
    sizes += [problem.bytes_per_bank(name, at) for name, at in placements.items() if at and at.memory == memory.name]
    if level == problem.machine.leaf:
        others = [buffer for buffer in work.program.buffers.values() if buffer.name not in problem.accesses]
        sizes += [math.prod(tiling.shape(buffer.layout, level)) * buffer.dtype.bytes_per_element for buffer in others]
    return sum(round_up(size, memory.alignment) for size in sizes)
