"""What every engine's kernel has: a heading, declarations, loops, tests and operations on queues."""

from collections.abc import Callable, Iterable
from pathlib import PureWindowsPath

from xdsl.ir import Operation

from meshfold.backends.code import CCode
from meshfold.backends.interface import unexpected
from meshfold.backends.metalium.resources import Resources, slot_tiles
from meshfold.backends.names import plain
from meshfold.ir import flow, tile
from meshfold.ir.attributes import place_of
from meshfold.ir.expr import TRUE, Expr, product
from meshfold.ir.ranges import bounds
from meshfold.plan.problem import Problem

_QUEUE_CALLS = {
    flow.ReserveOp: "cb_reserve_back",
    flow.PushOp: "cb_push_back",
    flow.WaitOp: "cb_wait_front",
    flow.PopOp: "cb_pop_front",
}


class KernelCode(CCode):
    """Indices have 32 bits, unless they are looked up or could overflow."""

    def __init__(self, table: Callable[[str], str]) -> None:
        super().__init__()
        self.table = table
        self.wide: set[str] = set()

    def let(self, variable: str, value: Expr, is_wide: bool = False) -> Expr:
        is_wide |= bool(value.lookups) or not self.wide.isdisjoint(value.variables)
        if is_wide:
            self.wide.add(variable)
        else:
            self.wide.discard(variable)
        self.integer = "int64_t" if is_wide else "int32_t"
        named = super().let(variable, value)
        self.integer = "int32_t"
        return named

    def _lookup(self, table: str, offset: str) -> str:
        return f"{self.table(table)}({offset})"


class EngineWriter:
    def __init__(self, engine: flow.EngineOp, resources: Resources, problem: Problem) -> None:
        self.engine, self.resources, self.problem, self.buffers = engine, resources, problem, resources.buffers
        self.held_tables = {buffer.name: table for table, buffer in problem.transfers.held_tables.items()}
        """By their queues."""
        self.code = KernelCode(self.table)
        self.code.extents |= resources.extents
        self.includes: list[str] = []
        self.declarations: dict[str, str] = {}

    def source(self, description: str) -> str:
        code, resources = self.code, self.resources
        self.body()
        opening = self._position()
        for place, name in enumerate(self.problem.kernel.dims, resources.first_length):
            opening.append(
                f"[[maybe_unused]] const int32_t {code.length(name)} = get_common_arg_val<uint32_t>({place});"
            )
        active = self.engine.engine.data.active
        if bounds(active, code.extents)[0] < 1:
            opening.append(f"if (!({code.text(active)})) return;")
        heading = [
            f"The {self.engine.engine.data.name} kernel of this plan, written by meshfold.",
            "",
            *description.split("\n"),
        ]
        lines = [
            *(f"// {plain(line)}".rstrip() for line in heading),
            *(f'#include "{header}"' for header in dict.fromkeys(self.includes)),
            "",
            "void kernel_main() {",
            *(f"    {line}" for line in [*opening, *self.declarations.values()]),
            "",
            *code.lines,
            "}",
        ]
        return "\n".join(lines) + "\n"

    def _position(self) -> list[str]:
        """Defines the core's position in the plan's grid. A core that the plan leaves out returns at once."""
        resources, width = self.resources, self.resources.extents[self.resources.x]
        lines, position = [], ("get_absolute_logical_x()", "get_absolute_logical_y()")
        if resources.places:
            numbers = {place: y * width + x for (x, y), place in resources.places.items()}
            table = (numbers.get((x, y), -1) for y in range(resources.rows) for x in range(resources.columns))
            lines += [
                f"static constexpr int16_t NUMBERS[] = {{{', '.join(map(str, table))}}};  // In the plan's grid.",
                f"const int32_t own_number = NUMBERS[{position[1]} * {resources.columns} + {position[0]}];",
                "if (own_number < 0) return;",
            ]
            position = f"own_number % {width}", f"own_number / {width}"
        names = map(self.code.name, resources.extents)
        return lines + [f"[[maybe_unused]] const int32_t {x} = {at};" for x, at in zip(names, position, strict=True)]

    def body(self) -> None:
        self.statements(self.engine.block.ops)

    def statements(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            self.statement(op)

    def statement(self, op: Operation) -> None:
        code = self.code
        match op:
            case flow.ForOp() if op.count.data == TRUE:
                with code.block():
                    code.line(f"[[maybe_unused]] constexpr int32_t {code.name(op.variable.data)} = 0;")
                    self.statements(op.block.ops)
            case flow.ForOp():
                with code.loop(op.variable.data, op.count.data):
                    self.statements(op.block.ops)
            case flow.IfOp():
                with code.when(op.condition.data):
                    self.statements(op.block.ops)
            case flow.ReserveOp() | flow.PushOp() | flow.WaitOp() | flow.PopOp():
                self._queue(op)
                if isinstance(op, flow.WaitOp) and op.subject.data in self.held_tables:
                    self._declare_held_table(op.subject.data)
            case _:
                raise unexpected(op, "the Metalium back end")

    def table(self, name: str) -> str:
        """The identifier of a function that looks an offset up."""
        return self.code.name(name, "table")

    def front_of(self, queue: str) -> str:
        """The address of its first slot."""
        return f"get_read_ptr({self.cb(queue)})"

    def cb(self, name: str) -> str:
        """The identifier of a circular buffer, declared on first use."""
        identifier, buffer = self.code.name(name, "cb"), self.buffers.get(name)
        if not buffer:
            self.resources.require(name)
        declaration = f"constexpr uint32_t {identifier} = {self.resources.number_of(name)};"
        self.declarations[identifier] = f"{declaration}  // {_describe(buffer)}" if buffer else declaration
        if buffer and buffer.shard:
            self.includes.append("meshfold_shards.h")
            address, pages = self.resources.address_of(buffer.shard), buffer.slots * slot_tiles(buffer)
            self.declarations[f"{identifier} in place"] = f"lay_on_shard({identifier}, {address}, {pages});"
        return identifier

    def _declare_held_table(self, queue: str) -> None:
        code, table = self.code, self.held_tables[queue]
        place = f"{self.front_of(queue)}, {code.text(product(self.problem.tensors[table].sizes))}"
        code.line(f"[[maybe_unused]] const HeldTable {code.name(table, 'table')}{{{place}}};")

    def _queue(self, op: flow.CountingOp) -> None:
        call, name, count = _QUEUE_CALLS[type(op)], op.subject.data, op.count.data
        tiles = slot_tiles(self.buffers[name])
        if isinstance(op, flow.PushOp | flow.PopOp) and not self.stride(name, type(op)):
            # One call may not cross the end of the ring.
            with self.code.loop("each.slot", count):
                self.code.line(f"{call}({self.cb(name)}, {tiles});")
        else:
            self.code.line(f"{call}({self.cb(name)}, {self.code.text(count * tiles)});")

    def stride(self, queue: str, kind: type[flow.CountingOp]) -> int:
        """The slots that each push or each pop takes, if that is one number which divides the ring, else 0."""
        count, *others = {op.count.data for op in tile.find(self.engine, kind) if op.subject.data == queue} or {TRUE}
        regular = not others and count.is_const and count.const > 0 and self.buffers[queue].slots % count.const == 0
        return count.const if regular else 0


def source_line(op: Operation) -> str:
    """Without its folders, whichever system's separators those have."""
    return PureWindowsPath(place_of(op)).name


def _describe(buffer: flow.Buffer) -> str:
    kind = f"queue of {buffer.slots}" if buffer.queue else "scratch"
    shape = " x ".join(f"{axis} {size}" for axis, size in zip(buffer.layout, buffer.shape, strict=True))
    return plain(f"{kind}: {shape}, {buffer.dtype}")
