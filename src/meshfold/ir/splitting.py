"""Splits a Kernel along one axis, so that every chip of a line runs the same smaller Kernel on shards of its own.

    for n below 64: y[m, n] = x[m] * w[n]      =>      for n below 16: the same, with y and w cut in four

That is sound if a chip's step along the axis is either no step in a tensor, or a step to the next chip's run. It is
proved from the indices. A chip is never told its position, so nothing else may depend on the axis.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from meshfold.dtypes import Tensor
from meshfold.errors import verifying
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, ExprAttr
from meshfold.ir.expr import OUTSIDE, TRUE, Call, Expr, expr, lookup, var
from meshfold.ir.lengths import Size, capacity, varies
from meshfold.ir.ranges import Extents, bounds, bounds_where, simplify
from meshfold.ir.sharding import WHOLE, shard_shape
from meshfold.ir.tile import Kernel, Parameter, SignatureAttr
from meshfold.ir.verify import verify_kernel


class Split(NamedTuple):
    kernel: Kernel
    runs: Mapping[str, int]
    """For each of its tensors."""


class _Entangled(Exception):
    """A chip's part of the work would depend on its position, or on another chip's elements."""


def split(kernel: Kernel, axis: str, chips: int, sections: int = 1) -> Split | None:
    """An axis of the grid, or one that is summed over: each chip then stores its own part of the sum.

    With `sections`, the axis is so many stretches end to end, and every chip has a part of each.
    """
    declared = kernel.axes[axis]
    step, rest = divmod(declared.extent, chips * sections)
    if rest or step % (declared.block or 1) or axis in kernel.lengths:
        return None
    shard = kernel.clone()
    try:
        runs = _Splitter(shard, axis, chips, step).runs() if sections == 1 else _runs_by_section(kernel, axis, step)
    except _Entangled:
        return None
    if axis in kernel.grid and not all(runs[name] for name in kernel.outputs):
        return None
    shapes = {name: shard_shape(tensor.sizes, (runs[name],), (chips,)) for name, tensor in kernel.tensors.items()}
    if None in shapes.values():
        return None
    resize(shard, {axis: step * sections}, {name: shape for name, shape in shapes.items() if shape})
    return Split(shard, runs)


def with_loads_apart(kernel: Kernel) -> tuple[Kernel, dict[str, str]]:
    """A tensor that is read along different axes gets a name for each, so that each can lie as it needs to.

    With the kernel comes each new name's old one.
    """
    apart = kernel.clone()
    aliases: dict[str, str] = {}
    names: dict[tuple[str, frozenset[str]], str] = {}

    def name_for(tensor: str) -> str:
        is_first = tensor not in names.values()
        if is_first or tensor in kernel.outputs or tensor in kernel.tables:
            return tensor
        numbered = (f"{tensor}_{number}" for number in count(2))
        alias = next(name for name in numbered if name not in kernel.tensors and name not in aliases)
        aliases[alias] = tensor
        return alias

    for load in tile.find(apart, tile.LoadOp):
        access = load.access.data
        key = access.tensor, access.axes
        if key not in names:
            names[key] = name_for(access.tensor)
        load.access = AccessAttr(replace(access, tensor=names[key]))
    added = (Parameter.of(name, kernel.tensors[old]) for name, old in aliases.items())
    signature = kernel.signature.data
    apart.signature = SignatureAttr(replace(signature, tensors=(*signature.tensors, *added)))
    return apart, aliases


def resize(kernel: Kernel, extents: Mapping[str, int], shapes: Mapping[str, tuple[Size, ...]]) -> None:
    """In place. A loop that ran to the end of an axis still does."""
    for loop in tile.find(kernel, tile.ForOp):
        axis = loop.axis.data
        if axis in extents and kernel.runs_to_its_end(loop):
            loop.stop = ExprAttr(expr(extents[axis]))
    signature = kernel.signature.data
    tensors = (Parameter.of(name, Tensor(shapes.get(name, x.sizes), x.dtype)) for name, x in kernel.tensors.items())
    axes = (each._replace(extent=extents.get(each.name, each.extent)) for each in signature.axes)
    kernel.signature = SignatureAttr(replace(signature, tensors=tuple(tensors), axes=tuple(axes)))
    with verifying("splitting over chips"):
        verify_kernel(kernel)


def plain_dimensions(kernel: Kernel, axis: str) -> dict[str, int] | None:
    """Where an axis does nothing but index whole dimensions, each tensor's. Its positions are then all alike."""
    found: dict[str, int | None] = {}
    for op in tile.walk(kernel):
        if any(isinstance(held, ExprAttr) and axis in held.data.variables for held in op.properties.values()):
            return None
    for access in (op.access.data for op in kernel.accesses):
        moving = [d for d, index in enumerate(access.index) if axis in index.variables]
        sizes = kernel.tensors[access.tensor].sizes
        is_plain = all(access.index[d] == var(axis) and sizes[d] == kernel.extents[axis] for d in moving)
        if not is_plain or len(moving) > 1 or axis in (*access.valid.variables, *access.repeats):
            return None
        dimension = moving[0] if moving else None
        if found.setdefault(access.tensor, dimension) != dimension:
            return None
    dimensions = {name: dimension for name, dimension in found.items() if dimension is not None}
    return dimensions if kernel.tables.isdisjoint(dimensions) else None


def _runs_by_section(kernel: Kernel, axis: str, step: int) -> dict[str, int]:
    dimensions = plain_dimensions(kernel, axis)
    if dimensions is None:
        raise _Entangled
    runs = dict.fromkeys(kernel.tensors, WHOLE)
    for name, dimension in dimensions.items():
        runs[name] = step * math.prod(kernel.tensors[name].shape[dimension + 1 :])
    return runs


class _Splitter:
    """Rewrites a kernel's indices to those within the first chip's shards."""

    def __init__(self, kernel: Kernel, axis: str, chips: int, step: int) -> None:
        self.kernel, self.axis, self.chips, self.step = kernel, axis, chips, step
        self.extents = kernel.extents | {axis: step}
        self.has_tables = bool(kernel.tables)
        self.found: dict[str, int] = {}

    def runs(self) -> dict[str, int]:
        tile.replace_held(self.kernel, AccessAttr, self._access)
        tile.replace_held(self.kernel, ExprAttr, self._same_on_all)
        return dict.fromkeys(self.kernel.tensors, WHOLE) | self.found

    def _access(self, access: Access) -> Access:
        sizes = self.kernel.tensors[access.tensor].sizes
        index = self._index(access.tensor, access.index, map(self._with_own_tables, access.index), sizes, access.valid)
        return replace(access, index=index, valid=self._same_on_all(access.valid))

    def _same_on_all(self, value: Expr) -> Expr:
        if self._distance(value):
            raise _Entangled
        return self._with_own_tables(value)

    def _with_own_tables(self, value: Expr) -> Expr:
        def own(table: str, offset: Expr) -> Expr:
            tensor = self.kernel.tensors[table]
            return lookup(table, *self._index(table, (offset,), (offset,), (math.prod(tensor.sizes),), TRUE))

        return value.with_lookups(own)

    def _index(
        self, tensor: str, index: tuple[Expr, ...], in_own_tables: Iterable[Expr], sizes: tuple[Size, ...], valid: Expr
    ) -> tuple[Expr, ...]:
        """The index within a shard. It also records the tensor's run, on which all its accesses must agree."""
        moving = {dimension: distance for dimension, distance in enumerate(map(self._distance, index)) if distance}
        own, run = list(in_own_tables), WHOLE
        for dimension, distance in moving.items():
            if len(moving) > 1 or distance < 0 or varies(sizes[dimension + 1 :]):
                raise _Entangled
            run = distance * math.prod(map(capacity, sizes[dimension + 1 :]))
            # The last chip's accesses are within the tensor, which keeps the first one's within its run.
            if self.has_tables or sizes[dimension] != distance * self.chips:
                own[dimension] = self._within_runs(own[dimension], distance, valid)
        if self.found.setdefault(tensor, run) != run:
            raise _Entangled
        return tuple(own)

    def _within_runs(self, index: Expr, run: int, valid: Expr) -> Expr:
        """The chips are dealt a run each in every round. The first chip's index must stay in the first of a round."""
        period = run * self.chips
        rounds, rest = index.divided(period)
        low, high = _bounds_in_use(rest, valid, self.extents)
        further = low // period  # Whole rounds that are hidden in the rest.
        if high - further * period >= run:
            raise _Entangled
        return (rounds + further) * run + rest - further * period

    def _distance(self, value: Expr) -> int:
        """By how much it grows from each chip to the next. What is looked up is in each chip's own shard."""
        if self.axis not in value.variables:
            return 0
        names: dict[object, Expr] = {}
        value = value.with_lookups(lambda *site: names.setdefault(site, var(f"lookup.{len(names)}")))
        first = simplify(value, self.extents)
        on_chips = (value.substitute({self.axis: var(self.axis) + chip * self.step}) for chip in range(1, self.chips))
        distances = [simplify(each, self.extents) - first for each in on_chips]
        if any(each != expr(distances[0].const * chip) for chip, each in enumerate(distances, 1)):
            raise _Entangled
        return distances[0].const


def _bounds_in_use(value: Expr, valid: Expr, extents: Extents) -> tuple[int, int]:
    """Over the valid lanes. An index that is sent outside on purpose is outside any shard too."""
    ranges = {axis: bounds_where(var(axis), valid, extents) for axis in value.variables & extents.keys()}
    from_first = value.with_calls(_when_inside).substitute({x: var(x) + low for x, (low, _) in ranges.items()})
    return bounds(from_first, {axis: max(high - low + 1, 1) for axis, (low, high) in ranges.items()})


def _when_inside(call: Call) -> Expr:
    is_guard = call.op == "select" and call.args[2] == expr(OUTSIDE)
    return call.args[1] if is_guard else Expr.of(call)
