"""Values that are a constant wherever a condition on positions fails."""

from collections.abc import Set
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from meshfold.frontends.draft import Draft
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import like
from meshfold.ir.expr import Expr, all_of, var
from meshfold.ir.simplify import arguments, constant_of, widen_types


class Mask(NamedTuple):
    value: SSAValue
    keep: Expr
    fill: float


def as_mask(draft: Draft, value: SSAValue, single: Set[str]) -> Mask | None:
    """A mask may look up only by the `single` axes, of which a block has one lane."""
    op = value.owner
    if isinstance(op, tile.MaskOp):
        return Mask(op.value, op.keep.data, op.fill.data)
    choice = arguments(value, "select")
    if not choice:
        return None
    test, first, second = choice
    condition = draft.as_index(test)
    if condition is None or not condition.looked_up_by <= single:
        return None
    for kept, other, keep in ((first, second, condition), (second, first, ~condition)):
        fill = constant_of(other)
        if fill is not None and tile.dtype_of(kept) is tile.dtype_of(value):
            return Mask(kept, keep, fill)
    return None


def mask_by_lookups(draft: Draft) -> None:
    """A selection by integers that are the same throughout a block is a mask, and those need not be data."""
    single = {axis for axis, extent in draft.extents.items() if extent == 1 or draft.fixed.get(axis) == 1}
    for op in tile.find(draft.body, tile.MapOp):
        mask = as_mask(draft, op.result, single) if tile.dtype_of(op.result).is_float else None
        if mask and mask.keep.lookups:
            Rewriter.replace_op(op, like(op, tile.MaskOp(*mask)))
    widen_types(draft.body)


def join_stores_of_branches(draft: Draft) -> None:
    """Where a program stores a constant in place of its result, as for an absent expert, one store does both."""
    for first, second in permutations([op for op in draft.body.ops if isinstance(op, tile.StoreOp)], 2):
        fill, access = constant_of(first.value), second.access.data
        if fill is None or set(draft.accesses(access.tensor)) != {first, second}:
            continue
        test = _branching(draft, first.access.data, access)
        if test is None:
            continue
        masked = like(second, tile.MaskOp(second.value, test, fill))
        either = replace(access, valid=all_of(part for part in access.valid.conjuncts() if part != test))
        Rewriter.replace_op(second, [masked, like(second, tile.StoreOp(masked.result, either))])
        Rewriter.erase_op(first)
        draft.fixed |= dict.fromkeys(test.looked_up_by, 1)


def _branching(draft: Draft, other: Access, own: Access) -> Expr | None:
    """The test on a program's ids that alone decides which of two stores it makes, if they have the same addresses."""
    renaming = _same_addresses(draft, other, own)
    if own.combine or other.combine or renaming is None:
        return None
    tests, others = set(own.valid.conjuncts()), set(other.valid.substitute(renaming).conjuncts())
    if len(tests - others) != 1 or len(others - tests) != 1:
        return None
    (test,), (opposite,) = tests - others, others - tests
    are_opposite = test == ~opposite or opposite == ~test
    return test if are_opposite and test.variables <= set(draft.grid) else None


def _same_addresses(draft: Draft, other: Access, own: Access) -> dict[str, Expr] | None:
    """Each store has lanes of its own. This renames the other's, so that its addresses become the same."""
    theirs, ours = sorted(other.axes - own.axes), sorted(own.axes - other.axes)
    for lanes in permutations(ours):
        if [draft.extents[axis] for axis in theirs] != [draft.extents[lane] for lane in lanes]:
            continue
        renaming = dict(zip(theirs, map(var, lanes), strict=True))
        if tuple(index.substitute(renaming) for index in other.index) == own.index:
            return renaming
    return None
