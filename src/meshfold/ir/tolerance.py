"""How far a sound run may stray from exact arithmetic.

The reference carries, beside each value, the variance of the error that rounding is likely to have put
in it. The tolerance is six standard deviations plus one rounding of the output. The worst-case bound
would be useless: for a long sum it exceeds the result itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meshfold.dtypes import Array, DType, f32
from meshfold.ir import arithmetic, tile
from meshfold.ir.access import Tables, Window
from meshfold.ir.arithmetic import Block, apply
from meshfold.ir.functions import FUNCTIONS

DEVIATIONS = 6
TERMS_PER_SPILL = 16
"""The fewest terms that a unit sums at full precision before it rounds to a narrower accumulator."""

EXACT = Block(np.zeros(()))


def variance_within(bound: Any) -> Any:
    """Of an error that is spread evenly from `-bound` to `bound`, as that of a rounding is."""
    return bound * bound / 3


class Estimate(NamedTuple):
    exact: Block
    variance: Block | None = None


@dataclass(frozen=True)
class ErrorModel:
    accumulator: DType
    tables: Tables

    def tolerance(self, exact: Array, variance: Array, dtype: DType) -> Array:
        spread = DEVIATIONS * np.sqrt(np.nan_to_num(variance))
        allowed: Array = spread + dtype.rounding_error(np.nan_to_num(np.abs(exact) + spread, posinf=0))
        return allowed if dtype.is_float else np.ceil(allowed)

    def variance(self, op: tile.ValueOp, operands: Sequence[Estimate], result: Block, window: Window) -> Block | None:
        match op:
            case tile.DotOp():
                inherited = self._dot(op, operands, result, window)
            case tile.ReduceOp():
                inherited = self._reduce(op, operands[0], result, window)
            case tile.MapOp():
                inherited = _through(op.function.data, operands, result)
            case tile.MaskOp() if operands[0].variance:
                return arithmetic.mask(operands[0].variance, op.keep.data, 0, window, self.tables)
            case _:
                inherited = None
        dtype = tile.dtype_of(op.result)
        if not dtype.is_float:
            return inherited
        held = self.accumulator if dtype is f32 else dtype
        error = held.rounding_error(result.values)
        ulps = FUNCTIONS[op.function.data].ulps if isinstance(op, tile.MapOp) else 0.5
        if ulps > 0.5:
            # A rounding is half a unit in the last place. A result below the normal range may be flushed to zero.
            error = error + 2 * ulps * f32.rounding_error(result.values) + f32.range[0]
        return _sum(inherited, Block(np.where(np.isfinite(error), variance_within(error), 0), result.layout))

    def _dot(self, op: tile.DotOp, operands: Sequence[Estimate], result: Block, window: Window) -> Block | None:
        lhs, rhs, *addend = operands
        if not tile.dtype_of(op.result).is_float:
            return None
        over = op.over.data
        left, right = _square(lhs.exact), _square(rhs.exact)
        squares = arithmetic.contract(left, right, over, window)
        of_terms = _sum(
            lhs.variance and arithmetic.contract(lhs.variance, right, over, window),
            rhs.variance and arithmetic.contract(left, rhs.variance, over, window),
        )
        start = addend[0] if addend else Estimate(EXACT)
        summing = self._of_sum(op, squares, of_terms, result, _square(start.exact), window)
        return _sum(summing, start.variance)

    def _reduce(self, op: tile.ReduceOp, operand: Estimate, result: Block, window: Window) -> Block | None:
        def fold(combine: str, block: Block) -> Block:
            return arithmetic.reduce(combine, block, op.over.data, window, np.dtype(np.float64))

        variance, combine = operand.variance, op.combine.data
        if combine not in ("add", "mul") or not tile.dtype_of(op.result).is_float:
            return variance and fold("max", variance)
        if combine == "add":
            of_terms = variance and fold("add", variance)
            return self._of_sum(op, fold("add", _square(operand.exact)), of_terms, result, EXACT, window)
        relative = _sum(variance and _ratio(variance, _square(operand.exact)), Block(self._unit(op)))
        assert relative is not None
        return apply("mul", [fold("add", relative), _square(result)])

    def _of_sum(
        self,
        op: tile.DotOp | tile.ReduceOp,
        squares: Block,
        of_terms: Block | None,
        result: Block,
        start_squared: Block,
        window: Window,
    ) -> Block | None:
        """Each addition rounds a partial sum, whose size is that of a random walk plus its drift."""
        terms = math.prod(window[axis][1] for axis in op.over.data)
        in_f32 = terms * variance_within(2.0**-f32.significand)
        in_accumulator = math.ceil(terms / TERMS_PER_SPILL) * self._unit(op)
        partial = _sum(squares, _square(result), start_squared)
        assert partial is not None
        # On average, a partial sum's square is half of the last one's.
        rounding = Block(partial.values * ((in_f32 + in_accumulator) / 2), partial.layout)
        # Equal terms have equal errors, which add up instead of cancelling.
        coherent = of_terms and apply("mul", [_ratio(of_terms, squares), _square(result)])
        return _sum(rounding, of_terms, coherent)

    def _unit(self, op: tile.ValueOp) -> Array:
        """The relative variance of one rounding of this operation's result."""
        significand = min(self.accumulator.significand, tile.dtype_of(op.result).significand)
        return np.asarray(variance_within(2.0**-significand))


def _through(function: str, operands: Sequence[Estimate], result: Block) -> Block | None:
    """What the operands' errors do to an element-wise function, found by nudging each."""
    if function in ("copy", "neg", "add", "sub") and result.values.dtype.kind == "f":
        return _sum(*(operand.variance for operand in operands))
    exact, effects = [operand.exact for operand in operands], []
    smooth = result.values.dtype.kind == "f" and function != "select" and not FUNCTIONS[function].jumps
    for position, (value, variance) in enumerate(operands):
        if variance is None:
            continue
        reach = Block(DEVIATIONS * np.sqrt(variance.values), variance.layout)
        if value.values.dtype.kind == "b":
            nudged = [apply("xor", [value, Block(reach.values > 0, reach.layout)])]
        elif smooth:
            nudged = [apply("add", [value, reach])]
        else:  # A jump may lie on either side.
            nudged = [apply("add", [value, reach]), apply("sub", [value, reach])]
        for moved in nudged:
            values, layout = apply(function, [*exact[:position], moved, *exact[position + 1 :]])
            if result.values.dtype.kind != "f":
                values = values.astype(result.values.dtype)
            change = (values.astype(np.float64, copy=False) - result.as_(layout)) / DEVIATIONS
            effects.append(Block(np.where(np.isfinite(change), change * change, 0), layout))
    return _sum(*effects)


def _square(block: Block) -> Block:
    return Block(np.square(block.values, dtype=np.float64), block.layout)


def _ratio(numerator: Block, denominator: Block) -> Block:
    values, layout = apply("div", [numerator, denominator])
    return Block(np.where(np.isfinite(values), values, 0), layout)


def _sum(*blocks: Block | None) -> Block | None:
    total = None
    for block in blocks:
        if block is not None:
            total = block if total is None else apply("add", [total, block])
    return total
