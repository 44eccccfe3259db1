"""Writes an online softmax in one form: its masks are one, and its scale waits for the exponentials."""

import math

from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.dtypes import DType, boolean
from meshfold.frontends.softmax.algebra import is_close
from meshfold.frontends.softmax.matching import LOWEST, Softmax, Total
from meshfold.frontends.writer import Writer
from meshfold.ir import tile
from meshfold.ir.expr import TRUE, Expr
from meshfold.ir.simplify import constant_of
from meshfold.ir.tile import axes_of, dtype_of

_LOWEST_FILL = LOWEST / 2
"""A finite mask stays above where the maximum starts, or its row would seem to have no score."""


class _Writer(Writer):
    """Its operations have the line and the type of the loop's own maximum."""

    def __init__(self, softmax: Softmax, at: InsertPoint) -> None:
        super().__init__(at, softmax.peak, dtype_of(softmax.loop.initial[softmax.top]))
        self.softmax = softmax

    def filled(self, number: float, like_value: SSAValue) -> SSAValue:
        return self.emit(tile.ConstantOp(number, dtype_of(like_value), axes_of(like_value)))

    def times(self, value: SSAValue, factor: float) -> SSAValue:
        return value if is_close(factor, 1) else self.apply("mul", value, factor)

    def weight(self, score: SSAValue, top: SSAValue) -> SSAValue:
        return self.apply("exp", self.times(self.apply("sub", score, top), self.softmax.rate))


def rewrite(softmax: Softmax, counts: Expr, has_steps: Expr) -> None:
    """In place. Only the lanes where `counts` holds have scores. `has_steps` says if the source's loop takes any."""
    loop = softmax.loop
    starts_empty = constant_of(loop.initial[softmax.top]) == -math.inf
    _rewrite_step(softmax, counts)
    _rewrite_ends(softmax, starts_empty, has_steps)
    _rewrite_starts(softmax, starts_empty)
    if starts_empty:
        _add_combine(softmax)


def _rewrite_step(softmax: Softmax, counts: Expr) -> None:
    block = softmax.loop.block
    scores, _, keep, fill = softmax.scores
    end = block.last_op
    assert end
    writer = _Writer(softmax, InsertPoint.before(end))
    scores = writer.apply("copy", scores)
    masks = [(keep & counts, fill)] if fill == -math.inf else [(keep, max(fill, _LOWEST_FILL)), (counts, -math.inf)]
    for keep, fill in masks:
        scores = scores if keep == TRUE else writer.emit(tile.MaskOp(scores, keep, fill))

    top = block.args[softmax.top]
    peak = writer.emit(tile.ReduceOp("max", scores, softmax.peak.over.data, writer.dtype))
    end.operands[softmax.top] = new_top = writer.apply("max", top, peak)
    weights, fade = writer.weight(scores, new_top), writer.weight(top, new_top)
    for total in softmax.totals:
        old = block.args[total.position]
        kept = writer.apply("mul", old, fade, dtype=dtype_of(old))
        end.operands[total.position] = _gathered(writer, total, weights, kept)


def _gathered(writer: _Writer, total: Total, weights: SSAValue, kept: SSAValue) -> SSAValue:
    op, dtype = total.gathering, dtype_of(kept)
    for factor in total.factors:
        weights = writer.apply("mul", weights, factor)
    if isinstance(op, tile.ReduceOp):
        part = writer.emit(tile.ReduceOp("add", weights, op.over.data, dtype), op)
        return writer.apply("add", kept, part, dtype=dtype)
    sides = [op.lhs, op.rhs]
    sides[total.weighed] = writer.apply("copy", weights, dtype=dtype_of(sides[total.weighed]))
    return writer.emit(tile.DotOp(sides[0], sides[1], op.over.data, dtype, kept), op)


def _rewrite_starts(softmax: Softmax, starts_empty: bool) -> None:
    loop, writer = softmax.loop, _Writer(softmax, InsertPoint.before(softmax.loop))
    first = loop.initial[softmax.top]
    if not starts_empty:
        loop.operands[softmax.top] = writer.apply("max", writer.times(first, 1 / softmax.unit), LOWEST)
        return
    loop.operands[softmax.top] = writer.filled(LOWEST, first)
    for total in softmax.totals:  # The source's first step fades whatever these start from to nothing.
        loop.operands[total.position] = writer.filled(0, loop.initial[total.position])


def _rewrite_ends(softmax: Softmax, starts_empty: bool, has_steps: Expr) -> None:
    """What follows the loop sees the source's own values, in rows that have no score too."""
    loop = softmax.loop
    assert loop.next_op
    writer = _Writer(softmax, InsertPoint.before(loop.next_op))
    uses = [list(final.uses) for final in loop.final]  # Before the writer adds its own.
    is_empty = writer.apply("le", loop.final[softmax.top], LOWEST, dtype=boolean)

    def if_empty(position: int, value: SSAValue, guarded: float | None) -> SSAValue:
        """It is as it started, unless a guard has changed it in some step."""
        otherwise = loop.initial[position]
        if starts_empty and guarded is not None:
            otherwise = writer.emit(tile.MaskOp(otherwise, ~has_steps, guarded))
        return writer.apply("select", is_empty, otherwise, value, dtype=dtype_of(value))

    finals = {softmax.top: if_empty(softmax.top, _sources_top(writer), softmax.top_of_nothing)}
    # Without a guard, the source's totals are NaN in an empty row that it takes a step in, so any will do.
    is_guarded = softmax.top_of_nothing is not None
    may_show = is_guarded or has_steps != TRUE
    for position, _, _, _, divisor in softmax.totals:
        value: SSAValue = loop.final[position]
        if divisor is not None:
            value = _divided(writer, value, loop.final[divisor], dtype_of(value))
        has_changed = divisor is not None or (starts_empty and constant_of(loop.initial[position]) != 0)
        if has_changed and may_show:
            value = if_empty(position, value, 0 if is_guarded else None)
        finals[position] = value
    for position, value in finals.items():
        for use in uses[position]:
            use.operation.operands[use.index] = value
    for total in softmax.totals:
        if isinstance(total.gathering, tile.ReduceOp) and not total.factors:
            _multiply_by_reciprocal(softmax, finals[total.position])


def _sources_top(writer: _Writer) -> SSAValue:
    softmax = writer.softmax
    top, fill = softmax.loop.final[softmax.top], softmax.scores.fill
    scaled = writer.times(top, softmax.unit)
    if not -math.inf < fill < _LOWEST_FILL:
        return scaled
    # The fill was raised to `_LOWEST_FILL`. Half of that tells it from any score, however it has been rounded.
    is_fill = writer.apply("le", top, _LOWEST_FILL / 2, dtype=boolean)
    return writer.apply("select", is_fill, fill * softmax.unit, scaled)


def _divided(writer: _Writer, value: SSAValue, total: SSAValue, dtype: DType) -> SSAValue:
    """A sum of weights is from 1 to their number, so its reciprocal is safe. One of those serves a whole row."""
    return writer.apply("mul", value, writer.apply("recip", total), dtype=dtype)


def _multiply_by_reciprocal(softmax: Softmax, total: SSAValue) -> None:
    for op in [use.operation for use in total.uses if use.index == 1]:
        if isinstance(op, tile.MapOp) and op.function.data == "div":
            writer = _Writer(softmax, InsertPoint.before(op))
            Rewriter.replace_op(op, [], [_divided(writer, op.arguments[0], total, dtype_of(op.result))])


def _add_combine(softmax: Softmax) -> None:
    loop, count = softmax.loop, len(softmax.loop.initial)
    block = Block(arg_types=[*loop.block.arg_types] * 2)
    loop.combine.add_block(block)
    writer = _Writer(softmax, InsertPoint.at_end(block))
    runs = block.args[:count], block.args[count:]
    top = writer.apply("max", *(run[softmax.top] for run in runs))
    fades = [writer.weight(run[softmax.top], top) for run in runs]

    def merged(position: int) -> SSAValue:
        dtype = dtype_of(block.args[position])
        parts = (writer.apply("mul", run[position], fade, dtype=dtype) for run, fade in zip(runs, fades, strict=True))
        return writer.apply("add", *parts, dtype=dtype)

    block.add_op(tile.YieldOp([top if position == softmax.top else merged(position) for position in range(count)]))
