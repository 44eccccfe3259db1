"""The closed-form model of passing a block on to the rest of its group, by multicast or along a chain.

All groups pass their blocks at the same time. Where their trees or chains have a link in common, they queue for it.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.machine.machine import Machine
from meshfold.machine.routes import direction_of, hops_between, links_of_sets
from meshfold.plan.grid import Grid, Stage
from meshfold.plan.plan import Fetcher
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Count, Tiling, ceil_div
from meshfold.search.places import routers_at

_GROUPS_ROUTED = 32
"""A large array repeats its pattern, so its first groups stand for all."""


class Sharing(NamedTuple):
    """In cycles, for one block."""

    passing: Count
    """That it keeps a mover busy."""
    spreading: Count
    """From the fetching instance having the block to the last of its group having it."""
    sending: Count
    """That one crossing takes of a link."""
    crossings: Array
    """Of each link of the mover's network."""
    is_multicast: bool


class _Routes(NamedTuple):
    crossings: Array
    crowding: float
    """How many blocks cross the busiest link."""
    onward: float
    """Hops: to a multicast's farthest receiver, or the mean of a chain's hand-overs."""
    back: float
    """The same for the signal that says that there is room."""


def estimate_sharing(tiling: Tiling, access: NamedAccess, level: str, nbytes: Count) -> Sharing:
    machine, grid, move = tiling.problem.machine, tiling.grids[level], tiling.levels[level].moves[access.name]
    index, stages = machine.network_index(level, move.mover), tuple(tiling.stages(access, level))
    network, mover = machine.network(level, index), machine.levels[level].movers[move.mover]
    packets = ceil_div(nbytes, network.packet_bytes)
    sending = (nbytes + packets * network.header_bytes) / min(network.bytes_per_cycle, machine.port_rate(level))
    # A receiver says that it has room, and is sent the block and a signal.
    handshake = 2 * network.entry_cycles + 3 * mover.write_cycles + 2 * mover.sync_cycles
    passing, spreading, crossings = 0.0, 0.0, np.zeros(1)
    for number, (mode, dimensions) in enumerate(stages):
        size, routes = grid.size(dimensions), _routes(machine, grid, stages, number, move.fetcher, index)
        crossings = crossings + routes.crossings
        latency = handshake + (routes.onward + routes.back) * network.hop_cycles
        if mode == "multicast":
            holding = sending + packets * size * network.acknowledge_cycles
            if network.multicast_setup_cycles:
                holding = holding + network.multicast_setup_cycles + 2 * routes.onward * network.hop_cycles
            each = holding * routes.crowding + latency
            passing, spreading = passing + each, spreading + each
        else:
            queueing = routes.crowding * (1 + network.contention_loss * (routes.crowding > 1))
            # Blocks follow each other down a chain only while its head stays put.
            in_flight = size - 1 if move.fetcher == "turn" else min(size - 1, 2)
            passing = passing + np.maximum(sending * in_flight, sending * queueing) + latency * in_flight
            spreading = spreading + np.maximum(sending * (size - 1), sending * queueing) + latency * (size - 1)
    return Sharing(passing, spreading, sending, crossings, any(stage.mode == "multicast" for stage in stages))


@lru_cache(maxsize=4096)
def _routes(
    machine: Machine, grid: Grid, stages: tuple[Stage, ...], number: int, fetcher: Fetcher, index: int
) -> _Routes:
    stage, network, routers = stages[number], machine.network(grid.level, index), machine.routers(grid.level)
    groups = grid.groups(stage.dimensions)
    for later in stages[number + 1 :]:  # Only those that will pass it on again have it so far.
        first = groups[:, 0]
        groups = groups[grid.rank(first, later.dimensions) == grid.head(first, later, stages, fetcher, 0)]
    groups = groups[:_GROUPS_ROUTED]
    onward = direction_of(network) or (-1 if fetcher == "last" else 1)
    ranks = grid.head(groups[:, :1], stage, stages, fetcher, 0) + onward * np.arange(groups.shape[1])
    members = np.take_along_axis(groups, ranks % groups.shape[1], axis=1)
    places = routers_at(machine, grid.level, *grid.place(members.ravel())).reshape(*members.shape, 2)
    receivers = places[:, 1:]
    senders = places[:, :-1] if stage.mode == "forward" else np.broadcast_to(places[:, :1], receivers.shape)
    links = links_of_sets(network, routers, senders, receivers)
    crossings = (links if stage.mode == "forward" else np.minimum(links, 1)).sum(axis=0)
    typical = np.mean if stage.mode == "forward" else np.max
    there = hops_between(network, routers, senders, receivers)
    back = hops_between(network, routers, receivers, senders)
    return _Routes(crossings, float(crossings.max()), float(typical(there)), float(typical(back)))
