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


def change_expressions(op: Operation, change: Callable[[Expr], Expr]) -> None:
    for key, held in op.properties.items():
        if isinstance(held, ExprAttr):
            op.properties[key] = ExprAttr(change(held.data))
        elif isinstance(held, AccessAttr):
            access = held.data
            repeats = tuple(sorted({name for axis in access.repeats for name in change(var(axis)).variables}))
            index = tuple(map(change, access.index))
            op.properties[key] = AccessAttr(replace(access, index=index, valid=change(access.valid), repeats=repeats))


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
        holder = Region(self.body)
        body = holder.clone().detach_block(0)
        holder.detach_block(0)
        return self.with_body(body)

    def with_body(self, body: Block) -> "Draft":
        extents, hints, fixed, grid = dict(self.extents), dict(self.hints), dict(self.fixed), list(self.grid)
        return replace(self, body=body, extents=extents, hints=hints, fixed=fixed, grid=grid, origins={})

    def new_axis(self, hint: str, extent: int) -> str:
        name = f"axis{len(self.hints)}"
        self.extents[name], self.hints[name] = extent, hint
        return name

    def unite(self, axes: Sequence[str]) -> str:
        roots = sorted({str(self.resolved(var(axis))) for axis in axes})
        self.same |= {root: var(roots[0]) for root in roots[1:]}
        return roots[0] if roots else ""

    def resolved(self, value: Expr) -> Expr:
        while not value.variables.isdisjoint(self.same):
            value = value.substitute(self.same)
        return value

    def as_index(self, value: SSAValue, otherwise: Callable[[SSAValue], Expr | None] = lambda _: None) -> Expr | None:
        return as_index(value, {}, self.extents, self.origins, self.magnitudes, otherwise)

    def extend_grid(self, axis: str, hint: str, extent: int) -> Expr:
        """Replaces a grid axis by a longer one, round which it wraps."""
        longer = self.grid[self.grid.index(axis)] = self.new_axis(hint, extent)
        self.same[axis], self.is_regridded = var(longer) % self.extents[axis], True
        return var(longer)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Forgets what is learnt within."""
        kept = dict(self.same), list(self.distinct), dict(self.scalars)
        yield
        self.same, self.distinct, self.scalars = kept

    def expressions(self) -> list[Expr]:
        found: list[Expr] = []
        for op in self.body.walk():
            for held in op.properties.values():
                if isinstance(held, ExprAttr):
                    found.append(held.data)
                elif isinstance(held, AccessAttr):
                    found += [*held.data.index, held.data.valid, *map(var, held.data.repeats)]
        return found

    def rewrite(self, change: Callable[[Expr], Expr]) -> None:
        """Changes every expression, and works out the values' axes afresh."""
        for op in self.body.walk():
            change_expressions(op, change)
            for value in (
                *op.results,
                *(arg for region in op.regions for block in region.blocks for arg in block.args),
            ):
                if not isinstance(op, tile.ConstantOp) and tile.axes_of(value):
                    retype(value, frozenset(), tile.dtype_of(value))
        widen_types(self.body)

    def substitute(self, values: Mapping[str, Expr]) -> None:
        """Replaces axes. One that is summed over or looped over must become a single axis."""
        for op in self.body.walk():
            if isinstance(op, tile.DotOp | tile.ReduceOp):
                op.over = NamesAttr(tuple(sorted(str(values.get(axis, axis)) for axis in op.over.data)))
            elif isinstance(op, tile.ForOp):
                op.axis = StringAttr(str(values.get(op.axis.data, op.axis.data)))
            elif isinstance(op, tile.ConstantOp):
                axes = frozenset().union(*(values.get(axis, var(axis)).variables for axis in tile.axes_of(op.result)))
                retype(op.result, axes, tile.dtype_of(op.result))
        self.rewrite(lambda value: value.substitute(values))

    def used_axes(self) -> list[str]:
        used = set().union(
            *(tile.axes_of(*op.results) for op in self.body.walk()), *(e.variables for e in self.expressions())
        )
        used |= {*self.grid, *(op.axis.data for op in self.body.walk() if isinstance(op, tile.ForOp))}
        return [axis for axis in self.extents if axis in used]

    def lanes(self) -> list[str]:
        """The axes that are taken whole."""
        iterated = {*self.grid, *(loop.axis.data for loop in tile.find(self.body, tile.ForOp))}
        return [axis for axis in self.used_axes() if axis not in iterated]

    def reductions(self, axis: str) -> list[tile.DotOp | tile.ReduceOp]:
        return [op for op in self.body.walk() if isinstance(op, tile.DotOp | tile.ReduceOp) and axis in op.over.data]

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
