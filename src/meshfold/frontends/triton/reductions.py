"""TTIR's products, reductions and scans."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import Array, boolean, f32
from meshfold.frontends.triton import elementwise
from meshfold.frontends.triton.control import carry
from meshfold.frontends.triton.lifter import Handler, Lifter, name_of, setting
from meshfold.frontends.triton.shapes import lanes
from meshfold.frontends.triton.values import Data, Known, Shape, Symbolic
from meshfold.ir import tile
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.functions import COMBINES, FUNCTIONS, identity

Item = TypeVar("Item")


def _dot(lifter: Lifter, op: Operation, lhs: Known, rhs: Known, addend: Known) -> Known:
    *batch, rows, columns, depth = range(len(addend.shape) + 1)
    sides = [lifter.varying(lhs, columns), lifter.varying(rhs, rows), addend]
    places = [(*batch, rows, depth), (*batch, depth, columns), (*batch, rows, columns)]
    (left, right, start), dims = lifter.line_up(sides, (*addend.shape, lhs.shape[-1]), places=places)
    product = lifter.emit(tile.DotOp(left.value, right.value, dims[-1:], lifter.dtype(op.results[0]), start.value))
    return Data(product.result, addend.shape, dims[:-1])


def _without(items: Sequence[Item], axis: int) -> tuple[Item, ...]:
    return (*items[:axis], *items[axis + 1 :])


def _reduced(lifter: Lifter, combine: str, value: Known, axis: int) -> Known:
    data = lifter.varying(value, axis)
    result = lifter.emit(tile.ReduceOp(combine, data.value, [data.dims[axis]], data.dtype)).result
    return Data(result, _without(data.shape, axis), _without(data.dims, axis))


def _plain_combine(body: Block, value: Known) -> str:
    """The function that is all of a combine's body, if it is one that `tile.reduce` has."""
    step, *rest = body.ops
    function = elementwise.FUNCTIONS.get(elementwise.function_name(step), "")
    if value.dtype is boolean:
        function = {"or": "max", "and": "min"}.get(function, "")
    return function if function in COMBINES and len(rest) == 1 and set(step.operands) == set(body.args) else ""


def _chosen_extreme(body: Block) -> tuple[str, str] | None:
    """For a combine of (value, index) pairs that picks one: which value it prefers, and which index on a tie.

    One that only compares like with like, and selects, is known by what it does in each order of its arguments.
    """
    *steps, end = body.ops
    pairs = [set(body.args[0::2]), set(body.args[1::2])]
    for step in steps:
        is_comparison = (
            name_of(step).startswith("arith.cmp") and set(step.operands) in pairs and elementwise.order_of(step)
        )
        if len(body.args) != 4 or not (is_comparison or name_of(step) in ("arith.select", "arith.andi", "arith.ori")):
            return None

    def picked(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, ...]:
        values: dict[SSAValue, Array] = dict(zip(body.args, map(np.array, (*first, *second)), strict=True))
        for step in steps:
            order = elementwise.order_of(step) if name_of(step).startswith("arith.cmp") else None
            function, way = order or (elementwise.FUNCTIONS[name_of(step)], 1)
            values[step.results[0]] = FUNCTIONS[function].evaluate(*(values[each] for each in step.operands[::way]))
        return tuple(int(values[each]) for each in end.operands)

    cases = list(itertools.product(itertools.product((0, 1), (2, 3)), repeat=2))
    for ways in itertools.product(("min", "max"), repeat=2):
        signs = [1 if way == "max" else -1 for way in ways]
        if all(picked(*case) == max(case, key=lambda p: (p[0] * signs[0], p[1] * signs[1])) for case in cases):
            return ways[0], ways[1]
    return None


def _reduce(lifter: Lifter, op: Operation, *operands: Known) -> list[Known]:
    body, axis, shape = op.regions[0].block, setting(op, "axis"), operands[0].shape
    if combine := _plain_combine(body, operands[0]):
        return [_reduced(lifter, combine, operands[0], axis)]
    if not (ways := _chosen_extreme(body)):
        return _lane_by_lane(lifter, body, operands, axis, _without(shape, axis), None)
    f, (values, indices) = lifter.apply, operands
    extreme = _reduced(lifter, ways[0], values, axis)
    is_it = f(
        "or", f("eq", values, lifter.moved(extreme, _without(lanes(shape), axis), shape)), f("ne", values, values)
    )
    return [extreme, _reduced(lifter, ways[1], f("select", is_it, indices, identity(ways[1], indices.dtype)), axis)]


def _scan(lifter: Lifter, op: Operation, *operands: Known) -> list[Known]:
    body, axis, shape = op.regions[0].block, setting(op, "axis"), operands[0].shape
    backward = bool(setting(op, "reverse"))
    if not (combine := _plain_combine(body, operands[0])):
        return _lane_by_lane(lifter, body, operands, axis, shape, backward)
    if combine == "add":
        return [_running_sum(lifter, operands[0], axis, backward)]
    # Each lane reduces its own copy of the lanes up to it.
    *own, other = lanes(wide := (*shape, shape[axis]))
    terms = lifter.moved(operands[0], [*own[:axis], other, *own[axis + 1 :]], wide)
    counted = Symbolic(other >= own[axis] if backward else other <= own[axis], wide, boolean)
    kept = lifter.apply("select", counted, terms, identity(combine, terms.dtype))
    return [_reduced(lifter, combine, kept, len(shape))]


def _running_sum(lifter: Lifter, value: Known, axis: int, backward: bool) -> Known:
    """A product with a triangle of ones. Infinities are counted apart, as the zeros would turn them to NaN."""
    f, shape, rank, dtype = lifter.apply, value.shape, len(value.shape), value.dtype
    other, own = lanes(square := (shape[axis],) * 2)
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
        is_beyond = f("or", f("eq", value, infinity), f("ne", value, value))
        total = f(
            "add", total, f("select", f("lt", 0, summed(f("copy", is_beyond, dtype=dtype))), infinity, 0, dtype=dtype)
        )
    return total


def _lane_by_lane(
    lifter: Lifter, body: Block, operands: Sequence[Known], axis: int, shape: Shape, backward: bool | None
) -> list[Known]:
    """Any combine at all, as a loop over the lanes: a reduction, or with `backward` given, a scan."""
    count, own = operands[0].shape[axis], lanes(shape)

    def position(step: Expr) -> Expr:
        return count - 1 - step if backward else step

    def at(step: Expr) -> list[Known]:
        positions = [*own[:axis], position(step), *own[axis + (backward is not None) :]]
        return [lifter.moved(operand, positions, shape) for operand in operands]

    def following(counter: Expr, state: list[Known]) -> list[Known]:
        merged = lifter.run(body, *state, *at(counter + 1))
        if backward is None:
            return merged
        counted = Symbolic(counter + 1 <= position(own[axis]), shape, boolean)
        return [lifter.apply("select", counted, new, old) for new, old in zip(merged, state, strict=True)]

    if count == 1:
        return at(expr(0))
    steps = lifter.draft.new_axis("step", count - 1)
    return carry(lifter, steps, expr(count - 1), at(expr(0)), lambda state: following(var(steps), state))


HANDLERS: dict[str, Handler] = {"tt.dot": _dot, "tt.reduce": _reduce, "tt.scan": _scan}
