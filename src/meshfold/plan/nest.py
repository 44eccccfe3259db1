"""A Plan's loops and blocks as expressions of loop counters and of an instance's position."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from meshfold.ir.expr import Expr, ExprLike, all_of, ceil_div, expr, maximum, minimum, select, var
from meshfold.ir.flow import Extent, Span
from meshfold.ir.ranges import greatest, simplify
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Cut, Loop, Tiling
from meshfold.support.forking import cached_property


class Nest(Tiling):
    def __init__(self, problem: Problem, plan: Plan) -> None:
        super().__init__(problem, plan.levels)
        self.plan, self.machine = plan, problem.machine
        self.ranges = {str(loop): cut.trips for loop, cut in self.cuts.items()}
        for grid in self.grids.values():
            self.ranges |= grid.extents
        self.extent = cache(self._extent)

    def simplify(self, value: ExprLike) -> Expr:
        return simplify(expr(value), self.ranges)

    def counter(self, loop: Loop) -> Expr:
        return self.simplify(var(str(loop)))

    def rank(self, axis: str, level: str) -> Expr:
        """Which of the instances that an axis is spread over this one is."""
        grid = self.grids[level]
        return self.simplify(grid.rank(grid.own, grid.dimensions_of(axis)))

    def span(self, axes: Iterable[str], level: str) -> Span:
        return tuple(self.extent(axis, level) for axis in axes)

    def _extent(self, axis: str, level: str, ranks: Mapping[str, int] | None = None) -> Extent:
        """The current block of a level, for this instance or for those with the given `ranks`."""
        if Loop(axis, level) not in self.cuts:
            return Extent(axis, expr(0), self._length(axis))
        outer = self._extent(axis, self.machine.parent(level), ranks)
        plan, step = self.levels[level], self.counter(Loop(axis, level))
        share, block, _ = self._cut_in_call(Loop(axis, level))
        spread = plan.spread(axis)
        rank = expr(ranks[level]) if ranks and level in ranks else self.rank(axis, level)
        if self.is_blocked(axis, plan):
            most = self.block(axis, level)
            offset, size = rank * share + step * most, self.simplify(minimum(most, share - step * most))
        else:
            if plan.deal == "snake":
                rank = select((step % 2).equals(0), rank, spread - 1 - rank)
            offset, size = (step * spread + rank) * block, block
        all_shares_fit = outer.size.is_const and share.is_const and spread * share.const <= outer.size.const
        if not all_shares_fit:  # The outer block may end within this one, or before it.
            takes_it_all = share == outer.size and rank == expr(0)
            size = maximum(size if takes_it_all else minimum(size, outer.size - offset), 0)
        return Extent(axis, self.simplify(outer.origin + offset), self.simplify(size))

    def _length(self, axis: str) -> Expr:
        return self.problem.lengths.get(axis, expr(self.problem.extents[axis]))

    def _cut_in_call(self, loop: Loop) -> Cut:
        """As expressions. A shorter length is shared out afresh, so that it keeps as many instances busy."""
        axis, level = loop
        longest, plan = self.cuts[loop], self.levels[level]
        if axis not in self.problem.lengths:
            return Cut(*map(expr, longest))
        outer = Loop(axis, self.machine.parent(level))
        spread, granule = plan.spread(axis), self.problem.granules[axis]
        whole = self._cut_in_call(outer).block if outer in self.cuts else self._length(axis)
        share = whole if spread == 1 else ceil_div(whole, spread * granule) * granule
        block = self.simplify(minimum(longest.block, share))
        if self.is_blocked(axis, plan):
            share = self.simplify(minimum(share, longest.share))
            return Cut(share, block, self.simplify(ceil_div(share, longest.block)))
        return Cut(share, block, self.simplify(ceil_div(whole, longest.block * spread)))

    def trips_in_call(self, loop: Loop) -> Expr:
        """A queue that holds a block for each step is filled and emptied whole, so such a loop takes them all."""
        if loop.axis in self.problem.lengths and loop not in self._held_steps:
            trips: Expr = self._cut_in_call(loop).trips
            return trips
        return expr(self.cuts[loop].trips)

    @cached_property
    def _held_steps(self) -> set[Loop]:
        accesses, levels = self.problem.accesses.values(), self.machine.staged
        residencies = (self.residency(access, level) for access in accesses for level in levels)
        return {loop for each in residencies for loop in each.held if loop in each.moving}

    def is_active(self, level: str) -> Expr:
        """Whether this instance, and each that it lies within, is one that the folds use."""
        outward = self.levels_down_to(level)
        tests = []
        for grid in map(self.grids.__getitem__, outward):
            tests += [var(name) < extent for name, extent in grid.extents.items()]
            tests.append(self.simplify(grid.own < grid.used))
        arrays = {
            f"{name}.{side}": extent
            for name in outward
            for side, extent in zip("xy", self.machine.array(name).shape, strict=True)
        }
        return simplify(all_of(tests), arrays)

    def is_root(self, level: str, within: Collection[str] = ()) -> Expr:
        """Whether this instance, or one within it, ends up with the merged result of a split loop.

        `within` are the axes of the loops around the place that asks. There, each instance has work of its own.
        """
        outward = self.levels_down_to(level)
        merged = (axis for axis in self.split_axes() if axis not in within)
        return all_of(self.rank(axis, name).equals(0) for axis in merged for name in outward)

    def own_stop(self, stop: Expr, ranks: Mapping[str, Mapping[str, int]] | None = None) -> Expr | None:
        """The greatest value of a loop's `stop` in this core's block, or in that of the core with these `ranks`."""
        leaf, box = self.machine.leaf, {}
        for axis in sorted(stop.variables):
            _, origin, size = self._extent(axis, leaf, (ranks or {}).get(axis))
            block = self.block(axis, leaf)
            if block == 1:
                stop = stop.substitute({axis: origin})
            else:
                box[axis] = (origin, origin + (block if ranks else size) - 1)
        return greatest(stop, box)

    def computed(self, axis: str) -> Extent:
        """The part of a core's current block that it computes."""
        whole: Extent = self.extent(axis, self.machine.leaf)
        stop = self.own_stop(self.problem.stops[axis]) if axis in self.problem.clipped else None
        if stop is None:
            return whole
        granule = self.problem.granules[axis]
        needed = maximum(ceil_div(stop - whole.origin, granule), 0) * granule
        return whole._replace(size=self.simplify(minimum(whole.size, needed)))

    def has_work(self, axis: str, stop: Expr) -> Expr:
        """Whether a core's current block of a loop is one that it must compute."""
        _, origin, size = self.extent(axis, self.machine.leaf)
        if axis not in self.problem.stops:
            return self.simplify(size > 0)
        own_stop = self.own_stop(stop)
        assert own_stop is not None
        return self.simplify(size > 0) & self.simplify(origin < own_stop)

    def count(self, loop: Loop, stop: Expr) -> Expr:
        """A loop's trips. Instances that exchange blocks must agree on them, so all run the longest."""
        cut, trips = self.cuts[loop], self.trips_in_call(loop)
        coupled = [
            (axis, level)
            for axis in sorted(stop.variables)
            for level in self.problem.levels
            if self.levels[level].spread(axis) > 1 and self._exchanges_along(axis, level)
        ]
        # A stop that is linear in those axes is greatest for the first or the last instance along each.
        is_straight = all(axis not in (stop - var(axis) * stop.coefficient(axis)).variables for axis, _ in coupled)
        if loop.axis not in self.problem.stops or not is_straight:
            return trips
        stops = []
        for ends in itertools.product(*((0, self.levels[level].spread(axis) - 1) for axis, level in coupled)):
            ranks: dict[str, dict[str, int]] = {}
            for (axis, level), end in zip(coupled, ends, strict=True):
                ranks.setdefault(axis, {})[level] = end
            stops.append(self.own_stop(stop, ranks))
        if any(each is None for each in stops):
            return trips
        remaining = maximum(*(each for each in stops if each is not None))
        remaining -= self.extent(loop.axis, self.machine.parent(loop.level)).origin
        return self.simplify(maximum(minimum(ceil_div(remaining, cut.block), trips), 0))

    def _exchanges_along(self, axis: str, level: str) -> bool:
        return self.machine.depth(level) > self.machine.depth(self.machine.staged[0]) or self.shares_along(axis, level)
