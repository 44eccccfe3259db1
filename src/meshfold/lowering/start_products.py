"""On a core with a packer, starts a product from what would be added to it, which saves a pass through memory.

    relu(a @ b + bias + x)      =>      r0 = x + bias;  r0 += a @ b;  relu r0

Only a product whose loop takes one step can: the sums of any other are in memory already.
"""

import math

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.layout import Layouts
from meshfold.ir.tile import Kernel, axes_of, dtype_of
from meshfold.plan.problem import Problem

_STARTS_IN_REGISTERS = "starts_in_registers"

_DEEPEST_NARROW_SUM = 256
"""The unit rounds after each 16 terms, now at the size of a whole addend. Up to here that costs bf16 two bits."""


def starts_in_registers(op: Operation) -> bool:
    return _STARTS_IN_REGISTERS in op.attributes


def start_products(kernel: Kernel, problem: Problem) -> None:
    if not problem.transfers.are_walked or not problem.units.is_on_matrix("add"):
        return
    layouts = Layouts(kernel)
    for dot in tile.find(kernel, tile.DotOp):
        if not dot.addend and dtype_of(dot.result).is_float:
            addends, total = _addends_of(dot, problem, layouts)
            if addends:
                _start_from(dot, addends, total)


def _addends_of(dot: tile.DotOp, problem: Problem, layouts: Layouts) -> tuple[list[SSAValue], SSAValue]:
    """The loads that a product can start from, and its sum with them."""
    depth = math.prod(problem.extents[axis] for axis in dot.over.data)
    takes_whole_addends = problem.options.accumulate == "f32" or depth <= _DEEPEST_NARROW_SUM
    total: SSAValue = dot.result
    addends: list[SSAValue] = []
    # One step of the matrix unit adds two operands from memory, of which one may repeat.
    while len(addends) < 2:
        found = _added_to(total, layouts)
        if not found:
            break
        next_total, addend = found
        if axes_of(addend) == axes_of(total):
            fits = takes_whole_addends
        else:
            fits = all(axes_of(earlier) == axes_of(total) for earlier in addends)
        if not fits:
            break
        total = next_total
        addends.append(addend)
    return addends, total


def _added_to(value: SSAValue, layouts: Layouts) -> tuple[SSAValue, SSAValue] | None:
    """If its only use is to have a load of like tiles added to it, the sum and that load."""
    user = value.get_user_of_unique_use()
    if not isinstance(user, tile.MapOp) or user.function.data != "add" or user.result.type != value.type:
        return None
    (addend,) = (each for each in user.arguments if each is not value)
    is_beside = isinstance(value.owner, Operation) and user.parent is value.owner.parent
    if not is_beside or not isinstance(addend.owner, tile.LoadOp) or not dtype_of(addend).is_float:
        return None
    sides = zip(layouts[addend][-2:], layouts[value][-2:], strict=True)
    is_alike = all(
        own == wanted or (own not in axes_of(value) and wanted not in axes_of(addend)) for own, wanted in sides
    )
    return (user.result, addend) if is_alike and layouts[user.result] == layouts[value] else None


def _start_from(dot: tile.DotOp, addends: list[SSAValue], total: SSAValue) -> None:
    """The sums that this leaves unused are removed later."""
    assert isinstance(total.owner, Operation)
    dtype = dtype_of(total)
    start = like(total.owner, tile.MapOp("add" if addends[1:] else "copy", addends, dtype, axes_of(total)))
    started = like(dot, tile.DotOp(dot.lhs, dot.rhs, dot.over.data, dtype, start.result))
    started.attributes[_STARTS_IN_REGISTERS] = UnitAttr()
    Rewriter.insert_op([start, started], InsertPoint.before(total.owner))
    total.replace_all_uses_with(started.result)
