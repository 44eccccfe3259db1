"""Where tensors live: as the caller has them, or in pages that suit a plan's blocks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from meshfold.dtypes import Array
from meshfold.errors import unknown
from meshfold.ir.access import UNIT
from meshfold.plan.plan import Placement
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Loop, Tiling, ceil_div, round_up

EVERY_TENSOR = "*"
_PAGES_TO_A_BLOCK = 4
_STEPS_SAMPLED = 4


@dataclass(frozen=True)
class Boundary:
    """For each tensor: `dram` (interleaved, the default), `l1` (sharded over the cores), or `free`."""

    layouts: Mapping[str, str] = field(default_factory=dict)

    def placements(self, problem: Problem, spread: Mapping[str, int]) -> dict[str, Placement | None]:
        """None stands for a tensor in the home memory whose pages are still to be chosen."""
        machine = problem.machine
        home, local = (machine.memory(level).name for level in (machine.home, machine.leaf))
        found: dict[str, Placement | None] = {}
        for tensor in problem.tensors:
            layout = self.layouts.get(tensor, self.layouts.get(EVERY_TENSOR, "dram")).strip().lower()
            if layout in ("dram", home):
                found[tensor] = problem.default_placement(tensor)
            elif layout in ("l1", local):
                found[tensor] = sharded(problem, tensor, spread)
            elif layout == "free":
                found[tensor] = None
            else:
                raise unknown("layout", layout, ("dram", "l1", "free"), f"--layout {tensor}")
        return found


def sharded(problem: Problem, tensor: str, spread: Mapping[str, int]) -> Placement:
    """A shard to a core, cut as the fold cuts the tensor, and further where cores share a part."""
    machine, (stack, rows, columns) = problem.machine, problem.padded_shape(tensor)
    layout = next(named.access.layout for named in problem.accesses.values() if named.access.tensor == tensor)
    cores = machine.instances(machine.leaf)
    down, across = (spread.get(axis, 1) for axis in layout[-2:])
    spare = max(1, cores // (stack * down * across))
    if across == 1 or layout[-2] == UNIT:
        across *= min(spare, max(1, columns // machine.tile[1] // across))
    down *= max(1, cores // (stack * down * across))
    page = round_up(ceil_div(rows, down), machine.tile[0]), round_up(ceil_div(columns, across), machine.tile[1])
    return Placement(machine.memory(machine.leaf).name, page, ceil_div(columns, page[1]))


def suited(tiling: Tiling, tensor: str) -> Placement:
    """Pages that are whole pieces of a block, dealt so that each step's blocks spread over the banks."""
    problem, machine = tiling.problem, tiling.problem.machine
    level = machine.staged[0]
    layout = next(named.access.layout for named in problem.accesses.values() if named.access.tensor == tensor)
    rows, columns = tiling.shape(layout, level)[-2:]
    element = problem.tensors[tensor].dtype.bytes_per_element
    network = machine.network(level, 0)
    goal = min(
        network.packet_bytes, max(rows * columns * element / _PAGES_TO_A_BLOCK, machine.memory(machine.home).page_bytes)
    )
    height, width = machine.tile
    width = _largest_piece(columns, width, goal / element / height)
    page = _largest_piece(rows, height, goal / element / width), width
    across, banks = ceil_div(problem.padded_shape(tensor)[2], width), machine.banks(machine.home)

    def pages(axis: str, block: int, edge: int, step: int) -> tuple[Array, Array]:
        cut = tiling.cuts.get(Loop(axis, level))
        starts = (
            np.arange(tiling.levels[level].spread(axis)) * cut.share + step % cut.trips * cut.block
            if cut
            else np.zeros(1, int)
        )
        return np.unique((starts[:, None] + np.arange(0, block, edge)) // edge % banks, return_counts=True)

    pitches = np.arange(across, across + banks)
    crowding = np.zeros(banks)
    for step in range(_STEPS_SAMPLED):
        (down, in_row), (along, in_column) = (
            pages(layout[-2], rows, page[0], step),
            pages(layout[-1], columns, width, step),
        )
        hits = (pitches[:, None, None] * down[:, None] + along) % banks + np.arange(banks)[:, None, None] * banks
        weights = np.broadcast_to(np.outer(in_row, in_column), hits.shape)
        crowding += (np.bincount(hits.ravel(), weights.ravel(), banks * banks).reshape(banks, banks) ** 2).sum(axis=1)
    uneven = np.array([math.gcd(int(pitch), banks) > 1 for pitch in pitches])
    return Placement(machine.memory(machine.home).name, page, int(pitches[np.lexsort((uneven, crowding))[0]]))


def _largest_piece(size: int, unit: int, most: float) -> int:
    pieces = (piece for piece in range(unit, min(size, int(most)) + 1, unit) if size % piece == 0)
    return max(pieces, default=unit)
