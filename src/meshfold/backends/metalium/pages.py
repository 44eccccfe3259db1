"""Which of a tensor's pages a tile of a block is. Transfers move whole tiles, so others are refused."""

from collections.abc import Mapping

from meshfold.backends.metalium.resources import EDGE
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import TRUE, Expr, expr, var
from meshfold.ir.flow import Buffer, Home
from meshfold.plan.problem import Problem


def check_transfer(op: flow.TensorTransferOp, buffer: Buffer, home: Home, problem: Problem) -> None:
    access = op.access.data
    shown = f"{home.name}[{', '.join(map(str, access.index))}]"
    in_tiles = home.page == (EDGE, EDGE) if home.level == problem.machine.home else not any(n % EDGE for n in home.page)
    if not in_tiles or home.pitch != -(-(1, *home.shape)[-1] // home.page[1]):
        raise tile.refuse(
            op,
            f"the Metalium back end takes tensors interleaved in DRAM by tiles, or sharded in L1. "
            f"Use --layout {home.name}=dram.",
        )
    if access.valid != TRUE:
        raise tile.refuse(
            op, f"{shown} is masked by `{access.valid}`, and Metalium moves whole tiles. Pad the tensor instead."
        )
    plane = set(buffer.layout[-2:])
    *stack, row, column = (expr(0), expr(0), *access.index)
    whole = not any(index.variables & plane for index in stack)
    for axis, index, size in zip(buffer.layout[-2:], (row, column), (1, 1, *home.shape)[-2:], strict=True):
        offset, extent = (index, 1) if axis == UNIT else (index - var(axis), problem.extents[axis])
        whole &= not offset.variables & plane and offset.divided(EDGE)[1] == expr(0)
        whole &= axis == UNIT or problem.granules[axis] % EDGE == 0 or problem.granules[axis] >= extent
        if isinstance(op, flow.WriteOp):
            whole &= extent % EDGE == 0 or offset + extent == expr(size)
    if not whole:
        raise tile.refuse(
            op,
            f"{shown} is not made of the tensor's {EDGE}x{EDGE} tiles, which are all that Metalium moves. Walk each "
            f"of the last two dimensions one element at a time, in blocks that start at multiples of {EDGE}.",
        )


def page_of(op: flow.TensorTransferOp, buffer: Buffer, home: Home, position: Mapping[str, Expr]) -> Expr:
    """`position` is in the whole tensor: in tiles along the axes that span them, else in lanes."""
    lanes = {axis: at * (EDGE if axis in buffer.layout[-2:] else 1) for axis, at in position.items()}
    *stack, row, column = (index.substitute(lanes) for index in (expr(0), expr(0), *op.access.data.index))
    *sizes, height, width = (1, 1, *home.shape)
    matrix = expr(0)
    for index, size in zip(stack, sizes, strict=True):
        matrix = matrix * size + index
    return (matrix * -(-height // EDGE) + row // EDGE) * -(-width // EDGE) + column // EDGE
