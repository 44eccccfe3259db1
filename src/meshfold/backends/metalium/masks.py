"""Masks and padding on the vector unit. Each keeps the lanes on one side of a straight line, and works in place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from meshfold.backends.metalium.functions import float_bits
from meshfold.backends.metalium.resources import EDGE, first_lane, tile_count
from meshfold.backends.metalium.steps import template_of
from meshfold.backends.metalium.unpacker import UnpackingWriter
from meshfold.backends.names import plain
from meshfold.ir import flow
from meshfold.ir.expr import Expr, var
from meshfold.ir.lines import cut_of, excess_of


def mask(op: flow.MaskOp, writer: UnpackingWriter) -> None:
    writer.code.line(plain(f"// {op.slot.data.buffer} is {op.fill.data:g} unless {op.keep.data}"))
    excess = excess_of(op.keep.data, writer.buffers[op.slot.data.buffer].layout[-2:])
    assert excess is not None
    with writer.code.block():
        writer.code.line(f"start_filling({float_bits(op.fill.data)});")
        with _each_tile(op, excess, {}, writer) as tile:
            writer.code.line(f"if (keeps_none{tile.line}({tile.limit})) pack_tile<true>(0, {tile.cb}, {tile.packed});")
        writer.code.line("tile_regs_release();")
        _cut(op, excess, {}, writer)


def pad(op: flow.PadOp, writer: UnpackingWriter) -> None:
    axis, origin, size = next(extent for extent in op.span.data if extent.axis == op.axis.data)
    writer.code.line(plain(f"// {op.slot.data.buffer} is {op.fill.data:g} past the end of {axis}"))
    with writer.code.when(~(size % EDGE).equals(0)):
        _cut(op, var(axis) - origin - size, {axis: size // EDGE}, writer)


def _cut(op: flow.FillOp, excess: Expr, only: Mapping[str, Expr], writer: UnpackingWriter) -> None:
    """Of the tiles that the line crosses, keeps the lanes where `excess` is negative."""
    writer.includes.append("meshfold_masks.h")
    writer.code.line(f"start_cutting({writer.cb(op.slot.data.buffer)});")
    with _each_tile(op, excess, only, writer) as tile:
        arguments = tile.cb, tile.unpacked, tile.packed, tile.limit, float_bits(op.fill.data)
        writer.code.line(f"cut{tile.line}({', '.join(arguments)});")


class _Tile(NamedTuple):
    """The arguments that `support/meshfold_masks.h` takes for one tile. `line` is those of the template."""

    line: str
    cb: str
    unpacked: str
    packed: str
    limit: str


@contextmanager
def _each_tile(op: flow.FillOp, excess: Expr, only: Mapping[str, Expr], writer: UnpackingWriter) -> Iterator[_Tile]:
    """Along the axes of `only`, it visits just that tile."""
    code, slot, span = writer.code, op.slot.data, op.span.data
    buffer = writer.buffers[slot.buffer]
    counts = {axis: tile_count(buffer, axis, span) for axis in buffer.axes if axis not in only}
    with code.loops("at", counts) as visited:
        at = {**only, **visited}
        limit = -excess.substitute(first_lane(buffer, span, at))
        numbers = map(code.text, (writer.unpack_index(slot, at), writer.pack_index(slot, at), limit))
        yield _Tile(template_of(cut_of(excess, buffer.layout[-2:])), writer.cb(slot.buffer), *numbers)
