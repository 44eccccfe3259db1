"""Asks for what is needed next, a line or two in each turn of an innermost loop.

Hardware follows long runs by itself. It cannot foresee a product's jumps: to the tile's results, to the next
rows of the broadcast operand, and to the next packed block. And it idles while a block is worked on in the cache.
"""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import Operation

from meshfold.backends.cpu import memory
from meshfold.backends.cpu.blocks import Position, Strip
from meshfold.backends.cpu.code import I8, I64, Value, index
from meshfold.backends.cpu.groups import Group, Share
from meshfold.backends.cpu.memory import BlockInMemory
from meshfold.backends.cpu.views import Storage
from meshfold.dtypes import f32
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import var
from meshfold.ir.flow import Program
from meshfold.lowering.vectorize import UNROLLED, operands_of
from meshfold.plan.tiling import ceil_div
from meshfold.support.slabs import ALIGNMENT

_SECOND_CACHE = 2
"""As a prefetch's locality."""
_MOST_LINES_A_TURN = 2
_BYTES_AHEAD = 1024
"""In each panel. With several panels under way, that covers the memory's latency."""


def between_passes(program: Program, storage: Storage) -> dict[Operation, list[tuple[str, Share]]]:
    """Where a block takes several passes, each asks for a share of the next block of some accesses."""
    nest, found = storage.nest, dict[Operation, list[tuple[str, Share]]]()
    waves = [loop.axis for loop in nest.waves() if nest.cuts[loop].trips > 1]
    if not waves or not storage.is_far or any(tile.find(program, tile.DotOp)):
        return found
    axis, groups = waves[-1], list(tile.find(program, flow.ComputeOp))
    for name, form in storage.formats.items():
        if not form.access or axis not in form.axes or form.bypasses_caches:
            continue
        passes = [op for op in groups if form.axes <= {extent.axis for extent in op.span.data}]
        if len(passes) > 1:
            for number, op in enumerate(passes):
                found.setdefault(op, []).append((name, Share(axis, storage.block(axis), number, len(passes))))
    return found


class _Stream(NamedTuple):
    """The next block of a streamed operand, as rows of `length` bytes that lie `pitch` apart."""

    start: Value
    length: int
    pitch: int
    cursor: Value


class Prefetcher:
    """For one product."""

    def __init__(
        self, group: Group, storage: Storage, tensors: Callable[[str], BlockInMemory], widener: Group | None
    ) -> None:
        """`tensors` gives an access's view of its tensor. `widener` makes an operand in registers."""
        assert group.op.contraction
        self.group, self.block, self.code, self.storage = group, group.block, group.code, storage
        self.sweep = sweep = storage.vectors.sweeps[group.op]
        self.height, vectors = storage.register_tile(sweep.rows, sweep.lanes)
        self.columns = vectors * storage.machine.vector.lanes
        rows_of_tiles = ceil_div(storage.block(sweep.rows), self.height)
        self.pace = ceil_div(f32.nbytes(UNROLLED * self.columns), rows_of_tiles)
        """The bytes a turn at which a stream ends with the product."""
        target, is_far = group.target.format, storage.is_far and not sweep.sums_lanes
        is_target_far = is_far if target.access else target.nbytes > storage.machine.processor.caches[0].size
        self.wants_results = target.walks(sweep.lanes) and is_target_far
        self.slivers: list[BlockInMemory] = []
        """The broadcast operands, of which a row of tiles reads a few rows."""
        self.streams: list[_Stream] = []
        self.panels: list[BlockInMemory] = []
        """Those that are read just once, straight from memory."""
        if storage.vectors.has_few_rows(sweep):
            sources = [*group.sources.values(), *(widener.sources.values() if widener else ())]
            self.panels = [view for view in sources if view.format.access and view.format.panel]
        # A weight is far even if it is small, as all the others are read before it is again.
        has_weight = not storage.vectors.panels.keys().isdisjoint(operands_of(group.op))
        if not self.panels and (is_far or has_weight):
            for name, side in zip(operands_of(group.op), group.op.contraction.operands, strict=True):
                self._watch(name, group.sources[side], tensors)

    def _watch(self, name: str, view: BlockInMemory, tensors: Callable[[str], BlockInMemory]) -> None:
        """Notes an operand among the slivers or the streams, if where it will be needed next is known."""
        storage, form = self.storage, view.format
        is_kept = name in storage.packed_once or storage.buffers[name].slots > 1
        if self.sweep.lanes not in form.axes:
            if form.walks(self.sweep.summed[-1]) and (form.access or is_kept):
                self.slivers.append(view)
        elif is_kept:  # The next block lies straight after this one.
            self._follow(self.code.at(view.base, form.nbytes, I8), length=1, pitch=1)
        elif storage.packs.get(name) == "always" or name in storage.vectors.panels:
            self._follow_tensor(name, tensors(name))

    def _follow(self, start: Value, length: int, pitch: int) -> None:
        if self.pace <= _MOST_LINES_A_TURN * ALIGNMENT:
            self.streams.append(_Stream(start, length, pitch, self.code.variable(index(0))))

    def _follow_tensor(self, name: str, view: BlockInMemory) -> None:
        """The block that will be packed next, if it is a plain window."""
        storage, form = self.storage, view.format
        moving = [loop.axis for loop in storage.loops_of(name) if storage.nest.cuts[loop].trips > 1]
        others = [axis for axis in form.axes - {form.run} if storage.block(axis) > 1]
        if not moving or len(others) != 1 or form.run == UNIT:
            return
        if form.panel and form.stride(others[0]):
            length, pitch = storage.block(others[0]) * form.panel, storage.nest.problem.extents[others[0]] * form.panel
        elif form.offset.is_affine:
            length, pitch = storage.block(form.run), form.offset.coefficient(others[0])
        else:
            return
        start = memory.address(self.block, view, Position().shifted(moving[-1], storage.block(moving[-1])))
        self._follow(start, form.dtype.nbytes(length), form.dtype.nbytes(pitch))

    def start_tile(self, start: Position, rows: int, columns: int) -> None:
        """Asks for the lines that its results will go to. A row's end may reach into one more."""
        block, target, sweep = self.block, self.group.target, self.sweep
        for row in range(rows) if self.wants_results else ():
            first = start.shifted(sweep.rows, row)
            memory.prefetch(block, target, Strip(first, sweep.lanes, columns, 0))
            self.code.prefetch(memory.address(block, target, first.shifted(sweep.lanes, columns - 1)))

    def turn(self, position: Position, columns: int) -> None:
        for view in self.panels:
            self._ahead_in_panels(view, position, columns)
        for view in self.slivers:
            self._next_sliver(view, position)
        for stream in self.streams:
            self._advance(stream)

    def _next_sliver(self, view: BlockInMemory, position: Position) -> None:
        """The tiles of one row share out its rows between them."""
        code, sweep = self.code, self.sweep
        share = ceil_div(self.height, max(1, self.block.largest(sweep.lanes) // self.columns))
        number = code.udiv(position.counters[sweep.lanes], index(self.columns))
        first = code.add(position.counters[sweep.rows], code.urem(code.times(number, share), index(self.height)))
        for row in range(self.height, self.height + share):
            ahead = position.at(sweep.rows, first).shifted(sweep.rows, row)
            code.prefetch(memory.address(self.block, view, ahead), _SECOND_CACHE)

    def _advance(self, stream: _Stream) -> None:
        code = self.code
        done = code.load(stream.cursor, typ=I64)
        code.store(code.plus(done, self.pace), stream.cursor)
        gaps = code.times(code.udiv(done, index(stream.length)), stream.pitch - stream.length)
        for line in range(0, self.pace, ALIGNMENT):
            code.prefetch(code.at(stream.start, code.plus(code.add(done, gaps), line), I8), _SECOND_CACHE)

    def _ahead_in_panels(self, view: BlockInMemory, position: Position, columns: int) -> None:
        """Near the end of a tile's panels, it goes on to the start of the next tile's."""
        code, form, depth = self.code, view.format, self.sweep.summed[-1]
        which_panel = (var(form.run) // form.panel).call
        panel_bytes = form.dtype.nbytes(dict(form.offset.terms).get(which_panel or "", form.panel))
        steps, panels = self.storage.nest.problem.extents.get(depth, 1), ceil_div(columns, form.panel)
        distance = min(_BYTES_AHEAD, panel_bytes)
        ahead = index(distance)
        if self.storage.block(depth) == steps and len(self.sweep.summed) == 1:
            is_near_end = code.compare(position.counters[depth], ">=", steps - distance * steps // panel_bytes)
            ahead = code.select(is_near_end, index(distance + (panels - 1) * panel_bytes), ahead)
        for first in range(0, columns, form.panel):
            here = memory.address(self.block, view, position.shifted(self.sweep.lanes, first))
            for line in range(0, ceil_div(UNROLLED * panel_bytes, steps), ALIGNMENT):
                code.prefetch(code.at(here, code.plus(ahead, line), I8))
