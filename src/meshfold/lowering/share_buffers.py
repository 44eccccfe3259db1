"""Lets values share a buffer when their lives do not overlap, as a register allocator would.

    t = 0; for k: { t2 = t; t2 += a @ b; t = t2 }; c = t      =>      reserve c; for k: c = a @ b, adding if k > 0

Copies are coalesced first, so an accumulator is updated in place and, where the types agree, is the very
slot that is written out. An accumulator that starts at zero is not cleared: its first step overwrites it.
"""

from collections.abc import Iterable

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr import TRUE, var
from meshfold.ir.flow import Program, Slot
from meshfold.ir.ranges import bounds
from meshfold.ir.simplify import constant_of
from meshfold.lowering import symbols
from meshfold.lowering.liveness import Interference, reads_of
from meshfold.plan.problem import Problem


def share_buffers(program: Program, problem: Problem) -> None:
    sharing = _Sharing(program)
    sharing.coalesce_copies()
    # A short length may leave some of the cores that share its loop without a step.
    may_be_empty = problem.lengths.keys() & {merge.axis.data for merge in tile.find(program, flow.MergeOp)}
    for loop in tile.find(program, flow.ForOp):
        if bounds(loop.count.data, problem.extents)[0] > 0 and loop.variable.data not in may_be_empty:
            _skip_clearing(loop)
    sharing.reuse_scratch()
    for declaration in tile.find(program, flow.BufferOp):
        if declaration.buffer.data.name not in sharing.buffers:
            Rewriter.erase_op(declaration)
    sharing.reserve_outgoing_slots()


class _Sharing:
    def __init__(self, program: Program) -> None:
        self.program, self.buffers = program, program.buffers
        self.senders: dict[str, Operation] = {op.subject.data: op for op in tile.find(program, flow.StoreOp)}
        self.senders |= {name: op for op in tile.find(program, flow.ExchangeOp) for name in op.partial.data}
        self.interference = Interference(program, self._clashing)

    def coalesce_copies(self) -> None:
        """Those in the deepest loops go first, as they cost the most."""
        copies = [op for op in tile.find(self.program, flow.ComputeOp) if self._copied(op)]
        for copy in sorted(copies, key=lambda op: -_loop_depth(op)):
            source, target = self._copied(copy), copy.target
            if source == target or self._try_merge(target, source) or self._try_merge(source, target):
                Rewriter.erase_op(copy)

    def reuse_scratch(self) -> None:
        scratch = [name for name, buffer in self.buffers.items() if not buffer.queue]
        for position, name in enumerate(scratch):
            for earlier in scratch[:position]:
                if earlier in self.buffers and self._try_merge(earlier, name):
                    break

    def reserve_outgoing_slots(self) -> None:
        """Only now is it known where each is first written."""
        for name, sender in self.senders.items():
            assert sender.parent
            first = next(op for op in sender.parent.ops if name in _touched(op))
            Rewriter.insert_op(flow.ReserveOp(name), InsertPoint.before(first))

    def _copied(self, op: flow.ComputeOp) -> str:
        """The buffer that `op` merely copies, if it does."""
        unpack, *middle, _ = op.body.ops
        target = self.buffers[op.target]
        if not isinstance(unpack, flow.UnpackOp) or op.accumulates:
            return ""
        source = self.buffers[unpack.slot.data.buffer]
        alike = _kind(source) == _kind(target)
        idle = all(
            isinstance(step, tile.MapOp) and step.function.data == "copy" and tile.dtype_of(step.result) == target.dtype
            for step in middle
        )
        return source.name if alike and idle else ""

    def _try_merge(self, kept: str, dropped: str) -> bool:
        keeper, other = self.buffers[kept], self.buffers[dropped]
        if other.queue or dropped in self.interference.neighbours[kept] or _kind(keeper) != _kind(other):
            return False
        if keeper.queue and not (kept in self.senders and self._only_while_reserved(dropped, self.senders[kept])):
            return False
        shared = Slot(kept, "back" if keeper.queue else "")
        tile.replace_held(self.program, flow.SlotAttr, lambda slot: shared if slot.buffer == dropped else slot)
        self.interference.join(kept, dropped)
        del self.buffers[dropped]
        return True

    def _only_while_reserved(self, name: str, sender: Operation) -> bool:
        """A slot is the writer's from the start of its block until it is stored. The root keeps a partial."""
        assert sender.parent
        ops = list(sender.parent.ops)
        allowed = ops if isinstance(sender, flow.MergeOp) else ops[: ops.index(sender)]
        return _mentions(name, [self.program]) == _mentions(name, allowed)

    def _clashing(self, op: Operation, live: set[str]) -> set[str]:
        """A copy may lie on its source. So may any result that is made tile by tile, if the source dies."""
        if not isinstance(op, flow.ComputeOp):
            return live
        return live | reads_of(op) if op.contraction else live - {self._copied(op)}


def _kind(buffer: flow.Buffer) -> tuple[object, ...]:
    return buffer.layout, buffer.dtype, buffer.format


def _touched(op: Operation) -> list[str]:
    return [slot.buffer for inner in tile.walk(op) for slot in flow.slots_of(inner)]


def _mentions(name: str, ops: Iterable[Operation]) -> int:
    return sum(_touched(op).count(name) for op in ops)


def _loop_depth(op: Operation) -> int:
    parent = op.parent_op()
    return 1 + _loop_depth(parent) if parent else 0


def _skip_clearing(loop: flow.ForOp) -> None:
    """For a loop that is sure to take a step: the first overwrites an accumulator, in place of adding to zeros."""
    for update in loop.block.ops:
        if not isinstance(update, flow.ComputeOp) or update.pack.accumulate.data != TRUE:
            continue
        name, before = update.target, loop.prev_op
        while before and name not in _touched(before):
            before = before.prev_op
        if isinstance(before, flow.ComputeOp) and constant_of(before.pack.value) == 0 and _mentions(name, [loop]) == 1:
            Rewriter.erase_op(before)
            update.pack.accumulate = ExprAttr(var(symbols.step(loop.variable.data)) > 0)
