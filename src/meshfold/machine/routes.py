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
def _stretches(size: int, wraps: bool, direction: int) -> Array:
    """For each start and end, the links used, as two ranges. The second is empty unless the route wraps round.

    A line's links are numbered by the router that they leave: those that lead upward, then those that lead downward.
    """
    ranges = np.zeros((size, size, 2, 2), np.int64)
    for start, end in np.ndindex(size, size):
        step, hops = step_and_hops(start, end, size, wraps, direction)
        lowest = start if step > 0 else (start - hops + 1) % size
        ranges[start, end] = (lowest, min(lowest + hops, size)), (0, max(lowest + hops - size, 0))
        ranges[start, end] += size * (step < 0)
    return ranges


@cache
def _crossings(size: int, wraps: bool, direction: int) -> Array:
    """For each start and end, whether each link of the line is used."""
    links, ranges = np.arange(2 * size), _stretches(size, wraps, direction)
    is_used = ((ranges[..., :1] <= links) & (links < ranges[..., 1:])).any(axis=2)
    return np.asarray(is_used, np.float32)


def _wiring(network: Network) -> tuple[bool, int]:
    return network.topology == "torus", direction_of(network)


def link_loads(network: Network, sources: Array, sinks: Array) -> Array:
    """The bytes on each link when one byte is spread over all pairs of a source and a sink.

    Both are indexed [x, y] and give each router's weight.
    """
    sources, sinks = (weights.astype(np.float32) / weights.sum() for weights in (sources, sinks))
    if network.order == "yx":
        sources, sinks = sources.T, sinks.T
    first, second = (_crossings(size, *_wiring(network)) for size in sources.shape)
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
    first, second = (routers[side] for side in order)
    legs = (
        _links_along(start_line, second, _stretches(first, *_wiring(network))[start_place, end_line], 2 * first),
        _links_along(end_line, first, _stretches(second, *_wiring(network))[start_line, end_place], 2 * second),
    )
    return np.concatenate(legs, axis=1)


def _links_along(line: Array, lines: int, ranges: Array, links_a_line: int) -> Array:
    """For each set, how many of its routes take each link of each line. A route has a `line`, and `ranges` in it."""
    sets = len(line)
    first_link = (np.arange(sets)[:, None] * lines + line) * links_a_line
    ends = first_link[..., None, None] + ranges
    # The count rises where a range starts, and falls where it stops.
    changes = np.zeros(sets * lines * links_a_line + 1, np.float32)
    np.add.at(changes, ends[..., 0].ravel(), np.float32(1))
    np.add.at(changes, ends[..., 1].ravel(), np.float32(-1))
    return np.cumsum(changes[:-1]).reshape(sets, -1)


def hops_between(network: Network, routers: tuple[int, int], starts: Array, ends: Array) -> Array:
    legs = (
        _stretches(size, *_wiring(network))[starts[..., side], ends[..., side]] for side, size in enumerate(routers)
    )
    return np.asarray(sum(np.diff(ranges).sum(axis=(-2, -1)) for ranges in legs), np.float32)
