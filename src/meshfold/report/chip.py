"""The shapes that draw one level's array as it is: instances by their work, links by their load, and who fetches."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.machine.machine import COMPUTE
from meshfold.plan.nest import Nest
from meshfold.report.words import describe_move
from meshfold.search.result import PlannedLaunch
from meshfold.simulator.instances import Instances
from meshfold.simulator.timing.fabric import fabric_of
from meshfold.simulator.timing.run import Recording
from meshfold.simulator.timing.tables import LINKS_PER_ROUTER, Cause
from meshfold.support.forking import cached_property

SHADES = 10
_STEPS = ((1, 0), (-1, 0), (0, 1), (0, -1))
"""A router's links, in the fabric's order."""
_MOST_TIPS = 1024
_SCALES = (0.1, 0.25, 0.5)
_HEADROOM = 0.7
"""Light loads are shown on a finer scale, but never in the colours of a full link."""


class Cell(NamedTuple):
    x: int
    y: int
    shade: int
    """From 0 to SHADES, or -1 for an instance that idles."""
    tip: str


class Sharing(NamedTuple):
    name: str
    is_store: bool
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
    hottest: float
    """The load that has the last shade, among links and banks."""
    sharings: list[Sharing]

    @cached_property
    def places(self) -> set[tuple[int, int]]:
        return {(cell.x, cell.y) for cell in self.cells}


def draw(launch: PlannedLaunch, recording: Recording, level: str) -> Drawing:
    """Where there are several arrays of the level, this is the first."""
    machine, nest = launch.problem.machine, Nest(launch.problem, launch.plan)
    fabric, outer, (width, height) = fabric_of(machine), machine.parent(level), machine.routers(level)
    busy, networks = recording.busy / max(launch.trace.cycles, 1), {}
    for index, name in enumerate(machine.levels[outer].networks):
        networks[name] = busy[fabric.link_resources[level, index]].reshape(-1, height, width, LINKS_PER_ROUTER)[0]
    places = machine.bank_positions(outer, 0) if outer in fabric.bank_resources else ()
    bank_loads = busy[fabric.bank_resources[outer]][: len(places)].tolist() if places else []
    busiest = {name: float(loads.max()) for name, loads in networks.items()}
    hottest = next((scale for scale in _SCALES if max([*busiest.values(), *bank_loads]) <= scale * _HEADROOM), 1.0)
    banks = [
        Cell(*at, _shade(load / hottest), f"{machine.memory(outer).name} bank {number}: busy {load:.0%}")
        for number, (at, load) in enumerate(zip(places, bank_loads, strict=True))
    ]
    links = {name: _paths(loads / hottest) for name, loads in networks.items()}
    sharings = [_sharing(nest, level, name) for name in nest.levels[level].moves]
    return Drawing(level, width, height, _cells(launch, recording, level), banks, links, busiest, hottest, sharings)


def _cells(launch: PlannedLaunch, recording: Recording, level: str) -> list[Cell]:
    machine = launch.problem.machine
    array, cores = machine.array(level), recording.engines[f"{machine.leaf}.{COMPUTE}"]
    within, (columns, rows) = Instances(machine).within(level, machine.leaf), array.positions
    owners, computing = cores["instance"] // within, cores["spent"][:, [Cause.MATRIX, Cause.VECTOR]].sum(axis=1)
    work = np.bincount(owners, computing, array.count) / within / max(launch.trace.cycles, 1)
    used, cells = np.bincount(owners, minlength=array.count) > 0, []
    for number in range(array.count):
        row, column = divmod(number, array.shape[0])
        tip = f"{level} ({column}, {row}): " + (f"computes {work[number]:.0%} of the time" if used[number] else "idle")
        shade = _shade(work[number]) if used[number] else -1
        cells.append(Cell(columns[column], rows[row], shade, tip * (array.count <= _MOST_TIPS)))
    return cells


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
        fetching &= grid.rank(everyone, stage.dimensions) == grid.head(
            everyone, stage, stages, nest.levels[level].moves[name].fetcher, 0
        )
    for axis in nest.split_axes() if access.is_store else ():
        fetching &= grid.rank(everyone, grid.dimensions_of(axis)) == 0
    columns, rows = array.positions
    places = [(columns[x], rows[y]) for x, y in zip(*grid.position(everyone), strict=True)]
    groups = (
        grid.groups(tuple(sorted(dimension for stage in stages for dimension in stage.dimensions)))
        if stages
        else [everyone]
    )
    coloured = [[places[member] for group in groups[colour::6] for member in group] for colour in range(6)]
    fetchers = [places[each] for each in np.flatnonzero(fetching)]
    return Sharing(name, access.is_store, describe_move(nest, level, access), coloured, fetchers)
