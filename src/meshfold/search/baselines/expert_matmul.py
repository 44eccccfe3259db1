"""The matmul programs that Tenstorrent's experts use in place of the default, as Plans. Sizes here are in tiles."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Plan
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import ceil_div
from meshfold.search.baselines.ttnn_matmul import (
    TILE,
    Config,
    axes_of,
    by_columns,
    by_rows,
    default_config,
    divisors,
    fits,
    in_two_dimensions,
    matmul_plan,
    tiles_of,
)
from meshfold.search.placements import slabs
from meshfold.search.places import beside_banks

_DEEPEST_STEP = 32
_DEPTHS_SWEPT, _SIZES_SWEPT = 6, 3
"""The greatest of each."""
_MINIMAL_DEPTHS, _MINIMAL_SIDES = (4, 8, 16), (1, 2, 4, 8, 16)
_MORE_CORES = 1.5
"""The newer selector takes a 1D program only if that gives work to so many times as many cores."""


def matmul_plans(problem: Problem, weights_are_free: bool) -> Iterator[Plan]:
    """All that an expert would sweep."""
    (m, k, n), (x, y) = tiles_of(problem), problem.machine.array(problem.machine.leaf).shape
    depths = [depth for depth in divisors(k) if depth <= _DEEPEST_STEP][:_DEPTHS_SWEPT]
    configs = [default_config(problem), automatic_config(problem)]
    shares = [in_two_dimensions(problem)]
    for fraction in (1, 2, 4):
        cores = max(x * y // fraction, 1)
        shares += [by_columns(problem, cores), by_rows(problem, cores)]
    for share, depth in itertools.product(shares, depths):
        heights, widths = map(divisors, share.share)
        blocks = [block for block in itertools.product(heights, widths) if fits(problem, *block, depth)]
        configs += [share._replace(block=block, depth=depth) for block in sorted(blocks, key=math.prod)[-_SIZES_SWEPT:]]
    yield from (matmul_plan(problem, config) for config in dict.fromkeys(configs))
    tall, wide = ({min(side, ceil_div(size, min(x, y))) for side in _MINIMAL_SIDES} for size in (m, n))
    for height, depth, width in itertools.product(
        sorted(tall)[-_SIZES_SWEPT:], _MINIMAL_DEPTHS, sorted(wide)[-_SIZES_SWEPT:]
    ):
        yield minimal_plan(problem, height, depth, width)
    if weights_are_free and m == 1:
        for depth, readers in itertools.product(depths, (1, 2, 3)):
            yield dram_sharded_plan(problem, depth, readers)


def automatic_config(problem: Problem) -> Config:
    """`matmul_auto_config_v2`: the block of the greatest volume that fits, with at least two steps of K."""
    m, k, n = tiles_of(problem)
    cores = problem.machine.array(problem.machine.leaf).count
    weights = {in_two_dimensions(problem): _MORE_CORES, by_columns(problem, cores): 1, by_rows(problem, cores): 1}
    config = max(weights, key=lambda each: ceil_div(m, each.share[0]) * ceil_div(n, each.share[1]) * weights[each])
    options = [
        config._replace(block=(height, width), depth=depth)
        for height, width, depth in itertools.product(*map(divisors, (*config.share, k)))
        if depth <= min(16 if height * width > 64 else 8, max(k // 2, 1)) and fits(problem, height, width, depth)
    ]
    return max(options, key=lambda each: (math.prod(each.block) * each.depth, min(each.block)), default=config)


def minimal_plan(problem: Problem, height: int, depth: int, width: int) -> Plan:
    """`minimal_matmul`: the larger operand is passed down columns on NoC0, and the smaller along rows on NoC1.

    The mover of the smaller also writes the result.
    """
    machine, (m, k, n), (rows, _, columns) = problem.machine, axes_of(problem), tiles_of(problem)
    (across, down), (on_noc0, on_noc1) = machine.array(machine.leaf).shape, machine.core.movers
    shorter, longer = (n, m) if rows > columns else (m, n)

    def move(named: NamedAccess) -> Move:
        if named.is_store:
            return Move(on_noc1, behind=True)
        return Move(on_noc0 if longer in named.access.axes else on_noc1, share=("forward",))

    level = LevelPlan(
        blocks=_blocks(problem, {m: height, k: depth, n: width}),
        order=problem.kernel.grid,
        fold=tuple(MeshDimension(*each) for each in ((shorter, down), (longer, across)) if each[0] in problem.axes),
        width=across,
        moves={name: move(named) for name, named in problem.accesses.items()},
    )
    return Plan(problem.kernel.title.data, {machine.leaf: level}, problem.default_placements)


def dram_sharded_plan(problem: Problem, depth: int, readers: int = 1) -> Plan:
    """A slab of the weights' columns for each of a few cores beside its bank. The activations are multicast to them."""
    machine, (m, k, n), (rows, _, columns) = problem.machine, axes_of(problem), tiles_of(problem)
    (across, down), (on_noc0, on_noc1) = machine.array(machine.leaf).shape, machine.core.movers
    count = min(machine.banks(machine.home) * readers, across * down)
    share, tensors, moves = ceil_div(columns, count), problem.default_placements, {}
    for name, named in problem.accesses.items():
        if named.access.axes >= {k, n}:
            moves[name] = Move(on_noc0, depth=3, ahead=True)
            tensors |= {named.access.tensor: slabs(problem, named.access.tensor, share * TILE)}
        elif k in named.access.axes:
            moves[name] = Move(on_noc1, depth=3, share=("multicast",), ahead=True)
        else:
            moves[name] = Move(on_noc1, depth=1)
    level = LevelPlan(
        blocks=_blocks(problem, {m: rows, k: depth, n: share}),
        order=problem.kernel.grid,
        fold=(MeshDimension(n, count),),
        width=next(width for width in divisors(count) if width <= across),
        moves=moves,
        at=beside_banks(machine, count, 0),
    )
    return Plan(problem.kernel.title.data, {machine.leaf: level}, tensors)


def with_split(plan: Plan, problem: Problem, ways: int) -> Plan:
    """A 2D program in which each row of cores is repeated beside itself, each copy for a share of K."""
    leaf, (_, k, n) = problem.machine.leaf, axes_of(problem)
    level = plan.levels[leaf]
    rows, columns = ([each for each in level.fold if (each.axis == n) == is_across] for is_across in (False, True))
    fold = (*rows, MeshDimension(k, ways), *columns)
    return replace(plan, levels={leaf: replace(level, fold=fold, width=level.width * ways, swap_from=None)})


def _blocks(problem: Problem, tiles: dict[str, int]) -> dict[str, int]:
    return {axis: TILE * tiles[axis] if axis in tiles else 1 for axis in problem.axes}
