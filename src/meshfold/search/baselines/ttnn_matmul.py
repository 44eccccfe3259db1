"""TTNN's multicast matmul programs, and its rule for choosing one. Sizes here are in tiles."""

import math
from typing import Literal, NamedTuple

from meshfold.ir import tile
from meshfold.ir.layout import Layouts
from meshfold.machine.machine import Machine
from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div
from meshfold.search.placements import sharded

TILE = 32
_NARROW = 8


class Config(NamedTuple):
    """A core's share of the result, the block of that which it computes at once, and a step's depth."""

    program: Literal["mcast_2d", "mcast_1d_in0", "mcast_1d_in1"]
    share: tuple[int, int]
    block: tuple[int, int]
    depth: int


def is_tensix_chip(machine: Machine) -> bool:
    return len(machine.names) == 2 and len(machine.core.movers) == 2 and machine.tile == (TILE, TILE)


def axes_of(problem: Problem) -> tuple[str, str, str]:
    return Layouts(problem.kernel).dot_axes(next(tile.find(problem.kernel, tile.DotOp)))


def tiles_of(problem: Problem) -> list[int]:
    return [ceil_div(problem.extents.get(axis, 1), TILE) for axis in axes_of(problem)]


def default_config(problem: Problem) -> Config:
    (m, k, n), (x, y) = tiles_of(problem), problem.machine.array(problem.machine.leaf).shape
    is_narrow = max(m, n) // min(m, n) > _NARROW or min(m, n) == 1
    fixed_depth = [2 - k % 2]
    if is_narrow and n > m:
        return _shrunk(problem, Config("mcast_1d_in0", (m, ceil_div(n, x * y)), (0, 0), 0), fixed_depth)
    if is_narrow:
        return _shrunk(problem, Config("mcast_1d_in1", (ceil_div(m, x * y), n), (0, 0), 0), fixed_depth)
    depths = divisors(1 if k % x else k // x)
    return _shrunk(problem, Config("mcast_2d", (ceil_div(m, y), ceil_div(n, x)), (0, 0), 0), depths)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]


def _shrunk(problem: Problem, config: Config, depths: list[int]) -> Config:
    """The largest block that fits at any depth, and the greatest depth for that."""
    heights, widths = ([side, 1, *divisors(side)[1:-1]] for side in config.share)
    squarest: dict[int, tuple[int, int]] = {}
    for block in ((height, width) for height in heights for width in widths):
        if max(block) <= max(squarest.get(math.prod(block), block)):
            squarest[math.prod(block)] = block
    options = (config._replace(block=squarest[area], depth=d) for area in sorted(squarest)[::-1] for d in depths)
    return next(
        (each for each in options if fits(problem, *each.block, each.depth)), config._replace(block=(1, 1), depth=1)
    )


def fits(problem: Problem, height: int, width: int, depth: int) -> bool:
    sizes = {
        name: problem.tensors[each.access.tensor].dtype.nbytes(TILE * TILE) for name, each in problem.accesses.items()
    }
    a, b, *bias, out = sizes.values()
    partial = 4096 if problem.options.accumulate == "f32" else max(2048, out)
    need = 2 * depth * (height * a + width * b) + height * width * (a + partial) + width * sum(bias)
    return need < problem.machine.memory(problem.machine.leaf).usable


def _subblock(problem: Problem, block: tuple[int, int], is_sharded: bool) -> tuple[int, int]:
    """The largest that divides the block, and the squarest of those. A shard is written in the order of its tiles."""
    shapes = [(height, width) for height in divisors(block[0]) for width in divisors(block[1])]
    fitting = [shape for shape in shapes if math.prod(shape) <= problem.units.registers]
    in_order = [shape for shape in fitting if not is_sharded or shape[0] == 1 or shape[1] == block[1]]
    return max(in_order, key=lambda shape: (math.prod(shape), min(shape), shape[0]))


def default_matmul_plan(problem: Problem) -> Plan:
    return matmul_plan(problem, default_config(problem))


def matmul_plan(problem: Problem, config: Config, in_scratchpads: frozenset[str] = frozenset()) -> Plan:
    """A is sent along rows on NoC1, and B down columns on NoC0, by the mover that also writes the result."""
    machine, (m, k, n), (rows, _, columns) = problem.machine, axes_of(problem), tiles_of(problem)
    across, (on_noc0, on_noc1) = machine.array(machine.leaf).shape[0], machine.core.movers
    spread = {m: ceil_div(rows, config.share[0]), n: ceil_div(columns, config.share[1])}
    width = spread[n]
    if config.program != "mcast_2d":
        # The multicast covers whole rows of cores, so the idle ones of the last row take part.
        axis = n if config.program == "mcast_1d_in0" else m
        width = min(across, spread[axis])
        spread[axis] = ceil_div(spread[axis], width) * width
    moves = {}
    for name, named in problem.accesses.items():
        is_a = k in named.access.axes and n not in named.access.axes
        is_local = named.access.tensor in in_scratchpads
        moves[name] = Move(
            on_noc1 if is_a else on_noc0,
            1 if named.is_store else 2,
            "",
            ("multicast",),
            "owner" if is_local else "first",
        )
    sizes = dict(zip((m, n, k), (TILE * tiles for tiles in (*config.block, config.depth)), strict=True))
    level = LevelPlan(
        blocks={axis: sizes.get(axis, 1) for axis in problem.axes},
        order=problem.kernel.grid,
        fold=tuple(MeshDimension(axis, size) for axis, size in spread.items() if size > 1),
        width=width,
        swap_from=(width // 2 + 1, 1) if config.program == "mcast_2d" and not in_scratchpads else None,
        registers=_subblock(problem, config.block, len(in_scratchpads) > 0),
        moves=moves,
    )
    tensors = {
        name: sharded(problem, name, spread) if name in in_scratchpads else problem.default_placement(name)
        for name in problem.tensors
    }
    return Plan(problem.kernel.title.data, {machine.leaf: level}, tensors)
