"""Branches and loops."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from xdsl.ir import Block

from meshfold.frontends.lanes.induction import find_induction, has_placeholders, placeholders
from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.memory import split_condition
from meshfold.frontends.lanes.searches import searched
from meshfold.frontends.lanes.trips import most_trips
from meshfold.frontends.lanes.values import Data, Known, NumberedStep, Step
from meshfold.ir import tile
from meshfold.ir.expr import FALSE, TRUE, Expr, ceil_div, expr, maximum, minimum, select, var
from meshfold.ir.simplify import constant_of

Result = TypeVar("Result")

_MOST_UNROLLED = 64
"""Enough to halve any integer down to nothing."""
_STEP = "while.step"


def branches(lifter: Lifter, condition: Known, sides: Sequence[Callable[[], Result]]) -> list[Result | None]:
    """Both sides run, with the condition as a mask on their loads and stores. One never reached gives None."""
    reached, guards = lifter.reached, lifter.guards
    results: list[Result | None] = []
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
        elif lifter.draft.extents[axes[-1]] == 1:
            within(axes[:-1])
        else:
            carry(lifter, axes[-1], expr(lifter.draft.extents[axes[-1]]), [], lambda _: within(axes[:-1]))
        return []

    lifter.draft.grid = [lifter.draft.new_axis("program", 1)]
    lifter.draft.in_order = True
    within(lifter.ids)


def while_holding(lifter: Lifter, initial: Sequence[Known], test: Step, body: Step) -> list[Known]:
    """`test` gives the condition and then what `body` takes, which is also what the loop leaves.

    It becomes a counted loop if the test compares counters with bounds. Else it is unrolled, or taken for a search.
    """
    source = lifter.source

    def step(carried: list[Known]) -> list[Known]:
        return body(test(carried)[1:])

    induction = find_induction(lifter, initial, step)
    state = induction.initial
    with lifter.on_trial():
        in_any_step = induction.after(var(_STEP), placeholders(induction.others(state), step))
        holds = lifter.try_index(test(in_any_step)[0])
    lifter.source = source
    trips = None if holds is None else _trips_until(holds)
    if trips is not None and not has_placeholders(trips):
        finals = counted(lifter, "i", lifter.simple(trips), state, lambda _, carried: step(carried))
        return test(finals)[1:]

    for _ in range(_MOST_UNROLLED):
        condition, *passed = test(state)
        if lifter.number(condition) is None:
            break
        if not lifter.number(condition):
            return passed
        state = body(passed)
    found = searched(lifter, state, test, body)
    if found is not None:
        return found
    lifter.source = source
    raise lifter.refuse(
        "the number of this `while` loop's steps cannot be told before it runs. Compare a counter, which "
        "advances by a fixed amount, with a bound."
    )


def _trips_until(test: Expr) -> Expr | None:
    """The first step at which `test` fails, if its terms are comparisons that can only come to fail."""
    ends, gate = [], TRUE
    for part in test.conjuncts():
        if _STEP not in part.variables:
            gate &= part
            continue
        if not part.call or part.call.op != "neg":
            return None
        # It is `first + rate * step < 0`.
        (difference,) = part.call.args
        rate = difference.coefficient(_STEP)
        first = difference - var(_STEP) * rate
        if rate <= 0 or _STEP in first.variables:
            return None
        ends.append(maximum(ceil_div(-first, rate), 0))
    return minimum(*ends) * gate if ends else None


def counted(lifter: Lifter, hint: str, trips: Expr, initial: list[Known], step: NumberedStep) -> list[Known]:
    """Induction variables stay expressions. All else is carried as data."""
    source = lifter.source
    # A single step that goes on from another loop may be that loop's last. Its counter must then be a variable, and
    # an axis of one element would be simplified away.
    goes_on = any(isinstance(first, Data) and isinstance(first.value.owner, tile.ForOp) for first in initial)
    if trips == expr(0):
        return initial
    if trips == expr(1) and not goes_on:
        return step(expr(0), initial)
    if trips.lookups:
        trips = select(lifter.reached, trips, 0)  # What a branch does not reach may hold any count.

    axis = lifter.draft.new_axis(hint, max(2 if goes_on else 1, most_trips(lifter, trips, initial, step)))
    induction = find_induction(lifter, initial, partial(step, var(axis)), {axis})

    def following(carried: list[Known]) -> list[Known]:
        results = step(var(axis), induction.after(var(axis), carried))
        lifter.source = source
        return induction.others(results)

    return induction.after(trips, carry(lifter, axis, trips, induction.others(induction.initial), following))


def carry(lifter: Lifter, axis: str, trips: Expr, initial: Sequence[Known], step: Step) -> list[Known]:
    """Records a loop that carries values as data, and returns them as it leaves them."""
    firsts = [_along_every_lane(lifter, first) for first in initial]
    body = Block(arg_types=map(_type_of_carried, firsts))
    with lifter.within(body):
        results = step([replace(first, value=argument) for first, argument in zip(firsts, body.args, strict=True)])
        lined = [lifter.along(result, first.shape, first.dims) for first, result in zip(firsts, results, strict=True)]
        lifter.emit(tile.YieldOp([data.value for data in lined]))
    loop = lifter.emit(tile.ForOp(axis, trips, [first.value for first in firsts], body))
    return [replace(first, value=final) for first, final in zip(firsts, loop.final, strict=True)]


def _type_of_carried(first: Data) -> tile.TileType:
    return tile.tile_type(tile.axes_of(first.value).union(filter(None, first.dims)), first.dtype)


def _along_every_lane(lifter: Lifter, first: Known) -> Data:
    """A carried value may come to vary along any dimension, however it starts."""
    data = lifter.data(first)
    sized = zip(data.dims, data.shape, strict=True)
    dims = tuple(dim or (lifter.draft.new_axis("lane", size) if size > 1 else "") for dim, size in sized)
    number = constant_of(data.value)
    if number is None:
        return replace(data, dims=dims)
    return Data(lifter.emit(tile.ConstantOp(number, data.dtype, filter(None, dims))).result, data.shape, dims)
