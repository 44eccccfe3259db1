"""A Program's buffers and semaphores as Metalium numbers them, and the tiles of a buffer."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from meshfold.dtypes import DType, bf16, bfp4, bfp8, boolean, f32
from meshfold.errors import Error
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr, ceil_div, expr
from meshfold.ir.flow import Buffer, Program
from meshfold.machine.machine import Machine
from meshfold.plan.problem import Problem

EDGE = 32
"""Of a tile."""
TTNN_TYPES = {bf16: "bfloat16", f32: "float32", bfp8: "bfloat8_b", bfp4: "bfloat4_b", boolean: "bfloat4_b"}
FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")
CONSTANTS, FENCE, ONE = "tile constants", "pack fence", "always one"
"""What the headers in `support/` need beside the Program's own. The machine files keep room for them."""
_FENCE_BYTES = 64


class CircularBuffer(NamedTuple):
    number: int
    dtype: DType
    page_bytes: int
    pages: int


def check_problem(problem: Problem) -> None:
    """Refuses the machines and types that no plan could run on Tensix."""
    machine = problem.machine
    if len(machine.names) != 2 or machine.tile != (EDGE, EDGE) or problem.options.fidelity not in FIDELITIES:
        raise Error(f"{machine.name} is not a chip of Tensix cores, which Metalium needs. Use wormhole or blackhole.")
    if machine.header.signals == "ordered":
        raise Error(f"Metalium's signals have names, and {machine.name} has signals=ordered. Leave that setting out.")
    for op in reversed(list(problem.kernel.walk())):
        if tables := tile.tables_in(op):
            raise tile.refuse(
                op,
                f"this looks up {tile.names(tables)}, and the Metalium back end has no gathers or bounds that depend "
                "on data. Do that step with ttnn, and emit the rest.",
            )
    for op in problem.kernel.accesses:
        name = op.access.data.tensor
        if op.access.data.combine or op.access.data.repeats:
            raise tile.refuse(
                op, f"the Metalium back end has no atomic or repeated store, as to {name}. Store each element once."
            )
        if (dtype := problem.tensors[name].dtype) not in TTNN_TYPES:
            lack = "ttnn's tensors lack" if dtype.is_float else "the Metalium back end does not compute with"
            raise tile.refuse(op, f"{name} is {dtype}, which {lack}. Pass bf16, or one of f32, bfp8 and bfp4.")


def on_device(dtype: DType) -> DType:
    """Truth values are 0 and 1 in the smallest float, which takes less room than the Program gives them."""
    return bfp4 if dtype is boolean else dtype


def tile_bytes(dtype: DType) -> int:
    return on_device(dtype).nbytes(EDGE * EDGE)


def slot_tiles(buffer: Buffer) -> int:
    return math.prod(buffer.shape) // (EDGE * EDGE)


def tile_shape(buffer: Buffer) -> tuple[int, ...]:
    return (*buffer.shape[:-2], buffer.shape[-2] // EDGE, buffer.shape[-1] // EDGE)


def tile_stride(buffer: Buffer, axis: str) -> int:
    """How many tiles apart two neighbours along `axis` lie."""
    return math.prod(tile_shape(buffer)[buffer.layout.index(axis) + 1 :]) if axis in buffer.axes else 0


def tile_index(buffer: Buffer, position: Mapping[str, Expr]) -> Expr:
    """`position` counts tiles along the two axes that span them, and lanes along the others."""
    return sum((position[axis] * tile_stride(buffer, axis) for axis in buffer.axes), expr(0))


def tile_count(buffer: Buffer, axis: str, span: flow.Span) -> Expr:
    if axis == UNIT:
        return expr(1)
    size = next(extent.size for extent in span if extent.axis == axis)
    return ceil_div(size, EDGE) if axis in buffer.layout[-2:] else size


class Resources:
    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine = program, machine
        self.buffers = {name: replace(each, dtype=on_device(each.dtype)) for name, each in program.buffers.items()}
        self.tensors = list(program.homes)
        self.circular: dict[str, CircularBuffer] = {}
        for name, buffer in self.buffers.items():
            if buffer.dtype not in TTNN_TYPES:
                user = next(op for op in program.walk() if name in (slot.buffer for slot in flow.slots_of(op)))
                raise tile.refuse(
                    user, f"a value of type {buffer.dtype} must be kept in L1, which Metalium does not do. Use bf16."
                )
            self._add(name, buffer.dtype, tile_bytes(buffer.dtype), buffer.slots * slot_tiles(buffer))
        self.flags = {op.subject.data for op in tile.find(program, flow.SignalOp) if is_multicast(op.peers.data)}
        """The semaphores that a multicast sets. The others count up for ever."""
        self.semaphores = [*program.semaphores, *([ONE] if self.flags else [])]
        columns, rows = machine.array(machine.leaf).shape
        self.x, self.y = f"{machine.leaf}.x", f"{machine.leaf}.y"
        active = [
            (x, y)
            for x in range(columns)
            for y in range(rows)
            if any(op.engine.data.active.at({self.x: x, self.y: y}) for op in program.engines)
        ]
        self.columns, self.rows = (max(side) + 1 for side in zip(*active, strict=True))

    def require(self, name: str) -> None:
        """Adds `CONSTANTS` or `FENCE`, after the Program's buffers."""
        if name not in self.circular:
            self._add(name, bf16, *((tile_bytes(bf16), 3) if name == CONSTANTS else (_FENCE_BYTES, 1)))

    def _add(self, name: str, dtype: DType, page_bytes: int, pages: int) -> None:
        self.circular[name] = CircularBuffer(len(self.circular), dtype, page_bytes, pages)


def is_multicast(peers: flow.Peers) -> bool:
    return peers.columns * peers.rows > 1
