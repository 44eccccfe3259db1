"""The steps of a climb: the families that differ from one in a single decision, or in a few that belong together."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from meshfold.lowering.write_behind import is_written_behind
from meshfold.plan.grid import Grid
from meshfold.plan.pins import changed
from meshfold.plan.plan import Combine, Deal, Fetcher, LevelPlan, MeshDimension, Mode, Move, Plan
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Tiling
from meshfold.search.space import Space

_OTHER_LAYS = 3
"""Lays come best first, and those after the first few multicast less."""
_ALL_WAVES = 1 << 20
"""As an outer level's block, more waves than any inner level has."""
_GROWTHS = 2, 8, _ALL_WAVES
"""Of an outer level's block, in one step."""
_FETCHERS: tuple[Fetcher, ...] = ("first", "diagonal", "antidiagonal", "turn", "last")


class Hold(NamedTuple):
    order: tuple[str, ...]
    """Of the waves, with those that find the blocks held innermost."""
    loop: str


class Neighbourhood:
    def __init__(self, space: Space) -> None:
        self.space, self.problem, self.machine = space, space.problem, space.machine

    def all_steps(self, family: Plan) -> Iterator[Plan]:
        yield from self.large_steps(family)
        yield from self._routings(family)
        for name, level in family.levels.items():
            for key, move in self._decided(level).items():
                yield self._moved(family, name, key, depth=move.depth + 1)
                if move.depth > 1:
                    yield self._moved(family, name, key, depth=move.depth - 1)
            yield from reorderings(self.problem, family, name)
            if name in self.machine.staged[:-1]:
                for axis, factor in itertools.product(self.problem.axes, _GROWTHS):
                    waves = min(level.blocks[axis] * factor, _ALL_WAVES)
                    yield changed(family, ("levels", name, "blocks", axis), waves)

    def large_steps(self, family: Plan) -> Iterator[Plan]:
        """Families that buffer, deal or route in bulk otherwise: the choices that most change which fold is best."""
        for name in reversed(self.machine.staged):
            level = family.levels[name]
            deals = get_args(Deal) if self.problem.stops else ("blocked", "cyclic")
            yield from _others(family, name, "deal", deals)
            if name == self.machine.staged[0]:
                yield from self._read_aheads(family, name)
                yield self._shared_alike(family, name, "separate")
                yield from _others(family, name, "swap_from", self._swaps(name, level))
            for key, move in self._decided(level).items():
                access = self.problem.accesses[key]
                if access.is_store:
                    yield self._moved(family, name, key, depth=1 if move.depth > 1 else 2, behind=False)
                    yield from self._written_behind(family, name, key)
                    continue
                if move.hold:
                    yield self._moved(family, name, key, hold="", depth=2 + move.ahead)
                for hold in holds(self.problem, level, access):
                    held = self._moved(family, name, key, hold=hold.loop, depth=1)
                    yield changed(held, ("levels", name, "order"), hold.order)

    def _routings(self, family: Plan) -> Iterator[Plan]:
        """Families with the same blocks and buffers, whose data takes other ways. The simulator judges these best."""
        accesses = self.problem.accesses
        for name, level in family.levels.items():
            if any(dimension.axis not in self.problem.kernel.grid for dimension in level.fold):
                yield from _others(family, name, "combine", get_args(Combine))
            for key, move in self._decided(level).items():
                able = self.machine.movers(name, inward=not accesses[key].is_store)
                yield from (self._moved(family, name, key, mover=mover) for mover in able if mover != move.mover)
            yield from self._other_lays(family, name)
            for key in self._decided(level):
                yield from self._sharings(family, name, accesses[key])
            yield from (self._shared_alike(family, name, mode) for mode in get_args(Mode))

    def _decided(self, level: LevelPlan) -> dict[str, Move]:
        """The moves that are searched. Their kin follow them."""
        return {key: move for key, move in level.moves.items() if key in self.problem.kin}

    def _moved(self, family: Plan, level: str, key: str, **decisions: Any) -> Plan:
        return moved(self.problem, family, level, key, **decisions)

    def _is_load_in_loop(self, key: str) -> bool:
        access = self.problem.accesses[key]
        return bool(access.loops) and not access.is_store

    def _written_behind(self, family: Plan, name: str, key: str) -> Iterator[Plan]:
        """Families in which a store's mover takes a load too, and so gives the load its network."""
        level = family.levels[name]
        mover = level.moves[key].mover
        if mover not in self.machine.movers(name, inward=True):
            return
        behind = self._moved(family, name, key, depth=2, behind=True)
        if is_written_behind(Tiling(self.problem, behind.levels), self.problem.accesses[key]):
            for load in filter(self._is_load_in_loop, self._decided(level)):
                yield self._moved(behind, name, load, mover=mover)

    def _read_aheads(self, family: Plan, name: str) -> Iterator[Plan]:
        """Reading ahead pays only if all of a mover's loads do it, so they change together."""
        moves, accesses = family.levels[name].moves, self.problem.accesses
        loads = {key: moves[key] for key, each in accesses.items() if not (each.is_store or each.stays_in_place)}
        is_shared = any(move.is_shared for move in loads.values())
        movers = [move.mover for move in loads.values()]
        with_one_load = [mover for mover in movers if movers.count(mover) == 1]
        can_overlap = any(self.machine.levels[name].movers[mover].reads_in_flight > 1 for mover in with_one_load)
        if not is_shared and not can_overlap:
            return
        ahead = not any(move.ahead for move in loads.values())
        toggled = {
            key: replace(move, ahead=ahead, depth=move.depth if move.hold else 2 + ahead) for key, move in loads.items()
        }
        yield changed(family, ("levels", name, "moves"), moves | toggled)
        if ahead and is_shared:
            in_turn = {key: replace(move, fetcher="turn") for key, move in toggled.items()}
            yield changed(family, ("levels", name, "moves"), moves | in_turn)

    def _other_lays(self, family: Plan, name: str) -> Iterator[Plan]:
        level = family.levels[name]
        if level.at:
            return
        folded = {dimension.axis for dimension in level.fold}
        spread = tuple((axis, level.spread(axis)) for axis in self.problem.axes if axis in folded)
        for lay in self.space.lays(name, spread)[:_OTHER_LAYS]:
            yield changed(family, ("levels", name), self.space.laid(name, level, lay))

    def _shared_alike(self, family: Plan, name: str, mode: Mode) -> Plan:
        moves = family.levels[name].moves
        alike = {key: replace(moves[key], share=(mode,)) for key in filter(self._is_load_in_loop, moves)}
        return changed(family, ("levels", name, "moves"), moves | alike)

    def _swaps(self, name: str, level: LevelPlan) -> list[tuple[int, int] | None]:
        """Moving a few rows or columns to the other network relieves the links that most traffic takes."""
        networks = self.machine.levels[self.machine.parent(name)].networks
        streams_alone = any(
            not move.is_shared and self.problem.accesses[key].loops for key, move in level.moves.items()
        )
        if len(networks) < 2 or not streams_alone or level.at:
            return [None]
        columns, rows = Grid.of(name, level).shape
        return [None, (0, rows - rows // 4), (columns - columns // 4, 0), (columns - columns * 3 // 8, 0)]

    def _sharings(self, family: Plan, name: str, access: NamedAccess) -> Iterator[Plan]:
        level, key = family.levels[name], access.name
        move = level.moves[key]
        dimensions = Grid.of(name, level).dimensions_without(access.access.axes)
        if access.is_store or not dimensions:
            return
        if move.is_shared:
            yield from (self._moved(family, name, key, fetcher=each) for each in _FETCHERS if each != move.fetcher)
        for modes in itertools.product(("multicast", "forward", "separate"), repeat=min(len(dimensions), 2)):
            share = tuple(dict.fromkeys(modes))  # The last mode repeats without being written again.
            if share != move.share:
                yield self._moved(family, name, key, share=share)
        if len(dimensions) == 1 and self.space.pins.get("levels", name, "fold") is None:
            yield from self._shared_in_two_stages(family, name, key, dimensions[0])

    def _shared_in_two_stages(self, family: Plan, name: str, key: str, dimension: int) -> Iterator[Plan]:
        """Cutting a long group into shorter ones lets a block spread between and within them in different ways."""
        level = family.levels[name]
        axis, size = level.fold[dimension]
        inner = max(divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0)
        if inner == 1:
            return
        halves = MeshDimension(axis, size // inner), MeshDimension(axis, inner)
        fold = *level.fold[:dimension], *halves, *level.fold[dimension + 1 :]
        cut = changed(family, ("levels", name, "fold"), fold)
        for share in (("separate", level.moves[key].share[0]), ("forward", "multicast")):
            yield self._moved(cut, name, key, share=share)


def moved(problem: Problem, family: Plan, level: str, key: str, **decisions: Any) -> Plan:
    """The family with other decisions for an access and its kin."""
    moves = family.levels[level].moves
    changes = {name: replace(moves[name], **decisions) for name in problem.kin[key]}
    return changed(family, ("levels", level, "moves"), moves | changes)


def holds(problem: Problem, level: LevelPlan, access: NamedAccess) -> Iterator[Hold]:
    """The ways to keep a load's blocks for when they are needed again."""
    if not problem.stops.keys().isdisjoint(access.loops):
        return
    reusing = [axis for axis in level.order if axis not in access.access.axes and problem.extents[axis] > 1]
    if reusing:
        yield Hold(_with_innermost(level.order, reusing), reusing[0])
    if access.loops and (len(access.sites) > 1 or not access.access.axes.issuperset(access.loops)):
        yield Hold(level.order, access.loops[0])


def reorderings(problem: Problem, family: Plan, level: str) -> Iterator[Plan]:
    """With another of the grid's axes as the innermost wave loop."""
    order = family.levels[level].order
    for axis in order[:-1]:
        if problem.extents[axis] > 1:
            yield changed(family, ("levels", level, "order"), _with_innermost(order, [axis]))


def _with_innermost(order: tuple[str, ...], axes: list[str]) -> tuple[str, ...]:
    return *(axis for axis in order if axis not in axes), *axes


def _others(family: Plan, level: str, decision: str, choices: Iterable[Any]) -> Iterator[Plan]:
    current = getattr(family.levels[level], decision)
    return (changed(family, ("levels", level, decision), choice) for choice in choices if choice != current)
