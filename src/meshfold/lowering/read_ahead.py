"""Reads a block one step early, so that the read overlaps the sharing of the block before.

for k: read k; await; share k      =>      for k: if k == 0: read k; await; read k + 1; share k

A block that is not shared has the next read started even before it has landed, if its mover can tell the two apart.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from meshfold.ir import flow
from meshfold.ir.attributes import like
from meshfold.ir.expr import ONE, TRUE, Expr, all_of, select, var
from meshfold.ir.flow import when
from meshfold.lowering.share_block import Phase, Phases
from meshfold.plan.nest import Nest
from meshfold.plan.pages import tiles_together
from meshfold.plan.plan import Placement
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Count, Tiling

_MOST_REQUESTS = 128
"""A mover counts each block's unanswered requests in a byte."""


def keeps_two_in_flight(tiling: Tiling, access: NamedAccess, placement: Placement) -> Count:
    """For a load that is read ahead. It must be its mover's only one, as the others' reads would be awaited with it."""
    problem, machine = tiling.problem, tiling.problem.machine
    if not problem.transfers.are_walked or len(problem.levels) > 1 or problem.kernel.tables:
        return False
    moves = tiling.levels[machine.leaf].moves
    move, loads = moves[access.name], [name for name in moves if not problem.accesses[name].is_store]
    is_alone = sum(moves[name].mover == move.mover for name in loads) == len(access.sites) == 1
    is_direct = problem.transfers.is_plain(access.access, False) and not tiling.stages(access, machine.leaf)
    if not is_alone or not is_direct or move.hold or machine.core.movers[move.mover].reads_in_flight < 2:
        return False
    elements = math.prod(tiling.shape(access.access.layout, machine.leaf))
    requests = elements // math.prod((*machine.tile, *tiles_together(tiling, access, placement)))
    nbytes = elements * problem.tensors[access.access.tensor].dtype.bytes_per_element
    return requests + nbytes // machine.network(machine.leaf, 0).packet_bytes <= _MOST_REQUESTS


def read_ahead(
    phases: Phases, nest: Nest, read: flow.ReadOp, fetches: Expr, loops: Sequence[flow.ForOp], overlaps: bool
) -> None:
    """`loops` are those whose steps follow each other without a break, outermost first."""
    following, carry = {}, TRUE  # The counters of the next step, found as an odometer would.
    for loop in reversed(loops):
        counter = var(loop.variable.data)
        wraps = carry & (counter + 1 >= loop.count.data)
        # Nothing is read after the outermost loop's last step, so that one need not wrap.
        following[loop.variable.data] = counter + carry if loop is loops[0] else select(wraps, 0, counter + carry)
        carry = wraps
    is_last = carry
    span = flow.substituted(read.span.data, following)
    early = like(read, flow.ReadOp(replace(read.slot.data, offset=ONE), read.access.data, span))
    is_first = nest.simplify(all_of(var(name).equals(0) for name in following))
    phases[Phase.READ] = when(fetches & is_first, read)
    next_read = flow.ReserveOp(read.slot.data.buffer, 2), early
    if overlaps:
        phases[Phase.LANDED] = when(~is_last, *next_read, flow.AwaitOp("earlier")) + when(
            is_last, flow.AwaitOp("reads")
        )
    else:
        phases[Phase.READ_AHEAD] = when(~is_last & fetches.substitute(following), *next_read)
