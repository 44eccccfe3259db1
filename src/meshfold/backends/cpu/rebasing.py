"""Takes constant offsets out of a kernel's loads, to be added to its tensors' addresses instead.

    x[m + 8, k]      =>      x[m, k], with x starting 8 rows further on

The steps of an unrolled loop then have the same code, which is compiled once.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.expr import TRUE
from meshfold.ir.lengths import varies
from meshfold.ir.ranges import Extents, bounds
from meshfold.plan.problem import Problem


class Rebased(NamedTuple):
    problem: Problem
    skipped_bytes: tuple[int, ...]
    """For each of the kernel's tensors."""


def rebase(problem: Problem) -> Rebased:
    kernel = problem.kernel
    only_read = problem.tensors.keys() - {*kernel.outputs, *kernel.tables}
    only_read -= {name for name, tensor in problem.tensors.items() if varies(tensor.sizes)}
    loads = [load.access.data for load in tile.find(kernel, tile.LoadOp) if load.access.data.tensor in only_read]
    corners = {
        name: _first_corner([load for load in loads if load.tensor == name], tensor.shape, problem.extents)
        for name, tensor in problem.tensors.items()
    }
    if not any(map(any, corners.values())):
        return Rebased(problem, (0,) * len(corners))
    kernel = kernel.clone()
    for load in tile.find(kernel, tile.LoadOp):
        access = load.access.data
        index = tuple(at - first for at, first in zip(access.index, corners[access.tensor], strict=True))
        load.access = AccessAttr(replace(access, index=index))
    skipped = [
        tensor.dtype.nbytes(sum(first * math.prod(tensor.shape[d + 1 :]) for d, first in enumerate(corners[name])))
        for name, tensor in problem.tensors.items()
    ]
    return Rebased(replace(problem, kernel=kernel), tuple(skipped))


def _first_corner(accesses: list[Access], shape: tuple[int, ...], extents: Extents) -> list[int]:
    """The least index along each dimension. It is all zeros if an access needs a mask or a check of its bounds."""

    def is_plain(access: Access) -> bool:
        if access.valid != TRUE or not all(at.is_affine for at in access.index):
            return False
        ranges = (bounds(at, extents) for at in access.index)
        return all(0 <= low <= high < size for (low, high), size in zip(ranges, shape, strict=True))

    if not accesses or not all(map(is_plain, accesses)):
        return [0] * len(shape)
    return [min(bounds(access.index[d], extents)[0] for access in accesses) for d in range(len(shape))]
