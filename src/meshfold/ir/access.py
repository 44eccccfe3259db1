"""How a load or a store maps a kernel's axes to a tensor's elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshfold.dtypes import Array
from meshfold.ir.expr import TRUE, Expr, expr, var
from meshfold.ir.functions import COMBINES
from meshfold.ir.ranges import Extents, bounds
from meshfold.support.forking import cached_property

UNIT = "_"
"""Stands in a layout for a dimension of one element."""

_SPARSEST = 16
"""The most elements for each lane at which a gather is still cut from one piece of a row."""

Window = Mapping[str, tuple[int, int]]
"""The origin and the extent of a block along each axis."""

Tables = Mapping[str, Array]
"""From `expr.as_tables`."""


class OutsideTensor(IndexError):
    """A valid lane's index is not in its tensor. Unlike any other IndexError, it may be the kernel's own doing."""


@dataclass(frozen=True)
class Access:
    """Lane `axes` touches `tensor[index]` where `valid` holds. Elsewhere a load gives `fill`."""

    tensor: str
    index: tuple[Expr, ...]
    valid: Expr = TRUE
    fill: float = 0.0
    combine: str = ""
    """Makes a store atomic: each lane is combined with the element that is there."""
    repeats: tuple[str, ...] = ()
    """Axes that the index lacks, at each position of which a store happens again."""
    plane: tuple[str, ...] = ()
    """The axes down the rows and along the columns of its tiles, if a front end knows better than the index shows."""

    @cached_property
    def axes(self) -> frozenset[str]:
        return self.valid.variables.union(self.repeats, *(index.variables for index in self.index))

    @cached_property
    def tables(self) -> frozenset[str]:
        return self.valid.tables.union(*(index.tables for index in self.index))

    def with_expressions(self, changed: Callable[[Expr], Expr]) -> Access:
        """The same, with each index and the predicate changed."""
        return replace(self, index=tuple(map(changed, self.index)), valid=changed(self.valid))

    @property
    def is_gather(self) -> bool:
        """Whether the elements of a row of the tensor move one by one."""
        return bool(self.index and self.index[-1].variables) and self.runs[-1] is None

    @property
    def moves_by_rows(self) -> bool:
        """Whether the rows of a block are not adjacent rows of the tensor."""
        return self.layout[-2] not in (UNIT, *self.runs[-2:-1])

    def pace(self, extents: Extents) -> int:
        """For a gather that is dense enough to be cut from one piece of a row: its elements for each lane, else 0."""
        axis, column = self.layout[-1], self.index[-1]
        if column.lookups or axis == UNIT or any(axis in other.variables for other in self.index[:-1]):
            return 0
        low, high = bounds(column.substitute(dict.fromkeys(column.variables - {axis}, 0)), extents)
        pace = -(-(high - low + 1) // extents[axis])
        return pace if pace <= _SPARSEST else 0

    def separating(self, extents: Extents) -> set[str]:
        """Axes whose different positions plainly never touch one element: each steps over all that is within it."""
        found = set()
        for index in self.index:
            within, axes = expr(0), set[str]()
            for atom, stride in sorted(index.terms, key=lambda term: abs(term[1])):
                low, high = bounds(within, extents)
                if abs(stride) <= high - low:
                    axes.clear()
                elif isinstance(atom, str):
                    axes.add(atom)
                within += Expr.of(atom, stride)
            found |= axes
        return found

    @cached_property
    def runs(self) -> tuple[str | None, ...]:
        """For each dimension, the axis that walks along it element by element and along no other."""
        found = []
        for dimension, index in enumerate(self.index):
            others = [other for d, other in enumerate(self.index) if d != dimension]
            walkers = [
                axis
                for axis in sorted(index.variables)
                if not any(axis in other.variables for other in [*others, index - var(axis)])
            ]
            found.append(walkers[0] if walkers else None)
        return tuple(found)

    @cached_property
    def layout(self) -> tuple[str, ...]:
        """The order of axes in a buffer that mirrors the tensor. The last two span the tiles."""
        if self.plane:
            return layout_of(self.axes, *self.plane)
        plane: list[str] = []
        for index, run in zip(reversed(self.index[-2:]), reversed(self.runs[-2:]), strict=True):
            plane.insert(0, run or _finest_axis(index, index.variables.difference(plane)))
        rows, columns = [UNIT] * (2 - len(plane)) + plane
        return layout_of(self.axes, rows, columns)

    def read(self, tensor: Array, layout: tuple[str, ...], window: Window, tables: Tables | None = None) -> Array:
        """The block, with dimensions as in `layout`. Raises OutsideTensor if it reaches past the tensor."""
        view = self._view(tensor, layout, window, tables)
        if view is not None:
            return view
        indices, valid = self.lanes(tensor, layout, window, tables)
        block = np.full(valid.shape, self.fill).astype(tensor.dtype)
        block[valid] = tensor[indices]
        return block

    def write(
        self, tensor: Array, layout: tuple[str, ...], window: Window, block: Array, tables: Tables | None = None
    ) -> None:
        block = np.broadcast_to(block, block_shape(layout, window))
        view = self._view(tensor, layout, window, tables)
        if view is not None:
            view[...] = COMBINES[self.combine](view, block) if self.combine else block
            return
        indices, valid = self.lanes(tensor, layout, window, tables)
        if not indices:  # A tensor of no dimensions.
            tensor, indices = tensor[None], (np.zeros(valid.sum(), int),)
        if self.combine:
            COMBINES[self.combine].at(tensor, indices, block[valid].astype(tensor.dtype))
        else:
            tensor[indices] = block[valid]

    def _view(self, tensor: Array, layout: tuple[str, ...], window: Window, tables: Tables | None) -> Array | None:
        """The block as a view of the tensor, if it is a plain window."""
        walked = [axis for axis in self.runs if axis]
        if self.valid != TRUE or any(window[axis][1] != 1 for axis in self.axes.difference(walked)):
            return None
        origins: dict[str, Any] = {axis: window[axis][0] for axis in self.axes} | dict(tables or {})
        parts: list[slice | int] = []
        for index, axis, size in zip(self.index, self.runs, tensor.shape, strict=True):
            start, extent = index.at(origins), window[axis][1] if axis else 1
            if start < 0 or start + extent > size:
                return None
            parts.append(slice(start, start + extent) if axis else start)
        return arrange(tensor[(*parts, ...)], tuple(walked), layout)

    def lanes(
        self, tensor: Array, layout: tuple[str, ...], window: Window, tables: Tables | None
    ) -> tuple[tuple[Array, ...], Array]:
        """The indices of the lanes that are valid, and which of the block's lanes those are."""
        shape, lanes = block_shape(layout, window), lane_indices(layout, window) | dict(tables or {})
        valid = np.broadcast_to(self.valid.evaluate(lanes), shape) != 0
        indices = tuple(np.broadcast_to(index.evaluate(lanes), shape)[valid] for index in self.index)
        for dimension, (index, size) in enumerate(zip(indices, tensor.shape, strict=True)):
            outside = index[(index < 0) | (index >= size)]
            if outside.size:
                raise OutsideTensor(
                    f"index {outside[0]} is outside dimension {dimension} of {self.tensor}, which has {size} elements"
                )
        return indices, valid


def _finest_axis(index: Expr, axes: Iterable[str]) -> str:
    """The one with the shortest stride. An axis that is only within calls has none, and comes last."""
    return min(axes, key=lambda axis: (abs(index.coefficient(axis)) or math.inf, axis), default=UNIT)


def layout_of(axes: Iterable[str], rows: str, columns: str) -> tuple[str, ...]:
    """The layout of a block of `axes` whose tiles span `rows` and `columns`, where it has them."""
    present = set(axes)
    plane = [axis if axis in present else UNIT for axis in (rows, columns)]
    return (*sorted(present.difference(plane)), *plane)


def block_shape(layout: tuple[str, ...], window: Window) -> tuple[int, ...]:
    return tuple(1 if axis == UNIT else window[axis][1] for axis in layout)


def lane_indices(layout: tuple[str, ...], window: Window) -> dict[str, Array]:
    """Each axis's position in every lane of a block, shaped to broadcast."""
    positions = {}
    for axis in layout:
        if axis != UNIT:
            origin, extent = window[axis]
            positions[axis] = arrange(np.arange(origin, origin + extent), (axis,), layout)
    return positions


def arrange(block: Array, layout: tuple[str, ...], wanted: tuple[str, ...]) -> Array:
    """A view of `block` with its dimensions as in `wanted`, of size 1 for axes that it lacks."""
    if layout == wanted:
        return block
    kept = [axis for axis in layout if axis != UNIT and axis in wanted]
    squeezed = block[(*(slice(None) if axis in kept else 0 for axis in layout), ...)]
    ordered = squeezed.transpose([kept.index(axis) for axis in wanted if axis in kept])
    return ordered[(*(slice(None) if axis in kept else None for axis in wanted), ...)]
