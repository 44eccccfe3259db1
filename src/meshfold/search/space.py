"""The space of plans, as families: all decisions but the cores' blocks, which are tried together.

In a family, an outer level's `blocks` count how many of the inner level's waves one block holds.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, get_args

from meshfold.lowering.write_behind import is_written_behind
from meshfold.plan.grid import Grid
from meshfold.plan.pins import Pins, changed
from meshfold.plan.plan import Combine, Deal, Fetcher, LevelPlan, MeshDimension, Mode, Move, Placement, Plan
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Tiling, ceil_div, round_up
from meshfold.search.bound import Bound
from meshfold.search.folds import Lay, best_share, lays, lays_of, lays_on_shards, promising_spreads, ranked
from meshfold.search.places import beside_banks
from meshfold.search.shards import is_sharded

_SPREADS_OF_CORES = 16
_SPREADS_OF_OUTER_LEVELS = 3
"""The spreads of all levels multiply, and each start takes the model some milliseconds."""
_OTHER_LAYS = 3
"""Lays come best first, and those after the first few multicast less."""
_READERS_OF_A_BANK = 4
_ALL_WAVES = 1 << 20
"""As an outer level's block, more waves than any inner level has."""
_FETCHERS: tuple[Fetcher, ...] = ("first", "diagonal", "antidiagonal", "turn", "last")


class Space:
    def __init__(self, problem: Problem, pins: Pins, bound: Bound) -> None:
        self.problem, self.machine, self.pins, self.bound = problem, problem.machine, pins, bound
        self.lays = cache(self._lays)

    def starts(self) -> Iterator[Plan]:
        """A sensible family for each promising fold."""
        tensors = self.problem.default_placements
        for levels in self._levels(self.problem.levels, self.problem.extents, list(self.problem.splittable)):
            yield Plan(self.problem.kernel.title.data, levels, tensors)

    def beside_banks(self, tensor: str, slabs: Placement | None = None) -> Iterator[Plan]:
        """Families in which a few cores stand beside each bank, and each streams its own slab of a tensor from it.

        If the `slabs` are given, the cores follow them.
        """
        problem, machine, leaf = self.problem, self.machine, self.machine.leaf
        accesses = [each for each in problem.accesses.values() if each.access.tensor == tensor]
        if len(accesses) != 1:  # A table of indices has none.
            return
        (load,), banks = accesses, machine.banks(machine.home)
        axis = load.access.layout[-1]
        is_streamed = not load.is_store and bool(load.loops) and axis in problem.kernel.grid
        if not is_streamed or not machine.has_packer or len(machine.names) > 2 or self.pins.get("levels", leaf, "fold"):
            return
        most = min(machine.instances(leaf), ceil_div(problem.extents[axis], problem.granules[axis]))
        counts = [round_up(slabs.pitch, banks)] if slabs else range(banks, banks * _READERS_OF_A_BANK + 1, banks)
        yield from filter(None, (self._beside_banks(load, count) for count in counts if count <= most))

    def _beside_banks(self, load: NamedAccess, count: int) -> Plan | None:
        problem, machine, leaf = self.problem, self.machine, self.machine.leaf
        (columns, rows), fold = machine.array(leaf).shape, (MeshDimension(load.access.layout[-1], count),)
        width = max(side for side in range(1, columns + 1) if count % side == 0)
        if count // width > rows:
            return None
        reader, other = machine.movers(leaf, True)[0], machine.movers(leaf, True)[-1]
        level, moves = self._level(leaf, Lay(fold, "x", width)), {}
        for key, move in level.moves.items():
            access = problem.accesses[key]
            if (access.access.layout, access.loops) == (load.access.layout, load.loops) and not access.is_store:
                move = Move(reader, depth=3, ahead=True)
            elif not access.is_store:
                move = replace(move, mover=other, fetcher="first")
            moves[key] = move
        places = beside_banks(machine, count, machine.network_index(leaf, reader))
        return Plan(
            problem.kernel.title.data, {leaf: replace(level, moves=moves, at=places)}, problem.default_placements
        )

    def on_shards(self, placements: Mapping[str, Placement | None]) -> Iterator[Plan]:
        """Families in which each core works on its own shard of some tensor, or on its own row of shards."""
        problem, leaf = self.problem, self.machine.leaf
        sharded = {name: at for name, at in placements.items() if at and is_sharded(problem, name, at)}
        accesses = [each for each in problem.accesses.values() if each.access.tensor in sharded]
        if self.pins.get("levels", leaf, "fold"):
            return
        for lay in dict.fromkeys(lay for x in accesses for lay in lays_on_shards(problem, x, sharded[x.access.tensor])):
            level = self._level(leaf, lay)
            moves = {
                each.name: replace(level.moves[each.name], fetcher="owner")
                for each in accesses
                if each.loops and level.moves[each.name].share != ("separate",)
            }
            level = replace(level, moves=level.moves | moves)
            yield Plan(problem.kernel.title.data, {leaf: level}, problem.default_placements)

    def streamed(self, family: Plan, placements: Mapping[str, Placement]) -> Plan:
        """The family as most climbs leave it: it reads ahead in its loops, and writes while it computes.

        What each core reads for itself has the first mover, or else what lies along the result's columns.
        """
        problem, machine, name = self.problem, self.machine, self.machine.staged[0]
        fills, drains, moves = machine.movers(name, True), machine.movers(name, False), dict(family.levels[name].moves)
        if len({machine.network_index(name, mover) for mover in fills}) < len(fills):
            fills = fills[:1]
        free = [each for each in problem.accesses.values() if not each.stays_in_place]
        transfers = problem.transfers
        walked = [x.name for x in free if transfers.are_walked and not transfers.is_plain(x.access, x.is_store)]
        sharded = [tensor for tensor, placement in placements.items() if is_sharded(problem, tensor, placement)]
        looped = [each for each in free if each.loops and not each.is_store and each.loops[-1] in each.access.axes]
        is_own = {each.name: moves[each.name].share == ("separate",) for each in looped}
        for each in looped:
            move, is_weight = moves[each.name], each.access.layout[-1] in problem.kernel.grid
            leads = is_own[each.name] if any(is_own.values()) else is_weight
            fetcher: Fetcher = "owner" if move.fetcher == "owner" else "turn"
            may_lie_in_place = is_own[each.name] and each.name not in walked and each.access.tensor in sharded
            if len(each.sites) == 1 and len(looped) > 1 and not may_lie_in_place:
                moves[each.name] = replace(move, mover=fills[0 if leads else -1], depth=3, ahead=True, fetcher=fetcher)

        # A store that is walked keeps its mover busy, so several take turns at the movers.
        stores = [each for each in free if each.is_store]
        movers = dict(zip((each.name for each in stores if each.name in walked), itertools.cycle(reversed(drains))))
        for each in stores:
            moves[each.name] = replace(moves[each.name], depth=2, mover=movers.get(each.name, drains[-1]))
        return changed(family, ("levels", name, "moves"), moves)

    def _levels(
        self, names: tuple[str, ...], extents: Mapping[str, int], may_split: list[str]
    ) -> Iterator[dict[str, LevelPlan]]:
        if not names:
            yield {}
            return
        name, inner = names[0], names[1:]
        keep = _SPREADS_OF_OUTER_LEVELS if inner else max(6, _SPREADS_OF_CORES // len(self.problem.levels) ** 2)
        pinned = self.pins.get("levels", name, "fold") is not None
        splittable = may_split if self.machine.network(name, 0).peers else []
        spreads = [{}] if pinned else promising_spreads(self.problem, name, extents, self.bound, keep, splittable)
        for spread in spreads:
            level = self._level(name, self.lays(name, tuple(spread.items()))[0])
            split = [axis for axis in may_split if level.spread(axis) > 1]
            for rest in self._levels(inner, self.shares(extents, level), split or may_split):
                yield {name: level} | rest

    def shares(self, extents: Mapping[str, int], level: LevelPlan) -> dict[str, int]:
        granules = self.problem.granules
        return {a: min(round_up(ceil_div(n, max(level.spread(a), 1)), granules[a]), n) for a, n in extents.items()}

    def _lays(self, name: str, spread: tuple[tuple[str, int], ...]) -> list[Lay]:
        fold, along, width = (self.pins.get("levels", name, key) for key in ("fold", "along", "width"))
        problem = self.problem
        found = (
            lays(problem, name, dict(spread)) if fold is None else ranked(problem, name, lays_of(problem, name, fold))
        )
        agreeing = [lay for lay in found if along in (None, lay.along) and width in (None, lay.width)]
        fallback = found[0] if found else Lay(fold, "x", self.machine.array(name).shape[0])
        return agreeing or [Lay(fallback.fold, along or fallback.along, width or fallback.width)]

    def _level(self, name: str, lay: Lay) -> LevelPlan:
        problem, fills, drains = self.problem, self.machine.movers(name, True), self.machine.movers(name, False)
        # Where blocks must be forwarded, chains that all start at one corner flow together.
        can_multicast = self.machine.network(name, 0).multicast != "none"
        fetchers = itertools.cycle(("diagonal", "antidiagonal") if can_multicast else ("first",))
        moves = {
            access.name: Move(drains[-1], depth=1) if access.is_store else Move(fills[0], fetcher=next(fetchers))  # type: ignore[arg-type]
            for access in (problem.accesses.values() if name in self.machine.staged else ())
        }
        for key in (key for key in moves if self.pins.get("levels", name, "moves", key, "behind")):
            moves[key] = replace(moves[key], depth=2)
        for key in (key for key in moves if problem.accesses[key].is_ordered):
            moves[key] = Move(drains[-1] if drains[-1] in fills else moves[key].mover, depth=1)
        deal: Deal = "snake" if problem.stops else "blocked"
        level = LevelPlan(dict.fromkeys(problem.axes, 1), problem.kernel.grid, deal=deal, moves=moves)
        return self._relaid(name, replace(level, datapaths=self.machine.levels[name].datapath.count), lay)

    def _relaid(self, name: str, level: LevelPlan, lay: Lay) -> LevelPlan:
        places = self.pins.get("levels", name, "at") or ()
        grid, moves = Grid(name, *lay, at=places), dict(level.moves)
        for key, move in level.moves.items():
            if not (access := self.problem.accesses[key]).is_store and not access.stays_in_place:
                network = self.machine.network(name, self.machine.network_index(name, move.mover))
                moves[key] = replace(move, share=best_share(self.problem, grid, access, network))
        return replace(level, fold=lay.fold, along=lay.along, width=lay.width, moves=moves)  # type: ignore[arg-type]

    def leanest(self, family: Plan) -> Plan:
        """The family with no buffer to spare."""
        for name, level in family.levels.items():
            for key in level.moves:
                family = changed(family, ("levels", name, "moves", key, "depth"), 1)
        return family

    def with_less_sharing(self, family: Plan) -> Iterator[Plan]:
        """The family, as one load after another is read by each instance for itself. The smallest tensors go first."""
        loads = [each for each in self.problem.accesses.values() if not each.is_store]
        for load in sorted(loads, key=lambda load: self.problem.tensors[load.access.tensor].size):
            for name in self.machine.staged:
                family = changed(family, ("levels", name, "moves", load.name, "share"), ("separate",))
            yield family

    def large_steps(self, family: Plan) -> Iterator[Plan]:
        """Families that buffer, deal or route in bulk otherwise: the choices that most change which fold is best."""
        for name in reversed(self.machine.staged):
            level = family.levels[name]
            deals = get_args(Deal) if self.problem.stops else ("blocked", "cyclic")
            yield from _others(family, ("levels", name, "deal"), level.deal, deals)
            if name == self.machine.staged[0]:
                yield from self._read_aheads(family, name)
                yield self._shared_alike(family, name, "separate")
                yield from _others(family, ("levels", name, "swap_from"), level.swap_from, self._swaps(name, level))
            for key in self.problem.kin:
                access, move = self.problem.accesses[key], level.moves[key]
                if access.is_store:
                    yield self._moved(family, name, key, depth=1 if move.depth > 1 else 2, behind=False)
                    yield from self._written_behind(family, name, key)
                    continue
                if move.hold:
                    yield self._moved(family, name, key, hold="", depth=2 + move.ahead)
                for order, hold in self._holds(level, access):
                    held = self._moved(family, name, key, hold=hold, depth=1)
                    yield changed(held, ("levels", name, "order"), order)

    def _written_behind(self, family: Plan, name: str, key: str) -> Iterator[Plan]:
        """Families in which a store's mover takes a load too, and so gives the load its network."""
        level, accesses = family.levels[name], self.problem.accesses
        mover = level.moves[key].mover
        behind = self._moved(family, name, key, depth=2, behind=True)
        if mover in self.machine.movers(name, True) and is_written_behind(
            Tiling(self.problem, behind.levels), accesses[key]
        ):
            loads = (load for load in self._decided(level) if accesses[load].loops and not accesses[load].is_store)
            yield from (self._moved(behind, name, load, mover=mover) for load in loads)

    def _moved(self, plan: Plan, level: str, key: str, **decisions: Any) -> Plan:
        """The plan with other decisions for an access and its kin."""
        moves = plan.levels[level].moves
        changes = {name: replace(moves[name], **decisions) for name in self.problem.kin[key]}
        return changed(plan, ("levels", level, "moves"), moves | changes)

    def _decided(self, level: LevelPlan) -> dict[str, Move]:
        return {key: move for key, move in level.moves.items() if key in self.problem.kin}

    def _read_aheads(self, family: Plan, name: str) -> Iterator[Plan]:
        """Reading ahead pays only if all of a mover's loads do it, so they change together."""
        moves = family.levels[name].moves
        accesses = self.problem.accesses
        loads = {
            key: move for key, move in moves.items() if not (accesses[key].is_store or accesses[key].stays_in_place)
        }
        is_unshared = all(move.share == ("separate",) for move in loads.values())
        movers = [move.mover for move in loads.values()]
        can_overlap = any(movers.count(x) == 1 < self.machine.levels[name].movers[x].reads_in_flight for x in movers)
        if is_unshared and not can_overlap:
            return
        ahead = not any(move.ahead for move in loads.values())
        toggled = {
            key: replace(move, ahead=ahead, depth=move.depth if move.hold else 2 + ahead) for key, move in loads.items()
        }
        yield changed(family, ("levels", name, "moves"), moves | toggled)
        if ahead and not is_unshared:
            in_turn = {key: replace(move, fetcher="turn") for key, move in toggled.items()}
            yield changed(family, ("levels", name, "moves"), moves | in_turn)

    def _holds(self, level: LevelPlan, access: NamedAccess) -> Iterator[tuple[tuple[str, ...], str]]:
        if set(access.loops) & set(self.problem.stops):
            return
        reusing = [a for a in level.order if a not in access.access.axes and self.problem.extents[a] > 1]
        if reusing:
            yield (*(axis for axis in level.order if axis not in reusing), *reusing), reusing[0]
        if access.loops and (len(access.sites) > 1 or not access.access.axes.issuperset(access.loops)):
            yield level.order, access.loops[0]

    def neighbours(self, family: Plan) -> Iterator[Plan]:
        """Families that differ from this one in one decision."""
        yield from self.large_steps(family)
        yield from self.routings(family)
        for name, level in family.levels.items():
            for key, move in self._decided(level).items():
                yield self._moved(family, name, key, depth=move.depth + 1)
                if move.depth > 1:
                    yield self._moved(family, name, key, depth=move.depth - 1)
            for axis in level.order[:-1]:
                if self.problem.extents[axis] > 1:
                    yield changed(family, ("levels", name, "order"), (*(a for a in level.order if a != axis), axis))
            if name in self.machine.staged[:-1]:
                for axis, factor in itertools.product(self.problem.axes, (2, 8, _ALL_WAVES)):
                    yield changed(
                        family, ("levels", name, "blocks", axis), min(level.blocks[axis] * factor, _ALL_WAVES)
                    )

    def routings(self, plan: Plan) -> Iterator[Plan]:
        """Plans with the same blocks and buffers, whose data takes other ways. The simulator judges these best."""
        for name, level in plan.levels.items():
            if any(dimension.axis not in self.problem.kernel.grid for dimension in level.fold):
                yield from _others(plan, ("levels", name, "combine"), level.combine, get_args(Combine))
            for key, move in self._decided(level).items():
                able = self.machine.movers(name, inward=not self.problem.accesses[key].is_store)
                yield from (self._moved(plan, name, key, mover=mover) for mover in able if mover != move.mover)
            yield from self._other_lays(plan, name)
            for key in self._decided(level):
                yield from self._sharings(plan, name, self.problem.accesses[key])
            yield from (self._shared_alike(plan, name, mode) for mode in get_args(Mode))

    def _other_lays(self, plan: Plan, name: str) -> Iterator[Plan]:
        level = plan.levels[name]
        folded = {dimension.axis for dimension in level.fold}
        spread = tuple((axis, level.spread(axis)) for axis in self.problem.axes if axis in folded)
        for lay in () if level.at else self.lays(name, spread)[:_OTHER_LAYS]:
            yield changed(plan, ("levels", name), self._relaid(name, level, lay))

    def _shared_alike(self, plan: Plan, name: str, mode: Mode) -> Plan:
        moves, accesses = plan.levels[name].moves, self.problem.accesses
        loads = [key for key in moves if accesses[key].loops and not accesses[key].is_store]
        alike = {key: replace(moves[key], share=(mode,)) for key in loads}
        return changed(plan, ("levels", name, "moves"), moves | alike)

    def _swaps(self, name: str, level: LevelPlan) -> list[tuple[int, int] | None]:
        """Moving a few rows or columns to the other network relieves the links that most traffic takes."""
        grid, problem = Grid.of(name, level), self.problem
        alone = [
            key for key, move in level.moves.items() if move.share == ("separate",) and problem.accesses[key].loops
        ]
        if len(self.machine.levels[self.machine.parent(name)].networks) < 2 or not alone or level.at:
            return [None]
        columns, rows = grid.shape
        return [None, (0, rows - rows // 4), (columns - columns // 4, 0), (columns - columns * 3 // 8, 0)]

    def _sharings(self, plan: Plan, name: str, access: NamedAccess) -> Iterator[Plan]:
        level, key = plan.levels[name], access.name
        move = level.moves[key]
        dimensions = Grid.of(name, level).dimensions_without(access.access.axes)
        if access.is_store or not dimensions:
            return
        if move.share != ("separate",):
            yield from (self._moved(plan, name, key, fetcher=each) for each in _FETCHERS if each != move.fetcher)
        modes = itertools.product(("multicast", "forward", "separate"), repeat=min(len(dimensions), 2))
        shares = [share[: len(set(share))] for share in modes]
        yield from (self._moved(plan, name, key, share=share) for share in shares if share != move.share)
        # Cutting a long group in two lets each half spread in its own way.
        axis, size = level.fold[dimensions[0]]
        inner = max(d for d in range(1, math.isqrt(size) + 1) if size % d == 0)
        if len(dimensions) == 1 and inner > 1 and self.pins.get("levels", name, "fold") is None:
            fold = (
                *level.fold[: dimensions[0]],
                MeshDimension(axis, size // inner),
                MeshDimension(axis, inner),
                *level.fold[dimensions[0] + 1 :],
            )
            cut = changed(plan, ("levels", name, "fold"), fold)
            for share in (("separate", move.share[0]), ("forward", "multicast")):
                yield self._moved(cut, name, key, share=share)


def _others(plan: Plan, path: tuple[str, ...], current: Any, choices: Any) -> Iterator[Plan]:
    return (changed(plan, path, choice) for choice in choices if choice != current)
