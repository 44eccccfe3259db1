"""The handshakes by which one block reaches every member of its sharing group.

Each receiver says when it has room (`ready`), and is told when the block has arrived (`valid`). The
steps come in phases, so that the transfers of one mover can be interleaved and their latencies overlap.
A phase waits only for the same or an earlier phase of other instances, so that cannot deadlock.
"""

from collections import defaultdict
from enum import IntEnum

from xdsl.ir import Operation

from meshfold.ir import flow
from meshfold.ir.expr import TRUE, ZERO, Expr
from meshfold.ir.flow import Peers, Program, Semaphore, Slot, when
from meshfold.lowering.peers import one_member, own_rank, whole_group
from meshfold.machine.routes import direction_of
from meshfold.plan.grid import Dimensions
from meshfold.plan.nest import Nest
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Loop


class Phase(IntEnum):
    """`SEND`, `SENT` and `RECEIVE` come again for each further stage, which `PUSH` leaves room for."""

    RESERVE = 0
    READY = 1
    READ = 2
    LANDED = 3
    READ_AHEAD = 4
    GRANTED = 5
    SEND = 6
    SENT = 7
    RECEIVE = 8
    PUSH = 1000


_PHASES_PER_STAGE = Phase.RECEIVE - Phase.GRANTED
Phases = defaultdict[int, list[Operation]]


def share_block(
    program: Program, nest: Nest, level: str, access: NamedAccess, queue: str, moving: list[Loop]
) -> tuple[Phases, Expr]:
    """One instance's part in filling a slot of `queue`, all but the read; and whether it is the one to read.

    The fetcher may change with the innermost `moving` loop.
    """
    grid, stages = nest.grids[level], nest.stages(access, level)
    fetcher = nest.levels[level].moves[access.name].fetcher
    step, steps = sum(map(nest.counter, moving[-1:]), ZERO), nest.trips(moving[-1:])
    phases: Phases = defaultdict(list, {Phase.RESERVE: [flow.ReserveOp(queue)], Phase.PUSH: [flow.PushOp(queue)]})
    # Built from the last stage back: those who head a stage are those who take part in the one before.
    takes_part = TRUE
    for number, stage in reversed(list(enumerate(stages))):
        head = nest.simplify(grid.head(grid.own, stage, stages, fetcher, step, steps))
        handshake = _Handshake(nest, level, stage.dimensions, queue, number, head, takes_part)
        program.declare(Semaphore(handshake.ready, level))
        program.declare(Semaphore(handshake.valid, level))
        if stage.mode == "multicast":
            handshake.add_multicast(phases)
        else:
            handshake.add_chain(phases, _way_of_chain(nest, level, access))
        takes_part = handshake.is_head
    return phases, takes_part


class _Handshake:
    """One stage, in which the member of rank `head` has the block and the rest of its group get it."""

    def __init__(
        self, nest: Nest, level: str, dimensions: Dimensions, queue: str, number: int, head: Expr, takes_part: Expr
    ) -> None:
        self.nest, self.level, self.dimensions = nest, level, dimensions
        self.head, self.takes_part = head, takes_part
        self.rank, self.size = own_rank(nest, level, dimensions), nest.grids[level].size(dimensions)
        self.is_head = takes_part & self.rank.equals(head)
        self.receives = takes_part & ~self.rank.equals(head)
        self.slot = Slot(queue, "back")
        self.ready, self.valid = (f"{queue}_{role}{number or ''}" for role in ("ready", "valid"))
        self.offset = number * _PHASES_PER_STAGE
        # Signals without names are received in the order in which they were sent: every `ready` before any `valid`.
        self.granted = Phase.GRANTED if nest.machine.header.signals == "ordered" else Phase.SEND + self.offset

    def add_multicast(self, phases: Phases) -> None:
        source, group = self._member(self.head), whole_group(self.nest, self.level, self.dimensions)
        phases[Phase.READY] += when(self.receives, flow.SignalOp(self.ready, source))
        phases[self.granted] += when(self.is_head, flow.AcquireOp(self.ready, group, self.size - 1))
        phases[Phase.SEND + self.offset] += when(self.is_head, flow.SendOp(self.slot, self.slot, group))
        phases[Phase.SENT + self.offset] += when(self.is_head, flow.AwaitOp("sends"), flow.SignalOp(self.valid, group))
        phases[Phase.RECEIVE + self.offset] += when(self.receives, flow.AcquireOp(self.valid, source))

    def add_chain(self, phases: Phases, onward: int) -> None:
        source = self._member((self.rank - onward) % self.size)
        target = self._member((self.rank + onward) % self.size)
        last = self.nest.simplify((self.head - onward) % self.size)
        passes_on = self.takes_part & ~self.rank.equals(last)
        send = [flow.SendOp(self.slot, self.slot, target), flow.AwaitOp("sends"), flow.SignalOp(self.valid, target)]
        phases[Phase.READY] += when(self.receives, flow.SignalOp(self.ready, source))
        phases[Phase.SEND + self.offset] += when(self.receives, flow.AcquireOp(self.valid, source))
        phases[self.granted] += when(passes_on, flow.AcquireOp(self.ready, target))
        phases[Phase.SEND + self.offset] += when(passes_on, *send)

    def _member(self, rank: Expr) -> Peers:
        return one_member(self.nest, self.level, self.dimensions, rank)


def _way_of_chain(nest: Nest, level: str, access: NamedAccess) -> int:
    """Against one-way links, each hand-over would go right round the ring."""
    move, machine = nest.levels[level].moves[access.name], nest.machine
    direction = direction_of(machine.network(level, machine.network_index(level, move.mover)))
    return direction or (-1 if move.fetcher == "last" else 1)
