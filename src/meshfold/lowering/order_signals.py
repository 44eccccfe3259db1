"""For machines whose signals carry no name: engines meet wherever a queue changes hands.

    reader: push a; compute: wait a      =>      reader: push a; signal compute; compute: receive; wait a

A signal says only who sent it, so two engines must send and receive theirs in one order. Here both sides of each
signal stand at one point of the common loop nest. The writer of a queue signals when it has pushed a block, and the
reader when it arrives at the same point, done with the block before. A writer with a spare slot waits for that after
it has pushed, and so works one block ahead; one without waits before it writes. Movers that share a
tensor whose accesses are ordered meet before each of them.

The signals from one engine to another are a queue of empty blocks. Once they are in, no other queue ever blocks.
"""

from collections.abc import Callable, Container, Iterator
from functools import partial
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
"""The slots of a queue of signals. They take no room, so there are enough that a sender need not wait."""


_Signal = Callable[[str, str], tuple[list[Operation], list[Operation]]]
"""`_signal`, within one Program."""


class _Queue(NamedTuple):
    writer: str
    reader: str
    sets: int
    """How many of the sets of blocks that the reader pops together fit in the queue."""
    set_size: int
    starts_set: Expr
    """Whether the current block is the first of its set."""


def order_signals(program: Program, nest: Nest) -> None:
    if nest.machine.header.signals != "ordered":
        return
    queues, signal = _queues(program), partial(_signal, program, nest.machine)
    for op in tile.find(program, flow.CountingOp):
        if isinstance(op, flow.ReserveOp) and op.subject.data in queues:
            _meet_for_room(op, queues[op.subject.data], signal)
        elif isinstance(op, flow.PushOp) and op.subject.data in queues:
            _meet_after_push(op, queues, signal)
    _meet_before_ordered_transfers(program, nest.problem.kernel.signature.data.ordered, signal)


def _meet_for_room(reserve: flow.ReserveOp, queue: _Queue, signal: _Signal) -> None:
    needs_room = _needs_room(queue, reserve.count.data.const)
    if needs_room != FALSE:
        send, receive = signal(queue.reader, queue.writer)
        Rewriter.insert_op(when(needs_room, *send, *receive), InsertPoint.before(reserve))


def _meet_after_push(push: flow.PushOp, queues: dict[str, _Queue], signal: _Signal) -> None:
    queue, *later = (queues[each.subject.data] for each in _pushes_from(push, queues))
    if any(_meeting_serves(each, queue) for each in later):
        return
    pushed, seen = signal(queue.writer, queue.reader)
    arrived, awaited = signal(queue.reader, queue.writer) if queue.sets > 1 else ([], [])
    Rewriter.insert_op([*pushed, *arrived, *seen, *awaited], InsertPoint.after(push))


def _meeting_serves(queue: _Queue, other: _Queue) -> bool:
    """Whether the signals after a push to `queue` include all that one to `other` needs."""
    joins_same_engines = queue.writer == other.writer and queue.reader == other.reader
    return joins_same_engines and queue.sets >= min(other.sets, 2)


def _meet_before_ordered_transfers(program: Program, ordered: Container[str], signal: _Signal) -> None:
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
    ends = [_level_and_name(engine, machine) for engine in (sender, receiver)]
    name = ".".join([*ends[0], "to", *ends[1]])
    level = min((level for level, _ in ends), key=machine.depth)
    program.declare(Buffer(name, (UNIT, UNIT), i8, queue=True, level=level, shape=(0, 0), slots=_UNREAD_SIGNALS))
    sending = _run_by(*ends[0], flow.ReserveOp(name), flow.PushOp(name))
    receiving = _run_by(*ends[1], flow.WaitOp(name), flow.PopOp(name))
    return sending, receiving


def _run_by(level: str, engine: str, *ops: Operation) -> list[Operation]:
    return list(ops) if engine == COMPUTE else on(level, engine, ops)


def _level_and_name(engine: str, machine: Machine) -> tuple[str, str]:
    if not engine:
        return machine.leaf, COMPUTE
    level, name = engine.split(".")
    return level, name
