"""Computes a few rows of a Kernel in float64, with chosen block sizes, on tensors that are made up as they are read.

No tensor is ever held whole, so a probe costs the same however large the kernel is.
"""

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xdsl import ir

from meshfold.dtypes import Array, Tensor
from meshfold.ir import arithmetic, tile
from meshfold.ir.access import Access, Window, block_shape, lane_indices
from meshfold.ir.arithmetic import Block
from meshfold.ir.storage import flat_offset
from meshfold.ir.tile import Kernel
from meshfold.support.forking import cached_property

_GRID_LANES = 3
_ALIKE = 1e-4
"""Far above float64's error, to allow for constants that were rounded to f32, and for guards such as `+ 1e-6`."""


class Effort(NamedTuple):
    most_elements: int
    """Of any one value."""
    most_steps: int
    """Of a loop whose blocks are fixed."""


QUICK = Effort(1 << 15, 8)
"""Cheap enough for every compilation."""
THOROUGH = Effort(1 << 23, 2048)
"""Nearly always, it covers whole loops."""


class Sample(NamedTuple):
    position: float
    """Where the rows lie along each axis, from 0 to 1."""
    low: float
    high: float
    """Floats are drawn between these. A kernel that takes roots or logarithms shows nothing on some ranges."""

    @property
    def is_positive(self) -> bool:
        return self.low > 0


@dataclass(frozen=True)
class Blocking:
    axes: frozenset[str] = frozenset()
    pieces: int = 1
    """About how many blocks each of `axes` is cut into, unless the kernel fixes them."""
    is_grid_whole: bool = False
    """Whether the rows share a block with all the others, and so run until the last of those stops."""
    split: frozenset[str] = frozenset()
    """The loops that two cores share."""


class Difference(NamedTuple):
    tensor: str
    whole: float
    cut: float


class _MadeUp:
    """A flat tensor whose elements are a hash of their offsets. It stands where `Expr.evaluate` expects an array."""

    def __init__(self, name: str, tensor: Tensor, sample: Sample, largest_integer: int) -> None:
        self.seed, self.tensor = zlib.crc32(name.encode()), tensor
        self.sample, self.largest_integer = sample, largest_integer

    def __len__(self) -> int:
        return self.tensor.size

    def __getitem__(self, offset: Any) -> Array:
        # The mixing function of SplitMix64.
        bits = np.asarray(offset + self.seed).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        uniform = np.asarray((bits >> np.uint64(11)) * 2.0**-53)
        dtype = self.tensor.dtype
        if dtype.is_float:
            return np.asarray(self.sample.low + uniform * (self.sample.high - self.sample.low))
        if dtype.numpy.kind == "b":
            return np.asarray(uniform < 0.5)
        largest = min(self.largest_integer, np.iinfo(dtype.numpy).max)
        return np.asarray(uniform * largest + self.sample.is_positive).astype(np.int64)


class Probe:
    def __init__(self, kernel: Kernel, sample: Sample, effort: Effort) -> None:
        self.kernel, self.sample = kernel, sample
        self.window = _window(kernel, sample, effort)
        # Integers are often lengths, which should end somewhere within the loops.
        reach = max((sum(self.window[axis]) for axis in kernel.loop_axes), default=1)
        self.tensors = {name: _MadeUp(name, each, sample, reach) for name, each in kernel.tensors.items()}
        self.tables: dict[str, Any] = {f"@{name}": self.tensors[name] for name in kernel.tables}

    def difference(self, blocking: Blocking) -> Difference | None:
        """Between a blocking and taking every axis whole."""
        for store, cut in self._stored(blocking).items():
            whole = self._whole[store]
            are_finite = np.isfinite(whole) & np.isfinite(cut)
            typical = np.median(np.abs(whole[are_finite])) if are_finite.any() else 0.0
            with np.errstate(all="ignore"):
                differs = are_finite & (np.abs(whole - cut) > _ALIKE * (np.abs(whole) + typical) + 1e-9)
            if self.sample.is_positive:  # Otherwise a NaN may only mean that the values are not the kernel's kind.
                differs |= np.isfinite(whole) & np.isnan(cut)
            if differs.any():
                return Difference(store.access.data.tensor, whole[differs][0], cut[differs][0])
        return None

    def elements(self) -> dict[str, tuple[Array, Array]]:
        """For each tensor, the offsets that the rows store to, and what they store there."""
        found: defaultdict[str, list[Array]] = defaultdict(list)
        for store, values in self._whole.items():
            access = store.access.data
            offset, is_valid = stored_offsets(self.kernel, access, self.window)
            found[access.tensor].append(np.stack([offset[is_valid], values[is_valid]]))
        return {name: tuple(np.hstack(parts)) for name, parts in found.items()}

    @cached_property
    def _whole(self) -> dict[tile.StoreOp, Array]:
        return self._stored(Blocking())

    def _stored(self, blocking: Blocking) -> dict[tile.StoreOp, Array]:
        run = _Run(self, blocking)
        with np.errstate(all="ignore"):
            run.run(self.kernel.body.block, [], self.window)
        return run.stored

    def load(self, access: Access, window: Window) -> Block:
        tensor, lanes = self.tensors[access.tensor], lane_indices(access.layout, window) | self.tables
        offset = 0
        for index, size in zip(access.index, tensor.tensor.shape, strict=True):
            offset = offset * size + index.evaluate(lanes)
        values = tensor[offset]
        values = np.where(access.valid.evaluate(lanes), values, np.asarray(access.fill).astype(values.dtype))
        return Block(np.broadcast_to(values, block_shape(access.layout, window)), access.layout)


def stored_offsets(kernel: Kernel, access: Access, window: Window) -> tuple[Array, Array]:
    """For each lane of an access that looks nothing up: its element of the flat tensor, and whether it is valid."""
    lanes, shape = lane_indices(access.layout, window), block_shape(access.layout, window)
    offset = flat_offset(access.index, kernel.tensors[access.tensor].shape).evaluate(lanes)
    return np.broadcast_to(offset, shape), np.broadcast_to(access.valid.evaluate(lanes), shape) != 0


def _window(kernel: Kernel, sample: Sample, effort: Effort) -> dict[str, tuple[int, int]]:
    """The lanes that a probe visits along each axis."""
    sizes = dict(kernel.extents)
    for name, axis in kernel.axes.items():
        if name in kernel.grid:
            sizes[name] = min(axis.block or _GRID_LANES, axis.extent)
        elif axis.block:
            sizes[name] = min(axis.block * effort.most_steps, axis.extent)
    for axes in dict.fromkeys(tile.axes_of(*op.results, *op.operands[:1]) for op in kernel.body.walk()):
        while math.prod(sizes[axis] for axis in axes) > effort.most_elements:
            longest = max(sorted(axes), key=sizes.__getitem__)
            sizes[longest] = -(-sizes[longest] // 2)
    window = {}
    for name, axis in kernel.axes.items():
        # Each window has the same share of its axis before it, so that a diagonal passes through them all.
        origin = round((axis.extent - sizes[name]) * sample.position)
        window[name] = origin - origin % (axis.block or 1), sizes[name]
    return window


class _Run:
    def __init__(self, probe: Probe, blocking: Blocking) -> None:
        self.probe, self.kernel, self.blocking = probe, probe.kernel, blocking
        self.values: dict[ir.SSAValue, Block] = {}
        self.stored = {
            store: np.zeros(block_shape(store.access.data.layout, probe.window))
            for store in tile.find(self.kernel, tile.StoreOp)
        }
        """By lane. One that is never stored is zero, as in a tensor that the kernel makes."""

    def run(self, block: ir.Block, arguments: Sequence[Block], window: Window) -> list[Block]:
        """What the block yields."""
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            operands = [self.values[operand] for operand in op.operands]
            match op:
                case tile.ForOp():
                    self.values.update(zip(op.final, self._loop(op, operands, window), strict=True))
                case tile.LoadOp():
                    self.values[op.result] = self.probe.load(op.access.data, window)
                case tile.StoreOp():
                    self._store(op, operands[0], window)
                case tile.ValueOp():
                    self.values[op.result] = arithmetic.evaluate(op, operands, window, np.float64, self.probe.tables)
                case tile.YieldOp():
                    return operands
        return []

    def _loop(self, loop: tile.ForOp, initial: list[Block], window: Window) -> list[Block]:
        axis = loop.axis.data
        first, lanes = self.probe.window[axis]
        pieces = self.blocking.pieces if axis in self.blocking.axes else 1
        size = self.kernel.axes[axis].block or -(-lanes // pieces)
        origins = range(first, min(first + lanes, self._stop(loop, window)), size)

        def visit(visited: range) -> list[Block]:
            carried = initial
            for origin in visited:
                carried = self.run(loop.block, carried, {**window, axis: (origin, min(size, first + lanes - origin))})
            return carried

        if axis not in self.blocking.split or not loop.combine.blocks or len(origins) < 2:
            return visit(origins)
        half = len(origins) // 2
        return self.run(loop.combine.block, [*visit(origins[:half]), *visit(origins[half:])], window)

    def _stop(self, loop: tile.ForOp, window: Window) -> int:
        """A stop only rises or only falls along each axis, so it is greatest at a corner of the block."""
        stop, ends = loop.stop.data, {}
        for axis in stop.variables:
            is_whole = self.blocking.is_grid_whole and axis in self.kernel.grid and not self.kernel.axes[axis].block
            origin, size = (0, self.kernel.extents[axis]) if is_whole else window[axis]
            ends[axis] = origin, origin + size - 1
        corners = (dict(zip(ends, corner, strict=True)) for corner in itertools.product(*ends.values()))
        return max(stop.at(corner | self.probe.tables) for corner in corners)

    def _store(self, store: tile.StoreOp, value: Block, window: Window) -> None:
        layout = store.access.data.layout
        valid = arithmetic.index_block(store.access.data.valid, window, self.probe.tables)
        starts = [window[axis][0] - self.probe.window[axis][0] if axis in window else 0 for axis in layout]
        part = tuple(
            slice(start, start + size) for start, size in zip(starts, block_shape(layout, window), strict=True)
        )
        self.stored[store][part] = np.where(valid.as_(layout), value.as_(layout), 0)
