"""Completes families with their best blocks, by the closed-form model."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.errors import Error
from meshfold.plan.legality import check_block, check_level, check_plan
from meshfold.plan.pins import Pins
from meshfold.plan.plan import LevelPlan, MeshDimension, Move, Placement, Plan
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Count, Tiling, round_up
from meshfold.search.blocks import block_choices
from meshfold.search.cost import Cost, Model
from meshfold.search.placements import Boundary, by_banks, suited
from meshfold.search.space import Space
from meshfold.search.work import estimate_work

Estimator = Callable[[Tiling, Mapping[str, Placement | None]], Cost]
"""Prices one batch of blocks in any family that spreads the axes alike."""


def _pipelined(first: Tiling) -> Estimator:
    return Model(estimate_work(first))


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


class Ranking:
    def __init__(
        self,
        space: Space,
        pins: Pins,
        boundary: Boundary,
        model: Callable[[Tiling], Estimator] = _pipelined,
        blocks_kept: int = 3,
    ) -> None:
        self.model, self.blocks_kept = model, blocks_kept
        self.space, self.problem, self.pins, self.boundary = space, space.problem, pins, boundary
        self.refusal: Error | None = None
        self.tightest: tuple[float, Plan, dict[str, int]] | None = None
        """The fullness, family and blocks that came nearest to fitting."""
        self._judged: dict[str, Candidate | None] = {}
        self._batches: dict[object, list[Batch]] = {}

    def best(self, families: Iterable[Plan]) -> list[Candidate]:
        judged = {}
        for family in map(self.pins.impose, families):
            if (key := repr(family)) not in self._judged:
                try:
                    self._judged[key] = self._judge(family)
                except Error as error:
                    self._judged[key], self.refusal = None, self.refusal or error
            judged[key] = self._judged[key]
        return sorted((found for found in judged.values() if found), key=lambda found: found.cycles)

    def plan(self, family: Plan, blocks: Mapping[str, int]) -> Plan:
        levels = {
            name: replace(level, blocks={axis: int(size) for axis, size in level.blocks.items()})
            for name, level in self._levels(family, blocks).items()
        }
        tiling, pinned = Tiling(self.problem, levels), self.pins.impose
        tensors = {name: at or suited(tiling, name) for name, at in self._placements(family).items()}
        for name, level in levels.items():
            moves = {key: _trimmed(tiling, self.problem.accesses[key], name) for key in level.moves}
            levels[name] = replace(level, moves=moves)
        return pinned(replace(family, levels=levels, tensors=tensors))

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
            if least_fullness > 1 and (not self.tightest or least_fullness < self.tightest[0]):
                self.tightest = least_fullness, family, _sizes_at(blocks, fullness.argmin())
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
        problem, levels = self.problem, dict[str, LevelPlan]()
        inner: LevelPlan | None = None
        for name in reversed(problem.levels):
            level, sizes = family.levels[name], dict(blocks)
            for axis in problem.axes if inner else ():
                assert inner
                whole = problem.extents[axis]
                waves = round_up(inner.blocks[axis], problem.granules[axis]) * inner.spread(axis) * level.blocks[axis]
                own = np.minimum(waves, whole) if name in problem.machine.staged else whole
                sizes[axis] = self.pins.get("levels", name, "blocks", axis) or (own if np.ndim(own) else int(own))
            levels[name] = inner = replace(level, blocks=sizes)
        return {name: levels[name] for name in problem.levels}

    def _placements(self, family: Plan) -> dict[str, Placement | None]:
        spread = {axis: math.prod(level.spread(axis) for level in family.levels.values()) for axis in self.problem.axes}
        placements = self.boundary.placements(self.problem, spread)
        for tensor in placements:
            if placements[tensor] is None and (leaf := family.levels[self.problem.machine.leaf]).at:
                placements[tensor] = by_banks(self.problem, tensor, self.space.shares(self.problem.extents, leaf))
            given = {
                key: value for key in ("memory", "page", "pitch") if (value := self.pins.get("tensors", tensor, key))
            }
            if given:
                placements[tensor] = replace(placements[tensor] or family.tensors[tensor], **given)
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
    fetcher = "first" if move.share == ("separate",) else move.fetcher
    ahead, behind = move.ahead and most > 1, move.behind and most > 1
    return replace(move, depth=min(move.depth, most), ahead=ahead, behind=behind, fetcher=fetcher)
