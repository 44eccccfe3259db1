"""A Program as an LLVM module. A thread does its own transfers, in order, so queues need no waiting.

    void kernel(void **tensors, void *workspace, int64_t instance, int64_t *fault)

runs one instance: a place in the plan's fold, for all its waves or for some. `tensors` has the kernel's, then an array
for each access that is packed once, which `pack`, with the same arguments, fills. If a loop is split, the memory that
instances share is next. Any run-time lengths come last, as an array of `int64_t`.
"""

import itertools
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

from llvmlite import ir
from xdsl.ir import Operation

from meshfold.backends.cpu import copies, functions, groups
from meshfold.backends.cpu.blocks import Block
from meshfold.backends.cpu.code import I8, I64, POINTER, Code, Value, index
from meshfold.backends.cpu.contractions import Contraction
from meshfold.backends.cpu.exchange import Exchange
from meshfold.backends.cpu.indices import Indices, Table
from meshfold.backends.cpu.memory import BlockInMemory
from meshfold.backends.cpu.numbers import STORED
from meshfold.backends.cpu.prefetch import between_passes
from meshfold.backends.cpu.views import Storage
from meshfold.backends.interface import unexpected
from meshfold.dtypes import f16
from meshfold.ir import flow, tile
from meshfold.ir.expr import all_of
from meshfold.ir.flow import Program, Slot
from meshfold.lowering.pipeline import lower
from meshfold.plan.nest import Nest
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem


@dataclass(frozen=True)
class Needs:
    """What a module must be given to run."""

    instances: int
    workspace_bytes: int
    packed: tuple[int, ...]
    """For each access that is packed once, the bytes of the packed copy."""
    threads: int
    shared_bytes: int
    """Zeros. If there are any, the instances wait for each other, and must all run at once."""


def check_kernel(problem: Problem) -> None:
    """Refuses, by name, what has no native form."""
    name, processor = problem.machine.name, problem.machine.processor
    has_f16 = not processor.triple.startswith("x86") or "+f16c" in processor.features
    known = [dtype for dtype in STORED if dtype is not f16 or has_f16]
    for op in problem.kernel.walk():
        dtypes = [tile.dtype_of(value) for value in (*op.results, *op.operands)]
        if isinstance(op, tile.StoreOp):
            dtypes.append(problem.tensors[op.access.data.tensor].dtype)
        for dtype in dtypes:
            if dtype not in known:
                raise tile.refuse(op, f"{name} has no {dtype}. Use one of {', '.join(map(str, known))}.")
        if isinstance(op, tile.MapOp) and not functions.is_known(op.function.data, dtypes):
            raise tile.refuse(op, f"{name} has no {op.function.data} of {dtypes[-1]}. Convert its arguments first.")


def build_module(problem: Problem, plan: Plan) -> tuple[str, Needs]:
    check_kernel(problem)
    program, nest = lower(problem, plan, until="assign-addresses"), Nest(problem, plan)
    storage, module = Storage(program, nest), ir.Module("meshfold")
    module.triple = problem.machine.processor.triple
    _Function(module, "kernel", storage).run(program)
    _Function(module, "pack", storage).pack()
    packed = tuple(storage.block_number(name).total * storage.formats[name].nbytes for name in storage.packed_once)
    threads = storage.level.used
    pieces = int(nest.cuts[storage.dealt_loop].trips) if storage.dealt_loop else 1
    needs = Needs(
        instances=threads * pieces,
        workspace_bytes=storage.workspace_bytes,
        packed=packed,
        threads=threads,
        shared_bytes=threads * storage.shared_bytes,
    )
    return str(module), needs


class _Function:
    def __init__(self, module: ir.Module, name: str, storage: Storage) -> None:
        self.storage, self.nest, self.lanes = storage, storage.nest, storage.machine.vector.lanes
        self.code = code = Code(module, name, tensors=POINTER, workspace=POINTER, instance=I64, fault=POINTER)
        table, self.workspace, instance, self.fault = code.arguments
        problem, grid = self.nest.problem, self.nest.grids[storage.machine.leaf]
        # Each loads the table's next entry, in the order that the head of this file gives.
        pointers = (code.load(code.at(table, number, POINTER), typ=POINTER) for number in itertools.count())
        self.tensors = {name: next(pointers) for name in problem.tensors}
        self.packed = {name: next(pointers) for name in storage.packed_once}
        shared = next(pointers) if storage.shared_bytes else None

        self.piece = code.udiv(instance, index(grid.used))
        """Which step of the dealt loop this instance takes."""
        instance = code.urem(instance, index(grid.used))
        within, line = code.urem(instance, index(grid.width)), code.udiv(instance, index(grid.width))
        self.values = dict(zip(grid.extents, (within, line) if grid.along == "x" else (line, within), strict=True))
        """Of all that an expression may name: variables, tables and lengths."""
        self.values |= {f"@{name}": Table(self.tensors[name], problem.tensors[name]) for name in problem.kernel.tables}
        if problem.kernel.dims:
            lengths = next(pointers)
            for number, name in enumerate(problem.kernel.dims):
                self.values[f"#{name}"] = code.load(code.at(lengths, number, I64), typ=I64)
        self.ranges = {**problem.extents, **self.nest.ranges}
        self.scalars = Indices(code, self.values, self.ranges)
        self.exchange = Exchange(code, storage, self.scalars, shared, instance)
        rings = [name for name in storage.addresses if storage.buffers[name].slots > 1]
        self.cursors = {(name, end): code.variable(index(0)) for name in rings for end in ("front", "back")}

    def run(self, program: Program) -> None:
        self.coming = between_passes(program, self.storage)
        self._statements(program.statements)
        if any(form.bypasses_caches for form in self.storage.formats.values()):
            self.code.fence("seq_cst")  # Such stores are not otherwise in order with the signal that the work is done.
        self.code.ret_void()

    def pack(self) -> None:
        """Of the instances that use a block, the first packs it."""
        nest, leaf = self.nest, self.storage.machine.leaf
        for name in self.storage.packed_once:
            read, loops = self.storage.reads[name], self.storage.loops_of(name)
            others = set(nest.problem.axes) - read.access.data.axes
            with ExitStack() as scopes:
                is_first = all_of(nest.rank(axis, leaf).equals(0) for axis in others)
                scopes.enter_context(self.code.when(self.scalars.test(is_first)))
                scopes.enter_context(self.code.when(self.code.compare(self.piece, "==", 0)))
                for loop in loops:
                    self.values[str(loop)] = scopes.enter_context(self.code.loop(nest.cuts[loop].trips, str(loop)))
                self._work(read)
        self.code.ret_void()

    def _statements(self, statements: Iterable[Operation]) -> None:
        code = self.code
        for op in statements:
            match op:
                case flow.ForOp() if op.variable.data == str(self.storage.dealt_loop):
                    self.values[op.variable.data] = self.piece
                    with code.when(code.compare(self.piece, "<", self.scalars.scalar(op.count.data))):
                        self._statements(op.block.ops)
                case flow.ForOp():
                    count = op.count.data
                    trips = count.const if count.is_const else self.scalars.scalar(count)
                    with code.loop(trips, op.variable.data) as counter:
                        self.values[op.variable.data] = counter
                        self._statements(op.block.ops)
                case flow.IfOp():
                    with code.when(self.scalars.test(op.condition.data)):
                        self._statements(op.block.ops)
                case flow.PushOp() | flow.PopOp():
                    name, end = op.subject.data, "back" if isinstance(op, flow.PushOp) else "front"
                    if (name, end) in self.cursors:
                        code.store(self._place_in_ring(Slot(name, end, op.count.data)), self.cursors[name, end])
                case flow.ReadOp() | flow.WriteOp():
                    if self.storage.packs[op.slot.data.buffer] == "always":
                        self._work(op)
                case flow.ComputeOp() | flow.MaskOp():
                    if all(op is not widening.group for widening in self.storage.vectors.widenings.values()):
                        self._work(op)
                case flow.SignalOp():
                    self.exchange.signal(op)
                case flow.AcquireOp():
                    self.exchange.acquire(op)
                case flow.SendOp():
                    self.exchange.send(op, self._view(op.source.data).base)
                case flow.ReserveOp() | flow.WaitOp() | flow.AwaitOp():
                    pass
                case _:
                    raise unexpected(op, "the LLVM back end")

    def _work(self, op: flow.TensorTransferOp | flow.ComputeOp | flow.MaskOp) -> None:
        block = Block(self.code, self.values, self.ranges, op.span.data)
        with block.unless_empty():
            if isinstance(op, flow.MaskOp):
                groups.mask(op, block, self._view(op.slot.data), self.lanes)
            elif isinstance(op, flow.TensorTransferOp):
                name = op.slot.data.buffer
                ends = [self._tensor(name), self._view(op.slot.data)]
                source, target = ends if isinstance(op, flow.ReadOp) else ends[::-1]
                copies.copy(block, source, target, self.lanes)
            else:
                group = groups.Group(op, block, self._view, self.coming.get(op, ()))
                if op.contraction:
                    Contraction(group, self.storage, self._view, self._tensor).write()
                else:
                    groups.compute(group, self.lanes)

    def _tensor(self, name: str) -> BlockInMemory:
        form = self.storage.of_tensor(self.nest.problem.accesses[name].access)
        assert form.access
        number = list(self.nest.problem.accesses).index(name) + 1  # 0 is no fault.
        return BlockInMemory(self.tensors[form.access.tensor], form, form.dtype, (self.fault, number))

    def _view(self, slot: Slot) -> BlockInMemory:
        code, storage, name = self.code, self.storage, slot.buffer
        form = storage.formats[name]
        if form.access:
            return self._tensor(name)._replace(format=form)
        if name in storage.shared_addresses:
            base, place = self.exchange.address(name), index(0)
        elif name in self.packed:
            base, place = self.packed[name], self.scalars.scalar(storage.block_number(name).current)
        else:
            base, place = code.at(self.workspace, storage.addresses[name], I8), self._place_in_ring(slot)
        return BlockInMemory(code.at(base, code.times(place, form.nbytes), I8), form, storage.buffers[name].dtype)

    def _place_in_ring(self, slot: Slot) -> Value:
        if (slot.buffer, slot.end) not in self.cursors:
            return index(0)
        code = self.code
        place = code.add(code.load(self.cursors[slot.buffer, slot.end], typ=I64), self.scalars.scalar(slot.offset))
        return code.urem(place, index(self.storage.buffers[slot.buffer].slots))
