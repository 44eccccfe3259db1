"""What every part of a kernel writes with: names, the lanes of each axis, and index expressions over them."""

import builtins
import keyword
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar

from meshfold.backends.code import Code
from meshfold.backends.gpu.configuration import Form
from meshfold.ir.expr import Atom, Call, Expr, ExprLike, all_of, expr, linear, minimum, product, var
from meshfold.lowering import symbols
from meshfold.plan.problem import Problem

Dimensions = tuple[str, ...]
"""The axes of a Triton tensor, in order. An axis of one element, or of one to a program, is no dimension."""

PREDICATES = ("neg", "zero", "and", "or")
_ANY_SIZE = 1 << 40
_OWN_NAMES = ("program", "programs", "wave", "rank", "part", "team", "other", "arrivals", "options", "PARTS", "AT_ONCE")


def spread_to(own: Dimensions, wanted: Dimensions) -> str:
    """The subscript that gives a tensor the dimensions that it lacks."""
    return f"[{', '.join(':' if axis in own else 'None' for axis in wanted)}]" if own and own != wanted else ""


class Writer(Code):
    FUNCTIONS: ClassVar[Mapping[str, str]] = {
        "min": "tl.minimum",
        "max": "tl.maximum",
        "select": "tl.where",
        "//": "floor_div",
        "%": "floor_mod",
    }
    OPERATORS: ClassVar[Mapping[str, str]] = {"and": "&", "or": "|"}

    def __init__(self, problem: Problem, form: Form, taken: Iterable[str]) -> None:
        super().__init__()
        self.problem, self.form, self.axes = problem, form, {axis.name: axis for axis in form.axes}
        self._identifiers |= {("", name): name for name in (*taken, *_OWN_NAMES, *keyword.kwlist, *dir(builtins))}
        self._constants = {axis: 0 for axis in problem.extents if axis not in self.axes}
        self._view: Dimensions = ()
        self.origins = {axis: expr(0) for axis in problem.extents}
        self.lengths = {axis: expr(extent) for axis, extent in problem.extents.items()} | problem.lengths
        self.ends = dict(self.lengths)
        """Where the elements of each axis's current block end, if its lanes do not end first."""
        # Lanes may lie past their axis, so all that is known of a position is that it is not negative.
        self.extents |= dict.fromkeys(self.axes, _ANY_SIZE)

    def constant(self, axis: str, role: str) -> str:
        return self.name(role, axis)

    def width(self, axis: str) -> str:
        return str(self.axes[axis].width or self.constant(axis, "BLOCK"))

    def step(self, axis: str) -> Expr:
        own = self.axes.get(axis)
        if own is None:
            return expr(1)
        return expr(own.step or own.width) if own.width else self.natural(f"BLOCK.{axis}")

    def natural(self, name: str) -> Expr:
        """A variable that is never negative."""
        self.extents[name] = _ANY_SIZE
        return var(name)

    def is_scalar(self, axis: str) -> bool:
        return axis not in self.axes or (self.axes[axis].width == 1 and axis in self.form.grid)

    def dimensions(self, layout: Iterable[str]) -> Dimensions:
        return tuple(axis for axis in layout if not self.is_scalar(axis))

    def shape(self, dimensions: Dimensions) -> str:
        return f"[{', '.join(map(self.width, dimensions))}]"

    def pointer(self, tensor: str) -> str:
        return self.name(tensor, "ptr")

    def variable(self, buffer: str) -> str:
        return self.name(buffer, ".")

    def inside(self, axes: Iterable[str]) -> Expr:
        """Whether a lane holds an element."""
        return all_of(var(axis) < self.ends[axis] for axis in self.dimensions(axes) if self.axes[axis].is_ragged)

    def bound(self, value: Expr) -> Expr:
        """`value` with the current blocks in place of the Program's symbols."""
        blocks: dict[str, Expr] = {}
        for axis, origin in self.origins.items():
            is_ragged = axis in self.axes and self.axes[axis].is_ragged
            size = minimum(self.step(axis), self.ends[axis] - origin) if is_ragged else self.step(axis)
            blocks |= {symbols.origin(axis): origin, symbols.size(axis): size}
        return value.substitute(blocks)

    def known(self, value: ExprLike) -> Expr:
        """`value` with 0 for each axis of one element."""
        return expr(value).substitute(self._constants)

    def over(self, value: ExprLike, dimensions: Dimensions = ()) -> str:
        """An index expression, as a tensor that broadcasts to `dimensions`."""
        self._view = dimensions
        return self.text(self.known(value))

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        before = len(self.lines)
        with self.indented():
            yield
            if len(self.lines) == before:
                self.line("pass")

    def _definition(self, name: str, value: str) -> str:
        return f"{name} = {value}"

    def _comparison(self, difference: Expr, sign: str) -> str:
        text = super()._comparison(difference, sign)
        return f"truth({text})" if self._view and difference.variables.isdisjoint(self._view) else text

    def _lookup(self, table: str, offset: str) -> str:
        return f"lookup({self.pointer(table)}, {offset}, {self.text(product(self.problem.tensors[table].sizes))})"

    def _preferred(self, name: str, suffix: str) -> str:
        wanted = re.sub(r"[^A-Za-z0-9]+", "_", f"{name}_{suffix}").strip("_")
        if name in ("BLOCK", "SPREAD", "SHARE"):
            return wanted.upper()
        return wanted if wanted[:1].isalpha() else f"v{wanted}"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Call):
            # Triton's truth values have one bit, which sums would overflow.
            return f"tl.where({self.text(linear([(atom, 1)]))}, 1, 0)" if atom.op in PREDICATES else super()._atom(atom)
        role, _, axis = atom.partition(".")
        if role == "BLOCK" and axis in self.axes:
            return self.constant(axis, role)
        return self.name(atom) + spread_to(self.dimensions([atom]), self._view)
