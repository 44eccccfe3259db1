"""Products, reductions and scans."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from meshfold.dtypes import boolean, f32
from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.loops import carry
from meshfold.frontends.lanes.values import Data, Known, NumberedStep, Step, Symbolic
from meshfold.frontends.positions import lanes
from meshfold.ir import tile
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.functions import identity

Item = TypeVar("Item")
_RUNS = 32
"""That a long reduction by any combine takes side by side. They fill a row of a tile."""


def dot(lifter: Lifter, lhs: Known, rhs: Known, addend: Known) -> Known:
    *batch, rows, columns, depth = range(len(addend.shape) + 1)
    # The summed dimension is the last of `lhs`, and the last but one of `rhs`.
    sides = [lifter.varying(lhs, len(lhs.shape) - 1), lifter.varying(rhs, len(rhs.shape) - 2), addend]
    places = [(*batch, rows, depth), (*batch, depth, columns), (*batch, rows, columns)]
    (left, right, start), dims = lifter.line_up(sides, (*addend.shape, lhs.shape[-1]), places=places)
    product = lifter.emit(tile.DotOp(left.value, right.value, dims[-1:], addend.dtype, start.value))
    return Data(product.result, addend.shape, dims[:-1])


def without(items: Sequence[Item], axis: int) -> tuple[Item, ...]:
    return (*items[:axis], *items[axis + 1 :])


def reduced(lifter: Lifter, combine: str, value: Known, axis: int) -> Known:
    data = lifter.varying(value, axis)
    result = lifter.emit(tile.ReduceOp(combine, data.value, [data.dims[axis]], data.dtype)).result
    return Data(result, without(data.shape, axis), without(data.dims, axis))


def scanned(lifter: Lifter, combine: str, value: Known, axis: int, backward: bool) -> Known:
    if combine == "add":
        return _running_sum(lifter, value, axis, backward)
    # Each lane reduces its own copy of the lanes up to it.
    wide = (*value.shape, value.shape[axis])
    *own, other = lanes(wide)
    terms = lifter.moved(value, [*own[:axis], other, *own[axis + 1 :]], wide)
    counted = Symbolic(other >= own[axis] if backward else other <= own[axis], wide, boolean)
    return reduced(lifter, combine, lifter.apply("select", counted, terms, identity(combine, terms.dtype)), len(own))


def _running_sum(lifter: Lifter, value: Known, axis: int, backward: bool) -> Known:
    """A product with a triangle of ones. Infinities are counted apart, as the zeros would turn them to NaN."""
    f, shape, dtype = lifter.apply, value.shape, value.dtype
    rank, square = len(shape), (shape[axis], shape[axis])
    other, own = lanes(square)
    triangle = Symbolic(other >= own if backward else other <= own, square, boolean)
    places = [[rank if d == axis else d for d in range(rank)], (rank, axis)]

    def summed(terms: Known) -> Known:
        sides = [lifter.varying(terms, axis), f("copy", triangle, dtype=dtype)]
        (left, right), dims = lifter.line_up(sides, (*shape, shape[axis]), places=places)
        product = lifter.emit(tile.DotOp(left.value, right.value, dims[-1:], f32 if dtype.is_float else dtype))
        return f("copy", Data(product.result, shape, dims[:-1]), dtype=dtype)

    if not dtype.is_float:
        return summed(value)
    total = summed(f("select", f("lt", f("abs", value), math.inf), value, 0))
    for infinity in (math.inf, -math.inf):
        is_beyond = f("or", f("eq", value, infinity), f("ne", value, value))  # NaN counts as both, whose sum it is.
        has_met_it = f("lt", 0, summed(f("copy", is_beyond, dtype=dtype)))
        total = f("add", total, f("select", has_met_it, infinity, 0, dtype=dtype))
    return total


def reduced_by(lifter: Lifter, combine: Step, operands: Sequence[Known], axis: int) -> list[Known]:
    """By any combine at all, as a loop over the lanes."""
    shape = operands[0].shape
    if shape[axis] > _RUNS and shape[axis] % _RUNS == 0:
        operands = _runs_reduced(lifter, combine, operands, axis)
    rest = without(shape, axis)
    own = lanes(rest)

    def terms_at(number: Expr) -> list[Known]:
        return [lifter.moved(operand, [*own[:axis], number, *own[axis:]], rest) for operand in operands]

    return _folded(lifter, operands[0].shape[axis], terms_at, lambda number, state: combine(state + terms_at(number)))


def _runs_reduced(lifter: Lifter, combine: Step, operands: Sequence[Known], axis: int) -> list[Known]:
    """Each run is of neighbouring lanes, so the combine need not commute."""
    shape = operands[0].shape
    length, runs = shape[axis] // _RUNS, (*shape[:axis], _RUNS, *shape[axis + 1 :])

    def terms_at(number: Expr) -> list[Known]:
        positions = [at * length + number if d == axis else at for d, at in enumerate(lanes(runs))]
        return [lifter.moved(operand, positions, runs) for operand in operands]

    return _folded(lifter, length, terms_at, lambda number, state: combine(state + terms_at(number)))


def scanned_by(lifter: Lifter, combine: Step, operands: Sequence[Known], axis: int, backward: bool) -> list[Known]:
    """By any combine at all. Each lane takes in the terms one by one, and stops at its own."""
    shape = operands[0].shape
    own = lanes(shape)

    def in_turn(position: Expr) -> Expr:
        return shape[axis] - 1 - position if backward else position

    def terms_at(number: Expr) -> list[Known]:
        return [lifter.moved(operand, [*own[:axis], in_turn(number), *own[axis + 1 :]], shape) for operand in operands]

    def take_in(number: Expr, state: list[Known]) -> list[Known]:
        merged = combine(state + terms_at(number))
        counts = Symbolic(number <= in_turn(own[axis]), shape, boolean)
        return [lifter.apply("select", counts, new, old) for new, old in zip(merged, state, strict=True)]

    return _folded(lifter, shape[axis], terms_at, take_in)


def _folded(lifter: Lifter, count: int, terms_at: Callable[[Expr], list[Known]], take_in: NumberedStep) -> list[Known]:
    """A loop that starts from the first terms, as a combine has no known identity, and takes in the others."""
    if count == 1:
        return terms_at(expr(0))
    steps = lifter.draft.new_axis("step", count - 1)
    return carry(lifter, steps, expr(count - 1), terms_at(expr(0)), lambda state: take_in(var(steps) + 1, state))
