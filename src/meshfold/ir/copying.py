"""Kernels that only copy, for the launches that a pass adds to a Module."""

from functools import cache

from xdsl.ir import Block

from meshfold.dtypes import Tensor
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature

EACH = var("each")


@cache
def copy_kernel(
    tensor: Tensor, count: int = 1, source: tuple[int, Expr] | None = None, target: tuple[int, Expr] | None = None
) -> Kernel:
    """From `x` to `y`. Either may be a stack of such tensors, given by its height and `EACH` copy's place."""
    rows, columns = (1, 1, *tensor.shape)[-2:]
    shape = tensor.size // (rows * columns), rows, columns
    extents = zip(("each", "b", "m", "n"), (count, *shape), strict=True)
    axes = {name: Axis(name, size) for name, size in extents if size > 1 or name == "n"}
    index = tuple(var(name) if name in axes else expr(0) for name in "bmn")

    def side(name: str, stack: tuple[int, Expr] | None) -> tuple[Parameter, Access]:
        if not stack:
            return Parameter(name, shape, tensor.dtype), Access(name, index)
        height, place = stack
        if count == 1:
            place = place.substitute({"each": 0})
        return Parameter(name, (height, *shape), tensor.dtype), Access(name, (place, *index))

    x, read = side("x", source)
    y, written = side("y", target)
    load = tile.LoadOp(read, tensor.dtype)
    block = Block([load, tile.StoreOp(load.result, written)])
    return Kernel("copy", Signature((x, y), tuple(axes.values()), tuple(axes)), block)
