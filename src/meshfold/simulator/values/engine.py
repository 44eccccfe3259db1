"""One engine of one instance, as a coroutine that yields whenever another might run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Block, Operation

from meshfold.dtypes import Array
from meshfold.errors import Error, Fault
from meshfold.ir import flow
from meshfold.ir.access import UNIT, OutsideTensor, Tables, Window, block_shape
from meshfold.ir.attributes import place_of
from meshfold.ir.expr import TRUE
from meshfold.ir.flow import Buffer, Slot
from meshfold.simulator.instances import Instances
from meshfold.simulator.values.compute import Datapath
from meshfold.simulator.values.memory import Misuse, Queue, Scratchpad


@dataclass
class World:
    """All that engines share."""

    instances: Instances
    buffers: Mapping[str, Buffer]
    tensors: Mapping[str, Array]
    tables: Tables
    units: Datapath
    memories: dict[tuple[str, int], Scratchpad] = field(default_factory=dict)
    queues: dict[tuple[str, int], Queue] = field(default_factory=dict)
    changed: list[tuple[str, int]] = field(default_factory=list)
    """The queues and semaphores, by name and instance, on which blocked engines should look again."""


class Blocked(NamedTuple):
    subject: tuple[str, int]
    wants: str


class SlotInMemory(NamedTuple):
    memory: Scratchpad
    buffer: Buffer
    slot: int


def _escapes_verifier(op: Operation) -> bool:
    """Whether this is an access whose bounds cannot be checked before it runs, so an overrun is the kernel's."""
    access = op.access.data if isinstance(op, flow.TensorTransferOp) else None
    return access is not None and (access.valid != TRUE or not all(index.is_affine for index in access.index))


class Engine:
    def __init__(self, world: World, op: flow.EngineOp, number: int) -> None:
        self.world, self.op, self.number, self.level = world, op, number, op.engine.data.level
        at = world.instances.coordinates(self.level, np.asarray(number))
        self.values: dict[str, Any] = {name: int(value) for name, value in at.items()} | dict(world.tables)
        self.in_flight: defaultdict[str, list[tuple[SlotInMemory, Callable[[], None]]]] = defaultdict(list)
        self.earlier_reads = 0
        """Those in flight from before the latest transfer."""

    def __str__(self) -> str:
        return f"{self.op.engine.data.name} of {self.world.instances.label(self.level, self.number)}"

    def queue(self, name: str) -> Queue:
        return self.world.queues[self._key(name)]

    def run(self) -> Iterator[Blocked | None]:
        yield from self._run(self.op.block)
        if unfinished := [kind for kind, transfers in self.in_flight.items() if transfers]:
            raise Fault(f"{self} ends without awaiting its {unfinished[0]}")

    def _run(self, block: Block) -> Iterator[Blocked | None]:
        for op in block.ops:
            if isinstance(op, flow.ForOp):
                for step in range(op.count.data.at(self.values)):
                    self.values[op.variable.data] = step
                    yield from self._run(op.block)
            elif isinstance(op, flow.IfOp | flow.OverlapOp | flow.InterleaveOp):
                if not isinstance(op, flow.IfOp) or op.condition.data.at(self.values):
                    yield from self._run(op.block)
            else:
                try:
                    if isinstance(op, flow.CountingOp):
                        yield from self._synchronise(op)
                    else:
                        self._execute(op)
                except (Misuse, IndexError) as problem:
                    raise Fault(f"{self}, at {op.name} ({place_of(op)}): {problem}") from None
                if isinstance(op, flow.PushOp | flow.PopOp | flow.SignalOp | flow.AwaitOp):
                    yield None

    def _synchronise(self, op: flow.CountingOp) -> Iterator[Blocked]:
        name, count = op.subject.data, op.count.data.at(self.values)
        if isinstance(op, flow.AcquireOp):
            semaphores = self.world.memories[self.level, self.number].semaphores
            while semaphores[name] < count:
                yield Blocked((name, self.number), f"semaphore {name} to reach {count} (it is {semaphores[name]})")
            semaphores[name] -= count
            return
        queue, end = self.queue(name), "back" if isinstance(op, flow.ReserveOp | flow.PushOp) else "front"
        if isinstance(op, flow.PushOp | flow.PopOp):
            slot = queue.slot(self, end, 0)
            for kind, transfers in self.in_flight.items():
                in_use = ((memory, buffer.base, index) for (memory, buffer, index), _ in transfers)
                if (queue.memory, name, slot) in in_use:
                    raise Misuse(f"lets go of a slot of {name} before awaiting the {kind} that use it")
            queue.advance(self, end, count)
            self.world.changed.append(self._key(name))
            return
        while not queue.can_claim(self, end, count):
            yield Blocked(self._key(name), f"{count} {'free' if end == 'back' else 'ready'} in queue {name}")
        queue.claim(self, end, count)

    def _execute(self, op: Operation) -> None:
        if isinstance(op, flow.AwaitOp):
            kind, count = ("reads", self.earlier_reads) if op.transfers.data == "earlier" else (op.transfers.data, None)
            for _, land in self.in_flight[kind][:count]:
                land()
            del self.in_flight[kind][:count]
        elif isinstance(op, flow.SignalOp):
            for peer in self._peers(op.peers.data):
                self._memory_of(peer).semaphores[op.subject.data] += 1
                self.world.changed.append((op.subject.data, peer))
        elif isinstance(op, flow.PeerTransferOp):
            self._exchange(op)
        elif not isinstance(op, flow.FenceOp | flow.ConfigureOp):  # Here a pack lands at once, in any format.
            assert isinstance(
                op, flow.TensorTransferOp | flow.StagedTransferOp | flow.ComputeOp | flow.MaskOp | flow.PadOp
            )
            self.earlier_reads = len(self.in_flight["reads"])
            window = {axis: (origin.at(self.values), size.at(self.values)) for axis, origin, size in op.span.data}
            if all(size > 0 for _, size in window.values()):
                if isinstance(op, flow.TensorTransferOp | flow.StagedTransferOp):
                    self._transfer(op, window)
                else:
                    self._compute(op, window)

    def _compute(self, op: flow.ComputeOp | flow.MaskOp | flow.PadOp, window: Window) -> None:
        def read(slot: Slot) -> tuple[Buffer, Array]:
            memory, buffer, index = self._place(slot)
            return buffer, memory.load(buffer, index)

        slot = op.pack.slot.data if isinstance(op, flow.ComputeOp) else op.slot.data
        memory, buffer, index = self._place(slot)
        values = self.world.units.run(op, buffer, window, read)
        if isinstance(op, flow.ComputeOp) and op.pack.accumulate.data.at(self.values):
            values = values + read(slot)[1][tuple(map(slice, values.shape))]
        # A pad may be for a part of a block that is held, of which a later wave needs more.
        corner = (0,) * values.ndim if isinstance(op, flow.PadOp) else None
        memory.store(buffer, index, values if buffer.dtype.is_float else buffer.dtype.round(values), corner)

    def _transfer(self, op: flow.TensorTransferOp | flow.StagedTransferOp, window: Window) -> None:
        memory, buffer, index = place = self._place(op.slot.data)
        shape = block_shape(buffer.layout, window)
        inward = isinstance(op, flow.ReadOp | flow.CopyInOp)
        corner = tuple(0 if axis == UNIT else window[axis][0] for axis in buffer.layout)
        outer = self._place(op.outer.data) if isinstance(op, flow.StagedTransferOp) else None

        def land() -> None:
            try:
                move()
            except OutsideTensor as problem:
                if _escapes_verifier(op):
                    raise Error(f"{place_of(op)}: {problem}. Mask the access.") from None
                raise

        def move() -> None:
            block = None if inward else memory.load(buffer, index)[tuple(map(slice, shape))]
            if isinstance(op, flow.TensorTransferOp):
                access, tensor = op.access.data, self.world.tensors[op.access.data.tensor]
                if block is None:
                    memory.store(buffer, index, access.read(tensor, buffer.layout, window, self.world.tables))
                else:
                    access.write(tensor, buffer.layout, window, block, self.world.tables)
            elif outer and block is None:
                part = tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))
                memory.store(buffer, index, outer.memory.load(outer.buffer, outer.slot)[part])
            elif outer and block is not None:
                outer.memory.store(outer.buffer, outer.slot, block, corner)

        kind = "reads" if inward else "writes"
        self.in_flight[kind] += [(place, land), *([(outer, lambda: None)] if outer else [])]

    def _exchange(self, op: flow.PeerTransferOp) -> None:
        sends = isinstance(op, flow.SendOp)
        near, far = (op.source.data, op.target.data) if sends else (op.target.data, op.source.data)
        memory, buffer, index = place = self._place(near)
        remote, peers = self.world.buffers[far.buffer], list(self._peers(op.peers.data))
        slot = self.queue(far.buffer).place(self, far.end) % remote.slots

        def check_peers() -> None:
            for peer in peers:
                self._memory_of(peer)
                if not self.world.queues[remote.name, peer].holds(far.end, slot):
                    owner = self.world.instances.label(self.level, peer)
                    raise Misuse(f"reaches into a slot of {remote.name} that {owner} has not set aside for it")

        def land() -> None:
            check_peers()
            if not sends:
                parts = [self._memory_of(peer) for peer in peers]
                if all((remote.name, slot) in part.intact for part in parts):
                    memory.store(buffer, index, np.sum([part.load(remote, slot) for part in parts], axis=0))
            elif (buffer.name, index) in memory.intact or (buffer.name, index) in memory.overwritten_by:
                for peer in peers:
                    self._memory_of(peer).put(remote, slot, memory.raw(buffer, index))

        check_peers()
        self.in_flight["sends" if sends else "reads"].append((place, land))

    def _place(self, slot: Slot) -> SlotInMemory:
        buffer = self.world.buffers[slot.buffer]
        index = self.queue(slot.buffer).slot(self, slot.end, slot.offset.at(self.values)) if buffer.queue else 0
        return SlotInMemory(self.world.memories[buffer.level, self._key(slot.buffer)[1]], buffer, index)

    def _key(self, buffer: str) -> tuple[str, int]:
        declared = self.world.buffers[buffer]
        return declared.base, self.number // self.world.instances.within(declared.level, self.level)

    def _peers(self, peers: flow.Peers) -> Iterator[int]:
        return self.world.instances.peers(self.level, self.number, peers, self.values)

    def _memory_of(self, peer: int) -> Scratchpad:
        if (self.level, peer) not in self.world.memories:
            raise Misuse(f"reaches {self.world.instances.label(self.level, peer)}, which runs nothing")
        return self.world.memories[self.level, peer]
