"""The closed-form model of a thread: its instructions, and what the caches add to them.

Each footprint decides one block. A sliver of the broadcast operand should stay in the first cache, the packed
block of the streamed operand in the second, and all that a step touches or holds in the last.
"""

import math
from collections.abc import Mapping

import numpy as np
from xdsl.ir import Block

from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.costs import function_cycles
from meshfold.ir.expr import FALSE, TRUE
from meshfold.lowering.vectorize import ROWS_OF_SUMS, Sweep, Vectors, operands_of, phases_of, register_tile, walks
from meshfold.plan.native import PANEL_VECTORS, flat_offset
from meshfold.plan.plan import Placement
from meshfold.plan.tiling import Count, Tiling, ceil_div
from meshfold.search.cost import Cost
from meshfold.search.traffic import repeats
from meshfold.search.work import passes, passes_over, program_for, visited_share

# In cycles.
_TO_JOIN_THREADS = 2500
_TO_START_GROUP = 50
_TO_START_ROW = 3
_TO_STEP = 0.15
_TO_START_TILE = 40
_TO_FOLD_LANES = 8
_TO_FIND_LINE = 4
_TO_START_STREAM = 40
"""Before the prefetchers follow a run of adjacent lines."""
_TO_MASK, _TO_TRANSPOSE, _TO_GATHER_LANE = 6, 2.5, 1.5
_OF_A_PACKING_COPY = 0.3
"""The share of masking and gathering that is left when a copy works the lanes out once for many rows."""
_TO_REFETCH = 0.03
"""For each element of rows that all fall on one set."""

_OF_LONGEST = 0.5
"""The usual length of a loop whose end is looked up."""
_LANE_BYTES = 4
"""Whatever a tensor's type, its blocks are held as f32."""
_EACH_LOAD = 0.5
"""In cycles, as a core has two ports for loads. It has as many for multiply-adds."""
_UNHIDDEN = 0.6
"""The share of a product's misses that its arithmetic does not cover."""
_UNPACKED = 2.5
"""How much more a miss costs when each step of a product is on another line and page."""
_UNEVEN = 1.5
"""How much longer a stream takes than at its cache's peak rate."""
_SHARPNESS = 8
_STARTS_TO_MISS, _ALWAYS_MISSES = 0.6, 1.3
"""Footprints, over a cache's size."""
_LINE_BYTES, _PAGE_BYTES = 64, 4096
_STREAMS_FOLLOWED = 16
"""By a core's prefetchers, at once."""
_DRAM_BYTES_PER_CYCLE = 6
"""The most that one core's outstanding misses can draw."""


def _nearly_the_largest(*times: Count) -> Count:
    """Ports that are nearly as busy as the busiest still delay it now and then."""
    return sum(time**_SHARPNESS for time in times) ** (1 / _SHARPNESS)


class CacheModel:
    """For one batch of candidate blocks."""

    def __init__(self, tiling: Tiling) -> None:
        self.problem = problem = tiling.problem
        self.machine = machine = problem.machine
        self.program = program_for(tiling)
        self.vectors, self.lanes = Vectors(self.program, problem), machine.vector.lanes
        self.sizes = {UNIT: 1} | {axis: tiling.block(axis, machine.leaf) for axis in problem.extents}
        self.elements = {name: self._elements(buffer.axes) for name, buffer in self.vectors.buffers.items()}
        self.nbytes = {name: _LANE_BYTES * count for name, count in self.elements.items()}
        self.offsets = {name: flat_offset(problem, named.access) for name, named in problem.accesses.items()}
        self.threads = tiling.levels[machine.leaf].used
        self.widenings = {widening.group: widening for widening in self.vectors.widenings.values()}
        in_registers = {name for group, each in self.widenings.items() for name in (each.buffer, *group.sources)}
        passed_on = sorted(self.nbytes.keys() - self.vectors.streamed.keys() - in_registers)
        self.spill = _UNHIDDEN * self._miss(sum(self.nbytes[name] for name in passed_on))
        """Cycles a byte, for what one group leaves to the next."""

    def __call__(self, tiling: Tiling, placements: Mapping[str, Placement | None]) -> Cost:
        self.tiling, self.level = tiling, tiling.levels[self.machine.leaf]
        self.narrow_dots = self.vectors.narrow_dots({name: move.pack for name, move in self.level.moves.items()})
        cycles, need = self._block(self.program.block, (), 1.0), sum(self.nbytes.values())
        missing: Count = 0.0
        for name in filter(self.nbytes.__contains__, self.problem.accesses):
            exposed, hidden, held = self._access(name)
            cycles = cycles + exposed
            missing = missing + hidden
            need = need + held
        cycles = np.maximum(cycles + _UNHIDDEN * missing, missing) + _TO_JOIN_THREADS * (self.threads > 1)
        return Cost(cycles, need / self.machine.memory(self.machine.leaf).usable)

    def _elements(self, axes: tuple[str, ...]) -> Count:
        return math.prod((self.sizes[axis] for axis in axes), start=1.0)

    def _miss(self, footprint: Count) -> Count:
        """Cycles a byte, to go round and round so many bytes. A cache starts to miss before it is full."""
        caches, processor = self.machine.processor.caches, self.machine.processor
        from_dram = min(self.machine.memory(self.machine.home).rate / self.threads, _DRAM_BYTES_PER_CYCLE)
        costs = [0, *(1 / cache.bytes_per_cycle for cache in caches[1:]), 1 / from_dram]
        total: Count = 0.0
        for cache, hit, miss in zip(caches, costs, costs[1:], strict=False):
            room = cache.size / min(cache.shared_by, self.threads) * (1 - 1 / (cache.ways + 1))
            missing = np.clip((footprint / room - _STARTS_TO_MISS) / (_ALWAYS_MISSES - _STARTS_TO_MISS), 0, 1)
            total = total + missing * (miss - hit)
        return total + (footprint > processor.tlb_reach) * _TO_START_STREAM / _PAGE_BYTES

    def _access(self, name: str) -> tuple[Count, Count, Count]:
        """Cycles that stop the thread, cycles that its products may cover, and the bytes that are held."""
        named, pack, nbytes = self.problem.accesses[name], self.level.moves[name].pack, self.nbytes[name]
        residency = self.tiling.residency(named, self.machine.leaf)
        _, blocks, slots = repeats(self.tiling, named, residency)
        fetching, sweep = blocks * self._fetch(name, pack), self.vectors.streamed.get(name)
        if pack == "always":
            uses = math.prod(passes(self.tiling, loop, loop.axis in named.access.axes) for loop in residency.loops)
            rereading = (slots > 1) * uses * nbytes * self._miss(nbytes * slots)
            return fetching + blocks * self._copy(name, slots), rereading, nbytes * (slots - 1)
        if pack == "never" and sweep and name not in self.vectors.panels:
            # Nothing fetches ahead down a column, unless the rows are few enough to be followed as streams.
            return (self._elements(sweep.summed) > _STREAMS_FOLLOWED) * fetching * _UNPACKED, fetching, 0.0
        is_covered = any(name in (*op.sources, op.pack.slot.data.buffer) for op in self.widenings)
        is_covered |= any(name in (*operands_of(op), op.pack.slot.data.buffer) for op in self.vectors.sweeps)
        return (0.0, fetching, 0.0) if is_covered else (fetching, 0.0, 0.0)

    def _fetch(self, name: str, pack: str) -> Count:
        """Cycles to bring one block from wherever the tensors fit."""
        tensors, elements = self.problem.tensors, self.elements[name]
        per_byte = self._miss(sum(tensor.dtype.nbytes(tensor.size) for tensor in tensors.values()) / self.threads)
        runs = 0 if pack == "once" and name in self.vectors.streamed else elements / self._adjacent(name)
        nbytes = elements * tensors[self.problem.accesses[name].access.tensor].dtype.bytes_per_element
        return nbytes * per_byte + runs * _TO_START_STREAM * min(1, per_byte * 8)

    def _copy(self, name: str, slots: Count) -> Count:
        """Cycles to pack one block, which shares the caches with its source."""
        run, nbytes = self.vectors.runs[name], self.nbytes[name]
        layout_cost = self._layout_cost(name, run, may_transpose=True)
        each = 1 + max(min(layout_cost, _TO_TRANSPOSE), _OF_A_PACKING_COPY * layout_cost)
        row = ceil_div(self.sizes[run], self.lanes) * each + _TO_START_ROW
        return (
            self.elements[name] / self.sizes[run] * row + _TO_START_GROUP + nbytes * self._miss(nbytes * (slots + 1.5))
        )

    def _adjacent(self, name: str) -> Count:
        """How many of a block's elements lie one after another in its tensor."""
        offset = self.offsets[name]
        if name in self.vectors.lines:  # The next row's lines follow on.
            return self.elements[name]
        if across := self.vectors.panels.get(name):
            down = [axis for axis in offset.variables if axis != across]
            is_whole = math.prod(self.sizes[axis] == self.problem.extents[axis] for axis in down)
            return self._elements(tuple(down)) * np.where(is_whole, self.sizes[across], PANEL_VECTORS * self.lanes)
        length: Count = 1
        for axis in sorted(offset.variables, key=lambda axis: abs(offset.coefficient(axis)) or math.inf):
            length = np.where(length == offset.coefficient(axis), length * self.sizes[axis], length)
        return np.maximum(length, 1 if offset.is_affine else 4 * self.lanes)

    def _layout_cost(self, name: str, lanes: str, may_transpose: bool = False) -> float:
        """What a vector costs beyond a plain load, when it comes straight from its tensor."""
        access, offset = self.problem.accesses[name].access, self.offsets[name]
        masking = _TO_MASK * bool(access.valid != TRUE or self.problem.transfers.unproved_bounds(access))
        if lanes not in access.axes or walks(offset, lanes) or self.vectors.panels.get(name) == lanes:
            return masking + 0.5 * (self.problem.tensors[access.tensor].dtype.bits < 32)
        is_transposed = may_transpose and any(walks(offset, axis) for axis in access.axes)
        return masking + (_TO_TRANSPOSE if is_transposed else _TO_GATHER_LANE * self.lanes)

    def _is_unpacked(self, name: str) -> bool:
        """Whether the buffer is a window on its tensor, and no copy."""
        return name in self.level.moves and self.level.moves[name].pack == "never"

    def _block(self, block: Block, loops: tuple[str, ...], share: Count) -> Count:
        tiling, total = self.tiling, 0.0
        for op in block.ops:
            if isinstance(op, flow.ForOp):
                axis = op.variable.data
                total = total + self._block(op.block, (*loops, axis), share * self._visited(axis))
            elif isinstance(op, flow.IfOp):
                total = total + self._block(op.block, loops, np.minimum(share, self._crossed(op)))
            elif isinstance(op, flow.ExchangeOp):
                rounds = (self.level.spread(op.axis.data) - 1).bit_length()
                joining = _TO_JOIN_THREADS * tiling.trips(tiling.waves())
                total = total + rounds * (self._block(op.block, loops, share) + joining)
            elif isinstance(op, flow.ComputeOp | flow.MaskOp):
                around = [*tiling.waves(), *tiling.steps(loops)]
                work = self._group(op) * passes_over(tiling, op, around)
                total = total + share * (work + _TO_START_GROUP * tiling.trips(around))
        return total

    def _visited(self, axis: str) -> Count:
        """A loop that ends early still runs its last block whole. A length that is looked up is seldom the longest."""
        overshoot, stop = self.sizes[axis] / self.problem.extents[axis] / 2, self.problem.stops.get(axis, FALSE)
        usual = _OF_LONGEST if stop.lookups else 1
        return np.minimum(usual * visited_share(self.tiling, axis) + overshoot, 1)

    def _crossed(self, op: flow.IfOp) -> Count:
        """The share of blocks that a mask's edge crosses."""
        axes = {axis for mask in tile.find(op, flow.MaskOp) for axis in mask.keep.data.variables}
        return sum(self.sizes[axis] / self.problem.extents[axis] for axis in sorted(axes & self.sizes.keys()))

    def _group(self, op: flow.ComputeOp | flow.MaskOp) -> Count:
        """Cycles for one whole block."""
        target = (op.pack if isinstance(op, flow.ComputeOp) else op).slot.data.buffer
        run = self.vectors.runs[target]
        rows = self.elements[target] / self.sizes[run]
        vectors = rows * ceil_div(self.sizes[run], self.lanes)
        if isinstance(op, flow.MaskOp):
            return 2 * vectors + self.nbytes[target] * self.spill
        prices, sources = self.machine.vector.cycles, {step.slot.data.buffer for step in tile.find(op, flow.UnpackOp)}
        each = sum(function_cycles(step.function.data, prices) for step in tile.find(op, tile.MapOp))
        direct = sources.difference(operands_of(op) if op.contraction else ())
        each += sum(
            self._layout_cost(name, run, not op.contraction) for name in sorted(direct) if self._is_unpacked(name)
        )
        spilling = sum(self.nbytes[name] for name in sorted({*sources, target})) * self.spill
        if widening := self.widenings.get(op):  # Its scales wait for the end of a run, in blocks that start on one.
            depth = math.prod(self.sizes[axis] for axis in self.vectors.axes(target) if axis != run)
            return vectors * (each + np.where(depth % widening.run == 0, 0, len(widening.factors)))
        if not op.contraction:
            return vectors * max(each, 1) + rows * _TO_START_ROW + spilling
        sweep, each = self.vectors.sweeps[op], each + 1 + (op.pack.accumulate.data != FALSE)
        if sweep.sums_lanes:
            return vectors * each + self._sum_lanes(op, sweep) + spilling
        return vectors * each + self._sum_vectors(op, sweep) + self.nbytes[target] * self.spill

    def _sum_lanes(self, op: flow.ComputeOp, sweep: Sweep) -> Count:
        """Cycles for a block of a sum that runs along the lanes, which are then folded into one."""
        rows, length = self._elements((*sweep.outer, sweep.rows)), self.sizes[sweep.lanes]
        loads = self._elements(sweep.summed) / length * ceil_div(length, self.lanes)
        each = 1 + sum(self._layout_cost(name, sweep.lanes) for name in operands_of(op) if self._is_unpacked(name))
        tiles = self._elements(sweep.outer) * ceil_div(self.sizes[sweep.rows], ROWS_OF_SUMS)
        return rows * (loads * each + _TO_FOLD_LANES) + tiles * _TO_START_TILE

    def _sum_vectors(self, op: flow.ComputeOp, sweep: Sweep) -> Count:
        """Cycles for a block of a sum whose results lie along the lanes, a tile of registers at a time."""
        rows, columns, depth = self.sizes[sweep.rows], self.sizes[sweep.lanes], self._elements(sweep.summed)
        height, width = register_tile(self.machine, self.level.registers, rows, columns)
        if instruction := self.narrow_dots.get(op):
            depth = depth / np.where(self.sizes[sweep.summed[-1]] % instruction.terms, 1, instruction.terms)
        per_row: Count = _EACH_LOAD
        per_vector: Count = _EACH_LOAD
        streaming: Count = 0.0
        stalls: Count = 0.0
        for name in operands_of(op):
            layout_cost = self._layout_cost(name, sweep.lanes) if self._is_unpacked(name) and not instruction else 0
            if sweep.lanes in self.vectors.axes(name):
                per_vector = per_vector + layout_cost
                streaming = streaming + _LANE_BYTES * self.lanes * self._streaming(name, sweep, depth)
            elif self._is_unpacked(name) and name in self.vectors.lines:
                stalls = stalls + _TO_FIND_LINE / np.gcd(self.vectors.lines[name], self.sizes[sweep.summed[-1]])
                stalls = stalls + self._sliver_misses(height, depth)
            else:
                per_row, stalls = per_row + layout_cost, stalls + self._sliver(name, sweep, height, depth)
        vectors, total = ceil_div(columns, self.lanes), 0.0
        # Whole tiles of sums, and the smaller ones at the block's edges.
        for down, tall in ((rows // height, height), (rows % height > 0, rows % height)):
            for across, wide in ((vectors // width, width), (vectors % width > 0, vectors % width)):
                summing = np.maximum(tall * wide / 2, self.machine.processor.latency_cycles / phases_of(tall * wide))
                loading = tall * per_row + wide * per_vector
                step = _nearly_the_largest(summing, loading, wide * streaming)
                total = total + down * across * (depth * (step + _TO_STEP + tall * stalls) + _TO_START_TILE)
        return total * self._elements(sweep.outer)

    def _sliver(self, name: str, sweep: Sweep, height: Count, depth: Count) -> Count:
        """Cycles for each element of the broadcast operand, which shares the first cache with the passing stream."""
        nearest = self.machine.processor.caches[0]
        if self._is_unpacked(name) and not walks(self.offsets[name], sweep.summed[-1]):
            return _LINE_BYTES / height * self._miss(2 * depth * self._crowding(name, sweep.summed[-1]))
        is_crowded = self._is_unpacked(name) and self._crowding(name, sweep.rows) * nearest.ways >= nearest.size // 2
        return self._sliver_misses(height, depth) + is_crowded * _TO_REFETCH

    def _sliver_misses(self, height: Count, depth: Count) -> Count:
        """The stream takes as much of the first cache as the sliver does. The second cache always has room."""
        footprint = 2 * _LANE_BYTES * height * depth
        return 2 * self._miss(np.minimum(footprint, 2 * self.machine.processor.caches[0].size))

    def _streaming(self, name: str, sweep: Sweep, depth: Count) -> Count:
        """Cycles a byte, as each row of tiles reads the streamed operand again."""
        row = _LANE_BYTES * self.sizes[sweep.lanes]
        if self.vectors.has_few_rows(sweep) and (name in self.vectors.panels or name not in self.problem.accesses):
            return 0.0
        if self._is_unpacked(name) and name not in self.vectors.panels:
            return _UNPACKED * self._miss(depth * np.maximum(row + _LINE_BYTES, self._crowding(name, sweep.summed[-1])))
        return _UNEVEN * self._miss(depth * row)

    def _crowding(self, name: str, axis: str) -> int:
        """The bytes of cache that each step along `axis` uses up, as a power of two apart means the same sets."""
        stride = _LANE_BYTES * self.offsets[name].coefficient(axis)
        return max(math.gcd(stride, _PAGE_BYTES), min(stride, self.machine.processor.caches[0].line_bytes))
