"""A mover's kernel: reads, writes, sends and semaphores."""

from contextlib import ExitStack

from xdsl.ir import Operation

from meshfold.backends.metalium.engine import EngineWriter
from meshfold.backends.metalium.pages import page_of
from meshfold.backends.metalium.resources import (
    EDGE,
    ONE,
    Resources,
    is_multicast,
    tile_bytes,
    tile_count,
    tile_index,
)
from meshfold.ir import flow, tile
from meshfold.ir.expr import FALSE, TRUE
from meshfold.ir.flow import Peers, Slot
from meshfold.plan.problem import Problem

_BARRIERS = {
    "reads": "noc_async_read_barrier",
    "writes": "noc_async_write_barrier",
    "sends": "noc_async_writes_flushed",
}


class MoverWriter(EngineWriter):
    def __init__(self, engine: flow.EngineOp, resources: Resources, problem: Problem) -> None:
        super().__init__(engine, resources)
        self.problem = problem
        self.includes += ["api/dataflow/dataflow_api.h", "meshfold_dataflow.h"]
        self.tensors: list[str] = []
        """Those whose accessors are this kernel's compile-time arguments, in order."""

    def body(self) -> None:
        super().body()
        if any(tile.find(self.engine, flow.SignalOp)):
            self.code.line("noc_async_write_barrier();", "noc_async_atomic_barrier();")

    def statement(self, op: Operation) -> None:
        match op:
            case flow.ReadOp() | flow.WriteOp():
                self._transfer(op)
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

    def _transfer(self, op: flow.TensorTransferOp) -> None:
        code, buffer = self.code, self.buffers[op.slot.data.buffer]
        home, size = self.resources.program.homes[op.access.data.tensor], tile_bytes(buffer.dtype)
        with code.block(), ExitStack() as loops:
            code.line(f"const uint32_t block = {self._address(op.slot.data)};")
            first, counts = {}, {}
            for axis, origin, _ in op.span.data:
                first[axis] = code.let(f"{axis}.first", origin // EDGE if axis in buffer.layout[-2:] else origin)
                counts[axis] = code.let(f"{axis}.count", tile_count(buffer, axis, op.span.data))
            at = {axis: loops.enter_context(code.loop(f"{axis}.at", counts[axis])) for axis in buffer.axes}
            page = page_of(op, buffer, home, {axis: first[axis] + at[axis] for axis in at})
            remote = f"{self._tensor(home.name)}.get_noc_addr({code.text(page)})"
            offset = tile_index(buffer, at) * size
            local = "block" if offset == FALSE else f"block + {code.text(offset)}"
            if isinstance(op, flow.ReadOp):
                code.line(f"noc_async_read<{size}>({remote}, {local}, {size});")
            else:
                code.line(f"noc_async_write<{size}>({local}, {remote}, {size});")

    def _send(self, op: flow.SendOp) -> None:
        peers, size = op.peers.data, self.buffers[op.source.data.buffer].slot_bytes
        source, target = self._address(op.source.data), self._remote(peers, self._address(op.target.data))
        if not is_multicast(peers):
            self.code.line(f"noc_async_write({source}, {target}, {size});")
            return
        # A linked multicast keeps its path for the next, so nothing may come between it and its signal.
        awaited, signal = op.next_op, op.next_op and op.next_op.next_op
        linked = isinstance(awaited, flow.AwaitOp) and awaited.transfers.data == "sends"
        linked &= isinstance(signal, flow.SignalOp) and signal.peers == op.peers
        others = peers.columns * peers.rows - 1
        self.code.line(
            f"noc_async_write_multicast({source}, {target}, {size}, {others}, /*linked=*/{str(linked).lower()});"
        )

    def _signal(self, op: flow.SignalOp) -> None:
        peers = op.peers.data
        target = self._remote(peers, self._semaphore(op.subject.data))
        if is_multicast(peers):
            others = peers.columns * peers.rows - 1
            self.code.line(f"noc_semaphore_set_multicast({self._semaphore(ONE)}, {target}, {others});")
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
        return f"round_ring({cb}, {start} + {self.code.text(slot.offset * self.buffers[slot.buffer].slot_bytes)})"

    def _remote(self, peers: Peers, address: str) -> str:
        first = len(self.resources.tensors)
        self.declarations["cores"] = f"using cores = Cores<{first}, {first + self.resources.columns}>;"
        corner = f"{self.code.text(peers.x)}, {self.code.text(peers.y)}"
        if is_multicast(peers):
            return f"cores::rectangle({corner}, {peers.columns}, {peers.rows}, {address})"
        return f"cores::one({corner}, {address})"

    def _semaphore(self, name: str) -> str:
        identifier = self.code.name(name, "sem")
        self.declarations[identifier] = (
            f"const uint32_t {identifier} = get_semaphore({self.resources.semaphores.index(name)});"
        )
        return identifier

    def _tensor(self, name: str) -> str:
        identifier, layout = self.code.name(name, "tensor"), self.code.name(name, "layout")
        if name not in self.tensors:
            after = (
                f"{self.code.name(self.tensors[-1], 'layout')}.next_compile_time_args_offset()" if self.tensors else 0
            )
            address = f"get_common_arg_val<uint32_t>({self.resources.tensors.index(name)})"
            size = tile_bytes(self.problem.tensors[name].dtype)
            self.declarations[layout] = f"constexpr auto {layout} = TensorAccessorArgs<{after}>();"
            self.declarations[identifier] = f"const auto {identifier} = TensorAccessor({layout}, {address}, {size});"
            self.tensors.append(name)
        return identifier
