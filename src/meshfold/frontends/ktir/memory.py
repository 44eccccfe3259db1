"""Loads and stores. Lanes outside a view load zero, and store nothing."""

from collections.abc import Mapping
from dataclasses import replace

from meshfold.frontends.ktir.elementwise import checked, select
from meshfold.frontends.ktir.lifter import Handler, Lifter, Store, Trace
from meshfold.frontends.ktir.syntax import Op, Use
from meshfold.frontends.ktir.tiles import Tile
from meshfold.frontends.ktir.values import Asking, Element, Index, Load, Tensor
from meshfold.frontends.ktir.views import at
from meshfold.frontends.positions import lane_extents
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, linear


def _reached(lifter: Lifter, use: Use) -> tuple[Tile, list[Access]]:
    found = lifter.get(use, Tile)
    return found, [replace(part, valid=part.valid & lifter.reached) for part in found.parts]


def _load(lifter: Lifter, op: Op) -> list[Tensor]:
    if len(op.operands) != 1:
        raise op.error("ktdp.load takes one access tile.")
    found, parts = _reached(lifter, op.operands[0])
    site = lifter.site
    if stored := _just_stored(lifter, found):
        return [checked(op, stored)]
    for part in parts:
        lifter.trace.loads.append(Load(part.tensor, site))
        lifter.trace.memories[part.tensor].is_read = True

    def recipe(index: Index, ask: Asking) -> Element:
        total: Element = ask.made(tile.ConstantOp(0, found.dtype))
        for number, part in enumerate(at(part, index, ask) for part in parts):
            ask.drafting.loads.append(Load(part.tensor, site, is_moved=ask.site is not site))
            loaded = ask.made(tile.LoadOp(part, found.dtype))
            total = select(ask, part.valid, loaded, total, found.dtype) if number else loaded
        return total

    return [checked(op, lifter.tensor(found.shape, found.dtype, recipe))]


def _just_stored(lifter: Lifter, found: Tile) -> Tensor | None:
    """The value that the last store put in this very tile. To use it in place of a load fuses the two computations."""
    store = lifter.latest.get(found.parts[0].tensor) if len(found.parts) == 1 else None
    if store is None:
        return None
    (offset,), lanes = store.access.index, lane_extents(found.shape)
    is_same = (store.value.shape, store.access.index) == (found.shape, found.parts[0].index)
    is_whole = found.parts[0].valid == TRUE and store.access.valid in (TRUE, lifter.reached)
    is_plain = lanes.keys().isdisjoint((offset - linear((name, offset.coefficient(name)) for name in lanes)).variables)
    return store.value if is_same and is_whole and is_plain and steps_clear(offset, lanes) else None


def steps_clear(offset: Expr, extents: Mapping[str, int]) -> bool:
    """Whether each of some variables steps over all that the smaller ones reach."""
    reach = 1
    for stride, extent in sorted((abs(offset.coefficient(name)), n) for name, n in extents.items() if n > 1):
        if stride < reach:
            return False
        reach += stride * (extent - 1)
    return True


def _store(lifter: Lifter, op: Op) -> list[Tensor]:
    if len(op.operands) != 2:
        raise op.error("ktdp.store takes a tensor and an access tile.")
    value = lifter.get(op.operands[0], Tensor)
    found, parts = _reached(lifter, op.operands[1])
    if (value.shape, value.dtype) != (found.shape, found.dtype):
        raise op.error(f"{value} cannot be stored to a tile of {'x'.join(map(str, (*found.shape, found.dtype)))}.")
    for part in parts:
        store, earlier = Store(lifter.site, value, part), lifter.latest.get(part.tensor)
        if earlier and _overwrites_unread(lifter.trace, store, earlier):
            lifter.trace.stores.remove(earlier)
        lifter.latest[part.tensor] = store
        lifter.trace.stores.append(store)
    return []


def _overwrites_unread(trace: Trace, store: Store, earlier: Store) -> bool:
    if (earlier.access, earlier.value.shape) != (store.access, store.value.shape):
        return False
    since = trace.order[earlier.site]
    return not any(load.tensor == store.access.tensor and trace.order[load.site] > since for load in trace.loads)


HANDLERS: dict[str, Handler] = {"ktdp.load": _load, "ktdp.store": _store}
