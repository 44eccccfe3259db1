"""What every part of an engine's program writes with: names, slots, and the lanes of a span."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import NamedTuple

from meshfold.backends.c.scalars import ELEMENTS
from meshfold.backends.code import CCode
from meshfold.ir import flow
from meshfold.ir.access import UNIT
from meshfold.ir.expr import TRUE, Expr, ExprLike, all_of, expr, var
from meshfold.ir.flow import Buffer, Slot, Span
from meshfold.ir.ranges import simplify
from meshfold.plan.problem import Problem

_RESERVED = re.compile(r"mf_|floor_|.*_t$|[A-Z0-9_]+$")
"""The shapes of the names that the included headers define."""
_DEFINITION = re.compile(r"(?P<indent> *)(?:const \w+ |\w+ \*const )(?P<name>\w+) = ")


class Window(NamedTuple):
    origins: dict[str, Expr]
    sizes: dict[str, Expr]

    def positions(self, lanes: Mapping[str, Expr]) -> dict[str, Expr]:
        return {axis: self.origins[axis] + lane for axis, lane in lanes.items()}


def offset_in(buffer: Buffer, lanes: Mapping[str, Expr]) -> Expr:
    """A slot is a row-major array of the buffer's shape."""
    strides = {axis: math.prod(buffer.shape[d + 1 :]) for d, axis in enumerate(buffer.layout) if axis != UNIT}
    return sum((lanes[axis] * stride for axis, stride in strides.items()), expr(0))


class Writer(CCode):
    """One for each Program, so that its files agree on names."""

    def __init__(self, program: flow.Program, problem: Problem) -> None:
        super().__init__("int64_t")
        self.program, self.buffers, self.homes = program, program.buffers, program.homes
        self.declared = {name: each for name, each in self.buffers.items() if not (each.queue and each.over)}
        """Those that the runtime knows. Queues that share a ring are one."""
        self.problem, self.machine = problem, problem.machine
        self._named: dict[Expr, Expr] = {}

    def buffer(self, name: str) -> str:
        buffer = self.buffers[name]
        return self.name(buffer.base, "queue") if buffer.queue else self.name(name, "buffer")

    def text(self, value: ExprLike) -> str:
        """Parts of `value` that have been named in this scope go by their names, the longest first."""
        value = simplify(expr(value), self.extents)
        compound = [known for known in self._named if known.call or len(known.terms) > 1]
        for known in sorted(compound, key=lambda known: -len(known.terms)):
            for sign in (1, -1):
                if set((known * sign).terms) <= set(value.terms):
                    value += (self._named[known] - known) * sign
        return super().text(value)

    @contextmanager
    def naming(self, scope: flow.Scope, variables: frozenset[str]) -> Iterator[None]:
        """Names, once for a whole scope, the origins and sizes within it that depend only on `variables`."""
        outer = dict(self._named)
        spans = [held.data for op in scope.walk() for held in op.properties.values() if isinstance(held, flow.SpanAttr)]
        for axis, origin, size in dict.fromkeys(chain.from_iterable(spans)):
            for role, whole in (("origin", origin), ("size", size)):
                value = simplify(whole, self.extents)
                if whole.variables <= variables and value not in self._named:
                    self._named[value] = self.let(self._fresh(f"{axis}.{role}"), value)
        yield
        self._named = outer

    def _fresh(self, name: str) -> str:
        while var(name) in self._named.values():
            name += "."
        return name

    def locate(self, level: str) -> frozenset[str]:
        """Defines the coordinates that an instance of `level` has, and gives their names."""
        self.extents = {}
        for name in self.machine.names[1 : self.machine.depth(level) + 1]:
            for side, extent in zip("xy", self.machine.array(name).shape, strict=True):
                self.extents[f"{name}.{side}"] = extent
                self.line(self._definition(self.name(f"{name}.{side}"), f"at->{side}[{self.name(name, 'level')}]"))
        return frozenset(self.extents)

    def address(self, slot: Slot) -> str:
        if not slot.end:
            return f"mf_scratch(self, {self.buffer(slot.buffer)})"
        return f"mf_{slot.end}(self, {self.buffer(slot.buffer)}, {self.text(slot.offset)})"

    def pointer(self, slot: Slot) -> str:
        return self.name(slot.buffer, slot.end or "block")

    def element(self, slot: Slot, lanes: Mapping[str, Expr]) -> str:
        return f"{self.pointer(slot)}[{self.text(offset_in(self.buffers[slot.buffer], lanes))}]"

    @contextmanager
    def over(self, span: Span, slots: Iterable[Slot], guarded: Iterable[str] = ()) -> Iterator[Window]:
        """A scope for one operation, with pointers to its slots. It is skipped if a `guarded` axis has no lanes."""
        sizes = {axis: simplify(size, self.extents) for axis, _, size in span}
        has_lanes = simplify(all_of(sizes[axis] > 0 for axis in guarded), self.extents)
        with self.block() if has_lanes == TRUE else self.when(has_lanes):
            for slot in dict.fromkeys(slots):
                element = ELEMENTS[self.buffers[slot.buffer].dtype]
                self.line(f"{element} *const {self.pointer(slot)} = {self.address(slot)};")
            yield Window({axis: origin for axis, origin, _ in span}, sizes)

    def lanes(self, counts: Mapping[str, Expr]) -> AbstractContextManager[dict[str, Expr]]:
        return self.loops("lane", counts)

    def function(self, head: str) -> list[str]:
        """The lines written so far, as the body of a function, less the definitions that nothing uses."""
        body: list[str] = []
        for line in reversed(self.lines):
            definition = _DEFINITION.match(line)
            if not definition or _is_used(definition["name"], body, definition["indent"]):
                body.insert(0, line)
        self.lines = []
        unused = [name for name in re.findall(r"\*(\w+)", head) if not _is_used(name, body, "")]
        return [f"{head} {{", *(f"    (void){name};" for name in unused), *body, "}"]

    def _lookup(self, table: str, offset: str) -> str:
        return f"mf_lookup(self, {self.name(table, 'tensor')}, {offset})"

    def _preferred(self, name: str, suffix: str) -> str:
        wanted = super()._preferred(name, suffix)
        return f"v_{wanted}_" if _RESERVED.match(wanted) else wanted


def _is_used(name: str, following: Iterable[str], indent: str) -> bool:
    """Before the end of its scope, whose lines have this `indent`."""
    for line in following:
        if not line.startswith(indent):
            break
        if re.search(rf"\b{name}\b", line):
            return True
    return False
