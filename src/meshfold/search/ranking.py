"""Completes families with their best blocks, by the closed-form model."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.errors import Error, Infeasible
from meshfold.lowering.pipeline import lower
from meshfold.plan.legality import check_block, check_level, check_placement, check_plan
from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Placement, Plan
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Count, Tiling, round_up
from meshfold.search.blocks import block_choices
from meshfold.search.cost import Cost, Model
from meshfold.search.paging import suited
from meshfold.search.placements import Boundary, by_banks
from meshfold.search.space import Space

_LEAST_GAIN = 0.998
"""A climb ends at gains that are well within the model's own error."""

Estimator = Callable[[Tiling, Mapping[str, Placement | None]], Cost]
"""Prices one batch of blocks in any family that spreads the axes alike."""

Steps = Callable[[Plan], Iterable[Plan]]
"""The families that a climb may go to from one."""


class Batch(NamedTuple):
    blocks: dict[str, Array]
    estimate: Estimator


class Blocks(NamedTuple):
    cycles: float
    """By the model."""
    sizes: dict[str, int]
    """Of the cores' blocks."""


@dataclass(frozen=True)
class Candidate:
    family: Plan
    choices: list[Blocks]
    """Best first."""
    even: Blocks | None = None
    """The best of the choices that cut every axis evenly."""

    @property
    def cycles(self) -> float:
        return self.choices[0].cycles


class _NearMiss(NamedTuple):
    fullness: float
    family: Plan
    sizes: dict[str, int]


class Ranking:
    def __init__(
        self, space: Space, boundary: Boundary, model: Callable[[Tiling], Estimator] = Model, blocks_kept: int = 3
    ) -> None:
        self.space, self.problem, self.pins, self.boundary = space, space.problem, space.pins, boundary
        self.model, self.blocks_kept = model, blocks_kept
        self._refusal: Error | None = None
        """Of the first family that was not legal."""
        self._tightest: _NearMiss | None = None
        """Of all that did not fit, what came nearest."""
        self._judged: dict[str, Candidate | None] = {}
        self._batches: dict[object, list[Batch]] = {}

    def best(self, families: Iterable[Plan]) -> list[Candidate]:
        """Those that are legal and fit, with the pins imposed, best first."""
        judged = {}
        for family in map(self.pins.impose, families):
            key = repr(family)
            if key not in self._judged:
                try:
                    self._judged[key] = self._judge(family)
                except Error as error:
                    self._judged[key] = None
                    self._refusal = self._refusal or error
            judged[key] = self._judged[key]
        return sorted(filter(None, judged.values()), key=lambda candidate: candidate.cycles)

    def climb(self, start: Candidate, steps: Steps) -> Candidate:
        """Takes the best step, for as long as one gains."""
        best = start
        while True:
            rivals = self.best(steps(best.family))
            if not rivals or rivals[0].cycles >= best.cycles * _LEAST_GAIN:
                return best
            best = rivals[0]

    def why_none(self) -> Error:
        """The refusal to give if no family has been of use. The lowering says best what does not fit."""
        problem = self.problem
        if self._tightest:
            try:
                lower(problem, self.plan(self._tightest.family, self._tightest.sizes))
            except Infeasible as error:
                return Infeasible(f"no plan fits. Even with the smallest blocks allowed, {error}")
        return self._refusal or Infeasible(f"no plan of {problem.kernel.title.data} fits {problem.machine.name}.")

    def plan(self, family: Plan, blocks: Mapping[str, int]) -> Plan:
        levels = {
            name: replace(level, blocks={axis: int(size) for axis, size in level.blocks.items()})
            for name, level in self._levels(family, blocks).items()
        }
        tiling = Tiling(self.problem, levels)
        tensors = {name: at or suited(tiling, name) for name, at in self._placements(family).items()}
        for name, level in levels.items():
            moves = {key: _trimmed(tiling, self.problem.accesses[key], name) for key in level.moves}
            levels[name] = replace(level, moves=moves)
        return self.pins.impose(replace(family, levels=levels, tensors=tensors))

    def costs(
        self, family: Plan, placements: Mapping[str, Placement | None]
    ) -> Iterator[tuple[dict[str, Array], Cost]]:
        """Each batch of the family's blocks. Raises Error if the family is not legal."""
        smallest_blocks = {axis: self.problem.granules[axis] for axis in self.problem.axes}
        for name, level in family.levels.items():
            check_level(self.problem, name, replace(level, blocks=smallest_blocks))
        for blocks, estimator in self._batches_of(family):
            cost = estimator(Tiling(self.problem, self._levels(family, blocks)), placements)
            yield blocks, Cost(*np.broadcast_arrays(*map(np.atleast_1d, cost)))

    def _judge(self, family: Plan) -> Candidate | None:
        choices: list[Blocks] = []
        even_choices: list[Blocks] = []
        for blocks, (cycles, fullness, _) in self.costs(family, self._placements(family)):
            cycles = np.where(fullness <= 1, cycles, np.inf)
            fastest = np.argsort(cycles, kind="stable")[: self.blocks_kept]
            choices += [Blocks(float(cycles[pick]), _sizes_at(blocks, pick)) for pick in fastest]

            is_ragged = sum(self.problem.extents[axis] % sizes for axis, sizes in blocks.items())
            even_cycles = np.where(is_ragged, np.inf, cycles)
            best_even = even_cycles.argmin()
            if np.isfinite(even_cycles[best_even]):
                even_choices.append(Blocks(float(even_cycles[best_even]), _sizes_at(blocks, best_even)))

            least_fullness = float(fullness.min())
            if least_fullness > 1 and (not self._tightest or least_fullness < self._tightest.fullness):
                self._tightest = _NearMiss(least_fullness, family, _sizes_at(blocks, fullness.argmin()))
        fitting = sorted((each for each in choices if math.isfinite(each.cycles)), key=lambda each: each.cycles)
        check_plan(self.problem, replace(family, levels=self._levels(family, (fitting or choices)[0].sizes)))
        if not fitting:
            return None
        return Candidate(family, fitting, min(even_choices, key=lambda each: each.cycles, default=None))

    def _batches_of(self, family: Plan) -> list[Batch]:
        """Families that differ only in how their data travels have the same blocks, and the same computing."""
        tiling = Tiling(self.problem, family.levels)
        uneven_axes = [axis for stop in self.problem.stops.values() for axis in sorted(stop.variables)]
        in_step = [tiling.shares_along(axis, self.problem.machine.leaf) for axis in uneven_axes]
        key = repr((in_step, [_without_routing(level) for level in family.levels.values()]))
        if key not in self._batches:
            shares = self.problem.extents
            for name, level in family.levels.items():
                shares = self.space.shares(shares, level)
                for axis in self.problem.axes:
                    if pinned := self.pins.get("levels", name, "blocks", axis):
                        check_block(self.problem, name, axis, pinned)
            self._batches[key] = [
                Batch(blocks, self.model(Tiling(self.problem, self._levels(family, blocks))))
                for blocks in block_choices(self.problem, shares, self.pins)
            ]
        return self._batches[key]

    def _levels(self, family: Plan, blocks: Mapping[str, Count]) -> dict[str, LevelPlan]:
        """From the cores outward, each level's block is so many waves of the level within."""
        problem, leaf = self.problem, self.problem.machine.leaf
        levels = {leaf: replace(family.levels[leaf], blocks=dict(blocks))}
        for inner, name in pairwise(reversed(problem.levels)):
            sizes = {axis: self._outer_block(family, name, levels[inner], axis) for axis in problem.axes}
            levels[name] = replace(family.levels[name], blocks=sizes)
        return {name: levels[name] for name in problem.levels}

    def _outer_block(self, family: Plan, level: str, inner: LevelPlan, axis: str) -> Count:
        """A level with no memory for blocks to pass through takes its share whole."""
        problem = self.problem
        if pinned := self.pins.get("levels", level, "blocks", axis):
            return pinned
        if level not in problem.machine.staged:
            return problem.extents[axis]
        wave = round_up(inner.blocks[axis], problem.granules[axis]) * inner.spread(axis)
        size = np.minimum(wave * family.levels[level].blocks[axis], problem.extents[axis])
        return size if np.ndim(size) else int(size)

    def _placements(self, family: Plan) -> dict[str, Placement | None]:
        problem, leaf = self.problem, family.levels[self.problem.machine.leaf]
        spread = {axis: math.prod(level.spread(axis) for level in family.levels.values()) for axis in problem.axes}
        placements = self.boundary.placements(problem, spread)
        for tensor, placement in placements.items():
            if placement is None and leaf.at:
                placement = by_banks(problem, tensor, self.space.shares(problem.extents, leaf))
            if tensor in self.pins.placements:
                placement = self.pins.placed(tensor, placement)
                check_placement(problem, tensor, placement)
            placements[tensor] = placement
        return placements


def _sizes_at(blocks: Mapping[str, Array], pick: Count) -> dict[str, int]:
    return {axis: int(sizes[pick]) for axis, sizes in blocks.items()}


def _without_routing(level: LevelPlan) -> LevelPlan:
    """It names the decisions that do not matter, so one that is forgotten here costs time, never a stale price."""
    spread = sorted({MeshDimension(each.axis, level.spread(each.axis)) for each in level.fold if each.size > 1})
    return replace(
        level,
        fold=tuple(spread),
        order=(),
        along="x",
        width=1,
        combine="tree",
        swap_from=None,
        registers=None,
        at=(),
        moves={},
    )


def _trimmed(tiling: Tiling, access: NamedAccess, level: str) -> Move:
    """Without what can have no effect, so that plans that run alike are equal."""
    move = tiling.levels[level].moves[access.name]
    most = int(tiling.trips(tiling.residency(access, level).loops)) * len(access.sites)
    fetcher = move.fetcher if move.is_shared else "first"
    ahead, behind = move.ahead and most > 1, move.behind and most > 1
    return replace(move, depth=min(move.depth, most), ahead=ahead, behind=behind, fetcher=fetcher)
