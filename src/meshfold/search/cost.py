"""The closed-form model: fill, a steady state as slow as its slowest resource, and drain."""

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np

from meshfold.lowering.holding import limited_parts
from meshfold.plan.plan import Placement
from meshfold.plan.tiling import Count, Tiling, round_up
from meshfold.search.traffic import Traffic, estimate_traffic
from meshfold.search.work import Work

_SHARPNESS = 12
"""Resources that are nearly as slow as the slowest still delay it now and then: a norm, not a maximum."""
_JITTER = 0.2
"""Writes vary in length, so even a double-buffered one sometimes holds its core up."""
_SLACK = 0.01
"""Among equals, prefer the plan whose engines have least to do."""


class Cost(NamedTuple):
    cycles: Count
    fullness: Count
    """The fullest memory's need over its room. A plan fits if this is at most 1."""


def estimate(
    tiling: Tiling, work: Work, placements: Mapping[str, Placement | None], known: dict[object, Traffic] | None = None
) -> Cost:
    """`known` remembers transfers between calls for the same blocks, as most are the same in similar plans."""
    machine, known = tiling.problem.machine, {} if known is None else known
    fill = drain = exposed = fullness = 0.0
    loading, limits, first_waves = [], [], []
    writing: Count = 0.0
    pauses: Count = 0.0
    for level in machine.staged:
        flows, plan = [], tiling.levels[level]
        for access in tiling.problem.accesses.values():
            key = (access.name, plan.moves[access.name], tiling.grids[level], plan.swap_from, tuple(tiling.waves()))
            if key not in known:
                known[key] = estimate_traffic(tiling, access, level, placements[access.access.tensor])
            flows.append(known[key])
        fill = fill + _first_blocks([flow for flow in flows if not flow.access.is_store])
        drain = drain + sum(flow.alone for flow in flows if flow.access.is_store)
        writing = writing + sum(flow.blocks * flow.alone for flow in flows if flow.access.is_store)
        # Between one step's last packet and the next one's first, the busiest resource may stand idle.
        pauses = pauses + _largest((1 + flow.count / flow.move.depth**2) * flow.latency for flow in flows)
        limits += [sum(flow.blocks * flow.at_banks for flow in flows), *_link_times(flows, with_sharing=True)]
        for _, group in groupby(sorted(flows, key=lambda flow: flow.move.mover), lambda flow: flow.move.mover):
            own = list(group)
            stores = [flow for flow in own if flow.access.is_store]
            reading = _reading([flow for flow in own if not flow.access.is_store])
            if len(stores) < len(own):
                first_waves.append(reading * _share_in_first_wave([flow for flow in own if not flow.access.is_store]))
                loading.append(reading + sum((flow.blocks - 1) * flow.alone for flow in stores))
            limits.append(reading + sum(flow.blocks * flow.alone for flow in stores))
            exposed = exposed + sum(_exposed(flow, own, work) for flow in own)
        need = _bytes_needed(tiling, work, flows, level, placements)
        fullness = np.maximum(fullness, need / machine.memory(level).usable)
        if level == machine.leaf:
            slots = {flow.access.name: flow.slots * flow.move.depth for flow in flows if not flow.access.is_store}
            fullness = _largest(
                [fullness, *(part.need / part.limit for part in limited_parts(tiling, work.program, slots))]
            )
    merging = _merging(tiling, work)
    computing, feeding, moving = work.cycles + exposed + merging, _largest([0.0, *loading]), _largest(limits)
    # The first wave loads all that is held, and nothing can be written before it ends.
    waves = tiling.trips(tiling.waves())
    first_wave = (
        np.maximum(_largest([0.0, *first_waves]) + work.last_step, fill + work.cycles / waves) + merging / waves
    )
    streams = any(access.is_store and access.loops for access in tiling.problem.accesses.values())
    slowest = _largest(
        [
            first_wave + computing - (work.cycles + merging) / waves + drain,
            (fill if streams else first_wave) + writing,
            feeding + work.last_step + merging / waves + drain,
            moving + work.last_step + merging / waves + pauses,
        ]
    )
    peak = np.maximum(computing, moving)
    rivalry = (1 + (np.minimum(computing, moving) / peak) ** _SHARPNESS) ** (1 / _SHARPNESS) - 1
    # A ragged last wave computes less, yet still waits for whole blocks of its other operands.
    ragged = sum(1 - cut.share / (cut.block * cut.trips) for cut in map(tiling.cuts.__getitem__, tiling.waves()))
    return Cost(
        slowest + peak * rivalry + computing * _SLACK + feeding * (_SLACK + ragged * feeding / peak / 2), fullness
    )


def _share_in_first_wave(loads: list[Traffic]) -> Count:
    weights = [load.alone + load.passing for load in loads]
    first, total = (
        sum(getattr(load, part) * weight for load, weight in zip(loads, weights, strict=True))
        for part in ("first_wave", "blocks")
    )
    return np.minimum(first / total, 1)


def _largest(values: Iterable[Count]) -> Count:
    return reduce(np.maximum, values)


def _first_blocks(loads: list[Traffic]) -> Count:
    if not loads:
        return 0.0
    shared = np.maximum(sum(load.at_banks for load in loads), _largest(load.alone for load in loads))
    return shared + _largest(load.spreading for load in loads)


def _reading(loads: list[Traffic]) -> Count:
    """A mover reads all its blocks of a step together, then passes on those that are shared."""
    if not loads:
        return 0.0
    fetchers = [load.move.fetcher for load in loads if load.is_shared]
    apart = len(fetchers) == len(loads) and ("turn" in fetchers or set(fetchers) == {"diagonal", "antidiagonal"})
    on_one_core = _largest if apart else sum
    at_banks, on_links = (
        sum(load.blocks * load.at_banks for load in loads),
        _largest(_link_times(loads, with_sharing=False)),
    )
    latency = _largest(load.count * load.latency for load in loads)
    reading = np.maximum(on_one_core(load.blocks * load.at_port for load in loads) + latency, at_banks)
    # Groups that cross and start at different places keep each other in step, so a chain holds one block at a time.
    in_step = len(fetchers) > 1 and set(fetchers) not in ({"first"}, {"last"})
    passing = sum(load.blocks * (load.spreading if in_step else load.passing) for load in loads)
    if not all(load.move.ahead for load in loads):
        return np.maximum(reading, on_links) + passing
    # Even when read ahead, a block shares links with the one that is being passed on.
    issuing = 0.0 if set(fetchers) == {"turn"} else on_one_core(load.blocks * load.issuing for load in loads)
    return np.maximum(reading, np.maximum(issuing, on_links) + passing) + passing / 8


def _link_times(flows: list[Traffic], with_sharing: bool) -> list[Count]:
    """For each network, how long its few busiest links are in use."""
    times = []
    for network, together in enumerate(sum(flow.link_shares for flow in flows)):  # type: ignore[arg-type]
        users = [flow for flow in flows if flow.link_shares[network].any()]
        sharing = sum(flow.blocks * flow.sending for flow in flows if with_sharing and flow.network == network)
        for link in {int(np.argmax(shares)) for shares in (together, *(flow.link_shares[network] for flow in users))}:
            times.append(sharing + sum(flow.blocks * flow.on_links * flow.link_shares[network, link] for flow in users))
    return times


def _exposed(flow: Traffic, same_mover: list[Traffic], work: Work) -> Count:
    """The time, between the first block and the last, for which the cores wait on this transfer."""
    again = np.maximum(flow.blocks / flow.slots - 1, 0)
    if not flow.access.is_store:
        is_single = flow.move.depth == 1 + (flow.move.ahead and not flow.move.hold)
        waits = again * (flow.alone + flow.spreading) if is_single else 0.0
        if not flow.move.hold:
            return waits
        # Held blocks all arrive in the first pass over them, which may be too short for that.
        each = np.maximum(flow.alone, flow.passing) if flow.move.ahead else flow.alone + flow.passing
        late = np.maximum((flow.blocks if is_single else flow.slots) - flow.first_wave, 0)
        return np.maximum(waits, late * (each - work.cycles / (flow.blocks * flow.passes)))
    # A mover cannot fetch the next wave's blocks while it waits to write this one's.
    blocked = [other for other in same_mover if not other.access.is_store]
    if blocked:
        refetch = reduce(np.maximum, (np.where(o.count >= flow.count, o.alone + o.spreading, 0) for o in blocked))
        return again * np.where(refetch > 0, flow.alone + refetch, 0)
    if flow.move.depth > 1:
        return again * flow.alone * _JITTER / flow.move.depth**2
    return again * (
        flow.alone
        if flow.access.name in work.in_place
        else np.maximum(flow.alone - work.cycles / flow.count + work.last_step, 0)
    )


def _merging(tiling: Tiling, work: Work) -> Count:
    machine, total = tiling.problem.machine, 0.0
    if not tiling.split_axes():
        return total
    partials = [buffer for buffer in work.own_buffers if buffer.queue]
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
        sizes.append(problem.taken)
        sizes += [math.prod(tiling.shape(b.layout, level)) * b.dtype.bytes_per_element for b in work.own_buffers]
    return sum(round_up(size, memory.alignment) for size in sizes)
