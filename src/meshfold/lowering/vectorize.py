"""How a processor's vectors lie in a Program's buffers, and how they sweep its products and reductions.

None of this depends on block sizes, so the search prices the same sweeps that the back end writes.
"""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import TRUE, Expr, var
from meshfold.ir.flow import Program
from meshfold.lowering.narrow_dots import NarrowDot, narrow_dot
from meshfold.lowering.widening import Widening, widening_of
from meshfold.machine.machine import Machine
from meshfold.plan.native import flat_offset, line_of, panel_of, vector_registers
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Count
from meshfold.support.forking import cached_property

SPARSEST = 2
"""Lanes that are at most this far apart are loaded together, and then picked out."""
_FEW_ROWS = 4
"""A product with no more rows than this is bound by reading its other operand, as in decoding."""
UNROLLED = 4
"""The steps of a product in one turn of its innermost loop."""
INDEPENDENT_SUMS = 8
"""So many keep both multipliers busy."""
_MOST_ROWS, _MOST_VECTORS = 14, 8
"""Of a tile in registers. Of 32 registers, 14 rows by 2 vectors are the most that leave three for the operands."""
_FULL_SHARE = 0.75
"""A tile fills the registers if its sums take this much of them."""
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
        self.program, self.problem = program, problem
        self.buffers, self.extents = program.buffers, problem.extents
        self.panels = {
            name: axis
            for name, named in problem.accesses.items()
            for axis in named.access.layout[-1:]
            if not named.is_store and panel_of(problem, named.access, axis)
        }
        """The loads whose tensors lie in panels, each with the axis across those."""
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
        self.widenings: dict[flow.ComputeOp, Widening] = {}
        """For the products that make their streamed operand in registers."""
        self.lines: dict[str, int] = {}
        """The broadcast operands that lie in lines, as an image's windows do, each with the length of those."""
        for op, sweep in self.sweeps.items():
            if not isinstance(op.contraction, tile.DotOp) or sweep.sums_lanes:
                continue
            if self.has_few_rows(sweep):
                self._find_widening(op, sweep)
            if op not in self.widenings:
                self._find_lines(op, sweep)

    def _find_widening(self, op: flow.ComputeOp, sweep: Sweep) -> None:
        for name in operands_of(op):
            if name not in self.streamed or self.buffers[name].queue:
                continue
            if widening := widening_of(name, op, sweep.summed[-1], self.problem):
                self.widenings[op] = widening

    def _find_lines(self, op: flow.ComputeOp, sweep: Sweep) -> None:
        accesses, depth = self.problem.accesses, sweep.summed[-1]
        for name in operands_of(op):
            if name not in accesses or name in self.streamed:
                continue
            if length := line_of(self.problem, accesses[name].access, depth):
                self.lines[name], self.runs[name] = length, depth

    def narrow_dots(self, packs: Mapping[str, str]) -> dict[flow.ComputeOp, NarrowDot]:
        """The products that take several steps at once. Each operand must be packed for that, or already lie so.

        Their blocks must also start on whole words.
        """
        found = {}
        for op, instruction in self._narrow_dots.items():
            unpacked = [name for name in operands_of(op) if packs[name] == "never"]
            if all(self._lies_in_words(name, self.sweeps[op], instruction) for name in unpacked):
                found[op] = instruction
        return found

    @cached_property
    def _narrow_dots(self) -> dict[flow.ComputeOp, NarrowDot]:
        readers = Counter(name for op in tile.find(self.program, flow.ComputeOp) for name in op.sources)
        readers.update(op.slot.data.buffer for op in tile.find(self.program, flow.FillOp))
        found = {}
        for op, sweep in self.sweeps.items():
            names, depth = operands_of(op), sweep.summed[-1]
            are_loads = all(name in self.problem.accesses and readers[name] == 1 for name in names)
            is_plain = (
                len(self.streamed.keys() & names) == 1
                and not self.has_few_rows(sweep)
                and self.lines.keys().isdisjoint(names)
            )
            if not (are_loads and is_plain and all(depth in self.axes(name) for name in names)):
                continue
            assert op.contraction
            dtypes = {self.buffers[name].dtype for name in names}
            instruction = narrow_dot(self.problem.machine, dtypes, tile.dtype_of(op.contraction.result))
            if instruction and self.extents[depth] % instruction.terms == 0 and depth not in self.problem.lengths:
                found[op] = instruction
        return found

    def _lies_in_words(self, name: str, sweep: Sweep, instruction: NarrowDot) -> bool:
        access = self.problem.accesses[name].access
        is_plain = access.valid == TRUE and not self.problem.transfers.unproved_bounds(access)
        is_in_order = walks(flat_offset(self.problem, access), sweep.summed[-1])
        return name not in self.streamed and self.buffers[name].dtype is instruction.held and is_plain and is_in_order

    def has_few_rows(self, sweep: Sweep) -> bool:
        """Whether one tile has them all, so that each of the streamed operand's vectors is read only once."""
        return not sweep.sums_lanes and not sweep.outer and self.extents.get(sweep.rows, 1) <= _FEW_ROWS

    def axes(self, buffer: str) -> tuple[str, ...]:
        return self._long(self.buffers[buffer].axes)

    def _runs(self, problem: Problem) -> dict[str, str]:
        """A tensor's own, where it has one. Another buffer takes its last axis along which some tensor runs."""
        own = dict(self.panels)
        for name, named in problem.accesses.items():
            if name not in self.buffers or name in own:
                continue
            paces = {axis: pace for axis, pace in flat_offset(problem, named.access).terms if 0 < pace <= SPARSEST}
            if near := [axis for axis in self.axes(name) if axis in paces]:
                own[name] = min(reversed(near), key=paces.__getitem__)
        return {name: own.get(name) or _last(self.axes(name), preferring=own.values()) for name in self.buffers}

    def _long(self, axes: Iterable[str]) -> tuple[str, ...]:
        return tuple(axis for axis in axes if self.extents[axis] > 1)

    def _sweep(self, op: flow.ComputeOp) -> Sweep:
        assert op.contraction
        target, operands = op.target, operands_of(op)
        over, kept = op.contraction.over.data, self.axes(target)
        summed = self._summed(over, operands[0])
        runs, lanes = {self.runs[name] for name in operands}, self.runs[target]
        # Only axes that one operand lacks let a loaded value serve several sums.
        reusing = [axis for axis in kept if sum(axis in self.axes(name) for name in operands) == 1]
        # With few rows, that does not repay turning the other operand round.
        is_reused = len(reusing) > 1 and min(sorted(map(self.extents.__getitem__, reusing))[-2:]) > _FEW_ROWS
        if len(operands) == 1:
            lanes = runs.pop()
        elif (len(reusing) < 2 and lanes == UNIT) or (not is_reused and runs == {summed[-1]}):
            lanes = summed[-1]
        others = [axis for axis in kept if axis != lanes]
        if lanes in summed:
            rows = self.runs[target]
        else:
            streamed = {axis for name in operands if lanes in self.axes(name) for axis in self.axes(name)}
            rows = _last(others, preferring=set(reusing) - streamed)
        return Sweep(lanes, rows, tuple(axis for axis in others if axis != rows), summed)

    def _summed(self, over: tuple[str, ...], operand: str) -> tuple[str, ...]:
        """In the order in which an operand lies, so that its own run is the innermost."""
        order = sorted(self.axes(operand), key=lambda axis: axis == self.runs[operand])
        # It may repeat along a summed axis that its buffer lacks.
        lacking = [axis for axis in self._long(over) if axis not in order]
        present = [axis for axis in order if axis in over]
        return tuple(lacking + present) or (UNIT,)


def _last(axes: Sequence[str], preferring: Container[str]) -> str:
    candidates = [axis for axis in axes if axis in preferring] or axes
    return candidates[-1] if candidates else UNIT


def operands_of(op: flow.ComputeOp) -> list[str]:
    """The buffers that a group's product or reduction reads."""
    assert op.contraction
    return [side.owner.slot.data.buffer for side in op.contraction.operands if isinstance(side.owner, flow.UnpackOp)]


def usual_registers(machine: Machine) -> list[tuple[int, int]]:
    """The tiles that fill the registers, with room for one row of each operand. Fewest loads a sum first."""
    room = vector_registers(machine)
    tiles = [(min((room - vectors - 1) // vectors, _MOST_ROWS), vectors) for vectors in (2, 3, 4)]
    full = [(rows, vectors) for rows, vectors in tiles if rows * vectors >= room * _FULL_SHARE]
    return full or [(1, 1)]


def phases_of(sums: Count) -> Count:
    """A small tile has several sets of sums, which take the steps in turn, so that none waits for its last step."""
    return np.where(sums * 4 <= INDEPENDENT_SUMS, 4, np.where(sums * 2 <= INDEPENDENT_SUMS, 2, 1))


def register_tile(machine: Machine, wanted: tuple[int, int] | None, rows: Count, columns: Count) -> tuple[Count, Count]:
    """A tile's rows and vectors. In a block that is too flat or narrow for the plan's, it grows the other way."""
    height, width = wanted or usual_registers(machine)[0]
    sums, vectors = height * width, -(-columns // machine.vector.lanes)
    wide = np.where(rows < height, np.clip(sums // rows, width, _MOST_VECTORS), width)
    wide = np.where(wide > max(width, 4), wide // 4 * 4, wide)
    tall = np.where(vectors < width, np.clip(sums // vectors, height, _MOST_ROWS), height)
    return np.minimum(tall, rows), np.minimum(wide, vectors)
