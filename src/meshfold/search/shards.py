"""Tensors in large pages, as shards over the cores or slabs in the banks: those to try, and who fetches from whom."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.storage import ROWS, flat_offset
from meshfold.machine.machine import Machine
from meshfold.machine.routes import hops_between, links_of_sets
from meshfold.plan.grid import Grid, Stage
from meshfold.plan.plan import Fetcher, Placement
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div, round_up

_SAMPLES = 16
"""Of each core's share of an access."""

_STRIDES = 1, 7, 3, 5, 11, 13, 9, 15
"""By which successive axes go through the samples, so that no two keep in step."""


class Fetching(NamedTuple):
    """Of the blocks that all cores fetch together."""

    loads: Array
    """Each link's share of their bytes, on the mover's network."""
    hops: float
    """Of a round trip."""
    owners: float
    """How many cores or banks serve them at once."""


def is_sharded(problem: Problem, tensor: str, placement: Placement | None) -> bool:
    if placement is None or problem.level_of(placement) != problem.machine.leaf or len(problem.levels) > 1:
        return False
    return placement.page != problem.default_placement(tensor).page


def is_in_slabs(problem: Problem, tensor: str, placement: Placement | None) -> bool:
    """Whether each page is some whole columns, which therefore lie in one bank of the home memory."""
    if placement is None or problem.level_of(placement) != problem.machine.home or len(problem.levels) > 1:
        return False
    stack, rows, _ = problem.padded_shape(tensor)
    return stack == 1 and placement.page[0] >= rows > problem.machine.tile[0]


def ways_across(machine: Machine) -> Iterator[int]:
    """Into how many shards a tensor's columns may be cut, so that a row of shards is a rectangle of cores."""
    columns, rows = machine.array(machine.leaf).shape
    yield from (count for count in range(1, columns) if columns % count == 0)
    yield from (columns * count for count in range(1, rows + 1) if rows % count == 0)


def shards(problem: Problem, tensor: str, across: int) -> Placement | None:
    """A shard to a core, at most so many `across`. None if that is no more than interleaving, or cannot be."""
    machine, (stack, rows, columns) = problem.machine, problem.padded_shape(tensor)
    (height, width), memory = machine.tile, machine.memory(machine.leaf).name
    cores, line = machine.instances(machine.leaf), machine.array(machine.leaf).shape[0]
    if problem.transfers.storage[tensor].format == ROWS:
        # It is cut as its rows would be, if they were those that the kernel sees.
        *_, seen = problem.tensors[tensor].shape
        share = round_up(ceil_div(rows * columns // seen, cores), height) * seen
        page, pitch = (ceil_div(share, columns), columns), 1
        if not problem.may_shard_rows(tensor):
            return None
    elif down := cores // across // stack:
        page = round_up(ceil_div(rows, down), height), round_up(ceil_div(columns, across), width)
        pitch = max(ceil_div(columns, page[1]), line * (across == line))
    else:
        return None
    placement = Placement(memory, page, pitch, problem.default_placement(tensor).format)
    return placement if is_sharded(problem, tensor, placement) else None


@lru_cache(maxsize=2048)
def fetching(
    problem: Problem,
    name: str,
    placement: Placement,
    grid: Grid,
    stages: tuple[Stage, ...],
    fetcher: Fetcher,
    network_index: int,
    is_blocked: bool,
) -> Fetching:
    """For the access `name`. Unless `is_blocked`, the grid's axes are dealt to the cores a granule at a time."""
    machine, named = problem.machine, problem.accesses[name]
    cores, samples = np.arange(grid.used)[:, None], np.arange(_SAMPLES)
    in_loops_first = dict.fromkeys([*reversed(named.loops), *sorted(named.access.axes)])
    lanes, takes_part = {}, np.ones((grid.used, _SAMPLES), bool)
    for number, axis in enumerate(in_loops_first):
        extent, dimensions = problem.extents[axis], grid.dimensions_of(axis)
        share = min(round_up(ceil_div(extent, grid.size(dimensions)), problem.granules[axis]), extent)
        within = (samples * _STRIDES[number % len(_STRIDES)] % _SAMPLES * 2 + 1) * share // (2 * _SAMPLES)
        rank, granule = grid.rank(cores, dimensions), problem.granules[axis]
        lanes[axis] = rank * share + within
        if not is_blocked and axis in problem.kernel.grid:
            lanes[axis] = (within // granule * grid.size(dimensions) + rank) * granule + within % granule
        takes_part &= lanes[axis] < extent
    owners = np.broadcast_to(_owners(problem, name, placement, lanes), takes_part.shape)

    # Turns go round far more often than shards change, so each member fetches a part of every one.
    for stage in stages if fetcher != "turn" else ():
        takes_part &= grid.rank(cores, stage.dimensions) == grid.head(cores, stage, stages, fetcher, samples, _SAMPLES)
    takes_part[0, 0] |= not takes_part.any()
    who, when = np.nonzero(takes_part)
    whose, near = owners[takes_part], _routers_of(machine, grid.place(who))
    if problem.level_of(placement) == machine.leaf:
        far = _routers_of(machine, np.divmod(whose, machine.array(machine.leaf).shape[0])[::-1])
    else:
        far = np.array(machine.bank_positions(machine.home, network_index))[whose][None]
    network, routers = machine.network(machine.leaf, network_index), machine.routers(machine.leaf)
    loads = links_of_sets(network, routers, *((near, far) if named.is_store else (far, near)))[0] / len(who)
    hops = hops_between(network, routers, near, far) + hops_between(network, routers, far, near)
    at_once = len(np.unique(whose * _SAMPLES + when)) / len(np.unique(when))
    return Fetching(loads, float(hops.mean()), math.sqrt(at_once * len(who) / np.bincount(whose).max()))


def _routers_of(machine: Machine, places: tuple[Array, ...]) -> Array:
    lines = machine.array(machine.leaf).positions
    return np.stack([np.array(line)[at] for line, at in zip(lines, places, strict=True)], axis=-1)[None]


def _owners(problem: Problem, name: str, placement: Placement, lanes: dict[str, Array]) -> Array:
    access = problem.accesses[name].access
    storage, seen = problem.transfers.storage[access.tensor], problem.tensors[access.tensor].shape
    _, rows, columns = storage.matrices
    offset = np.clip(flat_offset(access.index, seen, storage.view).evaluate(lanes), 0, math.prod(storage.shape) - 1)
    line, column = np.divmod(offset, columns)
    row_of_pages = line // rows * ceil_div(rows, placement.page[0]) + line % rows // placement.page[0]
    pages: Array = row_of_pages * placement.pitch + column // placement.page[1]
    return pages % problem.machine.banks(problem.level_of(placement))
