"""Finds a loop that carries one running maximum and sums of exponentials, and does nothing else."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import permutations
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from meshfold.dtypes import DType
from meshfold.frontends.draft import Draft
from meshfold.frontends.masks import Mask, as_mask
from meshfold.frontends.softmax.algebra import Product, Reader, Sum, added, is_close, scaled
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.expr import TRUE, Expr
from meshfold.ir.ranges import simplify
from meshfold.ir.simplify import arguments, constant_of

LOWEST = -1e38
"""Where a maximum starts, as -inf less -inf is NaN."""
VANISHING = -1e6
"""A mask of no more than this counts as one of -inf, in a row that it leaves a score in."""


class Scores(NamedTuple):
    """The source takes the maximum of `value * factor` where `keep` holds, and of `fill * factor` elsewhere."""

    value: SSAValue
    factor: float
    keep: Expr = TRUE
    fill: float = -math.inf


class Total(NamedTuple):
    position: int
    gathering: tile.DotOp | tile.ReduceOp
    weighed: int
    """Which operand of that has the exponentials."""
    factors: tuple[SSAValue, ...]
    """What else they are multiplied by."""
    divisor: int | None
    """The position of another total, if the source keeps this one divided by it."""

    @property
    def multiplied_by(self) -> tuple[SSAValue, ...]:
        """The factors, and the other side of a product."""
        sides = self.gathering.operands[:2]
        return *self.factors, *sides[: self.weighed], *sides[self.weighed + 1 :]


class Softmax(NamedTuple):
    loop: tile.ForOp
    top: int
    """Which carried value is the running maximum."""
    peak: tile.ReduceOp
    """A step's own maximum."""
    scores: Scores
    unit: float
    """The source's maximum over that of `scores.value`."""
    rate: float
    """The weights are `exp(rate * (scores.value - their maximum))`."""
    totals: tuple[Total, ...]
    top_of_nothing: float | None
    """If the source guards against rows with no score: the maximum that it leaves in one."""

    @property
    def reductions(self) -> set[Operation]:
        return {self.peak, *(total.gathering for total in self.totals)}


def find_softmax(draft: Draft, loop: tile.ForOp, single: Set[str]) -> Softmax | None:
    """Its masks may look up by the `single` axes."""
    if any(tile.find(loop, tile.StoreOp)):
        return None
    _separate_masks(loop)
    for position in range(len(loop.initial)):
        if softmax := _with_top(draft, loop, position, single):
            return softmax
    return None


def _separate_masks(loop: tile.ForOp) -> None:
    """One that a product starts from is added to it instead."""
    for dot in tile.find(loop, tile.DotOp):
        start = dot.addend
        if start and isinstance(start.owner, tile.MaskOp) and constant_of(start.owner.value) == 0:
            dtype = tile.dtype_of(dot.result)
            product = tile.DotOp(dot.lhs, dot.rhs, dot.over.data, dtype)
            masked = tile.MapOp("add", [product.result, start], dtype)
            Rewriter.replace_op(dot, [like(dot, product), like(dot, masked)])


class _Maximum(NamedTuple):
    """A carried value whose next is `max(old, scale * peak)`, but for guards."""

    old: SSAValue
    new: SSAValue
    peak: tile.ReduceOp
    scale: float
    of_nothing: float
    """What a step with no score leaves in it, if none has come before."""


def _maximum(loop: tile.ForOp, position: int) -> _Maximum | None:
    old, following = loop.block.args[position], tile.yielded(loop.block)[position]
    reader = Reader({*arguments(following, "select"), *(op.result for op in _peaks(loop))})
    new = reader.unguarded(following)
    pair = arguments(new, "max", "fmax")
    if old not in pair or not _can_hold_lowest(tile.dtype_of(old)):
        return None
    candidate = reader.sum_of(pair[1 - pair.index(old)])
    peak = next((op for op in _peaks(loop) if candidate.keys() == {op.result}), None)
    if not peak or candidate[peak.result] <= 0 or _is_carried(peak.value, loop):
        return None
    of_nothing = max((guard.stand_in for guard in reader.guards), default=-math.inf)
    # A stand-in that may exceed the scores stays in the maximum, which then depends on the blocks.
    if of_nothing > VANISHING and loop.final[position].first_use:
        return None
    return _Maximum(old, new, peak, candidate[peak.result], of_nothing)


def _can_hold_lowest(dtype: DType) -> bool:
    return dtype.is_float and dtype.range[1] >= -LOWEST


def _peaks(loop: tile.ForOp) -> list[tile.ReduceOp]:
    return [op for op in tile.find(loop, tile.ReduceOp) if op.combine.data.endswith("max")]


def _with_top(draft: Draft, loop: tile.ForOp, position: int, single: Set[str]) -> Softmax | None:
    """If the carried value at `position` is a running maximum, and all the others are its totals."""
    top = _maximum(loop, position)
    if top is None:
        return None
    reader = Reader({top.old, top.new, top.peak.result})
    others = [n for n in range(len(loop.initial)) if n != position]
    readings = [next(_totals(loop, n, top, reader), None) for n in others]
    if not readings or None in readings:
        return None
    totals, rates = zip(*filter(None, readings), strict=True)
    undivided = {total.position for total in totals if total.divisor is None}
    if any(total.divisor not in (None, *undivided) for total in totals):
        return None
    if not all(is_close(rate, rates[0]) for rate in rates):
        return None

    first_lane = dict.fromkeys((loop.axis.data, *top.peak.over.data), 0)
    scores = _Unmasking(draft, single, first_lane).scores(top.peak.value)
    unit = top.scale * scores.factor
    is_guarded = reader.guards or top.of_nothing > -math.inf
    top_of_nothing = top.of_nothing if is_guarded else None
    return Softmax(loop, position, top.peak, scores, unit, rates[0] * unit, totals, top_of_nothing)


def _totals(loop: tile.ForOp, position: int, top: _Maximum, reader: Reader) -> Iterator[tuple[Total, float]]:
    """Each way to read a carried value as a sum of weights, with their rate in the units of the source's maximum.

    Its next value must be `total * exp(rate * fading) + sum(exp(rate * weighing) * ...)`.
    """
    old, followings = loop.block.args[position], tile.yielded(loop.block)
    fading = added({top.old: 1}, {top.new: -1})
    weighing = added({top.new: -1}, reader.sum_of(top.peak.value), top.scale)
    of_this_step = {top.new, top.peak.result}
    for kept, term in _updates(followings[position]):
        fade = reader.product_of(kept, {top.old, top.new}).times(Product({}, {old: 1}), -1)
        rate = _rate(fade.exponent, fading)
        outer = reader.product_of(term, of_this_step)
        gatherings = [op for value, power in outer.powers.items() if power == 1 for op in _gathering(value, kept)]
        if not rate or len(gatherings) != 1:
            continue
        divisor = _divisor(loop, position, fade)
        if divisor is None and fade.powers:
            continue

        # What multiplies the sum could as well multiply each of its terms.
        (gathering,) = gatherings
        undone = {gathering.result: 1} | ({} if divisor is None else {followings[divisor]: -1})
        for weighed, side in enumerate(gathering.operands[:2]):
            weights = reader.product_of(side, of_this_step).times(outer).times(Product({}, undone), -1)
            total = Total(position, gathering, weighed, tuple(weights.powers), divisor)
            if set(weights.powers.values()) - {1} or any(_is_carried(each, loop) for each in total.multiplied_by):
                continue
            if is_close(_rate(weights.exponent, weighing), rate):
                yield total, rate


def _divisor(loop: tile.ForOp, position: int, fade: Product) -> int | None:
    """A total that is kept divided by another is multiplied by that one's old value, and divided by its next."""
    if constant_of(loop.initial[position]) != 0:
        return None
    carried = zip(loop.block.args, tile.yielded(loop.block), strict=True)
    return next((n for n, (old, following) in enumerate(carried) if fade.powers == {old: 1, following: -1}), None)


def _updates(following: SSAValue) -> Sequence[tuple[SSAValue, SSAValue]]:
    """What may be kept of a total, and what is added to that."""
    dot = following.owner
    if isinstance(dot, tile.DotOp):
        return [(dot.addend, following)] if dot.addend else []
    return list(permutations(arguments(following, "add"), 2))


def _gathering(value: SSAValue, kept: SSAValue) -> Iterator[tile.DotOp | tile.ReduceOp]:
    """The sum over lanes that gives a value, if one does."""
    match op := value.owner:
        case tile.DotOp() if op.addend in (None, kept):
            yield op
        case tile.ReduceOp() if op.combine.data == "add":
            yield op


def _rate(exponent: Sum, wanted: Sum) -> float:
    """The positive multiple that one is of the other, or 0."""
    first = next(iter(wanted))
    rate = exponent.get(first, 0) / wanted[first]
    return rate if rate > 0 and not added(exponent, wanted, -rate) else 0


def _is_carried(value: SSAValue, loop: tile.ForOp) -> bool:
    return not tile.sources_within(loop, value).isdisjoint(loop.block.args)


class _Unmasking(NamedTuple):
    draft: Draft
    single: Set[str]
    first_lane: Mapping[str, int]

    def scores(self, value: SSAValue) -> Scores:
        """Without their scales and masks, in whatever order those come."""
        multiple = scaled(value)
        if multiple and multiple[1] > 0:
            inner = self.scores(multiple[0])
            return inner._replace(factor=inner.factor * multiple[1])
        for (kept, keep, fill), is_added in self._masks(value):
            # If every row keeps its first score, a finite fill is never the maximum, and weighs nothing.
            has_first = simplify(keep.substitute(self.first_lane), self.draft.extents) == TRUE
            if fill == -math.inf or (fill <= VANISHING and (has_first or not is_added)):
                inner = self.scores(kept)
                fill = -math.inf if has_first else fill / inner.factor
                if inner.keep != TRUE and inner.fill != fill:  # Masks of different fills cannot be one.
                    inner, fill = Scores(kept, 1.0), fill * inner.factor
                return inner._replace(keep=inner.keep & keep, fill=fill)
        return Scores(value, 1.0)

    def _masks(self, value: SSAValue) -> Iterator[tuple[Mask, bool]]:
        """With whether the fill is added to the score, and does not take its place."""
        if mask := as_mask(self.draft, value, self.single):
            yield mask, False
        for kept, bias in permutations(arguments(value, "add"), 2):
            mask = as_mask(self.draft, bias, self.single)
            if mask and constant_of(mask.value) == 0:
                yield mask._replace(value=kept), True
