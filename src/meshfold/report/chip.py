"""The shapes that draw one level's array as it is: instances by their work, links by their load, and who fetches."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.machine.machine import COMPUTE
from meshfold.plan.nest import Nest
from meshfold.report.words import describe_move
from meshfold.search.launch import Launch
from meshfold.simulator.timing.fabric import LINKS_PER_ROUTER, fabric_of
from meshfold.simulator.timing.run import Recording
from meshfold.simulator.timing.tables import Cause

SHADES = 10
_STEPS = ((1, 0), (-1, 0), (0, 1), (0, -1))
"""A router's links, in the fabric's order."""
_MOST_TIPS = 1024


class Cell(NamedTuple):
    x: int
    y: int
    shade: int
    """From 0 to SHADES, or -1 for an instance that idles."""
    tip: str


class Sharing(NamedTuple):
    name: str
    words: str
    groups: list[list[tuple[int, int]]]
    """Where the members of each group are, in a few colours."""
    fetchers: list[tuple[int, int]]


@dataclass
class Drawing:
    """In the coordinates of the level's routers."""

    level: str
    width: int
    height: int
    cells: list[Cell]
    banks: list[Cell]
    links: dict[str, dict[int, str]]
    """For each network and shade, a path."""
    busiest: dict[str, float]
    sharings: list[Sharing]


def draw(launch: Launch, recording: Recording, level: str) -> Drawing:
    """Where there are several arrays of the level, this is the first."""
    machine, cycles = launch.problem.machine, max(launch.trace.cycles, 1)
    nest, fabric, outer = Nest(launch.problem, launch.plan), fabric_of(machine), machine.parent(level)
    array, (width, height) = machine.array(level), machine.routers(level)
    cores, within = (
        recording.engines[f"{machine.leaf}.{COMPUTE}"],
        machine.instances(machine.leaf) // machine.instances(level),
    )
    owners = cores["instance"] // within
    work = (
        np.bincount(owners, cores["spent"][:, [Cause.MATRIX, Cause.VECTOR]].sum(axis=1), array.count) / within / cycles
    )
    used, cells = np.bincount(owners, minlength=array.count) > 0, []
    for number in range(array.count):
        row, column = divmod(number, array.shape[0])
        tip = f"{level} ({column}, {row}): " + (f"computes {work[number]:.0%} of the time" if used[number] else "idle")
        at = array.positions[0][column], array.positions[1][row]
        cells.append(Cell(*at, _shade(work[number]) if used[number] else -1, tip * (array.count <= _MOST_TIPS)))
    banks = []
    if outer in fabric.bank_resources:
        loads = recording.busy[fabric.bank_resources[outer]] / cycles
        for number, at in enumerate(machine.bank_positions(outer, 0)):
            banks.append(
                Cell(
                    *at, _shade(loads[number]), f"{machine.memory(outer).name} bank {number}: busy {loads[number]:.0%}"
                )
            )
    links, busiest = {}, {}
    for index, name in enumerate(machine.levels[outer].networks):
        loads = recording.busy[fabric.link_resources[level, index]][: width * height * LINKS_PER_ROUTER] / cycles
        links[name], busiest[name] = _paths(loads.reshape(height, width, LINKS_PER_ROUTER)), float(loads.max())
    sharings = [_sharing(nest, level, name) for name in nest.levels[level].moves]
    return Drawing(level, width, height, cells, banks, links, busiest, sharings)


def _shade(share: float) -> int:
    return min(round(share * SHADES), SHADES)


def _paths(loads: Array) -> dict[int, str]:
    """Each link keeps to its right, so that both ways show. One that wraps round is a stub off the edge."""
    paths: defaultdict[int, list[str]] = defaultdict(list)
    for y, x, way in zip(*np.nonzero(loads > 0.005), strict=True):
        dx, dy = _STEPS[way]
        reach = 1 if 0 <= x + dx < loads.shape[1] and 0 <= y + dy < loads.shape[0] else 0.5
        paths[_shade(loads[y, x, way])].append(f"M{x - dy * 0.09:g} {y + dx * 0.09:g}l{dx * reach:g} {dy * reach:g}")
    return {shade: "".join(parts) for shade, parts in sorted(paths.items())}


def _sharing(nest: Nest, level: str, name: str) -> Sharing:
    access, grid, array = nest.problem.accesses[name], nest.grids[level], nest.machine.array(level)
    stages, everyone = nest.stages(access, level), np.arange(grid.used)
    fetching = np.ones(grid.used, bool)
    for stage in stages:
        fetching &= grid.rank(everyone, stage.digits) == grid.head(
            everyone, stage, stages, nest.levels[level].moves[name].fetcher, 0
        )
    for axis in nest.split_axes() if access.is_store else ():
        fetching &= grid.rank(everyone, grid.digits_of(axis)) == 0
    places = [(array.positions[0][x], array.positions[1][y]) for x, y in zip(*grid.position(everyone), strict=True)]
    groups = (
        grid.groups(tuple(sorted(digit for stage in stages for digit in stage.digits))).tolist()
        if stages
        else [everyone.tolist()]
    )
    coloured = [[places[member] for group in groups[colour::6] for member in group] for colour in range(6)]
    return Sharing(
        name, describe_move(nest, level, access), coloured, [places[each] for each in np.flatnonzero(fetching)]
    )
