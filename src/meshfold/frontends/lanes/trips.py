"""The most steps that a loop may take, which is the extent of its axis.

A count that is loaded may differ in later calls. It gets room for the count that the data gives now, for the longest
dimension of any tensor, and to walk to the end of every dimension that it walks.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from meshfold.frontends.lanes.induction import find_induction, has_placeholders
from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.values import Known, NumberedStep
from meshfold.frontends.positions import every_position
from meshfold.ir import tile
from meshfold.ir.expr import Call, Expr, as_tables, expr, var
from meshfold.ir.ranges import bounds, is_bounded
from meshfold.ir.verify import MAX_EXTENT

_FEW_STEPS = 4096
_STEPS_ON_TRIAL = 256
"""Enough that an index which moves on only every few steps is not simplified away."""
_FAR = 720720 << 12
"""A step so late that an index's remainders no longer show. It is a multiple of all numbers to 16, and of 2**16."""


def most_trips(lifter: Lifter, trips: Expr, initial: Sequence[Known], step: NumberedStep) -> int:
    extents = lifter.draft.extents
    most = bounds(trips, extents)[1]
    longest: int = max(size for array in lifter.arrays.values() for size in array.shape or (1,))
    # What is looked up and then wraps round is bounded only by its type.
    if is_bounded(trips, extents) and (not trips.lookups or most <= max(longest, _FEW_STEPS)):
        return most

    # A count such as `cdiv(length, 32)` takes the longest dimension in steps of its divisor.
    stride = max([1, *(call.args[1].const for call in _calls(trips) if call.op == "//")])
    room = max([-(-longest // stride), *_steps_to_ends(lifter, initial, step)])
    count = lifter.draft.resolved(trips)
    if has_placeholders(count):
        return room
    tables = as_tables({name: lifter.arrays[name] for name in count.tables})
    counts = np.asarray(count.evaluate(every_position(sorted(count.variables), extents) | tables))
    return int(counts.max(initial=room, where=counts <= MAX_EXTENT))  # Any more comes of a lookup past its table.


def _steps_to_ends(lifter: Lifter, initial: Sequence[Known], step: NumberedStep) -> Iterator[int]:
    """For each access in a loop that keeps moving on, the steps after which it has left its dimension."""
    axis = lifter.draft.new_axis("", _STEPS_ON_TRIAL)
    induction = find_induction(lifter, initial, partial(step, var(axis)), {axis})
    with lifter.on_trial() as block:
        step(var(axis), induction.after(var(axis)))
    for access in (op.access.data for op in block.walk() if isinstance(op, tile.LoadOp | tile.StoreOp)):
        array = lifter.arrays[access.tensor]
        offset = access.index[0].with_lookups(lambda *_: expr(0))
        origin = dict.fromkeys(offset.variables, 0)
        distance = abs(offset.at(origin | {axis: _FAR}) - offset.at(origin)) * array.itemsize
        if distance < _FAR // _STEPS_ON_TRIAL:
            continue
        bytes_a_step = max(distance // _FAR, array.itemsize)
        dims = zip(array.strides, array.shape, strict=True)
        walked = max((stride * size for stride, size in dims if stride <= bytes_a_step), default=0)
        yield -(-walked * _FAR // distance)


def _calls(value: Expr) -> list[Call]:
    found = list(value.calls)
    for call in value.calls:
        for arg in call.args:
            found += _calls(arg)
    return found
