"""A Program's buffers and semaphores as Metalium numbers them, and the tiles of a buffer."""

import math
from collections.abc import Collection, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import DType, bf16, bfp4, bfp8, boolean, f16, f32, fp8, i8, i16, i32, u8
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr, ceil_div, expr
from meshfold.ir.flow import Buffer, PlacedTensor, Program
from meshfold.ir.steps import CONSTANTS
from meshfold.ir.storage import ROWS
from meshfold.machine.machine import Machine

EDGE = 32
"""Of a tile."""
TTNN_TYPES = {
    **{bf16: "bfloat16", f32: "float32", bfp8: "bfloat8_b", bfp4: "bfloat4_b", boolean: "bfloat4_b"},
    **{i8: "int8", u8: "uint8", i32: "int32", i16: "uint16", f16: "uint16", fp8: "uint8"},
}
"""ttnn has no i16, f16 or fp8 that a kernel can take, so those tensors hold their bits."""
FIDELITIES = ("LoFi", "HiFi2", "HiFi3", "HiFi4")
FENCE, ONE, WOKEN = "pack fence", "always one", "woken"
"""With `CONSTANTS`, what the headers in `support/` need beside the Program's own. The machine files keep room."""
_FENCE_BYTES = 64
_CONSTANT_TILES = 3
"""Those that `support/meshfold_compute.h` lists."""


class CircularBuffer(NamedTuple):
    number: int
    dtype: DType
    page_bytes: int
    pages: int


def on_device(dtype: DType) -> DType:
    """Truth values are 0 and 1 in the smallest float, which takes less room than the Program gives them."""
    return bfp4 if dtype is boolean else dtype


def type_in_cpp(dtype: DType) -> str:
    """As `support/meshfold_numbers.h` has it."""
    return "Truth" if dtype is boolean else f"{dtype.name.capitalize()}Type"


def tile_bytes(dtype: DType) -> int:
    return on_device(dtype).nbytes(EDGE * EDGE)


def page_bytes(home: PlacedTensor) -> int:
    """Of what one address gives: a tile, even within a shard, or all the rows of a page."""
    dtype = home.stored.dtype
    return dtype.nbytes(math.prod(home.page)) if home.stored.format == ROWS else tile_bytes(dtype)


def is_dealt_in_order(home: PlacedTensor, machine: Machine) -> bool:
    """Over the cores, so that each knows its own pages. ttnn interleaves rows and tiles in an order of its own.

    Single tiles are dealt in order too if no core gets two, as a core may then compute on its own in place.
    """
    if home.level != machine.leaf:
        return False
    if home.stored.format == ROWS:
        return home.page[0] != 1
    stack, rows, _ = home.stored.matrices
    tiles = stack * math.ceil(rows / EDGE) * home.pitch
    is_one_each = not home.stored.lengths and tiles <= machine.instances(machine.leaf)
    return home.page != (EDGE, EDGE) or is_one_each


def is_one_page(buffer: Buffer) -> bool:
    """Whether it is a mover's own, and no multiple of a tile."""
    return buffer.shape[-2] % EDGE != 0


def slot_tiles(buffer: Buffer) -> int:
    return 1 if is_one_page(buffer) else math.prod(buffer.shape) // (EDGE * EDGE)


def slot_bytes(buffer: Buffer) -> int:
    return on_device(buffer.dtype).nbytes(math.prod(buffer.shape))


def tile_shape(buffer: Buffer) -> tuple[int, ...]:
    return (*buffer.shape[:-2], buffer.shape[-2] // EDGE, buffer.shape[-1] // EDGE)


def tile_side(buffer: Buffer, axis: str) -> int:
    """How many lanes of `axis` one tile has."""
    return EDGE if axis in buffer.layout[-2:] else 1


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


def first_lane(buffer: Buffer, span: flow.Span, position: Mapping[str, Expr]) -> dict[str, Expr]:
    """Where a tile of a block starts, along each of the kernel's axes."""
    return {axis: origin + position[axis] * tile_side(buffer, axis) for axis, origin, _ in span if axis in buffer.axes}


class Resources:
    """All that a Program's kernels and the host must agree on. Writing the kernels adds buffers and complaints."""

    def __init__(self, program: Program, machine: Machine) -> None:
        self.program, self.machine = program, machine
        self.buffers, self.homes = program.buffers, program.homes
        self.tensors = list(self.homes)
        self.complaints: list[str] = []
        """What a mover may have to tell the host, by number."""
        self.circular: dict[str, CircularBuffer] = {}
        """One for all the buffers that lie over one another."""
        for name, buffers in flow.overlays(self.buffers.values()).items():
            buffer = max(buffers, key=slot_bytes)
            dtype = bf16 if buffer.dtype.is_integer else buffer.dtype  # No unit reads integers, so any format does.
            pages = 1 if buffer.shard else buffer.slots * slot_tiles(buffer)  # A kernel moves the ring to the shard.
            self._add(name, dtype, slot_bytes(buffer) // slot_tiles(buffer), pages)

        self.flags = {op.subject.data for op in tile.find(program, flow.SignalOp) if op.peers.data.are_many}
        """The semaphores that a multicast sets. The others count up for ever."""
        self.semaphores = [*program.semaphores, *([ONE] if self.flags else [])]
        if any(op.engine.data.awaits or op.engine.data.wakes for op in program.engines):
            # It is first in all that run together. None of those multicasts, so it has the room of `ONE`.
            self.semaphores.insert(0, WOKEN)

        self.x, self.y = f"{machine.leaf}.x", f"{machine.leaf}.y"
        positions = self._active_positions()
        self.extents = dict(zip((self.x, self.y), _enclosing_grid(positions), strict=True))
        self.places = dict(zip(positions, program.engines[0].engine.data.places, strict=False))
        """Where each core stands, by its position in the plan's grid. It is empty if those are the same."""
        self.columns, self.rows = _enclosing_grid(self.places.values() or positions)
        has_shards = any(is_dealt_in_order(home, machine) for home in self.homes.values())
        reaches_all = has_shards or WOKEN in self.semaphores
        self.addressed = machine.array(machine.leaf).shape if reaches_all else (self.columns, self.rows)
        """The columns and rows of cores whose coordinates its kernels are given."""

    def _active_positions(self) -> list[tuple[int, int]]:
        """Where in the plan's grid some engine runs, row by row."""
        xs, ys = np.indices(self.machine.array(self.machine.leaf).shape)
        activities = (op.engine.data.active.evaluate({self.x: xs, self.y: ys}) for op in self.program.engines)
        is_active = sum(activities, np.zeros_like(xs)) > 0
        return [(int(x), int(y)) for y, x in np.argwhere(is_active.T)]

    @property
    def cores(self) -> list[tuple[int, int]]:
        """Those that get its buffers and kernels. A multicast to scattered cores reaches all that lie between."""
        if self.places and not self.flags:
            return list(self.places.values())
        return list(product(range(self.columns), range(self.rows)))

    @property
    def first_length(self) -> int:
        """Among a kernel's common arguments: the tensors' addresses and the cores' coordinates come before."""
        return len(self.tensors) + int(sum(self.addressed))

    def address_of(self, tensor: str) -> str:
        """In a kernel."""
        return f"get_common_arg_val<uint32_t>({self.tensors.index(tensor)})"

    def number_of(self, name: str) -> int:
        """The circular buffer that holds a buffer."""
        return self.circular[self.buffers[name].base if name in self.buffers else name].number

    def require(self, name: str) -> None:
        """Adds `CONSTANTS` or `FENCE`, after the Program's buffers."""
        if name in self.circular:
            return
        if name == CONSTANTS:
            self._add(name, bf16, tile_bytes(bf16), _CONSTANT_TILES)
        else:
            self._add(name, bf16, _FENCE_BYTES, 1)

    def _add(self, name: str, dtype: DType, page_bytes: int, pages: int) -> None:
        self.circular[name] = CircularBuffer(len(self.circular), dtype, page_bytes, pages)


def _enclosing_grid(cores: Collection[tuple[int, int]]) -> tuple[int, int]:
    return max(x for x, _ in cores) + 1, max(y for _, y in cores) + 1
