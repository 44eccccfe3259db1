"""Which axes to spread over a level's array, how many ways, and how to lay that logical grid on it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir import tile
from meshfold.machine.schema import Network
from meshfold.plan.grid import Grid, Stage
from meshfold.plan.plan import Along, Fold, MeshDimension, Mode, Placement, Share
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import ceil_div, round_up
from meshfold.search.bound import Bound

Spread = dict[str, int]

_MOST_COMBINATIONS = 200_000
"""Of counts for all axes, which are judged as one array."""
_MOST_ORDERS = 24
"""Every order of four axes."""
_FOR_IRREGULAR_GROUPS = 0.02
"""Enough to decide between spreads that are otherwise level."""
_VECTOR_OPERATIONS = 4
"""A guess at what a kernel does to each lane of its widest value, before it is lowered."""
_UNHIDDEN = 0.1
"""The share of work and of traffic that the other does not cover."""
_MERGED_BYTES, _MERGE_HOPS = 8, 20
"""A round of merging sends and receives each element as f32, and crosses a typical array and back."""
_CHAIN_FOR_A_STEP = 8
_TIE_BREAK = 1.001


class Lay(NamedTuple):
    """A fold as it lies on the array. The fields are a LevelPlan's."""

    fold: Fold
    along: Along
    width: int


def promising_spreads(
    problem: Problem, level: str, extents: Mapping[str, int], bound: Bound, keep: int, may_split: list[str]
) -> list[Spread]:
    """The best by a rough time, from each range of how many instances they use and split a loop over."""
    axes = [axis for axis in (*problem.kernel.grid, *may_split) if extents[axis] > problem.granules[axis]]
    if not axes:
        return [{}]
    counts = _combinations(problem, level, extents, axes)
    spreads = dict(zip(axes, counts.T, strict=True))
    used = counts.prod(axis=1)
    of_loops = counts[:, [axis in may_split for axis in axes]]
    split = of_loops.prod(axis=1)
    splits_one_at_most = (of_loops > 1).sum(axis=1) <= 1
    times = np.where(splits_one_at_most, _rough_time(problem, level, extents, spreads, split, bound), np.inf)
    # Groups that are whole lines of the array can multicast, which the rough time cannot see.
    columns, rows = problem.machine.array(level).shape
    is_regular = (columns % counts == 0) | (rows % counts == 0) | (counts % columns == 0)
    irregular = (~is_regular).sum(axis=1)
    order = np.argsort(times * (1 + _FOR_IRREGULAR_GROUPS * irregular), kind="stable")
    order = order[np.isfinite(times[order])]
    # Spreads are of one kind if their instances, and the ways that they split a loop, are within a factor of two.
    kinds = np.column_stack([np.log2(used).astype(int), np.ceil(np.log2(split))])
    _, firsts = np.unique(kinds[order], axis=0, return_index=True)
    best_of_each_kind = order[np.sort(firsts)]
    regular = order[irregular[order] == 0]
    unsplit = order[split[order] == 1]
    picks = itertools.chain(*itertools.zip_longest(order[:keep], regular[:keep], best_of_each_kind, unsplit[:keep]))
    chosen = [pick for pick in dict.fromkeys(picks) if pick is not None][:keep]
    return [{axis: int(count) for axis, count in zip(axes, counts[pick], strict=True) if count > 1} for pick in chosen]


def _combinations(problem: Problem, level: str, extents: Mapping[str, int], axes: list[str]) -> Array:
    """A row for each spread that fits the array, with a column for each axis's count."""
    array = problem.machine.array(level)
    counts = np.ones((1, 0), np.int64)
    for axis in axes:
        units = ceil_div(extents[axis], problem.granules[axis])
        every = np.arange(1, min(array.count, 2 * units) + 1)
        # Of the counts that give one share, more than the fewest only leave instances idle.
        is_fewest = ceil_div(units, ceil_div(units, every)) == every
        fills_lines = (every % array.shape[0] == 0) | (every == array.shape[1])
        useful = every[is_fewest | fills_lines if axis in problem.kernel.grid else is_fewest]
        rows, picks = np.nonzero(counts.prod(axis=1)[:, None] * useful <= array.count)
        counts = np.column_stack([counts[rows], useful[picks]])
        if len(counts) > _MOST_COMBINATIONS:
            counts = counts[np.argsort(array.count % counts.prod(axis=1), kind="stable")[:_MOST_COMBINATIONS]]
    return counts


def _rough_time(
    problem: Problem, level: str, extents: Mapping[str, int], spreads: Mapping[str, Array], split: Array, bound: Bound
) -> Array:
    """Work and traffic for one instance's share, if every block were loaded once."""
    machine = problem.machine
    shares = {  # As floats, whose products cannot overflow.
        axis: round_up(ceil_div(extent, spreads.get(axis, 1)), problem.granules[axis]) * 1.0
        for axis, extent in extents.items()
    }
    widest = max((tile.axes_of(op.result) for op in tile.find(problem.kernel, tile.ValueOp)), key=len)
    part = math.prod(shares[axis] / problem.extents[axis] for axis in sorted(widest.union(problem.axes)))
    vector_cycles = math.prod(problem.extents[axis] for axis in widest) * _VECTOR_OPERATIONS / machine.vector.lanes
    work = (bound.matrix_cycles * machine.instances(machine.leaf) + vector_cycles) * part
    work = work * machine.instances(level) / machine.instances(machine.leaf)
    network = machine.network(level, 0)
    traffic = merging = np.zeros(len(split))
    for named in problem.accesses.values():
        elements = math.prod(shares[axis] for axis in sorted(named.access.axes))
        traffic = traffic + elements * problem.tensors[named.access.tensor].dtype.bytes_per_element
        if named.is_store:
            merged = math.prod(shares[axis] for axis in sorted(named.access.axes.difference(named.loops)))
            each_round = merged * _MERGED_BYTES / network.bytes_per_cycle + _MERGE_HOPS * network.hop_cycles
            merging = np.ceil(np.log2(split)) * each_round
    moving = traffic / network.bytes_per_cycle
    slowest = np.maximum(np.maximum(work, moving), bound.dram_cycles)
    time: Array = slowest + merging + _UNHIDDEN * (work + moving)
    return time


def lays(problem: Problem, level: str, spread: Spread) -> list[Lay]:
    """Ways to lay a spread on the array, those that let the most traffic be multicast first."""
    found: list[Lay] = []
    dimensions = [MeshDimension(axis, size) for axis, size in spread.items()]
    for fold in itertools.islice(itertools.permutations(dimensions), _MOST_ORDERS):
        found += lays_of(problem, level, fold, may_cut=True)
    return most_multicast_first(problem, level, found)


def most_multicast_first(problem: Problem, level: str, found: Iterable[Lay]) -> list[Lay]:
    return sorted(dict.fromkeys(found), key=lambda lay: _sharing_cost(problem, level, lay))


def lays_of(problem: Problem, level: str, fold: Fold, may_cut: bool = False) -> Iterator[Lay]:
    """With `may_cut`, a dimension that runs on over the end of a line is cut in two there."""
    columns, rows = problem.machine.array(level).shape
    # How many instances the fold has from each of its dimensions on.
    sizes = [math.prod(dimension.size for dimension in fold[start:]) for start in range(len(fold) + 1)]
    used = sizes[0]
    directions: tuple[tuple[Along, int, int], ...] = ("x", columns, rows), ("y", rows, columns)
    for along, line, lines in directions:
        fitting = [width for width in range(min(line, used), 0, -1) if ceil_div(used, width) <= lines]
        aligned = [width for width in fitting if all(width % size == 0 or size % width == 0 for size in sizes)]
        whole = [width for width in aligned if width in sizes]
        for width in dict.fromkeys([*whole[:2], *(aligned or fitting)[:1]]):
            yield Lay(_cut_at_line_end(fold, sizes, width) if may_cut and width in aligned else fold, along, width)


def _cut_at_line_end(fold: Fold, sizes: list[int], width: int) -> Fold:
    for place, (axis, size) in enumerate(fold):
        if 1 < sizes[place + 1] < width < sizes[place]:
            lines = sizes[place] // width
            return *fold[:place], MeshDimension(axis, lines), MeshDimension(axis, size // lines), *fold[place + 1 :]
    return fold


def lays_on_shards(problem: Problem, named: NamedAccess, placement: Placement) -> Iterator[Lay]:
    """Folds that follow a tensor's shards. A row of cores takes its columns, or else an axis that it lacks."""
    machine, access, grid = problem.machine, named.access, problem.kernel.grid
    *outer, rows, columns = access.layout
    line = machine.array(machine.leaf).shape[0]
    stack, height, width = problem.padded_shape(access.tensor)
    down, across = ceil_div(height, placement.page[0]), ceil_div(width, placement.page[1])
    stacked = [MeshDimension(axis, stack) for axis in outer if stack > 1 and problem.extents[axis] == stack]
    follows_stack = stack == 1 or len(stacked) == 1
    follows_rows = down == 1 or rows in grid
    has_a_core_each = stack * down * placement.pitch <= machine.instances(machine.leaf)
    if not (follows_stack and follows_rows and has_a_core_each):
        return
    if stack == placement.pitch == 1 and down > line:  # Idle cores complete the rectangle that a multicast needs.
        down = round_up(down, line)

    along_line = [axis for axis in grid if axis not in access.axes][-1:]
    if columns in grid or columns in problem.splittable or (across == 1 and not along_line):
        along_line.append(columns)
    for axis in along_line:
        fold = *stacked, MeshDimension(rows, down), MeshDimension(axis, across)
        fold = tuple(dimension for dimension in fold if dimension.size > 1)
        yield Lay(fold, "x", across if placement.pitch > across else min(line, stack * down * across))


def best_share(problem: Problem, grid: Grid, access: NamedAccess, network: Network) -> Share:
    """Multicast where the network can, and forward where it cannot. Cores whose loops differ in length stay apart."""
    dimensions = grid.dimensions_without(access.access.axes) if network.peers else ()
    support = network.multicast
    uneven = {axis for loop in access.loops if loop in problem.stops for axis in problem.stops[loop].variables}

    def mode_along(dimension: int) -> Mode:
        if grid.fold[dimension].axis in uneven:
            return "separate"
        return "multicast" if grid.can_multicast((dimension,), support) else "forward"

    modes = tuple(map(mode_along, dimensions))
    if dimensions and "separate" not in modes and grid.can_multicast(dimensions, support):
        return ("multicast",)
    return modes if len(set(modes)) > 1 else modes[:1] or ("separate",)


def _sharing_cost(problem: Problem, level: str, lay: Lay) -> float:
    """The elements that are shared, times their steps."""
    grid, network = Grid(level, *lay), problem.machine.network(level, 0)
    total = 0.0
    for named in problem.accesses.values():
        if named.is_store:
            continue
        axes = named.access.axes
        stages = grid.stages(axes, best_share(problem, grid, named, network), network.multicast)
        steps = sum(_steps_of(stage, grid) for stage in stages)
        total += steps * math.prod(problem.extents[axis] / grid.size(grid.dimensions_of(axis)) for axis in sorted(axes))
    # Among equals, let the largest tensor's columns run along a line, as the pages that it is dealt in do.
    largest = max(problem.accesses.values(), key=lambda named: problem.tensors[named.access.tensor].size)
    follows_pages = lay.fold and lay.fold[-1].axis == largest.access.layout[-1]
    return total if follows_pages else total * _TIE_BREAK


def _steps_of(stage: Stage, grid: Grid) -> float:
    """One for a multicast. Each core of a chain receives and sends, and a long chain is slow to fill."""
    return 1 if stage.mode == "multicast" else 2 + grid.size(stage.dimensions) / _CHAIN_FOR_A_STEP
