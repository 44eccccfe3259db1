"""Lets several cores add to one place in memory where movers have no atomics: they pass a turn round a ring.

    write c, adding      =>      if rank > 0: acquire;  write c, adding;  signal rank + 1;  if rank == 0: acquire

Every member takes each turn, even with nothing to write, and at the same point of its loops. So a member waits only
for work that does not wait for it, and the sums come out the same in every run.
"""

from xdsl.ir import Operation

from meshfold.ir import flow
from meshfold.ir.flow import Program, Semaphore, when
from meshfold.lowering.peers import one_member, own_rank
from meshfold.plan.nest import Nest
from meshfold.plan.problem import NamedAccess


def in_turn(program: Program, nest: Nest, level: str, access: NamedAccess, writing: list[Operation]) -> list[Operation]:
    dimensions = nest.turn_takers(access, level)
    if not dimensions:
        return writing
    turn = f"{access.access.tensor}_turn"
    if turn not in program.semaphores:
        program.declare(Semaphore(turn, level))
    rank, size = own_rank(nest, level, dimensions), nest.grids[level].size(dimensions)
    before, after = (one_member(nest, level, dimensions, (rank + way) % size) for way in (-1, 1))
    return [
        *when(rank > 0, flow.AcquireOp(turn, before)),
        *writing,
        flow.SignalOp(turn, after),
        *when(rank.equals(0), flow.AcquireOp(turn, before)),
    ]
