"""Element-wise work on a block: compute groups and masks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from xdsl.ir import SSAValue

from meshfold.backends.cpu import functions, memory
from meshfold.backends.cpu.blocks import Block, Position, Strip
from meshfold.backends.cpu.code import I64, Value, index
from meshfold.backends.cpu.memory import BlockInMemory
from meshfold.backends.cpu.numbers import number, rounded
from meshfold.dtypes import boolean
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, TRUE
from meshfold.ir.flow import Slot
from meshfold.plan.tiling import ceil_div
from meshfold.support.slabs import ALIGNMENT

Views = Callable[[Slot], BlockInMemory]

_INTERLEAVED = 4
"""Vectors that go through a chain of operations together, which hides each one's latency."""


class Share(NamedTuple):
    """Of the block that is `ahead` elements along `axis`, one of so many equal `parts` of each row."""

    axis: str
    ahead: int
    number: int
    parts: int


class Group:
    """A compute group, with the place of each of its slots."""

    def __init__(self, op: flow.ComputeOp, block: Block, views: Views, coming: Sequence[tuple[str, Share]]) -> None:
        views = cache(views)
        self.coming = [(views(Slot(name)), share) for name, share in coming]
        self.op, self.block, self.code = op, block, block.code
        self.target = views(op.pack.slot.data)
        self.sources: dict[SSAValue, BlockInMemory] = {
            step.result: views(step.slot.data) for step in tile.find(op, flow.UnpackOp)
        }

    def prefetch(self, start: Position, axis: str, count: int) -> None:
        """Called for each piece of a row, and keeps pace with them."""
        for view, share in self.coming:
            if view.format.walks(axis) and count * view.format.dtype.bits >= 8 * ALIGNMENT:
                skipped = self.code.times(self.block.sizes[axis].value, share.number)
                place = self.code.udiv(self.code.add(start.counters[axis], skipped), index(share.parts))
                ahead = start.at(axis, place).shifted(share.axis, share.ahead)
                memory.prefetch(self.block, view, Strip(ahead, axis, ceil_div(count, share.parts), 0))

    def finish(self, rows: Sequence[Strip], axis: str = "", contracted: Sequence[Value] = ()) -> None:
        """Computes and stores strips, given their product or reduction. They may follow each other along `axis`."""
        code, block, adding = self.code, self.block, self.op.pack.accumulate.data
        known: dict[SSAValue, list[Value]] = {}
        if self.op.contraction:
            total = self.op.contraction.result
            known[total] = [rounded(code, value, tile.dtype_of(total)) for value in contracted]
        results = self.values(self.op.pack.value, rows, axis, known)
        dtype = tile.dtype_of(self.op.pack.value)

        def store(add: bool) -> None:
            for strip, value in zip(rows, results, strict=True):
                if add:
                    value = functions.apply(code, "add", [value, memory.load(block, self.target, strip)], dtype)
                memory.store(block, self.target, strip, value, is_rounded=not add and dtype is self.target.dtype)

        if adding in (TRUE, FALSE):
            store(add=adding == TRUE)
            return
        with code.if_else(block.scalars.test(adding)) as (later, first):
            with later:
                store(add=True)
            with first:
                store(add=False)

    def values(
        self, value: SSAValue, rows: Sequence[Strip], axis: str, known: dict[SSAValue, list[Value]]
    ) -> list[Value]:
        if value in known:
            return known[value]
        op, dtype = value.owner, tile.dtype_of(value)
        if isinstance(op, flow.UnpackOp):
            return memory.load_rows(self.block, self.sources[value], rows, axis)
        if isinstance(op, tile.ConstantOp):
            return [number(op.value.data, dtype, row.width) for row in rows]
        if isinstance(op, tile.IndexOp):
            positions = (self.block.lanes_of(row) for row in rows)
            results = [(each.test if dtype is boolean else each.lanes)(op.index.data) for each in positions]
        else:
            assert isinstance(op, tile.MapOp)
            arguments = zip(*(self.values(each, rows, axis, known) for each in op.arguments), strict=True)
            results = [functions.apply(self.code, op.function.data, each, dtype) for each in arguments]
        return [rounded(self.code, result, dtype) for result in results]


def compute(group: Group, lanes: int) -> None:
    code, target = group.code, group.target
    if not target.format.bypasses_caches:
        _compute(group, lanes)
        return
    corner = code.ptrtoint(memory.address(group.block, target, Position()), I64)
    is_aligned = code.compare(code.urem(corner, index(target.format.bypasses_caches)), "==", 0)
    with code.if_else(is_aligned) as (aligned, unaligned):
        with aligned:
            _compute(group, lanes)
        with unaligned:
            group.target = target._replace(format=replace(target.format, bypasses_caches=0))
            _compute(group, lanes)


def _compute(group: Group, lanes: int) -> None:
    is_plain = all(tile.dtype_of(value).is_float for step in group.op.body.ops for value in step.results)
    for rows, axis in cover(group.block, group.target, list(group.sources.values()), lanes, is_plain):
        group.prefetch(rows[0].start, rows[0].axis, rows[0].count)
        if not group.coming:
            for view in dict.fromkeys([group.target, *group.sources.values()]):
                memory.prefetch_rows(group.block, view, rows[0])
        group.finish(rows, axis)


def mask(op: flow.MaskOp, block: Block, target: BlockInMemory, lanes: int) -> None:
    for (strip,), _ in cover(block, target, [], lanes, is_plain=False):
        keep = block.lanes_of(strip).test(op.keep.data)
        value = block.code.select(keep, memory.load(block, target, strip), number(op.fill.data, target.dtype, lanes))
        memory.store(block, target, strip, value, is_rounded=True)


def cover(
    block: Block, target: BlockInMemory, sources: Sequence[BlockInMemory], lanes: int, is_plain: bool
) -> Iterator[tuple[list[Strip], str]]:
    """Loops over a block in the target's order. Yields strips, and the axis along which they follow each other."""
    forms = [view.format for view in (target, *sources)]

    def stride_of(axis: str) -> int:
        """In the first view that has it."""
        return next((abs(form.stride(axis) or 0) for form in forms if axis in form.axes), 0)

    long = sorted((axis for axis in block.sizes if block.largest(axis) > 1), key=stride_of, reverse=True)
    run = next((form.run for form in forms if form.run in long), long[-1] if long else UNIT)
    outer = [axis for axis in long if axis != run]
    crossing = [form.run for form in forms if run in form.axes and not form.walks(run) and form.run in outer]
    is_regular = all(not form.is_masked and (form.walks(run) or run not in form.axes) for form in forms)
    if crossing:
        # Some view runs another way, so it is read in squares, which are transposed.
        down = crossing[0]
        with block.each([axis for axis in outer if axis != down], Position()) as corner:
            for column, count in block.pieces(run, corner, lanes):
                for start, height in block.pieces(down, column, lanes):
                    yield [Strip(start.shifted(down, n), run, count, lanes) for n in range(height)], down
    elif is_regular:
        wide = math.gcd(lanes * (_INTERLEAVED if is_plain else 1), *(form.panel for form in forms if form.run == run))
        with block.each(outer, Position()) as row:
            for start, count in block.pieces(run, row, wide, lanes):
                yield [Strip(start, run, count, max(count, lanes))], UNIT
    else:
        # What each lane's index and mask need of `run` alone is then computed outside the other loops.
        for column, count in block.pieces(run, Position(), lanes):
            with block.each(outer, column) as start:
                yield [Strip(start, run, count, lanes)], UNIT
