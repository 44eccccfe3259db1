"""What compute operations cost on a machine, as expressions of the sizes of their blocks.

The timing simulator evaluates these for each block, and the search for whole arrays of candidates.
A group's three stages (unpack, arithmetic, pack) overlap, so it takes as long as the slowest, plus its
set-up and the packing of the last registers.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from meshfold.dtypes import DType
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import Expr, ExprLike, ceil_div, expr, maximum, minimum, product, select
from meshfold.ir.flow import Buffer
from meshfold.lowering.subblocks import divided_dimension, edges_of, unit_of
from meshfold.machine.machine import Machine
from meshfold.machine.schema import for_type

TICKS = 1024
"""Expressions are in integers, so costs are counted in these parts of a cycle."""


class Price(NamedTuple):
    ticks: Expr
    on_matrix: bool
    """Whether this is a matrix product. Other time counts as the vector unit's."""


def _ticks(cycles: float) -> int:
    return math.ceil(cycles * TICKS)


class Pricing:
    def __init__(self, machine: Machine, options: flow.Options, buffers: Mapping[str, Buffer]) -> None:
        self.machine, self.options, self.buffers = machine, options, buffers
        self.datapath = machine.core.datapath
        self.passes = machine.matrix.passes(options.fidelity)

    def price(
        self,
        op: flow.ComputeOp | flow.MaskOp | flow.PadOp,
        subblock: tuple[ExprLike, ExprLike] = (1, 1),
        datapaths: ExprLike = 1,
    ) -> Price:
        sizes = {UNIT: expr(1)} | {extent.axis: extent.size for extent in op.span.data}
        if self.datapath.count > 1 and not isinstance(op, flow.PadOp):
            sizes |= self._largest_share(op, sizes, datapaths)
        if isinstance(op, flow.ComputeOp):
            ticks = self._group(op, sizes, *map(expr, subblock))
        else:
            ticks = self._fill(op, sizes)
        is_dot = isinstance(op, flow.ComputeOp) and isinstance(op.contraction, tile.DotOp)
        return Price(select(minimum(*sizes.values()) > 0, ticks + _ticks(self.datapath.setup_cycles), 0), is_dot)

    def product_cycles(self, lhs: DType, rhs: DType) -> float:
        """One step of the matrix unit at its peak."""
        return max(for_type(self.machine.matrix.cycles, side) for side in (lhs, rhs)) * self.passes

    def _largest_share(
        self, op: flow.ComputeOp | flow.MaskOp, sizes: Mapping[str, Expr], datapaths: ExprLike
    ) -> dict[str, Expr]:
        """The sizes of the part of the result that falls to the first of a core's datapaths."""
        target = self.buffers[(op.pack if isinstance(op, flow.ComputeOp) else op).slot.data.buffer]
        edges = edges_of(op, target, self.machine)
        chosen = divided_dimension(target.shape or [sizes[axis] for axis in target.layout], edges)
        return {
            axis: select(
                is_divided, minimum(sizes[axis], ceil_div(ceil_div(sizes[axis], edge), datapaths) * edge), sizes[axis]
            )
            for axis, edge, is_divided in zip(target.layout, edges, chosen, strict=True)
            if axis != UNIT
        }

    def _group(self, op: flow.ComputeOp, sizes: Mapping[str, Expr], height: Expr, width: Expr) -> Expr:
        target, unit = self.buffers[op.pack.slot.data.buffer], unit_of(op, self.machine)
        stack = product(sizes[axis] for axis in target.layout[:-2])
        down, across = (ceil_div(sizes[axis], edge) for axis, edge in zip(target.layout[-2:], unit, strict=True))
        rounds = stack * ceil_div(down, height) * ceil_div(across, width)
        tiles = self._tiles(target, sizes)
        arithmetic, unpacking = rounds * _ticks(self.datapath.subblock_cycles), expr(0)
        for step in op.body.ops:
            if isinstance(step, tile.DotOp):
                lhs, rhs = (self._source(side.owner) for side in step.operands)
                step_depth = self.machine.matrix.shape[2]
                summed = [axis for axis in lhs.layout if axis in step.over.data]
                depth = product(ceil_div(sizes[a], step_depth) if a == summed[-1] else sizes[a] for a in summed)
                each = self.product_cycles(*map(tile.dtype_of, step.operands)) + self.machine.matrix.overhead_cycles
                arithmetic += stack * down * across * depth * _ticks(each)
                rows = down * ceil_div(across, width) * self._unpack(lhs, unit[0] * step_depth)
                columns = across * ceil_div(down, height) * self._unpack(rhs, unit[1] * step_depth)
                streaming = down * across * self._streamed(lhs, rhs)
                unpacking += stack * depth * maximum(rows + columns, streaming)
            elif isinstance(step, tile.ReduceOp):
                source = self._source(step.value.owner)
                arithmetic += self._tiles(source, sizes) * self._reduction(step.combine.data)
                unpacking += self._tiles(source, sizes) * self._unpack(source)
            elif isinstance(step, flow.UnpackOp) and not (op.contraction and step.result in op.contraction.operands):
                unpacking += tiles * self._unpack(self._source(step))
                if not _is_aligned(self._source(step), target, self.machine.tile):
                    arithmetic += product(sizes[axis] for axis in target.layout) * TICKS
            elif isinstance(step, tile.ValueOp):
                arithmetic += tiles * self._elementwise(step, op)
        per_tile = select(op.pack.accumulate.data, self._pack(target, adding=True), self._pack(target))
        last_round = minimum(tiles, height * width * (math.prod(unit) // math.prod(self.machine.tile)))
        return maximum(arithmetic, unpacking, (tiles - last_round) * per_tile) + last_round * per_tile

    def _fill(self, op: flow.MaskOp | flow.PadOp, sizes: Mapping[str, Expr]) -> Expr:
        """A mask takes each tile through the vector unit; a pad, only the last row or column of them."""
        buffer = self.buffers[op.slot.data.buffer]
        work = self._vector("index") + self._vector("select")
        each = max(work, self._unpack(buffer), self._pack(buffer))
        if isinstance(op, flow.MaskOp):
            return self._tiles(buffer, sizes) * each
        edge = self.machine.tile[buffer.layout[-2:].index(op.axis.data)]
        return select(
            (sizes[op.axis.data] % edge).equals(0), 0, self._tiles(buffer, {**sizes, op.axis.data: expr(1)}) * each
        )

    def _elementwise(self, step: tile.ValueOp, group: flow.ComputeOp) -> int:
        if isinstance(step, tile.ConstantOp):
            return self._vector("fill") if group.pack.value is step.result else 0
        if not isinstance(step, tile.MapOp):
            return self._vector("index")
        function = step.function.data
        if function == "copy" and tile.dtype_of(step.result).is_float and tile.dtype_of(step.arguments[0]).is_float:
            return 0  # Unpacking and packing convert between float types.
        on_matrix = self.machine.matrix.elementwise.get(function)
        if on_matrix and all(isinstance(argument.owner, flow.UnpackOp) for argument in step.arguments):
            return _ticks(on_matrix * (self.passes if function == "mul" else 1))
        return self._vector(function)

    def _reduction(self, combine: str) -> int:
        on_matrix = self.machine.matrix.reductions.get(combine)
        return _ticks(on_matrix * (self.passes if combine == "add" else 1)) if on_matrix else self._vector(combine)

    def _vector(self, function: str) -> int:
        vector = self.machine.vector
        cycles = vector.cycles.get(function, vector.cycles["default"])
        if function in ("exp", "exp2") and self.options.exp == "fast":
            cycles = vector.cycles.get("exp_fast", cycles)
        return _ticks(cycles * math.prod(self.machine.tile) / vector.lanes)

    def _streamed(self, lhs: Buffer, rhs: Buffer) -> int:
        """A unit that holds one operand reads the other again for every product. It holds the larger."""
        (rows, columns, depth), rate = self.machine.matrix.shape, self.machine.matrix.operand_bytes_per_cycle
        return min(self._through(lhs, rate, rows * depth), self._through(rhs, rate, depth * columns)) if rate else 0

    def _unpack(self, buffer: Buffer, elements: int = 0) -> int:
        return self._through(buffer, self.datapath.unpack_bytes_per_cycle, elements)

    def _pack(self, buffer: Buffer, adding: bool = False) -> int:
        adding_rate = self.datapath.accumulate_bytes_per_cycle if adding else None
        return self._through(buffer, adding_rate or self.datapath.pack_bytes_per_cycle, 0)

    def _through(self, buffer: Buffer, rate: float | None, elements: int) -> int:
        nbytes = (elements or math.prod(self.machine.tile)) * buffer.dtype.bytes_per_element
        return _ticks(nbytes / (rate or self.machine.memory(self.machine.leaf).bytes_per_cycle))

    def _tiles(self, buffer: Buffer, sizes: Mapping[str, Expr]) -> Expr:
        edges = (1,) * (len(buffer.layout) - 2) + self.machine.tile
        return product(ceil_div(sizes[axis], edge) for axis, edge in zip(buffer.layout, edges, strict=True))

    def _source(self, unpack: object) -> Buffer:
        assert isinstance(unpack, flow.UnpackOp)
        return self.buffers[unpack.slot.data.buffer]


def _is_aligned(source: Buffer, target: Buffer, tile_shape: tuple[int, int]) -> bool:
    """Whether tiles map to tiles, transposed or not. If not, elements are moved one by one."""
    return tile_shape == (1, 1) or set(source.layout[-2:]) - {UNIT} == set(target.layout[-2:]) & set(source.axes)
