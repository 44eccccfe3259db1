"""Cuts an axis short where the lanes past a mask change nothing.

sum(x[m, n] where n < 100 else 0), n < 128      =>      sum(x[m, n]), n < 100
"""

import math

import numpy as np
from xdsl.ir import SSAValue

from meshfold.frontends.draft import Draft
from meshfold.ir import tile
from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.functions import FUNCTIONS, identity
from meshfold.ir.ranges import simplify
from meshfold.ir.simplify import arguments


def trim_axes(draft: Draft) -> None:
    for axis in draft.used_axes():
        extent = _shortest_extent(draft, axis)
        if extent is None:
            continue
        draft.extents[axis] = extent
        for loop in draft.loops():
            if loop.axis.data == axis and loop.stop.data.is_const:
                loop.stop = ExprAttr(expr(extent))
        draft.rewrite(lambda value: simplify(value, draft.extents))


def _shortest_extent(draft: Draft, axis: str) -> int | None:
    """The first end of an access's mask past which nothing is stored, and no reduction takes anything in."""
    limits = {op: _limit(op.access.data.valid, axis) for op in draft.accesses() if axis in op.access.data.axes}
    written = max((limit for op, limit in limits.items() if isinstance(op, tile.StoreOp)), default=1)
    block = draft.fixed.get(axis)
    least = draft.extents[axis] - block + 1 if block else 1  # Fixed blocks must stay as many as they are.
    for limit in sorted(limits.values()):
        is_shorter = max(written, least) <= limit < draft.extents[axis]
        if is_shorter and all(_ignores_lanes_from(op, axis, int(limit)) for op in draft.reductions(axis)):
            return int(limit)
    return None


def _limit(condition: Expr, axis: str) -> float:
    """The position along `axis` from which the condition is sure to fail."""
    tests = (part.call.args[0] for part in condition.conjuncts() if part.call and part.call.op == "neg")
    return min((-test.const for test in tests if test.terms == var(axis).terms), default=math.inf)


def _ignores_lanes_from(op: tile.DotOp | tile.ReduceOp, axis: str, limit: int) -> bool:
    if isinstance(op, tile.DotOp):
        lhs, rhs = (_beyond(side, axis, limit) for side in (op.lhs, op.rhs))
        return lhs is not None and rhs is not None and lhs * rhs == 0
    return _beyond(op.value, axis, limit) == identity(op.combine.data, tile.dtype_of(op.value))


def _beyond(value: SSAValue, axis: str, limit: int) -> float | None:
    """The one number that a value holds in all the lanes from `limit` on, if that is known."""
    match op := value.owner:
        case tile.ConstantOp():
            return op.value.data
        case tile.LoadOp() if _limit(op.access.data.valid, axis) <= limit:
            return op.access.data.fill
        case tile.MaskOp() if _limit(op.keep.data, axis) <= limit:
            return op.fill.data
        case tile.MapOp():
            known = [_beyond(argument, axis, limit) for argument in op.arguments]
            # If a row's maximum is -inf or NaN too, the real lanes are NaN, and say so without these.
            if known[0] == -math.inf and _subtracts_a_maximum(op):
                return -math.inf
            if None not in known and tile.dtype_of(value).is_float:
                with np.errstate(all="ignore"):
                    exact = FUNCTIONS[op.function.data].evaluate(*(np.array(each, np.float32) for each in known))
                return float(tile.dtype_of(value).round(np.asarray(exact)))
    return None


def _subtracts_a_maximum(op: tile.MapOp) -> bool:
    """As a softmax does: that of its own row, or a running one."""
    if op.function.data != "sub":
        return False
    scores, top = op.arguments
    if isinstance(top.owner, tile.ReduceOp):
        return top.owner.combine.data in ("max", "fmax") and top.owner.value is scores
    return bool(arguments(top, "max", "fmax"))
