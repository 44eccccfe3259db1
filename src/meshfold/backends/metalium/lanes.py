"""Masks and padding, which both change a slot in place.

The vector unit masks by straight lines, such as the causal one. For any other mask, and for padding,
the unpacker's processor writes the lanes in L1, which is slower but is exact in every type.
"""

from contextlib import ExitStack

import numpy as np

from meshfold.backends.metalium.functions import float_bits
from meshfold.backends.metalium.resources import EDGE, first_lane, tile_count, tile_index
from meshfold.backends.metalium.steps import template_of
from meshfold.backends.metalium.unpacker import UnpackingWriter
from meshfold.backends.names import plain
from meshfold.dtypes import BlockFloat
from meshfold.ir import flow
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr
from meshfold.ir.flow import Buffer
from meshfold.ir.lines import excess_of, line_of
from meshfold.ir.steps import CONSTANTS


def mask(op: flow.MaskOp, writer: UnpackingWriter) -> None:
    code, slot = writer.code, op.slot.data
    buffer = writer.buffers[slot.buffer]
    code.line(plain(f"// {buffer.name} is {op.fill.data:g} unless {op.keep.data}"))
    if op.is_scalar:
        _write_lanes(op, writer)
        return
    excess = excess_of(op.keep.data, buffer.layout[-2:])
    assert excess is not None
    with code.block(), ExitStack() as loops:
        at = {
            axis: loops.enter_context(code.loop(f"{axis}.at", tile_count(buffer, axis, op.span.data)))
            for axis in buffer.axes
        }
        limit = -excess.substitute(first_lane(buffer, op.span.data, at))
        cbs = f"{writer.cb(slot.buffer)}, {writer.cb(CONSTANTS)}"
        numbers = ", ".join(map(code.text, (writer.unpack_index(slot, at), tile_index(buffer, at), limit)))
        line = template_of(line_of(excess, buffer.layout[-2:]))
        code.line(f"keep_below{line}({cbs}, {numbers}, {float_bits(op.fill.data)});")


def pad(op: flow.PadOp, writer: UnpackingWriter) -> None:
    writer.code.line(plain(f"// {op.slot.data.buffer} is {op.fill.data:g} past the end of {op.axis.data}"))
    with writer.code.when(~(_size(op) % EDGE).equals(0)):
        _write_lanes(op, writer)


def _write_lanes(op: flow.MaskOp | flow.PadOp, writer: UnpackingWriter) -> None:
    code, slot = writer.code, op.slot.data
    buffer = writer.buffers[slot.buffer]
    raw, (rows, columns) = _encoded_fill(op, buffer), buffer.layout[-2:]
    fill = f"0x{int.from_bytes(raw, 'little'):x}"
    with code.block("if constexpr (IS_UNPACKER)"), ExitStack() as loops:
        at = {}
        for axis in buffer.axes:
            if isinstance(op, flow.PadOp) and axis == op.axis.data:
                at[axis] = code.let(f"{axis}.at", _size(op) // EDGE)
            else:
                at[axis] = loops.enter_context(code.loop(f"{axis}.at", tile_count(buffer, axis, op.span.data)))
        index = code.text(writer.unpack_index(slot, at))
        code.line(f"const Lanes<uint{8 * len(raw)}_t> lanes({writer.cb(slot.buffer)}, {index});")
        if isinstance(op, flow.PadOp):
            side = "rows" if op.axis.data == rows else "columns"
            code.line(f"lanes.fill_{side}_from({code.text(_size(op) % EDGE)}, {fill});")
        else:
            with (
                code.loop("lane.row", 1 if rows == UNIT else EDGE) as row,
                code.loop("lane.column", 1 if columns == UNIT else EDGE) as column,
            ):
                within = {rows: row, columns: column}
                corner = first_lane(buffer, op.span.data, at)
                lane = {axis: start + within.get(axis, 0) for axis, start in corner.items()}
                with code.when(~op.keep.data.substitute(lane)):
                    code.line(f"lanes.at({code.text(row)}, {code.text(column)}) = {fill};")
        code.line("lanes.settle();")


def _encoded_fill(op: flow.MaskOp | flow.PadOp, buffer: Buffer) -> bytes:
    if not isinstance(buffer.dtype, BlockFloat):
        return buffer.dtype.encode(np.asarray(op.fill.data)).tobytes()
    return b"\0"


def _size(op: flow.PadOp) -> Expr:
    return next(extent.size for extent in op.span.data if extent.axis == op.axis.data)
