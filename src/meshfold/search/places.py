"""Which cores to give to work that reads from one bank each."""

from functools import lru_cache

import numpy as np

from meshfold.machine.machine import Machine
from meshfold.machine.routes import links_between
from meshfold.machine.schema import Position


@lru_cache(maxsize=64)
def beside_banks(
    machine: Machine, count: int, network_index: int, taken: frozenset[Position] = frozenset()
) -> tuple[Position, ...]:
    """Instance i reads bank i, going round. Each takes the free core whose route is least loaded, then shortest."""
    leaf, network = machine.leaf, machine.network(machine.leaf, network_index)
    banks, routers = machine.bank_positions(machine.home, network_index), machine.routers(leaf)
    columns, rows = machine.array(leaf).positions
    free = {
        (x, y): (column, row) for y, row in enumerate(rows) for x, column in enumerate(columns) if (x, y) not in taken
    }
    routes = {(bank, at): links_between(network, routers, bank, free[at]) for bank in set(banks) for at in free}
    # What a bank sends to all its readers fits any link, so only other banks' loads crowd a route.
    loads, places = np.zeros((len(banks), 4 * routers[0] * routers[1])), []
    for number in (instance % len(banks) for instance in range(count)):
        others = loads.sum(axis=0) - loads[number]
        costs = {at: (others[routes[banks[number], at]].max(initial=0), len(routes[banks[number], at])) for at in free}
        places.append(place := min(costs, key=costs.__getitem__))
        loads[number, routes[banks[number], place]] += 1
        del free[place]
    return tuple(places)
