"""The loops in which a tile of sums passes over the summed axes. They differ in how they come by their operands."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from meshfold.backends.cpu import functions, memory
from meshfold.backends.cpu.blocks import Position, Strip, strips
from meshfold.backends.cpu.code import BIT, Value, index, lanes
from meshfold.backends.cpu.groups import Group, Views
from meshfold.backends.cpu.memory import BlockInMemory
from meshfold.backends.cpu.numbers import STORED, convert, held, number
from meshfold.backends.cpu.prefetch import Prefetcher
from meshfold.backends.cpu.views import Storage
from meshfold.dtypes import i32
from meshfold.ir import tile
from meshfold.ir.functions import identity
from meshfold.lowering.vectorize import UNROLLED, operands_of, phases_of
from meshfold.plan.tiling import ceil_div

Tensors = Callable[[str], BlockInMemory]
"""Gives an access's view of its tensor."""
Sums = list[list[Value]]
"""For each phase, a variable for each of a tile's vectors."""

_CODES_IN_WORD = 8
"""With so many steps unrolled, the shift that finds each one's code is a constant."""


class Tile(NamedTuple):
    rows: int
    columns: int
    is_unrolled: bool


def micro_kernel(group: Group, storage: Storage, views: Views, tensors: Tensors) -> "MicroKernel":
    if widening := storage.vectors.widenings.get(group.op):
        return _Widening(group, storage, tensors, Group(widening.group, group.block, views, ()))
    if group.op in storage.narrow_dots:
        return _InWords(group, storage, tensors)
    for name in operands_of(group.op):
        if name in storage.vectors.lines and storage.packs[name] == "never":
            return _AlongLines(group, storage, tensors, name)
    return MicroKernel(group, storage, tensors)


class MicroKernel:
    """For operands that are loaded as they are."""

    terms = 1
    """How many steps one instruction takes."""

    def __init__(self, group: Group, storage: Storage, tensors: Tensors, widener: Group | None = None) -> None:
        op = group.op.contraction
        assert op
        self.block, self.code = group.block, group.code
        self.sweep, self.lanes = storage.vectors.sweeps[group.op], storage.machine.vector.lanes
        self.depth = self.sweep.summed[-1]
        self.operands = [group.sources[side] for side in op.operands]
        self.combine = op.combine.data if isinstance(op, tile.ReduceOp) else "add"
        self.dtype = tile.dtype_of(op.result)
        self.identity = number(identity(self.combine, self.dtype), self.dtype, self.lanes)
        self.prefetcher = Prefetcher(group, storage, tensors, widener)

    @property
    def is_worth_unrolling(self) -> bool:
        return len(self.operands) > 1 and not any(view.format.is_masked for view in self.operands)

    def totals(self, start: Position, tile: Tile) -> list[Value]:
        """The tile's sums, row by row."""
        count = tile.rows * ceil_div(tile.columns, self.lanes)
        sums = self.sums(count, self._phases(count) if tile.is_unrolled else 1)
        self.prefetcher.start_tile(start, tile.rows, tile.columns)
        with self.block.each(self.sweep.summed[:-1], start) as plane:
            self._sweep(plane, tile, sums)
        return self._joined(sums)

    def sums(self, count: int, phases: int) -> Sums:
        return [[self.code.variable(self.identity) for _ in range(count)] for _ in range(phases)]

    def cells(self, start: Position, rows: int, columns: int) -> list[Strip]:
        first = strips(start, self.sweep.lanes, columns, self.lanes)
        return [strip.shifted(self.sweep.rows, row) for row in range(rows) for strip in first]

    def accumulate(self, sums: Sequence[Value], cells: Sequence[Strip]) -> None:
        """One step. What several cells need is loaded once."""
        loaded: dict[object, Value] = {}
        for total, cell in zip(sums, cells, strict=True):
            terms = []
            for side, view in enumerate(self.operands):
                key = side, *(by for axis, by in cell.start.shifts.items() if axis in view.format.axes)
                if key not in loaded:
                    loaded[key] = self._operand(side, cell)
                terms.append(loaded[key])
            before = self.read(total)
            after = self._added(terms, before)
            if self.sweep.sums_lanes and cell.count < cell.width:
                after = self.code.select(lanes([lane < cell.count for lane in range(cell.width)], BIT), after, before)
            self.code.store(after, total)

    def merged(self, values: list[Value]) -> Value:
        while len(values) > 1:
            merged = functions.apply(self.code, self.combine, values[:2], self.dtype)
            values = [*values[2:], convert(self.code, merged, held(self.dtype))]
        return values[0]

    def read(self, variable: Value) -> Value:
        return self.code.load(variable, typ=self.identity.type)

    def _phases(self, count: int) -> int:
        return int(phases_of(count))

    def _sweep(self, start: Position, tile: Tile, sums: Sums) -> None:
        turns = [UNROLLED * self.terms, self.terms] if tile.is_unrolled else [self.terms]
        for step, steps in self.block.pieces(self.depth, start, *turns):
            self._turn(step, steps, tile, sums)

    def _turn(self, start: Position, steps: int, tile: Tile, sums: Sums) -> None:
        if steps >= UNROLLED * self.terms:
            self.prefetcher.turn(start, tile.columns)
        for phase, shift in enumerate(range(0, steps, self.terms)):
            cells = self.cells(start.shifted(self.depth, shift), tile.rows, tile.columns)
            self.accumulate(sums[phase % len(sums)], cells)

    def _further(self, start: Position, steps: Value) -> Position:
        return start.at(self.depth, self.code.add(start.counters[self.depth], steps, flags=["nuw", "nsw"]))

    def _operand(self, side: int, cell: Strip) -> Value:
        return convert(self.code, memory.load(self.block, self.operands[side], cell), held(self.dtype))

    def _added(self, terms: list[Value], total: Value) -> Value:
        if len(terms) == 2:
            return functions.multiply_add(self.code, terms[0], terms[1], total)
        return self.merged([total, *terms])

    def _joined(self, sums: Sums) -> list[Value]:
        return [self.merged(list(map(self.read, phases))) for phases in zip(*sums, strict=True)]


class _InWords(MicroKernel):
    """For narrow operands, of which each lane has several steps."""

    def __init__(self, group: Group, storage: Storage, tensors: Tensors) -> None:
        super().__init__(group, storage, tensors)
        self.instruction = storage.narrow_dots[group.op]
        self.terms = self.instruction.terms

    def _operand(self, side: int, cell: Strip) -> Value:
        view = self.operands[side]
        if view.format.words:
            return memory.load(self.block, view, cell)
        return memory.broadcast(self.code, memory.address(self.block, view, cell.start), 0, i32, cell.width)

    def _added(self, terms: list[Value], total: Value) -> Value:
        return functions.narrow_multiply_add(self.code, self.instruction, terms[0], terms[1], total)


class _Widening(MicroKernel):
    """For a streamed operand that is made in registers. Steps that share their scales are summed, then scaled."""

    def __init__(self, group: Group, storage: Storage, tensors: Tensors, widener: Group) -> None:
        super().__init__(group, storage, tensors, widener)
        self.widener, self.widening = widener, storage.vectors.widenings[group.op]
        self.side = operands_of(group.op).index(self.widening.buffer)
        varies = self.block.sizes[self.depth].varies
        starts_on_runs = not varies and storage.spacing(self.depth) % self.widening.run == 0
        self.factors = self.widening.factors if starts_on_runs else ()

    def _phases(self, count: int) -> int:
        return 1 if self.factors else super()._phases(count)

    def _sweep(self, start: Position, tile: Tile, sums: Sums) -> None:
        if not self.factors:
            super()._sweep(start, tile, sums)
            return
        code, (totals,) = self.code, sums
        for run, steps in self.block.pieces(self.depth, start, self.widening.run):
            unscaled = self.sums(len(totals), min(2, int(phases_of(len(totals)))))
            turns, rest = divmod(steps, _CODES_IN_WORD)
            with code.loop(turns, self.depth) as turn:
                self._turn(self._further(run, code.times(turn, _CODES_IN_WORD)), _CODES_IN_WORD, tile, unscaled)
            self._turn(run.shifted(self.depth, turns * _CODES_IN_WORD), rest, tile, unscaled)

            cells = self.cells(run, tile.rows, tile.columns)
            factors = [self.widener.values(factor, cells, "", {}) for factor in self.factors]
            for total, part, *scales in zip(totals, self._joined(unscaled), *factors, strict=True):
                code.store(functions.multiply_add(code, part, reduce(code.fmul, scales), self.read(total)), total)

    def _operand(self, side: int, cell: Strip) -> Value:
        if side != self.side:
            return super()._operand(side, cell)
        value = self.widening.term if self.factors else self.widening.group.pack.value
        return convert(self.code, self.widener.values(value, [cell], "", {})[0], held(self.dtype))


class _AlongLines(MicroKernel):
    """For a broadcast operand that is read where it lies, though its index leaps. Each row's line is found once."""

    def __init__(self, group: Group, storage: Storage, tensors: Tensors, name: str) -> None:
        super().__init__(group, storage, tensors)
        self.side = operands_of(group.op).index(name)
        self.view = self.operands[self.side]
        self.length = math.gcd(storage.vectors.lines[name], storage.spacing(self.depth))
        """How many steps are adjacent, in every block."""
        self.pointers: list[Value] = []
        """For each row, to the first step of the turn that is being written."""

    @property
    def is_worth_unrolling(self) -> bool:
        return not self.operands[1 - self.side].format.is_masked

    def _sweep(self, start: Position, tile: Tile, sums: Sums) -> None:
        code, together = self.code, UNROLLED if tile.is_unrolled else 1
        turns, rest = divmod(self.length, together)
        for first, _ in self.block.pieces(self.depth, start, self.length):
            rows = (first.shifted(self.sweep.rows, row) for row in range(tile.rows))
            lines = [memory.line(self.block, self.view, row, self.length) for row in rows]
            with code.loop(turns, self.depth) as turn:
                self._turn(self._point(lines, first, code.times(turn, together)), together, tile, sums)
            self._turn(self._point(lines, first, index(turns * together)), rest, tile, sums)

    def _point(self, lines: list[Value], first: Position, done: Value) -> Position:
        self.pointers = [self.code.at(line, done, STORED[self.view.format.dtype]) for line in lines]
        return self._further(first, done)

    def _operand(self, side: int, cell: Strip) -> Value:
        if side != self.side:
            return super()._operand(side, cell)
        row, step = (cell.start.shifts.get(axis, 0) for axis in (self.sweep.rows, self.depth))
        value = memory.broadcast(self.code, self.pointers[row], step, self.view.format.dtype, cell.width)
        return convert(self.code, value, held(self.dtype))
