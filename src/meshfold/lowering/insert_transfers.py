"""Routes each load and store through the memories between its tensor and the cores.

    for k: load a; compute      =>      for k: reader: { reserve a; read a; await; push a }; wait a; compute; pop a

At each level, a block moves in the innermost loop that it depends on, so invariant transfers are
hoisted. A held block is loaded in the first pass of the loops that reuse it, and stays in its queue until
they end. Queues deeper than one block let the movers run ahead: that is all the pipelining there is.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.attributes import like
from meshfold.ir.expr import FALSE, Expr, all_of, expr
from meshfold.ir.flow import Extent, PlacedTensor, Program, Slot, Span, when
from meshfold.ir.lengths import as_lengths
from meshfold.lowering.editing import guard, on
from meshfold.lowering.read_ahead import keeps_two_in_flight, read_ahead
from meshfold.lowering.share_block import Phase, share_block
from meshfold.lowering.take_turns import in_turn
from meshfold.lowering.write_behind import is_written_behind, write_behind
from meshfold.plan.nest import Nest
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Loop


def insert_transfers(program: Program, nest: Nest) -> None:
    for name, tensor in nest.problem.tensors.items():
        placement = nest.plan.tensors[name]
        level = nest.problem.level_of(placement)
        home = PlacedTensor(
            name, tensor.shape, tensor.dtype, level, placement.page, placement.pitch, lengths=as_lengths(tensor.sizes)
        )
        storage = nest.problem.transfers.storage[name]
        program.declare(home if storage == home.stored else replace(home, storage=storage))
    router, sites = _Router(program, nest), defaultdict(list)
    for site in tile.find(program, flow.SiteOp):
        sites[site.subject.data].append(site)
    accesses = [nest.problem.accesses[name] for name in sites]
    for access in accesses:
        if access.is_store:
            router.route_store(access, sites[access.name][0])
    for level in nest.machine.staged:
        for access in accesses:
            if access.is_pooled:
                router.route_pool(access, sites[access.name])
            elif not access.is_store and level in router.path(access):
                router.route_load(access, sites[access.name], level)
        router.place_fetches(level)
    for site in tile.find(program, flow.SiteOp):
        Rewriter.erase_op(site)


class _Router:
    def __init__(self, program: Program, nest: Nest) -> None:
        self.program, self.nest, self.machine = program, nest, nest.machine
        self.fetches: defaultdict[tuple[Operation, str], list[tuple[int, list[Operation]]]] = defaultdict(list)
        self.waits: list[tuple[Operation, list[Operation]]] = []
        self.starts: dict[Operation, Operation] = {
            op: _first_load_beside(op) for op in tile.walk(program) if isinstance(op, flow.LoadOp | flow.ForOp)
        }
        self.needed: dict[tuple[str, str], Slot] = {}
        """The slot of each access and level that holds the current block."""

    def path(self, access: NamedAccess) -> tuple[str, ...]:
        return self.nest.problem.path(self.nest.plan.tensors[access.access.tensor])

    def route_load(self, access: NamedAccess, sites: list[flow.SiteOp], level: str) -> None:
        nest, move = self.nest, self.nest.levels[level].moves[access.name]
        residency = nest.residency(access, level)
        moving = residency.moving if access.is_ordered else self._running(residency.moving, sites[0])
        moving = [loop for loop in moving if str(loop) in _loops_around(sites[0])]
        last = residency.loops.index(moving[-1]) if moving else -1
        held = self._running([loop for loop in residency.held if residency.loops.index(loop) <= last], sites[0])
        offset = expr(0)
        for loop in (loop for loop in held if loop in moving):
            offset = offset * nest.cuts[loop].trips + nest.counter(loop)
        slots = nest.trips([loop for loop in held if loop in moving])
        queue = self._declare(access, level, move.depth * slots)
        self.needed[access.name, level] = Slot(queue, "front", offset)

        users = {self._block_of(moving, site): site for site in reversed(sites)}
        for number, (block, site) in enumerate(reversed(users.items())):
            user = _ancestor_in(block, site)
            if not number or not held:
                self._fetch(access, level, user, moving, held)
            wait = self._as_inner(access, level, flow.WaitOp(queue, offset + 1))
            self.waits.append((user if level == self.machine.leaf else self.starts[user], wait))
            if not held:
                block.add_ops(self._as_inner(access, level, flow.PopOp(queue)))
        if held:
            pop = self._as_inner(access, level, flow.PopOp(queue, slots))
            Rewriter.insert_op(pop, InsertPoint.after(_loops_around(sites[-1])[str(held[0])]))
        pads = [pad for pad in tile.find(self.program, flow.PadOp) if pad.slot.data.buffer == queue]
        if len(pads) == 1 and len(sites) == 1:
            guard(pads[0], self._first_pass(moving, held))  # A held block stays padded.
        if level == self.machine.leaf and offset != FALSE:
            for op in tile.walk(self.program):
                if Slot(queue, "front") in flow.slots_of(op) and "slot" in op.properties:
                    op.properties["slot"] = flow.SlotAttr(self.needed[access.name, level])

    def route_pool(self, access: NamedAccess, sites: list[flow.SiteOp]) -> None:
        """Each site is followed by a copy of its block, after which the slot is free for the next."""
        level = self.machine.leaf
        move = self.nest.levels[level].moves[access.name]
        queue = self._declare(access, level, move.depth)
        for site in sites:
            read = like(site, flow.ReadOp(Slot(queue, "back"), site.access.data, self._span(access, level)))
            fetch = on(level, move.mover, [flow.ReserveOp(queue), read, flow.AwaitOp("reads"), flow.PushOp(queue)])
            assert site.next_op
            Rewriter.insert_op(flow.PopOp(queue), InsertPoint.after(site.next_op))
            Rewriter.insert_op([*fetch, flow.WaitOp(queue)], InsertPoint.before(site))

    def _fetch(self, access: NamedAccess, level: str, user: Operation, moving: list[Loop], held: list[Loop]) -> None:
        nest, move = self.nest, self.nest.levels[level].moves[access.name]
        queue, outer, span = self._queue(access, level), self._outer(access, level), self._span(access, level)
        read: Operation = flow.ReadOp(Slot(queue, "back"), access.access, span)
        if outer:
            read = flow.CopyInOp(Slot(queue, "back"), self.needed[access.name, outer], span)
        phases, fetches = share_block(self.program, nest, level, access, queue, moving)
        phases[Phase.LANDED] = when(fetches, flow.AwaitOp("reads"))
        like(access.sites[0], read)
        has_room = held or move.depth > 1  # Holding a block that is hoisted anyway adds no slot.
        loops = self._unbroken(access, user, moving, held) if move.ahead and has_room else []
        if loops and isinstance(read, flow.ReadOp):
            overlaps = keeps_two_in_flight(nest, access, nest.plan.tensors[access.access.tensor])
            read_ahead(phases, nest, read, fetches, loops, bool(overlaps))
        else:
            phases[Phase.READ] = when(fetches, read)
        first_pass = self._first_pass(moving, held)
        self.fetches[self.starts[user], move.mover] += [
            (phase, when(first_pass, *ops)) for phase, ops in phases.items()
        ]

    def _first_pass(self, moving: list[Loop], held: list[Loop]) -> Expr:
        return all_of(self.nest.counter(loop).equals(0) for loop in held if loop not in moving)

    def _unbroken(self, access: NamedAccess, user: Operation, moving: list[Loop], held: list[Loop]) -> list[flow.ForOp]:
        """The loops over which a block is sure to be followed by the next, with a slot free for it."""
        around = _loops_around(user)
        loops = [loop for name, loop in around.items() if self.nest.ranges[name] > 1]
        if held:
            return [around[str(loop)] for loop in held if loop in moving]
        if len(access.sites) > 1 or set(access.loops) & set(self.nest.problem.stops):
            return [loop for loop in loops[-1:] if loop.variable.data in map(str, self.nest.steps(access.loops))]
        return loops

    def place_fetches(self, level: str) -> None:
        for (start, mover), phases in self.fetches.items():
            ops = [op for _, phase in sorted(phases, key=lambda pair: pair[0]) for op in phase]
            Rewriter.insert_op(on(level, mover, ops), InsertPoint.before(start))
        for user, wait in self.waits:
            Rewriter.insert_op(wait, InsertPoint.before(user))
        self.fetches.clear()
        self.waits.clear()

    def route_store(self, access: NamedAccess, site: flow.SiteOp) -> None:
        nest, end = self.nest, InsertPoint.before(site)
        for level in reversed(self.path(access)):
            move = nest.levels[level].moves[access.name]
            queue = self._declare(access, level, move.depth)
            if level != self.machine.leaf:
                block = self._block_of(self._running(nest.residency(access, level).moving, site), site)
                if block is not end.block:
                    end = InsertPoint(block, _ancestor_in(block, site).next_op)
                writers = self._as_inner(access, level, flow.ReserveOp(queue))
                Rewriter.insert_op(writers, InsertPoint.before(_first_write(block, access.name, site)))
            drain = partial(self._drain, access, site, level)
            if is_written_behind(nest, access):
                draining = write_behind(nest, access, site, drain)
            else:
                draining = on(level, move.mover, drain({}))
            Rewriter.insert_op([*self._as_inner(access, level, flow.PushOp(queue)), *draining], end)

    def _drain(
        self, access: NamedAccess, site: flow.SiteOp, level: str, counters: Mapping[str, Expr]
    ) -> list[Operation]:
        """Writes one block outward: the current one, or that for other values of some `counters`."""
        nest, queue, outer = self.nest, self._queue(access, level), self._outer(access, level)
        span = flow.substituted(self._span(access, level), counters)
        write: Operation = flow.WriteOp(Slot(queue, "front"), access.access, span)
        if outer:
            write = flow.CopyOutOp(Slot(queue, "front"), Slot(self._queue(access, outer), "back"), span)
        loops = tile.loops_around(access.sites[0]) if level == self.machine.leaf else []
        early = (loop for loop in loops if loop.axis.data in nest.problem.stops)
        is_computed = all_of(nest.has_work(loop.axis.data, loop.stop.data) for loop in early)
        writing = when(nest.is_root(level, access.loops) & is_computed, like(site, write), flow.AwaitOp("writes"))
        return [flow.WaitOp(queue), *in_turn(self.program, nest, level, access, writing), flow.PopOp(queue)]

    def _declare(self, access: NamedAccess, level: str, slots: int) -> str:
        buffer, name = self.program.buffers[access.name], self._queue(access, level)
        shape = self.nest.shape(buffer.layout, level)
        self.program.declare(replace(buffer, name=name, level=level, shape=shape, slots=slots))
        return name

    def _queue(self, access: NamedAccess, level: str) -> str:
        return access.name if level == self.machine.leaf else f"{access.name}.{level}"

    def _outer(self, access: NamedAccess, level: str) -> str:
        """The next staged level outward, or '' if blocks come straight from their tensors."""
        return ("", *self.path(access))[self.path(access).index(level)]

    def _as_inner(self, access: NamedAccess, level: str, op: Operation) -> list[Operation]:
        """`op`, run by whoever uses this level's queue from within."""
        if level == self.machine.leaf:
            return [op]
        inner = self.machine.staged[self.machine.staged.index(level) + 1]
        return on(inner, self.nest.levels[inner].moves[access.name].mover, [op])

    def _span(self, access: NamedAccess, level: str) -> Span:
        span, outer = self.nest.span(sorted(access.access.axes), level), self._outer(access, level)
        if not outer:
            return span
        return tuple(Extent(axis, origin - self.nest.extent(axis, outer).origin, size) for axis, origin, size in span)

    def _running(self, loops: list[Loop], site: Operation) -> list[Loop]:
        """Those of `loops` that enclose `site` and take more than one step, or that a table may tell to take none."""
        around, nest = _loops_around(site), self.nest
        looked_up = [Loop(axis, self.machine.leaf) for axis, stop in nest.problem.stops.items() if stop.tables]
        return [loop for loop in loops if str(loop) in around and (nest.cuts[loop].trips > 1 or loop in looked_up)]

    def _block_of(self, moving: list[Loop], site: Operation) -> Block:
        """The outermost block in which the access has one window, short of entering any more loops."""
        loops = _loops_around(site)
        scope: flow.Scope = loops[str(moving[-1])] if moving else self.program
        while isinstance(inner := _ancestor_in(scope.block, site), flow.ForOp) and inner.count.data == expr(1):
            scope = inner
        return scope.block


def _first_load_beside(op: Operation) -> Operation:
    """Fetches gather at the first load since the last loop or store, so that they start together."""
    start, earlier = op, op.prev_op
    while earlier and not any(isinstance(each, flow.ForOp | flow.StoreOp | flow.PushOp) for each in tile.walk(earlier)):
        start = earlier if isinstance(earlier, flow.LoadOp) else start
        earlier = earlier.prev_op
    return start


def _loops_around(op: Operation) -> dict[str, flow.ForOp]:
    parent = op.parent_op()
    if parent is None:
        return {}
    return _loops_around(parent) | ({parent.variable.data: parent} if isinstance(parent, flow.ForOp) else {})


def _ancestor_in(block: Block, op: Operation) -> Operation:
    ancestor = block.find_ancestor_op_in_block(op)
    assert ancestor
    return ancestor


def _first_write(block: Block, queue: str, site: Operation) -> Operation:
    """Where in `block` a store's data first starts outward."""
    pushes = (op for op in tile.walk(block) if isinstance(op, flow.PushOp) and op.subject.data == queue)
    return _ancestor_in(block, next(pushes, site))
