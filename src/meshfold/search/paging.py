"""Chooses the page and the pitch of a tensor whose layout is free, to suit a plan's blocks."""

import numpy as np

from meshfold.dtypes import Array
from meshfold.plan.plan import Placement
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Loop, Tiling, ceil_div
from meshfold.search.placements import axes_in
from meshfold.search.places import routers_at

_PAGES_TO_A_BLOCK = 4
_STEPS_SAMPLED = 4
_INSTANCES_SAMPLED = 1024
_FOR_A_COMMON_FACTOR = 0.01
"""Among equals, prefer a pitch that is coprime to the banks, as it takes a column of pages round them all."""


def suited(tiling: Tiling, tensor: str) -> Placement:
    """Pages that are whole pieces of a block, dealt so that each step's blocks spread over the banks."""
    problem, machine = tiling.problem, tiling.problem.machine
    level, home = machine.staged[0], machine.memory(machine.home)
    rows, columns = tiling.shape(axes_in(problem, tensor), level)[-2:]
    element_bytes = problem.tensors[tensor].dtype.bytes_per_element
    wanted_bytes = max(rows * columns * element_bytes / _PAGES_TO_A_BLOCK, home.page_bytes)
    elements = min(machine.network(level, 0).packet_bytes, wanted_bytes) / element_bytes
    tile_height, tile_width = machine.tile
    width = _largest_piece(columns, tile_width, elements / tile_height)
    height = _largest_piece(rows, tile_height, elements / width)
    return Placement(home.name, (height, width), _best_pitch(tiling, tensor, (height, width)), "tiles")


def even_pitches(problem: Problem, tensor: str, placement: Placement) -> list[int]:
    """Best first, by the busiest bank's share of the whole tensor."""
    banks = problem.machine.banks(problem.machine.home)
    stack, rows, columns = problem.padded_shape(tensor)
    down, across = stack * ceil_div(rows, placement.page[0]), ceil_div(columns, placement.page[1])
    # Pages that agree modulo the banks fall together at every pitch.
    copies = np.outer(*(np.bincount(np.arange(count) % banks, minlength=banks) for count in (down, across)))
    row, column = np.indices(copies.shape)

    def busiest(pitch: int) -> float:
        return float(np.bincount(((row * pitch + column) % banks).ravel(), copies.ravel()).max())

    return sorted(range(across, across + banks), key=busiest)


def _best_pitch(tiling: Tiling, tensor: str, page: tuple[int, int]) -> int:
    """The pitch that loads the banks most evenly at each step, and puts pages nearest to the cores that use them."""
    problem, machine = tiling.problem, tiling.problem.machine
    across = ceil_div(problem.padded_shape(tensor)[2], page[1])
    if machine.has_packer:  # Its runtime deals pages in order, and leaves no gaps.
        return int(across)
    layout, banks = axes_in(problem, tensor), machine.banks(machine.home)
    pitches = np.arange(across, across + banks)
    used = tiling.grids[machine.staged[0]].used
    sampled = np.arange(0, used, used // _INSTANCES_SAMPLED | 1)  # An odd stride does not keep to one column.
    distances = _distances_to_banks(tiling, sampled)

    crowding, travel = np.zeros((2, banks))
    for step in range(_STEPS_SAMPLED):
        # By instance, and by the page's row and column within its block.
        rows = _first_pages(tiling, layout, page, -2, step)[:, :, None] % banks
        columns = _first_pages(tiling, layout, page, -1, step)[:, None, :] % banks
        # Pages that agree modulo the banks fall together at every pitch.
        alike, copies = np.unique(rows * banks + columns, return_counts=True)
        row, column = np.divmod(alike, banks)
        in_banks = np.array([np.bincount((pitch * row + column) % banks, copies, banks) for pitch in pitches])
        crowding += (in_banks**2.0).mean(axis=1) / in_banks.mean() ** 2
        banks_used = (pitches.reshape(-1, 1, 1, 1) * rows[sampled] + columns[sampled]) % banks
        travel += distances[np.arange(len(sampled))[:, None, None], banks_used].mean(axis=(1, 2, 3))
    has_common_factor = np.gcd(pitches, banks) > 1
    costs = crowding * (travel + 1) ** 0.5 * (1 + _FOR_A_COMMON_FACTOR * has_common_factor)
    return int(pitches[np.argmin(costs)])


def _first_pages(tiling: Tiling, layout: tuple[str, ...], page: tuple[int, int], side: int, step: int) -> Array:
    """For each instance, the first few pages of its block at a step, along the tensor's rows or its columns."""
    level, axis = tiling.problem.machine.staged[0], layout[side]
    grid, plan = tiling.grids[level], tiling.levels[level]
    starts = np.zeros(grid.used, int)
    if cut := tiling.cuts.get(Loop(axis, level)):
        rank = grid.rank(np.arange(grid.used), grid.dimensions_of(axis))
        wave = step % cut.trips
        if tiling.is_blocked(axis, plan):
            starts = rank * cut.share + wave * cut.block
        else:
            starts = (wave * plan.spread(axis) + rank) * cut.block
    within = np.arange(0, tiling.shape(layout, level)[side], page[side])[:_PAGES_TO_A_BLOCK]
    return (starts[:, None] + within) // page[side]


def _distances_to_banks(tiling: Tiling, instances: Array) -> Array:
    """In hops, by instance and bank."""
    machine = tiling.problem.machine
    level = machine.staged[0]
    ports = np.array(machine.bank_positions(machine.home, 0))
    of_banks = ports[np.arange(machine.banks(machine.home)) % len(machine.memory(machine.home).banks)]
    routers = routers_at(machine, level, *tiling.grids[level].position(instances))
    distances: Array = np.abs(routers[:, None] - of_banks).sum(axis=-1)
    return distances


def _largest_piece(size: int, unit: int, most: float) -> int:
    pieces = (piece for piece in range(unit, min(size, int(most)) + 1, unit) if size % piece == 0)
    return max(pieces, default=unit)
