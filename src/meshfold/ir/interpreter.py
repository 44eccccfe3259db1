"""The reference: runs a Kernel in float64, knowing nothing of machines or plans."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from xdsl import ir

from meshfold.dtypes import Array, DType, f32
from meshfold.ir import arithmetic, tile
from meshfold.ir.access import Access, OutsideTensor, Window
from meshfold.ir.arithmetic import Block
from meshfold.ir.expr import as_tables
from meshfold.ir.tile import Kernel
from meshfold.ir.tolerance import DEVIATIONS, EXACT, ErrorModel, Estimate, variance_within

_LARGEST_BLOCK = 1 << 21


class Reference(NamedTuple):
    """A tensor as exact arithmetic leaves it, and how far each element of a sound run may be from it."""

    values: Array
    tolerance: Array


def interpret(
    kernel: Kernel,
    tensors: Mapping[str, Array],
    accumulator: DType = f32,
    advance: Callable[[float], None] = lambda fraction: None,
    observed: Mapping[str, Array] | None = None,
) -> dict[str, Reference]:
    """The tensors that the kernel writes. `accumulator` is the type in which a run holds f32 values.

    Where a scatter's indices repeat, any of its lanes may be the last to land. The reference then takes the one that
    is nearest to what a run left in `observed`.
    """
    tables = as_tables({name: tensors[name] for name in kernel.tables})
    interpreter = _Interpreter(kernel, tensors, ErrorModel(accumulator, tables), observed or {})
    whole = {axis.name: (0, axis.extent) for axis in kernel.axes.values()}
    grid = list(itertools.product(*map(interpreter.blocks, kernel.grid)))
    with np.errstate(all="ignore"):
        for blocks in grid:
            interpreter.run(kernel.body.block, whole | dict(zip(kernel.grid, blocks, strict=True)))
            advance(1 / len(grid))
    return interpreter.finish()


def _block_sizes(kernel: Kernel) -> dict[str, int]:
    """Blocks as large as keeps every value small enough to be quick."""
    sizes = {axis.name: axis.block or axis.extent for axis in kernel.axes.values()}
    free = {axis for axis in (*kernel.grid, *kernel.loop_axes) if not kernel.axes[axis].block}
    for op in tile.find(kernel, tile.ValueOp):
        axes = tile.axes_of(op.result)
        while math.prod(sizes[axis] for axis in axes) > _LARGEST_BLOCK:
            shrinkable = [axis for axis in sizes if axis in axes & free and sizes[axis] > 1]
            if not shrinkable:
                break
            # Batch axes go first: matrix products are quickest when they stay square.
            axis = shrinkable[0] if len(shrinkable) > 2 else max(shrinkable, key=sizes.__getitem__)
            sizes[axis] = -(-sizes[axis] // 2)
    return sizes


def _overflowed(block: Block, dtype: DType) -> Block:
    """Exact values keep their precision, but not a range beyond their type's."""
    if not dtype.is_float:
        return block
    beyond = np.abs(block.values) > dtype.range[1]
    if not beyond.any():
        return block
    return Block(np.where(beyond, dtype.round(block.values), block.values), block.layout)


class _Interpreter:
    def __init__(
        self, kernel: Kernel, tensors: Mapping[str, Array], errors: ErrorModel, observed: Mapping[str, Array]
    ) -> None:
        self.kernel, self.tensors, self.errors, self.observed = kernel, tensors, errors, observed
        self.nearest: dict[str, Array] = {}
        """For each element of a scattered tensor, the least distance of any lane so far from what was observed."""
        self.sizes = _block_sizes(kernel)
        self.values: dict[ir.SSAValue, Estimate] = {}
        self.outputs = {
            name: Reference(self._widened(tensors[name], name), np.zeros(tensors[name].shape, np.float32))
            for name in kernel.outputs
        }
        self.tables = errors.tables
        summed = {op.access.data.tensor for op in kernel.accesses if op.access.data.combine == "add"}
        self.atomic_sums = {
            name: (np.abs(self.outputs[name].values, dtype=np.float64), np.zeros(tensors[name].shape))
            for name in summed
        }
        """For each element, the most that a partial sum can be, and how many terms it has."""

    def finish(self) -> dict[str, Reference]:
        for name, (largest, terms) in self.atomic_sums.items():
            # Each addition rounds once. The errors add up as a random walk does, and never to more than all of them.
            roundings = np.minimum(terms, DEVIATIONS * np.sqrt(variance_within(1.0) * terms))
            self.outputs[name].tolerance[...] += roundings * self.kernel.tensors[name].dtype.rounding_error(largest)
        return self.outputs

    def blocks(self, axis: str) -> Iterator[tuple[int, int]]:
        extent, size = self.kernel.extents[axis], self.sizes[axis]
        return ((origin, min(size, extent - origin)) for origin in range(0, extent, size))

    def run(self, block: ir.Block, window: Window) -> None:
        for op in block.ops:
            try:
                self._execute(op, [self.values[operand] for operand in op.operands], window)
            except OutsideTensor as error:
                raise tile.refuse(op, f"{error}. Mask the access.") from None

    def _execute(self, op: ir.Operation, operands: list[Estimate], window: Window) -> None:
        match op:
            case tile.ForOp():
                self.values.update(zip(op.final, self._loop(op, operands, window), strict=True))
            case tile.LoadOp():
                self.values[op.result] = self._load(op.access.data, window)
            case tile.StoreOp():
                self._store(op, operands[0], window)
            case tile.ValueOp():
                exact = arithmetic.evaluate(op, [each.exact for each in operands], window, np.float64, self.tables)
                exact = _overflowed(exact, tile.dtype_of(op.result))
                self.values[op.result] = Estimate(exact, self.errors.variance(op, operands, exact, window))

    def _loop(self, loop: tile.ForOp, carried: list[Estimate], window: Window) -> list[Estimate]:
        stop = arithmetic.index_block(loop.stop.data, window, self.tables).values.max()
        for origin, size in self.blocks(loop.axis.data):
            if origin < stop:
                self.values.update(zip(loop.block.args, carried, strict=True))
                self.run(loop.block, {**window, loop.axis.data: (origin, size)})
                carried = [self.values[value] for value in tile.yielded(loop.block)]
        return carried

    def _load(self, access: Access, window: Window) -> Estimate:
        def read(tensor: Array, fill: float) -> Array:
            return replace(access, fill=fill).read(tensor, access.layout, window, self.tables)

        if access.tensor not in self.kernel.signature.data.ordered:
            values = access.read(self.tensors[access.tensor], access.layout, window, self.tables)
            return Estimate(Block(self._widened(values, access.tensor), access.layout))
        stored, tolerance = self.outputs[access.tensor]
        variance = Block(variance_within(read(tolerance, 0).astype(np.float64)), access.layout)
        return Estimate(Block(read(stored, access.fill).copy(), access.layout), variance if tolerance.any() else None)

    def _store(self, store: tile.StoreOp, value: Estimate, window: Window) -> None:
        access = store.access.data
        dtype, output = self.kernel.tensors[access.tensor].dtype, self.outputs[access.tensor]
        exact = value.exact.spread(sorted(access.axes), window).as_(access.layout)
        variance = (value.variance or EXACT).as_(access.layout)
        values = exact if dtype.is_float else dtype.round(exact)
        tolerance = self.errors.tolerance(exact, variance, dtype)
        if self._may_collide(access):
            self._scatter(access, window, values, tolerance)
            return
        access.write(output.values, access.layout, window, values, self.tables)
        errors = replace(access, combine="max") if access.combine not in ("", "add") else access
        errors.write(output.tolerance, access.layout, window, tolerance, self.tables)
        if access.combine == "add":
            largest, terms = self.atomic_sums[access.tensor]
            access.write(largest, access.layout, window, np.abs(exact), self.tables)
            access.write(terms, access.layout, window, np.ones(()), self.tables)

    def _may_collide(self, access: Access) -> bool:
        is_unordered = not access.combine and access.tensor not in self.kernel.signature.data.ordered
        return is_unordered and access.tensor in self.observed and any(index.lookups for index in access.index)

    def _scatter(self, access: Access, window: Window, values: Array, tolerance: Array) -> None:
        output, observed = self.outputs[access.tensor], self.observed[access.tensor]
        indices, valid = access.lanes(observed, access.layout, window, self.tables)
        values, tolerance = (np.broadcast_to(each, valid.shape)[valid] for each in (values, tolerance))
        seen = observed[indices].astype(np.float64)
        is_same = (seen == values) | (np.isnan(seen) & np.isnan(values))
        distance = np.where(is_same, 0, np.nan_to_num(np.abs(seen - values), nan=np.inf))
        if access.tensor not in self.nearest:
            self.nearest[access.tensor] = np.full(observed.shape, np.inf)
        np.minimum.at(self.nearest[access.tensor], indices, distance)
        wins = distance == self.nearest[access.tensor][indices]
        places = tuple(index[wins] for index in indices)
        output.values[places] = values[wins]
        output.tolerance[places] = tolerance[wins]

    def _widened(self, values: Array, tensor: str) -> Array:
        dtype = self.kernel.tensors[tensor].dtype
        return values.astype(np.float64 if dtype.is_float else dtype.working)
