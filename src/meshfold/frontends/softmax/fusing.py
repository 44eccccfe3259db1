"""Joins two online softmaxes, of which the second goes on where the first ends, and differs only by masks.

Causal attention is often written so: the blocks before the diagonal need no mask, and those on it do.
"""

from itertools import pairwise

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from meshfold.frontends.draft import Draft, change_expressions
from meshfold.frontends.softmax.algebra import is_close
from meshfold.frontends.softmax.matching import Softmax, find_softmax
from meshfold.ir import tile
from meshfold.ir.attributes import AccessAttr, ExprAttr, NamesAttr
from meshfold.ir.expr import Expr, var
from meshfold.ir.implication import implies
from meshfold.ir.ranges import bounds, is_bounded, simplify


def fuse_softmaxes(draft: Draft) -> None:
    for first, second in pairwise(draft.loops()):
        goes_on = tuple(second.initial) == tuple(first.final) and all(each.has_one_use() for each in first.final)
        if goes_on and first.parent is second.parent:
            one, other = (find_softmax(draft, loop, loop.stop.data.looked_up_by) for loop in (first, second))
            if one and other and _Comparison(draft, one, other).is_one_loop():
                _fuse(draft, first, second)


def _fuse(draft: Draft, first: tile.ForOp, second: tile.ForOp) -> None:
    axis, trips = second.axis.data, simplify(first.stop.data + second.stop.data, draft.extents)
    room = draft.extents[first.axis.data] + draft.extents[axis]
    for op in second.block.walk():
        change_expressions(op, lambda value: value.substitute({axis: var(axis) - first.stop.data}))
    draft.extents[axis] = bounds(trips, draft.extents)[1] if is_bounded(trips, draft.extents) else room
    second.stop, second.operands = ExprAttr(trips), first.initial
    Rewriter.erase_op(first)


class _Comparison:
    """Of the first loop with the second, had that begun so many steps earlier."""

    def __init__(self, draft: Draft, first: Softmax, second: Softmax) -> None:
        self.first, self.second, self.extents = first, second, draft.extents
        self.step, self.trips = var(first.loop.axis.data), first.loop.stop.data
        self.lanes = dict(zip(second.peak.over.data, first.peak.over.data, strict=False))
        self.renaming = {lane: var(own) for lane, own in self.lanes.items()}
        self.renaming[second.loop.axis.data] = self.step - self.trips

    def is_one_loop(self) -> bool:
        one, other = self.first, self.second
        if one.top != other.top or any(self.extents[a] != self.extents[b] for a, b in self.lanes.items()):
            return False
        if not is_close(one.unit, other.unit) or not is_close(one.rate, other.rate):
            return False
        pairs = [(one.scores.value, other.scores.value)]
        for total, same in zip(one.totals, other.totals, strict=True):
            terms, others = total.multiplied_by, same.multiplied_by
            if (total.weighed, total.divisor, len(terms)) != (same.weighed, same.divisor, len(others)):
                return False
            pairs += zip(terms, others, strict=True)
        is_masked_alike = self._agree(one.scores.keep, other.scores.keep)
        has_same_fill = not one.scores.keep.conjuncts() or one.scores.fill == other.scores.fill
        return is_masked_alike and has_same_fill and all(self._are_same(*pair) for pair in pairs)

    def _moved(self, value: Expr) -> Expr:
        return simplify(value.substitute(self.renaming), self.extents)

    def _agree(self, condition: Expr, other: Expr) -> bool:
        """In all the first loop's steps."""
        differing = set(condition.conjuncts()) ^ set(self._moved(other).conjuncts())
        block = max(map(self.extents.__getitem__, self.lanes))
        # This is `step < trips`, in lanes, as masks are.
        is_in_first_loop = (self.step + 1) * block <= self.trips * block
        return all(implies(is_in_first_loop, part, self.extents) for part in differing)

    def _are_same(self, value: SSAValue, other: SSAValue) -> bool:
        op, twin = value.owner, other.owner
        if value is other:
            return True
        if not isinstance(op, tile.ValueOp) or not isinstance(twin, type(op)):
            return False
        return (
            tile.dtype_of(value) is tile.dtype_of(other)
            and len(op.operands) == len(twin.operands)
            and all(self._is_same_property(held, twin.properties[key]) for key, held in op.properties.items())
            and all(map(self._are_same, op.operands, twin.operands))
        )

    def _is_same_property(self, held: object, other: object) -> bool:
        if isinstance(held, ExprAttr) and isinstance(other, ExprAttr):
            return held.data == self._moved(other.data)
        if isinstance(held, NamesAttr) and isinstance(other, NamesAttr):
            return set(held.data) == {self.lanes.get(axis, axis) for axis in other.data}
        if isinstance(held, AccessAttr) and isinstance(other, AccessAttr):
            own, twin = held.data, other.data
            is_same_place = (own.tensor, own.index) == (twin.tensor, tuple(map(self._moved, twin.index)))
            has_same_fill = own.fill == twin.fill or not own.valid.conjuncts()
            return is_same_place and has_same_fill and self._agree(own.valid, twin.valid)
        return held == other
