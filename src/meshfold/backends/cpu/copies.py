"""Transfers: the copies that pack a block from its tensor, and that write one back."""

from functools import reduce
from typing import NamedTuple

from meshfold.backends.cpu import memory
from meshfold.backends.cpu.blocks import Block, Position, Strip, strips
from meshfold.backends.cpu.code import I32, constant, index, vector
from meshfold.backends.cpu.groups import cover
from meshfold.backends.cpu.memory import BlockInMemory
from meshfold.backends.cpu.numbers import STORED, encode
from meshfold.backends.cpu.views import Format, Words
from meshfold.dtypes import i32
from meshfold.ir.access import UNIT
from meshfold.ir.periods import periods

_STRIPS_TOGETHER, _PIECES_AHEAD = 2, 2


class Period(NamedTuple):
    """Every `length` steps along `axis`, the same lanes are read again, `leap` elements further on."""

    axis: str
    length: int
    leap: int


def copy(block: Block, source: BlockInMemory, target: BlockInMemory, lanes: int) -> None:
    if target.format.words:
        _copy_in_words(block, source, target, lanes, target.format.words)
    elif period := _period_to_use(block, source.format, target.format.run):
        _copy_periodic(block, source, target, lanes, period)
    else:
        _copy_in_strips(block, source, target, lanes)


def _period_to_use(block: Block, form: Format, run: str) -> Period | None:
    """For a tensor whose strips along `run` need masks or gathers: the period that repeats most often."""
    is_awkward = form.is_masked if form.walks(run) else form.run == UNIT and run in form.axes
    if not form.access or not is_awkward:
        return None
    if any(size.varies for size in block.sizes.values()):
        return None  # Masked lanes could leap past the end of a short tensor.
    found = [each for axis in block.sizes if axis != run for each in _periods(form, axis, block.largest(axis))]
    return max(found, key=lambda each: block.largest(each.axis) / each.length, default=None)


def _copy_in_strips(block: Block, source: BlockInMemory, target: BlockInMemory, lanes: int) -> None:
    for rows, axis in cover(block, target, [source], lanes, source.dtype.is_float):
        memory.prefetch_rows(block, source if source.format.access else target, rows[0])
        for strip, value in zip(rows, memory.load_rows(block, source, rows, axis), strict=True):
            memory.store(block, target, strip, value, is_rounded=True)


def _copy_in_words(block: Block, source: BlockInMemory, target: BlockInMemory, lanes: int, words: Words) -> None:
    code, run, (axis, terms, held) = block.code, target.format.run, words
    together = lanes if source.format.walks(axis) else terms  # A square is transposed in registers.
    with block.each([name for name in block.sizes if name not in (run, axis)], Position()) as corner:
        for line, depth in block.pieces(axis, corner, together):
            for start, count in block.pieces(run, line, lanes):
                rows = [Strip(start.shifted(axis, n), run, count, lanes) for n in range(depth)]
                memory.prefetch_rows(block, source, rows[-1])
                stored = (encode(code, value, held) for value in memory.load_rows(block, source, rows, axis))
                bits = [code.zext(value, vector(I32, lanes)) for value in stored]
                for first in range(0, depth, terms):
                    parts = (code.shl(bits[first + n], constant(bits[0].type, n * held.bits)) for n in range(terms))
                    memory.store(block, target._replace(dtype=i32), rows[first], reduce(code.or_, parts))


def _copy_periodic(block: Block, source: BlockInMemory, target: BlockInMemory, lanes: int, period: Period) -> None:
    """Masks and scattered offsets cost more than the loads, so each is worked out once for all its repeats."""
    code, run, (axis, length, leap) = block.code, target.format.run, period
    outer = [name for name in block.sizes if name not in (run, axis)]
    with block.each(outer, Position()) as corner:
        for column, count in block.pieces(run, corner, _STRIPS_TOGETHER * lanes):
            size = block.sizes[axis].value
            with code.loop(1 if length == 1 else code.intrinsic("smin", size, index(length)), "phase") as phase:
                row = strips(column.at(axis, phase), run, count, lanes)
                ahead = memory.address(block, source, row[0].start.shifted(run, _PIECES_AHEAD * count))
                readers = [memory.reader(block, source, strip) for strip in row]
                repeats = code.udiv(code.sub(code.plus(size, length - 1), phase), index(length))
                with code.loop(repeats, axis) as repeat:
                    start = column.at(axis, code.add(phase, code.times(repeat, length)))
                    code.prefetch(code.at(ahead, code.times(repeat, leap), STORED[source.format.dtype]))
                    for read, strip in zip(readers, strips(start, run, count, lanes), strict=True):
                        memory.store(block, target, strip, read(code.times(repeat, leap)), is_rounded=True)


def _periods(form: Format, axis: str, size: int) -> list[Period]:
    """Masked lanes leap too, from the tensor's first element, and must stay within it."""
    found = (Period(axis, *period) for period in periods(form.offset, (form.valid, form.inside), axis))
    return [each for each in found if each.length < size and 0 <= (size - 1) // each.length * each.leap < form.elements]
