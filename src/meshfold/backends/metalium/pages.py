"""Which of a tensor's pages a tile of a block is. Transfers move only whole tiles."""

from collections.abc import Mapping

from meshfold.backends.metalium.resources import EDGE
from meshfold.ir import flow
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.flow import Buffer, PlacedTensor
from meshfold.machine.machine import Machine
from meshfold.plan.problem import Problem


def is_as_ttnn_has_it(home: PlacedTensor, machine: Machine) -> bool:
    """Interleaved in DRAM by tiles, or in L1 in shards of whole tiles."""
    in_tiles = home.page == (EDGE, EDGE) if home.level == machine.home else not any(n % EDGE for n in home.page)
    return in_tiles and home.pitch == -(-(1, *home.shape)[-1] // home.page[1])


def moves_whole_tiles(op: flow.TensorTransferOp, buffer: Buffer, home: PlacedTensor, problem: Problem) -> bool:
    plane = set(buffer.layout[-2:])
    *stack, row, column = (expr(0), expr(0), *op.access.data.index)
    if any(index.variables & plane for index in stack):
        return False
    for axis, index, size in zip(buffer.layout[-2:], (row, column), (1, 1, *home.shape)[-2:], strict=True):
        offset, extent = (index, 1) if axis == UNIT else (index - var(axis), problem.extents[axis])
        starts_on_tile = not offset.variables & plane and offset.divided(EDGE)[1] == expr(0)
        steps_by_tiles = axis == UNIT or problem.granules[axis] % EDGE == 0 or problem.granules[axis] >= extent
        # A read may take more than it needs. A write may overwrite only padding.
        ends_on_tile = isinstance(op, flow.ReadOp) or extent % EDGE == 0 or offset + extent == expr(size)
        if not (starts_on_tile and steps_by_tiles and ends_on_tile):
            return False
    return True


def page_of(op: flow.TensorTransferOp, buffer: Buffer, home: PlacedTensor, position: Mapping[str, Expr]) -> Expr:
    """`position` is in the whole tensor: in tiles along the axes that span them, else in lanes."""
    lanes = {axis: at * (EDGE if axis in buffer.layout[-2:] else 1) for axis, at in position.items()}
    *stack, row, column = (index.substitute(lanes) for index in (expr(0), expr(0), *op.access.data.index))
    *sizes, height, width = (1, 1, *home.shape)
    matrix = expr(0)
    for index, size in zip(stack, sizes, strict=True):
        matrix = matrix * size + index
    return (matrix * -(-height // EDGE) + row // EDGE) * -(-width // EDGE) + column // EDGE
