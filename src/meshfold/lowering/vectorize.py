"""How a processor's vectors lie in a Program's buffers, and how they sweep its products and reductions.

None of this depends on block sizes, so the search prices the same sweeps that the back end writes.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr, var
from meshfold.ir.flow import Program
from meshfold.machine.machine import Machine
from meshfold.plan.native import flat_offset, vector_registers
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Count

SPARSEST = 2
"""Lanes that are at most this far apart are loaded together, and then picked out."""
_MOST_ROWS = 14
_MOST_VECTORS = 8
ROWS_OF_SUMS = 4
"""The rows that are summed together where lanes lie along the summed axis."""


class Sweep(NamedTuple):
    """A tile in registers is some `rows` by some vectors, whose `lanes` lie along one axis."""

    lanes: str
    rows: str
    outer: tuple[str, ...]
    """The result's other axes."""
    summed: tuple[str, ...]
    """Innermost last."""

    @property
    def sums_lanes(self) -> bool:
        return self.lanes in self.summed


def walks(offset: Expr, axis: str) -> bool:
    """Whether neighbours along `axis` are neighbours in memory."""
    return axis in offset.variables and axis not in (offset - var(axis)).variables


class Vectors:
    def __init__(self, program: Program, problem: Problem) -> None:
        self.buffers, self.extents = program.buffers, problem.extents
        self.runs = self._runs(problem)
        """For each buffer, the axis along which elements are adjacent."""
        self.sweeps = {op: self._sweep(op) for op in tile.find(program, flow.ComputeOp) if op.contraction}
        self.streamed = {
            name: sweep
            for op, sweep in self.sweeps.items()
            if isinstance(op.contraction, tile.DotOp) and not sweep.sums_lanes
            for name in operands_of(op)
            if sweep.lanes in self.axes(name)
        }
        """The operands that products read a vector at a time. They are packed in panels, a tile wide."""
        self.runs |= {name: sweep.lanes for name, sweep in self.streamed.items()}

    def axes(self, buffer: str) -> tuple[str, ...]:
        return self._long(self.buffers[buffer].axes)

    def _runs(self, problem: Problem) -> dict[str, str]:
        """A tensor's own, where it has one. Another buffer takes its last axis along which some tensor runs."""
        own = {}
        for name, named in problem.accesses.items():
            paces = {axis: pace for axis, pace in flat_offset(problem, named.access).terms if 0 < pace <= SPARSEST}
            if name in self.buffers and (near := [axis for axis in self.axes(name) if axis in paces]):
                own[name] = min(reversed(near), key=paces.__getitem__)
        return {
            name: own.get(name) or (UNIT, *self.axes(name), *(a for a in self.axes(name) if a in own.values()))[-1]
            for name in self.buffers
        }

    def _long(self, axes: Iterable[str]) -> tuple[str, ...]:
        return tuple(axis for axis in axes if self.extents[axis] > 1)

    def _sweep(self, op: flow.ComputeOp) -> Sweep:
        assert op.contraction
        target, operands = op.pack.slot.data.buffer, operands_of(op)
        over, kept = op.contraction.over.data, self.axes(target)
        order = sorted(self.axes(operands[0]), key=lambda axis: axis == self.runs[operands[0]])
        # An operand may repeat along a summed axis that its buffer lacks.
        summed = (
            *(axis for axis in self._long(over) if axis not in order),
            *(axis for axis in order if axis in over),
        ) or (UNIT,)
        runs, lanes = {self.runs[name] for name in operands}, self.runs[target]
        # Only axes that one operand lacks let a loaded value serve several sums.
        reusing = [axis for axis in kept if sum(axis in self.axes(name) for name in operands) == 1]
        if len(operands) == 1:
            lanes = runs.pop()
        elif len(reusing) < 2 and (lanes == UNIT or runs == {summed[-1]}):
            lanes = summed[-1]
        others = [axis for axis in kept if axis != lanes]
        if lanes in summed:
            rows = self.runs[target]
        else:
            streamed = {axis for name in operands if lanes in self.axes(name) for axis in self.axes(name)}
            rows = (UNIT, *others, *(axis for axis in others if axis in reusing and axis not in streamed))[-1]
        return Sweep(lanes, rows, tuple(axis for axis in others if axis != rows), summed)


def operands_of(op: flow.ComputeOp) -> list[str]:
    """The buffers that a group's product or reduction reads."""
    assert op.contraction
    return [side.owner.slot.data.buffer for side in op.contraction.operands if isinstance(side.owner, flow.UnpackOp)]


def usual_registers(machine: Machine) -> list[tuple[int, int]]:
    """The tiles that fill the registers, with room for one row of each operand. Fewest loads a sum first."""
    room = vector_registers(machine)
    tiles = [(min((room - vectors - 1) // vectors, _MOST_ROWS), vectors) for vectors in (2, 3, 4)]
    return [(rows, vectors) for rows, vectors in tiles if rows * vectors * 4 >= room * 3] or [(1, 1)]


def register_tile(machine: Machine, wanted: tuple[int, int] | None, rows: Count, columns: Count) -> tuple[Count, Count]:
    """A tile's rows and vectors. In a block that is too flat or narrow for the plan's, it grows the other way."""
    height, width = wanted or usual_registers(machine)[0]
    sums, vectors = height * width, -(-columns // machine.vector.lanes)
    wide = np.where(rows < height, np.clip(sums // rows, width, _MOST_VECTORS), width)
    wide = np.where(wide > max(width, 4), wide // 4 * 4, wide)
    tall = np.where(vectors < width, np.clip(sums // vectors, height, _MOST_ROWS), height)
    return np.minimum(tall, rows), np.minimum(wide, vectors)
