"""Builds the event loop's instructions for expressions, loops and branches. Loops stay rolled."""

import math
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

from meshfold.dtypes import Array
from meshfold.ir import flow
from meshfold.ir.expr import TRUE, Call, Expr, ExprLike, expr, linear, maximum, minimum, var
from meshfold.ir.ranges import at_worst, bounds
from meshfold.machine.machine import Machine
from meshfold.simulator.timing.tables import Op

Instruction = tuple[Op, int, int, int]

_BINARY = {"*": Op.MULTIPLY, "and": Op.MULTIPLY, "or": Op.OR, "//": Op.DIVIDE, "%": Op.MODULO, "<<": Op.SHIFT}
_BINARY |= {"min": Op.MINIMUM, "max": Op.MAXIMUM}


@dataclass
class _Scope:
    """A loop's body. Each expression is computed once, in the outermost scope that knows its variables."""

    variables: set[str]
    code: list[Instruction] = field(default_factory=list)
    known: dict[Expr, int] = field(default_factory=dict)


class Code:
    """One Program's, an engine at a time. Jumps are relative, so that code can be hoisted in front of them."""

    def __init__(
        self,
        machine: Machine,
        homes: Mapping[str, flow.PlacedTensor],
        integers: Mapping[str, Array],
        first_integer: int,
    ) -> None:
        """The tables in `integers` lie end to end, from `first_integer` on."""
        self.homes = homes
        starts = accumulate((table.size for table in integers.values()), initial=first_integer)
        self.first_integer = dict(zip(integers, starts, strict=False))
        self.registers: dict[object, int] = {}
        """By the variable's name, the constant's value, or a number of no meaning."""
        sides = ((name, zip("xy", machine.array(name).shape, strict=True)) for name in machine.names[1:])
        self.ranges = {f"{name}.{side}": count for name, pairs in sides for side, count in pairs}
        """What each variable stays below."""
        self._scopes = [_Scope(set())]

    def take(self) -> list[Instruction]:
        """What has been built. What follows starts afresh."""
        (outermost,), self._scopes = self._scopes, [_Scope(set())]
        return outermost.code

    def knows(self, tables: Set[str]) -> bool:
        return tables <= self.first_integer.keys()

    def at_worst(self, value: Expr) -> Expr:
        return value if self.knows(value.tables) else at_worst(value, self.ranges)

    def register(self, key: object) -> int:
        return self.registers.setdefault(key, len(self.registers))

    @contextmanager
    def loops(self, loops: list[tuple[str, Expr]]) -> Iterator[None]:
        if not loops:
            yield
            return
        with self.loop(*loops[0]), self.loops(loops[1:]):
            yield

    @contextmanager
    def loop(self, variable: str, count: Expr) -> Iterator[None]:
        counter, limit, more = self.register(variable), self.value(count), self.register((variable, "more"))
        zero = self.value(0)
        self._scopes.append(_Scope({variable}))
        self.ranges[variable] = max(bounds(count, self.ranges)[1], 1)
        yield
        body = [*self._scopes.pop().code, (Op.ADD, counter, counter, self.value(1))]
        self._scopes[-1].code += [
            (Op.ADD, counter, zero, zero),
            (Op.LESS, more, counter, limit),
            (Op.JUMP_UNLESS, len(body) + 2, more, 0),
            *body,
            (Op.JUMP_UNLESS, -len(body) - 2, zero, 0),
        ]

    @contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        if condition == TRUE:
            yield
            return
        with self._unless_zero(self.value(condition)):
            yield

    @contextmanager
    def if_changed(self, key: object, value: Expr) -> Iterator[None]:
        """Since this engine last came here with the same key. The value is never negative."""
        last, test, now, zero = self.register(key), self.register((key, "test")), self.value(value + 1), self.value(0)
        self.emit(Op.EQUAL, test, last, now)
        self.emit(Op.EQUAL, test, test, zero)
        with self._unless_zero(test):
            self.emit(Op.ADD, last, now, zero)
            yield

    @contextmanager
    def _unless_zero(self, test: int) -> Iterator[None]:
        self._scopes.append(_Scope(set()))
        yield
        body = self._scopes.pop().code
        self._scopes[-1].code += [(Op.JUMP_UNLESS, len(body) + 1, test, 0), *body]

    def emit(self, op: Op, a: int, b: int = 0, c: int = 0) -> None:
        self._scopes[-1].code.append((op, a, b, c))

    def value(self, value: ExprLike) -> int:
        """The register that holds `value`."""
        value = expr(value)
        if value.is_const:
            return self.register(value.const)
        (atom, factor), *others = value.terms
        if isinstance(atom, str) and value == var(atom):
            return self.register(atom)
        scope = next((s for s in reversed(self._scopes) if s.variables & value.variables), self._scopes[0])
        if value not in scope.known:
            op, left, right = self._last_operation(value, atom, factor, bool(others))
            operands = self.value(left), self.value(right)
            scope.known[value] = self.register((len(self.registers),))
            scope.code.append((op, scope.known[value], *operands))
        return scope.known[value]

    def _last_operation(
        self, value: Expr, atom: str | Call, factor: int, is_sum: bool
    ) -> tuple[Op, ExprLike, ExprLike]:
        first = linear([(atom, factor)])
        if is_sum or value.const:
            return Op.ADD, first, value - first
        if factor != 1 or isinstance(atom, str):
            return Op.MULTIPLY, linear([(atom, 1)]), factor
        if atom.dim:
            return Op.ADD, atom.args[0], 0
        if atom.table:
            last = math.prod(self.homes[atom.table].shape) - 1
            return Op.LOOKUP, maximum(minimum(atom.args[0], last), 0) + self.first_integer[atom.table], 0
        if atom.op in ("neg", "zero"):
            return Op.LESS if atom.op == "neg" else Op.EQUAL, atom.args[0], 0
        if atom.op == "select":
            condition, if_true, if_false = atom.args
            return Op.ADD, condition * (if_true - if_false), if_false
        return _BINARY[atom.op], *atom.args  # type: ignore[return-value]
