"""Makes an ordinary reduction of a loop that accumulates lane by lane, and is reduced once at its end.

for k: t[m, j] += x[m, k * B + j]          =>      for k: t[m] += sum(x[m, k * B + j], j)
y[m] = sum(t[m, j], j)                             y[m] = t[m]
"""

from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.frontends.draft import Draft
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.functions import identity
from meshfold.ir.simplify import constant_of, remove_dead
from meshfold.ir.tile import axes_of, dtype_of


class _Update(NamedTuple):
    term: SSAValue
    condition: SSAValue | None
    """Where it is taken in, if not everywhere."""


def reduce_within_loops(draft: Draft) -> None:
    for loop in list(tile.find(draft.body, tile.ForOp)):
        for position, final in enumerate(loop.final):
            reduction = final.get_user_of_unique_use()
            if isinstance(reduction, tile.ReduceOp) and (update := _update(loop, position, reduction)):
                _reduce_each_step(loop, position, reduction, update)
    remove_dead(draft.body)
    draft.rewrite(lambda value: value)


def _update(loop: tile.ForOp, position: int, reduction: tile.ReduceOp) -> _Update | None:
    carried, following = loop.block.args[position], tile.yielded(loop.block)[position]
    combine, dtype, condition = reduction.combine.data, dtype_of(carried), None
    is_alike = reduction.parent is loop.parent and dtype is dtype_of(reduction.result)
    if not is_alike or constant_of(loop.initial[position]) != identity(combine, dtype) or not following.has_one_use():
        return None
    step = following.owner
    if isinstance(step, tile.MapOp) and step.function.data == "select" and step.arguments[2] is carried:
        condition, following, _ = step.arguments
        step = following.owner
    if not isinstance(step, tile.MapOp) or step.function.data != combine or not following.has_one_use():
        return None
    terms = [each for each in step.arguments if each is not carried]
    is_unseen = len(terms) == 1 and carried.uses.get_length() == 1 + (condition is not None)
    return _Update(terms[0], condition) if is_unseen and set(reduction.over.data) <= axes_of(terms[0]) else None


def _reduce_each_step(loop: tile.ForOp, position: int, reduction: tile.ReduceOp, update: _Update) -> None:
    combine, dtype, end = reduction.combine.data, dtype_of(reduction.result), loop.block.last_op
    assert end
    nothing = like(reduction, tile.ConstantOp(identity(combine, dtype), dtype))
    Rewriter.insert_op(nothing, InsertPoint.before(loop))

    def emit(op: tile.ValueOp) -> SSAValue:
        Rewriter.insert_op(like(reduction, op), InsertPoint.before(end))
        return op.result

    term = update.term
    if update.condition and isinstance(test := update.condition.owner, tile.IndexOp):
        term = emit(tile.MaskOp(term, test.index.data, nothing.value.data))
    elif update.condition:
        term = emit(tile.MapOp("select", [update.condition, term, nothing.result], dtype))
    part = emit(tile.ReduceOp(combine, term, reduction.over.data, dtype))
    end.operands[position] = emit(tile.MapOp(combine, [loop.block.args[position], part], dtype))
    loop.operands[position] = nothing.result
    Rewriter.replace_op(reduction, [], [loop.final[position]])
