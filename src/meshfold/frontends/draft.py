"""A kernel as a front end first finds it: flat tensors, fixed blocks, and axes still being told apart."""

import keyword
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from xdsl.dialects.builtin import LocationAttr, StringAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from meshfold.frontends.indices import as_index
from meshfold.ir import tile
from meshfold.ir.attributes import AccessAttr, ExprAttr, NamesAttr
from meshfold.ir.expr import Expr, var
from meshfold.ir.simplify import retype, widen_types

MAX_PROGRAMS = 1 << 24
"""In the grid of a source. Its ids may be evaluated all at once."""
TILE_EDGE = 32
"""A draft is made before its machine is known, so its accesses are shaped for the usual tile."""


def change_expressions(op: Operation, change: Callable[[Expr], Expr]) -> None:
    for key, held in op.properties.items():
        if isinstance(held, ExprAttr):
            op.properties[key] = ExprAttr(change(held.data))
        elif isinstance(held, AccessAttr):
            access = held.data
            repeats = tuple(sorted({name for axis in access.repeats for name in change(var(axis)).variables}))
            index = tuple(map(change, access.index))
            op.properties[key] = AccessAttr(replace(access, index=index, valid=change(access.valid), repeats=repeats))


def rename_visited_axes(op: Operation, values: Mapping[str, Expr]) -> None:
    """Those that it sums or loops over. Each of them that is among `values` must become a single axis."""
    if isinstance(op, tile.DotOp | tile.ReduceOp):
        op.over = NamesAttr(tuple(sorted(str(values.get(axis, axis)) for axis in op.over.data)))
    elif isinstance(op, tile.ForOp):
        op.axis = StringAttr(str(values.get(op.axis.data, op.axis.data)))


def substitute_in_type(value: SSAValue, values: Mapping[str, Expr]) -> None:
    axes = frozenset().union(*(values.get(axis, var(axis)).variables for axis in tile.axes_of(value)))
    retype(value, axes, tile.dtype_of(value))


def values_defined_by(op: Operation) -> list[SSAValue]:
    """Its results, and the arguments of its regions."""
    blocks = [block for region in op.regions for block in region.blocks]
    return [*op.results, *(argument for block in blocks for argument in block.args)]


@dataclass
class Draft:
    title: str
    body: Block
    location: LocationAttr
    extents: dict[str, int] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)
    """What the source calls each axis."""
    grid: list[str] = field(default_factory=list)
    fixed: dict[str, int] = field(default_factory=dict)
    """The block size that the result depends on, as `Axis.block` has it."""
    scalars: dict[Expr, str] = field(default_factory=dict)
    """The scalar integers that the source computes, with their names."""
    origins: dict[SSAValue, Expr] = field(default_factory=dict)
    """The expressions that have been made into data."""
    magnitudes: dict[str, int] = field(default_factory=dict)
    """The tensors that may be looked up, and how large their entries are taken to be."""
    distinct: list[tuple[tuple[str, ...], Operation]] = field(default_factory=list)
    """Axes that are different dimensions of one value."""
    same: dict[str, Expr] = field(default_factory=dict)
    """Axes that have turned out to be others."""
    in_order: bool = False
    """Whether each program's accesses must keep their order, and its lanes stay together."""
    most_programs: float = math.inf
    """The largest grid in which swizzled ids are looked for."""
    is_regridded: bool = False
    """Whether the steps of a loop have become programs, which loses their order."""

    def copy(self) -> "Draft":
        holder = Region(self.body)  # xDSL clones a block only as part of a region.
        body = holder.clone().detach_block(0)
        holder.detach_block(0)
        return self.with_body(body)

    def with_body(self, body: Block) -> "Draft":
        """A draft with the same axes, which it may change without changing these."""
        return replace(
            self,
            body=body,
            extents=dict(self.extents),
            hints=dict(self.hints),
            fixed=dict(self.fixed),
            grid=list(self.grid),
            origins={},
        )

    def new_axis(self, hint: str, extent: int) -> str:
        name = f"axis{len(self.hints)}"
        self.extents[name], self.hints[name] = extent, hint
        return name

    def unite(self, axes: Sequence[str]) -> str:
        """Makes one axis of these, and gives its name."""
        roots = sorted({str(self.resolved(var(axis))) for axis in axes})
        self.same |= {root: var(roots[0]) for root in roots[1:]}
        return roots[0] if roots else ""

    def resolved(self, value: Expr) -> Expr:
        """Without the axes that have turned out to be others."""
        while not value.variables.isdisjoint(self.same):
            value = value.substitute(self.same)
        return value

    def as_index(self, value: SSAValue, otherwise: Callable[[SSAValue], Expr | None] = lambda _: None) -> Expr | None:
        return as_index(value, {}, self.extents, self.origins, self.magnitudes, otherwise)

    def extend_grid(self, axis: str, hint: str, extent: int) -> Expr:
        """Replaces a grid axis by a longer one, round which it wraps."""
        longer = self.new_axis(hint, extent)
        self.grid[self.grid.index(axis)] = longer
        self.same[axis] = var(longer) % self.extents[axis]
        self.is_regridded = True
        return var(longer)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Forgets what is learnt within."""
        kept = dict(self.same), list(self.distinct), dict(self.scalars)
        yield
        self.same, self.distinct, self.scalars = kept

    def loops(self) -> list[tile.ForOp]:
        return list(tile.find(self.body, tile.ForOp))

    def stores(self) -> list[tile.StoreOp]:
        return list(tile.find(self.body, tile.StoreOp))

    def stored_tensors(self) -> set[str]:
        return {store.access.data.tensor for store in self.stores()}

    def accesses(self, tensor: str | None = None) -> list[tile.LoadOp | tile.StoreOp]:
        """The loads and stores of one tensor, or of all."""
        ops = (op for op in tile.walk(self.body) if isinstance(op, tile.LoadOp | tile.StoreOp))
        return [op for op in ops if tensor in (None, op.access.data.tensor)]

    def expressions(self) -> list[Expr]:
        repeated = (var(axis) for op in self.accesses() for axis in op.access.data.repeats)
        return [*tile.expressions_in(self.body), *repeated]

    def rewrite(self, change: Callable[[Expr], Expr]) -> None:
        """Changes every expression."""
        for op in tile.walk(self.body):
            change_expressions(op, change)
        self.infer_axes()

    def infer_axes(self) -> None:
        """Works out each value's axes afresh, which may be fewer than it had. Only a constant's are its own."""
        for op in tile.walk(self.body):
            if isinstance(op, tile.ConstantOp):
                continue
            for value in filter(tile.axes_of, values_defined_by(op)):
                retype(value, frozenset(), tile.dtype_of(value))
        widen_types(self.body)

    def substitute(self, values: Mapping[str, Expr]) -> None:
        """Replaces axes. One that is summed over or looped over must become a single axis."""
        for op in tile.walk(self.body):
            rename_visited_axes(op, values)
            if isinstance(op, tile.ConstantOp):
                substitute_in_type(op.result, values)
        self.rewrite(lambda value: value.substitute(values))

    def iterated_axes(self) -> set[str]:
        """Those of the grid and of loops."""
        return {*self.grid, *(loop.axis.data for loop in self.loops())}

    def used_axes(self) -> list[str]:
        used = self.iterated_axes()
        used.update(*(tile.axes_of(*op.results) for op in tile.walk(self.body)))
        used.update(*(value.variables for value in self.expressions()))
        return [axis for axis in self.extents if axis in used]

    def lanes(self) -> list[str]:
        """The axes that are taken whole."""
        iterated = self.iterated_axes()
        return [axis for axis in self.used_axes() if axis not in iterated]

    def reductions(self, axis: str) -> list[tile.DotOp | tile.ReduceOp]:
        ops = (op for op in tile.walk(self.body) if isinstance(op, tile.DotOp | tile.ReduceOp))
        return [op for op in ops if axis in op.over.data]

    def name_axes(self) -> None:
        """Gives the axes names that a reader of the source would expect: `pid_m` becomes `m`."""
        names: dict[str, str] = {}
        for axis in self.used_axes():
            hint = re.sub(r"^(pid|program|block|start)_?|_(idx|id|start)$|[^A-Za-z0-9_]", "", self.hints[axis])
            usable = hint[:1].isalpha() and not keyword.iskeyword(hint) and hint != "lane"
            options = [*([hint] if usable else []), *"ijlmnpq", *(f"i{n}" for n in range(len(self.extents)))]
            names[axis] = next(option for option in options if option not in names.values())
        self.substitute({axis: var(name) for axis, name in names.items()})
        self.grid = [names[axis] for axis in self.grid]
        self.extents = {name: self.extents[axis] for axis, name in names.items()}
        self.fixed = {name: self.fixed[axis] for axis, name in names.items() if axis in self.fixed}
