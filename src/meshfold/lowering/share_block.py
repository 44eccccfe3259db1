"""The handshakes by which one block reaches every member of its sharing group.

Each receiver says when it has room (`ready`), and is told when the block has arrived (`valid`). The
steps come in phases, so that the transfers of one mover can be interleaved and their latencies overlap.
A phase waits only for the same or an earlier phase of other instances, so that cannot deadlock.
"""

from collections import defaultdict
from enum import IntEnum

from xdsl.ir import Operation

from meshfold.ir import flow
from meshfold.ir.expr import FALSE, TRUE, Expr
from meshfold.ir.flow import Program, Semaphore, Slot, when
from meshfold.lowering.peers import one_member, own_rank, whole_group
from meshfold.machine.routes import direction_of
from meshfold.plan.nest import Nest
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Loop


class Phase(IntEnum):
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
    fetcher, slot = nest.levels[level].moves[access.name].fetcher, Slot(queue, "back")
    phases: Phases = defaultdict(list, {Phase.RESERVE: [flow.ReserveOp(queue)], Phase.PUSH: [flow.PushOp(queue)]})
    # Built from the last stage back: those who head a stage are those who take part in the one before.
    takes_part = TRUE
    step, steps = sum(map(nest.counter, moving[-1:]), FALSE), nest.trips(moving[-1:])
    for number, stage in reversed(list(enumerate(stages))):
        ready, valid = (f"{queue}_{role}{number or ''}" for role in ("ready", "valid"))
        program.declare(Semaphore(ready, level))
        program.declare(Semaphore(valid, level))
        rank, size = own_rank(nest, level, stage.dimensions), grid.size(stage.dimensions)
        head = nest.simplify(grid.head(grid.own, stage, stages, fetcher, step, steps))
        is_head, offset = takes_part & rank.equals(head), number * _PHASES_PER_STAGE
        receives = takes_part & ~rank.equals(head)
        # Signals without names are received in the order in which they were sent: every `ready` before any `valid`.
        granted = Phase.GRANTED if nest.machine.header.signals == "ordered" else Phase.SEND + offset
        if stage.mode == "multicast":
            source, targets = (
                one_member(nest, level, stage.dimensions, head),
                whole_group(nest, level, stage.dimensions),
            )
            phases[granted] += when(is_head, flow.AcquireOp(ready, targets, size - 1))
            phases[Phase.SEND + offset] += when(is_head, flow.SendOp(slot, slot, targets))
            phases[Phase.SENT + offset] = when(is_head, flow.AwaitOp("sends"), flow.SignalOp(valid, targets))
            phases[Phase.RECEIVE + offset] = when(receives, flow.AcquireOp(valid, source))
        else:
            onward = _way_of_chain(nest, level, access)
            source, targets = (
                one_member(nest, level, stage.dimensions, (rank + way) % size) for way in (-onward, onward)
            )
            passes_on = takes_part & ~rank.equals(nest.simplify((head - onward) % size))
            send = [flow.SendOp(slot, slot, targets), flow.AwaitOp("sends"), flow.SignalOp(valid, targets)]
            phases[Phase.SEND + offset] = when(receives, flow.AcquireOp(valid, source))
            phases[granted] += when(passes_on, flow.AcquireOp(ready, targets))
            phases[Phase.SEND + offset] += when(passes_on, *send)
        phases[Phase.READY] += when(receives, flow.SignalOp(ready, source))
        takes_part = is_head
    return phases, takes_part


def _way_of_chain(nest: Nest, level: str, access: NamedAccess) -> int:
    """Against one-way links, each hand-over would go right round the ring."""
    move, machine = nest.levels[level].moves[access.name], nest.machine
    direction = direction_of(machine.network(level, machine.network_index(level, move.mover)))
    return direction or (-1 if move.fetcher == "last" else 1)
