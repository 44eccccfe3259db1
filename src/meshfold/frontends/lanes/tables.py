"""Integers that a kernel computes as data, and then uses as an index. An earlier launch stores them in a table."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import Array, boolean, i32, i64
from meshfold.frontends.draft import Draft
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import like
from meshfold.ir.expr import Expr, lookup, var
from meshfold.ir.storage import flat_offset

_LARGEST_TABLE = 1 << 24
_USUAL_MAGNITUDE = 1 << 22
"""Of an entry in a later call. Times a stride of under 512, it still fits 32 bits."""


@dataclass
class Tensors:
    """A launch's own, and the tables that are made for it."""

    arrays: dict[str, Array]
    launch: Callable[[Draft], None]
    """Runs a draft on them."""
    written: frozenset[str] = frozenset()
    """Those of integers that the kernel stores to, and which therefore cannot be looked up."""

    def magnitudes(self) -> dict[str, int]:
        """For those that can: their largest entry now, and room for others in later calls."""
        tables = {name: x for name, x in self.arrays.items() if x.dtype.kind in "iub" and name not in self.written}
        return {name: _magnitude(table) for name, table in tables.items()}


def _magnitude(table: Array) -> int:
    if 256**table.itemsize <= _USUAL_MAGNITUDE:  # So quantised weights are not read through at every launch.
        return _USUAL_MAGNITUDE
    return max(_USUAL_MAGNITUDE, int(table.max()), -int(table.min()))


def tabulated(draft: Draft, tensors: Tensors, value: SSAValue, stored: Collection[str]) -> Expr | None:
    """The lookup that stands for a value, once its table is filled. The kernel has so far `stored` to some tensors."""
    last = value.owner
    if not isinstance(last, Operation) or last.parent is not draft.body:
        return None
    axes = sorted(frozenset().union(*(draft.resolved(var(axis)).variables for axis in tile.axes_of(value))))
    shape = [draft.extents[axis] for axis in axes]
    ops = _slice_for(draft.body, value)
    if math.prod(shape) > _LARGEST_TABLE or not all(_can_run_earlier(op, stored) for op in ops):
        return None

    name = next(name for name in map("indices{}".format, count()) if name not in tensors.arrays)
    dtype = i64 if tile.dtype_of(value) is i64 else i32
    offset = flat_offset([var(axis) for axis in axes], shape)
    copies: dict[SSAValue, SSAValue] = {}
    body = Block([op.clone(copies) for op in ops])
    entry = like(last, tile.MapOp("copy", [copies[value]], dtype))
    body.add_ops([entry, like(last, tile.StoreOp(entry.result, Access(name, (offset,))))])
    earlier = replace(draft.with_body(body), title=f"{draft.title}_{name}", distinct=[], in_order=False)
    earlier.grid = [axis for axis in draft.grid if axis in axes] or [earlier.new_axis("program", 1)]

    tensors.arrays[name] = np.zeros(shape or 1, dtype.numpy)
    tensors.launch(earlier)
    draft.magnitudes.update(tensors.magnitudes())
    draft.origins[value] = lookup(name, offset) > 0 if tile.dtype_of(value) is boolean else lookup(name, offset)
    return draft.origins[value]


def _slice_for(body: Block, value: SSAValue) -> list[Operation]:
    """The operations that it is computed by, in their order."""
    needed, found = {value}, []
    for op in reversed(body.ops):
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(operand for inner in tile.walk(op) for operand in inner.operands)
    return found[::-1]


def _can_run_earlier(op: Operation, stored: Collection[str]) -> bool:
    loads = tile.find(op, tile.LoadOp)
    return not any(tile.find(op, tile.StoreOp)) and not any(load.access.data.tensor in stored for load in loads)
