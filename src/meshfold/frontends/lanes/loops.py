"""Branches and loops."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from xdsl.ir import Block

from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.memory import split_condition
from meshfold.frontends.lanes.searches import searched
from meshfold.frontends.lanes.values import Data, Known, Step, Symbolic
from meshfold.ir import tile
from meshfold.ir.expr import FALSE, TRUE, Call, Expr, as_tables, ceil_div, expr, maximum, minimum, select, var
from meshfold.ir.ranges import bounds, is_bounded
from meshfold.ir.simplify import constant_of
from meshfold.ir.verify import MAX_EXTENT

NumberedStep = Callable[[Expr, list[Known]], list[Known]]
"""The same, given the number of the step too."""

Result = TypeVar("Result")

_MOST_UNROLLED = 64
_FEW_STEPS = 4096
_STEPS_ON_TRIAL = 256
"""Enough that an index which moves on only every few steps is not simplified away."""
_FAR = 720720 << 12
"""A step so late that an index's remainders no longer show. Every usual divisor divides it."""


def branches(lifter: Lifter, condition: Known, sides: Sequence[Callable[[], Result]]) -> list[Result | None]:
    """Both sides run, with the condition as a mask on their loads and stores. One never reached gives None."""
    reached, guards, results = lifter.reached, lifter.guards, list[Result | None]()
    for test, side in zip((condition, lifter.apply("xor", condition, 1)), sides, strict=True):
        known, data = split_condition(lifter, test)
        lifter.reached, lifter.guards = reached & known, guards + data
        results.append(None if lifter.reached == FALSE else side())
    lifter.reached, lifter.guards = reached, guards
    return results


def one_after_another(lifter: Lifter, program: Callable[[], None]) -> None:
    """The programs become the steps of loops, which one core takes."""

    def within(axes: Sequence[str]) -> list[Known]:
        if not axes:
            program()
        elif (count := lifter.draft.extents[axes[-1]]) == 1:
            within(axes[:-1])
        else:
            carry(lifter, axes[-1], expr(count), [], lambda _: within(axes[:-1]))
        return []

    lifter.draft.grid, lifter.draft.in_order = [lifter.draft.new_axis("program", 1)], True
    within(lifter.ids)


def while_holding(lifter: Lifter, initial: Sequence[Known], test: Step, body: Step) -> list[Known]:
    """`test` gives the condition and then what `body` takes, which is also what the loop leaves.

    It becomes a counted loop if the test compares counters with bounds. Else it is unrolled, or taken for a search.
    """
    source, state, number = lifter.source, list(initial), var("while.step")

    def step(carried: list[Known]) -> list[Known]:
        return body(test(carried)[1:])

    advances = advances_of(lifter, state, step, set())
    with lifter.on_trial():
        marked = [
            advanced(each, advances[n] * number) if n in advances else _marked(each, n) for n, each in enumerate(state)
        ]
        holds = lifter.try_index(test(marked)[0])
    lifter.source = source
    if holds is not None and (trips := _trips_until(holds, str(number))) is not None and _is_unmarked(trips):
        return test(counted(lifter, "i", lifter.simple(trips), state, lambda _, carried: step(carried)))[1:]
    for _ in range(_MOST_UNROLLED):
        condition, *passed = test(state)
        if lifter.number(condition) is None:
            break
        if not lifter.number(condition):
            return passed
        state = body(passed)
    if (found := searched(lifter, state, test, body)) is not None:
        return found
    lifter.source = source
    raise lifter.refuse(
        "the number of this `while` loop's steps cannot be told before it runs. Compare a counter, which "
        "advances by a fixed amount, with a bound."
    )


def _is_unmarked(value: Expr) -> bool:
    return not any(name.startswith("carried.") for name in value.variables)


def _trips_until(test: Expr, number: str) -> Expr | None:
    """The first step at which `test` fails, if its terms are comparisons that can only come to fail."""
    ends, gate = [], TRUE
    for part in test.conjuncts():
        margin = part.call.args[0] if part.call and part.call.op == "neg" else FALSE
        rate = margin.coefficient(number)
        if number not in part.variables:
            gate &= part
        elif rate > 0 and number not in (first := margin - var(number) * rate).variables:
            ends.append(maximum(ceil_div(-first, rate), 0))
        else:
            return None
    return minimum(*ends) * gate if ends else None


def _marked(first: Known, number: int, scope: int = 0) -> Known:
    """A stand-in for a carried value in some unknown step."""
    if isinstance(first, Symbolic):
        return replace(first, expr=var(f"carried.c{scope}_{number}"))
    return replace(first, value=Block(arg_types=[first.value.type]).args[0])


def advanced(first: Known, by: Expr) -> Known:
    assert isinstance(first, Symbolic)
    return replace(first, expr=first.expr + by)


def advances_of(lifter: Lifter, initial: list[Known], step: Step, counters: set[str]) -> dict[int, Expr]:
    """Runs the body on trial, to find the integers and pointers that advance by a fixed amount."""
    for n, first in enumerate(initial):
        if isinstance(first, Data) and (index := lifter.try_index(first)) is not None:
            initial[n] = Symbolic(index, first.shape, first.dtype)
    marked = [_marked(first, n, id(step)) for n, first in enumerate(initial)]
    marks = {n: each for n, each in enumerate(marked) if isinstance(each, Symbolic)}
    if not marks:
        return {}
    varying, advances = counters.union(*(mark.expr.variables for mark in marks.values())), {}
    with lifter.on_trial():
        results = step(marked)
        following = {n: lifter.try_index(results[n]) for n in marks}
    for n, mark in marks.items():
        value, tensor = following[n], getattr(results[n], "tensor", "")
        if value is not None and tensor == mark.tensor and varying.isdisjoint((value - mark.expr).variables):
            advances[n] = value - mark.expr
        elif mark.tensor:
            raise lifter.refuse("a pointer that is carried round a loop must advance by the same amount each time.")
    return advances


def counted(lifter: Lifter, hint: str, trips: Expr, initial: list[Known], step: NumberedStep) -> list[Known]:
    """Integers and pointers that advance by a fixed amount stay expressions. All else is carried as data."""
    source = lifter.source
    # A single step that goes on from another loop may be that loop's last. Its counter must then be a variable.
    goes_on = any(isinstance(first, Data) and isinstance(first.value.owner, tile.ForOp) for first in initial)
    if trips.is_const and trips.const <= int(not goes_on):
        return step(expr(0), initial) if trips.const else initial
    trips = select(lifter.reached, trips, 0) if trips.lookups else trips
    axis = lifter.draft.new_axis(hint, max(1 + goes_on, _most(lifter, trips, initial, step)))
    advances = advances_of(lifter, initial, lambda state: step(var(axis), state), {axis})
    others = [n for n in range(len(initial)) if n not in advances]

    def state_at(number: Expr, carried: list[Known]) -> list[Known]:
        held = dict(zip(others, carried, strict=True))
        return [held[n] if n in held else advanced(first, advances[n] * number) for n, first in enumerate(initial)]

    def following(carried: list[Known]) -> list[Known]:
        results = step(var(axis), state_at(var(axis), carried))
        lifter.source = source
        return [results[n] for n in others]

    return state_at(trips, carry(lifter, axis, trips, [initial[n] for n in others], following))


def _most(lifter: Lifter, trips: Expr, initial: list[Known], step: NumberedStep) -> int:
    """A loop's greatest count. One that is loaded gets room to walk to the end of every dimension that it walks.

    It also gets room for the longest dimension, and for the count that the data gives now.
    """
    most = bounds(trips, lifter.draft.extents)[1]
    longest: int = max(size for array in lifter.arrays.values() for size in array.shape or (1,))
    # What is looked up and then wraps round is bounded only by its type.
    if is_bounded(trips, lifter.draft.extents) and (not trips.lookups or most <= max(longest, _FEW_STEPS)):
        return most
    divisors = [atom.args[1].const for atom in _calls(trips) if atom.op == "//" and atom.args[1].const > 0]
    room = max([-(-longest // max(divisors, default=1)), *_steps_to_ends(lifter, initial, step)])
    value = lifter.draft.resolved(trips)
    if not _is_unmarked(value):
        return room
    axes = sorted(value.variables)
    lanes = dict(zip(axes, np.ix_(*(np.arange(lifter.draft.extents[axis]) for axis in axes)), strict=True))
    counts = np.asarray(value.evaluate(lanes | as_tables({name: lifter.arrays[name] for name in value.tables})))
    return int(counts.max(initial=room, where=counts <= MAX_EXTENT))


def _steps_to_ends(lifter: Lifter, initial: list[Known], step: NumberedStep) -> Iterator[int]:
    """For each access in a loop that keeps moving on, the steps after which it has left its dimension."""
    axis, state = lifter.draft.new_axis("", _STEPS_ON_TRIAL), list(initial)
    advances = advances_of(lifter, state, lambda carried: step(var(axis), carried), {axis})
    with lifter.on_trial() as block:
        step(var(axis), [advanced(x, advances[n] * var(axis)) if n in advances else x for n, x in enumerate(state)])
    for access in (op.access.data for op in block.walk() if isinstance(op, tile.LoadOp | tile.StoreOp)):
        offset, array = access.index[0].with_lookups(lambda *_: expr(0)), lifter.arrays[access.tensor]
        origin = dict.fromkeys(offset.variables, 0)
        distance = abs(offset.at(origin | {axis: _FAR}) - offset.at(origin)) * array.itemsize
        pace = max(distance // _FAR, array.itemsize)
        walked = [stride * size for stride, size in zip(array.strides, array.shape, strict=True) if stride <= pace]
        if distance >= _FAR // _STEPS_ON_TRIAL:
            yield -(-max(walked, default=0) * _FAR // distance)


def _calls(value: Expr) -> list[Call]:
    calls = [atom for atom, _ in value.terms if isinstance(atom, Call)]
    return calls + [inner for call in calls for arg in call.args for inner in _calls(arg)]


def carry(lifter: Lifter, axis: str, trips: Expr, initial: Sequence[Known], step: Step) -> list[Known]:
    """Records a loop that carries values as data, and returns them as it leaves them."""
    firsts = [_along_every_lane(lifter, first) for first in initial]
    body = Block(
        arg_types=[
            tile.tile_type(tile.axes_of(first.value).union(filter(None, first.dims)), first.dtype) for first in firsts
        ]
    )
    with lifter.within(body):
        results = step([replace(first, value=argument) for first, argument in zip(firsts, body.args, strict=True)])
        lined = [
            lifter.line_up([result], first.shape, first.dims)[0][0]
            for first, result in zip(firsts, results, strict=True)
        ]
        lifter.emit(tile.YieldOp([data.value for data in lined]))
    loop = lifter.emit(tile.ForOp(axis, trips, [first.value for first in firsts], body))
    return [replace(first, value=final) for first, final in zip(firsts, loop.final, strict=True)]


def _along_every_lane(lifter: Lifter, first: Known) -> Data:
    data = lifter.data(first)
    sized = zip(data.dims, data.shape, strict=True)
    dims = tuple(dim or (lifter.draft.new_axis("lane", size) if size > 1 else "") for dim, size in sized)
    if (number := constant_of(data.value)) is None:
        return replace(data, dims=dims)
    return Data(lifter.emit(tile.ConstantOp(number, data.dtype, filter(None, dims))).result, data.shape, dims)
