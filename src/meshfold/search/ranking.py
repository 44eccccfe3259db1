"""Completes families with their best blocks, by the closed-form model."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.errors import Error
from meshfold.plan.legality import check_block, check_level, check_plan
from meshfold.plan.pins import Pins
from meshfold.plan.plan import LevelPlan, Move, Placement, Plan
from meshfold.plan.problem import NamedAccess
from meshfold.plan.tiling import Count, Tiling, round_up
from meshfold.search.blocks import block_choices
from meshfold.search.cost import Cost, estimate
from meshfold.search.placements import Boundary, suited
from meshfold.search.space import Space
from meshfold.search.traffic import Traffic
from meshfold.search.work import estimate_work

Estimator = Callable[[Tiling, Mapping[str, Placement | None]], Cost]
"""Prices one batch of blocks in any family that spreads the axes alike."""


def _pipelined(first: Tiling) -> Estimator:
    work, transfers = estimate_work(first), dict[object, Traffic]()
    return lambda tiling, placements: estimate(tiling, work, placements, transfers)


class Batch(NamedTuple):
    blocks: dict[str, Array]
    estimate: Estimator


@dataclass(frozen=True)
class Candidate:
    family: Plan
    choices: list[tuple[float, dict[str, int]]]
    """The model's cycles and the cores' blocks, best first."""
    even: tuple[float, dict[str, int]] | None = None
    """The best of the choices that cut every axis evenly."""

    @property
    def cycles(self) -> float:
        return self.choices[0][0]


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
        self._batches: dict[str, list[Batch]] = {}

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
        return pinned(Plan(family.kernel, levels, tensors))

    def _judge(self, family: Plan) -> Candidate | None:
        for name, level in family.levels.items():
            check_level(
                self.problem,
                name,
                replace(level, blocks={axis: self.problem.granules[axis] for axis in self.problem.axes}),
            )
        placements, choices = self._placements(family), []
        even: list[tuple[float, dict[str, int]]] = []
        for blocks, estimator in self._batches_of(family):
            cost = estimator(Tiling(self.problem, self._levels(family, blocks)), placements)
            cycles, fullness = np.broadcast_arrays(*map(np.atleast_1d, cost))
            cycles = np.where(fullness <= 1, cycles, np.inf)
            for pick in np.argsort(cycles, kind="stable")[: self.blocks_kept]:
                choices.append((float(cycles[pick]), {axis: int(sizes[pick]) for axis, sizes in blocks.items()}))
            is_ragged = sum(self.problem.extents[axis] % sizes for axis, sizes in blocks.items())
            if np.isfinite(best := (uncut := np.where(is_ragged, np.inf, cycles))[pick := uncut.argmin()]):
                even.append((float(best), {axis: int(sizes[pick]) for axis, sizes in blocks.items()}))
            if (least := float(fullness.min())) > 1 and (not self.tightest or least < self.tightest[0]):
                smallest = {axis: int(sizes[fullness.argmin()]) for axis, sizes in blocks.items()}
                self.tightest = least, family, smallest
        fitting = sorted((choice for choice in choices if math.isfinite(choice[0])), key=lambda choice: choice[0])
        check_plan(self.problem, replace(family, levels=self._levels(family, (fitting or choices)[0][1])))
        return Candidate(family, fitting, min(even, key=lambda choice: choice[0], default=None)) if fitting else None

    def _batches_of(self, family: Plan) -> list[Batch]:
        in_step = [
            Tiling(self.problem, family.levels).shares_along(a, self.problem.machine.leaf)
            for stop in self.problem.stops.values()
            for a in sorted(stop.variables)
        ]
        key = repr(in_step) + repr(
            [
                ([level.spread(a) for a in self.problem.axes], level.deal, level.blocks)
                for level in family.levels.values()
            ]
        )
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
            given = {
                key: value for key in ("memory", "page", "pitch") if (value := self.pins.get("tensors", tensor, key))
            }
            if given:
                placements[tensor] = replace(placements[tensor] or family.tensors[tensor], **given)
        return placements


def _trimmed(tiling: Tiling, access: NamedAccess, level: str) -> Move:
    """Without what can have no effect, so that plans that run alike are equal."""
    move = tiling.levels[level].moves[access.name]
    most = int(tiling.trips(tiling.residency(access, level).loops)) * len(access.sites)
    fetcher = "first" if move.share == ("separate",) else move.fetcher
    return replace(move, depth=min(move.depth, most), ahead=move.ahead and most > 1, fetcher=fetcher)
