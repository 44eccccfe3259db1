"""Integers that a kernel computes as data, and then uses as an index. An earlier launch stores them in a table."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import Array, boolean, i32, i64
from meshfold.frontends.draft import Draft
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import like
from meshfold.ir.expr import Expr, expr, lookup, var

_LARGEST_TABLE = 1 << 24
_USUAL_MAGNITUDE = 1 << 22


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
    if 1 << 8 * table.itemsize <= _USUAL_MAGNITUDE:  # So quantised weights are not read through at every launch.
        return _USUAL_MAGNITUDE
    return max(_USUAL_MAGNITUDE, int(table.max()), -int(table.min()))


def sources_of(value: SSAValue) -> set[Operation]:
    found, pending = set[Operation](), [value]
    while pending:
        if isinstance(op := pending.pop().owner, Operation) and op not in found:
            found.update(op.walk())
            pending += (operand for inner in op.walk() for operand in inner.operands)
    return found


def tabulated(draft: Draft, tensors: Tensors, value: SSAValue) -> Expr | None:
    """The lookup that stands for a value. None for one that is made within a loop, or by one that stores."""
    sources, last = sources_of(value), value.owner
    axes = sorted(frozenset().union(*(draft.resolved(var(axis)).variables for axis in tile.axes_of(value))))
    shape = [draft.extents[axis] for axis in axes]
    is_pure = not any(isinstance(op, tile.StoreOp) for op in sources)
    if (
        not isinstance(last, Operation)
        or last.parent is not draft.body
        or not is_pure
        or math.prod(shape) > _LARGEST_TABLE
    ):
        return None
    name, dtype = next(_unused_names(tensors)), i64 if tile.dtype_of(value) is i64 else i32
    offset = sum((var(axis) * math.prod(shape[d + 1 :]) for d, axis in enumerate(axes)), expr(0))

    copies: dict[SSAValue, SSAValue] = {}
    body = Block([op.clone(copies) for op in draft.body.ops if op in sources])
    stored = like(last, tile.MapOp("copy", [copies[value]], dtype))
    body.add_ops([stored, like(last, tile.StoreOp(stored.result, Access(name, (offset,))))])
    earlier = replace(draft.with_body(body), title=f"{draft.title}_{name}", distinct=[], in_order=False)
    earlier.grid = [axis for axis in draft.grid if axis in axes] or [earlier.new_axis("program", 1)]

    tensors.arrays[name] = np.zeros(shape or 1, dtype.numpy)
    tensors.launch(earlier)
    return lookup(name, offset) > 0 if tile.dtype_of(value) is boolean else lookup(name, offset)


def _unused_names(tensors: Tensors) -> Iterator[str]:
    names = (f"indices{number}" for number in range(len(tensors.arrays) + 1))
    return (name for name in names if name not in tensors.arrays)
