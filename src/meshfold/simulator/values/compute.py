"""Compute operations, a whole block at a time."""

from collections.abc import Callable

import numpy as np

from meshfold.dtypes import Array, BlockFloat, DType, as_dtype, f32
from meshfold.ir import arithmetic, flow
from meshfold.ir.access import UNIT, Tables, Window, block_shape
from meshfold.ir.arithmetic import Block
from meshfold.ir.flow import Buffer, Slot
from meshfold.ir.steps import Immediate, Operand, Register, Step, Tiles
from meshfold.simulator.values.memory import Misuse

Reader = Callable[[Slot], tuple[Buffer, Array]]


class Datapath:
    def __init__(self, tile_shape: tuple[int, int], options: flow.Options, tables: Tables) -> None:
        self.tables = tables
        self.tile, self.accumulator = tile_shape, as_dtype(options.accumulate)

    def run(self, op: flow.ComputeOp | flow.MaskOp | flow.PadOp, target: Buffer, window: Window, read: Reader) -> Array:
        """What the operation leaves in its slot."""
        if isinstance(op, flow.ComputeOp):
            values = self._compute(op, target, window, read)
        else:
            values = self._tiles(*read(op.slot.data), window).values
        if isinstance(op, flow.MaskOp):
            padded = self._padded(target.layout, window)
            masked = arithmetic.mask(Block(values, target.layout), op.keep.data, op.fill.data, padded, self.tables)
            values = masked.as_(target.layout)
        if isinstance(op, flow.PadOp):
            np.moveaxis(values, target.layout.index(op.axis.data), 0)[window[op.axis.data][1] :] = op.fill.data
        elif isinstance(target.dtype, BlockFloat):
            values = values[tuple(map(slice, block_shape(target.layout, window)))]
        return values

    def _compute(self, op: flow.ComputeOp, target: Buffer, window: Window, read: Reader) -> Array:
        """Runs the group's steps, so that a wrong register gives wrong values here as it would on a chip."""
        unpacked = {name: read(slot) for name, slot in op.sources.items()}
        # Units work on whole tiles, so padding takes part, and poisons any sum that it is not masked from.
        padded = self._padded(target.layout, window)
        if op.contraction:
            # Where tiles are not square, one operand may have more padding than the other. The rest meets nothing.
            summed = [self._padded(unpacked[name][0].layout, window) for name in op.contracted]
            padded |= {axis: min(each[axis] for each in summed) for axis in op.contraction.over.data}
        registers: dict[int, Block] = {}

        def fetch(operand: Operand) -> Block:
            if isinstance(operand, Tiles):
                return _fitted(*unpacked[operand.buffer], padded)
            if isinstance(operand, Immediate):
                return Block(np.asarray(operand.value))
            if operand.number not in registers:
                raise Misuse(f"reads register {operand.number}, which holds nothing")
            return registers.pop(operand.number)

        for step in op.steps:
            block = self._execute(step, op, list(map(fetch, step.operands)), padded)
            for spare in range(step.result + 1, step.registers):
                registers.pop(spare, None)
            registers[step.result] = block
        return np.broadcast_to(fetch(Register(0)).as_(target.layout), block_shape(target.layout, padded))

    def _execute(self, step: Step, group: flow.ComputeOp, operands: list[Block], window: Window) -> Block:
        match step.instruction:
            case "unpack" | "transpose" | "broadcast" | "rearrange" | "tilize" | "untilize":
                is_widened = operands[0].values.dtype.kind == "f" and not step.dtype.is_float  # By a mover.
                return Block(step.dtype.round(operands[0].values), operands[0].layout) if is_widened else operands[0]
            case "dot" | "reduce":
                assert group.contraction
                block = arithmetic.evaluate(group.contraction, operands, window, np.float32)
            case "index":
                block = arithmetic.index_block(step.position, window)
            case "fill":
                block = operands[0]
            case function:
                if step.scale != 1:
                    operands = [
                        arithmetic.map_blocks("mul", [*operands, Block(np.asarray(step.scale))], f32, np.float32)
                    ]
                block = arithmetic.map_blocks(function, operands, step.dtype, np.float32)
        working = np.dtype(np.float32) if step.dtype.is_float else step.dtype.working
        return Block(self._held(step.dtype).round(block.values.astype(working, copy=False)), block.layout)

    def _held(self, dtype: DType) -> DType:
        return self.accumulator if dtype is f32 else dtype

    def _padded(self, layout: tuple[str, ...], window: Window) -> dict[str, tuple[int, int]]:
        padded = dict(window)
        for axis, edge in zip(layout[-2:], self.tile, strict=True):
            if axis != UNIT:
                padded[axis] = (window[axis][0], -(-window[axis][1] // edge) * edge)
        return padded

    def _tiles(self, buffer: Buffer, values: Array, window: Window) -> Block:
        return _fitted(buffer, values, self._padded(buffer.layout, window))


def _fitted(buffer: Buffer, values: Array, window: Window) -> Block:
    """A slot's values cut to `window`. A change of layout may need more padding than the slot has."""
    shape = block_shape(buffer.layout, window)
    values = values[tuple(map(slice, shape))]
    if values.shape != shape:
        values = np.pad(values, [(0, n - have) for n, have in zip(shape, values.shape, strict=True)], mode="edge")
    return Block(values, buffer.layout)
