"""A mover's reads and writes of tensors, as each one's walk says. `support/meshfold_runs.h` has what they call."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from meshfold.backends.code import CCode
from meshfold.backends.coverage import checked_indices
from meshfold.backends.metalium.engine import source_line
from meshfold.backends.metalium.resources import (
    EDGE,
    first_lane,
    slot_bytes,
    tile_bytes,
    tile_count,
    tile_index,
    tile_side,
    type_in_cpp,
)
from meshfold.backends.metalium.scalars import value_type
from meshfold.backends.metalium.tensors import Tensors
from meshfold.backends.names import plain
from meshfold.dtypes import BlockFloat, boolean, i64
from meshfold.ir import flow
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, TRUE, Expr, all_of, ceil_div, expr, minimum
from meshfold.ir.flow import Buffer
from meshfold.ir.lengths import Size
from meshfold.ir.ranges import simplify
from meshfold.ir.storage import ROWS, flat_offset
from meshfold.ir.walks import LINE, Band, RunWalk, Strip, TileWalk, band_of


class _Stretch(NamedTuple):
    """The lanes of one axis that are moved."""

    origin: Expr
    size: Expr


def write_transfer(op: flow.TensorTransferOp, tensors: Tensors, address: str) -> None:
    """`address` is the slot's."""
    assert op.how
    walk = op.how.data
    with tensors.code.block():
        tensors.code.line(f"const uint32_t block = {address};")
        if isinstance(walk, TileWalk):
            _ByTiles(op, tensors).write(walk)
        elif walk.bands:
            _ByBands(op, tensors).write(walk, walk.bands)
        else:
            _ByRuns(op, tensors).write(walk)


class _Transfer:
    """What the three walks share. The slot is the near end, and the tensor the far one."""

    def __init__(self, op: flow.TensorTransferOp, tensors: Tensors) -> None:
        self.op, self.access, self.is_read = op, op.access.data, isinstance(op, flow.ReadOp)
        self.tensors, self.code, self.resources = tensors, tensors.code, tensors.resources
        self.problem = tensors.writer.problem
        self.buffer, self.home = self.resources.buffers[op.slot.data.buffer], self.resources.homes[self.access.tensor]
        copies_a_table = self.buffer.name in tensors.writer.held_tables
        self.unproved = [] if copies_a_table else self.problem.transfers.unproved_bounds(self.access)
        """The indices that must be checked as the kernel runs, each with its dimension's size."""

    def _named_spans(self) -> dict[str, _Stretch]:
        return {
            axis: _Stretch(self.code.let(f"{axis}.first", origin), self.code.let(f"{axis}.count", size))
            for axis, origin, size in self.op.span.data
        }

    def _near(self, offset: Expr) -> str:
        return "block" if offset == FALSE else f"block + {self.code.text(offset)}"

    def _in_slot(self, within: Mapping[str, Expr], lane: Expr) -> str:
        """An `InSlot`, for this lane of the row that is `within` the block."""
        buffer, (rows, columns) = self.buffer, self.buffer.layout[-2:]
        if buffer.format == ROWS:
            number = flat_offset([within[axis] for axis in buffer.layout[:-1]], buffer.shape[:-1])
            start, row = number * buffer.dtype.nbytes(buffer.shape[-1]), expr(0)
        else:
            first_tile = tile_index(buffer, {**within, rows: within[rows] // EDGE, columns: expr(0)})
            start, row = first_tile * tile_bytes(buffer.dtype), within[rows]
        return f"{{{self._near(start)}, {self.code.text(row)}, int32_t({self.code.text(lane)})}}"

    def _fill(self, near: str, size: int) -> str:
        return f"{self.tensors.staging()}.fill({near}, {size}, {_pattern(self.buffer, self.access.fill):#x});"

    def _against_whole_tensor(self, *offsets: Expr) -> list[tuple[Expr, Size]]:
        elements = math.prod(self.home.stored.sizes)
        return [(offset, elements) for offset in offsets]

    @contextmanager
    def _checked(self, checks: Iterable[tuple[Expr, Size]]) -> Iterator[None]:
        """What is outside its tensor is skipped, and the host is told."""
        tests = []
        for number, (index, size) in enumerate(dict.fromkeys(checks)):
            named = index if index.is_affine else self.code.let(f"checked.{number}", index)
            tests += [named >= 0, named < size]
        complaint = self._complaint(f"an index into {self.home.name} is outside it") if tests else ""
        with self.code.when(all_of(tests), otherwise=complaint):
            yield

    def _complaint(self, text: str) -> str:
        resources, complaint = self.resources, plain(f"{source_line(self.op)}: {text}")
        if complaint not in resources.complaints:
            resources.complaints.append(complaint)
        arguments = resources.first_length + len(self.problem.kernel.dims)
        return f"{self.tensors.staging()}.complain({arguments}, {resources.complaints.index(complaint)});"


class _ByTiles(_Transfer):
    """Whole tiles: one at a time, or as many as are adjacent at both ends."""

    @property
    def _converts(self) -> bool:
        return self.buffer.dtype is not self.home.stored.dtype

    def write(self, walk: TileWalk) -> None:
        code, buffer, name = self.code, self.buffer, self.home.name
        if self._converts:
            kind = f"Pieces<{self.tensors.element_type(name)}, {type_in_cpp(buffer.dtype)}>"
            code.line(f"{kind} pieces({self.tensors.staging()}, {self.tensors.elements(name)}.alignment);")
        span, counts = list[flow.Extent](), dict[str, Expr]()
        for axis, origin, size in self.op.span.data:
            side = tile_side(buffer, axis)
            span.append(flow.Extent(axis, code.let(f"{axis}.first", origin // side) * side, size))
            counts[axis] = code.let(f"{axis}.count", tile_count(buffer, axis, self.op.span.data))
        together = dict(zip(buffer.layout[-2:], walk.together, strict=True))
        with code.loops("at", {axis: counts[axis] for axis in buffer.axes}, together) as at:
            lanes = first_lane(buffer, tuple(span), at)
            near = self._near(tile_index(buffer, at) * tile_bytes(buffer.dtype))
            valid = self.access.valid.substitute(lanes)
            filling = self._fill(near, tile_bytes(buffer.dtype)) if self.is_read and valid != TRUE else ""
            with (
                code.when(valid, otherwise=filling),
                self._checked((index.substitute(lanes), size) for index, size in self.unproved),
            ):
                far = f"{self.tensors.pages(name)}.get_noc_addr({code.text(self._page(walk).substitute(lanes))})"
                if walk.together == (1, 1):
                    code.line(self._move_tile(far, near))
                else:
                    code.line(self._move_tiles(far, near, self._tiles_from(at, counts, together)))
        if self._converts and self.is_read:
            code.line("pieces.land();")

    def _page(self, walk: TileWalk) -> Expr:
        _, rows, columns = self.home.stored.matrices_in_call
        return (walk.matrix * ceil_div(rows, EDGE) + walk.row // EDGE) * ceil_div(columns, EDGE) + walk.column // EDGE

    def _tiles_from(self, at: Mapping[str, Expr], counts: Mapping[str, Expr], together: Mapping[str, int]) -> Expr:
        """From one tile to the last of its piece that is in the span. Rows go together only if whole."""
        rows, columns = (
            minimum(most, counts[axis] - at[axis]) if axis in at else expr(1) for axis, most in together.items()
        )
        return (rows - 1) * together[self.buffer.layout[-1]] + columns

    def _move_tiles(self, far: str, near: str, count: Expr) -> str:
        size = self.code.text(count * tile_bytes(self.buffer.dtype))
        return f"noc_async_read({far}, {near}, {size});" if self.is_read else f"noc_async_write({near}, {far}, {size});"

    def _move_tile(self, far: str, near: str) -> str:
        size = tile_bytes(self.buffer.dtype)
        if self._converts and self.is_read:
            return f"pieces.read({far}, 1, {near}, TILE_LANES);"
        if self._converts:
            return f"pieces.write({near}, {far}, TILE_LANES);"
        if self.is_read:
            return f"noc_async_read<{size}>({far}, {near}, {size});"
        return f"noc_async_write<{size}>({near}, {far}, {size});"


class _Run(NamedTuple):
    at: Mapping[str, Expr]
    """Its position along all axes but that of the columns."""
    near: str
    """Its place in the slot."""
    lane: Expr
    length: Expr
    offset: Expr


class _ByRuns(_Transfer):
    """Row by row, in runs of evenly spaced elements."""

    def write(self, walk: RunWalk) -> None:
        code, buffer = self.code, self.buffer
        kind = f"{type_in_cpp(buffer.dtype)}, Format::{buffer.format.upper()}"
        code.line(f"auto runs = runs_of<{kind}>({self.tensors.elements(self.home.name)}, {self.tensors.staging()});")
        # Padding that passes for a truth could come to share an exponent with the real ones.
        if self.is_read and (self.access.valid != TRUE or self.home.dtype is boolean):
            code.line(self._fill("block", slot_bytes(buffer)))
        spans = {UNIT: _Stretch(expr(0), expr(1)), **self._named_spans()}
        # Repeating takes a second pass over the runs, which defines the same names.
        with code.block() if walk.repeat > 1 else nullcontext(), self._each_run(walk, spans) as run:
            elements = walk.elements(run.lane, run.length)
            with self._checked(self._checks(walk, run)):
                arguments = f"{run.near}, {code.text(elements)}, {code.text(run.offset)}, {walk.step}"
                code.line(f"runs.{self._verb()}({arguments});")
        if self.is_read:
            code.line("runs.pieces.land();")
            if walk.repeat > 1:
                with code.block(), self._each_run(walk, spans) as run:
                    arguments = f"{run.near}, {code.text(run.length)}, {code.text(run.lane % walk.repeat)}"
                    code.line(f"runs.repeat<{walk.repeat}>({arguments});")
        elif buffer.dtype is i64:
            complaint = self._complaint(f"a value stored to {self.home.name} needs more than the device's 32 bits")
            code.line(f"if (runs.pieces.has_overflowed) {complaint}")

    @contextmanager
    def _each_run(self, walk: RunWalk, spans: Mapping[str, _Stretch]) -> Iterator[_Run]:
        code, (*outer, columns) = self.code, self.buffer.layout
        across = spans[columns]
        with (
            code.loops("at", {axis: spans[axis].size for axis in outer}) as within,
            _each_line(code, walk, across, LINE) as line,
        ):
            at = {axis: spans[axis].origin + within[axis] for axis in outer if axis != UNIT}
            lane, count, offset, valid = (each.substitute(at) for each in walk.run(line, *across))
            with code.when(valid & (across.size > 0)):
                count = code.let("run.count", simplify(count, code.extents))
                with code.when(count > 0):
                    lane, offset = code.let("run.lane", simplify(lane, code.extents)), code.let("run.offset", offset)
                    yield _Run(at, self._in_slot(within, lane - across.origin), lane, count, offset)

    def _verb(self) -> str:
        if self.access.combine:
            return f"combine<scalar::{self.access.combine}<{value_type(self.buffer.dtype)}>>"
        return "read" if self.is_read else "write"

    def _checks(self, walk: RunWalk, run: _Run) -> Iterator[tuple[Expr, Size]]:
        """At both ends: each index that is looked up against its dimension, and any other against the whole tensor."""
        if not self.unproved:
            return
        for check in checked_indices(self.problem, self.access):
            for end in (run.lane, run.lane + run.length - 1):
                yield check.position.substitute({**run.at, self.buffer.layout[-1]: end}), check.size
        last = run.offset + (walk.elements(run.lane, run.length) - 1) * walk.step
        yield from self._against_whole_tensor(run.offset, last)


class _ByBands(_Transfer):
    """A run in each of several evenly spaced rows at once. Those are strips of a tile if the walk has any."""

    def write(self, walk: RunWalk, bands: RunWalk) -> None:
        code, (*outer, rows, columns) = self.code, self.buffer.layout
        staging = self.tensors.staging()
        self._declare(bands.step, walk.strip, staging)
        is_filled = self.is_read and self.access.valid != TRUE
        if is_filled:
            code.line(f"{staging}.set_pattern({_pattern(self.buffer, self.access.fill):#x});")
        spans = self._named_spans()
        down, across = _Stretch(*walk.banded(*spans[rows])), spans[columns]
        with (
            code.loops("at", {axis: spans[axis].size for axis in outer}) as within,
            _each_line(code, bands, down, bands.counter) as number,
            _each_line(code, walk, across, walk.counter) as line,
        ):
            at = {axis: spans[axis].origin + within[axis] for axis in outer}
            run = walk.run(line, *across)
            count = code.let("run.count", simplify(run.length, code.extents))
            with code.when((spans[rows].size > 0) & (count > 0)):
                band = self._named(band_of(walk, number, line, down, across), at)

                def some_rows(first: Expr, many: Expr) -> str:
                    near = self._place(within, band.row + first, run.lane - across.origin, walk.strip)
                    return f"{near}, {code.text(many)}, {code.text(count)}"

                last = band.offset + (band.taken - 1) * bands.step + count - 1
                checks = self._against_whole_tensor(band.offset, last) if self.unproved else []
                with code.when(band.taken > 0), self._checked(checks):
                    verb = "read" if self.is_read else "write"
                    code.line(f"bands.{verb}({some_rows(band.skipped, band.taken)}, {code.text(band.offset)});")
                if is_filled:
                    end = band.skipped + band.taken
                    code.line(f"bands.fill({some_rows(FALSE, band.skipped)}, {staging});")
                    code.line(f"bands.fill({some_rows(end, band.rows - end)}, {staging});")
        if walk.strip and self.is_read:
            code.line("bands.pieces.land();")

    def _declare(self, pitch: int, strip: Strip | None, staging: str) -> None:
        tensor, width = self.tensors.elements(self.home.name), self.buffer.shape[-1]
        if not strip:
            self.code.line(f"const auto bands = bands_of<{pitch}, {width}>({tensor});")
            return
        self.tensors.writer.includes.append("meshfold_strips.h")
        _, _, columns = self.home.stored.matrices
        sizes = f"{columns}, {pitch}, {ceil_div(width, EDGE)}, {strip.piece}"
        self.code.line(f"auto bands = strips_of<{sizes}>({tensor}, {staging});")

    def _named(self, band: Band, at: Mapping[str, Expr]) -> Band:
        code = self.code
        return Band._make(
            code.let(f"band.{name}", simplify(part.substitute(at), code.extents))
            for name, part in band._asdict().items()
        )

    def _place(self, within: Mapping[str, Expr], row: Expr, lane: Expr, strip: Strip | None) -> str:
        """In the slot. `row` counts strips, if there are any."""
        buffer = self.buffer
        if strip:
            return self._in_slot({**within, buffer.layout[-2]: row * strip.rows}, lane)
        return self._near(flat_offset([*within.values(), row, lane], buffer.shape) * buffer.dtype.nbytes(1))


@contextmanager
def _each_line(code: CCode, walk: RunWalk, stretch: _Stretch, counter: str) -> Iterator[Expr]:
    """Loops over the lines of a walk that a stretch of lanes touches, and gives each one's number."""
    first, count = (simplify(part, code.extents) for part in walk.lines(*stretch))
    with code.loop(counter, count) as passed:
        yield first + passed


def _pattern(buffer: Buffer, fill: float) -> int:
    """Eight bytes of lanes that hold `fill`. In a block float that is zero."""
    if isinstance(buffer.dtype, BlockFloat) or buffer.dtype is boolean:
        return 0
    with np.errstate(over="ignore"):
        lane = buffer.dtype.encode(np.asarray(fill)).tobytes()
    return int.from_bytes(lane * (8 // len(lane)), "little")
