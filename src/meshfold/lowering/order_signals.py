"""For machines whose signals carry no name: engines meet wherever a queue changes hands.

    reader: push a; compute: wait a      =>      reader: push a; signal compute; compute: receive; wait a

A signal says only who sent it, so two engines must send and receive theirs in one order. Here both sides of each
signal stand at one point of the common loop nest. The writer of a queue signals when it has pushed a block, and the
reader when it arrives at the same point, done with the block before. A writer with a spare slot waits for that after
it has pushed, and so works one block ahead; one without waits before it writes. Movers that share a
tensor whose accesses are ordered meet before each of them.

The signals from one engine to another are a queue of empty blocks. Once they are in, no other queue ever blocks.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.dtypes import i8
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, Expr, expr
from meshfold.ir.flow import Buffer, Program, when
from meshfold.lowering.editing import engine_of, on
from meshfold.machine.machine import COMPUTE, Machine
from meshfold.plan.nest import Nest

_UNREAD_SIGNALS = 1024


class _Queue(NamedTuple):
    writer: str
    reader: str
    sets: int
    """How many of the sets of blocks that the reader pops together fit in the queue."""
    set_size: int
    starts_set: Expr


def order_signals(program: Program, nest: Nest) -> None:
    if nest.machine.header.signals != "ordered":
        return
    queues, ops = _queues(program), list(tile.find(program, flow.CountingOp))
    ordered = nest.problem.kernel.signature.data.ordered

    def signal(sender: str, receiver: str) -> tuple[list[Operation], list[Operation]]:
        return _signal(program, nest.machine, sender, receiver)

    for op in ops:
        if (queue := queues.get(op.subject.data)) is None:
            continue
        if isinstance(op, flow.ReserveOp):
            needs_room = _needs_room(queue, op.count.data.const)
            if needs_room != FALSE:
                send, receive = signal(queue.reader, queue.writer)
                Rewriter.insert_op(when(needs_room, *send, *receive), InsertPoint.before(op))
        elif isinstance(op, flow.PushOp):
            run = [queues[push.subject.data] for push in _pushes_from(op, queues)]
            if any(later[:2] == queue[:2] and later.sets >= min(queue.sets, 2) for later in run[1:]):
                continue
            pushed, seen = signal(queue.writer, queue.reader)
            arrived, awaited = signal(queue.reader, queue.writer) if queue.sets > 1 else ([], [])
            Rewriter.insert_op([*pushed, *arrived, *seen, *awaited], InsertPoint.after(op))
    transfers = [op for op in tile.find(program, flow.TensorTransferOp) if op.access.data.tensor in ordered]
    for transfer in transfers:
        others = {engine_of(op) for op in transfers if op.access.data.tensor == transfer.access.data.tensor}
        for other in sorted(others - {engine_of(transfer)}):
            send, receive = signal(other, engine_of(transfer))
            Rewriter.insert_op([*send, *receive], InsertPoint.before(transfer))


def _queues(program: Program) -> dict[str, _Queue]:
    first: dict[tuple[type, str], flow.CountingOp] = {}
    for op in tile.find(program, flow.CountingOp):
        first.setdefault((type(op), op.subject.data), op)
    found = {}
    for name, buffer in program.buffers.items():
        push, wait, pop = (first.get((kind, name)) for kind in (flow.PushOp, flow.WaitOp, flow.PopOp))
        if push and wait and pop:
            size = pop.count.data.const
            found[name] = _Queue(engine_of(push), engine_of(pop), buffer.slots // size, size, wait.count.data.equals(1))
    return found


def _needs_room(queue: _Queue, count: int) -> Expr:
    """Whether a writer that reserves `count` slots must first hear that the reader has caught up."""
    if queue.set_size == 1:
        return expr(int(queue.sets <= count))
    return queue.starts_set if queue.sets == count == 1 else FALSE


def _pushes_from(op: Operation | None, queues: dict[str, _Queue]) -> Iterator[flow.PushOp]:
    """Adjacent pushes, for which one meeting is enough."""
    while isinstance(op, flow.PushOp) and op.subject.data in queues:
        yield op
        op = op.next_op


def _signal(program: Program, machine: Machine, sender: str, receiver: str) -> tuple[list[Operation], list[Operation]]:
    """The sender's operations, and the receiver's."""
    ends = [engine.split(".") if engine else [machine.leaf, COMPUTE] for engine in (sender, receiver)]
    name = ".".join([*ends[0], "to", *ends[1]])
    level = min((level for level, _ in ends), key=machine.depth)
    program.declare(Buffer(name, (UNIT, UNIT), i8, queue=True, level=level, shape=(0, 0), slots=_UNREAD_SIGNALS))
    sides: list[list[Operation]] = [[flow.ReserveOp(name), flow.PushOp(name)], [flow.WaitOp(name), flow.PopOp(name)]]
    sending, receiving = (
        ops if end[1] == COMPUTE else on(end[0], end[1], ops) for end, ops in zip(ends, sides, strict=True)
    )
    return sending, receiving
