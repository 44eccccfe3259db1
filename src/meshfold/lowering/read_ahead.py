"""Reads a block one step early, so that the read overlaps the sharing of the block before.

for k: read k; await; share k      =>      for k: if k == 0: read k; await; read k + 1; share k
"""

from collections.abc import Sequence
from dataclasses import replace

from meshfold.ir import flow
from meshfold.ir.attributes import like
from meshfold.ir.expr import FALSE, TRUE, Expr, all_of, select, var
from meshfold.ir.flow import Extent, when
from meshfold.lowering.share_block import Phase, Phases
from meshfold.plan.nest import Nest


def read_ahead(phases: Phases, nest: Nest, read: flow.ReadOp, fetches: Expr, loops: Sequence[flow.ForOp]) -> None:
    """`loops` are those whose steps follow each other without a break, outermost first."""
    following, carry = {}, TRUE
    for loop in reversed(loops):
        counter = var(loop.variable.data)
        wraps = carry & (counter + 1 >= loop.count.data)
        following[loop.variable.data] = (
            select(wraps, FALSE, counter + carry) if loop is not loops[0] else counter + carry
        )
        carry = wraps
    span = tuple(
        Extent(axis, at.substitute(following), size.substitute(following)) for axis, at, size in read.span.data
    )
    early = like(read, flow.ReadOp(replace(read.slot.data, offset=TRUE), read.access.data, span))
    is_first = nest.simplify(all_of(var(name).equals(0) for name in following))
    phases[Phase.READ] = when(fetches & is_first, read)
    phases[Phase.READ_AHEAD] = when(
        ~carry & fetches.substitute(following), flow.ReserveOp(read.slot.data.buffer, 2), early
    )
