"""Refuses a launch in which one program touches elements that another stores, where that can be told."""

import math

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir import tile
from meshfold.ir.tile import Kernel

_MOST_LANES = 1 << 24


def check_races(kernel: Kernel) -> None:
    """Addresses that depend on data, and very large launches, are taken on trust, as a GPU takes all."""
    for tensor in kernel.signature.data.ordered:
        sites = [op for op in kernel.accesses if op.access.data.tensor == tensor]
        touched = {op: found for op in sites if (found := _touched(kernel, op))}
        owners = np.full(kernel.tensors[tensor].size, -1)
        for op, (elements, programs) in touched.items():
            if isinstance(op, tile.StoreOp) and not op.access.data.combine:
                owners[elements] = programs
        for op, (elements, programs) in touched.items():
            if (shared := elements[(owners[elements] >= 0) & (owners[elements] != programs)]).size:
                raise tile.refuse(
                    op,
                    f"this touches element {shared[0]} of {tensor}, which another program stores, and programs "
                    "run in no fixed order. Use a second tensor, or a second kernel.",
                )


def _touched(kernel: Kernel, op: tile.LoadOp | tile.StoreOp) -> tuple[Array, Array] | None:
    """Each lane's element, and the block of the grid that it belongs to."""
    access = op.access.data
    axes = sorted(access.axes.union(kernel.grid))
    if access.tables or math.prod(kernel.extents[axis] for axis in axes) > _MOST_LANES:
        return None
    lanes = dict(zip(axes, np.ix_(*(np.arange(kernel.extents[axis]) for axis in axes)), strict=True))
    element = program = np.zeros((), np.int64)
    for index, size in zip(access.index, kernel.tensors[access.tensor].shape, strict=True):
        element = element * size + index.evaluate(lanes)
    for axis in kernel.grid:
        program = program * kernel.extents[axis] + lanes[axis] // (kernel.axes[axis].block or 1)
    element, program, valid = np.broadcast_arrays(element, program, access.valid.evaluate(lanes))
    inside = (valid != 0) & (element >= 0) & (element < kernel.tensors[access.tensor].size)
    return element[inside], program[inside]
