"""A mover's program: transfers between memories, and signals to its peers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Operation, SSAValue

from meshfold.backends.dfir import memory
from meshfold.backends.dfir.dialects import symbol, uniform
from meshfold.backends.dfir.dialects.syntax import INDEX
from meshfold.backends.dfir.engine import UnitWriter
from meshfold.backends.dfir.memory import Element
from meshfold.backends.dfir.units import Unit
from meshfold.backends.dfir.vectors import in_memory
from meshfold.ir import flow
from meshfold.ir.access import UNIT
from meshfold.ir.expr import FALSE, TRUE, Expr, var


class MoverWriter(UnitWriter):
    def statement(self, op: Operation) -> None:
        match op:
            case flow.AwaitOp():
                pass  # A unit's transfers run in order, and each of its signals waits for them.
            case flow.ReadOp() | flow.WriteOp():
                self._with_tensor(op)
            case flow.CopyInOp() | flow.CopyOutOp():
                self._with_outer_buffer(op)
            case flow.SignalOp() | flow.AcquireOp():
                with self._each_peer(op.peers.data, lambda unit: unit) as peer:
                    if isinstance(op, flow.SignalOp):
                        self.send_signal(peer)
                    else:
                        self.receive_signal(peer)
            case flow.SendOp():
                self._send(op)
            case _:
                super().statement(op)

    def _with_tensor(self, op: flow.ReadOp | flow.WriteOp) -> None:
        access, layout = op.access.data, self.buffers[op.slot.data.buffer].layout
        is_read, columns = isinstance(op, flow.ReadOp), layout[-1]
        by_rows = access.runs[-1:] == (columns,) and columns not in access.valid.variables
        with self._rows(op.span.data, layout, by_rows) as (index, lanes, count):
            near = self.element(op.slot.data, index)
            far = self._in_tensor(access.tensor, [each.substitute(lanes) for each in access.index])
            source, target = (far, near) if is_read else (near, far)
            valid = access.valid.substitute(lanes)
            with self.code.when(valid):
                memory.copy_row(self.code, source, target, count, self.lanes)
            if is_read and valid != TRUE:
                with self.code.when(~valid), self.code.loop("fill", count) as offset:
                    fill = self.vectors.constant(access.fill, near.dtype, lanes=1)
                    memory.store(self.code, fill.value, near.moved(offset), 1)

    def _with_outer_buffer(self, op: flow.CopyInOp | flow.CopyOutOp) -> None:
        layout = self.buffers[op.slot.data.buffer].layout
        with self._rows(op.span.data, layout, by_rows=True) as (index, lanes, count):
            near = self.element(op.slot.data, index)
            far = self.element(op.outer.data, [lanes[axis] for axis in layout])
            source, target = (far, near) if isinstance(op, flow.CopyInOp) else (near, far)
            memory.copy_row(self.code, source, target, count, self.lanes)

    def _send(self, op: flow.SendOp) -> None:
        buffer = self.buffers[op.source.data.buffer]
        with self._each_peer(op.peers.data, lambda unit: self.units.memory(buffer.level, unit)) as holder:
            source = self.element(op.source.data, [FALSE], flat=True)
            target = self.element(op.target.data, [FALSE], holder, flat=True)
            memory.copy_row(self.code, source, target, buffer.slot_bytes * 8 // buffer.dtype.bits, self.lanes)

    @contextmanager
    def _rows(
        self, span: flow.Span, layout: tuple[str, ...], by_rows: bool
    ) -> Iterator[tuple[list[Expr], dict[str, Expr], Expr]]:
        """Loops over a block's rows or elements. Gives the places in the slot and the span, and a length."""
        extents = {UNIT: flow.Extent(UNIT, FALSE, TRUE)} | {extent.axis: extent for extent in span}
        with ExitStack() as loops:
            looped = layout[:-1] if by_rows else layout
            index = [loops.enter_context(self.code.loop(f"{axis}.at", extents[axis].size)) for axis in looped]
            if by_rows:
                index.append(FALSE)
            lanes = {axis: extents[axis].origin + at for axis, at in zip(layout, index, strict=True)}
            yield index, lanes, extents[layout[-1]].size if by_rows else TRUE

    def _in_tensor(self, name: str, index: list[Expr]) -> Element:
        home = self.schedule.program.homes[name]
        named = {"SymbolId": IntegerAttr(self.schedule.symbols[name], 64)}
        start = self.code.pure(symbol.CreateSymbolOp(attributes=named, result_types=[INDEX]))
        holder, dtype = self.own(lambda unit: self.units.memory(home.level, unit)), in_memory(home.dtype)
        view = memory.view(self.code, holder, start, home.shape or (1,), dtype, name)
        return Element(view, dtype, tuple(index or [FALSE]))

    @contextmanager
    def _each_peer(self, peers: flow.Peers, relative: Callable[[Unit], Unit]) -> Iterator[SSAValue]:
        """Loops over the peers, and gives the handle of each one's `relative`."""
        code, machine = self.code, self.machine
        keys = [code.constant(self.units.number(unit.path)) for unit in self.members]
        table = self.mapping(keys, [self.units.handle(relative(unit)) for unit in self.members])
        with code.loop("peer.row", peers.rows) as row, code.loop("peer.column", peers.columns) as column:
            own = {side: var(f"{peers.level}.{side}") for side in "xy"}
            theirs = {"x": peers.x + column * peers.x_step, "y": peers.y + row * peers.y_step}
            number = FALSE
            for level in machine.names[1 : machine.depth(self.engine.level) + 1]:
                x, y = (theirs[side] if level == peers.level else var(f"{level}.{side}") for side in "xy")
                number = number * machine.array(level).count + y * machine.array(level).shape[0] + x
            is_self = own["x"].equals(theirs["x"]) & own["y"].equals(theirs["y"])
            with code.when(~is_self if peers.rows * peers.columns > 1 else TRUE):
                # Not hoisted: where this is not reached, there may be no such peer.
                query = uniform.QueryOp(operands=[table, code.index(number)], result_types=[INDEX])
                yield code.add(query).result
