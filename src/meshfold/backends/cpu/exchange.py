"""How threads that split a loop hand over their partial results: through memory that they share, with counters."""

import os
from collections.abc import Iterator
from itertools import product

from meshfold.backends.cpu.code import BIT, I8, I32, I64, POINTER, VOID, Code, Value, constant, index
from meshfold.backends.cpu.indices import Indices
from meshfold.backends.cpu.views import Storage
from meshfold.ir import flow

_SPINS_BEFORE_YIELDING = 256


def spin(code: Code, counter: Value) -> Value:
    """Waits a little, and gives how often it has."""
    spins = code.plus(code.load(counter, typ=I64), 1)
    code.store(spins, counter)
    if code.module.triple.startswith("x86"):
        code.external("llvm.x86.sse2.pause", VOID)
    with code.when(code.compare(spins, ">", _SPINS_BEFORE_YIELDING)):
        code.external("SwitchToThread" if os.name == "nt" else "sched_yield", I32)
    return spins


class Exchange:
    """Each instance has a part of the shared memory, with its semaphores and the queues that others send to."""

    def __init__(self, code: Code, storage: Storage, scalars: Indices, shared: Value, instance: Value) -> None:
        self.code, self.storage, self.scalars = code, storage, scalars
        self.shared, self.instance = shared, instance

    def address(self, name: str, instance: Value | None = None) -> Value:
        code, storage = self.code, self.storage
        start = code.times(self.instance if instance is None else instance, storage.shared_bytes)
        return code.at(self.shared, code.plus(start, storage.shared_addresses[name]), I8)

    def signal(self, op: flow.SignalOp) -> None:
        for peer in self._peers(op.peers.data):
            self.code.atomic_rmw("add", self.address(op.subject.data, peer), index(1), "release")

    def acquire(self, op: flow.AcquireOp) -> None:
        code, counter, count = self.code, self.address(op.subject.data), self.scalars.scalar(op.count.data)
        spins = code.variable(index(0))
        with code.forever() as after:
            code.leave_if(code.compare(code.load_atomic(counter, "acquire", 8, typ=I64), ">=", count), after)
            spin(code, spins)
        code.atomic_rmw("sub", counter, count, "monotonic")

    def send(self, op: flow.SendOp, source: Value) -> None:
        name = op.target.data.buffer
        size, is_volatile = index(self.storage.formats[name].nbytes), constant(BIT, 0)
        for peer in self._peers(op.peers.data):
            arguments = self.address(name, peer), source, size, is_volatile
            self.code.intrinsic("memcpy", *arguments, returns=VOID, overloads=[POINTER, POINTER, I64])

    def _peers(self, peers: flow.Peers) -> Iterator[Value]:
        """Their numbers. What is written for each runs unless that is this very instance."""
        code, grid = self.code, self.storage.nest.grids[peers.level]
        for column, row in product(range(peers.columns), range(peers.rows)):
            x, y = peers.x + column * peers.x_step, peers.y + row * peers.y_step
            number = self.scalars.scalar(y * grid.width + x if grid.along == "x" else x * grid.width + y)
            with code.when(code.compare(number, "!=", self.instance)):
                yield number
