"""Where cores stand in the network, and which to give to work that reads from one bank each."""

import math
from functools import lru_cache

import numpy as np

from meshfold.dtypes import Array
from meshfold.machine.machine import Machine
from meshfold.machine.routes import links_between
from meshfold.machine.schema import Position

_LINKS_OF_A_ROUTER = 4


def link_count(machine: Machine, level: str) -> int:
    """Of one of the networks that join a level's instances."""
    return _LINKS_OF_A_ROUTER * math.prod(machine.routers(level))


def routers_at(machine: Machine, level: str, x: Array, y: Array) -> Array:
    """For places in a level's array, their routers' positions. A last dimension is added, for x and y."""
    columns, rows = machine.array(level).positions
    return np.stack([np.array(columns)[x], np.array(rows)[y]], axis=-1)


@lru_cache(maxsize=64)
def beside_banks(
    machine: Machine, count: int, network_index: int, taken: frozenset[Position] = frozenset()
) -> tuple[Position, ...]:
    """Instance i reads bank i, going round. Each takes the free core whose route is least loaded, then shortest."""
    leaf, network = machine.leaf, machine.network(machine.leaf, network_index)
    banks, routers = machine.bank_positions(machine.home, network_index), machine.routers(leaf)
    columns, rows = machine.array(leaf).positions
    free = [(x, y) for y in range(len(rows)) for x in range(len(columns)) if (x, y) not in taken]
    routes = {
        bank: {(x, y): links_between(network, routers, bank, (columns[x], rows[y])) for x, y in free}
        for bank in set(banks)
    }
    loads = np.zeros((len(banks), link_count(machine, leaf)))
    places = []
    for instance in range(count):
        number = instance % len(banks)
        from_bank = routes[banks[number]]
        # What a bank sends to all its readers fits any link, so only other banks' loads crowd a route.
        others = loads.sum(axis=0) - loads[number]
        costs = {at: (others[from_bank[at]].max(initial=0), len(from_bank[at])) for at in free}
        place = min(costs, key=costs.__getitem__)
        places.append(place)
        free.remove(place)
        loads[number, from_bank[place]] += 1
    return tuple(places)
