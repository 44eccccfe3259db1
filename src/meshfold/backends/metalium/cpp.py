"""C++ text: indented lines, identifiers for the Program's names, and integer expressions."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from meshfold.ir.expr import Atom, Call, Expr, ExprLike, expr, linear, var
from meshfold.ir.ranges import bounds


def plain(text: str) -> str:
    """Text from a user's file, made safe to stand in a comment or a docstring."""
    return re.sub(r"[^ -~]|[\\\"]", "?", text)


def float_bits(value: float) -> str:
    largest = 3.4028235e38
    held = value if not abs(value) > largest else value * float("inf")
    return f"0x{struct.unpack('<I', struct.pack('<f', held))[0]:08x} /* {value:g} */"


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.extents: dict[str, int] = {}
        """For each variable known to count from 0, a value that it stays below."""
        self._identifiers: dict[tuple[str, str], str] = {}
        self._depth = 1

    def line(self, *statements: str) -> None:
        self.lines += ["    " * self._depth + statement for statement in statements]

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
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
        with self.block(f"for (int32_t {name} = 0; {name} < {self.text(count)}; {advance})"):
            yield var(variable)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if bounds(condition, self.extents)[0] > 0:
            yield
            return
        with self.block(f"if ({self.text(condition)})"):
            yield

    def let(self, variable: str, value: Expr) -> Expr:
        """Names a value, unless it is a number. The name must be new in its scope."""
        low, high = bounds(value, self.extents)
        if low == high:
            return expr(low)
        self.line(f"const int32_t {self.name(variable)} = {self.text(value)};")
        self.extents.pop(variable, None)
        if low >= 0:
            self.extents[variable] = high + 1
        return var(variable)

    def name(self, name: str, suffix: str = "") -> str:
        """A distinct identifier. Variables have a dot in their names and all else a suffix, so none is a keyword."""
        if (name, suffix) not in self._identifiers:
            wanted = re.sub(r"[^A-Za-z0-9]+", "_", f"{name}_{suffix}").strip("_")
            wanted = wanted if wanted[:1].isalpha() and "_" in wanted else f"v_{wanted}"
            while wanted in self._identifiers.values():
                wanted += "2"
            self._identifiers[name, suffix] = wanted
        return self._identifiers[name, suffix]

    def text(self, value: ExprLike) -> str:
        value = expr(value)
        if value.call:
            return self._call(value.call)
        parts = [(k, self._atom(atom) + (f" * {abs(k)}" if abs(k) != 1 else "")) for atom, k in value.terms]
        if value.const or not parts:
            parts.append((value.const, str(abs(value.const))))
        parts.sort(key=lambda part: part[0] < 0)
        text = "".join(f" {'-' if k < 0 else '+'} {part}" for k, part in parts)
        return text[3:] if parts[0][0] >= 0 else "-" + text[3:]

    def _atom(self, atom: Atom) -> str:
        return self.name(atom) if isinstance(atom, str) else self._operand(Expr(((atom, 1),)))

    def _operand(self, value: Expr) -> str:
        text = self.text(value)
        is_function = value.call and re.match(r"(least|most|floor_div|floor_mod)\(", text)
        return text if is_function or " " not in text else f"({text})"

    def _call(self, call: Call) -> str:
        first = call.args[0]
        if call.op == "zero" and first.call and first.call.op == "zero":
            return self._comparison(first.call.args[0], "!=")
        if call.op in ("neg", "zero"):
            return self._comparison(first, "<" if call.op == "neg" else "==")
        function = {"min": "least", "max": "most", "//": "floor_div", "%": "floor_mod"}.get(call.op)
        if call.op in ("//", "%") and bounds(first, self.extents)[0] >= 0 < bounds(call.args[1], self.extents)[0]:
            function = None
        if function:
            return f"{function}({', '.join(map(self.text, call.args))})"
        operands = list(map(self._operand, call.args))
        if call.op == "select":
            return "{} ? {} : {}".format(*operands)
        return f" { {'//': '/', 'and': '&&', 'or': '||'}.get(call.op, call.op) } ".join(operands)

    def _comparison(self, difference: Expr, sign: str) -> str:
        left = linear((term for term in difference.terms if term[1] > 0), max(difference.const, 0))
        sides = (self._operand(side) if side.call else self.text(side) for side in (left, left - difference))
        return f" {sign} ".join(sides)
