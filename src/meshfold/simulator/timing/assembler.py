"""Compiles engines' programs to the event loop's instructions, an operation at a time."""

from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.ir import Block, Operation

from meshfold.dtypes import Array
from meshfold.errors import Fault
from meshfold.ir import flow
from meshfold.ir.expr import Expr, ceil_div, expr, maximum, var
from meshfold.machine.machine import Machine
from meshfold.simulator.interleaving import interleaved_ticks
from meshfold.simulator.pricing import Price, Pricing
from meshfold.simulator.timing.code import Code, Instruction
from meshfold.simulator.timing.fabric import Fabric
from meshfold.simulator.timing.movers import Mover
from meshfold.simulator.timing.tables import Cause, Op

_QUEUE_OPS = {flow.ReserveOp: Op.RESERVE, flow.PushOp: Op.PUSH, flow.WaitOp: Op.WAIT, flow.PopOp: Op.POP}


class Assembler:
    def __init__(
        self,
        program: flow.Program,
        machine: Machine,
        fabric: Fabric,
        integers: Mapping[str, Array],
        first_integer: int,
        transfers: list[np.void],
    ) -> None:
        """Its integers lie from `first_integer` on, and it appends to `transfers`."""
        self.machine, self.fabric, self.transfers = machine, fabric, transfers
        self.buffers, self.semaphores = program.buffers, list(program.semaphores)
        self.code = Code(machine, program.homes, integers, first_integer)
        self.pricing = Pricing(machine, program.options.data, self.buffers)
        self.cursors: list[tuple[str, str]] = []
        """The queue and end of each cursor of the engine that was assembled last."""

    def assemble(self, op: flow.EngineOp) -> list[Instruction]:
        self.cursors, self._datapaths = [], op.engine.data.datapaths
        self._mover = Mover(op, self.buffers, self.machine, self.fabric, self.code, self.transfers)
        self._block(op.block)
        return [*self.code.take(), (Op.END, 0, 0, 0)]

    def assemble_beside(self, op: flow.EngineOp, semaphore: int, woken: Sequence[int]) -> list[Instruction]:
        """As `assemble`, for an engine beside other Programs. Those that it wakes are so many endpoints on."""
        *body, end = self.assemble(op)
        if count := op.engine.data.awaits:
            self.code.emit(Op.ACQUIRE, semaphore, self.code.value(count))
        waiting = self.code.take()
        if woken:
            self._mover.await_("writes")
        for distance in woken:
            self._mover.to_peers(
                Op.SIGNAL, flow.Peers(op.engine.data.level, expr(distance), expr(0)), semaphore=semaphore
            )
        return [*waiting, *body, *self.code.take(), end]

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, flow.ForOp):
                with self.code.loop(op.variable.data, self.code.at_worst(op.count.data)):
                    self._block(op.block)
            elif isinstance(op, flow.IfOp):
                with self.code.only_if(self._condition(op)):
                    self._block(op.block)
            else:
                self._statement(op)

    def _condition(self, op: flow.IfOp) -> Expr:
        """Where tables are unknown, lengths are at their longest, so that a mask's edge is in a loop's last step."""
        condition, before, loop = op.condition.data, op.prev_op, _loop_around(op)
        if self.code.knows(condition.tables):
            return condition
        if isinstance(before, flow.IfOp) and condition == ~before.condition.data:  # Only one of two branches runs.
            return ~self._condition(before)
        only_masks = all(isinstance(each, flow.MaskOp | flow.FenceOp | flow.ConfigureOp) for each in op.block.ops)
        if only_masks and loop and loop.variable.data in condition.variables - condition.looked_up_by:
            return var(loop.variable.data) + 1 >= self.code.at_worst(loop.count.data)
        return self.code.at_worst(condition)

    def _statement(self, op: Operation) -> None:
        match op:
            case flow.AcquireOp():
                self.code.emit(Op.ACQUIRE, self.semaphores.index(op.subject.data), self.code.value(op.count.data))
            case flow.CountingOp():
                cursor = (op.subject.data, "back" if isinstance(op, flow.ReserveOp | flow.PushOp) else "front")
                if cursor not in self.cursors:
                    self.cursors.append(cursor)
                self.code.emit(_QUEUE_OPS[type(op)], self.cursors.index(cursor), self.code.value(op.count.data))
            case flow.AwaitOp():
                self._mover.await_(op.transfers.data)
            case flow.SignalOp():
                self._mover.to_peers(Op.SIGNAL, op.peers.data, semaphore=self.semaphores.index(op.subject.data))
            case flow.PeerTransferOp():
                kind = Op.SEND if isinstance(op, flow.SendOp) else Op.COLLECT
                self._mover.to_peers(kind, op.peers.data, nbytes=self.buffers[op.source.data.buffer].slot_bytes)
            case flow.TensorTransferOp() if self.buffers[op.slot.data.buffer].shard:
                pass  # The block already lies in its slot.
            case flow.TensorTransferOp():
                self._mover.tensor_transfer(op)
            case flow.StagedTransferOp():
                self._mover.staged_transfer(op)
            case flow.ComputeOp() | flow.MaskOp() | flow.PadOp():
                height, width = op.subblock.data if isinstance(op, flow.ComputeOp) else (1, 1)
                self._work(self.pricing.price(op, (height, width), self._datapaths))
            case flow.InterleaveOp():
                self._interleaved(op)
            case flow.OverlapOp():
                (height, _), widths = zip(*(group.subblock.data for group in op.groups), strict=True)
                for price in self.pricing.price_overlap(op, height, widths):
                    self._work(price)
            case flow.ConfigureOp() if op.setting.data.part in ("packer", "accumulate", "relu"):
                self.code.emit(Op.PACK, 0, self.code.value(self.pricing.pause(op)), self.code.value(0))
            case flow.FenceOp() | flow.ConfigureOp():
                if isinstance(op, flow.FenceOp):
                    self.code.emit(Op.FENCE, 0)
                self.code.emit(Op.BUSY, Cause.VECTOR, self.code.value(self.pricing.pause(op)))
            case _:
                raise Fault(f"the simulator has no time for {op.name}")

    def _interleaved(self, op: flow.InterleaveOp) -> None:
        """The vector unit is charged with what it adds to the products."""
        prices = [self.pricing.price(x, (x.subblock.data[0], x.subblock.data[1])) for x in op.groups]
        size = next(extent.size for extent in op.groups[0].span.data if extent.axis == op.axis.data)
        slices = maximum(ceil_div(size, op.rows.data), 1)
        products = sum((price.ticks for price in prices if price.on_matrix), expr(0))
        self._work(Price(products, on_matrix=True))
        self._work(
            Price(interleaved_ticks(prices, slices, self.pricing.setup_ticks, maximum) - products, on_matrix=False)
        )

    def _work(self, price: Price) -> None:
        self.code.emit(Op.BUSY, Cause.MATRIX if price.on_matrix else Cause.VECTOR, self.code.value(price.ticks))
        if price.packing != expr(0):
            self.code.emit(Op.PACK, 0, self.code.value(price.packing), self.code.value(price.tail))


def _loop_around(op: Operation) -> flow.ForOp | None:
    parent = op.parent_op()
    return parent if parent is None or isinstance(parent, flow.ForOp) else _loop_around(parent)
