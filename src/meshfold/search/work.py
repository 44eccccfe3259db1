"""The closed-form model of a core's computing, for a batch of candidate blocks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np
from xdsl.ir import Block, Operation

from meshfold.ir import flow
from meshfold.ir.expr import Expr, var
from meshfold.lowering import symbols
from meshfold.lowering.editing import packed_by, work_in
from meshfold.lowering.interleave_units import is_product, rows_of, runs_in
from meshfold.lowering.pipeline import symbolic_program
from meshfold.lowering.subblocks import best_subblock, capacity, given_subblock, unit_of
from meshfold.plan.tiling import Count, Loop, Tiling, ceil_div
from meshfold.simulator.interleaving import interleaved_ticks
from meshfold.simulator.pricing import Price, Pricing
from meshfold.simulator.ticks import TICKS

_UNCLIPPED = 0.2
"""The share of a step's work that does not shrink with its block, as that on a softmax's running figures."""

_PRICES: WeakKeyDictionary[Operation, Price] = WeakKeyDictionary()
"""As expressions of the blocks' sizes, so each operation of a symbolic program is priced once."""


@dataclass(frozen=True)
class Work:
    program: flow.Program
    own_buffers: list[flow.Buffer]
    """Those that no access has."""
    cycles: Count
    """The busiest core's, in all."""
    last_step: Count
    """What is left to compute once the last block has been loaded."""
    merge: Count
    """To merge in one other core's partial results."""
    in_place: frozenset[str]
    """The stores whose slot is filled throughout a loop, not just at its end."""
    by_operation: dict[flow.ComputeOp | flow.MaskOp, Count]
    """Each one's part of `cycles`."""


def passes(tiling: Tiling, loop: Loop, moves_with_it: bool) -> Count:
    """A loop's trips. A ragged last block counts as a fraction, for work that shrinks with it."""
    cut = tiling.cuts[loop]
    return cut.share / cut.block if moves_with_it else cut.trips


def passes_over(tiling: Tiling, op: flow.ComputeOp | flow.MaskOp, loops: Iterable[Loop]) -> Count:
    """How many whole blocks an operation computes within these loops."""
    axes = {extent.axis for extent in op.span.data}
    return math.prod(passes(tiling, loop, moves_with_it=loop.axis in axes) for loop in loops)


def visited_share(tiling: Tiling, axis: str, is_clipped: bool = False) -> Count:
    """The part of a loop that may end early which the busiest core runs, or waits through."""
    problem, leaf = tiling.problem, tiling.problem.machine.leaf
    if axis not in problem.worst_stops:
        return 1.0
    stop = problem.worst_stops[axis]
    ends = {other: _usual_last_lane(tiling, other) for other in stop.variables}
    # A last block runs to its own end, which lies past the stop unless the blocks line up.
    overshoot = (tiling.block(axis, leaf) - _common_step(tiling, axis)) / 2 * (_UNCLIPPED if is_clipped else 1)
    return np.clip((stop.evaluate(ends) + overshoot) / problem.extents[axis], 1e-6, 1)


def _usual_last_lane(tiling: Tiling, axis: str) -> Count:
    """Of the blocks along an axis that the core with the latest ones takes, on average."""
    leaf = tiling.problem.machine.leaf
    extent, block = tiling.problem.extents[axis], tiling.block(axis, leaf)
    if Loop(axis, leaf) not in tiling.cuts:
        return extent - 1
    level, cut = tiling.levels[leaf], tiling.cuts[Loop(axis, leaf)]
    lead = (level.spread(axis) - 1) * block
    if tiling.is_blocked(axis, level):
        middle = extent - cut.share / 2
    elif level.deal == "snake" and not tiling.shares_along(axis, leaf):  # Each pair of waves cancels the lead.
        middle = (extent + lead * (cut.trips % 2) / cut.trips) / 2
    else:
        middle = (extent + lead) / 2
    return np.minimum(middle + block / 2, extent).astype(np.int64) - 1


def _common_step(tiling: Tiling, axis: str) -> Count:
    """What the blocks of a loop, and of the axes that set its end, are all multiples of."""
    axes = axis, *sorted(tiling.problem.worst_stops[axis].variables)
    return reduce(np.gcd, (tiling.block(each, tiling.problem.machine.leaf) for each in axes))


def _masked_steps(tiling: Tiling, axis: str) -> Count:
    """How many blocks of a loop the edge of a mask crosses, for each block of the axes outside it."""
    stop, leaf = tiling.problem.worst_stops.get(axis), tiling.problem.machine.leaf
    if stop is None or not stop.is_affine:
        return 1.5  # One block, or two if the edge falls between them.
    rise = sum(abs(stop.coefficient(other)) * tiling.block(other, leaf) for other in sorted(stop.variables))
    return 1 + (rise - _common_step(tiling, axis)) / tiling.block(axis, leaf)


def program_for(tiling: Tiling) -> flow.Program:
    """The symbolic program of a batch, whose blocks all agree on which loops take a single step."""
    problem = tiling.problem
    single = [axis for axis in problem.loop_axes if np.all(tiling.is_single_step(axis))]
    return symbolic_program(problem, single, tiling.split_axes())


def estimate_work(tiling: Tiling) -> Work:
    return _Estimator(tiling, program_for(tiling)).work()


class _Estimator:
    def __init__(self, tiling: Tiling, program: flow.Program) -> None:
        self.tiling, self.program, self.problem = tiling, program, tiling.problem
        self.buffers, self.leaf = program.buffers, tiling.problem.machine.leaf
        self.pricing = Pricing(self.problem.machine, self.problem.options, self.buffers, is_symbolic=True)
        self.values = {symbols.size(axis): tiling.block(axis, self.leaf) for axis in self.problem.extents}
        self.values |= {symbols.step(axis): 1 for axis in self.problem.axes}
        self.values["datapaths"] = tiling.levels[self.leaf].datapaths
        self.cycles: Count = 0.0
        self.last_step: Count = 0.0
        self.merge: Count = 0.0
        self.in_place: set[str] = set()
        self.spent: dict[flow.ComputeOp | flow.MaskOp, Count] = {}
        self.packing: dict[str, Count] = {}
        """The buffers that the packer may still be writing, and for how long."""

    def work(self) -> Work:
        self._visit(self.program.block, (), 1.0)
        own = [buffer for name, buffer in self.buffers.items() if name not in self.problem.accesses]
        return Work(self.program, own, self.cycles, self.last_step, self.merge, frozenset(self.in_place), self.spent)

    def _visit(self, block: Block, loops: tuple[str, ...], share: Count) -> None:
        """The block lies within the `loops`, and runs at a `share` of their steps."""
        tiling = self.tiling
        for op in block.ops:
            if isinstance(op, flow.ForOp):
                axis = op.variable.data
                self._visit(op.block, (*loops, axis), share * visited_share(tiling, axis, axis in self.problem.clipped))
            elif isinstance(op, flow.IfOp):
                masked = _masked_steps(tiling, loops[-1] if loops else "")
                steps = tiling.trips(tiling.steps(loops[-1:]))
                self._visit(op.block, loops, np.minimum(share, masked / steps))
            elif isinstance(op, flow.MergeOp):
                self.merge += sum(self._price(each) for each in op.walk() if isinstance(each, flow.ComputeOp))
            elif isinstance(op, flow.PadOp):
                self._pad(op, loops, share)
            elif isinstance(op, flow.OverlapOp):
                self._add(op.groups[1], self._overlap(op), loops, share)
            elif isinstance(op, flow.ComputeOp | flow.MaskOp):
                self._add(op, self._price(op), loops, share)
        if self.problem.machine.interleaves_units:
            for groups in runs_in(block, self.program):
                self._interleave(groups)

    def _add(self, op: flow.ComputeOp | flow.MaskOp, price: Count, loops: tuple[str, ...], share: Count) -> None:
        tiling = self.tiling
        self.spent[op] = price * share * passes_over(tiling, op, [*tiling.waves(), *tiling.steps(loops)])
        self.cycles = self.cycles + self.spent[op]
        self.last_step = self.last_step + price
        written = op.pack.slot.data if isinstance(op, flow.ComputeOp) else op.slot.data
        store = self.problem.accesses.get(written.buffer)
        if store and len(loops) > len(store.loops):
            self.in_place.add(written.buffer)

    def _interleave(self, groups: list[flow.ComputeOp]) -> None:
        """Takes off what `interleave-units` will hide under the products."""
        heights = [self._subblock(group)["height"] for group in groups if is_product(group)]
        rows = self.problem.machine.matrix.shape[0] * reduce(np.maximum, heights)
        slices = ceil_div(self.tiling.block(rows_of(groups[0], self.program), self.leaf), rows)
        prices = []
        for group in groups:
            price, values = _PRICES[group], self.values | self._subblock(group)
            ticks, streaming = Expr.evaluate_all((price.ticks, price.streaming), values)
            prices.append(price._replace(ticks=ticks, streaming=streaming))
        apart: Count = sum(price.ticks for price in prices)
        together = interleaved_ticks(prices, slices, self.pricing.setup_ticks, np.maximum)
        self.cycles = self.cycles - sum(self.spent[group] for group in groups) * (1 - together / np.maximum(apart, 1))

    def _pad(self, op: flow.PadOp, loops: tuple[str, ...], share: Count) -> None:
        """Only the last block along the axis is ragged."""
        around = [loop for loop in (*self.tiling.waves(), *self.tiling.steps(loops)) if loop.axis != op.axis.data]
        self.cycles = self.cycles + self._price(op) * share * self.tiling.trips(around)

    def _price(self, op: flow.ComputeOp | flow.MaskOp | flow.PadOp) -> Count:
        values = self.values | ({symbols.size(op.axis.data): 1} if isinstance(op, flow.PadOp) else {})
        if isinstance(op, flow.ComputeOp):
            values = values | self._subblock(op)
        if op not in _PRICES:
            _PRICES[op] = self.pricing.price(op, (var("height"), var("width")), var("datapaths"))
        price = _PRICES[op]
        ticks, packing, tail = Expr.evaluate_all((price.ticks, price.packing, price.tail), values)
        return np.maximum(ticks, packing) / TICKS + self._pauses(op, tail / TICKS)

    def _overlap(self, op: flow.OverlapOp) -> Count:
        leader, follower = op.groups
        subblock = self._subblock(follower)
        shape = self.tiling.shape(self.buffers[packed_by(leader)].layout, self.leaf)
        columns = shape[-1] // self.problem.machine.tile[1]
        subblock["leading width"] = np.minimum(columns, capacity(leader, self.problem) // subblock["height"])
        if op not in _PRICES:
            prices = self.pricing.price_overlap(op, var("height"), (var("leading width"), var("width")))
            _PRICES[op] = prices[1]._replace(ticks=prices[0].ticks + prices[1].ticks)
        ticks, tail = Expr.evaluate_all((_PRICES[op].ticks, _PRICES[op].tail), self.values | subblock)
        pauses = self._pauses(leader, 0.0)
        self.packing = {packed_by(follower): tail / TICKS}
        return ticks / TICKS + pauses

    def _subblock(self, op: flow.ComputeOp) -> dict[str, Count]:
        shape = self.tiling.shape(self.buffers[op.pack.slot.data.buffer].layout, self.leaf)
        rows, columns = np.broadcast_arrays(*map(ceil_div, shape[-2:], unit_of(op, self.problem.machine)))
        # Many candidates have the same shape. Both sides go in one integer, which NumPy sorts quickly.
        distinct, which = np.unique(rows << 32 | columns, return_inverse=True)
        room, given = capacity(op, self.problem), given_subblock(op, self.tiling)
        best = np.array([given or best_subblock(*divmod(pair, 1 << 32), room) for pair in distinct.tolist()])[which]
        return {"height": best[..., 0], "width": best[..., 1]}

    def _pauses(self, op: flow.ComputeOp | flow.MaskOp | flow.PadOp, tail: Count) -> Count:
        """For the settings and the fence that later passes will put before it, unless it is alone in its loop."""
        scope, datapath = op.parent_op(), self.problem.machine.core.datapath
        assert isinstance(scope, flow.Scope)
        if not self.problem.machine.has_packer or len(list(work_in(scope))) == 1:
            return 0.0
        pauses = datapath.setting_cycles + datapath.format_cycles
        read = op.sources if isinstance(op, flow.ComputeOp) else [packed_by(op)]
        if not self.packing.keys().isdisjoint(read):
            pauses = pauses + datapath.fence_cycles + next(reversed(self.packing.values()))
            self.packing.clear()
        self.packing[packed_by(op)] = tail
        return pauses
