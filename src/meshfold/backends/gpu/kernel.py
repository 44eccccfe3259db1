"""One `@triton.jit` function: where its program lies in the grid, then the outline's operations in turn."""

from collections.abc import Iterable
from contextlib import nullcontext

from xdsl.ir import Operation

from meshfold.backends.code import enclosed
from meshfold.backends.coverage import checked_indices
from meshfold.backends.gpu.compute import Computer
from meshfold.backends.gpu.values import constant
from meshfold.backends.gpu.writer import Dimensions, Writer, spread_to
from meshfold.backends.names import plain
from meshfold.dtypes import bf16, f16, f32, i32, i64
from meshfold.ir import flow, tile
from meshfold.ir.attributes import ExprAttr
from meshfold.ir.expr import FALSE, TRUE, Call, Expr, expr, linear, minimum, var
from meshfold.ir.ranges import bounds, greatest
from meshfold.lowering import symbols
from meshfold.lowering.pipeline import outline
from meshfold.plan.native import flat_offset
from meshfold.plan.problem import Problem

_BARRIER = "tl.debug_barrier()  # Other threads of this program touch the same elements."
_ATOMIC = {"add": (f32, f16, bf16, i32, i64), "max": (f32, i32, i64), "min": (f32, i32, i64)}


class KernelWriter:
    def __init__(self, code: Writer) -> None:
        self.code, self.problem, self.form = code, code.problem, code.form
        self.program = outline(self.problem, self.form.single, [self.form.split] if self.form.split else [])
        loads = {op.subject.data: op.access.data for op in tile.find(self.program, flow.LoadOp)}
        zero_padded = {name for name, access in loads.items() if access.valid == TRUE or access.fill == 0}
        self.computer = Computer(code, self.program.buffers, zero_padded)
        self.loaded = {access.tensor for access in loads.values()}
        self.partials = [name for op in tile.find(self.program, flow.MergeOp) for name in op.partial.data]
        self.widening = ".to(tl.int64)" if _is_wide(self.problem) else ""
        self.ordered, self.is_merged = self.problem.kernel.signature.data.ordered, not self.form.split
        self.asserts = False

    def write(self) -> None:
        code, form = self.code, self.form
        for axis in form.axes:
            if not axis.is_ragged and not axis.width:
                lengths = [str(axis.extent), *[code.constant(axis.name, "SHARE")] * (axis.name == form.split)]
                code.line(*(f"tl.static_assert({each} % {code.width(axis.name)} == 0)" for each in lengths))
        self._place()
        looped = {op.variable.data for op in tile.find(self.program, flow.ForOp)}
        for axis in code.axes:
            if axis not in form.grid and axis not in looped:
                self._enter(axis, expr(0))
        self._statements(self.program.statements)

    def parts(self) -> str:
        """How many programs share the split loop."""
        return f"triton.cdiv({self.problem.extents[self.form.split]}, {self.code.constant(self.form.split, 'SHARE')})"

    def _place(self) -> None:
        code, form = self.code, self.form
        if form.grid or form.split:
            code.line(f"program = tl.program_id(0){self.widening}")
        if form.split:
            code.line(f"PARTS: tl.constexpr = {self.parts()}", "program, part = program // PARTS, program % PARTS")
        blocks = {axis: code.name(axis if code.is_scalar(axis) else f"{axis}.block") for axis in form.grid}
        if len(blocks) > 1:
            at_once = " * ".join(code.constant(axis, "SPREAD") for axis in form.grid)
            code.line(f"wave, rank = program // ({at_once}), program % ({at_once})")
        for axis, block in reversed(blocks.items()):
            sizes = f"{code.axes[axis].extent}, {code.over(code.step(axis))}"
            spread = code.constant(axis, "SPREAD")
            code.line(
                f"{block}, wave, rank = place(wave, rank, {sizes}, {spread})"
                if len(blocks) > 1
                else f"{block} = program"
            )
        for axis in form.grid:
            if code.is_scalar(axis):
                code.origins[axis] = var(axis)
            else:
                code.line(f"{code.name(symbols.origin(axis))} = {blocks[axis]} * {code.over(code.step(axis))}")
                self._enter(axis, code.natural(symbols.origin(axis)))

    def _enter(self, axis: str, origin: Expr, end: Expr | None = None) -> None:
        """Makes the block at `origin` the current one."""
        code = self.code
        code.origins[axis], code.ends[axis] = origin, expr(self.problem.extents[axis]) if end is None else end
        if own := code.axes.get(axis):
            lanes = f"tl.arange(0, {code.width(axis)}){self.widening}"
            code.line(f"{code.name(axis)} = {lanes if origin == FALSE else f'{code.over(origin)} + {lanes}'}")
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
                    self._load(op)
                case flow.StoreOp():
                    self._store(op)
                case flow.MergeOp():
                    self._merge(op)
                case flow.ComputeOp():
                    self.computer.compute(op)
                case flow.MaskOp():
                    self.computer.mask(op)
                case flow.PadOp() | flow.ReserveOp():
                    pass  # Dots and reductions mask their own operands, and a variable needs no room.
                case _:
                    raise tile.refuse(op, f"the Triton back end has no counterpart of {op.name}.")

    def _loop(self, op: flow.ForOp) -> None:
        code, axis = self.code, op.variable.data
        for update in op.block.ops:
            if isinstance(update, flow.ComputeOp) and not update.pack.accumulate.data.is_const:
                name = update.pack.slot.data.buffer
                self.computer.assign(name, constant(0, self.program.buffers[name].dtype))
        start, end = "0", expr(self.problem.extents[axis])
        stop = self._stop(op.count.data, end.const)
        if axis == self.form.split:
            start = f"part * {code.constant(axis, 'SHARE')}"
            stop = code.name(f"{axis}.end")
            code.line(f"{stop} = tl.minimum({start} + {code.constant(axis, 'SHARE')}, {end})")
            end = code.natural(f"{axis}.end")
        with code.block(
            f"for {code.name(symbols.origin(axis))} in range({start}, {stop}, {code.over(code.step(axis))})"
        ):
            self._enter(axis, code.natural(symbols.origin(axis)), end)
            self._statements(op.block.ops)

    def _stop(self, stop: Expr, extent: int) -> str:
        """The greatest value that a loop's `stop` has in any lane."""
        code = self.code
        dimensions = code.dimensions(sorted(stop.variables))
        if (highest := greatest(stop, {axis: symbols.corners(axis) for axis in dimensions})) is not None:
            return code.over(minimum(code.bound(highest), extent))
        inside, lanes = code.inside(dimensions), code.over(stop, dimensions)
        masked = lanes if inside == TRUE else f"tl.where({code.over(inside, dimensions)}, {lanes}, 0)"
        return f"tl.minimum(tl.max({masked}), {extent})"

    def _address(self, op: flow.SiteOp) -> tuple[str, str]:
        """The pointers of an access, and the argument for its mask if it needs one."""
        code, access = self.code, op.access.data
        dimensions, offset = self.computer.held(op.subject.data).dimensions, flat_offset(self.problem, access)
        pointers = f"{code.pointer(access.tensor)} + {enclosed(code.over(offset, dimensions))}"
        if not offset.variables.issuperset(dimensions):
            pointers += f" + tl.zeros({code.shape(dimensions)}, tl.int32)"
        mask = code.known(access.valid & code.inside(dimensions))
        for index, size in checked_indices(self.problem, access):
            within, message = (index >= 0) & (index < size), f"an index into {access.tensor} is outside 0 to {size - 1}"
            code.line(f'require({code.over(within | ~mask, dimensions)}, "{plain(message)}")')
            mask, self.asserts = mask & within, True
        return pointers, "" if mask == TRUE else f", mask={'False' if mask == FALSE else code.over(mask, dimensions)}"

    def _load(self, op: flow.LoadOp) -> None:
        access, target = op.access.data, self.computer.held(op.subject.data)
        pointers, mask = self._address(op)
        fill = constant(access.fill if access.valid != TRUE else 0, target.dtype).text
        if access.tensor in self.ordered:
            self.code.line(_BARRIER)
        self.code.line(f"{target.text} = tl.load({pointers}{mask and f'{mask}, other={fill}'})")

    def _store(self, op: flow.StoreOp) -> None:
        code, access, value = self.code, op.access.data, self.computer.held(op.subject.data)
        pointers, mask = self._address(op)
        if access.tensor in self.loaded or access.tensor in self.ordered:
            code.line(_BARRIER)
        call = f"tl.store({pointers}, {value.text}{mask})"
        if access.combine:
            if value.dtype not in _ATOMIC[access.combine]:
                raise tile.refuse(
                    op, f"Triton has no atomic {access.combine} of {value.dtype}. Make {access.tensor} f32 or i32."
                )
            call = f'tl.atomic_{access.combine}({pointers}, {value.text}{mask}, sem="relaxed")'
        with nullcontext() if self.is_merged else code.block("if part == 0"):
            code.line(call)

    def _merge(self, op: flow.MergeOp) -> None:
        code = self.code

        def address(name: str, part: str) -> str:
            dimensions = self.computer.held(name).dimensions
            return f"{code.name(name, 'parts')} + {self._flat(f'program.to(tl.int64) * PARTS{part}', dimensions)}"

        def load(names: Iterable[str], part: str) -> None:
            for name, partial in zip(names, op.partial.data, strict=True):
                code.line(f'{code.variable(name)} = tl.load({address(partial, part)}, cache_modifier=".cg")')

        code.line("# Each part leaves its result in memory. The last to arrive merges them all, in order, and goes on.")
        code.line(*(f"tl.store({address(name, ' + part')}, {code.variable(name)})" for name in op.partial.data))
        code.line("tl.debug_barrier()")
        with code.block('if tl.atomic_add(arrivals + program, 1, sem="acq_rel") < PARTS - 1'):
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


def _is_wide(problem: Problem) -> bool:
    """Whether 32 bits are too few for some index."""
    held = [each.data for op in problem.kernel.walk() for each in op.properties.values() if isinstance(each, ExprAttr)]
    for op in problem.kernel.accesses:
        held += [flat_offset(problem, op.access.data), op.access.data.valid]
    # Lanes past an axis count up to a block further.
    plain_values = [part for value in (*held, *map(var, problem.extents)) for part in _without_lookups(value)]
    return any(_reach(value, problem) >= 2**31 - 2**20 for value in plain_values)


def _without_lookups(value: Expr) -> list[Expr]:
    """The parts that may be computed in 32 bits. A lookup has 64."""
    return [whole.with_lookups(lambda table, offset: expr(1)) for whole in (value, *(c.args[0] for c in value.lookups))]


def _reach(value: Expr, problem: Problem) -> int:
    """The greatest magnitude on the way to a value."""
    terms = sum(max(map(abs, bounds(linear([term]), problem.extents))) for term in value.terms)
    inner = (_reach(arg, problem) for atom, _ in value.terms if isinstance(atom, Call) for arg in atom.args)
    return max(terms + abs(value.const), *inner, 0)
