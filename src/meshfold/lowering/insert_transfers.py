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
from typing import NamedTuple

from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.attributes import like
from meshfold.ir.expr import ZERO, Expr, all_of
from meshfold.ir.flow import Extent, PlacedTensor, Program, Slot, Span, when
from meshfold.ir.lengths import as_lengths
from meshfold.lowering.editing import fetch_into, guard, loops_around, on, runs_once
from meshfold.lowering.read_ahead import keeps_two_in_flight, read_ahead
from meshfold.lowering.share_block import Phase, share_block
from meshfold.lowering.take_turns import in_turn
from meshfold.lowering.write_behind import is_written_behind, write_behind
from meshfold.plan.nest import Nest
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Loop


def insert_transfers(program: Program, nest: Nest) -> None:
    for name in nest.problem.tensors:
        program.declare(_placed(name, nest))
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


def _placed(name: str, nest: Nest) -> PlacedTensor:
    tensor, placement = nest.problem.tensors[name], nest.plan.tensors[name]
    level, lengths = nest.problem.level_of(placement), as_lengths(tensor.sizes)
    home = PlacedTensor(name, tensor.shape, tensor.dtype, level, placement.page, placement.pitch, lengths=lengths)
    storage = nest.problem.transfers.storage[name]
    return home if storage == home.stored else replace(home, storage=storage)


class _Stay(NamedTuple):
    """How a load's blocks come and go at one level. The loops are those that really run, outermost first."""

    moving: list[Loop]
    """Each of their steps needs another block."""
    held: list[Loop]
    """The blocks stay until these have ended."""

    @property
    def gathering(self) -> list[Loop]:
        """The held loops that move: each of their steps has a slot of its own."""
        return [loop for loop in self.held if loop in self.moving]

    @property
    def reusing(self) -> list[Loop]:
        """The other held loops. Only their first pass loads anything."""
        return [loop for loop in self.held if loop not in self.moving]


class _Router:
    def __init__(self, program: Program, nest: Nest) -> None:
        self.program, self.nest, self.machine = program, nest, nest.machine
        self.fetches: defaultdict[tuple[Operation, str], list[tuple[int, list[Operation]]]] = defaultdict(list)
        """The phases that each mover runs before an operation. They are gathered for a level, and then sorted."""
        self.waits: list[tuple[Operation, list[Operation]]] = []
        self.starts: dict[Operation, Operation] = {
            op: _first_load_beside(op) for op in tile.walk(program) if isinstance(op, flow.LoadOp | flow.ForOp)
        }
        self.needed: dict[tuple[str, str], Slot] = {}
        """The slot of each access and level that holds the current block."""

    def path(self, access: NamedAccess) -> tuple[str, ...]:
        return self.nest.problem.path(self.nest.plan.tensors[access.access.tensor])

    def route_load(self, access: NamedAccess, sites: list[flow.SiteOp], level: str) -> None:
        nest, stay = self.nest, self._stay(access, sites[0], level)
        slots, offset = nest.trips(stay.gathering), ZERO
        for loop in stay.gathering:
            offset = offset * nest.cuts[loop].trips + nest.counter(loop)
        queue = self._declare(access, level, nest.levels[level].moves[access.name].depth * slots)
        self.needed[access.name, level] = needed = Slot(queue, "front", offset)

        # Sites within one block of the Program share a transfer, which goes before the first of them.
        users = {self._block_of(stay.moving, site): site for site in reversed(sites)}
        for number, (block, site) in enumerate(reversed(users.items())):
            user = _ancestor_in(block, site)
            if number == 0 or not stay.held:
                self._fetch(access, level, user, stay)
            wait = self._as_inner(access, level, flow.WaitOp(queue, offset + 1))
            self.waits.append((user if level == self.machine.leaf else self.starts[user], wait))
            if not stay.held:
                block.add_ops(self._as_inner(access, level, flow.PopOp(queue)))
        if stay.held:
            pop = self._as_inner(access, level, flow.PopOp(queue, slots))
            Rewriter.insert_op(pop, InsertPoint.after(loops_around(sites[-1])[str(stay.held[0])]))

        pads = [pad for pad in tile.find(self.program, flow.PadOp) if pad.target == queue]
        if len(pads) == 1 and len(sites) == 1:
            guard(pads[0], self._is_first_pass(stay))  # A held block stays padded.
        if level == self.machine.leaf and offset != ZERO:
            front = Slot(queue, "front")
            tile.replace_held(self.program, flow.SlotAttr, lambda slot: needed if slot == front else slot)

    def _stay(self, access: NamedAccess, site: flow.SiteOp, level: str) -> _Stay:
        residency, around = self.nest.residency(access, level), loops_around(site)
        if access.is_ordered:  # It stays within every loop, even one of a single step.
            moving = [loop for loop in residency.moving if str(loop) in around]
        else:
            moving = self._running(residency.moving, site)
        # The transfer is hoisted out of all loops within the innermost that moves, so those need no holding.
        outer = residency.loops[: residency.loops.index(moving[-1]) + 1] if moving else []
        return _Stay(moving, self._running([loop for loop in residency.held if loop in outer], site))

    def route_pool(self, access: NamedAccess, sites: list[flow.SiteOp]) -> None:
        """Each site is followed by a copy of its block, after which the slot is free for the next."""
        level = self.machine.leaf
        move = self.nest.levels[level].moves[access.name]
        queue = self._declare(access, level, move.depth)
        for site in sites:
            read = like(site, flow.ReadOp(Slot(queue, "back"), site.access.data, self._span(access, level)))
            fetch = on(level, move.mover, fetch_into(queue, read))
            assert site.next_op
            Rewriter.insert_op(flow.PopOp(queue), InsertPoint.after(site.next_op))
            Rewriter.insert_op([*fetch, flow.WaitOp(queue)], InsertPoint.before(site))

    def _fetch(self, access: NamedAccess, level: str, user: Operation, stay: _Stay) -> None:
        nest, move = self.nest, self.nest.levels[level].moves[access.name]
        queue, outer, span = self._queue(access, level), self._outer(access, level), self._span(access, level)
        read: Operation = flow.ReadOp(Slot(queue, "back"), access.access, span)
        if outer:
            read = flow.CopyInOp(Slot(queue, "back"), self.needed[access.name, outer], span)
        phases, fetches = share_block(self.program, nest, level, access, queue, stay.moving)
        phases[Phase.LANDED] = when(fetches, flow.AwaitOp("reads"))
        like(access.sites[0], read)
        has_room = stay.held or move.depth > 1  # Holding a block that is hoisted anyway adds no slot.
        loops = self._unbroken(access, user, stay) if move.ahead and has_room else []
        if loops and isinstance(read, flow.ReadOp):
            overlaps = keeps_two_in_flight(nest, access, nest.plan.tensors[access.access.tensor])
            read_ahead(phases, nest, read, fetches, loops, bool(overlaps))
        else:
            phases[Phase.READ] = when(fetches, read)
        first_pass = self._is_first_pass(stay)
        self.fetches[self.starts[user], move.mover] += [
            (phase, when(first_pass, *ops)) for phase, ops in phases.items()
        ]

    def _is_first_pass(self, stay: _Stay) -> Expr:
        return all_of(self.nest.counter(loop).equals(0) for loop in stay.reusing)

    def _unbroken(self, access: NamedAccess, user: Operation, stay: _Stay) -> list[flow.ForOp]:
        """The loops over which a block is sure to be followed by the next, with a slot free for it."""
        around = loops_around(user)
        if stay.held:
            return [around[str(loop)] for loop in stay.gathering]
        loops = [loop for name, loop in around.items() if self.nest.ranges[name] > 1]
        if len(access.sites) > 1 or set(access.loops) & set(self.nest.problem.stops):
            # Another pass, or an early end, comes between one run of the innermost loop and the next.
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
        path = self.path(access)
        return "" if level == path[0] else path[path.index(level) - 1]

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
        around, nest = loops_around(site), self.nest
        looked_up = [Loop(axis, self.machine.leaf) for axis, stop in nest.problem.stops.items() if stop.tables]
        return [loop for loop in loops if str(loop) in around and (nest.cuts[loop].trips > 1 or loop in looked_up)]

    def _block_of(self, moving: list[Loop], site: Operation) -> Block:
        """The outermost block in which the access has one window, short of entering any more loops."""
        block = loops_around(site)[str(moving[-1])].block if moving else self.program.block
        inner = _ancestor_in(block, site)
        while runs_once(inner):
            block = inner.regions[0].block
            inner = _ancestor_in(block, site)
        return block


def _first_load_beside(op: Operation) -> Operation:
    """Fetches gather at the first load since the last loop or store, so that they start together."""
    start, earlier = op, op.prev_op
    while earlier and not any(isinstance(each, flow.ForOp | flow.StoreOp | flow.PushOp) for each in tile.walk(earlier)):
        start = earlier if isinstance(earlier, flow.LoadOp) else start
        earlier = earlier.prev_op
    return start


def _ancestor_in(block: Block, op: Operation) -> Operation:
    ancestor = block.find_ancestor_op_in_block(op)
    assert ancestor
    return ancestor


def _first_write(block: Block, queue: str, site: Operation) -> Operation:
    """Where in `block` a store's data first starts outward."""
    pushes = (op for op in tile.walk(block) if isinstance(op, flow.PushOp) and op.subject.data == queue)
    return _ancestor_in(block, next(pushes, site))
