"""Loads and stores of strips. They never touch a byte outside their tensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from meshfold.backends.cpu.blocks import Block, Position, Strip
from meshfold.backends.cpu.code import BIT, I32, POINTER, VOID, Value, constant, index, lanes, vector
from meshfold.backends.cpu.numbers import STORED, decode, encode, held, rounded
from meshfold.backends.cpu.views import Format
from meshfold.dtypes import DType
from meshfold.ir.expr import TRUE


class View(NamedTuple):
    base: Value
    format: Format
    dtype: DType
    """The type of its values, which may be stored wider."""
    fault: tuple[Value, int] | None = None
    """Where to report an index outside the tensor, and as what."""


def address(block: Block, view: View, position: Position) -> Value:
    """Shifts become constant displacements, so that a tile needs few registers for its addresses."""
    form, element = view.format, STORED[view.format.dtype]
    strides = {axis: form.stride(axis) for axis in position.shifts}
    corner = Position(position.counters, {axis: by for axis, by in position.shifts.items() if strides[axis] is None})
    pointer = block.code.at(view.base, block.indices(corner, bool(form.access)).scalar(form.offset), element)
    return block.code.at(pointer, sum(by * (strides[axis] or 0) for axis, by in position.shifts.items()), element)


def load(block: Block, view: View, strip: Strip) -> Value:
    code, form = block.code, view.format
    element = STORED[form.dtype]
    kind, alignment = vector(element, strip.width), form.dtype.bits // 8
    if strip.axis not in form.axes and not form.is_masked:
        scalar = code.load(address(block, view, strip.start), typ=element, align=alignment)
        return code.splat(decode(code, scalar, form.dtype), strip.width)
    if form.walks(strip.axis) and not form.is_masked:
        count = strip.width if strip.is_aligned and not form.access else strip.count
        loaded = code.load(address(block, view, strip.start), typ=vector(element, count), align=alignment)
        if count < strip.width:
            loaded = code.shuffle([loaded, constant(loaded.type, 0)], [min(n, count) for n in range(strip.width)])
        return decode(code, loaded, form.dtype)
    mask = _mask(block, view, strip)
    if form.walks(strip.axis):
        arguments = address(block, view, strip.start), constant(I32, alignment), mask, constant(kind, 0)
        loaded = code.intrinsic("masked.load", *arguments, returns=kind, overloads=[kind, POINTER])
    else:
        pointers = _pointers(block, view, strip, mask)
        arguments = pointers, constant(I32, alignment), constant(mask.type, 1), constant(kind, 0)
        loaded = code.intrinsic("masked.gather", *arguments, returns=kind, overloads=[kind, pointers.type])
    fill = form.dtype.round(np.asarray(form.access.fill if form.access else 0)).item()
    return code.select(mask, decode(code, loaded, form.dtype), constant(vector(held(form.dtype), strip.width), fill))


def load_rows(block: Block, view: View, rows: Sequence[Strip], axis: str) -> list[Value]:
    """If the strips follow each other along `axis`, and memory runs that way, a square is read and transposed."""
    first, form = rows[0], view.format
    if len(rows) < 2 or not axis or not form.walks(axis) or first.axis not in form.axes:
        return [load(block, view, row) for row in rows]
    column = replace(first, axis=axis, count=len(rows))
    columns = [load(block, view, column.shifted(first.axis, lane)) for lane in range(first.count)]
    columns += [constant(columns[0].type, 0)] * (first.width - first.count)
    return _transposed(block, columns)[: len(rows)]


def _transposed(block: Block, rows: list[Value]) -> list[Value]:
    """Each round swaps one bit of the row's number with the same bit of the lane's."""
    width, bit = len(rows), len(rows) // 2
    while bit:
        for low in (row for row in range(width) if not row & bit):
            pair = rows[low], rows[low + bit]
            rows[low] = block.code.shuffle(pair, [width + n - bit if n & bit else n for n in range(width)])
            rows[low + bit] = block.code.shuffle(pair, [width + n if n & bit else n + bit for n in range(width)])
        bit //= 2
    return rows


def store(block: Block, view: View, strip: Strip, value: Value, is_rounded: bool = False) -> None:
    code, form = block.code, view.format
    if form.dtype is not view.dtype and not is_rounded:
        value = rounded(code, value, view.dtype)
    value, alignment = encode(code, value, form.dtype), form.dtype.bits // 8
    if (form.walks(strip.axis) or strip.count == 1) and not form.is_masked:
        is_padded = strip.is_aligned and not form.access and form.walks(strip.axis)
        if strip.count < strip.width and not is_padded:
            value = code.shuffle([value], range(strip.count))
        code.store(value, address(block, view, strip.start), align=alignment)
        return
    mask = _mask(block, view, strip)
    if form.walks(strip.axis):
        name, place = "masked.store", address(block, view, strip.start)
    else:
        name, place = "masked.scatter", _pointers(block, view, strip, mask)
    code.intrinsic(name, value, place, constant(I32, alignment), mask, returns=VOID, overloads=[value.type, place.type])


def _mask(block: Block, view: View, strip: Strip) -> Value:
    """The lanes to touch. One that the kernel would touch outside its tensor is left out, and reported."""
    code, form = block.code, view.format
    mask = lanes([lane < strip.count for lane in range(strip.width)], BIT)
    indices = block.indices(strip.start, True, strip.axis, strip.width)
    if form.valid != TRUE:
        mask = code.and_(indices.test(form.valid), mask)
    if form.inside == TRUE:
        return mask
    assert view.fault
    inside = code.and_(indices.test(form.inside), mask)
    with code.when(code.intrinsic("vector.reduce.or", code.xor(inside, mask), returns=BIT, overloads=[mask.type])):
        code.store(index(view.fault[1]), view.fault[0])
    return inside


def _pointers(block: Block, view: View, strip: Strip, mask: Value) -> Value:
    """Lanes that are masked point at the first element, which is always there to read."""
    code, form = block.code, view.format
    offsets = block.indices(strip.start, bool(form.access), strip.axis, strip.width).lanes(form.offset)
    offsets = code.select(mask, offsets, constant(offsets.type, 0))
    pointers = code.at(view.base, offsets, STORED[form.dtype])
    pointers.type = vector(POINTER, strip.width)
    return pointers
