"""Takes the bit fields of bytes apart in floats, which vector units have, where only floats are made of them.

    float(b >> (k % 2 * 4) & 15)      =>      x = float(b);  high = floor(x / 16);  select(k % 2, high, x - 16 * high)

A field is known by its value for every byte and every position, however the source spells it.
No value on the way has more than eight significant bits, so it is exact even in bf16.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint

from meshfold.dtypes import Array, boolean, f32, i8, u8
from meshfold.frontends.draft import Draft
from meshfold.frontends.positions import count_positions, every_position
from meshfold.frontends.writer import Writer
from meshfold.ir import arithmetic, tile
from meshfold.ir.arithmetic import Block
from meshfold.ir.expr import Expr, all_of
from meshfold.ir.simplify import arguments, remove_dead, widen_types
from meshfold.ir.tile import dtype_of

_BITS = 8
_MOST_FIELDS = _BITS
_LARGEST_OFFSET = 1 << (_BITS - 1)
"""A field has fewer bits than a byte, so with this added it still has no more."""
_MOST_POSITIONS, _MOST_OPERATIONS = 1 << 20, 64
"""These only bound the time that is spent on looking."""


class _Field(NamedTuple):
    shift: int
    width: int
    is_signed: bool = False
    offset: int = 0

    def of(self, byte: Array) -> Array:
        bits = (byte >> self.shift) % (1 << self.width)
        sign = bits >> (self.width - 1) if self.is_signed else 0
        return np.asarray(bits - (sign << self.width) + self.offset)


class _Unpacking(NamedTuple):
    byte: SSAValue
    fields: list[tuple[Expr, _Field]]
    """Each with the positions at which it is taken."""


def unpack_in_floats(draft: Draft) -> None:
    for op in tile.find(draft.body, tile.MapOp):
        if op.function.data != "copy" or not dtype_of(op.result).is_float:
            continue
        (integers,) = op.arguments
        writer = _FieldWriter(op)
        if unpacking := _unpacking(draft, integers):
            op.operands[0] = writer.unpacked(unpacking)
        elif sides := _sides_of_difference(draft, integers):
            op.operands[0] = writer.apply("sub", *map(writer.unpacked, sides))
    remove_dead(draft.body)
    widen_types(draft.body)


def _sides_of_difference(draft: Draft, value: SSAValue) -> list[_Unpacking]:
    """Of two fields, as of a code and its zero point. Nothing, unless the difference is sure to fit a signed byte."""
    dtype = dtype_of(value)
    if not dtype.is_integer or dtype is u8:
        return []
    sides = []
    for operand in arguments(value, "sub"):
        side = _unpacking(draft, operand)
        if side is None or any(field.width >= _BITS - 1 or abs(field.offset) > 1 for _, field in side.fields):
            return []
        sides.append(side)
    return sides


def _unpacking(draft: Draft, value: SSAValue) -> _Unpacking | None:
    """If at each position it is a field of one loaded byte."""
    steps = _integer_steps(value)
    loads = [op.result for op in steps if isinstance(op, tile.LoadOp)]
    if len(loads) != 1 or dtype_of(loads[0]) not in (i8, u8):
        return None
    indices = [op for op in steps if isinstance(op, tile.IndexOp)]
    cases = _cases(draft, indices)
    if cases is None:
        return None

    (byte,) = loads
    every_byte = dtype_of(byte).round(np.arange(1 << _BITS))
    fields = []
    for case in cases:
        known: dict[SSAValue, Block] = {byte: Block(every_byte, ("byte",))}
        for op, at in zip(indices, case, strict=True):
            known[op.result] = Block(np.asarray(at, dtype_of(op.result).working))
        field = _field_of(every_byte, _result_of(steps, known))
        if field is None:
            return None
        is_taken = all_of(op.index.data.equals(at) for op, at in zip(indices, case, strict=True))
        fields.append((is_taken, field))
    return _Unpacking(byte, fields)


def _result_of(steps: list[tile.ValueOp], given: dict[SSAValue, Block]) -> Array:
    known = dict(given)
    with np.errstate(all="ignore"):
        for op in steps:
            if op.result not in known:
                known[op.result] = arithmetic.evaluate(op, [known[each] for each in op.operands], {}, np.float64)
    return known[steps[-1].result].values.astype(np.int64)


def _integer_steps(value: SSAValue) -> list[tile.ValueOp]:
    """All that makes it, each after what it uses. Nothing, unless that is a little element-wise work on integers."""
    found: dict[tile.ValueOp, None] = {}

    def visit(each: SSAValue, depth: int) -> bool:
        op = each.owner
        if not isinstance(op, tile.MapOp | tile.LoadOp | tile.IndexOp | tile.ConstantOp) or dtype_of(each).is_float:
            return False
        if op not in found and (depth > _MOST_OPERATIONS or not all(visit(x, depth + 1) for x in op.operands)):
            return False
        found.setdefault(op)
        return len(found) <= _MOST_OPERATIONS

    return list(found) if visit(value, 0) else []


def _cases(draft: Draft, indices: list[tile.IndexOp]) -> list[list[int]] | None:
    """The values that they take together, if those are few."""
    axes = sorted({axis for op in indices for axis in op.index.data.variables})
    if count_positions(axes, draft.extents) > _MOST_POSITIONS:
        return None
    if not indices:
        return [[]]
    positions = every_position(axes, draft.extents)
    values = np.broadcast_arrays(*(op.index.data.evaluate(positions) for op in indices))
    cases = np.unique(np.stack([each.ravel() for each in values], 1), axis=0)
    return cases.tolist() if len(cases) <= _MOST_FIELDS else None


def _field_of(byte: Array, values: Array) -> _Field | None:
    offset = int(values.flat[0])  # That of the byte 0.
    if values.shape != byte.shape or abs(offset) > _LARGEST_OFFSET:
        return None
    for shift, width, is_signed in product(range(_BITS), range(1, _BITS), (False, True)):
        field = _Field(shift, width, is_signed, offset)
        if shift + width <= _BITS and np.array_equal(field.of(byte), values):
            return field
    return None


class _FieldWriter:
    def __init__(self, conversion: Operation) -> None:
        self.writer = Writer(InsertPoint.before(conversion), conversion, f32)
        self.apply = cache(self.writer.apply)  # Neighbouring fields share their shifts.

    def unpacked(self, unpacking: _Unpacking) -> SSAValue:
        (_, first), *others = unpacking.fields
        chosen = self._field(unpacking.byte, first)
        for is_taken, field in others:
            condition = self.writer.emit(tile.IndexOp(is_taken, boolean))
            chosen = self.apply("select", condition, self._field(unpacking.byte, field), chosen)
        return chosen

    def _field(self, byte: SSAValue, field: _Field) -> SSAValue:
        bits, top = self._shifted(byte, field.shift), field.shift + field.width
        if top < _BITS or dtype_of(byte) is i8:  # There are bits above it, or a sign.
            bits = self.apply("sub", bits, self.apply("mul", self._shifted(byte, top), 1 << field.width))
        if field.is_signed:
            is_negative = self.apply("floor", self.apply("mul", bits, 2.0 ** (1 - field.width)))
            bits = self.apply("sub", bits, self.apply("mul", is_negative, 1 << field.width))
        return self.apply("add", bits, field.offset) if field.offset else bits

    def _shifted(self, byte: SSAValue, places: int) -> SSAValue:
        whole = self.apply("copy", byte)
        return self.apply("floor", self.apply("mul", whole, 2.0**-places)) if places else whole
