"""TTIR's operations that make or rearrange lanes."""

import math

from xdsl.ir import Operation

from meshfold.dtypes import boolean
from meshfold.frontends.triton.lifter import Handler, Lifter, setting
from meshfold.frontends.triton.values import Known, Shape, Symbolic, lane, shape_of
from meshfold.ir.expr import Expr, expr, var


def lanes(shape: Shape) -> list[Expr]:
    return [var(lane(d)) for d in range(len(shape))]


def _result(op: Operation) -> Shape:
    return shape_of(op.results[0])


def _range(lifter: Lifter, op: Operation) -> Known:
    return lifter.symbolic(var(lane(0)) + setting(op, "start"), op.results[0])


def _broadcast(lifter: Lifter, op: Operation, value: Known) -> Known:
    return lifter.moved(
        value, [at * (size > 1) for at, size in zip(lanes(value.shape), value.shape, strict=True)], _result(op)
    )


def _expand_dims(lifter: Lifter, op: Operation, value: Known) -> Known:
    return lifter.moved(value, [at for d, at in enumerate(lanes(_result(op))) if d != setting(op, "axis")], _result(op))


def _transpose(lifter: Lifter, op: Operation, value: Known) -> Known:
    order = list(setting(op, "order"))
    return lifter.moved(value, [var(lane(order.index(d))) for d in range(len(order))], _result(op))


def _reshape(lifter: Lifter, op: Operation, value: Known) -> Known:
    shape = _result(op)
    flat = lifter.simple(sum((at * math.prod(shape[d + 1 :]) for d, at in enumerate(lanes(shape))), expr(0)), shape)
    return lifter.moved(value, [flat // math.prod(value.shape[d + 1 :]) % n for d, n in enumerate(value.shape)], shape)


def _join(lifter: Lifter, op: Operation, *halves: Known) -> Known:
    *kept, last = lanes(shape := _result(op))
    is_first = Symbolic(last.equals(0), shape, boolean)
    return lifter.apply("select", is_first, *(lifter.moved(half, kept, shape) for half in halves))


def _split(lifter: Lifter, op: Operation, value: Known) -> list[Known]:
    return [lifter.moved(value, [*lanes(_result(op)), expr(half)], _result(op)) for half in (0, 1)]


def _gather(lifter: Lifter, op: Operation, value: Known, positions: Known) -> Known:
    at = lanes(_result(op))
    at[setting(op, "axis")] = lifter.index(positions, "an index")
    return lifter.moved(value, at, _result(op))


HANDLERS: dict[str, Handler] = {
    "tt.make_range": _range,
    "tt.splat": _broadcast,
    "tt.broadcast": _broadcast,
    "tt.expand_dims": _expand_dims,
    "tt.trans": _transpose,
    "tt.reshape": _reshape,
    "tt.unsplat": _reshape,
    "tt.join": _join,
    "tt.split": _split,
    "tt.gather": _gather,
}
