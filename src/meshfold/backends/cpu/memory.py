"""Loads and stores of strips. They never touch a byte outside their tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from llvmlite import ir

from meshfold.backends.cpu import functions
from meshfold.backends.cpu.blocks import Block, Position, Strip
from meshfold.backends.cpu.code import BIT, I32, POINTER, VOID, Code, Value, constant, index, lanes, vector
from meshfold.backends.cpu.numbers import STORED, decode, encode, load_alignment, number, rounded
from meshfold.backends.cpu.views import Format
from meshfold.dtypes import DType
from meshfold.ir.expr import TRUE
from meshfold.lowering.vectorize import SPARSEST
from meshfold.support.slabs import ALIGNMENT

_ROWS_AHEAD, _BYTES_AHEAD = 2, 4096


class BlockInMemory(NamedTuple):
    base: Value
    format: Format
    dtype: DType
    """The type of its values, which may be stored wider."""
    fault: tuple[Value, int] | None = None
    """Where to report an index outside the tensor, and as what."""


def address(block: Block, view: BlockInMemory, position: Position) -> Value:
    """Shifts become constant displacements, so that a tile needs few registers for its addresses."""
    form, element = view.format, STORED[view.format.dtype]
    strides = {axis: form.stride(axis) for axis in position.shifts}
    corner = Position(position.counters, {axis: by for axis, by in position.shifts.items() if strides[axis] is None})
    pointer = block.code.at(view.base, block.indices(corner, absolute=bool(form.access)).scalar(form.offset), element)
    return block.code.at(pointer, sum(by * (strides[axis] or 0) for axis, by in position.shifts.items()), element)


def prefetch(block: Block, view: BlockInMemory, strip: Strip) -> None:
    if view.format.walks(strip.axis):
        for column in range(0, strip.count, ALIGNMENT * 8 // view.format.dtype.bits):
            block.code.prefetch(address(block, view, strip.start.shifted(strip.axis, column)))


def prefetch_rows(block: Block, view: BlockInMemory, strip: Strip) -> None:
    """Asks for the same strip some rows on, as a block's rows are too short for the hardware to run ahead in them."""
    form = view.format
    others = [axis for axis in sorted(form.axes - {strip.axis}) if block.largest(axis) > 1 and form.stride(axis)]
    if form.is_far and others and not form.bypasses_caches:
        down = min(others, key=lambda axis: abs(form.stride(axis) or 0))
        ahead = max(_ROWS_AHEAD, _BYTES_AHEAD // form.dtype.nbytes(block.largest(strip.axis)))
        prefetch(block, view, strip.shifted(down, ahead))


def load(block: Block, view: BlockInMemory, strip: Strip) -> Value:
    code, form = block.code, view.format
    element, alignment = STORED[form.dtype], load_alignment(code, form.dtype)
    if strip.axis not in form.axes and not form.is_masked:
        return broadcast(code, address(block, view, strip.start), 0, form.dtype, strip.width)
    if form.walks(strip.axis) and not form.is_masked:
        count = strip.width if block.fills_vectors(strip) and not form.access else strip.count
        loaded = code.load(address(block, view, strip.start), typ=vector(element, count), align=alignment)
        if count < strip.width:
            loaded = code.shuffle([loaded, constant(loaded.type, 0)], [min(n, count) for n in range(strip.width)])
        return decode(code, loaded, form.dtype)
    return reader(block, view, strip)(0)


def broadcast(code: Code, pointer: Value, offset: int, dtype: DType, width: int) -> Value:
    scalar = code.load(code.at(pointer, offset, STORED[dtype]), typ=STORED[dtype], align=load_alignment(code, dtype))
    return code.splat(decode(code, scalar, dtype), width)


def line(block: Block, view: BlockInMemory, start: Position, length: int) -> Value:
    """Where so many adjacent elements are, which are all valid or all zeros."""
    code, form = block.code, view.format
    if not form.is_masked:
        return address(block, view, start)
    is_valid = block.indices(start).test(form.valid)
    if form.inside != TRUE:
        assert view.fault
        offset = block.indices(start).scalar(form.offset)
        is_inside = code.icmp_unsigned("<=", offset, index(form.elements - length))
        with code.when(code.and_(is_valid, code.not_(is_inside))):
            code.store(index(view.fault[1]), view.fault[0])
        is_valid = code.and_(is_valid, is_inside)
    return code.select(is_valid, address(block, view, start), code.zeros(form.dtype.nbytes(length)))


def reader(block: Block, view: BlockInMemory, strip: Strip) -> Callable[[Value | int], Value]:
    """Finds a masked or scattered strip's lanes. The result reads them, so many elements further on."""
    code, form, mask = block.code, view.format, _mask(block, view, strip)
    element, alignment = STORED[form.dtype], load_alignment(code, form.dtype)
    fill = number(form.access.fill if form.access else 0, form.dtype, strip.width)
    pace, first = form.offset.coefficient(strip.axis), address(block, view, strip.start)
    is_dense, is_even = 0 < pace <= SPARSEST, form.stride(strip.axis) is not None
    # Each of these is worked out here, once for all the reads, and only if it is needed.
    offsets = None if is_dense and is_even else _offsets(block, view, strip, mask)
    strays = _strays(block, view, strip, mask, offsets) if is_dense and not is_even else None

    def spaced(further: Value | int) -> Value:
        kind = vector(element, strip.width * pace)
        picks = [strip.width if n % pace else n // pace for n in range(kind.count)]
        touched = code.shuffle([mask, constant(mask.type, 0)], picks)
        arguments = code.at(first, further, element), constant(I32, alignment), touched, constant(kind, 0)
        loaded = code.intrinsic("masked.load", *arguments, returns=kind, overloads=[kind, POINTER])
        return code.shuffle([loaded], range(0, kind.count, pace))

    def gathered(further: Value | int) -> Value:
        return code.gather(code.at(view.base, further, element), offsets, element, alignment)

    def read(further: Value | int) -> Value:
        if is_dense and not is_even:
            loaded = code.choose(strays, lambda: gathered(further), lambda: spaced(further))
        else:
            loaded = spaced(further) if is_dense else gathered(further)
        return code.select(mask, decode(code, loaded, form.dtype), fill)

    return read


def _strays(block: Block, view: BlockInMemory, strip: Strip, mask: Value, offsets: Value) -> Value:
    """A window that slides over an image keeps its pace, except where a strip runs on into the next row."""
    code, form = block.code, view.format
    start = block.indices(strip.start, absolute=bool(form.access)).scalar(form.offset)
    first = code.splat(code.trunc(start, offsets.type.element), strip.width)
    paced = code.add(first, _steps(form.offset.coefficient(strip.axis), offsets))
    return code.any(code.and_(code.compare(offsets, "!=", paced), mask))


def _steps(pace: int, model: Value) -> Value:
    return lanes([pace * lane for lane in range(model.type.count)], model.type.element)


def load_rows(block: Block, view: BlockInMemory, rows: Sequence[Strip], axis: str) -> list[Value]:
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


def store(block: Block, view: BlockInMemory, strip: Strip, value: Value, is_rounded: bool = False) -> None:
    code, form = block.code, view.format
    if form.access and form.access.combine:
        _combine(block, view, strip, value)
        return
    if form.dtype is not view.dtype and not is_rounded:
        value = rounded(code, value, view.dtype)
    value, alignment = encode(code, value, form.dtype), form.dtype.bits // 8
    if (form.walks(strip.axis) or strip.count == 1) and not form.is_masked:
        is_padded = block.fills_vectors(strip) and not form.access and form.walks(strip.axis)
        if strip.count < strip.width and not is_padded:
            value = code.first_lanes(value, strip.count)
        stored = code.store(value, address(block, view, strip.start), align=alignment)
        if form.bypasses_caches and strip.count == strip.width:
            stored.align = min(form.dtype.nbytes(strip.width), form.bypasses_caches)
            stored.set_metadata("nontemporal", code.module.add_metadata([constant(I32, 1)]))
        return
    mask = _mask(block, view, strip)
    if form.walks(strip.axis):
        name, place = "masked.store", address(block, view, strip.start)
    else:
        offsets = _offsets(block, view, strip, mask)
        name, place = "masked.scatter", code.pointers(view.base, offsets, STORED[form.dtype])
    code.intrinsic(name, value, place, constant(I32, alignment), mask, returns=VOID, overloads=[value.type, place.type])


def _combine(block: Block, view: BlockInMemory, strip: Strip, values: Value) -> None:
    """An atomic store, a lane at a time, as lanes and threads may meet at one element."""
    code, dtype, mask = block.code, view.dtype, _mask(block, view, strip)
    assert view.format.access
    offsets, bits = _offsets(block, view, strip, mask), ir.IntType(dtype.bits)
    with code.loop(strip.count, "lane") as lane, code.when(code.extract_element(mask, lane)):
        place = code.at(view.base, code.extract_element(offsets, lane), STORED[dtype])
        with code.forever() as after:
            before = code.load_atomic(place, "monotonic", dtype.bits // 8, typ=bits)
            terms = [decode(code, code.bitcast(before, STORED[dtype]), dtype), code.extract_element(values, lane)]
            combined = encode(code, functions.apply(code, view.format.access.combine, terms, dtype), dtype)
            exchange = code.cmpxchg(place, before, code.bitcast(combined, bits), "monotonic")
            code.leave_if(code.extract_value(exchange, 1), after)


def _mask(block: Block, view: BlockInMemory, strip: Strip) -> Value:
    """The lanes to touch. One that the kernel would touch outside its tensor is left out, and reported."""
    code, form = block.code, view.format
    mask = lanes([lane < strip.count for lane in range(strip.width)], BIT)
    indices = block.lanes_of(strip)
    if form.valid != TRUE:
        mask = code.and_(indices.test(form.valid), mask)
    if form.inside == TRUE:
        return mask
    assert view.fault
    inside = code.and_(indices.test(form.inside), mask)
    with code.when(code.any(code.xor(inside, mask))):
        code.store(index(view.fault[1]), view.fault[0])
    return inside


def _offsets(block: Block, view: BlockInMemory, strip: Strip, mask: Value) -> Value:
    """Lanes that are masked point at the first element, which is always there to read."""
    offsets = block.lanes_of(strip, absolute=bool(view.format.access)).lanes(view.format.offset)
    return block.code.select(mask, offsets, constant(offsets.type, 0))
