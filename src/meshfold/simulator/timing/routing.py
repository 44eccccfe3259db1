"""The ports and links between two endpoints, and the members of a multicast, for Numba."""

from meshfold.machine.routes import step_and_hops
from meshfold.simulator.timing.compiling import compiled
from meshfold.simulator.timing.tables import (
    LINKS_PER_ROUTER,
    WALKS,
    State,
    Table,
)

_step_and_hops = compiled(step_and_hops)


@compiled
def network_of(s: State, level: int, index: int) -> Table:
    return s.networks[s.levels[level].first_network + index % s.levels[level].networks]


@compiled
def _walk(s: State, length: int, level: int, fabric: int, index: int, x: int, y: int, to_x: int, to_y: int) -> int:
    """Appends to the path the links from one router to another, and returns its new length."""
    network, width, height = network_of(s, level, index), s.levels[level].router_columns, s.levels[level].router_rows
    first, path, rates = network.first_link + fabric * width * height * LINKS_PER_ROUTER, s.path, s.path_rates
    for leg in range(2):
        along_y = leg != network.y_first
        size, at = (height, y) if along_y else (width, x)
        step, hops = _step_and_hops(at, to_y if along_y else to_x, size, network.wraps != 0, network.direction)
        for _ in range(hops):
            path[length] = first + (y * width + x) * LINKS_PER_ROUTER + 2 * along_y + (step < 0)
            rates[length] = network.rate
            length += 1
            at += step
            if at == size:
                at = 0
            elif at < 0:
                at = size - 1
            x, y = (x, at) if along_y else (at, y)
    return length


@compiled
def _router_of(s: State, level: int, instance: int) -> tuple[int, int]:
    array = s.levels[level]
    place = instance % (array.columns * array.rows)
    return s.positions[array.first_column + place % array.columns], s.positions[
        array.first_row + place // array.columns
    ]


@compiled
def _fabric_at(s: State, end: Table, level: int) -> int:
    """Which array of `level`'s instances an endpoint lies in, or lies within an instance of."""
    return int(end.fabric * s.levels[level - 1].instances // s.levels[end.level - 1].instances)


@compiled
def _seen_at(s: State, end: Table, level: int) -> tuple[int, int]:
    return (end.x, end.y) if level == end.level else _router_of(s, level, _fabric_at(s, end, level + 1))


@compiled
def fill_route(s: State, source: int, target: int, index: int) -> tuple[int, float]:
    """Fills the path from port to port, through gateways if need be. Returns its length and its latency."""
    start, end = s.endpoints[source, index], s.endpoints[target, index]
    top = min(start.level, end.level)
    while top > 1 and _fabric_at(s, start, top) != _fabric_at(s, end, top):
        top -= 1
    s.path[0], s.path_rates[0] = start.port_out, start.rate
    length, latency = 1, 0.0
    for turn in range(top - start.level, end.level - top + 1):
        level = top + abs(turn)
        gateway = s.levels[level].gateway_x, s.levels[level].gateway_y
        x, y = _seen_at(s, start, level) if turn <= 0 else gateway
        to_x, to_y = _seen_at(s, end, level) if turn >= 0 else gateway
        fabric = _fabric_at(s, start if turn <= 0 else end, level)
        before, length = length, _walk(s, length, level, fabric, index, x, y, to_x, to_y)
        network = network_of(s, level, index)
        latency += (length - before) * network.hop + network.entry
    s.path[length], s.path_rates[length] = end.port_in, end.rate
    return length + 1, latency


@compiled
def peer_offset(s: State, engine: int, t: Table, column: int, row: int) -> int:
    """How far a member of a lattice is from this engine's instance, in the numbering of instances."""
    e, array = s.engines[engine], s.levels[t.level]
    stride = s.levels[e.level].instances // array.instances
    own = e.instance // stride % (array.columns * array.rows)
    x, y = s.registers[engine, t.x] + column * t.x_step, s.registers[engine, t.y] + row * t.y_step
    return int((y * array.columns + x - own) * stride)


@compiled
def nth_member(s: State, engine: int, t: Table, corner: int, number: int) -> int:
    """The last row and column go first, then the first ones, as the routes to them pass most of the others."""
    array = s.levels[t.level]
    down, across = (number // t.columns - 1) % t.rows, (number - 1) % t.columns
    stride = s.levels[s.engines[engine].level].instances // array.instances
    return int(corner + (down * t.y_step * array.columns + across * t.x_step) * stride)


@compiled
def fill_branch(s: State, root: int, peer: int, index: int, is_outward: bool) -> tuple[int, float]:
    """Fills the path with one member's part of a tree. If another's route has passed it, that is only its port."""
    end = s.endpoints[peer, index]
    level = s.levels[end.level]
    router = (end.fabric * level.router_rows + end.y) * level.router_columns + end.x
    first = network_of(s, end.level, index).first_link + router * LINKS_PER_ROUTER
    for link in range(first, first + LINKS_PER_ROUTER):
        if s.last_walk[link] == s.counters[WALKS]:
            s.path[0], s.path_rates[0] = end.port_in if is_outward else end.port_out, end.rate
            return 1, 0.0
    length, latency = fill_route(s, root if is_outward else peer, peer if is_outward else root, index)
    for at in range(length):
        s.last_walk[s.path[at]] = s.counters[WALKS]
    return length, latency
