"""Products and reductions: a block is cut into tiles of sums, each of which stays in registers until it is finished."""

from collections.abc import Sequence
from dataclasses import replace

from meshfold.backends.cpu.blocks import Position, Strip, strips
from meshfold.backends.cpu.code import Value
from meshfold.backends.cpu.groups import Group, Views
from meshfold.backends.cpu.micro_kernels import Tensors, Tile, micro_kernel
from meshfold.backends.cpu.views import Storage
from meshfold.ir import tile
from meshfold.lowering.vectorize import INDEPENDENT_SUMS, ROWS_OF_SUMS
from meshfold.plan.tiling import ceil_div

_MANY_TILES = 16
"""Down a block. With so many, the short one at its edge is too small a part to be worth unrolling."""
_MOST_VECTORS_A_ROW = 4
_MOST_STEPS_IN_REGISTERS = 10
"""A longer epilogue goes over the tile in a loop, as it would spill, and be slow to compile."""


class Contraction:
    def __init__(self, group: Group, storage: Storage, views: Views, tensors: Tensors) -> None:
        self.group, self.block, self.code, self.storage = group, group.block, group.code, storage
        self.sweep, self.lanes = storage.vectors.sweeps[group.op], storage.machine.vector.lanes
        self.kernel = micro_kernel(group, storage, views, tensors)

    def write(self) -> None:
        with self.block.each(self.sweep.outer, Position()) as corner:
            if self.sweep.sums_lanes:
                self._sum_lanes(corner)
            else:
                self._sum_vectors(corner)

    def _sum_vectors(self, corner: Position) -> None:
        """A row of tiles shares one sliver of the broadcast operand, which stays in the nearest cache."""
        block, sweep = self.block, self.sweep
        height, width = self.storage.register_tile(sweep.rows, sweep.lanes)
        # Unrolling takes LLVM time, which a tile at the edge repays only if it is much of the block.
        is_short = block.largest(sweep.rows) < _MANY_TILES * height and not block.sizes[sweep.rows].varies
        is_flat = self.storage.vectors.has_few_rows(sweep)
        for row, rows in block.pieces(sweep.rows, corner, height):
            for start, columns in block.pieces(sweep.lanes, row, width * self.lanes):
                is_wide = ceil_div(columns, self.lanes) == width
                matters = (rows == height or is_short) and (is_wide or is_flat)
                shape = Tile(rows, columns, is_unrolled=matters and self.kernel.is_worth_unrolling)
                self._finish(start, shape, self.kernel.totals(start, shape))

    def _finish(self, start: Position, shape: Tile, totals: Sequence[Value]) -> None:
        code, axis, kernel = self.code, self.sweep.rows, self.kernel
        if shape.rows == 1 or len(self.group.op.body.ops) + self._costly_steps() <= _MOST_STEPS_IN_REGISTERS:
            self.group.finish(kernel.cells(start, shape.rows, shape.columns), contracted=totals)
            return
        kind, first = kernel.identity.type, strips(start, self.sweep.lanes, shape.columns, self.lanes)
        spilled = code.local(kind, len(totals))
        for place, total in enumerate(totals):
            code.store(total, code.at(spilled, place, kind))
        with code.loop(shape.rows, axis) as n:
            line, row = code.at(spilled, code.times(n, len(first)), kind), code.add(start.counters[axis], n)
            cells = [replace(strip, start=strip.start.at(axis, row)) for strip in first]
            sums = [kernel.read(code.at(line, place, kind)) for place in range(len(first))]
            self.group.finish(cells, contracted=sums)

    def _costly_steps(self) -> int:
        cycles = self.storage.machine.vector.cycles
        return round(sum(2 * cycles.get(op.function.data, 0) for op in tile.find(self.group.op, tile.MapOp)))

    def _sum_lanes(self, corner: Position) -> None:
        """Each row's lanes are summed side by side, and folded at the end."""
        block, sweep, kernel = self.block, self.sweep, self.kernel
        for start, rows in block.pieces(sweep.rows, corner, min(ROWS_OF_SUMS, self.lanes)):
            width = max(1, min(INDEPENDENT_SUMS // rows, _MOST_VECTORS_A_ROW, block.largest(sweep.lanes) // self.lanes))
            sums = kernel.sums(width, rows)
            with block.each([axis for axis in sweep.summed if axis != sweep.lanes], start) as line:
                for step, count in block.pieces(sweep.lanes, line, width * self.lanes, self.lanes):
                    for n in range(rows):
                        self.group.prefetch(step.shifted(sweep.rows, n), sweep.lanes, count)
                    used = ceil_div(count, self.lanes)
                    kernel.accumulate([each for row in sums for each in row[:used]], kernel.cells(step, rows, count))
            totals = self._folded([kernel.merged(list(map(kernel.read, row))) for row in sums])
            self.group.finish([Strip(start, sweep.rows, rows, self.lanes, is_aligned=False)], contracted=[totals])

    def _folded(self, rows: list[Value]) -> Value:
        """A vector whose first lanes are the totals of the rows' lanes. Each round halves what is left of each."""
        width, run = self.lanes, 1
        while run < width:
            # Runs of lanes, from each of a pair in turn. Their neighbouring runs are the other halves.
            picks = [n + (width - run) * (n // run % 2) for n in range(width)]
            pairs = [rows[n : n + 2] for n in range(0, len(rows), 2)]
            others = [pick + run for pick in picks]
            rows = [
                self.kernel.merged([self.code.shuffle(pair, picks), self.code.shuffle(pair, others)]) for pair in pairs
            ]
            run *= 2
        return rows[0]
