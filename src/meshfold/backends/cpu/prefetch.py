"""Asks for what is needed next, a line or two in each turn of an innermost loop.

Hardware follows long runs by itself. It cannot foresee a product's jumps: to the tile's results, to the next
rows of the broadcast operand, and to the next packed block. And it idles while a block is worked on in the cache.
"""

from xdsl.ir import Operation

from meshfold.backends.cpu import memory
from meshfold.backends.cpu.blocks import Position
from meshfold.backends.cpu.code import I8, POINTER, index
from meshfold.backends.cpu.groups import Group, Share
from meshfold.backends.cpu.views import Storage
from meshfold.ir import flow, tile
from meshfold.ir.flow import Program
from meshfold.lowering.vectorize import operands_of
from meshfold.plan.tiling import ceil_div

_SECOND_CACHE = 2


def _is_far(storage: Storage) -> bool:
    """Whether the tensors are too large for the second cache."""
    nbytes = sum(tensor.dtype.nbytes(tensor.size) for tensor in storage.nest.problem.tensors.values())
    return nbytes > storage.machine.processor.caches[:2][-1].size


def between_passes(program: Program, storage: Storage) -> dict[Operation, list[tuple[str, Share]]]:
    """Where a block takes several passes, each asks for a share of the next block of some accesses."""
    nest, found = storage.nest, dict[Operation, list[tuple[str, Share]]]()
    waves = [loop.axis for loop in nest.waves() if nest.cuts[loop].trips > 1]
    if not waves or not _is_far(storage) or any(tile.find(program, tile.DotOp)):
        return found
    for name, form in storage.formats.items():
        if form.access and waves[-1] in form.axes and not form.bypasses_caches:
            passes = [op for op in tile.find(program, flow.ComputeOp) if form.axes <= {e.axis for e in op.span.data}]
            for number, op in enumerate(passes if passes[1:] else ()):
                found.setdefault(op, []).append((name, Share(waves[-1], storage.block(waves[-1]), number, len(passes))))
    return found


class Prefetcher:
    def __init__(self, group: Group, storage: Storage, depth: int) -> None:
        """`depth` is the steps in one turn of the innermost loop."""
        self.group, self.block, self.code = group, group.block, group.code
        self.sweep = sweep = storage.vectors.sweeps[group.op]
        caches = storage.machine.processor.caches
        self.height, vectors = storage.register_tile(sweep.rows, sweep.lanes)
        self.columns, self.line = vectors * storage.machine.vector.lanes, caches[0].line_bytes
        near = caches[0].size
        is_far = _is_far(storage)
        target = group.target.format
        self.wants_results = target.walks(sweep.lanes) and (is_far if target.access else target.nbytes > near)
        self.slivers, self.streams = [], []
        assert group.op.contraction
        for name, side in zip(operands_of(group.op), group.op.contraction.operands, strict=True):
            view, follows = group.sources[side], name in storage.packed_once or storage.buffers[name].slots > 1
            pace = ceil_div(4 * depth * self.columns, ceil_div(storage.block(sweep.rows), self.height))
            if sweep.lanes in view.format.axes:
                if is_far and follows and pace <= self.line:
                    self.streams.append((self.code.variable(self.code.at(view.base, view.format.nbytes, I8)), pace))
            elif is_far and view.format.walks(sweep.summed[-1]) and (view.format.access or follows):
                self.slivers.append(view)

    def start_tile(self, start: Position, rows: int, columns: int) -> None:
        target = self.group.target
        step = self.line * 8 // target.format.dtype.bits
        for row in range(rows * self.wants_results):
            for column in (*range(0, columns - 1, step), columns - 1):
                cell = start.shifted(self.sweep.rows, row).shifted(self.sweep.lanes, column)
                self.code.prefetch(memory.address(self.block, target, cell))

    def turn(self, position: Position) -> None:
        """The tiles of one row share out the next sliver's rows between them."""
        code, sweep = self.code, self.sweep
        each = ceil_div(self.height, max(1, self.block.largest(sweep.lanes) // self.columns))
        for view in self.slivers:
            tile = code.udiv(position.counters[sweep.lanes], index(self.columns))
            first = code.add(position.counters[sweep.rows], code.urem(code.times(tile, each), index(self.height)))
            for row in range(self.height, self.height + each):
                ahead = position.at(sweep.rows, first).shifted(sweep.rows, row)
                code.prefetch(memory.address(self.block, view, ahead), _SECOND_CACHE)
        for cursor, pace in self.streams:
            code.prefetch(pointer := code.load(cursor, typ=POINTER), _SECOND_CACHE)
            code.store(code.at(pointer, pace, I8), cursor)
