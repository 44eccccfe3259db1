"""Transfers: the copies that pack a block from its tensor, and that write one back."""

from typing import NamedTuple

from meshfold.backends.cpu import memory
from meshfold.backends.cpu.blocks import Block, Position, strips
from meshfold.backends.cpu.code import index
from meshfold.backends.cpu.groups import cover
from meshfold.backends.cpu.memory import View
from meshfold.backends.cpu.numbers import STORED
from meshfold.backends.cpu.views import Format
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Call, Expr, var

_STRIPS_TOGETHER, _PIECES_AHEAD = 2, 2


class Period(NamedTuple):
    """Every `length` steps along `axis`, the same lanes are read again, `leap` elements further on."""

    axis: str
    length: int
    leap: int


def copy(block: Block, source: View, target: View, lanes: int) -> None:
    form, run = source.format, target.format.run
    is_transposed = form.run != UNIT and not form.walks(run)
    if form.access and run in form.axes and (form.is_masked or not form.walks(run)) and not is_transposed:
        periods = [
            period for axis in block.sizes if axis != run for period in _periods(form, axis, block.largest(axis))
        ]
        if periods:
            _copy_periodic(block, source, target, lanes, max(periods, key=lambda p: block.largest(p.axis) / p.length))
            return
    for rows, axis in cover(block, target, [source], lanes, source.dtype.is_float):
        memory.prefetch_rows(block, source if form.access else target, rows[0])
        for strip, value in zip(rows, memory.load_rows(block, source, rows, axis), strict=True):
            memory.store(block, target, strip, value, is_rounded=True)


def _copy_periodic(block: Block, source: View, target: View, lanes: int, period: Period) -> None:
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
                with code.loop(code.udiv(code.sub(code.plus(size, length - 1), phase), index(length)), axis) as repeat:
                    start = column.at(axis, code.add(phase, code.times(repeat, length)))
                    code.prefetch(code.at(ahead, code.times(repeat, leap), STORED[source.format.dtype]))
                    for read, strip in zip(readers, strips(start, run, count, lanes), strict=True):
                        memory.store(block, target, strip, read(code.times(repeat, leap)), is_rounded=True)


def _periods(form: Format, axis: str, size: int) -> list[Period]:
    found = []
    for length in sorted({1, *_divisors(form.offset, axis)}):
        moved = {axis: var(axis) + length}
        leap, masks = form.offset.substitute(moved) - form.offset, (form.valid, form.inside)
        repeats = leap.is_const and all(mask.substitute(moved) == mask for mask in masks)
        # Masked lanes leap too, from the tensor's first element, and must stay within it.
        if repeats and length < size and 0 <= (size - 1) // length * leap.const < form.elements:
            found.append(Period(axis, length, leap.const))
    return found


def _divisors(value: Expr, axis: str) -> list[int]:
    calls = [atom for atom, _ in value.terms if isinstance(atom, Call) and axis in atom.args[0].variables]
    own = [call.args[1].const for call in calls if call.op in ("//", "%") and call.args[1].const > 0]
    return own + [found for call in calls for found in _divisors(call.args[0], axis)]
