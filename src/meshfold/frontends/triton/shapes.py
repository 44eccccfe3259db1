"""TTIR's operations that make or rearrange lanes."""

from xdsl.ir import Operation

from meshfold.dtypes import boolean
from meshfold.frontends.lanes.values import Known, Shape, Symbolic
from meshfold.frontends.positions import lane, lanes
from meshfold.frontends.triton.lifter import Handler, TtirLifter, setting, shape_of
from meshfold.ir.expr import expr, var


def _result(op: Operation) -> Shape:
    return shape_of(op.results[0])


def _range(lifter: TtirLifter, op: Operation) -> Known:
    return lifter.symbolic(var(lane(0)) + setting(op, "start"), op.results[0])


def _broadcast(lifter: TtirLifter, op: Operation, value: Known) -> Known:
    positions = [at if size > 1 else expr(0) for at, size in zip(lanes(value.shape), value.shape, strict=True)]
    return lifter.moved(value, positions, _result(op))


def _expand_dims(lifter: TtirLifter, op: Operation, value: Known) -> Known:
    return lifter.moved(value, [at for d, at in enumerate(lanes(_result(op))) if d != setting(op, "axis")], _result(op))


def _transpose(lifter: TtirLifter, op: Operation, value: Known) -> Known:
    order = list(setting(op, "order"))
    return lifter.moved(value, [var(lane(order.index(d))) for d in range(len(order))], _result(op))


def _reshape(lifter: TtirLifter, op: Operation, value: Known) -> Known:
    return lifter.reshaped(value, _result(op))


def _join(lifter: TtirLifter, op: Operation, *halves: Known) -> Known:
    shape = _result(op)
    *kept, last = lanes(shape)
    is_first = Symbolic(last.equals(0), shape, boolean)
    return lifter.apply("select", is_first, *(lifter.moved(half, kept, shape) for half in halves))


def _split(lifter: TtirLifter, op: Operation, value: Known) -> list[Known]:
    return [lifter.moved(value, [*lanes(_result(op)), expr(half)], _result(op)) for half in (0, 1)]


def _gather(lifter: TtirLifter, op: Operation, value: Known, positions: Known) -> Known:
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
