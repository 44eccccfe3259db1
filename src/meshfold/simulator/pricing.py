"""What compute operations cost on a machine, as expressions of the sizes of their blocks.

The timing simulator evaluates these for each block, and the search for whole arrays of candidates.
A group's steps add up to three stages (unpack, arithmetic, pack). Those overlap, so it takes as long as the slowest,
plus its set-up and the packing of the last registers. On a core with a packer each stage has a thread of its own, and
the next group can start in the other half of the registers while those are packed.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, Expr, ExprLike, ceil_div, expr, maximum, minimum, product, select
from meshfold.ir.flow import Buffer
from meshfold.ir.lines import cut_of, excess_of, line_of, tested
from meshfold.ir.steps import MATRIX, UNPACKER, VECTOR, Step
from meshfold.lowering.subblocks import divided_dimension, edges_of, unit_of
from meshfold.machine.machine import Machine
from meshfold.plan.units import Units
from meshfold.simulator.ticks import TICKS

_TICKS_PER_LANE = TICKS
"""An unpacker that moves elements one by one is assumed to take a cycle for each."""
_STEPS_FOR_A_FLOAT = 4


class Price(NamedTuple):
    ticks: Expr
    on_matrix: bool
    """Whether this is a matrix product. Other time counts as the vector unit's."""
    packing: Expr = expr(0)
    """For which a packer with a thread of its own is busy."""
    tail: Expr = expr(0)
    """The part of that which comes after `ticks`."""
    streaming: Expr = expr(0)
    """For which the memory is busy with its operands, or with its results if that is longer."""


def _ticks(cycles: float) -> int:
    return math.ceil(cycles * TICKS)


class _Stages(NamedTuple):
    """Ticks of the two stages that come before the pack."""

    arithmetic: Expr
    unpacking: Expr = expr(0)


class _Rounds(NamedTuple):
    """A group's ticks, for all its rounds together."""

    number: Expr
    computing: Expr
    packing: Expr
    last_packing: Expr
    unpacking: Expr


class Pricing:
    def __init__(
        self, machine: Machine, options: flow.Options, buffers: Mapping[str, Buffer], is_symbolic: bool = False
    ) -> None:
        """A symbolic program has no settings yet, so those within its groups are foreseen."""
        self.machine, self.buffers, self.is_symbolic = machine, buffers, is_symbolic
        self.units, self.datapath = Units(machine, options), machine.core.datapath

    def pause(self, op: flow.FenceOp | flow.ConfigureOp) -> int:
        if isinstance(op, flow.FenceOp):
            return _ticks(self.datapath.fence_cycles)
        return _ticks(self.datapath.setting_cycles if op.setting.data.part == "unit" else self.datapath.format_cycles)

    def price(
        self,
        op: flow.ComputeOp | flow.MaskOp | flow.PadOp,
        subblock: tuple[ExprLike, ExprLike] = (1, 1),
        datapaths: ExprLike = 1,
    ) -> Price:
        sizes = {UNIT: expr(1)} | {extent.axis: extent.size for extent in op.span.data}
        if self.datapath.count > 1 and not isinstance(op, flow.PadOp):
            sizes |= self._largest_share(op, sizes, datapaths)
        packing = tail = streaming = expr(0)
        if op.is_scalar:
            ticks = self._on_processor(op, sizes)
        elif isinstance(op, flow.ComputeOp):
            _, computing, packing, tail, unpacking = self._group(op, sizes, *map(expr, subblock))
            streaming = maximum(unpacking, packing) if self.machine.interleaves_units else streaming
            ticks = maximum(computing, packing - tail)
        else:
            ticks = self._fill(op, sizes)
        if not self.machine.has_packer:
            ticks, packing, tail = ticks + tail, expr(0), expr(0)
        is_dot = isinstance(op, flow.ComputeOp) and isinstance(op.contraction, tile.DotOp) and not op.is_scalar
        runs = minimum(*sizes.values()) > 0
        ticks, packing, tail = (select(runs, x, 0) for x in (ticks + _ticks(self.datapath.setup_cycles), packing, tail))
        return Price(ticks, is_dot, packing, tail, select(runs, streaming, 0))

    @property
    def setup_ticks(self) -> int:
        return _ticks(self.datapath.setup_cycles)

    def price_overlap(self, op: flow.OverlapOp, height: ExprLike, widths: Sequence[ExprLike]) -> tuple[Price, Price]:
        """Of each group, for subblocks of one height and of two `widths`. The leader's is what it adds.

        The registers have two halves. So a round is computed while the one before is packed, and no earlier.
        """
        sizes = {UNIT: expr(1)} | {extent.axis: extent.size for group in op.groups for extent in group.span.data}
        leader, follower = (
            self._group(x, sizes, expr(height), expr(w)) for x, w in zip(op.groups, widths, strict=True)
        )
        *stack, rows, _ = self.buffers[op.groups[0].pack.slot.data.buffer].layout
        slices = product(sizes[axis] for axis in stack) * ceil_div(ceil_div(sizes[rows], self.machine.tile[0]), height)
        pairs = minimum(leader.number, follower.number) // maximum(slices, 1) * (slices - 1)

        def each(total: Expr, group: _Rounds) -> Expr:
            return total // maximum(group.number, 1)

        leading, following = (each(group.computing, group) for group in (leader, follower))
        packs = [each(group.packing, group) for group in (leader, follower)]
        ticks = pairs * (maximum(packs[0], following) + maximum(packs[1], leading))
        ticks += (leader.number - pairs) * maximum(packs[0], leading)
        ticks += (follower.number - pairs) * maximum(packs[1], following)
        ticks += slices * _ticks(self.datapath.fence_cycles) + _ticks(2 * self.datapath.setup_cycles) + leading
        runs = minimum(*sizes.values()) > 0
        added, products, tail = (select(runs, x, 0) for x in (ticks - follower.computing, follower.computing, packs[1]))
        return Price(maximum(added, 0), on_matrix=False), Price(products, True, tail, tail)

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

    def _on_processor(self, op: flow.ComputeOp | flow.MaskOp | flow.PadOp, sizes: Mapping[str, Expr]) -> Expr:
        """A scalar step for each lane that is read or written, and for each operation on it."""
        each = _ticks(self.datapath.scalar_cycles)
        if isinstance(op, flow.PadOp):
            edge = self.machine.tile[self.buffers[op.slot.data.buffer].layout[-2:].index(op.axis.data)]
            return product({**sizes, op.axis.data: -sizes[op.axis.data] % edge}.values()) * each
        if isinstance(op, flow.MaskOp):
            return product(sizes.values()) * (1 + op.keep.data.operations) * each
        lanes = product(sizes[axis] for axis in self.buffers[op.pack.slot.data.buffer].layout)
        steps = lanes
        for step in op.steps:
            is_contraction = step.instruction in ("dot", "reduce")
            # It has no floats of its own, so all but moving one is a call.
            in_software = step.dtype.is_float and step.instruction not in ("unpack", "fill")
            count = len(step.buffers) + step.position.operations + in_software * _STEPS_FOR_A_FLOAT
            steps += (product(sizes.values()) if is_contraction else lanes) * max(count, 1)
        return steps * each

    def _group(self, op: flow.ComputeOp, sizes: Mapping[str, Expr], height: Expr, width: Expr) -> _Rounds:
        target, unit = self.buffers[op.pack.slot.data.buffer], unit_of(op, self.machine)
        stack = product(sizes[axis] for axis in target.layout[:-2])
        down, across = (ceil_div(sizes[axis], edge) for axis, edge in zip(target.layout[-2:], unit, strict=True))
        rounds = stack * ceil_div(down, height) * ceil_div(across, width)
        arithmetic, unpacking = rounds * (_ticks(self.datapath.subblock_cycles) + self._settings(op)), expr(0)
        tiles = self._tiles(target, sizes)
        adds = op.pack.accumulate.data
        if self.datapath.reloads_sums:
            arithmetic, adds = arithmetic + select(adds, self._reloading(target, tiles, rounds), 0), FALSE
        packing_one = select(adds, self._pack(target, adding=True), self._pack(target))
        for step in op.steps:
            if step.from_packer:
                packing_one += _ticks(self._cycles_per_tile(step, target))
                continue
            if step.instruction == "dot":
                stages = self._dot(op, sizes, (down, across), (height, width))
                stages = _Stages(stages.arithmetic * stack, stages.unpacking * stack)
            elif step.instruction == "reduce":
                stages = self._reduction(step, op, sizes)
            else:
                stages = self._elementwise(step, target, sizes, tiles)
            arithmetic += stages.arithmetic
            unpacking += stages.unpacking
        # While the packer adds to what a slot holds, it keeps the unpackers from the memory.
        stall = self._pack(target, adding=True) * self.datapath.pack_stall
        stalls = tiles * select(adds, round(stall), 0)
        last_round = minimum(tiles, height * width * (math.prod(unit) // math.prod(self.machine.tile)))
        computing = maximum(arithmetic, unpacking) + stalls
        return _Rounds(rounds, computing, tiles * packing_one, last_round * packing_one, unpacking)

    def _reloading(self, target: Buffer, tiles: Expr, rounds: Expr) -> Expr:
        """Each round sets the unit to copy, fetches its sums back into the registers, and sets the unit again."""
        copying = max(self._unpack(target), _ticks(self.datapath.unpack_cycles[0]))
        return tiles * copying + rounds * 2 * _ticks(self.datapath.setting_cycles + self.datapath.format_cycles)

    def _settings(self, op: flow.ComputeOp) -> int:
        """Those of one round."""
        if not self.is_symbolic or not self.machine.has_packer:
            return sum(map(self.pause, tile.find(op, flow.ConfigureOp)))
        modes = [(step.instruction, step.buffers) for step in op.steps if step.is_issued_by_arithmetic]
        changes = sum(mode != before for before, mode in pairwise([*modes[-1:], *modes]))
        if isinstance(op.parent_op(), flow.OverlapOp):  # Each round sets the unit, both sources and the packer.
            return _ticks(max(changes, 1) * self.datapath.setting_cycles + 3 * self.datapath.format_cycles)
        return max(changes, any(step.instruction == "reduce" for step in op.steps)) * _ticks(
            self.datapath.setting_cycles
        )

    def _dot(
        self, group: flow.ComputeOp, sizes: Mapping[str, Expr], counts: tuple[Expr, Expr], subblock: tuple[Expr, Expr]
    ) -> _Stages:
        """For one matrix of results, `counts` registers high and wide. A subblock's rows and columns share operands."""
        dot = group.contraction
        assert isinstance(dot, tile.DotOp)
        (down, across), (height, width) = counts, subblock
        rows, columns, step_depth = self.machine.matrix.shape
        lhs, rhs = (self.buffers[name] for name in group.contracted)
        *outer, innermost = (axis for axis in lhs.layout if axis in dot.over.data)
        depth = product(sizes[axis] for axis in outer) * ceil_div(sizes[innermost], step_depth)
        each = self.units.product_cycles(*map(tile.dtype_of, dot.operands[:2])) + self.machine.matrix.overhead_cycles
        left_tiles = down * ceil_div(across, width) * self._unpack(lhs, rows * step_depth)
        right_tiles = across * ceil_div(down, height) * self._unpack(rhs, columns * step_depth)
        # A unit that holds one operand reads the other again for every product. It holds the larger.
        streaming = down * across * min(self._operand_ticks(lhs, rhs))
        # A subblock of one row or one column holds one operand's tile at each step, and waits while that is loaded.
        waits = [round(self.machine.matrix.line_stall * ticks) for ticks in self._operand_ticks(lhs, rhs)]
        is_row, is_column = (minimum(side, count).equals(1) for side, count in zip(subblock, counts, strict=True))
        rounds = ceil_div(down, height) * ceil_div(across, width)
        stalls = rounds * select(is_row, waits[0], select(is_column, waits[1], 0))
        arithmetic, unpacking = down * across * _ticks(each), maximum(left_tiles + right_tiles, streaming + stalls)
        return _Stages(depth * (arithmetic + stalls), depth * unpacking)

    def _reduction(self, step: Step, group: flow.ComputeOp, sizes: Mapping[str, Expr]) -> _Stages:
        reduction = group.contraction
        assert isinstance(reduction, tile.ReduceOp)
        source, combine = self.buffers[step.buffers[0]], reduction.combine.data
        tiles, (rows, columns) = self._tiles(source, sizes), source.layout[-2:]
        if step.form == "row":  # The tiles are pooled down their columns, and only that result is turned.
            each, turning = (self.units.reduction_cycles(combine, along, not along) for along in (False, True))
            lines = self._tiles(source, {**sizes, columns: expr(1)})
            unpacking = max(self._unpack(source), _ticks(self.datapath.unpack_cycles[1]))
            return _Stages(tiles * _ticks(each) + lines * _ticks(turning), tiles * unpacking)
        if step.unit == MATRIX:
            each = self.units.reduction_cycles(combine, columns in reduction.over.data, rows in reduction.over.data)
        else:
            each = self.units.vector_cycles(combine) + self.datapath.copy_cycles
        return _Stages(tiles * _ticks(each), tiles * self._unpack_for(step))

    def _unpack_for(self, step: Step) -> int:
        """For one tile of each operand. The matrix unit has two sources, which are filled at once."""
        if not step.buffers:
            return 0
        for_copy, for_matrix = self.datapath.unpack_cycles
        least = for_matrix if step.unit == MATRIX else for_copy
        return max(sum(self._unpack(self.buffers[name]) for name in step.buffers), _ticks(least))

    def _elementwise(self, step: Step, target: Buffer, sizes: Mapping[str, Expr], tiles: Expr) -> _Stages:
        unpacking = tiles * self._unpack_for(step)
        if step.instruction == "rearrange":
            return _Stages(product(sizes[axis] for axis in target.layout) * _TICKS_PER_LANE, unpacking)
        return _Stages(tiles * _ticks(self._cycles_per_tile(step, target)), unpacking)

    def _cycles_per_tile(self, step: Step, target: Buffer) -> float:
        units = self.units
        if step.unit == MATRIX:
            return units.matrix_cycles("add" if step.instruction == "broadcast" else step.instruction)
        if step.draws_line:
            # Two ramps are spread and scaled, unless their slopes are right. Their difference is shifted or tested.
            line = line_of(tested(step.position), target.layout[-2:])
            assert line
            scalings = (line.across != 1) + (line.down != -1)
            spreading = 2 * units.matrix_cycles("add") if units.is_on_matrix("add") else 0
            return spreading + scalings * units.vector_cycles("mul") + 2 * units.vector_cycles("sub")
        if step.unit == UNPACKER:
            changes = {"tilize": self.datapath.tilize_cycles, "untilize": self.datapath.untilize_cycles}
            return changes.get(step.instruction, self.datapath.copy_cycles)
        return units.vector_cycles(step.instruction, step.form) if step.unit == VECTOR else 0

    def _fill(self, op: flow.MaskOp | flow.PadOp, sizes: Mapping[str, Expr]) -> Expr:
        """A mask takes each tile through a unit; a pad, only the last row or column of them."""
        buffer = self.buffers[op.slot.data.buffer]
        work = _ticks(self.units.vector_cycles("index")) + _ticks(self.units.vector_cycles("select"))
        each = max(work, self._unpack(buffer), self._pack(buffer))
        if isinstance(op, flow.MaskOp) and self.machine.has_packer:
            # The tiles that the edge does not cross are kept as they are, or packed from one filled register.
            filling = _ticks(self.units.vector_cycles("fill") + 2 * self.datapath.setting_cycles)
            crossed = self._crossed(op, buffer, sizes)
            return crossed * each + (self._tiles(buffer, sizes) - crossed) * self._pack(buffer) + filling
        if isinstance(op, flow.MaskOp):
            return self._tiles(buffer, sizes) * each
        edge = self.machine.tile[buffer.layout[-2:].index(op.axis.data)]
        is_whole = (sizes[op.axis.data] % edge).equals(0)
        return select(is_whole, 0, self._tiles(buffer, {**sizes, op.axis.data: expr(1)}) * each)

    def _crossed(self, mask: flow.MaskOp, buffer: Buffer, sizes: Mapping[str, Expr]) -> Expr:
        """At most how many tiles its edge passes through."""
        plane, (height, width) = buffer.layout[-2:], self.machine.tile
        excess = excess_of(mask.keep.data, plane)
        assert excess is not None
        line = cut_of(excess, plane)
        assert line
        down, across = ceil_div(sizes[plane[0]], height), ceil_div(sizes[plane[1]], width)
        crossed = down * bool(line.across) + across * bool(line.down)
        is_diagonal = {*line} == {1, -1} and excess.variables <= set(plane) and not excess.lookups and not excess.dims
        if is_diagonal and excess.const % width in (0, width - 1):
            crossed = minimum(down, across)
        return product(sizes[axis] for axis in buffer.layout[:-2]) * minimum(crossed, down * across)

    def _operand_ticks(self, lhs: Buffer, rhs: Buffer) -> tuple[int, int]:
        """To bring each operand of one product into the matrix unit."""
        (rows, columns, depth), rate = self.machine.matrix.shape, self.machine.matrix.operand_bytes_per_cycle
        return (self._through(lhs, rate, rows * depth), self._through(rhs, rate, depth * columns)) if rate else (0, 0)

    def _unpack(self, buffer: Buffer, elements: int = 0) -> int:
        return self._through(buffer, self.datapath.unpack_bytes_per_cycle, elements)

    def _pack(self, buffer: Buffer, adding: bool = False) -> int:
        adding_rate = self.datapath.accumulate_bytes_per_cycle if adding else None
        through = self._through(buffer, adding_rate or self.datapath.pack_bytes_per_cycle, 0)
        return max(through, _ticks(self.datapath.pack_cycles))

    def _through(self, buffer: Buffer, rate: float | None, elements: int) -> int:
        nbytes = (elements or math.prod(self.machine.tile)) * buffer.dtype.bytes_per_element
        return _ticks(nbytes / (rate or self.machine.memory(self.machine.leaf).bytes_per_cycle))

    def _tiles(self, buffer: Buffer, sizes: Mapping[str, Expr]) -> Expr:
        edges = (1,) * (len(buffer.layout) - 2) + self.machine.tile
        return product(ceil_div(sizes[axis], edge) for axis, edge in zip(buffer.layout, edges, strict=True))
