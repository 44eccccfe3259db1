"""The ranges from which an emitted check can draw a Module's integer inputs, so that every lookup is in bounds."""

import bisect

from meshfold.ir import tile
from meshfold.ir.expr import TRUE, Expr, all_of, expr, var
from meshfold.ir.module import Module
from meshfold.ir.ranges import bounds_where
from meshfold.ir.tile import Kernel

_ENTRY = "table.entry"
_MOST_INDICES = 1 << 30
"""Where the search for a limit stops. A table that is still in bounds there bounds no index."""


def index_limits(module: Module) -> dict[str, int]:
    """For each input that may end up as an index, a number that its elements should stay below."""
    limits: dict[str, int] = {}
    for launch in module.launches:
        for table in launch.kernel.tables:
            name, limit = launch.bound[table], _limit(launch.kernel, table)
            limits[name] = min(limit, limits.get(name, limit))
    if not limits.keys().isdisjoint(module.made):  # Indices that are computed could come from any integers.
        integers = (name for name, tensor in module.tensors.items() if tensor.dtype.is_integer)
        limits = dict.fromkeys(integers, 2) | limits
    return limits


def _limit(kernel: Kernel, table: str) -> int:
    """Other tables are taken to hold zeros. A table that bounds no index holds lengths, up to a loop's longest."""

    def with_entry(value: Expr) -> Expr:
        return value.with_lookups(lambda name, _: var(_ENTRY) if name == table else expr(0))

    def is_too_many(count: int) -> bool:
        extents = {**kernel.extents, _ENTRY: count}
        for access in (op.access.data for op in kernel.accesses):
            valid = all_of(test for test in access.valid.conjuncts() if test.tables <= {table})
            for index, size in zip(access.index, kernel.tensors[access.tensor].shape, strict=True):
                if table in index.tables and _greatest(with_entry(index), with_entry(valid), extents) >= size:
                    return True
        return any(
            _greatest(with_entry(loop.stop.data), TRUE, extents) > extents[loop.axis.data]
            for loop in tile.find(kernel, tile.ForOp)
            if table in loop.stop.data.tables
        )

    dtype = kernel.tensors[table].dtype
    most = min(2 ** (dtype.bits - 1), _MOST_INDICES) if dtype.is_integer else 2
    limit = bisect.bisect(range(1, most + 1), False, key=is_too_many)
    if limit < most:
        return max(limit, 1)
    return min(most, max(kernel.extents.values()) + 1)


def _greatest(value: Expr, valid: Expr, extents: dict[str, int]) -> int:
    return bounds_where(value, valid, extents)[1]
