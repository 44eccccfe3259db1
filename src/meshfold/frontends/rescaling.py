"""Sums of exponentials that are rescaled as their maximum grows, whose result no block size changes.

    top' = max(top, max(s));    total' = total * exp(top - top') + sum(exp(s - top') * v)

After any number of steps, `total` is the sum of `exp(s - top) * v` over all the lanes so far.
"""

import math
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from meshfold.ir import tile
from meshfold.ir.simplify import constant_of


class Rescaling(NamedTuple):
    top: int
    """Which carried value is the running maximum."""
    scores: SSAValue
    reductions: set[Operation]


def find_rescaling(loop: tile.ForOp) -> Rescaling | None:
    """None unless the loop carries one running maximum and such sums, and does nothing else."""
    if any(tile.find(loop, tile.StoreOp)):
        return None
    tried = (_with_top(loop, position) for position in range(len(loop.initial)))
    return next(filter(None, tried), None)


def _arguments(value: SSAValue, *functions: str) -> tuple[SSAValue, ...]:
    op = value.owner
    return tuple(op.arguments) if isinstance(op, tile.MapOp) and op.function.data in functions else ()


def _other(pair: tuple[SSAValue, ...], one: SSAValue) -> SSAValue | None:
    return pair[1 - pair.index(one)] if one in pair else None


def _unscaled(value: SSAValue) -> tuple[SSAValue, float]:
    """A value without the positive constant that it is multiplied by, and that constant."""
    for argument in (pair := _arguments(value, "mul")):
        if (factor := constant_of(argument)) and 0 < factor < math.inf:
            return pair[1 - pair.index(argument)], factor
    return value, 1.0


def _exponent(value: SSAValue, top: SSAValue) -> tuple[str, SSAValue] | None:
    """For `exp(x - top)`, perhaps rounded to another float type: which exponential, and `x`."""
    while (inner := _arguments(value, "copy")) and tile.dtype_of(value).is_float:
        value = inner[0]
    for function in ("exp", "exp2"):
        for argument in _arguments(value, function):
            if (difference := _arguments(argument, "sub"))[1:] == (top,):
                return function, difference[0]
    return None


def _is_carried(value: SSAValue, loop: tile.ForOp) -> bool:
    op = value.owner
    if isinstance(op, Operation) and loop.is_ancestor(op):
        return any(
            _is_carried(operand, loop)
            for inner in op.walk()
            for operand in inner.operands
            if not op.is_ancestor(operand.owner)
        )
    return value in loop.block.args


def _with_top(loop: tile.ForOp, position: int) -> Rescaling | None:
    top, new_top = loop.block.args[position], tile.yielded(loop.block)[position]
    if (candidate := _other(_arguments(new_top, "max", "fmax"), top)) is None:
        return None
    largest, factor = _unscaled(candidate)
    maximum = largest.owner
    if not isinstance(maximum, tile.ReduceOp) or not maximum.combine.data.endswith("max"):
        return None
    found = Rescaling(position, maximum.value, {maximum})
    for total, following in zip(loop.block.args, tile.yielded(loop.block), strict=True):
        if total is top:
            continue
        update = following.owner
        sides = (update.addend, following) if isinstance(update, tile.DotOp) else _arguments(following, "add")
        for kept, added in (sides, sides[::-1]) if sides else ():
            fade, terms = kept and _other(_arguments(kept, "mul"), total), added and added.owner
            if not fade or not (faded := _exponent(fade, new_top)) or faded[1] is not top:
                continue
            if isinstance(terms, tile.DotOp):
                is_sum = not _is_carried(terms.rhs, loop) and terms.addend in (None, kept)
            else:
                is_sum = isinstance(terms, tile.ReduceOp) and terms.combine.data == "add"
            if is_sum and isinstance(terms, Operation) and (weighed := _exponent(terms.operands[0], new_top)):
                scores = (weighed[1], 1.0) if factor == 1 else _unscaled(weighed[1])
                if weighed[0] == faded[0] and scores == (found.scores, factor):
                    found.reductions.add(terms)
                    break
        else:
            return None
    return None if _is_carried(found.scores, loop) else found
