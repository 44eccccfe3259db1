"""Parts a Kernel at its sum, so that chips can add up their parts of that between the two halves.

y = relu(x @ w + b)      =>      sums = x @ w;      y = relu(sums + b)
"""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.dtypes import DType, Tensor
from meshfold.errors import verifying
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access, layout_of
from meshfold.ir.attributes import like
from meshfold.ir.expr import TRUE, expr, var
from meshfold.ir.simplify import accumulation, constant_of, infer_combines, remove_dead, simplify_block
from meshfold.ir.storage import flat_offset
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature, SignatureAttr, axes_of, dtype_of
from meshfold.ir.verify import verify_kernel


class Halves(NamedTuple):
    summing: Kernel
    finishing: Kernel
    sums: str
    """What both call the tensor between them."""


def summed_axes(kernel: Kernel) -> list[str]:
    """Those with one loop, which adds up floats from zero, and needs nothing that the kernel stores."""
    loops = (each[0] for each in kernel.splittable_loops.values() if len(each) == 1)
    stored = set(kernel.outputs)
    if any(op.access.data.tensor in stored for op in tile.find(kernel, tile.LoadOp) if op.parent_op() is not kernel):
        return []
    return [loop.axis.data for loop in loops if _is_sum(loop) and not kernel.signature.data.ordered]


def _is_sum(loop: tile.ForOp) -> bool:
    if len(loop.initial) != 1 or not dtype_of(loop.final[0]).is_float:
        return False
    return accumulation(loop, 0) == "add" and constant_of(loop.initial[0]) == 0


def parted(kernel: Kernel, axis: str, dtype: DType) -> Halves:
    """The sums are held in `dtype`, and lie as the kernel's result does."""
    axes = axes_of(kernel.splittable_loops[axis][0].final[0])
    plane = next(tile.find(kernel, tile.StoreOp)).access.data.layout[-2:]
    layout = layout_of(axes, *plane)
    name = _unused("sums", kernel.tensors)
    access = Access(name, tuple(expr(0) if each == UNIT else var(each) for each in layout))
    sums = Parameter.of(name, Tensor([kernel.extents.get(each, 1) for each in layout], dtype))

    summing = kernel.clone()
    (loop,) = summing.splittable_loops[axis]
    for store in tile.find(summing, tile.StoreOp):
        Rewriter.erase_op(store)
    summing.body.block.add_op(like(loop, tile.StoreOp(loop.final[0], access)))
    _tidy(summing, sums, is_written=True)

    finishing = kernel.clone()
    (loop,) = finishing.splittable_loops[axis]
    load = like(loop, tile.LoadOp(access, dtype))
    Rewriter.replace_op(loop, [load, like(loop, tile.MapOp("copy", [load.result], dtype_of(loop.final[0])))])
    finishing.title = StringAttr("elementwise")
    _tidy(finishing, sums, is_written=False)
    return Halves(summing, finishing, name)


def only_copies(halves: Halves) -> bool:
    """Whether the sums are the kernel's result just as they are."""
    kernel, sites = halves.finishing, [op.access.data for op in halves.finishing.accesses]
    others = (op for op in kernel.body.block.ops if not isinstance(op, tile.LoadOp | tile.StoreOp))
    if len(sites) != 2 or not all(isinstance(op, tile.MapOp) and op.function.data == "copy" for op in others):
        return False
    tensors = [kernel.tensors[site.tensor] for site in sites]
    offsets = {flat_offset(site.index, tensor.shape) for site, tensor in zip(sites, tensors, strict=True)}
    is_plain = sites[1].valid == TRUE and not sites[1].combine
    return is_plain and len(offsets) == 1 and len({(tensor.size, tensor.dtype) for tensor in tensors}) == 1


def adding_up(finishing: Kernel, sums: str, terms: int) -> Kernel:
    """The finishing half, for sums that are still so many terms, one after another."""
    kernel, axis = finishing.clone(), _unused("chip", finishing.axes)
    load = next(op for op in tile.find(kernel, tile.LoadOp) if op.access.data.tensor == sums)
    access, dtype = load.access.data, dtype_of(load.result)

    zeros = tile.ConstantOp(0, dtype, access.axes)
    term = tile.LoadOp(Access(sums, (var(axis), *access.index)), dtype)
    block = Block(arg_types=[zeros.result.type])
    some = tile.ReduceOp("add", term.result, [axis], dtype)
    total = tile.MapOp("add", [block.args[0], some.result], dtype)
    block.add_ops([*(like(load, op) for op in (term, some, total)), tile.YieldOp([total.result])])
    Rewriter.insert_op(like(load, zeros), InsertPoint.before(load))
    Rewriter.replace_op(load, like(load, tile.ForOp(axis, expr(terms), [zeros.result], block)))

    signature = kernel.signature.data
    tensors = (each._replace(shape=(terms, *each.shape)) if each.name == sums else each for each in signature.tensors)
    kernel.signature = SignatureAttr(
        replace(signature, tensors=tuple(tensors), axes=(*signature.axes, Axis(axis, terms)))
    )
    infer_combines(kernel)
    with verifying("adding up the chips' sums"):
        verify_kernel(kernel)
    return kernel


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _tidy(kernel: Kernel, sums: Parameter, is_written: bool) -> None:
    """Gives a half only the tensors and the axes that it still uses."""
    remove_dead(kernel.body.block)
    simplify_block(kernel.body.block)
    signature = kernel.signature.data
    values = [result for op in tile.walk(kernel) for result in op.results]
    tensors = kernel.tables.union(op.access.data.tensor for op in kernel.accesses)
    axes = axes_of(*values).union(kernel.loop_axes, *(op.access.data.axes for op in kernel.accesses))
    grid = tuple(axis for axis in signature.grid if axis in axes)
    declared = [each for each in signature.axes if each.name in axes]
    if not grid:  # A sum of everything is still one block.
        grid, declared = signature.grid[:1], [*declared, Axis(signature.grid[0], 1)]
    padded = [name for name in signature.padded if name in tensors]
    if is_written and not kernel.lengths.keys().isdisjoint(grid):
        padded.append(sums.name)
    parameters = (*(each for each in signature.tensors if each.name in tensors), sums)
    kernel.signature = SignatureAttr(Signature(parameters, tuple(declared), grid, padded=tuple(padded)))
    with verifying("parting a sum"):
        verify_kernel(kernel)
