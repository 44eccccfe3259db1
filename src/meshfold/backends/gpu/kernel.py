"""One `@triton.jit` function: where its program lies in the grid, then the symbolic program's operations in turn."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext

from xdsl.ir import Operation

from meshfold.backends.gpu.accesses import Accessor, is_wide
from meshfold.backends.gpu.compute import Computer
from meshfold.backends.gpu.values import constant
from meshfold.backends.gpu.writer import Dimensions, Writer, spread_to
from meshfold.backends.interface import unexpected
from meshfold.ir import flow, tile
from meshfold.ir.expr import FALSE, TRUE, Expr, ceil_div, expr, minimum, var
from meshfold.ir.ranges import bounds, greatest
from meshfold.lowering import symbols
from meshfold.lowering.pipeline import symbolic_program


class KernelWriter:
    def __init__(self, code: Writer) -> None:
        self.code, self.problem, self.form = code, code.problem, code.form
        self.program = symbolic_program(self.problem, self.form.single, [self.form.split] if self.form.split else [])
        loads = {op.subject.data: op.access.data for op in tile.find(self.program, flow.LoadOp)}
        zero_padded = {name for name, access in loads.items() if access.valid == TRUE or access.fill == 0}
        self.computer = Computer(code, self.program.buffers, zero_padded)
        self.accessor = Accessor(self.computer)
        self.partials = [name for op in tile.find(self.program, flow.MergeOp) for name in op.partial.data]
        self.widening = ".to(tl.int64)" if is_wide(self.problem) else ""
        self.is_merged = not self.form.split
        """Until it is, all the parts of a split loop run, and only the first of them stores."""

    def write(self) -> None:
        code, form = self.code, self.form
        for axis in form.axes:
            if not axis.is_ragged and not axis.width:
                lengths = [str(axis.extent)]
                if axis.name == form.split:
                    lengths.append(code.constant(axis.name, "SHARE"))
                code.line(*(f"tl.static_assert({each} % {code.width(axis.name)} == 0)" for each in lengths))
        self._place()
        looped = {op.variable.data for op in tile.find(self.program, flow.ForOp)}
        for name in code.axes:
            if name not in form.grid and name not in looped:
                self._enter(name, expr(0))
        self._statements(self.program.statements)

    def blocks(self, axis: str, spell: Callable[[Expr], str] | None = None) -> str:
        """How many programs share a grid axis. The host has its own way to `spell` a length."""
        extent, step = self.problem.extents[axis], self.code.step(axis)
        if axis in self.problem.lengths:
            length, lanes = (spell or self.code.over)(self.problem.lengths[axis]), self.code.over(step)
            return f"(({length} + {lanes} - 1) // {lanes})"
        return str(ceil_div(extent, step)) if step.is_const else f"triton.cdiv({extent}, {self.code.over(step)})"

    def parts(self) -> str:
        """How many programs share the split loop."""
        return f"triton.cdiv({self.problem.extents[self.form.split]}, {self.code.constant(self.form.split, 'SHARE')})"

    def _place(self) -> None:
        """Takes the program's number apart, from its fastest dimension on."""
        code, form = self.code, self.form
        if form.grid or form.split:
            code.line(f"program = tl.program_id(0){self.widening}")
        if form.split:
            code.line(f"PARTS: tl.constexpr = {self.parts()}", "program, part = program // PARTS, program % PARTS")
            code.line("team = program.to(tl.int64)")
        blocks = {axis: code.name(axis if code.is_scalar(axis) else f"{axis}.block") for axis in form.grid}
        number = "program"
        if form.spread:
            code.line(f"AT_ONCE: tl.constexpr = {' * '.join(code.constant(axis, 'SPREAD') for axis in form.spread)}")
            code.line("wave, rank = program // AT_ONCE, program % AT_ONCE")
            number = "wave"
        for axis, block in reversed(blocks.items()):
            count = self.blocks(axis)
            if axis in form.spread:
                code.line(f"{block}, wave, rank = place(wave, rank, {count}, {code.constant(axis, 'SPREAD')})")
            elif axis == form.grid[0]:
                code.line(f"{block} = {number}")
            else:
                code.line(f"{number}, {block} = {number} // {count}, {number} % {count}")
            if any(stop.coefficient(axis) > 0 for stop in self.problem.stops.values()):
                code.line(f"{block} = {count} - 1 - {block}  # The longest loops start first.")
        for axis in form.grid:
            if code.is_scalar(axis):
                code.origins[axis] = var(axis)
            else:
                code.line(f"{code.name(symbols.origin(axis))} = {blocks[axis]} * {code.over(code.step(axis))}")
                self._enter(axis, code.natural(symbols.origin(axis)))

    def _enter(self, axis: str, origin: Expr, end: Expr | None = None) -> None:
        """Makes the block at `origin` the current one."""
        code = self.code
        code.origins[axis] = origin
        code.ends[axis] = code.lengths[axis] if end is None else end
        if own := code.axes.get(axis):
            lanes = f"tl.arange(0, {code.width(axis)}){self.widening}"
            positions = lanes if origin == FALSE else f"{code.over(origin)} + {lanes}"
            code.line(f"{code.name(axis)} = {positions}")
            if own.step:
                code.ends[axis] = minimum(code.ends[axis], origin + own.step)

    def _statements(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            match op:
                case flow.ForOp():
                    self._loop(op)
                case flow.IfOp():
                    with self.code.block(f"if {self.code.over(self.code.bound(op.condition.data))}"):
                        self._statements(op.block.ops)
                case flow.LoadOp():
                    self.accessor.load(op)
                case flow.StoreOp():
                    with nullcontext() if self.is_merged else self.code.block("if part == 0"):
                        self.accessor.store(op)
                case flow.MergeOp():
                    self._merge(op)
                case flow.ComputeOp():
                    self.computer.compute(op)
                case flow.MaskOp():
                    self.computer.mask(op)
                case flow.PadOp() | flow.ReserveOp():
                    pass  # Dots and reductions mask their own operands, and a variable needs no room.
                case _:
                    raise unexpected(op, "the Triton back end")

    def _loop(self, op: flow.ForOp) -> None:
        code, axis = self.code, op.variable.data
        for update in op.block.ops:  # The Program skips the first step's addition, which Triton's `dot` cannot.
            if isinstance(update, flow.ComputeOp) and not update.pack.accumulate.data.is_const:
                name = update.pack.slot.data.buffer
                self.computer.assign(name, constant(0, self.program.buffers[name].dtype))
        start, end = "0", code.lengths[axis]
        stop = self._stop(op.count.data, end)
        if axis == self.form.split:
            start = f"part * {code.constant(axis, 'SHARE')}"
            stop = code.name(f"{axis}.end")
            code.line(f"{stop} = tl.minimum({start} + {code.constant(axis, 'SHARE')}, {code.over(end)})")
            end = code.natural(f"{axis}.end")
        origin, step = code.natural(symbols.origin(axis)), code.step(axis)
        with code.block(f"for {code.over(origin)} in range({start}, {stop}, {code.over(step)})"):
            self._enter(axis, origin, end)
            self._statements(op.block.ops)

    def _stop(self, stop: Expr, extent: Expr) -> str:
        """The greatest value that a loop's `stop` has in any lane."""
        code = self.code
        dimensions = code.dimensions(sorted(stop.variables))
        if stop.is_const and stop.const >= bounds(extent, {})[1]:
            return code.over(extent)
        highest = greatest(stop, {axis: symbols.corners(axis) for axis in dimensions})
        if highest is not None:
            return code.over(minimum(code.bound(highest), extent))
        inside, lanes = code.inside(dimensions), code.over(stop, dimensions)
        masked = lanes if inside == TRUE else f"tl.where({code.over(inside, dimensions)}, {lanes}, 0)"
        return f"tl.minimum(tl.max({masked}), {code.over(extent)})"

    def _merge(self, op: flow.MergeOp) -> None:
        code = self.code

        def address(name: str, part: str) -> str:
            dimensions = self.computer.held(name).dimensions
            return f"{code.name(name, 'parts')} + {self._flat(f'team * PARTS{part}', dimensions)}"

        def load(names: Iterable[str], part: str) -> None:
            for name, partial in zip(names, op.partial.data, strict=True):
                code.line(f'{code.variable(name)} = tl.load({address(partial, part)}, cache_modifier=".cg")')

        code.line("# Each part leaves its result in memory. The last to arrive merges them all, in order, and goes on.")
        code.line(*(f"tl.store({address(name, ' + part')}, {code.variable(name)})" for name in op.partial.data))
        code.line("tl.debug_barrier()")
        with code.block('if tl.atomic_add(arrivals + team, 1, sem="acq_rel") < PARTS - 1'):
            code.line("return")
        code.line("tl.debug_barrier()")
        load(op.partial.data, "")
        with code.block("for other in range(1, PARTS)"):
            load(op.received.data, " + other")
            self._statements(op.block.ops)
        self.is_merged = True

    def _flat(self, slot: str, dimensions: Dimensions) -> str:
        """The offsets of the lanes of one of many whole blocks."""
        for axis in dimensions:
            width = self.code.width(axis)
            slot = f"({slot}) * {width} + tl.arange(0, {width}){spread_to((axis,), dimensions)}"
        return f"({slot})"
