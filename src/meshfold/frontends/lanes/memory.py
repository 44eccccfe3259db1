"""Loads, stores and atomics, through pointers and under masks."""

from dataclasses import replace
from typing import NamedTuple

from xdsl.ir import SSAValue

from meshfold.dtypes import as_dtype, boolean, i8, u8
from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.values import Data, Known, Symbolic
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr
from meshfold.ir.functions import identity
from meshfold.ir.simplify import arguments


class _Site(NamedTuple):
    access: Access
    dims: tuple[str, ...]
    guard: Known | None
    """The part of the mask that is data. The access then only keeps within its tensor."""


def split_condition(lifter: Lifter, condition: Known) -> tuple[Expr, tuple[Data, ...]]:
    """The terms of a conjunction that are expressions, and those that are data."""
    whole = lifter.try_index(condition)
    if whole is not None:
        return whole, ()
    assert isinstance(condition, Data)
    terms = arguments(condition.value, "and")
    if not terms:
        return TRUE, (condition,)
    (one, first), (other, second) = (split_condition(lifter, _part(lifter, condition, each)) for each in terms)
    return one & other, first + second


def _part(lifter: Lifter, whole: Data, value: SSAValue) -> Data:
    axes = set(map(lifter.root, tile.axes_of(value)))
    return Data(value, whole.shape, tuple(dim if dim and lifter.root(dim) in axes else "" for dim in whole.dims))


def _site(lifter: Lifter, pointer: Symbolic, mask: Known | None, scatters: bool = False) -> _Site:
    """Lanes that scatter may meet, so those cannot write back what they find. Their whole mask is looked up."""
    array = lifter.arrays[pointer.tensor]
    held = as_dtype(array.dtype)
    is_byte = pointer.dtype is i8 and held in (boolean, u8)  # Triton's integers have no sign of their own.
    if held is not pointer.dtype and not is_byte:
        raise lifter.refuse(f"{pointer.tensor} holds {held}, and is used as {pointer.dtype}. Pass a view of that type.")
    valid, guards = split_condition(lifter, mask) if mask else (TRUE, ())
    guard: Known | None = None
    for term in (*guards, *lifter.guards):
        guard = lifter.apply("and", guard, term) if guard else term
    looked_up = lifter.try_index(guard, lifter.tabulated) if guard and scatters else None
    if looked_up is not None:
        valid, guard = valid & looked_up, None
    if guard:
        reach = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
        valid &= lifter.simple((pointer.expr >= 0) & (pointer.expr <= reach // array.itemsize), pointer.shape)
    (offset, valid), dims = lifter.on_axes([pointer.expr, lifter.reached & valid], pointer.shape)
    return _Site(Access(pointer.tensor, (offset,), valid), dims, guard)


def _read(lifter: Lifter, pointer: Symbolic, site: _Site, fill: float = 0.0) -> Known:
    op = lifter.emit(tile.LoadOp(replace(site.access, fill=fill), as_dtype(lifter.arrays[pointer.tensor].dtype)))
    loaded = Data(op.result, pointer.shape, site.dims)
    return loaded if loaded.dtype is pointer.dtype else lifter.apply("copy", loaded, dtype=pointer.dtype)


def load(lifter: Lifter, pointer: Symbolic, mask: Known | None = None, other: Known | None = None) -> Known:
    site = _site(lifter, pointer, mask)
    fill = 0.0 if other is None else lifter.number(other)
    loaded = _read(lifter, pointer, site, fill or 0.0)
    if mask and (site.guard or fill is None):
        return lifter.apply("select", mask, loaded, other or 0)
    return loaded


def store(lifter: Lifter, pointer: Symbolic, value: Known, mask: Known | None = None) -> None:
    site = _site(lifter, pointer, mask, scatters=bool(pointer.expr.lookups))
    if site.guard:
        if site.access.tables:
            raise lifter.refuse("a store whose address is loaded cannot also be masked by floats within a loop.")
        # The lanes that are masked off write back what they find.
        value = lifter.apply("select", site.guard, value, _read(lifter, pointer, site))
        lifter.draft.in_order = True
    data = lifter.along(value, pointer.shape, site.dims)
    lifter.emit(tile.StoreOp(data.value, site.access))


def combine_into(lifter: Lifter, pointer: Symbolic, combine: str, value: Known, mask: Known | None = None) -> None:
    site = _site(lifter, pointer, mask)
    if site.guard:
        value = lifter.apply("select", site.guard, value, identity(combine, value.dtype))
    repeated = [d for d, size in enumerate(pointer.shape) if size > 1 and not site.dims[d]]
    data = lifter.along(lifter.varying(value, *repeated), pointer.shape, site.dims)
    lifter.emit(tile.StoreOp(data.value, replace(site.access, combine=combine)))
