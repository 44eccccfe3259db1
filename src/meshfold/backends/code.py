"""Source text in the making: indented lines, identifiers for the Program's names, and integer expressions."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import ClassVar

from meshfold.errors import Fault
from meshfold.ir.expr import Atom, Call, Expr, ExprLike, expr, linear, var
from meshfold.ir.ranges import bounds


def enclosed(text: str) -> str:
    """An expression, in brackets unless it can stand as an operand without them."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character in " -" and not depth:
            return f"({text})"
    return text


def filled(form: str, operands: Iterable[str]) -> str:
    """A form such as `{} + {}` or `f({})`, with its operands. Those of a call need no brackets of their own."""
    return form.format(*(operands if form.endswith(")") else map(enclosed, operands)))


def stride_of(value: Expr, variable: str) -> int | None:
    """How much `value` grows with each step of `variable`, if that is constant."""
    step = value.coefficient(variable)
    return None if variable in (value - var(variable) * step).variables else step


def _continues(call: Call, operand: Expr) -> bool:
    """Whether an operand is more of one chain of `and` or of `or`."""
    return call.op in ("and", "or") and operand.call is not None and operand.call.op == call.op


class Code(ABC):
    """What every language shares. A subclass supplies the words."""

    FUNCTIONS: ClassVar[Mapping[str, str]]
    """The operations that are calls. `//` and `%` are so only where rounding towards zero would be wrong."""
    OPERATORS: ClassVar[Mapping[str, str]]
    """The infix operators that are not spelled as in an Expr."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.extents: dict[str, int] = {}
        """For each variable known to count from 0, a value that it stays below."""
        self._identifiers: dict[tuple[str, str], str] = {}
        self._depth = 1

    def line(self, *statements: str) -> None:
        self.lines += ["    " * self._depth + statement for statement in statements]

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1

    def let(self, variable: str, value: Expr) -> Expr:
        """Names a value, unless it is a number. The name must be new in its scope."""
        low, high = bounds(value, self.extents)
        if low == high:
            return expr(low)
        self.line(self._definition(self.name(variable), self.text(value)))
        self.extents.pop(variable, None)
        if low >= 0:
            self.extents[variable] = high + 1
        return var(variable)

    def name(self, name: str, suffix: str = "") -> str:
        """A distinct identifier. Variables have a dot in their names and all else a suffix, so none is a keyword."""
        if (name, suffix) not in self._identifiers:
            wanted = self._preferred(name, suffix)
            while wanted in self._identifiers.values():
                wanted += "2"
            self._identifiers[name, suffix] = wanted
        return self._identifiers[name, suffix]

    def length(self, name: str) -> str:
        """The identifier of a run-time length."""
        return self.name(name, "length")

    def text(self, value: ExprLike) -> str:
        value = expr(value)
        if value.call:
            return self._call(value.call)
        added, subtracted = list[str](), list[str]()
        for atom, factor in value.terms:
            term = self._atom(atom) if abs(factor) == 1 else f"{self._atom(atom)} * {abs(factor)}"
            (subtracted if factor < 0 else added).append(term)
        if value.const or not value.terms:
            (subtracted if value.const < 0 else added).append(str(abs(value.const)))
        if not added:
            return "-" + " - ".join(subtracted)
        return " - ".join([" + ".join(added), *subtracted])

    @abstractmethod
    def _definition(self, name: str, value: str) -> str: ...

    def _lookup(self, table: str, offset: str) -> str:
        raise Fault(f"a lookup in {table} reached code that has no tables.")

    def _preferred(self, name: str, suffix: str) -> str:
        wanted = re.sub(r"[^A-Za-z0-9]+", "_", f"{name}_{suffix}").strip("_")
        return wanted if wanted[:1].isalpha() and "_" in wanted else f"v_{wanted}"

    def _atom(self, atom: Atom) -> str:
        return self.name(atom) if isinstance(atom, str) else self._operand(Expr(((atom, 1),)))

    def _operand(self, value: Expr) -> str:
        text = self.text(value)
        return enclosed(text) if " " in text else text

    def _function(self, call: Call) -> str | None:
        """Its name, unless the call is written with an operator."""
        if call.op in ("//", "%"):
            least_dividend, least_divisor = (bounds(arg, self.extents)[0] for arg in call.args)
            if least_dividend >= 0 and least_divisor > 0:
                return None
        return self.FUNCTIONS.get(call.op)

    def _call(self, call: Call) -> str:
        first = call.args[0]
        if call.table:
            return self._lookup(call.table, self.text(first))
        if call.dim:
            return self.length(call.dim)
        if call.op == "zero" and first.call and first.call.op == "zero":
            return self._comparison(first.call.args[0], "!=")
        if call.op in ("neg", "zero"):
            return self._comparison(first, "<" if call.op == "neg" else "==")
        if function := self._function(call):
            return f"{function}({', '.join(map(self.text, call.args))})"
        operands = [self.text(arg) if _continues(call, arg) else self._operand(arg) for arg in call.args]
        if call.op == "select":
            return "{} ? {} : {}".format(*operands)
        return f" {self.OPERATORS.get(call.op, call.op)} ".join(operands)

    def _comparison(self, difference: Expr, sign: str) -> str:
        """`difference` against 0, with its negative terms moved to the right."""
        left = linear((term for term in difference.terms if term[1] > 0), max(difference.const, 0))
        return f"{self._side(left)} {sign} {self._side(left - difference)}"

    def _side(self, value: Expr) -> str:
        return self._operand(value) if value.call else self.text(value)


class CCode(Code):
    """C or C++, whose indices have the type `integer`."""

    FUNCTIONS: ClassVar[Mapping[str, str]] = {"min": "least", "max": "most", "//": "floor_div", "%": "floor_mod"}
    OPERATORS: ClassVar[Mapping[str, str]] = {"//": "/", "and": "&&", "or": "||"}

    def __init__(self, integer: str = "int32_t") -> None:
        super().__init__()
        self.integer = integer

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        with self.indented():
            yield
        self.line("}")

    @contextmanager
    def loop(self, variable: str, count: ExprLike, step: int = 1) -> Iterator[Expr]:
        """Gives the counter, which is 0 where one pass needs no loop."""
        count = expr(count)
        if count.is_const and 0 < count.const <= step:
            yield expr(0)
            return
        name = self.name(variable)
        self.extents[variable] = max(1, bounds(count, self.extents)[1])
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        with self.block(f"for ({self.integer} {name} = 0; {name} < {self._side(count)}; {advance})"):
            yield var(variable)

    @contextmanager
    def loops(
        self, role: str, counts: Mapping[str, ExprLike], steps: Mapping[str, int] | None = None
    ) -> Iterator[dict[str, Expr]]:
        """A loop along each axis, the first outermost. Gives their counters, which are named for axis and `role`."""
        with ExitStack() as nest:
            counters = {}
            for axis, count in counts.items():
                step = steps.get(axis, 1) if steps else 1
                counters[axis] = nest.enter_context(self.loop(f"{axis}.{role}", count, step))
            yield counters

    @contextmanager
    def when(self, condition: Expr, otherwise: str = "") -> Iterator[None]:
        """`otherwise` is one statement. A condition that always holds is not tested."""
        if bounds(condition, self.extents)[0] > 0:
            yield
            return
        self.line(f"if ({self.text(condition)}) {{")
        with self.indented():
            yield
        if otherwise:
            self.line("} else {")
            with self.indented():
                self.line(otherwise)
        self.line("}")

    def _definition(self, name: str, value: str) -> str:
        return f"const {self.integer} {name} = {value};"
