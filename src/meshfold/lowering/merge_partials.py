"""Gathers the partial results of a split loop on the first core of each group, which goes on alone.

    merge k { partial += received }      =>      if receiver: grant room; await the block; partial += received
                                                 if sender: await room; send partial

In a chain, each core merges in its successor's result and passes the sum on. In a tree, half of the
remaining cores do so in each round. A network that can add is asked for the sum of all the others.
A sender waits for room, which the receiver grants by a semaphore, so nothing is ever overwritten.

Where another pass follows, the root spreads its results to the group again, and all go on.
"""

from collections.abc import Sequence

from xdsl.ir import Operation
from xdsl.rewriter import Rewriter

from meshfold.ir import flow, tile
from meshfold.ir.expr import TRUE, Expr, ExprLike, power_of_two, var
from meshfold.ir.flow import Peers, Program, Semaphore, Slot, when
from meshfold.lowering.editing import guard, guarded_in, on
from meshfold.lowering.peers import one_member, own_rank, whole_group
from meshfold.plan.legality import merging_mover
from meshfold.plan.nest import Nest

_READY, _VALID = "spread_ready", "spread_valid"


def merge_partials(program: Program, nest: Nest) -> None:
    for merge in tile.find(program, flow.MergeOp):
        for op in _work_until_spread(merge):
            guard(op, nest.is_root(nest.machine.leaf))
        Rewriter.replace_op(merge, _gather(merge, program, nest))
    for spread in tile.find(program, flow.SpreadOp):
        for name in (_READY, _VALID):
            program.declare(Semaphore(name, nest.machine.leaf))
        Rewriter.replace_op(spread, _Exchange(spread, nest, nest.machine.leaf).spread())


def _work_until_spread(merge: flow.MergeOp) -> list[Operation]:
    """What only the root does, as only it has the results."""
    work, following = [], merge.next_op
    while following and not isinstance(following, flow.SpreadOp):
        work += guarded_in(following)
        following = following.next_op
    return work


def _gather(merge: flow.MergeOp, program: Program, nest: Nest) -> list[Operation]:
    """Level by level, from the innermost. Only the roots of one level take part in the next."""
    steps: list[Operation] = []
    takes_part = TRUE
    for level in reversed(nest.problem.levels):
        if nest.levels[level].spread(merge.axis.data) > 1:
            exchange = _Exchange(merge, nest, level)
            for name in (exchange.room, exchange.sent):
                program.declare(Semaphore(name, nest.machine.leaf))
            method = {"chain": exchange.chain, "tree": exchange.tree, "network": exchange.network}
            steps += when(takes_part, *method[nest.levels[level].combine]())
            takes_part &= exchange.rank.equals(0)
    return steps


class _Exchange:
    """One instance's part in a merge or a spread, among those of `level` that split the axis."""

    def __init__(self, merge: flow.ExchangeOp, nest: Nest, level: str) -> None:
        self.merge, self.nest, self.level = merge, nest, level
        self.dimensions = nest.grids[level].dimensions_of(merge.axis.data)
        self.size = nest.grids[level].size(self.dimensions)
        self.rank = own_rank(nest, level, self.dimensions)
        self.room, self.sent = f"{level}_merge_room", f"{level}_merge_sent"
        self.partial, self.received = merge.partial.data, merge.received.data
        pairs = zip(self.partial, self.received, strict=True)
        self.slots = [(Slot(mine, "front"), Slot(theirs, "back")) for mine, theirs in pairs]

    def chain(self) -> list[Operation]:
        return [
            *when(self.rank < self.size - 1, *self._receive_from(self.rank + 1)),
            *when(self.rank > 0, *self._send_to(self.rank - 1)),
        ]

    def tree(self) -> list[Operation]:
        if self.size == 2:
            return self.chain()
        counter = f"merge.{self.level}"
        reach = power_of_two(var(counter))
        place = self.rank % (reach * 2)
        body = [
            *when(place.equals(0) & (self.rank + reach < self.size), *self._receive_from(self.rank + reach)),
            *when(place.equals(reach), *self._send_to(self.rank - reach)),
        ]
        return [flow.ForOp(counter, (self.size - 1).bit_length(), body)]

    def network(self) -> list[Operation]:
        others = whole_group(self.nest, self.level, self.dimensions)
        collect = [
            flow.AcquireOp(self.sent, others, self.size - 1),
            *(flow.CollectOp(source, target, others) for source, target in self.slots),
            flow.AwaitOp("reads"),
            flow.SignalOp(self.room, others),
        ]
        root = self._member(0)
        offer = [flow.SignalOp(self.sent, root), flow.AcquireOp(self.room, root)]
        return [*when(self.rank.equals(0), *self._receive(collect)), *when(self.rank > 0, *self._send(offer))]

    def spread(self) -> list[Operation]:
        root = self._member(0)
        if self._can_multicast():
            others = whole_group(self.nest, self.level, self.dimensions)
            giving = [flow.AcquireOp(_READY, others, self.size - 1), *self._give(others)]
        else:
            other = self._member(var("spread") + 1)
            hearing, sending = [flow.AcquireOp(_READY, other)], self._give(other)
            giving = [flow.ForOp("spread", self.size - 1, ops) for ops in (hearing, sending)]
        taking = [flow.SignalOp(_READY, root), flow.AcquireOp(_VALID, root)]
        return [*when(self.rank.equals(0), *self._send(giving)), *when(self.rank > 0, *self._receive(taking))]

    def _give(self, peers: Peers) -> list[Operation]:
        sends = [flow.SendOp(source, target, peers) for source, target in self.slots]
        return [*sends, flow.AwaitOp("sends"), flow.SignalOp(_VALID, peers)]

    def _can_multicast(self) -> bool:
        """Only where all its movers may, as the plan's own multicasts have not counted on this one."""
        machine = self.nest.machine
        if self.nest.problem.neighbours:
            return False
        index = machine.network_index(self.level, merging_mover(self.nest))
        users = sum(machine.network_index(self.level, mover) == index for mover in machine.core.movers)
        network, grid = machine.network(self.level, index), self.nest.grids[self.level]
        return users <= network.multicast_movers and grid.can_multicast(self.dimensions, network.multicast)

    def _receive_from(self, rank: Expr) -> list[Operation]:
        peer = self._member(rank)
        return self._receive([flow.SignalOp(self.room, peer), flow.AcquireOp(self.sent, peer)])

    def _send_to(self, rank: Expr) -> list[Operation]:
        peer = self._member(rank)
        sends = [flow.SendOp(source, target, peer) for source, target in self.slots]
        return self._send(
            [flow.AcquireOp(self.room, peer), *sends, flow.AwaitOp("sends"), flow.SignalOp(self.sent, peer)]
        )

    def _receive(self, transfer: Sequence[Operation]) -> list[Operation]:
        return [
            *self._on_mover([*map(flow.ReserveOp, self.received), *transfer, *map(flow.PushOp, self.received)]),
            *map(flow.WaitOp, self.received),
            *(op.clone() for op in self.merge.block.ops),
            *map(flow.PopOp, self.received),
        ]

    def _send(self, transfer: Sequence[Operation]) -> list[Operation]:
        moving = [*map(flow.WaitOp, self.partial), *transfer, *map(flow.PopOp, self.partial)]
        return [*map(flow.PushOp, self.partial), *self._on_mover(moving)]

    def _on_mover(self, ops: list[Operation]) -> list[Operation]:
        return on(self.nest.machine.leaf, merging_mover(self.nest), ops)

    def _member(self, rank: ExprLike) -> Peers:
        return one_member(self.nest, self.level, self.dimensions, rank)
