"""Finds the work that makes a product's operand from narrow weights, and that a processor can do in registers.

t = float(code[k, n]) * scale[k // 32, n];  y += x[k] @ t
    =>      for each run of 32:  y += scale * sum(x[k] * float(code[k, n]))
"""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import SSAValue

from meshfold.dtypes import f32
from meshfold.ir import flow, tile
from meshfold.ir.expr import FALSE, Expr, var
from meshfold.ir.ranges import simplify
from meshfold.plan.problem import Problem

_RUNS = (32, 16)
"""The steps that may share a scale."""


class Widening(NamedTuple):
    group: flow.ComputeOp
    """It is not run by itself, and its buffer is never written."""
    term: SSAValue
    factors: tuple[SSAValue, ...]
    """With `term`, their product is the operand. They stay the same over each `run` of steps."""
    run: int

    @property
    def buffer(self) -> str:
        return self.group.target


def widening_of(buffer: str, product: flow.ComputeOp, axis: str, problem: Problem) -> Widening | None:
    """`axis` is the innermost that is summed over."""
    program = product.get_toplevel_object()
    assert isinstance(program, flow.Program)
    first, *others = (op for op in tile.walk(program) if buffer in (slot.buffer for slot in flow.slots_of(op)))
    group = first.parent_op()
    if not isinstance(first, flow.PackOp) or not isinstance(group, flow.ComputeOp) or len(others) != 1:
        return None
    is_plain = not group.contraction and first.accumulate.data == FALSE and group.parent is product.parent
    if not is_plain or not problem.accesses.keys() >= group.sources.keys():
        return None
    for run in _RUNS:
        term, factors = _factored(first.value, axis, run, problem)
        if factors and program.buffers[buffer].dtype is f32:
            return Widening(group, term, factors, run)
    return Widening(group, first.value, (), 1)


def _factored(value: SSAValue, axis: str, run: int, problem: Problem) -> tuple[SSAValue, tuple[SSAValue, ...]]:
    op = value.owner
    if isinstance(op, tile.MapOp) and op.function.data == "mul" and tile.dtype_of(value) is f32:
        for term, factor in (op.arguments, op.arguments[::-1]):
            is_steady = all(_is_steady(each, axis, run, problem) for each in _positions_in(factor, problem))
            if is_steady and tile.dtype_of(term).is_float and tile.dtype_of(factor).is_float:
                term, factors = _factored(term, axis, run, problem)
                return term, (*factors, factor)
    return value, ()


def _positions_in(value: SSAValue, problem: Problem) -> Iterator[Expr]:
    """Those that it depends on."""
    match value.owner:
        case flow.UnpackOp() as op:
            access = problem.accesses[op.slot.data.buffer].access
            yield from (*access.index, access.valid)
        case tile.IndexOp() as op:
            yield op.index.data
        case tile.MapOp() as op:
            for argument in op.arguments:
                yield from _positions_in(argument, problem)


def _is_steady(position: Expr, axis: str, run: int, problem: Problem) -> bool:
    stepped = position.substitute({axis: var(axis) * run + var("run.step")})
    return "run.step" not in simplify(stepped, {**problem.extents, "run.step": run}).variables
