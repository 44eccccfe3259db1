"""Fits a kernel's loops to a plan.

    for k: c += a @ b      =>      for k: c += a @ b; all_reduce k: c + c'      if k is split
                           =>      c = a @ b                                    if k takes one step

A loop that is split between cores is followed by an `all_reduce` with its combine. A loop of one step
is replaced by its body, after which much of an online algorithm simplifies away.
"""

from collections.abc import Collection

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.dtypes import bf16
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.simplify import remove_dead, simplify_block
from meshfold.ir.tile import Kernel, detach_all
from meshfold.lowering.fit_to_units import fit_to_units
from meshfold.lowering.start_products import start_products
from meshfold.plan.problem import ACCESS_NAME, Problem


def specialize(problem: Problem, single: Collection[str], split: Collection[str]) -> Kernel:
    kernel = problem.kernel.clone()
    names = {site: access.name for access in problem.accesses.values() for site in access.sites}
    for original, copy in zip(problem.kernel.accesses, kernel.accesses, strict=True):
        copy.attributes[ACCESS_NAME] = StringAttr(names[original])
    for loop in tile.find(kernel, tile.ForOp):
        combine = loop.combine.detach_block(0) if loop.combine.blocks else None
        if combine and loop.axis.data in split:
            _merge_after(loop, combine)
        elif combine:
            combine.erase(safe_erase=False)
        if loop.axis.data in single:
            _inline(loop)
    if problem.machine.has_packer:
        fit_to_units(kernel, problem.units)
    for reduction in tile.find(kernel, tile.ReduceOp):
        _make_room_for_identity(reduction)
    simplify_block(kernel.body.block)
    start_products(kernel, problem)
    remove_dead(kernel.body.block)
    return kernel


def _merge_after(loop: tile.ForOp, combine: Block) -> None:
    merge = like(loop, tile.AllReduceOp(loop.axis.data, loop.final, combine))
    for partial, merged in zip(loop.final, merge.final, strict=True):
        partial.replace_uses_with_if(merged, lambda use: use.operation is not merge)
    Rewriter.insert_op(merge, InsertPoint.after(loop))


def _make_room_for_identity(op: tile.ReduceOp) -> None:
    """Padding is filled with an infinity before a maximum or minimum, and the narrowest floats have none."""
    dtype = tile.dtype_of(op.value)
    if dtype.is_float and not dtype.has_infinity and op.combine.data != "add":
        op.operands[0] = tile.insert_before(op, tile.MapOp("copy", [op.value], bf16))


def _inline(loop: tile.ForOp) -> None:
    for carried, first in zip(loop.block.args, loop.initial, strict=True):
        carried.replace_all_uses_with(_conformed(first, carried, loop))
    *body, end = loop.block.ops
    Rewriter.insert_op(detach_all(body), InsertPoint.before(loop))
    results = [_conformed(value, final, loop) for value, final in zip(end.operands, loop.final, strict=True)]
    Rewriter.replace_op(loop, [], results)


def _conformed(value: SSAValue, model: SSAValue, before: Operation) -> SSAValue:
    """`value` with the type of `model`."""
    if value.type == model.type:
        return value
    dtype, axes = tile.dtype_of(model), tile.axes_of(model)
    if isinstance(value.owner, tile.ConstantOp):
        return tile.insert_before(before, tile.ConstantOp(value.owner.value.data, dtype, axes))
    return tile.insert_before(before, tile.MapOp("copy", [value], dtype, axes))
