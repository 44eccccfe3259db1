"""Dimension-ordered routes, in bulk: the load that a pattern of traffic puts on each link."""

from functools import cache

import numpy as np

from meshfold.dtypes import Array
from meshfold.machine.schema import Network, Position


def step_and_hops(start: int, end: int, size: int, wraps: bool, direction: int) -> tuple[int, int]:
    """Which way a packet goes along one dimension, and how far. `direction` is 0 for two-way links."""
    if not wraps:
        return (1, end - start) if end >= start else (-1, start - end)
    up, down = (end - start) % size, (start - end) % size
    return (1, up) if direction > 0 or (direction == 0 and up <= down) else (-1, down)


def direction_of(network: Network) -> int:
    return {"both": 0, "increasing": 1, "decreasing": -1}[network.direction]


@cache
def _crossings(size: int, wraps: bool, direction: int) -> Array:
    """For each start and end, the links used: those that leave each router upward, then downward."""
    used = np.zeros((size, size, 2, size), np.float32)
    for start in range(size):
        for end in range(size):
            step, hops = step_and_hops(start, end, size, wraps, direction)
            used[start, end, int(step < 0), (start + step * np.arange(hops)) % size] = 1
    return used.reshape(size, size, -1)


def _crossings_on(network: Network, size: int) -> Array:
    return _crossings(size, network.topology == "torus", direction_of(network))


def link_loads(network: Network, sources: Array, sinks: Array) -> Array:
    """The bytes on each link when one byte is spread over all pairs of a source and a sink.

    Both are indexed [x, y] and give each router's weight.
    """
    sources, sinks = (weights.astype(np.float32) / weights.sum() for weights in (sources, sinks))
    if network.order == "yx":
        sources, sinks = sources.T, sinks.T
    first, second = (_crossings_on(network, size) for size in sources.shape)
    # The first leg runs in the source's line, the second in the sink's.
    first_leg = sources.T @ (sinks.sum(axis=1) @ first)
    second_leg = sinks @ np.tensordot(sources.sum(axis=0), second, 1)
    return np.concatenate([first_leg.ravel(), second_leg.ravel()])


def links_between(network: Network, routers: tuple[int, int], start: Position, end: Position) -> list[int]:
    """Those of one route, numbered as `link_loads` has them."""
    links: list[int] = np.flatnonzero(links_of_sets(network, routers, np.array([[start]]), np.array([[end]]))).tolist()
    return links


def links_of_sets(network: Network, routers: tuple[int, int], starts: Array, ends: Array) -> Array:
    """For each set of routes, how many of them take each link. Positions are indexed [set, route, x or y]."""
    order = [1, 0] if network.order == "yx" else [0, 1]
    # A route runs along its start's line to its end's line, and then along that.
    start_place, start_line = starts[..., order].transpose(2, 0, 1)
    end_line, end_place = ends[..., order].transpose(2, 0, 1)
    first, second = (_crossings_on(network, routers[side]) for side in order)
    legs = (
        np.eye(len(second), dtype=np.float32)[start_line].swapaxes(1, 2) @ first[start_place, end_line],
        np.eye(len(first), dtype=np.float32)[end_line].swapaxes(1, 2) @ second[start_line, end_place],
    )
    return np.concatenate([leg.reshape(len(starts), -1) for leg in legs], axis=1)


def hops_between(network: Network, routers: tuple[int, int], starts: Array, ends: Array) -> Array:
    crossings = (_crossings_on(network, size).sum(axis=2) for size in routers)
    return np.asarray(sum(hops[starts[..., side], ends[..., side]] for side, hops in enumerate(crossings)))
