"""The sizes and trip counts that follow from a Plan's blocks and folds.

Blocks may be NumPy arrays, a candidate to an element, so that the search and the lowering agree.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from meshfold.errors import Error, unknown
from meshfold.ir import tile
from meshfold.ir.access import UNIT
from meshfold.plan.grid import Dimensions, Grid, Stage
from meshfold.plan.plan import LevelPlan
from meshfold.plan.problem import NamedAccess, Problem

Count = Any
"""An integer, or an array of them."""


class Loop(NamedTuple):
    """The loop over one level's blocks of one axis."""

    axis: str
    level: str

    def __str__(self) -> str:
        return f"{self.axis}.{self.level}"


class Cut(NamedTuple):
    """How one level divides one axis of the enclosing level's block."""

    share: Count
    """The elements that fall to one instance."""
    block: Count
    trips: Count


class Residency(NamedTuple):
    """An access's loops, from the point of view of one level's memory."""

    loops: list[Loop]
    """All that enclose the access, outermost first."""
    moving: list[Loop]
    """Those whose every step needs another block."""
    held: list[Loop]
    """Those across which the blocks stay."""


def ceil_div(value: Count, divisor: Count) -> Count:
    return -(-value // divisor)


def round_up(value: Count, multiple: Count) -> Count:
    return ceil_div(value, multiple) * multiple


def _least(a: Count, b: Count) -> Count:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else np.minimum(a, b)


def share_of(whole: Count, ways: int, granule: int) -> Count:
    """What falls to each of so many instances, in whole granules. The last may get less."""
    return _least(round_up(ceil_div(whole, ways), granule), whole)


class Tiling:
    def __init__(self, problem: Problem, levels: Mapping[str, LevelPlan]) -> None:
        self.problem = problem
        self.levels = {name: levels[name] for name in problem.levels}
        self.grids = {name: Grid.of(name, level) for name, level in self.levels.items()}
        self.cuts: dict[Loop, Cut] = {}
        for axis in problem.axes:
            whole = problem.extents[axis]
            for name in problem.levels:
                self.cuts[Loop(axis, name)] = cut = self._cut(axis, levels[name], whole)
                whole = cut.block

    def _cut(self, axis: str, level: LevelPlan, whole: Count) -> Cut:
        spread = level.spread(axis)
        share = share_of(whole, spread, self.problem.granules[axis])
        block = _least(level.blocks[axis], share)
        if self.is_blocked(axis, level):
            return Cut(share, block, ceil_div(share, block))
        trips = ceil_div(whole, block * spread)
        return Cut(trips * block, block, trips)

    def is_blocked(self, axis: str, level: LevelPlan) -> bool:
        """Whether each instance takes one contiguous share of the axis."""
        return level.deal == "blocked" or level.spread(axis) == 1 or axis not in self.problem.kernel.grid

    def block(self, axis: str, level: str) -> Count:
        cut = self.cuts.get(Loop(axis, level))
        return cut.block if cut else self.problem.extents[axis]

    def trips(self, loops: list[Loop]) -> Count:
        return math.prod(self.cuts[loop].trips for loop in loops)

    def shape(self, layout: tuple[str, ...], level: str) -> tuple[Count, ...]:
        """A buffer's dimensions: the level's block, padded to whole tiles."""
        *leading, rows, columns = (1 if axis == UNIT else self.block(axis, level) for axis in layout)
        height, width = self.problem.machine.tile
        return (*leading, round_up(rows, height), round_up(columns, width))

    def waves(self) -> list[Loop]:
        return [Loop(axis, name) for name in self.problem.levels for axis in self.levels[name].order]

    def steps(self, axes: tuple[str, ...]) -> list[Loop]:
        return [Loop(axis, name) for axis in axes for name in self.problem.levels]

    def residency(self, access: NamedAccess, level: str) -> Residency:
        loops = [*self.waves(), *self.steps(access.loops)]
        if access.is_ordered:
            self._check_order(access, level)
        if access.is_pooled:
            self._check_pool(access, level)
        if access.stays_in_place:
            return Residency(loops, loops, [])
        outward = self.levels_down_to(level)
        moving = [loop for loop in loops if loop.axis in access.access.axes and loop.level in outward]
        return Residency(loops, moving, self._held(access, level, loops))

    def levels_down_to(self, level: str) -> tuple[str, ...]:
        return self.problem.levels[: self.problem.levels.index(level) + 1]

    def _held(self, access: NamedAccess, level: str, loops: list[Loop]) -> list[Loop]:
        """The loop that the access's `hold` names, and those within it. A bare axis means the level's own loop."""
        hold = self.levels[level].moves[access.name].hold
        if not hold:
            return []
        names = [str(loop) for loop in loops]
        name = hold if "." in hold else f"{hold}.{level}"
        if name not in names:
            raise unknown("loop", hold, dict.fromkeys(loop.axis for loop in loops), f"{level}.moves.{access.name}.hold")
        start = names.index(name)
        if len(access.sites) > 1:
            start = min(start, len(self.waves()))  # A later loop can only reuse the whole of an earlier one.
        return loops[start:]

    def _check_order(self, access: NamedAccess, level: str) -> None:
        """A mover finishes each transfer before the next. Where signals are ordered, several movers take turns."""
        tensor, moves, machine = access.access.tensor, self.levels[level].moves, self.problem.machine
        movers = {moves[other.name].mover for other in self.problem.accesses_of(tensor)}
        if len(machine.staged) > 1 and not machine.is_native:
            raise tile.refuse(
                access.sites[0],
                f"{tensor} is stored to and then touched again, which {machine.name}'s memories in between cannot "
                "keep in order. Use a second tensor, or a second kernel.",
            )
        is_in_turn = len(movers) == 1 or machine.header.signals == "ordered"
        if not is_in_turn or moves[access.name].hold or moves[access.name].ahead or self.stages(access, level):
            raise Error(
                f"{level}.moves.{access.name}: {tensor} is stored to and then touched again, so all its accesses "
                "need one mover, and none can be held, shared or read ahead."
            )

    def _check_pool(self, access: NamedAccess, level: str) -> None:
        move = self.levels[level].moves[access.name]
        if move.hold or move.ahead or self.stages(access, level):
            raise Error(
                f"{level}.moves.{access.name}: for want of buffers, {len(access.sites)} loads of "
                f"{access.access.tensor} take turns in this queue, so it cannot be held, shared or read ahead."
            )

    def stages(self, access: NamedAccess, level: str) -> list[Stage]:
        move = self.levels[level].moves[access.name]
        if access.is_store:
            return []
        machine = self.problem.machine
        network = machine.network(level, machine.network_index(level, move.mover))
        return self.grids[level].stages(access.access.axes, move.share, network.multicast)

    def turn_takers(self, access: NamedAccess, level: str) -> Dimensions:
        """The fold's dimensions along which cores may combine with the same elements, and have no atomics for it."""
        problem = self.problem
        if not access.access.combine or not problem.transfers.are_walked:
            return ()
        apart = set(self.split_axes())
        if len(problem.accesses_of(access.access.tensor)) == 1:
            apart.update(access.access.separating(problem.extents))
        return tuple(d for d, (axis, size) in enumerate(self.levels[level].fold) if size > 1 and axis not in apart)

    def shares_along(self, axis: str, level: str) -> bool:
        """Whether instances that differ along `axis` pass blocks or turns to each other, and so keep in step."""
        accesses = [self.problem.accesses[name] for name in self.levels[level].moves]
        groups = [stage.dimensions for access in accesses for stage in self.stages(access, level)]
        groups += [self.turn_takers(access, level) for access in accesses]
        return any(dimension in group for group in groups for dimension in self.grids[level].dimensions_of(axis))

    def slots_held(self, residency: Residency) -> Count:
        return self.trips([loop for loop in residency.held if loop in residency.moving])

    def split_axes(self) -> list[str]:
        folded = {dimension.axis for level in self.levels.values() for dimension in level.fold if dimension.size > 1}
        return [axis for axis in self.problem.axes if axis in folded and axis not in self.problem.kernel.grid]

    def is_single_step(self, axis: str) -> Count:
        """Whether each core runs the loop over `axis` exactly once, so that it needs no loop."""
        may_be_empty = axis in self.problem.stops or (axis in self.problem.lengths and axis in self.split_axes())
        return (self.trips(self.steps((axis,))) == 1) & (not may_be_empty)
