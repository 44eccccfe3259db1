"""Products and reductions: a tile of sums stays in registers while the summed axes pass."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from meshfold.backends.cpu import functions, memory
from meshfold.backends.cpu.blocks import Position, Strip, strips
from meshfold.backends.cpu.code import BIT, Value, lanes
from meshfold.backends.cpu.groups import Group
from meshfold.backends.cpu.memory import BlockInMemory
from meshfold.backends.cpu.numbers import convert, held, number
from meshfold.backends.cpu.prefetch import Prefetcher
from meshfold.backends.cpu.views import Storage
from meshfold.ir import tile
from meshfold.ir.functions import identity
from meshfold.lowering.vectorize import ROWS_OF_SUMS

_UNROLLED = 4
_INDEPENDENT_SUMS = 8
_MOST_STEPS_IN_REGISTERS = 10
"""A longer epilogue goes over the tile in a loop, as it would spill, and be slow to compile."""


class Contraction:
    def __init__(self, group: Group, storage: Storage, tensors: Callable[[str], BlockInMemory]) -> None:
        op = group.op.contraction
        assert op
        self.group, self.block, self.code, self.storage = group, group.block, group.code, storage
        self.sweep, self.lanes = storage.vectors.sweeps[group.op], storage.machine.vector.lanes
        self.operands = [group.sources[side] for side in op.operands]
        self.combine = op.combine.data if isinstance(op, tile.ReduceOp) else "add"
        self.dtype = tile.dtype_of(op.result)
        self.identity = number(identity(self.combine, self.dtype), self.dtype, self.lanes)
        self.prefetcher = Prefetcher(group, storage, tensors, _UNROLLED)

    def write(self) -> None:
        with self.block.each(self.sweep.outer, Position()) as corner:
            (self._sum_lanes if self.sweep.sums_lanes else self._sum_vectors)(corner)

    def _sum_vectors(self, corner: Position) -> None:
        """A row of tiles shares one sliver of the broadcast operand, which stays in the nearest cache."""
        block, sweep = self.block, self.sweep
        height, width = self.storage.register_tile(sweep.rows, sweep.lanes)
        is_plain = len(self.operands) > 1 and not any(view.format.is_masked for view in self.operands)
        for row, rows in block.pieces(sweep.rows, corner, height):
            for start, columns in block.pieces(sweep.lanes, row, width * self.lanes):
                first = strips(start, sweep.lanes, columns, self.lanes)
                self._finish(
                    first, rows, self._tile(start, rows, columns, is_plain and (rows, len(first)) == (height, width))
                )

    def _tile(self, start: Position, rows: int, columns: int, is_unrolled: bool) -> list[Value]:
        """The micro-kernel. Gives the sums row by row."""
        sweep, (*slow, fast) = self.sweep, self.sweep.summed
        sums = [self.code.variable(self.identity) for _ in range(rows * -(-columns // self.lanes))]
        self.prefetcher.start_tile(start, rows, columns)
        with self.block.each(slow, start) as plane:
            for step, depth in self.block.pieces(fast, plane, *([_UNROLLED, 1] if is_unrolled else [1])):
                if depth == _UNROLLED:
                    self.prefetcher.turn(step)
                for shift in range(depth):
                    first = strips(step.shifted(fast, shift), sweep.lanes, columns, self.lanes)
                    self._accumulate(sums, self._rows(first, rows))
        return [self._read(each) for each in sums]

    def _rows(self, first: Sequence[Strip], rows: int) -> list[Strip]:
        return [strip.shifted(self.sweep.rows, n) for n in range(rows) for strip in first]

    def _finish(self, first: Sequence[Strip], rows: int, totals: Sequence[Value]) -> None:
        code, axis = self.code, self.sweep.rows
        if rows == 1 or len(self.group.op.body.ops) + self._costly_steps() <= _MOST_STEPS_IN_REGISTERS:
            self.group.finish(self._rows(first, rows), contracted=totals)
            return
        kind = self.identity.type
        spilled = code.local(kind, len(totals))
        for place, total in enumerate(totals):
            code.store(total, code.at(spilled, place, kind))
        with code.loop(rows, axis) as n:
            line, row = code.at(spilled, code.times(n, len(first)), kind), code.add(first[0].start.counters[axis], n)
            cells = [replace(strip, start=strip.start.at(axis, row)) for strip in first]
            self.group.finish(cells, contracted=[self._read(code.at(line, place, kind)) for place in range(len(first))])

    def _costly_steps(self) -> int:
        cycles = self.storage.machine.vector.cycles
        return round(sum(2 * cycles.get(op.function.data, 0) for op in tile.find(self.group.op, tile.MapOp)))

    def _sum_lanes(self, corner: Position) -> None:
        """Each row's lanes are summed side by side, and folded at the end."""
        code, block, sweep = self.code, self.block, self.sweep
        height = min(ROWS_OF_SUMS, self.lanes)
        for start, rows in block.pieces(sweep.rows, corner, height):
            width = max(1, min(_INDEPENDENT_SUMS // rows, 4, block.largest(sweep.lanes) // self.lanes))
            sums = [[code.variable(self.identity) for _ in range(width)] for _ in range(rows)]
            with block.each([axis for axis in sweep.summed if axis != sweep.lanes], start) as line:
                for step, count in block.pieces(sweep.lanes, line, width * self.lanes, self.lanes):
                    for n in range(rows):
                        self.group.prefetch(step.shifted(sweep.rows, n), sweep.lanes, count)
                    first = strips(step, sweep.lanes, count, self.lanes)
                    self._accumulate([each for row in sums for each in row[: len(first)]], self._rows(first, rows))
            totals = self._folded([self._merged([self._read(each) for each in row]) for row in sums])
            self.group.finish([Strip(start, sweep.rows, rows, self.lanes, is_aligned=False)], contracted=[totals])

    def _accumulate(self, sums: Sequence[Value], cells: Sequence[Strip]) -> None:
        code, loaded = self.code, dict[object, Value]()
        for total, cell in zip(sums, cells, strict=True):
            terms = []
            for side, view in enumerate(self.operands):
                key = side, *(by for axis, by in cell.start.shifts.items() if axis in view.format.axes)
                if key not in loaded:
                    loaded[key] = convert(code, memory.load(self.block, view, cell), held(self.dtype))
                terms.append(loaded[key])
            before = self._read(total)
            if len(terms) == 2:
                after = functions.multiply_add(code, terms[0], terms[1], before)
            else:
                after = self._merged([before, *terms])
            if self.sweep.sums_lanes and cell.count < cell.width:
                after = code.select(lanes([lane < cell.count for lane in range(cell.width)], BIT), after, before)
            code.store(after, total)

    def _folded(self, rows: list[Value]) -> Value:
        """A vector whose first lanes are the totals of the rows' lanes. Each round halves what is left of each."""
        width, run = self.lanes, 1
        while run < width:
            # Runs of lanes, from each of a pair in turn. Their neighbouring runs are the other halves.
            picks = [n + (width - run) * (n // run % 2) for n in range(width)]
            pairs = [rows[n : n + 2] for n in range(0, len(rows), 2)]
            halves = ([self.code.shuffle(pair, [pick + by for pick in picks]) for by in (0, run)] for pair in pairs)
            rows, run = list(map(self._merged, halves)), 2 * run
        return rows[0]

    def _merged(self, values: list[Value]) -> Value:
        while len(values) > 1:
            merged = functions.apply(self.code, self.combine, values[:2], self.dtype)
            values = [*values[2:], convert(self.code, merged, held(self.dtype))]
        return values[0]

    def _read(self, variable: Value) -> Value:
        return self.code.load(variable, typ=self.identity.type)
