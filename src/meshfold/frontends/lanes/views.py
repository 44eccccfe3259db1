"""A pointer into a view may reach all of the memory that it is a view of, as on a GPU."""

from collections.abc import Mapping
from dataclasses import replace

from meshfold.dtypes import Array, as_dtype
from meshfold.frontends.draft import Draft
from meshfold.frontends.launching import allocation_of
from meshfold.frontends.strided import Strided, delinearised
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr
from meshfold.ir.expr import expr


def widen_views(draft: Draft, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays, with the whole in place of each view that is only loaded from, at addresses that may leave it."""
    widened = dict(arrays)
    for name in arrays.keys() - draft.stored_tensors() - tile.tables_in(draft.body):
        loads = draft.accesses(name)
        if any(_may_leave(draft, op.access.data, arrays[name]) for op in loads):
            widened[name] = whole = allocation_of(arrays[name])
            start = (arrays[name].ctypes.data - whole.ctypes.data) // whole.itemsize
            for op in loads:
                op.access = AccessAttr(replace(op.access.data, index=(op.access.data.index[0] + start,)))
    return widened


def _may_leave(draft: Draft, access: Access, array: Array) -> bool:
    """Whether what it looks up steps over the whole view, or between its rows."""
    (offset,), view = access.index, Strided.of(array, as_dtype(array.dtype))
    if not offset.lookups:
        return False
    if not view.is_dense:
        resolved = replace(access, index=(draft.resolved(offset),), valid=draft.resolved(access.valid))
        return delinearised(resolved, view, draft.extents) is None
    origin = dict.fromkeys(offset.variables, 0)
    at_zero = offset.with_lookups(lambda *_: expr(0)).at(origin)
    at_one = offset.with_lookups(lambda *_: expr(1)).at(origin)
    return at_one - at_zero >= array.size
