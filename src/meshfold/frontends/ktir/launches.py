"""From a traced function to Kernels.

Stores share a launch, and so their loads and arithmetic, until a statement touches what one of them has written. The
loops that all of a launch's stores stand in become more programs, if their steps turn out not to meet.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.ir import Block
from xdsl.rewriter import InsertPoint

from meshfold.dtypes import boolean
from meshfold.frontends.coordinates import recover_coordinates
from meshfold.frontends.draft import Draft
from meshfold.frontends.ktir.grid import drop_idle_programs, split_lanes, widen_grid
from meshfold.frontends.ktir.lifter import Store, Trace
from meshfold.frontends.ktir.values import Drafting, Load, Loop, Site
from meshfold.frontends.ktir.views import at
from meshfold.frontends.recover import recover
from meshfold.frontends.strided import Strided
from meshfold.frontends.writer import Writer
from meshfold.ir import tile
from meshfold.ir.expr import expr
from meshfold.ir.ranges import simplify
from meshfold.ir.simplify import remove_dead
from meshfold.ir.tile import Kernel
from meshfold.ir.verify import Unordered


class _Stale(Exception):
    """A load would run in a later launch than a store that follows it."""


def kernels(trace: Trace, arrays: Mapping[str, Strided]) -> list[Kernel]:
    groups = _cut(trace)
    try:
        return [_kernel(trace, stores, groups[:n], arrays) for n, stores in enumerate(groups)]
    except _Stale:
        return [_kernel(trace, trace.stores, [], arrays)]


def _statement(site: Site) -> Site:
    return site.loops[0].site if site.loops else site


def _cut(trace: Trace) -> list[list[Store]]:
    groups: list[list[Store]] = []
    for _, members in itertools.groupby(trace.stores, lambda store: _statement(store.site)):
        stores = list(members)
        if groups and not _must_wait_for(trace, groups[-1], stores):
            groups[-1] += stores
        else:
            groups.append(stores)
    return groups


def _must_wait_for(trace: Trace, earlier: list[Store], stores: list[Store]) -> bool:
    """Whether a tensor of the `earlier` stores is stored to again, or loaded before the last of these."""
    written = {store.access.tensor: trace.order[store.site] for store in earlier}
    last = trace.order[stores[-1].site]
    loads = (load for load in trace.loads if load.tensor in written)
    is_read = any(written[load.tensor] < trace.order[load.site] < last for load in loads)
    return is_read or any(store.access.tensor in written for store in stores)


def _kernel(trace: Trace, stores: list[Store], before: list[list[Store]], arrays: Mapping[str, Strided]) -> Kernel:
    shared = (loop for loop in stores[0].site.loops if all(loop in store.site.loops for store in stores))
    parallel = list(itertools.takewhile(lambda loop: not loop.initial and not loop.trips.lookups, shared))
    earlier = [store for group in before for store in group]
    try:
        draft = _draft(trace, stores, earlier, parallel)
        split_lanes(draft)
        recover_coordinates(draft)
        widen_grid(draft, arrays)
        return recover(draft, arrays)
    except Unordered:
        return recover(replace(_draft(trace, stores, earlier, []), in_order=True), arrays)


def _draft(trace: Trace, stores: list[Store], earlier: list[Store], parallel: Sequence[Loop]) -> Draft:
    drafting = trace.drafting()
    for store in stores:
        ask, index = trace.asking(store.site, drafting), drafting.lanes(store.value.shape, store.site)
        ask.emit(tile.StoreOp(ask.data(store.value, index), at(store.access, index, ask)))
    draft = drafting.draft
    _assemble(drafting, trace.body, draft.body, parallel)
    tables = tile.tables_in(draft.body)
    for load in (*drafting.loads, *(load for load in trace.loads if load.tensor in tables)):
        _check_order(trace, load, earlier)
    draft.grid += [loop.axis for loop in parallel]
    draft.is_regridded = True
    remove_dead(draft.body)
    draft.rewrite(lambda value: simplify(value, draft.extents))
    _spread_terms(draft.body)
    drop_idle_programs(draft)
    return draft


def _check_order(trace: Trace, load: Load, earlier: list[Store]) -> None:
    """A load runs where its elements are asked for, and must find there what it would have at its own site."""
    sites = (store.site for store in earlier if store.access.tensor == load.tensor)
    if any(trace.order[site] > trace.order[load.site] for site in sites):
        raise _Stale
    if load.is_moved and any(store.access.tensor == load.tensor for store in trace.stores):
        raise load.site.op.error(
            f"a slice of this load moves with a later loop, and {load.tensor} is also stored to. Load there."
        )


def _spread_terms(body: Block) -> None:
    """A term that has turned out not to vary along a reduced axis still counts once for each position."""
    for op in [op for op in body.walk() if isinstance(op, tile.DotOp | tile.ReduceOp)]:
        for side, term in enumerate(op.operands[:2]):
            if not tile.axes_of(term).issuperset(op.over.data):
                writer = Writer(InsertPoint.before(op), op, tile.dtype_of(term))
                everywhere = writer.emit(tile.ConstantOp(1, boolean, op.over.data))
                op.operands[side] = writer.apply("select", everywhere, term, term)


def _assemble(drafting: Drafting, items: Sequence[Site | Loop], block: Block, parallel: Sequence[Loop]) -> None:
    for item in items:
        if isinstance(item, Site):
            block.add_ops(drafting.ops[item])
        elif item in parallel:
            _assemble(drafting, item.body, block, parallel)
        else:
            body, carried = drafting.bodies[item], drafting.carried[item].values()
            _assemble(drafting, item.body, body, parallel)
            body.add_op(tile.YieldOp([each.following for each in carried if each.following]))
            # A loop that carries nothing masks its accesses, and so takes the same steps in every program.
            stop = item.trips if item.initial else expr(drafting.draft.extents[item.axis])
            loop = tile.ForOp(item.axis, stop, [each.initial for each in carried if each.initial], body)
            loop.location = item.site.location
            block.add_op(loop)
            for each, final in zip(carried, loop.final, strict=True):
                each.final.replace_all_uses_with(final)
