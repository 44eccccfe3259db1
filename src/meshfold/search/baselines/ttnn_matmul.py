"""TTNN's multicast matmul programs, and its rule for choosing one. Sizes here are in tiles."""

import itertools
import math
from typing import Literal, NamedTuple

from meshfold.dtypes import bf16, f32
from meshfold.ir import tile
from meshfold.ir.layout import Layouts
from meshfold.machine.machine import Machine
from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div
from meshfold.search.placements import sharded

TILE = 32
_NARROW = 8
"""A result whose sides differ by more than this factor gets a 1D program."""


class Config(NamedTuple):
    """A core's share of the result, the block of that which it computes at once, and a step's depth."""

    program: Literal["mcast_2d", "mcast_1d_in0", "mcast_1d_in1"]
    share: tuple[int, int]
    block: tuple[int, int] = (1, 1)
    depth: int = 1


def is_tensix_chip(machine: Machine) -> bool:
    return len(machine.names) == 2 and len(machine.core.movers) == 2 and machine.tile == (TILE, TILE)


def axes_of(problem: Problem) -> tuple[str, str, str]:
    """The first product's rows, depth and columns."""
    return Layouts(problem.kernel).dot_axes(next(tile.find(problem.kernel, tile.DotOp)))


def tiles_of(problem: Problem) -> list[int]:
    return [ceil_div(problem.extents.get(axis, 1), TILE) for axis in axes_of(problem)]


def in_two_dimensions(problem: Problem) -> Config:
    """Rows of cores share the result's rows, and columns its columns."""
    m, _, n = tiles_of(problem)
    across, down = problem.machine.array(problem.machine.leaf).shape
    return Config("mcast_2d", (ceil_div(m, down), ceil_div(n, across)))


def by_columns(problem: Problem, cores: int) -> Config:
    m, _, n = tiles_of(problem)
    return Config("mcast_1d_in0", (m, ceil_div(n, cores)))


def by_rows(problem: Problem, cores: int) -> Config:
    m, _, n = tiles_of(problem)
    return Config("mcast_1d_in1", (ceil_div(m, cores), n))


def default_config(problem: Problem) -> Config:
    m, k, n = tiles_of(problem)
    array = problem.machine.array(problem.machine.leaf)
    if max(m, n) // min(m, n) > _NARROW or min(m, n) == 1:
        config = by_columns(problem, array.count) if n > m else by_rows(problem, array.count)
        return _shrunk(problem, config, depths=[1 if k % 2 else 2])
    across = array.shape[0]
    return _shrunk(problem, in_two_dimensions(problem), depths=divisors(1 if k % across else k // across))


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(number, 0, -1) if number % divisor == 0]


def _shrunk(problem: Problem, config: Config, depths: list[int]) -> Config:
    """The largest block that fits at any depth, and the greatest depth for that."""
    heights, widths = ([side, 1, *divisors(side)[1:-1]] for side in config.share)
    squarest: dict[int, tuple[int, int]] = {}
    for block in ((height, width) for height in heights for width in widths):
        if max(block) <= max(squarest.get(math.prod(block), block)):
            squarest[math.prod(block)] = block
    for area, depth in itertools.product(sorted(squarest, reverse=True), depths):
        if fits(problem, *squarest[area], depth):
            return config._replace(block=squarest[area], depth=depth)
    return config


def fits(problem: Problem, height: int, width: int, depth: int) -> bool:
    """By TTNN's own estimate, which sizes the result's buffer by the first operand's type."""
    a, b, others, out = _tile_bytes(problem)
    partial = f32.nbytes(TILE * TILE) if problem.options.accumulate == "f32" else max(bf16.nbytes(TILE * TILE), out)
    need = 2 * depth * (height * a + width * b) + height * width * (a + partial) + width * others
    return need < problem.machine.memory(problem.machine.leaf).usable


def _tile_bytes(problem: Problem) -> tuple[int, int, int, int]:
    """Of one tile of each access that the left operand needs, the right operand, the rest's loads, and the stores."""
    _, k, n = axes_of(problem)
    a = b = others = out = 0
    for named in problem.accesses.values():
        nbytes, axes = problem.tensors[named.access.tensor].dtype.nbytes(TILE * TILE), named.access.axes
        if named.is_store:
            out += nbytes
        elif k not in axes:
            others += nbytes
        elif n in axes:
            b += nbytes
        else:
            a += nbytes
    return a, b, others, out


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
            mover=on_noc1 if is_a else on_noc0,
            depth=1 if named.is_store else 2,
            share=("multicast",),
            fetcher="owner" if is_local else "first",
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
