"""What the lifter knows of a KTIR value, and the draft that asking for its elements writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import DTYPES, DType, boolean, fp8, i8, i32, i64
from meshfold.errors import Error
from meshfold.frontends.draft import Draft
from meshfold.frontends.indices import as_data, as_index
from meshfold.frontends.ktir.syntax import Op, Use
from meshfold.ir import tile
from meshfold.ir.attributes import location
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.ranges import simplify
from meshfold.ir.verify import MAX_EXTENT
from meshfold.support.mlir_syntax import Type

MAX_OPERATIONS = 4000
MAX_RANK = 8
ARGUMENT = "argument."
"""Begins the name of the variable for an integer argument that was given no value."""
_ELEMENTS = {name: DTYPES[name] for name in ("f32", "f16", "bf16", "i8", "i32", "i64")}
_ELEMENTS |= {"index": i64, "si8": i8, "si32": i32, "si64": i64, "i1": boolean, "f8E4M3FN": fp8}

Index: TypeAlias = tuple[Expr, ...]
Element: TypeAlias = Expr | SSAValue
"""Integers and conditions stay expressions for as long as they can."""


@dataclass(eq=False)
class Site:
    """One visit to an operation: where the draft's operations for it go."""

    op: Op
    loops: tuple[Loop, ...]

    @property
    def location(self) -> LocationAttr:
        return location(self.op.place.file, self.op.place.line)


class Load(NamedTuple):
    tensor: str
    site: Site
    is_moved: bool = False
    """Whether it has gone from its site into a later loop."""


@dataclass(eq=False)
class Loop:
    site: Site
    axis: str
    trips: Expr
    body: list[Site | Loop] = field(default_factory=list)
    initial: list[Tensor] = field(default_factory=list)
    yielded: list[Tensor] = field(default_factory=list)
    end: Site | None = None
    """The last site of its body, once that has been interpreted."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A recipe for the element at any index. A scalar has no dimensions."""

    shape: tuple[int, ...]
    dtype: DType
    site: Site
    recipe: Callable[[Index, Asking], Element]
    is_undefined: bool = False

    def __str__(self) -> str:
        return "x".join(map(str, (*self.shape, self.dtype)))

    def rearranged(self, shape: Sequence[int], source_index: Callable[[Index], Sequence[Expr]]) -> Tensor:
        def recipe(index: Index, ask: Asking) -> Element:
            return ask.element(self, source_index(index))

        return replace(self, shape=tuple(shape), recipe=recipe)

    def spread(self, shape: Sequence[int]) -> Tensor:
        """This scalar in every element."""
        return self.rearranged(shape, lambda index: ())


def dtype_of(kind: Type, op: Op) -> DType:
    element = kind.element or kind
    if element.name not in _ELEMENTS:
        raise op.error(f"the type {element} is not supported. Use {', '.join(_ELEMENTS)}.")
    return _ELEMENTS[element.name]


def shape_of(kind: Type, op: Op) -> tuple[int, ...]:
    sizes = tuple(size for size in kind.shape if size and size <= MAX_EXTENT)
    if len(sizes) < len(kind.shape) or len(sizes) > MAX_RANK:
        raise op.error(f"{kind} must have up to {MAX_RANK} sizes, each a number from 1 to {MAX_EXTENT:,}.")
    return sizes


def refuse_missing(op: Op, *values: Expr) -> None:
    needed = [name for value in values for name in value.variables if name.startswith(ARGUMENT)]
    if needed:
        raise missing(op, min(needed).removeprefix(ARGUMENT))


def without_missing(value: Expr) -> Expr:
    return value.substitute({name: 0 for name in value.variables if name.startswith(ARGUMENT)})


def missing(op: Op, argument: str) -> Error:
    return op.error(f"this needs the value of the argument {argument}. Give it, as in -i {argument}=1.")


@dataclass
class Carried:
    """A value that a loop carries, at one index."""

    now: SSAValue
    final: SSAValue
    initial: SSAValue | None = None
    following: SSAValue | None = None


class Drafting:
    """The operations of one launch, by the site that they stand at."""

    def __init__(self, draft: Draft, dtypes: Mapping[str, DType]) -> None:
        self.draft, self.dtypes = draft, dtypes
        self.ops: defaultdict[Site, list[Operation]] = defaultdict(list)
        self.carried: defaultdict[Loop, dict[object, Carried]] = defaultdict(dict)
        self.bodies: defaultdict[Loop, Block] = defaultdict(Block)
        self.known: dict[object, Element] = {}
        self.loads: list[Load] = []
        self.count = 0
        self._lanes: defaultdict[object, list[str]] = defaultdict(list)

    def lanes(self, extents: Sequence[int], site: Site, taken: Collection[str] = ()) -> Index:
        """A variable for each extent. Those of one loop are used again, so that equal work is seen to be equal."""
        found: list[Expr] = []
        for extent in extents:
            if extent == 1:
                found.append(expr(0))
                continue
            pool = self._lanes[site.loops[-1:], extent]
            axis = next((axis for axis in pool if axis not in taken and var(axis) not in found), None)
            if axis is None:
                axis = self.draft.new_axis("lane", extent)
                pool.append(axis)
            found.append(var(axis))
        return tuple(found)


@dataclass(frozen=True)
class Asking:
    """Who asks for an element: where in the source, and as which program."""

    drafting: Drafting
    site: Site
    program: tuple[tuple[str, Expr], ...] = ()
    """Where the value wanted is another program's: what stands for each of this one's ids."""
    counters: Collection[str] = ()
    """The axes of all loops."""

    def element(self, tensor: Tensor, index: Sequence[Expr]) -> Element:
        drafting = self.drafting
        index = tuple(map(self.simplify, index))
        # A value from outside a loop, at an index that moves with the loop, is made again inside it.
        site = self.site if self.moves_with_other_loops(index, tensor.site) else tensor.site
        key = tensor, index, self.program, site
        if key not in drafting.known:
            self._count()
            drafting.known[key] = tensor.recipe(index, replace(self, site=site))
        return drafting.known[key]

    def moves_with_other_loops(self, index: Index, site: Site) -> bool:
        """Than those around the site."""
        return not self.variables(index).intersection(self.counters) <= {loop.axis for loop in site.loops}

    def data(self, tensor: Tensor, index: Sequence[Expr]) -> SSAValue:
        return self.as_data(self.element(tensor, index), tensor.dtype)

    def index(self, scalar: Tensor, use: Use) -> Expr:
        """As an expression of program ids, loop counters and lookups."""
        found = None if scalar.shape or scalar.dtype.is_float else self.element(scalar, ())
        if isinstance(found, SSAValue):
            found = as_index(found, {}, self.drafting.draft.extents, self.drafting.draft.origins)
        if found is None:
            raise Error(
                f"{use.place}: {use.name} must be an integer that is computed from constants, arguments, tile ids, "
                "loop counters and loaded integers alone, with no reduction and no carried value."
            )
        return found

    def as_data(self, element: Element, dtype: DType) -> SSAValue:
        if isinstance(element, SSAValue):
            return element
        refuse_missing(self.site.op, element)
        value = as_data(element, dtype, self.drafting.dtypes, self.emit)
        self.drafting.draft.origins[value] = element
        return value

    def own(self, value: Expr) -> Expr:
        """An expression of program ids, as the program that is asked about sees it."""
        return self.simplify(value.substitute(dict(self.program)))

    def simplify(self, value: Expr) -> Expr:
        return simplify(value, self.drafting.draft.extents)

    def variables(self, index: Index) -> frozenset[str]:
        return frozenset().union(*(each.variables for each in (*index, *dict(self.program).values())))

    def emit(self, op: Operation) -> None:
        op.location = self.site.location
        self.drafting.ops[self.site].append(op)

    def made(self, op: tile.ValueOp) -> SSAValue:
        self.emit(op)
        return op.result

    def _count(self) -> None:
        self.drafting.count += 1
        if self.drafting.count > MAX_OPERATIONS:
            raise self.site.op.error(f"the kernel needs more than {MAX_OPERATIONS:,} operations. Split it in two.")
