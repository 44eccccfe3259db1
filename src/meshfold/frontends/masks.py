"""Values that are a constant wherever a condition on positions fails."""

from collections.abc import Set
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from meshfold.frontends.draft import Draft
from meshfold.frontends.indexing import accesses_of
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import like
from meshfold.ir.expr import Expr, all_of, var
from meshfold.ir.simplify import constant_of, widen_types


class Mask(NamedTuple):
    value: SSAValue
    keep: Expr
    fill: float


def as_mask(draft: Draft, value: SSAValue, single: Set[str]) -> Mask | None:
    """A mask may look up only by the `single` axes, of which a block has one lane."""
    if isinstance(op := value.owner, tile.MaskOp):
        return Mask(op.value, op.keep.data, op.fill.data)
    if not isinstance(op, tile.MapOp) or op.function.data != "select":
        return None
    condition, (_, first, second) = draft.as_index(op.arguments[0]), op.arguments
    if condition is None or not condition.looked_up_by <= single:
        return None
    for kept, other, keep in ((first, second, condition), (second, first, ~condition)):
        if (fill := constant_of(other)) is not None and tile.dtype_of(kept) is tile.dtype_of(value):
            return Mask(kept, keep, fill)
    return None


def mask_by_lookups(draft: Draft) -> None:
    """A selection by integers that are the same throughout a block is a mask, and those need not be data."""
    single = {axis for axis, extent in draft.extents.items() if extent == 1 or draft.fixed.get(axis) == 1}
    for op in list(tile.find(draft.body, tile.MapOp)):
        if tile.dtype_of(op.result).is_float and (mask := as_mask(draft, op.result, single)) and mask.keep.lookups:
            Rewriter.replace_op(op, like(op, tile.MaskOp(*mask)))
    widen_types(draft.body)


def join_stores_of_branches(draft: Draft) -> None:
    """Where a program stores a constant in place of its result, as for an absent expert, one store does both."""
    for first, second in permutations([op for op in draft.body.ops if isinstance(op, tile.StoreOp)], 2):
        fill, access = constant_of(first.value), second.access.data
        if fill is None or set(accesses_of(draft, access.tensor)) != {first, second}:
            continue
        if (test := _branching(draft, first.access.data, access)) is not None:
            masked = like(second, tile.MaskOp(second.value, test, fill))
            either = replace(access, valid=all_of(part for part in access.valid.conjuncts() if part != test))
            Rewriter.replace_op(second, [masked, like(second, tile.StoreOp(masked.result, either))])
            Rewriter.erase_op(first)
            draft.fixed |= dict.fromkeys(test.looked_up_by, 1)


def _branching(draft: Draft, other: Access, own: Access) -> Expr | None:
    """The test on a program's ids that alone decides which of two stores it makes, if they have the same addresses."""
    theirs, ours = (sorted(one.axes - two.axes) for one, two in ((other, own), (own, other)))
    if own.tensor != other.tensor or own.combine or other.combine or len(ours) != len(theirs):
        return None
    for lanes in permutations(ours):
        renaming = {axis: var(lane) for axis, lane in zip(theirs, lanes, strict=True)}
        is_alike = all(draft.extents[axis] == draft.extents[lane] for axis, lane in zip(theirs, lanes, strict=True))
        if is_alike and tuple(index.substitute(renaming) for index in other.index) == own.index:
            tests, others = set(own.valid.conjuncts()), set(other.valid.substitute(renaming).conjuncts())
            for test, opposite in zip(tests - others, others - tests, strict=False):
                is_only = len(tests ^ others) == 2 and test.variables <= set(draft.grid)
                return test if is_only and (test == ~opposite or opposite == ~test) else None
    return None
