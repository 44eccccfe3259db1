"""Which axes to spread over a level's array, how many ways, and how to lay that logical grid on it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir import tile
from meshfold.machine.schema import Network
from meshfold.plan.grid import Grid
from meshfold.plan.plan import Fold, MeshDimension, Mode, Placement, Share
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Count, ceil_div, round_up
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


class Lay(NamedTuple):
    """A fold as it lies on the array. The fields are a LevelPlan's."""

    fold: Fold
    along: str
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
    split = math.prod((spreads[axis] for axis in axes if axis in may_split), start=np.ones_like(used))
    one_split = sum((spreads[axis] > 1 for axis in axes if axis in may_split), start=np.zeros_like(used)) <= 1
    times = np.where(one_split, _rough_time(problem, level, extents, spreads, split, bound), np.inf)
    # Groups that are whole lines of the array can multicast, which the rough time cannot see.
    sides = problem.machine.array(level).shape
    irregular: Count = sum(
        (count > 1) & (sides[0] % count > 0) & (sides[1] % count > 0) & (count % sides[0] > 0) for count in counts.T
    )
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
    array = problem.machine.array(level)
    counts = np.ones((1, 0), np.int64)
    for axis in axes:
        units = ceil_div(extents[axis], problem.granules[axis])
        every = np.arange(1, min(array.count, 2 * units) + 1)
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
    shares = {
        a: round_up(ceil_div(extent, spreads.get(a, 1)), problem.granules[a]) * 1.0 for a, extent in extents.items()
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
    orders = itertools.islice(itertools.permutations(spread.items()), _MOST_ORDERS)
    found = [
        lay
        for order in orders
        for lay in lays_of(problem, level, tuple(MeshDimension(*d) for d in order), may_cut=True)
    ]
    return ranked(problem, level, found)


def ranked(problem: Problem, level: str, found: Iterable[Lay]) -> list[Lay]:
    return sorted(dict.fromkeys(found), key=lambda lay: _sharing_cost(problem, level, lay))


def lays_of(problem: Problem, level: str, fold: Fold, may_cut: bool = False) -> Iterator[Lay]:
    """With `may_cut`, a dimension that runs on over the end of a line is cut in two there."""
    used, shape = math.prod(dimension.size for dimension in fold), problem.machine.array(level).shape
    for along, (line, lines) in (("x", shape), ("y", shape[::-1])):
        fitting = [width for width in range(min(line, used), 0, -1) if ceil_div(used, width) <= lines]
        strides = [math.prod(dimension.size for dimension in fold[start:]) for start in range(len(fold) + 1)]
        aligned = [width for width in fitting if all(width % s == 0 or s % width == 0 for s in strides)]
        whole = [width for width in aligned if width in strides]
        for width in dict.fromkeys([*whole[:2], *(aligned or fitting)[:1]]):
            cut = next((d for d in range(len(fold)) if 1 < strides[d + 1] < width < strides[d]), None)
            if may_cut and cut is not None and width in aligned:
                axis, size = fold[cut]
                halves = MeshDimension(axis, strides[cut] // width), MeshDimension(axis, size * width // strides[cut])
                yield Lay((*fold[:cut], *halves, *fold[cut + 1 :]), along, width)
            else:
                yield Lay(fold, along, width)


def lays_on_shards(problem: Problem, named: NamedAccess, placement: Placement) -> Iterator[Lay]:
    """Folds that follow a tensor's shards. A row of cores takes its columns, or else an axis that it lacks."""
    machine, access, grid = problem.machine, named.access, problem.kernel.grid
    (*outer, rows, columns), line = access.layout, machine.array(machine.leaf).shape[0]
    stack, height, width = problem.padded_shape(access.tensor)
    down, across = ceil_div(height, placement.page[0]), ceil_div(width, placement.page[1])
    stacked = [MeshDimension(axis, stack) for axis in outer if stack > 1 and problem.extents[axis] == stack]
    if (
        len(stacked) != (stack > 1)
        or (down > 1 and rows not in grid)
        or stack * down * placement.pitch > machine.instances(machine.leaf)
    ):
        return
    if stack == placement.pitch == 1 and down > line:  # Idle cores complete the rectangle that a multicast needs.
        down = round_up(down, line)
    lacked = [axis for axis in grid if axis not in access.axes]
    for axis in [*lacked[-1:], *([columns] if columns in (*grid, *problem.splittable) else [])] or [columns] * (
        across == 1
    ):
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
    """The elements that are shared, times their steps: one for a multicast, and more for a chain as it lengthens."""
    grid, network = Grid(level, *lay), problem.machine.network(level, 0)
    total = 0.0
    for named in problem.accesses.values():
        axes = named.access.axes
        stages = (
            [] if named.is_store else grid.stages(axes, best_share(problem, grid, named, network), network.multicast)
        )
        steps = sum(1 if mode == "multicast" else 2 + grid.size(dimensions) / 8 for mode, dimensions in stages)
        total += steps * math.prod(problem.extents[axis] / grid.size(grid.dimensions_of(axis)) for axis in sorted(axes))
    # Among equals, let the largest tensor's columns run along a line, as the pages that it is dealt in do.
    largest = max(problem.accesses.values(), key=lambda named: problem.tensors[named.access.tensor].size)
    return total * (1 if lay.fold and lay.fold[-1].axis == largest.access.layout[-1] else 1.001)
