"""Interprets a function once. Each operation's handler gives its results, and the stores are kept."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from xdsl.ir import Block

from meshfold import dtypes
from meshfold.dtypes import DType
from meshfold.errors import Error
from meshfold.frontends.draft import Draft
from meshfold.frontends.ktir.syntax import Op, Region, Use
from meshfold.frontends.ktir.values import Asking, Drafting, Element, Index, Load, Loop, Site, Tensor, refuse_missing
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, expr, linear
from meshfold.ir.ranges import simplify
from meshfold.support.mlir_syntax import AffineExpr, evaluate

Kind = TypeVar("Kind")
Handler = Callable[["Lifter", Op], Sequence[object]]


@dataclass
class Memory:
    """What the views on one base say of it."""

    dtype: DType
    strides: list[int]
    """Of the first view, falling."""
    reach: int = 0
    """How many elements the views span."""
    is_local: bool = False
    is_read: bool = False
    is_gathered: bool = False
    indexes: int = 0
    """The size of the smallest dimension that its elements are indices along, if they are indices."""
    shift: Expr | None = None
    """What arguments without a value add to its address."""

    @property
    def tensor(self) -> dtypes.Tensor:
        """Its dimensions are in the order of memory, if the strides nest. Else it is flat."""
        pairs = list(itertools.pairwise(self.strides))
        if self.strides[-1:] != [1] or any(outer % inner for outer, inner in pairs):
            return dtypes.Tensor((self.reach,), self.dtype)
        return dtypes.Tensor((-(-self.reach // self.strides[0]), *(a // b for a, b in pairs)), self.dtype)


@dataclass(eq=False)
class Store:
    site: Site
    value: Tensor
    access: Access
    """Of a flat tensor, in terms of the value's lanes."""


@dataclass
class Trace:
    """All that is learnt of a function."""

    draft: Draft
    """Has only the axes of program ids and of loops."""
    bases: Mapping[Op, tuple[str, int]]
    """As `Parameters.bases`."""
    body: list[Site | Loop] = field(default_factory=list)
    memories: dict[str, Memory] = field(default_factory=dict)
    stores: list[Store] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    """Those that no store has handed its value to."""
    order: dict[Site, int] = field(default_factory=dict)
    repeating: dict[Op, bool] = field(default_factory=dict)
    """For loops that have been tried, whether each step only repeats the first."""

    def asking(self, site: Site, drafting: Drafting | None = None) -> Asking:
        counters = self.draft.extents.keys() - set(self.draft.grid)
        return Asking(drafting or self.drafting(), site, counters=counters)

    def drafting(self) -> Drafting:
        return Drafting(self.draft.with_body(Block()), {name: memory.dtype for name, memory in self.memories.items()})


@dataclass
class Lifter:
    trace: Trace
    handlers: Mapping[str, Handler]
    site: Site
    """Of the operation that is being interpreted."""
    body: list[Site | Loop] | None
    """Where new sites go. None within a region that computes one element, all of which stands at one site."""
    values: ChainMap[str, object] = field(default_factory=ChainMap)
    reached: Expr = TRUE
    """The condition under which the current operation runs."""
    latest: dict[str, Store] = field(default_factory=dict)
    """For each tensor, a store that is known to be the last."""
    position: Index = ()
    """In the `linalg.generic` whose element is being computed."""

    @property
    def strides(self) -> dict[str, int]:
        """Of each grid axis in the flat program id, in which the first varies fastest."""
        draft = self.trace.draft
        return {axis: math.prod(draft.extents[other] for other in draft.grid[:d]) for d, axis in enumerate(draft.grid)}

    @property
    def program(self) -> Expr:
        return self.simplify(linear(self.strides.items()))

    @property
    def programs(self) -> int:
        return math.prod(self.trace.draft.extents[axis] for axis in self.trace.draft.grid)

    def run(self, region: Region, arguments: Sequence[object], owner: Op) -> list[object]:
        """Returns what the region yields."""
        if len(arguments) != len(region.arguments):
            raise owner.error(
                f"{owner.name}'s region has {len(region.arguments)} arguments, and needs {len(arguments)}."
            )
        names = (name.name for name, _ in region.arguments)
        with self.changed(values=self.values.new_child(dict(zip(names, arguments, strict=True))), site=self.site):
            for op in region.ops:
                self.enter(op)
                results = self.handlers[op.name](self, op)
                if op.results and len(op.results) != len(results):
                    raise op.error(f"{op.name} has {len(results)} results, and {len(op.results)} are named.")
                for name in op.results:
                    if name in self.values.maps[0]:
                        raise op.error(f"{name} is defined twice.")
                self.values.update(zip(op.results, results, strict=False))
            return [self.get(use, object) for use in region.yielded]

    def enter(self, op: Op) -> None:
        if self.body is not None:
            self.site = Site(op, self.site.loops)
            self.trace.order[self.site] = len(self.trace.order)
            self.body.append(self.site)
        elif op.name.startswith(("ktdp.", "scf.for")):
            raise op.error(f"{op.name} cannot stand in a region that computes one element.")

    @contextmanager
    def changed(self, **fields: Any) -> Iterator[None]:
        """Sets some of its own fields, and afterwards puts them back."""
        kept = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        yield
        vars(self).update(kept)

    def for_elements(self) -> Lifter:
        """A lifter for a region that is interpreted later, once for each element that is asked for."""
        return replace(self, body=None)

    def get(self, use: Use, kind: type[Kind]) -> Kind:
        found = self.values.get(use.name, self.values.get(f"{use.name}#0"))
        if found is None:
            raise Error(f"{use.place}: {use.name} is not defined here.")
        if not isinstance(found, kind):
            raise Error(
                f"{use.place}: expected a {kind.__name__.lower()}, but {use.name} is a {type(found).__name__.lower()}."
            )
        return found

    def operands(self, op: Op, count: int | None = None) -> list[Tensor]:
        if count is not None and len(op.operands) != count:
            raise op.error(f"{op.name} takes {count} operands, not {len(op.operands)}.")
        return [self.get(use, Tensor) for use in op.operands]

    def tensor(self, shape: Sequence[int], dtype: DType, recipe: Callable[[Index, Asking], Element]) -> Tensor:
        return Tensor(tuple(shape), dtype, self.site, recipe)

    def scalar(self, value: Expr, dtype: DType) -> Tensor:
        return self.tensor((), dtype, lambda index, ask: ask.own(value))

    def index(self, use: Use, may_be_missing: bool = False) -> Expr:
        """Nothing is written to any launch's draft for this."""
        found = self.trace.asking(self.site).index(self.get(use, Tensor), use)
        if not may_be_missing:
            refuse_missing(self.site.op, found)
        return found

    def affine(
        self, op: Op, expression: AffineExpr, bound: Mapping[str, Expr] | None = None, may_be_missing: bool = False
    ) -> Expr:
        def lookup(name: str) -> Expr:
            return bound[name] if bound and name in bound else self.index(Use(name, op.place), may_be_missing)

        return expr(evaluate(expression, lookup))

    def numbers(self, op: Op, expressions: Sequence[AffineExpr], what: str) -> tuple[int, ...]:
        values = [self.simplify(self.affine(op, each)) for each in expressions]
        if not all(value.is_const for value in values):
            raise op.error(f"{op.name}'s {what} must be the same in every program and every step.")
        return tuple(value.const for value in values)

    def simplify(self, value: Expr, lanes: Mapping[str, int] | None = None) -> Expr:
        return simplify(value, self.trace.draft.extents | dict(lanes or {}))
