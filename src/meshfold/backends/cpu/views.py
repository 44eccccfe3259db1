"""Where the elements of each block lie: in a tensor, or packed in a thread's workspace."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from meshfold.backends.code import stride_of
from meshfold.dtypes import DType, f32, i32
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.expr import TRUE, Expr, all_of, expr, var
from meshfold.ir.flow import Program
from meshfold.lowering.vectorize import Vectors, operands_of, register_tile, walks
from meshfold.plan.native import flat_offset, panel_of
from meshfold.plan.nest import Nest
from meshfold.plan.tiling import Loop, ceil_div, round_up
from meshfold.support.forking import cached_property
from meshfold.support.slabs import ALIGNMENT

_LEAST_DEALT = 1 << 22
"""Lanes of work. A thread starts each piece with cold caches, which less would not repay."""
_CROWDED_CACHE = 0.75
"""Tensors that take more than this part of the last cache are taken not to stay in it."""
_LEAST_STREAMED_BYTES = 8 * ALIGNMENT
"""Of a row of a block, for its stores to bypass the caches."""


class Words(NamedTuple):
    """Each of a format's elements has so many neighbours along `axis`, the first in its lowest bits."""

    axis: str
    terms: int
    held: DType


@dataclass(frozen=True)
class Format:
    """The order of a block's elements from some address."""

    dtype: DType
    offset: Expr
    run: str
    """The axis along which elements are adjacent, if there is one."""
    access: Access | None = None
    """For a tensor, where positions count from its start. In a buffer they count from the block's."""
    inside: Expr = TRUE
    """What must be checked of a tensor's indices as the kernel runs."""
    panel: int = 0
    """The elements along `run` that are adjacent, if not all."""
    elements: int = 0
    is_far: bool = False
    """Whether it is likely to lie beyond the second cache."""
    bypasses_caches: int = 0
    """If stores go straight to memory, which spares reading their lines: the alignment that this needs."""
    words: Words | None = None

    @property
    def nbytes(self) -> int:
        return int(round_up(self.dtype.nbytes(self.elements), ALIGNMENT))

    @property
    def valid(self) -> Expr:
        return self.access.valid if self.access else TRUE

    @property
    def is_masked(self) -> bool:
        return self.valid != TRUE or self.inside != TRUE

    @cached_property
    def axes(self) -> frozenset[str]:
        return self.offset.variables | self.valid.variables | self.inside.variables

    def walks(self, axis: str) -> bool:
        return walks(self.offset, axis) if self.access and not self.panel else axis == self.run

    def stride(self, axis: str) -> int | None:
        """The elements between neighbours along `axis`, if that is always the same."""
        return stride_of(self.offset, axis)


class BlockNumber(NamedTuple):
    current: Expr
    total: int


class Storage:
    """The format and the place of each of a Program's buffers."""

    def __init__(self, program: Program, nest: Nest) -> None:
        self.nest, self.machine, self.level = nest, nest.machine, nest.levels[nest.machine.leaf]
        self.vectors, self.buffers = Vectors(program, nest.problem), program.buffers
        self.packs = {name: move.pack for name, move in self.level.moves.items() if name in self.buffers}
        self.tensor_bytes = sum(tensor.dtype.nbytes(tensor.size) for tensor in nest.problem.tensors.values())
        self.near_bytes = self.machine.processor.caches[:2][-1].size
        self.is_far = self.tensor_bytes > self.near_bytes
        self.narrow_dots = {
            op: instruction
            for op, instruction in self.vectors.narrow_dots(self.packs).items()
            if self.spacing(self.vectors.sweeps[op].summed[-1]) % instruction.terms == 0
        }
        self.formats = {name: self._format(name) for name in self.buffers}
        for name in self._streamed_out(program):
            form, lanes = self.formats[name], self.machine.vector.lanes
            if all(factor % lanes == 0 for axis, factor in form.offset.terms if axis != form.run):
                self.formats[name] = replace(form, bypasses_caches=form.dtype.nbytes(lanes))
        self.addresses, self.workspace_bytes = _end_to_end(self._sizes_in_workspace())
        shared = dict.fromkeys(program.semaphores, ALIGNMENT)
        for send in tile.find(program, flow.SendOp):
            shared[send.target.data.buffer] = self.formats[send.target.data.buffer].nbytes
        self.shared_addresses, self.shared_bytes = _end_to_end(shared)
        """In each instance's part of the memory through which partial results pass."""
        self.reads = {op.slot.data.buffer: op for op in tile.find(program, flow.ReadOp)}
        self.packed_once = [name for name in self.reads if self.packs[name] == "once"]

    def block(self, axis: str) -> int:
        return 1 if axis == UNIT else int(self.nest.block(axis, self.machine.leaf))

    @cached_property
    def dealt_loop(self) -> Loop | None:
        """The loop of waves whose steps go to threads as those come free. Each must be long, and need no other."""
        nest, leaf = self.nest, self.machine.leaf
        loop = next((loop for loop in nest.waves() if nest.cuts[loop].trips > 1), None)
        if not loop or self.level.used == 1 or nest.split_axes():
            return None
        is_held = any(loop in nest.residency(access, leaf).held for access in nest.problem.accesses.values())
        is_ordered = any(access.is_ordered for access in nest.problem.accesses.values())
        values = (tile.axes_of(*op.operands, *op.results) for op in tile.find(nest.problem.kernel, tile.ValueOp))
        lanes = max(math.prod(map(nest.problem.extents.__getitem__, axes)) for axes in values)
        is_long = lanes >= _LEAST_DEALT * self.level.used * nest.cuts[loop].trips
        return loop if is_long and not is_held and not is_ordered else None

    def spacing(self, axis: str) -> int:
        """What every block's start is a multiple of. It is 0 if there is only one."""
        cut = self.nest.cuts.get(Loop(axis, self.machine.leaf))
        if not cut or cut.block >= self.nest.problem.extents[axis]:
            return 0
        return math.gcd(cut.block, cut.share) if self.level.spread(axis) > 1 else int(cut.block)

    def register_tile(self, rows: str, columns: str) -> tuple[int, int]:
        height, width = register_tile(self.machine, self.level.registers, self.block(rows), self.block(columns))
        return int(height), int(width)

    def of_tensor(self, access: Access) -> Format:
        problem = self.nest.problem
        offset = flat_offset(problem, access)
        inside = all_of((index >= 0) & (index < size) for index, size in problem.transfers.unproved_bounds(access))
        panel = panel_of(problem, access, access.layout[-1])
        if panel:
            run = access.layout[-1]
        else:
            run = next((axis for axis in reversed(access.layout) if walks(offset, axis)), UNIT)
        tensor = problem.tensors[access.tensor]
        return Format(tensor.dtype, offset, run, access, inside, panel, tensor.size, self.is_far)

    def loops_of(self, name: str) -> list[Loop]:
        """The loops that move an access on to another block, outermost first."""
        nest = self.nest
        return nest.residency(nest.problem.accesses[name], self.machine.leaf).moving

    def block_number(self, name: str) -> BlockNumber:
        """Which of all an access's blocks the current one is, in the order of their use, and how many there are."""
        nest, loops = self.nest, self.loops_of(name)
        digits = [(nest.rank(*loop), self.level.spread(loop.axis)) for loop in loops]
        digits += [(nest.counter(loop), nest.cuts[loop].trips) for loop in loops]
        number = expr(0)
        for digit, base in digits:
            number = number * base + digit
        return BlockNumber(number, math.prod(base for _, base in digits))

    def _sizes_in_workspace(self) -> dict[str, int]:
        unwritten = {widening.buffer for widening in self.vectors.widenings.values()}
        return {
            name: 0 if name in unwritten else buffer.slots * self.formats[name].nbytes
            for name, buffer in self.buffers.items()
            if self.packs.get(name, "always") == "always"
        }

    def _streamed_out(self, program: Program) -> Iterator[str]:
        """The results that one pass writes in order, and that the last cache could not keep beside their inputs."""
        if self.tensor_bytes > _CROWDED_CACHE * self.machine.processor.caches[-1].size:
            touches = Counter(slot.buffer for op in program.walk() for slot in flow.slots_of(op))
            for op in tile.find(program, flow.ComputeOp):
                name = op.pack.slot.data.buffer
                form = self.formats[name]
                is_long = form.dtype.nbytes(self.block(form.run)) >= _LEAST_STREAMED_BYTES
                if form.access and is_long and not op.contraction and touches[name] == 2:  # The other is the write.
                    yield name

    def _format(self, name: str) -> Format:
        """A streamed operand of a product lies in panels as wide as a tile of sums, each in the order of its steps."""
        if self.packs.get(name) == "never":
            return self.of_tensor(self.nest.problem.accesses[name].access)
        dtype, run, words = self._elements(name)
        lanes = self.machine.vector.lanes
        others = [axis for axis in self.vectors.axes(name) if axis != run]
        length, panel = round_up(self.block(run), lanes), 0
        if sweep := self.vectors.streamed.get(name):
            width = self.register_tile(sweep.rows, run)[1] * lanes
            others.sort(key=lambda axis: sweep.summed.index(axis) if axis in sweep.summed else -1)
            panel = width if width < length else 0
        along_run = expr(0) if run == UNIT else var(run)
        offset = along_run % panel if panel else along_run
        size = panel or self._unaliased(length, dtype)
        for axis in reversed(others):
            together = words.terms if words and axis == words.axis else 1
            offset += var(axis) // together * size
            size = size * self.block(axis) // together
        if panel:
            size = self._unaliased(size, dtype)
            offset += var(run) // panel * size
            size *= ceil_div(length, panel)
        is_far = dtype.nbytes(size) > self.near_bytes // 2
        return Format(dtype, offset, run, panel=panel, elements=size, is_far=is_far, words=words)

    def _elements(self, name: str) -> tuple[DType, str, Words | None]:
        """A packed buffer's type, the axis along which it runs, and how its words are made up if it has any."""
        dtype, run, words = self.buffers[name].dtype, self.vectors.runs[name], None
        if dtype.is_float:
            dtype = f32  # Narrow floats are widened once, as they are packed.
        for op, instruction in self.narrow_dots.items():
            depth = self.vectors.sweeps[op].summed[-1]
            if name in operands_of(op) and name in self.vectors.streamed:
                dtype, words = i32, Words(depth, instruction.terms, instruction.held)
            elif name in operands_of(op):
                dtype, run = instruction.held, depth
        return dtype, run, words

    def _unaliased(self, pitch: int, dtype: DType) -> int:
        """Rows a large power of two apart would fall on a few of the nearest cache's sets."""
        cache = self.machine.processor.caches[0]
        crowds = dtype.nbytes(pitch) % max(cache.size // cache.ways // 4, ALIGNMENT) == 0
        return pitch + ALIGNMENT * 8 // dtype.bits if crowds else pitch


def _end_to_end(sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """Where each starts, and where the last ends."""
    *starts, end = accumulate(sizes.values(), initial=0)
    return dict(zip(sizes, starts, strict=True)), end
