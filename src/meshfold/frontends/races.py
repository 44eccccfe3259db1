"""Refuses a launch in which one program touches elements that another stores, where that can be told."""

import numpy as np

from meshfold.dtypes import Array
from meshfold.frontends.positions import count_positions, every_position
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.tile import Kernel

_MOST_LANES = 1 << 24
_NOBODY = -1


def check_races(kernel: Kernel) -> None:
    """Addresses that depend on data, and very large launches, are taken on trust, as a GPU takes all."""
    for tensor in kernel.signature.data.ordered:
        sites = [op for op in kernel.accesses if op.access.data.tensor == tensor]
        touched = {op: _touched(kernel, op.access.data) for op in sites if _can_be_listed(kernel, op.access.data)}
        owners = np.full(kernel.tensors[tensor].size, _NOBODY)
        for op, (elements, programs) in touched.items():
            if isinstance(op, tile.StoreOp) and not op.access.data.combine:
                owners[elements] = programs
        for op, (elements, programs) in touched.items():
            stored_by = owners[elements]
            shared = elements[(stored_by != _NOBODY) & (stored_by != programs)]
            if shared.size:
                raise tile.refuse(
                    op,
                    f"this touches element {shared[0]} of {tensor}, which another program stores, and programs "
                    "run in no fixed order. Use a second tensor, or a second kernel.",
                )


def _can_be_listed(kernel: Kernel, access: Access) -> bool:
    return not access.tables and count_positions(sorted(access.axes.union(kernel.grid)), kernel.extents) <= _MOST_LANES


def _touched(kernel: Kernel, access: Access) -> tuple[Array, Array]:
    """Each lane's element, and the block of the grid that it belongs to."""
    lanes = every_position(sorted(access.axes.union(kernel.grid)), kernel.extents)
    element = program = np.zeros((), np.int64)
    for index, size in zip(access.index, kernel.tensors[access.tensor].shape, strict=True):
        element = element * size + index.evaluate(lanes)
    for axis in kernel.grid:
        program = program * kernel.extents[axis] + lanes[axis] // (kernel.axes[axis].block or 1)
    element, program, valid = np.broadcast_arrays(element, program, access.valid.evaluate(lanes))
    inside = (valid != 0) & (element >= 0) & (element < kernel.tensors[access.tensor].size)
    return element[inside], program[inside]
