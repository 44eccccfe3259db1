"""Makes an ordinary reduction of a loop that accumulates lane by lane, and is reduced once at its end.

for k: t[m, j] += x[m, k * B + j]          =>      for k: t[m] += sum(x[m, k * B + j], j)
y[m] = sum(t[m, j], j)                             y[m] = t[m]
"""

from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.frontends.draft import Draft
from meshfold.frontends.writer import Writer
from meshfold.ir import tile
from meshfold.ir.functions import identity
from meshfold.ir.simplify import arguments, constant_of, remove_dead
from meshfold.ir.tile import axes_of, dtype_of


class _Update(NamedTuple):
    term: SSAValue
    condition: SSAValue | None
    """Where it is taken in, if not everywhere."""


def reduce_within_loops(draft: Draft) -> None:
    for loop in draft.loops():
        for position, final in enumerate(loop.final):
            reduction = final.get_user_of_unique_use()
            if not isinstance(reduction, tile.ReduceOp):
                continue
            if update := _update(loop, position, reduction):
                _reduce_each_step(loop, position, reduction, update)
    remove_dead(draft.body)
    draft.infer_axes()


def _update(loop: tile.ForOp, position: int, reduction: tile.ReduceOp) -> _Update | None:
    """How a carried value takes in terms, if it does so as the reduction does, and nothing else in the loop sees it."""
    carried, following = loop.block.args[position], tile.yielded(loop.block)[position]
    combine, dtype = reduction.combine.data, dtype_of(carried)
    if reduction.parent is not loop.parent or dtype is not dtype_of(reduction.result):
        return None
    if constant_of(loop.initial[position]) != identity(combine, dtype) or not following.has_one_use():
        return None

    condition, own_uses = None, 1
    choice = arguments(following, "select")
    if choice and choice[2] is carried:
        condition, following, _ = choice
        own_uses = 2
    terms = [each for each in arguments(following, combine) if each is not carried]
    if len(terms) != 1 or not following.has_one_use() or carried.uses.get_length() != own_uses:
        return None
    return _Update(terms[0], condition) if axes_of(terms[0]).issuperset(reduction.over.data) else None


def _reduce_each_step(loop: tile.ForOp, position: int, reduction: tile.ReduceOp, update: _Update) -> None:
    combine, dtype = reduction.combine.data, dtype_of(reduction.result)
    nothing = identity(combine, dtype)
    start = Writer(InsertPoint.before(loop), reduction, dtype).emit(tile.ConstantOp(nothing, dtype))

    end = loop.block.last_op
    assert end
    writer = Writer(InsertPoint.before(end), reduction, dtype)
    term, condition = update
    if condition and isinstance(condition.owner, tile.IndexOp):
        term = writer.emit(tile.MaskOp(term, condition.owner.index.data, nothing))
    elif condition:
        term = writer.apply("select", condition, term, start)
    part = writer.emit(tile.ReduceOp(combine, term, reduction.over.data, dtype))
    end.operands[position] = writer.apply(combine, loop.block.args[position], part)
    loop.operands[position] = start
    Rewriter.replace_op(reduction, [], [loop.final[position]])
