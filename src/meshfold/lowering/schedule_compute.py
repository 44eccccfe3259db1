"""Turns a kernel's values into buffers, and its operations into groups that fit the registers.

    e = exp(load x); store e / sum(e)      =>      load x;  compute { t = exp(x) };  compute { t2 = sum(t) }
                                                   compute { y = t / t2 };  store y

Every value that leaves the registers gets a buffer of its own, and whatever works in place (a mask, an
accumulation, a carried value) works on a copy. `share_buffers` then removes the copies that it can.
Padding is given a harmless value before each dot and reduction. A block that moves in rows is copied to or from tiles.
"""

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import EXPONENT_GROUP, BlockFloat, DType
from meshfold.ir import flow, tile
from meshfold.ir.access import UNIT, layout_of
from meshfold.ir.attributes import like
from meshfold.ir.expr import FALSE, TRUE, Expr, expr
from meshfold.ir.flow import Buffer, Program, Slot
from meshfold.ir.functions import identity
from meshfold.ir.layout import Layout, Layouts
from meshfold.ir.ranges import holds_throughout
from meshfold.ir.storage import ROWS, TILES
from meshfold.ir.tile import Kernel, axes_of, dtype_of
from meshfold.ir.walks import is_multiple
from meshfold.lowering import symbols
from meshfold.lowering.grouping import is_generated, values_in_registers
from meshfold.plan.problem import ACCESS_NAME, Problem


def schedule_compute(kernel: Kernel, problem: Problem) -> Program:
    scheduler = _Scheduler(kernel, problem)
    body = scheduler.schedule(kernel.body.block)
    declarations = [flow.BufferOp(buffer) for buffer in scheduler.buffers.values()]
    return like(kernel, Program(kernel.title.data, problem.options, [*declarations, *body]))


class _Scheduler:
    def __init__(self, kernel: Kernel, problem: Problem) -> None:
        self.problem = problem
        self.layouts = Layouts(kernel)
        self.in_registers = values_in_registers(kernel, problem, self.layouts)
        self.buffers: dict[str, Buffer] = {}
        self.slots: dict[SSAValue, Slot] = {}
        self.unawaited: dict[SSAValue, flow.LoadOp] = {}
        """Loads are put off until their first use, so that computing need not wait for all of them."""
        self.emitted: list[Operation] = []
        self.source: Operation = kernel

    def schedule(self, block: Block, carried: Sequence[Slot] = ()) -> list[Operation]:
        outer, self.emitted = self.emitted, []
        for op in block.ops:
            self.source = op
            match op:
                case tile.LoadOp():
                    name = self._queue_for(op)
                    self.slots[op.result] = Slot(name, "front")
                    self.unawaited[op.result] = like(op, flow.LoadOp(name, op.access.data))
                case tile.StoreOp():
                    name = self._queue_for(op)
                    self._output(op.value, Slot(name, "back"))
                    self._await_loads_before(op)
                    self._emit(flow.StoreOp(name, op.access.data))
                case tile.ForOp():
                    self._loop(op)
                case tile.AllReduceOp():
                    self._merge(op)
                case tile.YieldOp():
                    self._carry(op.values, carried)
                case tile.MaskOp():
                    self._mask(op)
                case tile.ValueOp() if op.result not in self.in_registers and not is_generated(op.result):
                    self._value(op)
        scheduled, self.emitted = self.emitted, outer
        return scheduled

    def _value(self, op: tile.ValueOp) -> None:
        target = self._scratch(op.result)
        addend = op.addend if isinstance(op, tile.DotOp) and op.addend not in self.in_registers else None
        if addend:
            self._compute(addend, target)
        self._compute(op.result, target, TRUE if addend else FALSE)
        self.slots[op.result] = target

    def _output(self, value: SSAValue, target: Slot) -> None:
        """Padding is cleared first where it would share an exponent with the result."""
        buffer = self.buffers[target.buffer]
        columns = buffer.layout[-1]
        shares = isinstance(buffer.dtype, BlockFloat) and self.problem.machine.tile[1] > 1 and columns != UNIT
        if shares and self._may_end_within(columns, EXPONENT_GROUP):
            source = self._in_layout(value, buffer.layout)
            self._emit(flow.PadOp(source, columns, 0.0, symbols.span(buffer.layout)))
            self._copy(source, target)
        elif buffer.format == ROWS:
            tiled = self._in_tiles(buffer)
            self._compute(value, tiled)
            self._copy(tiled, target)
        else:
            self._compute(value, target)

    def _may_end_within(self, axis: str, edge: int) -> bool:
        return not is_multiple(self.problem.lengths.get(axis, expr(self.problem.extents[axis])), edge)

    def _mask(self, op: tile.MaskOp) -> None:
        self.slots[op.result] = target = self._scratch(op.result)
        self._compute(op.value, target)
        keep = op.keep.data
        # A block has one lane along the axes that a mask looks up by.
        looked_up = {axis: symbols.corners(axis)[0] for axis in keep.looked_up_by}
        box = {axis: symbols.corners(axis) for axis in keep.variables.difference(looked_up)}
        untouched = holds_throughout(keep.substitute(looked_up), box)
        mask = like(op, flow.MaskOp(target, keep, op.fill.data, symbols.span(axes_of(op.result))))
        self.emitted += flow.when(~untouched, mask)

    def _loop(self, loop: tile.ForOp) -> None:
        carried = self._start_carrying(loop, [self._scratch(value) for value in loop.final])
        self._await_loads_before(loop)
        body = self.schedule(loop.block, carried)
        self.emitted.append(like(loop, flow.ForOp(loop.axis.data, loop.stop.data, body)))

    def _merge(self, op: tile.AllReduceOp) -> None:
        def queues(role: str) -> list[str]:
            return [
                self._queue(self._fresh(role), self.layouts[value], self.problem.held_as(dtype_of(value)))
                for value in op.final
            ]

        partial, received = queues("partial"), queues("received")
        carried = self._start_carrying(op, [Slot(name, "back") for name in partial])
        for value, name in zip(op.block.args[len(partial) :], received, strict=True):
            self.slots[value] = Slot(name, "front")
        body = self.schedule(op.block, carried)
        self.emitted.append(like(op, flow.MergeOp(op.axis.data, partial, received, body)))
        if _has_another_pass(op):
            self._spread(op, partial, received)

    def _spread(self, op: tile.AllReduceOp, partial: list[str], received: list[str]) -> None:
        """Every core ends up with the results in scratch: the root from its own queue, and the others from theirs."""
        totals = [self._scratch(value) for value in op.final]
        for name, total in zip(partial, totals, strict=True):
            self._copy(Slot(name, "back"), total)
        outer, self.emitted = self.emitted, []
        for name, total in zip(received, totals, strict=True):
            self._copy(Slot(name, "front"), total)
        self.emitted = [*outer, like(op, flow.SpreadOp(op.axis.data, partial, received, self.emitted))]
        self.slots.update(zip(op.final, totals, strict=True))

    def _start_carrying(self, op: tile.CarryingOp, carried: list[Slot]) -> list[Slot]:
        for position, slot in enumerate(carried):
            self._compute(op.initial[position], slot)
            self.slots[op.block.args[position]] = self.slots[op.final[position]] = slot
        used_within = {operand for inner in op.walk() for operand in inner.operands}
        for value in [value for value in self.unawaited if value in used_within]:
            self._slot_of(value)
        return carried

    def _carry(self, values: Sequence[SSAValue], carried: Sequence[Slot]) -> None:
        # One carried value may be yielded as another, so it is saved before any is overwritten.
        sources: list[SSAValue | Slot] = []
        for value, slot in zip(values, carried, strict=True):
            if self.slots.get(value) in carried and self.slots[value] != slot:
                saved = self._scratch(value)
                self._compute(value, saved)
                sources.append(saved)
            else:
                sources.append(value)
        for source, slot in zip(sources, carried, strict=True):
            if isinstance(source, Slot):
                self._copy(source, slot)
            elif self.slots.get(source) != slot:
                self._compute(source, slot)

    def _compute(self, value: SSAValue, target: Slot, accumulate: Expr = FALSE) -> None:
        """Emits the group that leaves `value` in `target`."""
        layout = self.buffers[target.buffer].layout
        if value in self.slots and set(self.buffers[self.slots[value].buffer].axes) == set(layout) - {UNIT}:
            self._copy(self._slot_of(value), target)
            return
        body: list[Operation] = []
        axes = set(layout)
        result = self._expand(value, layout, body, axes)
        self._emit(flow.ComputeOp(symbols.span(axes), [*body, flow.PackOp(result, target, accumulate)]))

    def _copy(self, source: Slot, target: Slot) -> None:
        buffer = self.buffers[source.buffer]
        unpack = flow.UnpackOp(source, tile.tile_type(buffer.axes, buffer.dtype))
        span = symbols.span(self.buffers[target.buffer].layout)
        self._emit(flow.ComputeOp(span, [unpack, flow.PackOp(unpack.result, target)]))

    def _expand(self, value: SSAValue, layout: Layout, body: list[Operation], axes: set[str]) -> SSAValue:
        """Appends to a group's `body` the operations that bring `value` into registers."""
        op = value.owner
        if value in self.slots or not isinstance(op, tile.ValueOp):
            return _unpack(self._in_layout(value, layout_of(axes_of(value), *layout[-2:])), value, body)
        if isinstance(op, tile.DotOp | tile.ReduceOp):
            axes.update(op.over.data)
            operands = [_unpack(slot, side, body) for side, slot in self._contracted(op)]
        else:
            operands = [self._expand(operand, layout, body, axes) for operand in op.operands]
        if isinstance(op, tile.DotOp):
            start = (
                self._expand(op.addend, layout, body, axes) if op.addend and op.addend in self.in_registers else None
            )
            body.append(like(op, tile.DotOp(operands[0], operands[1], op.over.data, dtype_of(value), start)))
        else:
            body.append(op.clone(dict(zip(op.operands, operands, strict=True))))
        return body[-1].results[0]

    def _contracted(self, op: tile.DotOp | tile.ReduceOp) -> list[tuple[SSAValue, Slot]]:
        """The operands of a dot or a reduction, laid out for the unit, with their padding made harmless."""
        if isinstance(op, tile.ReduceOp):
            sides = [(op.value, self._in_layout(op.value, self.layouts[op.value]))]
            fill = identity(op.combine.data, dtype_of(op.value))
        else:
            rows, depth, columns = self.layouts.dot_axes(op)
            # The matrix unit can transpose its second operand as it reads it.
            plane = (columns, depth) if self.layouts[op.rhs][-2:] == (columns, depth) else (depth, columns)
            planes = ((op.lhs, (rows, depth)), (op.rhs, plane))
            sides = [(side, self._in_layout(side, layout_of(axes_of(side), *wanted))) for side, wanted in planes]
            fill = 0.0
        for _, slot in sides:
            layout = self.buffers[slot.buffer].layout
            for axis, edge in zip(layout[-2:], self.problem.machine.tile, strict=True):
                if axis not in op.over.data:
                    continue
                is_ragged = self._may_end_within(axis, edge) or self.problem.granules[axis] % edge
                if is_ragged and not self._is_padded(slot, axis, fill):
                    self._emit(flow.PadOp(slot, axis, fill, symbols.span(layout)))
        return sides

    def _is_padded(self, slot: Slot, axis: str, fill: float) -> bool:
        """Each value has a buffer of its own so far, which only its pads change."""
        pads = (op for op in reversed(self.emitted) if isinstance(op, flow.PadOp) and op.slot.data == slot)
        return next(((op.axis.data, op.fill.data) == (axis, fill) for op in pads), False)

    def _in_layout(self, value: SSAValue, layout: Layout) -> Slot:
        """A slot that holds `value` in `layout`. Without tiles, a unit reads any layout."""
        if value in self.slots:
            slot = self._slot_of(value)
            if self.buffers[slot.buffer].layout == layout or self.problem.machine.tile == (1, 1):
                return slot
        copy = self._scratch(value, layout)
        self._compute(value, copy)
        return copy

    def _slot_of(self, value: SSAValue) -> Slot:
        """The slot from which the units read a value. For a load's first use, this emits the load."""
        if load := self.unawaited.pop(value, None):
            self.emitted.append(load)
            queued, queue = self.slots[value], self.buffers[load.subject.data]
            if queue.format == ROWS:
                self.slots[value] = self._in_tiles(queue)
            elif self.problem.accesses[queue.name].is_pooled:  # The next load needs the slot.
                self.slots[value] = self._scratch(value, queue.layout)
            if self.slots[value] != queued:
                self._copy(queued, self.slots[value])
        return self.slots[value]

    def _await_loads_before(self, op: Operation) -> None:
        """A load is put off until its first use, but not past a store to its tensor."""
        stored = {store.access.data.tensor for store in tile.find(op, tile.StoreOp)}
        for value in [value for value, load in self.unawaited.items() if load.access.data.tensor in stored]:
            self._slot_of(value)

    def _scratch(self, value: SSAValue, layout: Layout | None = None) -> Slot:
        name = self._fresh(value.name_hint or "t")
        self.buffers[name] = Buffer(name, layout or self.layouts[value], self.problem.held_as(dtype_of(value)))
        return Slot(name)

    def _in_tiles(self, queue: Buffer) -> Slot:
        """The units' side of a queue of rows."""
        name = self._fresh(f"{queue.name}_tiles")
        self.buffers[name] = Buffer(name, queue.layout, queue.dtype)
        return Slot(name)

    def _queue_for(self, op: tile.LoadOp | tile.StoreOp) -> str:
        lanes = self.problem.transfers.lanes(op.access.data, isinstance(op, tile.StoreOp))
        return self._queue(_access_name(op), op.access.data.layout, *lanes)

    def _queue(self, name: str, layout: Layout, dtype: DType, format: str = TILES) -> str:
        self.buffers[name] = Buffer(name, layout, dtype, queue=True, format=format)
        return name

    def _fresh(self, hint: str) -> str:
        name, number = hint, 1
        while name in self.buffers or name in self.problem.accesses:
            number += 1
            name = f"{hint}{number}"
        return name

    def _emit(self, op: Operation) -> None:
        self.emitted.append(like(self.source, op))


def _has_another_pass(merge: tile.AllReduceOp) -> bool:
    """Whether anything after it works along its axis."""
    assert merge.parent
    ops = tile.walk(merge.parent)
    return any(_works_along(op, merge.axis.data) for op in ops[ops.index(merge) + 1 :])


def _works_along(op: Operation, axis: str) -> bool:
    if isinstance(op, tile.StoreOp):
        return axis in op.access.data.axes
    if isinstance(op, tile.AllReduceOp) and op.axis.data == axis:
        return True
    return axis in axes_of(*op.results)


def _unpack(slot: Slot, value: SSAValue, body: list[Operation]) -> SSAValue:
    unpack = flow.UnpackOp(slot, value.type)
    body.append(unpack)
    return unpack.result


def _access_name(op: Operation) -> str:
    name = op.attributes[ACCESS_NAME]
    assert isinstance(name, StringAttr)
    return name.data
