"""The state of a symbolic run of one program, and the steps that all its operations are made of.

Integers and pointers stay expressions. Each load gives its dimensions fresh axes, and an operation that
lines two dimensions up makes their axes one. Tensors are still flat, and blocks are still the GPU's.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import DType, as_dtype, boolean
from meshfold.errors import Error
from meshfold.frontends.draft import Draft
from meshfold.frontends.indices import as_data, on_indices, overflows
from meshfold.frontends.lanes.bits import bits_of
from meshfold.frontends.lanes.tables import Tensors, tabulated
from meshfold.frontends.lanes.values import Data, Known, Shape, Symbolic
from meshfold.frontends.positions import lane, lane_extents, lanes, unravelled
from meshfold.frontends.recompute import only_renames, recomputation, recompute
from meshfold.ir import tile
from meshfold.ir.attributes import like
from meshfold.ir.expr import TRUE, Expr, expr, var
from meshfold.ir.functions import FUNCTIONS, identity
from meshfold.ir.ranges import simplify
from meshfold.ir.simplify import chosen_extreme, constant_of, retype
from meshfold.ir.storage import flat_offset

Op = TypeVar("Op", bound=Operation)
_MOST_RECOMPUTED = 200
"""Operations. A sorting network would double them at each stage."""
_MOST_PICKED_FROM = 256
"""Lanes. From a loop's result of no more, picking is cheaper than running the loop again."""


def _in_place(dims: Sequence[str]) -> dict[int, Expr]:
    return {d: var(dim) for d, dim in enumerate(dims) if dim}


class Lifter:
    def __init__(self, title: str, source: Operation, grid: Sequence[int], tensors: Tensors) -> None:
        self.source = source
        """Its location is the line that is being lifted."""
        self.tensors, self.arrays = tensors, tensors.arrays
        self.block = Block()
        """Where operations are being recorded."""
        self.draft = Draft(title, self.block, source.location, magnitudes=tensors.magnitudes())
        self.ids = [self.draft.new_axis(f"program{axis}", count) for axis, count in enumerate(grid)]
        self.draft.grid += self.ids
        self.reached = TRUE
        """The condition under which the current operation runs."""
        self.guards: tuple[Data, ...] = ()
        """The part of that condition which is data."""
        self.stores: list[str] = []
        """The tensor of each store so far."""
        self.stores_before: dict[Operation, int] = {}
        """For each load, how many of those came before it."""

    @contextmanager
    def within(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    @contextmanager
    def on_trial(self) -> Iterator[Block]:
        """Records into a block that is thrown away, and forgets what is learnt there."""
        stores, block = len(self.stores), Block()
        with self.within(block), self.draft.on_trial():
            yield block
        del self.stores[stores:]

    def emit(self, op: Op) -> Op:
        self.block.add_op(like(self.source, op))
        # The axes of one operation must never become one, even where a reduction hides some from what follows.
        for inner in op.walk():
            if isinstance(inner, tile.ValueOp):
                self._keep_apart(tile.axes_of(*inner.operands, inner.result))
        if isinstance(op, tile.DotOp | tile.ReduceOp):  # An axis may go by several names, and all of them are gone.
            gone = set(map(self.root, op.over.data))
            kept = frozenset(axis for axis in tile.axes_of(op.result) if self.root(axis) not in gone)
            retype(op.result, kept, tile.dtype_of(op.result))
        elif isinstance(op, tile.LoadOp):
            self.stores_before[op] = len(self.stores)
        elif isinstance(op, tile.StoreOp):
            self.stores.append(op.access.data.tensor)
        return op

    def _keep_apart(self, axes: Iterable[str]) -> None:
        roots = tuple(sorted({self.root(axis) for axis in axes if axis}))
        if len(roots) > 1 and all(roots != known for known, _ in self.draft.distinct):
            self.draft.distinct.append((roots, self.source))

    def refuse(self, message: str) -> Error:
        return tile.refuse(self.source, message)

    def constant(self, number: float, dtype: DType, shape: Shape = ()) -> Known:
        if not dtype.is_float:
            return Symbolic(expr(int(number)), shape, dtype)
        return Data(self.emit(tile.ConstantOp(float(number), dtype)).result, shape, ("",) * len(shape))

    def extents(self, shape: Shape) -> dict[str, int]:
        return self.draft.extents | lane_extents(shape)

    def simple(self, value: Expr, shape: Shape = ()) -> Expr:
        return simplify(value, self.extents(shape))

    def apply(self, function: str, *operands: Known | float, dtype: DType | None = None) -> Known:
        """An element-wise function. Numbers take the type of the other operands, and scalars their shape."""
        settled = [each if isinstance(each, int | float) else self.with_bits_worked_out(each) for each in operands]
        typed = [each for each in settled if not isinstance(each, int | float)]
        shape, common = max((each.shape for each in typed), key=len), typed[-1].dtype
        known = [self.constant(each, dtype or common) if isinstance(each, int | float) else each for each in settled]
        dtype = dtype or (boolean if FUNCTIONS[function].gives_truth else common)
        if any(isinstance(each, Symbolic) and each.tensor for each in known):
            raise self.refuse("pointers can only be offset, loaded from and stored to.")
        return (
            self._as_constant(function, known, shape, dtype)
            or self._as_expression(function, known, shape, dtype)
            or self._as_mask(function, known, shape)
            or self._as_map(function, known, shape, dtype)
        )

    def _as_constant(self, function: str, operands: Sequence[Known], shape: Shape, dtype: DType) -> Known | None:
        """A constant that is converted to a float is one still, so that it can be a mask's fill."""
        source = operands[0]
        number = self.number(source)
        if function != "copy" or not dtype.is_float or number is None:
            return None
        held = source.dtype.round(np.array(number)) if source.dtype.is_float else np.array(number)
        return self.constant(float(dtype.round(held)), dtype, shape)

    def _as_expression(self, function: str, operands: Sequence[Known], shape: Shape, dtype: DType) -> Symbolic | None:
        """Expressions do not wrap round, so what overflows its type is left to be computed as data."""
        indices = [each.expr for each in operands if isinstance(each, Symbolic)]
        if len(indices) < len(operands):
            return None
        extents = self.extents(shape)
        found = on_indices(function, indices, dtype, extents)
        return None if found is None or overflows(found, dtype, extents) else Symbolic(found, shape, dtype)

    def _as_mask(self, function: str, operands: Sequence[Known], shape: Shape) -> Data | None:
        """A selection by position, between anything and a constant."""
        if function != "select":
            return None
        condition, chosen, other = operands
        fill = self.number(other)
        if not isinstance(condition, Symbolic) or condition.expr.lookups or fill is None:
            return None
        (keep,), dims = self.on_axes([condition.expr], shape)
        (kept,), dims = self.line_up([chosen], shape, dims)
        return Data(self.emit(tile.MaskOp(kept.value, keep, fill)).result, shape, dims)

    def _as_map(self, function: str, operands: Sequence[Known], shape: Shape, dtype: DType) -> Data:
        data, dims = self.line_up(operands, shape)
        values = [each.value for each in data]
        extreme = chosen_extreme(*values) if function == "select" else ""
        op = tile.MapOp(extreme, values[1:], dtype) if extreme else tile.MapOp(function, values, dtype)
        return Data(self.emit(op).result, shape, dims)

    def with_bits_worked_out(self, known: Known) -> Known:
        """Floats that the source sees as integers become those integers."""
        if not isinstance(known, Data) or not known.as_bits:
            return known
        return self.data(bits_of(self.apply, known.held, known.dtype))

    def data(self, known: Known) -> Data:
        known = self.with_bits_worked_out(known)
        if isinstance(known, Data):
            return known
        (index,), dims = self.on_axes([known.expr], known.shape)
        return Data(self._as_data(index, known.dtype), known.shape, dims)

    def _as_data(self, index: Expr, dtype: DType) -> SSAValue:
        tables = {name: as_dtype(self.arrays[name].dtype) for name in index.tables}
        value = as_data(index, dtype, tables, self.emit)
        self.draft.origins[value] = index
        return value

    def try_index(self, known: Known, otherwise: Callable[[SSAValue], Expr | None] = lambda _: None) -> Expr | None:
        """Integers that were loaded become lookups."""
        if isinstance(known, Symbolic):
            return known.expr
        found = None if known.as_bits else self.draft.as_index(known.value, otherwise)
        by_lanes = {self.root(dim): var(lane(d)) for d, dim in enumerate(known.dims) if dim}
        return None if found is None else self.draft.resolved(found).substitute(by_lanes)

    def index(self, known: Known, role: str) -> Expr:
        """What is no expression is looked up in a table. A refusal calls it by its `role`."""
        found = self.try_index(self.with_bits_worked_out(known), self.tabulated)
        if found is None:
            raise self.refuse(
                f"{role} here is computed within a loop, or from what the kernel has stored, which is not supported. "
                "Store it as integers in one kernel, and load it in the next."
            )
        return found

    def tabulated(self, value: SSAValue) -> Expr | None:
        return tabulated(self.draft, self.tensors, value, self.stores)

    def number(self, known: Known) -> float | None:
        if isinstance(known, Data):
            return None if known.as_bits else constant_of(known.value)
        return known.expr.const if known.expr.is_const else None

    def on_axes(self, exprs: Sequence[Expr], shape: Shape) -> tuple[list[Expr], tuple[str, ...]]:
        """The expressions with a new axis for each lane that they use, and those axes by dimension."""
        used = frozenset().union(*(each.variables for each in exprs))
        dims = tuple(self.draft.new_axis("lane", size) if lane(d) in used else "" for d, size in enumerate(shape))
        return [each.substitute({lane(d): var(dim) for d, dim in enumerate(dims) if dim}) for each in exprs], dims

    def varying(self, known: Known, *dimensions: int) -> Data:
        """As data with an axis along each of these dimensions, whose lanes are about to be counted."""
        data = self.data(known)
        added = {d: self.draft.new_axis("lane", data.shape[d]) for d in dimensions if not data.dims[d]}
        if not added:
            return data
        everywhere = self.emit(tile.ConstantOp(1, boolean, added.values())).result
        same = self.emit(tile.MapOp("select", [everywhere, data.value, data.value], data.dtype))
        return Data(same.result, data.shape, tuple(added.get(d, dim) for d, dim in enumerate(data.dims)))

    def root(self, axis: str) -> str:
        return str(self.draft.resolved(var(axis)))

    def moved(self, known: Known, positions: Sequence[Expr], shape: Shape) -> Known:
        """A value of `shape` whose lanes are those of `known` at `positions`, which are given in its lanes."""
        if isinstance(known, Symbolic):
            moved = known.expr.substitute({lane(d): at for d, at in enumerate(positions)})
            return replace(known, expr=self.simple(moved, shape), shape=shape)
        wanted = {d: self.simple(at, shape) for d, at in enumerate(positions) if known.dims[d]}
        # A transpose or a broadcast only gives each axis another dimension. Anything else is computed again.
        own = {at: d for d, at in enumerate(lanes(shape))}
        places = {own[at]: known.dims[d] for d, at in wanted.items() if at in own and shape[own[at]] == known.shape[d]}
        if len(places) == len(wanted):
            return replace(known, shape=shape, dims=tuple(places.get(d, "") for d in range(len(shape))))
        targets, dims = self.on_axes(list(wanted.values()), shape)
        value = self._recomputed(known.held, dict(zip(wanted, targets, strict=True)))
        return replace(known, value=value, shape=shape, dims=dims)

    def reshaped(self, known: Known, shape: Shape) -> Known:
        offset = self.simple(flat_offset(lanes(shape), shape), shape)
        return self.moved(known, unravelled(offset, known.shape), shape)

    def _recomputed(self, data: Data, positions: Mapping[int, Expr]) -> SSAValue:
        if self._can_recompute(data, positions):
            return recompute(data.value, self._by_axis(data, positions), self.emit)
        return self._picked(data, positions)

    def _picked(self, data: Data, positions: Mapping[int, Expr]) -> SSAValue:
        """Each lane picks its own from all the lanes along a dimension, which is exact for infinities and NaN too."""
        value = data.value
        for d, position in positions.items():
            is_own, nothing = var(data.dims[d]).equals(position), identity("max", data.dtype)
            picked: tile.ValueOp = tile.MaskOp(value, is_own, nothing)
            if is_own.lookups:
                other = self.emit(tile.ConstantOp(nothing, data.dtype)).result
                picked = tile.MapOp("select", [self._as_data(is_own, boolean), value, other], data.dtype)
            value = self.emit(tile.ReduceOp("max", self.emit(picked).result, [data.dims[d]], data.dtype)).result
        return value

    def _afresh(self, data: Data, by_picking: bool) -> Data:
        """The same values along axes of their own."""
        dims = tuple(dim and self.draft.new_axis("lane", size) for dim, size in zip(data.dims, data.shape, strict=True))
        value = self._picked(data, _in_place(dims)) if by_picking else self._recomputed(data, _in_place(dims))
        return Data(value, data.shape, dims)

    def _by_axis(self, data: Data, positions: Mapping[int, Expr]) -> dict[str, Expr]:
        """The positions, under every name that each dimension's axis goes by."""
        by_root = {self.root(data.dims[d]): at for d, at in positions.items()}
        roots = {axis: self.root(axis) for axis in self.draft.extents}
        return {axis: by_root[root] for axis, root in roots.items() if root in by_root}

    def _can_recompute(self, data: Data, positions: Mapping[int, Expr]) -> bool:
        by_axis = self._by_axis(data, positions)
        ops = recomputation(data.value, by_axis)
        if ops is None or len(ops) > _MOST_RECOMPUTED or self._is_stale(ops):
            return False
        repeats_a_loop = any(op.regions for op in ops) and not only_renames(by_axis)
        return not repeats_a_loop or max(data.shape[d] for d in positions) > _MOST_PICKED_FROM

    def _is_stale(self, ops: Iterable[Operation]) -> bool:
        """Whether the kernel has stored to a tensor that they load."""
        loads = (load for op in ops for load in tile.find(op, tile.LoadOp))
        return any(load.access.data.tensor in self.stores[self.stores_before.get(load, 0) :] for load in loads)

    def along(self, known: Known, shape: Shape, dims: tuple[str, ...]) -> Data:
        """As data whose axes are these, wherever they are given."""
        (data,), _ = self.line_up([known], shape, dims)
        return data

    def line_up(
        self,
        operands: Sequence[Known],
        shape: Shape,
        fixed: tuple[str, ...] = (),
        places: Sequence[Sequence[int]] | None = None,
    ) -> tuple[list[Data], tuple[str, ...]]:
        """The operands, and the axes that they share along the dimensions of `shape`, with those of `fixed`.

        `places` says which of those each operand's dimensions are. An operand whose axis would have to be two
        different ones, as in `x[:, None] - x[None, :]`, is computed again along new axes.
        """
        data = [self.data(each) for each in operands]
        places = places or [range(len(each.dims)) for each in data]

        def renewed(fresh: Sequence[int], by_picking: bool = False) -> list[Data]:
            return [self._afresh(each, by_picking) if number in fresh else each for number, each in enumerate(data)]

        def axes_by_dimension(lined: Sequence[Data]) -> list[list[str]]:
            found = [[dim] if dim else [] for dim in fixed or ("",) * len(shape)]
            for each, place in zip(lined, places, strict=True):
                for dim, d in zip(each.dims, place, strict=True):
                    if dim:
                        found[d].append(dim)
            return found

        def will_do(fresh: Sequence[int]) -> bool:
            with self.on_trial():
                return not self._clashes(axes_by_dimension(renewed(fresh)))

        lined = data
        if self._clashes(axes_by_dimension(data)):
            fresh = next(filter(will_do, self._cheapest_first(data)), None)
            lined = renewed(range(len(data)), by_picking=True) if fresh is None else renewed(fresh)
        dims = tuple(map(self.draft.unite, axes_by_dimension(lined)))
        self._keep_apart(dims)
        return lined, dims

    def _cheapest_first(self, data: Sequence[Data]) -> list[tuple[int, ...]]:
        """Each set of operands that might get new axes, the smallest first. Those that must pick lanes come last."""
        must_pick = [not self._can_recompute(each, _in_place(each.dims)) for each in data]
        numbers = range(len(data))[::-1]
        choices = [each for count in range(1, len(data) + 1) for each in itertools.combinations(numbers, count)]
        return sorted(choices, key=lambda choice: any(must_pick[number] for number in choice))

    def _clashes(self, groups: list[list[str]]) -> bool:
        """Whether making each group one axis would join two dimensions of some value."""
        roots = [set(map(self.root, group)) for group in groups]
        joined = {root: str(number) for number, group in enumerate(roots) for root in group}
        if len(joined) < sum(map(len, roots)):
            return True
        if all(len(group) <= 1 for group in roots):
            return False
        for dims, _ in self.draft.distinct:
            after = [joined.get(root, root) for root in map(self.root, dims)]
            if len(set(after)) < len(after):
                return True
        return False
