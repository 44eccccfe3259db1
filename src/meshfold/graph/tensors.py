"""Gives each stored node one shape, as a matrix, and turns the flat accesses of all its kernels into windows of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from meshfold.graph.kernels import Body
from meshfold.graph.nodes import Node, Shape
from meshfold.graph.positions import Position
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, location
from meshfold.ir.expr import Expr
from meshfold.ir.ranges import Extents, bounds_where, rejoined, simplify
from meshfold.ir.simplify import infer_combines
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature
from meshfold.ir.verify import verify_kernel

Site = tuple[Body, tile.LoadOp | tile.StoreOp]


def choose_shapes(bodies: Sequence[Body]) -> dict[Node, Shape]:
    """The length of a row is the one at which the accesses move most easily."""
    sites: defaultdict[Node, list[Site]] = defaultdict(list)
    for body in bodies:
        nodes = {name: node for node, name in body.tensors.items()}
        for op in body.block.walk():
            if isinstance(op, tile.LoadOp | tile.StoreOp):
                sites[nodes[op.access.data.tensor]].append((body, op))
    shapes: dict[Node, Shape] = {node: (1, node.size) for body in bodies for node in body.tensors}
    for node, found in sites.items():
        seen = [(body, op.access.data, _position(body, op.access.data)) for body, op in found]
        views = [node.shape, *(position.shape for _, _, position in seen)]
        widths = dict.fromkeys(math.prod(view[d:]) for view in views for d in reversed(range(len(view))))
        width = min([*widths, 1], key=lambda width: sum(_trouble(*each, width) for each in seen))
        shapes[node] = node.size // width, width
        for (body, op), (_, access, position) in zip(found, seen, strict=True):
            op.access = AccessAttr(replace(access, index=_index(access.index[0], position, width, body.extents)))
    return shapes


def _position(body: Body, access: Access) -> Position:
    return body.positions[access.tensor, access.index[0]]


def _index(offset: Expr, position: Position, width: int, extents: Extents) -> tuple[Expr, Expr]:
    rows = math.prod(position.shape) // width
    if any(math.prod(position.shape[d:]) == width for d in range(len(position.shape) + 1)):
        row, column = position.within((rows, width), extents)
        if offset.is_affine <= (row.is_affine and column.is_affine):
            return rejoined(row), rejoined(column)
    row, column = offset.divided(width)
    low, high = bounds_where(column, position.facts(), extents)
    if low // width == high // width:
        return row + low // width, column - low // width * width
    return simplify(offset // width, extents), simplify(offset % width, extents)


def _trouble(body: Body, access: Access, position: Position, width: int) -> float:
    seen = replace(access, index=_index(access.index[0], position, width, body.extents))
    rows, columns = (body.extents.get(axis, 1) for axis in seen.layout[-2:])
    whole = sorted((body.extents[axis] for axis in seen.axes), reverse=True)
    # A block should fill its tiles, and a vector should lie as the result does.
    waste = math.prod(min(size, 32) for size in whole[:2]) / (min(rows, 32) * min(columns, 32))
    is_turned = len(seen.axes) == 1 and (seen.layout[-2] == "m") != ("m" in seen.axes)
    return 8 * seen.is_gather + 2 * seen.moves_by_rows + math.log2(waste) + is_turned / 2


def finished(body: Body, shapes: dict[Node, Shape], place: str) -> Kernel:
    used = tile.tables_in(body.block) | {
        op.access.data.tensor for op in body.block.walk() if isinstance(op, tile.LoadOp | tile.StoreOp)
    }
    parameters = tuple(Parameter(name, shapes[node], node.dtype) for node, name in body.tensors.items() if name in used)
    axes = tuple(Axis(name, extent) for name, extent in body.extents.items())
    kernel = Kernel(body.title, Signature(parameters, axes, tuple(body.grid)), body.block)
    kernel.location = location(place, 1)
    infer_combines(kernel)
    verify_kernel(kernel)
    return kernel
