"""A mover's kernel: reads, writes, sends and semaphores."""

import math

from xdsl.ir import Operation

from meshfold.backends.metalium.engine import EngineWriter
from meshfold.backends.metalium.resources import ONE, WOKEN, Resources, slot_bytes
from meshfold.backends.metalium.tensors import Tensors
from meshfold.backends.metalium.transfers import write_transfer
from meshfold.ir import flow, tile
from meshfold.ir.expr import FALSE, TRUE
from meshfold.ir.flow import Peers, Slot
from meshfold.plan.problem import Problem

_BARRIERS = {
    "reads": "noc_async_read_barrier",
    "writes": "noc_async_write_barrier",
    "earlier": "reads_in_turn.await_earlier",
    "sends": "noc_async_writes_flushed",
}


class MoverWriter(EngineWriter):
    def __init__(self, engine: flow.EngineOp, resources: Resources, problem: Problem) -> None:
        super().__init__(engine, resources, problem)
        self.includes += ["api/dataflow/dataflow_api.h", "meshfold_dataflow.h"]
        self.tensors = Tensors(self)
        self.has_two_in_flight = any(op.transfers.data == "earlier" for op in tile.find(engine, flow.AwaitOp))
        if self.has_two_in_flight:
            self.declarations["reads"] = "ReadsInTurn reads_in_turn;"

    def table(self, name: str) -> str:
        return super().table(name) if name in self.held_tables.values() else self.tensors.table(name)

    def body(self) -> None:
        engine = self.engine.engine.data
        if engine.awaits:
            self.code.line("// Other launches, which started with this one, write what it reads.")
            self.code.line(f"wait_for_total({self._semaphore(WOKEN)}, {engine.awaits});")
        super().body()
        if engine.wakes:
            table = ", ".join(f"{{{x}, {y}}}" for x, y in engine.wakes)
            self.declarations["readers"] = f"static constexpr uint8_t READERS[][2] = {{{table}}};"
            reader = f"{self.tensors.cores()}::one(at[0], at[1], {self._semaphore(WOKEN)})"
            self.code.line("noc_async_write_barrier();", f"for (auto at : READERS) noc_semaphore_inc({reader}, 1);")
        if engine.wakes or any(tile.find(self.engine, flow.SignalOp)):
            self.code.line("noc_async_write_barrier();", "noc_async_atomic_barrier();")

    def statement(self, op: Operation) -> None:
        match op:
            case flow.ReadOp() | flow.WriteOp() if self.buffers[op.slot.data.buffer].shard:
                self.code.line("// The block lies in place.")
            case flow.ReadOp() | flow.WriteOp():
                if self.has_two_in_flight and isinstance(op, flow.ReadOp):
                    self.code.line("reads_in_turn.start_block();")
                write_transfer(op, self.tensors, self._address(op.slot.data))
            case flow.AwaitOp():
                self.code.line(f"{_BARRIERS[op.transfers.data]}();")
            case flow.SendOp():
                self._send(op)
            case flow.SignalOp():
                self._signal(op)
            case flow.AcquireOp():
                self._acquire(op)
            case _:
                super().statement(op)

    def _send(self, op: flow.SendOp) -> None:
        peers, size = op.peers.data, slot_bytes(self.buffers[op.source.data.buffer])
        source, target = self._address(op.source.data), self._remote(peers, self._address(op.target.data))
        if not peers.are_many:
            self.code.line(f"noc_async_write({source}, {target}, {size});")
            return
        linked = f"/*linked=*/{str(_is_signalled_at_once(op)).lower()}"
        self.code.line(f"noc_async_write_multicast({source}, {target}, {size}, {self._others(peers)}, {linked});")

    def _signal(self, op: flow.SignalOp) -> None:
        peers = op.peers.data
        target = self._remote(peers, self._semaphore(op.subject.data))
        if peers.are_many:
            self.code.line(f"noc_semaphore_set_multicast({self._semaphore(ONE)}, {target}, {self._others(peers)});")
        else:
            self.code.line(f"noc_semaphore_inc({target}, 1);")

    def _acquire(self, op: flow.AcquireOp) -> None:
        name, semaphore = op.subject.data, self._semaphore(op.subject.data)
        if name in self.resources.flags:
            assert op.count.data == TRUE
            self.code.line(f"take_flag({semaphore});")
            return
        taken = self.code.name(name, "taken")
        self.declarations[taken] = f"uint32_t {taken} = 0;"
        self.code.line(f"wait_for_total({semaphore}, {taken} += {self.code.text(op.count.data)});")

    def _address(self, slot: Slot) -> str:
        cb = self.cb(slot.buffer)
        start = f"get_write_ptr({cb})" if slot.end == "back" else f"get_read_ptr({cb})"
        if slot.offset == FALSE:
            return start
        return f"round_ring({cb}, {start} + {self.code.text(slot.offset * slot_bytes(self.buffers[slot.buffer]))})"

    def _remote(self, peers: Peers, address: str) -> str:
        cores, corner = self.tensors.cores(), self._corner(peers)
        if peers.are_many:
            columns, rows = self._sides(peers)
            return f"{cores}::rectangle({corner}, {columns}, {rows}, {address})"
        return f"{cores}::one({corner}, {address})"

    def _corner(self, peers: Peers) -> str:
        places = self.resources.places
        if not places:
            return f"{self.code.text(peers.x)}, {self.code.text(peers.y)}"
        if peers.are_many:
            return "0, 0"
        width, height = self.resources.extents.values()
        in_order = [places.get((x, y), (0, 0)) for y in range(height) for x in range(width)]
        table = ", ".join(f"{{{x}, {y}}}" for x, y in in_order)
        self.declarations["places"] = f"static constexpr uint8_t PLACES[][2] = {{{table}}};"
        number = self.code.text(peers.y * width + peers.x)
        return f"PLACES[{number}][0], PLACES[{number}][1]"

    def _sides(self, peers: Peers) -> tuple[int, int]:
        """A multicast to scattered cores goes to all the Program's, where the others have the same buffers."""
        return (self.resources.columns, self.resources.rows) if self.resources.places else (peers.columns, peers.rows)

    def _others(self, peers: Peers) -> int:
        """How many cores a multicast reaches. The sender is within its rectangle, and is not one of them."""
        return math.prod(self._sides(peers)) - 1

    def _semaphore(self, name: str) -> str:
        identifier = self.code.name(name, "sem")
        self.declarations[identifier] = (
            f"const uint32_t {identifier} = get_semaphore({self.resources.semaphores.index(name)});"
        )
        return identifier


def _is_signalled_at_once(send: flow.SendOp) -> bool:
    """A linked multicast keeps its path for the next, so nothing may come between it and its signal."""
    awaited = send.next_op
    if not isinstance(awaited, flow.AwaitOp) or awaited.transfers.data != "sends":
        return False
    return isinstance(awaited.next_op, flow.SignalOp) and awaited.next_op.peers == send.peers
