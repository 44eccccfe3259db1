"""Masks and padding. The unpacker's processor writes the lanes in L1, which is exact in every type."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from meshfold.backends.metalium.resources import EDGE, FENCE, tile_count
from meshfold.backends.names import plain
from meshfold.dtypes import BlockFloat, bfp4
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import TRUE, Expr, all_of, expr, maximum, minimum, select, var

if TYPE_CHECKING:
    from meshfold.backends.metalium.compute import ComputeWriter


def fill_lanes(op: flow.MaskOp | flow.PadOp, writer: "ComputeWriter") -> None:
    code, slot, span = writer.code, op.slot.data, op.span.data
    buffer = writer.buffers[slot.buffer]
    origins, sizes = {extent.axis: extent.origin for extent in span}, {extent.axis: extent.size for extent in span}
    if isinstance(buffer.dtype, BlockFloat) and (op.fill.data != 0 or buffer.dtype is bfp4):
        raise tile.refuse(
            op, f"lanes of {buffer.dtype} cannot be set to {op.fill.data:g}. Pass bf16, or whole tiles of {EDGE}."
        )
    raw = b"\0" if isinstance(buffer.dtype, BlockFloat) else buffer.dtype.encode(np.asarray(op.fill.data)).tobytes()
    lanes = f"Lanes<uint{8 * len(raw)}_t>"
    fill = f"0x{int.from_bytes(raw, 'little'):x}"
    rows, columns = buffer.layout[-2:]
    # An input that the packer never touches needs no fence.
    fence = writer.cb(FENCE) if slot.end != "front" else ""

    why = f"past the end of {op.axis.data}" if isinstance(op, flow.PadOp) else f"unless {op.keep.data}"
    code.line(plain(f"// {buffer.name} is {op.fill.data:g} {why}"))
    with code.when(~(sizes[op.axis.data] % EDGE).equals(0) if isinstance(op, flow.PadOp) else TRUE):
        if fence:
            code.line(f"hold_packer({fence});")
        with code.block("if constexpr (IS_UNPACKER)"), ExitStack() as loops:
            at = {}
            for axis in buffer.axes:
                if isinstance(op, flow.PadOp) and axis == op.axis.data:
                    at[axis] = code.let(f"{axis}.at", sizes[axis] // EDGE)
                else:
                    at[axis] = loops.enter_context(code.loop(f"{axis}.at", tile_count(buffer, axis, span)))
            code.line(f"const {lanes} lanes({writer.cb(slot.buffer)}, {code.text(writer.unpack_index(slot, at))});")
            if isinstance(op, flow.PadOp):
                side = "rows" if op.axis.data == rows else "columns"
                code.line(f"lanes.fill_{side}_from({code.text(sizes[op.axis.data] % EDGE)}, {fill});")
            else:
                with code.loop("lane.row", 1 if rows == UNIT else EDGE) as row:
                    within = {rows: row, columns: var("lane.column")}
                    position = {
                        axis: origins[axis] + (at[axis] * EDGE + within[axis] if axis in within else at[axis])
                        for axis in buffer.axes
                    }
                    keep = op.keep.data.substitute(position)
                    if kept := _kept_columns(keep):
                        code.line(f"lanes.keep({code.text(row)}, {', '.join(map(code.text, kept))}, {fill});")
                    else:
                        with code.loop("lane.column", EDGE) as column, code.when(~keep):
                            code.line(f"lanes.at({code.text(row)}, {code.text(column)}) = {fill};")
            code.line("lanes.settle();")
        if fence:
            code.line(f"release_packer({fence});")


def _kept_columns(keep: Expr) -> tuple[Expr, Expr] | None:
    """The start and the end of the columns of a row where `keep` holds, if they are plainly one run."""
    start, end, others = expr(0), expr(EDGE), []
    for part in keep.conjuncts():
        if "lane.column" not in part.variables:
            others.append(part)
            continue
        if not part.call or part.call.op != "neg":
            return None
        slope = part.call.args[0].coefficient("lane.column")
        rest = part.call.args[0] - var("lane.column") * slope
        if abs(slope) != 1 or "lane.column" in rest.variables:
            return None
        start, end = (start, minimum(end, -rest)) if slope > 0 else (maximum(start, rest + 1), end)
    return start, select(all_of(others), end, 0)
