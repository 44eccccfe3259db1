"""How many tiles a compute group holds in registers at a time, and how a core's datapaths divide it."""

import math
from collections.abc import Sequence
from functools import cache

from meshfold.ir import flow, tile
from meshfold.ir.expr import Expr, ExprLike, all_of, ceil_div
from meshfold.machine.machine import Machine
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Tiling


def unit_of(op: flow.ComputeOp, machine: Machine) -> tuple[int, int]:
    """The rows and columns of the result that one register holds."""
    if isinstance(op.contraction, tile.DotOp) or machine.tile == (1, 1):
        return machine.matrix.shape[0], machine.matrix.shape[1]
    return machine.tile


def edges_of(op: flow.ComputeOp | flow.MaskOp | flow.PadOp, target: flow.Buffer, machine: Machine) -> tuple[int, ...]:
    """The elements that one register holds, along each dimension of the buffer that `op` writes."""
    return (1,) * (len(target.layout) - 2) + (unit_of(op, machine) if isinstance(op, flow.ComputeOp) else machine.tile)


def divided_dimension(shape: Sequence[ExprLike], edges: Sequence[int]) -> list[Expr]:
    """For each dimension of a result, whether datapaths divide it: the first of those with the most registers."""
    counts = list(map(ceil_div, shape, edges))
    return [
        all_of([*(count > other for other in counts[:d]), *(count >= other for other in counts[d + 1 :])])
        for d, count in enumerate(counts)
    ]


def capacity(op: flow.ComputeOp, problem: Problem) -> int:
    """The most tiles that a subblock can have: each of the group's registers holds one subblock."""
    return max(1, problem.units.registers // op.registers)


def given_subblock(op: flow.ComputeOp, tiling: Tiling) -> tuple[int, int] | None:
    """The plan's, which is for products."""
    given = tiling.levels[tiling.problem.machine.leaf].registers
    is_product = isinstance(op.contraction, tile.DotOp) and not op.is_scalar
    return given if given and is_product and math.prod(given) <= capacity(op, tiling.problem) else None


@cache
def best_subblock(rows: int, columns: int, room: int) -> tuple[int, int]:
    """The shape that covers a block in the fewest rounds, then unpacks the fewest operand tiles."""

    def cost(shape: tuple[int, int]) -> tuple[int, int, int]:
        down, across = -(-rows // shape[0]), -(-columns // shape[1])
        return down * across, rows * across + columns * down, shape[0] * shape[1]

    shapes = [(h, w) for h in range(1, min(rows, room) + 1) for w in range(1, min(columns, room // h) + 1)]
    return min(shapes, key=cost)
