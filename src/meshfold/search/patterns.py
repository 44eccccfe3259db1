"""Who fetches an access's blocks from where, and how that loads each link, if all instances fetch at once.

None of it depends on the blocks' sizes, so it is worked out once for all of them.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.storage import flat_offset
from meshfold.machine.machine import Machine
from meshfold.machine.routes import hops_between, link_loads, links_between, links_of_sets
from meshfold.plan.grid import Grid, Stage
from meshfold.plan.plan import Fetcher, Placement
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Tiling, ceil_div, share_of
from meshfold.search.places import link_count, routers_at

_SAMPLES = 16
"""Of each core's share of an access."""
_STRIDES = 1, 7, 3, 5, 11, 13, 9, 15
"""By which successive axes go through the samples, so that no two keep in step."""


class Pattern(NamedTuple):
    fetchers: int
    """How many instances fetch at once."""
    loads: Array
    """Each network's links' shares of their bytes."""
    hops: float
    """Of a round trip."""
    owners: float | None = None
    """How many cores or banks serve them at once, where that follows from who has which page."""


class _Fetching(NamedTuple):
    """The decisions that say which instances fetch, and on which network."""

    grid: Grid
    stages: tuple[Stage, ...]
    fetcher: Fetcher
    network: int


def interleaved_pattern(tiling: Tiling, access: NamedAccess, level: str, source: str) -> Pattern:
    """Each block comes evenly from all the banks of the level `source`."""
    fetching = _fetching(tiling, access, level)
    if access.is_store:  # Of the cores that split a loop, only the first writes.
        merged = _merged_dimensions(tiling, access, level)
        fetching = fetching._replace(stages=(Stage("separate", merged),) if merged else (), fetcher="first")
    working, swap_from = _working(tiling, access, level), tiling.levels[level].swap_from
    return _from_all_banks(tiling.problem.machine, fetching, working, swap_from, source, access.is_store)


def slab_pattern(tiling: Tiling, access: NamedAccess, level: str, source: str) -> Pattern:
    """Each instance's blocks come from the one bank that has its slab. That is counted on only if all fetch."""
    fetching = _fetching(tiling, access, level)
    if fetching.stages or (access.is_store and _merged_dimensions(tiling, access, level)):
        return interleaved_pattern(tiling, access, level, source)
    axis = access.access.layout[-1]
    return _from_own_bank(tiling.problem.machine, fetching.grid, axis, fetching.network, access.is_store)


def owners_pattern(tiling: Tiling, access: NamedAccess, level: str, source: str, placement: Placement) -> Pattern:
    """Pages are so large that it matters which core or bank has each."""
    fetching, usual = _fetching(tiling, access, level), interleaved_pattern(tiling, access, level, source)
    is_blocked = tiling.levels[level].deal == "blocked"
    return _from_owners(tiling.problem, access.name, placement, fetching, is_blocked)._replace(fetchers=usual.fetchers)


def _fetching(tiling: Tiling, access: NamedAccess, level: str) -> _Fetching:
    move = tiling.levels[level].moves[access.name]
    network = tiling.problem.machine.network_index(level, move.mover)
    return _Fetching(tiling.grids[level], tuple(tiling.stages(access, level)), move.fetcher, network)


def _merged_dimensions(tiling: Tiling, store: NamedAccess, level: str) -> tuple[int, ...]:
    """Those of the fold along which partial results are merged before they are stored."""
    merged = (axis for axis in tiling.split_axes() if axis not in store.loops)
    return tuple(dimension for axis in merged for dimension in tiling.grids[level].dimensions_of(axis))


def _working(tiling: Tiling, access: NamedAccess, level: str) -> tuple[tuple[str, int], ...]:
    """For each of its axes that is spread more ways than it has granules, how many of those ways get any."""
    problem, plan = tiling.problem, tiling.levels[level]
    axes = (axis for axis in problem.axes if axis in access.access.axes)
    counts = {axis: ceil_div(problem.extents[axis], problem.granules[axis]) for axis in axes}
    return tuple((axis, count) for axis, count in counts.items() if count < plan.spread(axis))


def _no_loads(machine: Machine, level: str) -> Array:
    networks = machine.levels[machine.parent(level)].networks
    return np.zeros((len(networks), link_count(machine, level)), np.float32)


@lru_cache(maxsize=4096)
def _from_all_banks(
    machine: Machine,
    fetching: _Fetching,
    working: tuple[tuple[str, int], ...],
    swap_from: tuple[int, int] | None,
    source: str,
    writes: bool,
) -> Pattern:
    grid, stages, fetcher, own_network = fetching
    level, everyone = grid.level, np.arange(grid.used)
    has_work = np.ones(grid.used, bool)
    for axis, count in working:
        has_work &= grid.rank(everyone, grid.dimensions_of(axis)) < count
    fetches = has_work.copy()
    for stage in stages:
        fetches &= grid.rank(everyone, stage.dimensions) == grid.head(everyone, stage, stages, fetcher, 0)

    # Where the fetcher changes from step to step, all have their turn.
    x, y = grid.place(everyone[has_work if fetcher in ("turn", "owner") else fetches])
    loads, hops = _no_loads(machine, level), 0.0
    is_swapped = (x >= swap_from[0]) & (y >= swap_from[1]) if swap_from else np.zeros_like(x)
    networks = (own_network + is_swapped) % len(loads)
    for number in np.unique(networks).tolist():
        network, users = machine.network(level, number), networks == number
        near = np.zeros(machine.routers(level))
        near[tuple(routers_at(machine, level, x[users], y[users]).T)] = 1
        far = _ports_of(machine, level, source, number)
        there = link_loads(network, near, far) * users.mean()
        back = link_loads(network, far, near) * users.mean()
        loads[number] = there if writes else back
        hops += float(there.sum() + back.sum())
    return Pattern(int(fetches.sum()), loads, hops)


def _ports_of(machine: Machine, level: str, source: str, network: int) -> Array:
    """For each router among a level's instances, how many ways it has to the memory of the level `source`."""
    array, ports = machine.array(level), np.zeros(machine.routers(level))
    if source == level:
        ports[np.ix_(*array.positions)] = 1
    else:
        positions = machine.bank_positions(source, network) if source == machine.parent(level) else (array.gateway,)
        np.add.at(ports, tuple(np.array(positions).T), 1)
    return ports


@lru_cache(maxsize=256)
def _from_own_bank(machine: Machine, grid: Grid, axis: str, network_index: int, writes: bool) -> Pattern:
    level, everyone = grid.level, np.arange(grid.used)
    network, routers = machine.network(level, network_index), machine.routers(level)
    banks = machine.bank_positions(machine.home, network_index)
    slabs = grid.rank(everyone, grid.dimensions_of(axis))
    loads, hops = _no_loads(machine, level), 0
    for slab, (x, y) in zip(slabs, routers_at(machine, level, *grid.place(everyone)), strict=True):
        bank = banks[slab % len(banks)]
        there, back = links_between(network, routers, (x, y), bank), links_between(network, routers, bank, (x, y))
        loads[network_index, there if writes else back] += 1 / grid.used
        hops += len(there) + len(back)
    return Pattern(grid.used, loads, hops / grid.used)


@lru_cache(maxsize=2048)
def _from_owners(problem: Problem, name: str, placement: Placement, fetching: _Fetching, is_blocked: bool) -> Pattern:
    """From samples of each core's share of the access `name`, each routed from whoever has its page."""
    machine, leaf, named = problem.machine, problem.machine.leaf, problem.accesses[name]
    grid, stages, fetcher, network_index = fetching
    lanes = _sampled_lanes(problem, named, grid, is_blocked)
    takes_part = np.ones((grid.used, _SAMPLES), bool)
    for axis, positions in lanes.items():
        takes_part &= positions < problem.extents[axis]
    # Turns go round far more often than shards change, so each member fetches a part of every one.
    if fetcher != "turn":
        cores, samples = np.arange(grid.used)[:, None], np.arange(_SAMPLES)
        for stage in stages:
            head = grid.head(cores, stage, stages, fetcher, samples, _SAMPLES)
            takes_part &= grid.rank(cores, stage.dimensions) == head
    takes_part[0, 0] |= not takes_part.any()
    who, when = np.nonzero(takes_part)
    whose = np.broadcast_to(_owners(problem, named, placement, lanes), takes_part.shape)[takes_part]

    near = routers_at(machine, leaf, *grid.place(who))[None]
    if problem.level_of(placement) == leaf:
        y, x = np.divmod(whose, machine.array(leaf).shape[0])
        far = routers_at(machine, leaf, x, y)[None]
    else:
        far = np.array(machine.bank_positions(machine.home, network_index))[whose][None]
    network, routers = machine.network(leaf, network_index), machine.routers(leaf)
    senders, receivers = (near, far) if named.is_store else (far, near)
    loads = _no_loads(machine, leaf)
    loads[network_index] = links_of_sets(network, routers, senders, receivers)[0] / len(who)
    hops = hops_between(network, routers, near, far) + hops_between(network, routers, far, near)

    # Cores drift out of step, so the truth lies between the owners that serve at one sample and those over all.
    in_step = len(np.unique(whose * _SAMPLES + when)) / len(np.unique(when))
    owners = math.sqrt(in_step * len(who) / np.bincount(whose).max())
    return Pattern(grid.used, loads, float(hops.mean()), owners)


def _sampled_lanes(problem: Problem, named: NamedAccess, grid: Grid, is_blocked: bool) -> dict[str, Array]:
    """Each axis's position, by core and sample. Unless `is_blocked`, the grid is dealt a granule at a time."""
    cores, samples = np.arange(grid.used)[:, None], np.arange(_SAMPLES)
    innermost_loop_first = dict.fromkeys([*reversed(named.loops), *sorted(named.access.axes)])
    lanes = {}
    for number, axis in enumerate(innermost_loop_first):
        dimensions, granule = grid.dimensions_of(axis), problem.granules[axis]
        rank, ways = grid.rank(cores, dimensions), grid.size(dimensions)
        share = share_of(problem.extents[axis], ways, granule)
        piece = samples * _STRIDES[number % len(_STRIDES)] % _SAMPLES
        within = (2 * piece + 1) * share // (2 * _SAMPLES)  # The middle of that piece of the share.
        if is_blocked or axis not in problem.kernel.grid:
            lanes[axis] = rank * share + within
        else:
            lanes[axis] = (within // granule * ways + rank) * granule + within % granule
    return lanes


def _owners(problem: Problem, named: NamedAccess, placement: Placement, lanes: Mapping[str, Array]) -> Array:
    """The core or bank that has each of the lanes' elements."""
    access = named.access
    storage, seen = problem.transfers.storage[access.tensor], problem.tensors[access.tensor].shape
    _, rows, columns = storage.matrices
    offset = np.clip(flat_offset(access.index, seen, storage.view).evaluate(lanes), 0, math.prod(storage.shape) - 1)
    line, column = np.divmod(offset, columns)
    row_of_pages = line // rows * ceil_div(rows, placement.page[0]) + line % rows // placement.page[0]
    pages: Array = row_of_pages * placement.pitch + column // placement.page[1]
    return pages % problem.machine.banks(problem.level_of(placement))
