"""Lets queues take turns in one ring, in a kernel that has more of them than a core can.

    wait a; copy; pop a; wait b; copy; pop b      =>      queue b over a;  wait a; copy; pop a; wait a; copy; pop a

They must have the same slots, and the same engine at each end. Each block is popped before the next one's slot is
reserved, in the order of the whole Program. Both engines keep to that order, so they cannot deadlock.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.builtin import StringAttr

from meshfold.ir import flow, tile
from meshfold.ir.expr import ONE
from meshfold.ir.flow import Program
from meshfold.lowering.editing import engine_of
from meshfold.plan.nest import Nest
from meshfold.plan.problem import Pooling

_ONE_TURN = [flow.ReserveOp, flow.PushOp, flow.WaitOp, flow.PopOp]


class _Ring(NamedTuple):
    name: str
    taken: set[int]
    """The places, in the Program's order, at which some block is in it."""


def share_rings(program: Program, nest: Nest) -> None:
    if nest.problem.pooling is not Pooling.ALL:
        return
    places = {op: place for place, op in enumerate(tile.walk(program))}
    exchanged = {slot.buffer for op in tile.find(program, flow.PeerTransferOp) for slot in flow.slots_of(op)}
    uses: defaultdict[str, list[flow.CountingOp]] = defaultdict(list)
    for op in tile.find(program, flow.CountingOp):
        uses[op.subject.data].append(op)
    rings: defaultdict[object, list[_Ring]] = defaultdict(list)
    for name, buffer in program.buffers.items():
        turns = _turns(uses[name])
        if name in exchanged or buffer.shard or not turns:
            continue
        taken = {place for reserve, *_, pop in turns for place in range(places[reserve], places[pop])}
        writer, reader = engine_of(turns[0][0]), engine_of(turns[0][-1])
        alike = rings[buffer.dtype, buffer.format, buffer.slot_bytes, buffer.slots, writer, reader]
        ring = next((ring for ring in alike if ring.taken.isdisjoint(taken)), None)
        if not ring:
            alike.append(_Ring(name, taken))
            continue
        ring.taken.update(taken)
        program.declare(replace(buffer, over=ring.name))
        for op in uses[name]:
            op.subject = StringAttr(ring.name)


def _turns(uses: list[flow.CountingOp]) -> list[list[flow.CountingOp]]:
    """A queue's uses, block by block. There are none unless each block passes through alone, within one scope."""
    turns = [uses[start : start + len(_ONE_TURN)] for start in range(0, len(uses), len(_ONE_TURN))]
    for turn in turns:
        is_plain = all(op.count.data == ONE and op.parent is turn[0].parent for op in turn)
        if not is_plain or [type(op) for op in turn] != _ONE_TURN:
            return []
    return turns
