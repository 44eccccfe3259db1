"""The space of plans, as families: all decisions but the cores' blocks, which are tried together.

In a family, an outer level's `blocks` count how many of the inner level's waves one block holds. These are the
families that a search starts from. `neighbourhood.py` has the steps that lead on from them.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from meshfold.plan.grid import Grid
from meshfold.plan.legality import check_fold
from meshfold.plan.pins import Pins, changed
from meshfold.plan.plan import Fetcher, LevelPlan, MeshDimension, Move, Placement, Plan
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import ceil_div, round_up, share_of
from meshfold.search.bound import Bound
from meshfold.search.folds import (
    Lay,
    Spread,
    best_share,
    lays,
    lays_of,
    lays_on_shards,
    most_multicast_first,
    promising_spreads,
)
from meshfold.search.places import beside_banks
from meshfold.search.shards import is_sharded

_SPREADS_OF_CORES, _FEWEST_SPREADS_OF_CORES = 16, 6
_SPREADS_OF_OUTER_LEVELS = 3
"""The spreads of all levels multiply, and each start takes the model some milliseconds."""
_READERS_OF_A_BANK = 4
_DEPTH_AHEAD = 3
"""Slots for a block in use, one that is being shared, and one that is being read."""


class Space:
    def __init__(self, problem: Problem, pins: Pins, bound: Bound) -> None:
        self.problem, self.machine, self.pins, self.bound = problem, problem.machine, pins, bound
        self.lays = cache(self._lays)

    def starts(self) -> Iterator[Plan]:
        """A sensible family for each promising fold."""
        problem = self.problem
        return map(self.family, self._levels(problem.levels, problem.extents, list(problem.splittable)))

    def family(self, levels: dict[str, LevelPlan]) -> Plan:
        return Plan(self.problem.kernel.title.data, levels, self.problem.default_placements)

    def beside_banks(self, tensor: str, slabs: Placement | None = None) -> Iterator[Plan]:
        """Families in which a few cores stand beside each bank, and each streams its own slab of a tensor from it.

        If the `slabs` are given, the cores follow them.
        """
        problem, machine, leaf = self.problem, self.machine, self.machine.leaf
        if not machine.has_packer or len(machine.names) > 2 or self.pins.get("levels", leaf, "fold"):
            return
        accesses = problem.accesses_of(tensor)
        if len(accesses) != 1:
            return
        (load,) = accesses
        axis = load.access.layout[-1]
        if load.is_store or not load.loops or axis not in problem.kernel.grid:
            return
        banks = machine.banks(machine.home)
        most = min(machine.instances(leaf), ceil_div(problem.extents[axis], problem.granules[axis]))
        counts = [round_up(slabs.pitch, banks)] if slabs else range(banks, banks * _READERS_OF_A_BANK + 1, banks)
        yield from filter(None, (self._beside_banks(load, count) for count in counts if count <= most))

    def _beside_banks(self, load: NamedAccess, count: int) -> Plan | None:
        machine, leaf = self.machine, self.machine.leaf
        columns, rows = machine.array(leaf).shape
        width = max(side for side in range(1, columns + 1) if count % side == 0)
        if count // width > rows:
            return None
        level = self._level(leaf, Lay((MeshDimension(load.access.layout[-1], count),), "x", width))
        fills = machine.movers(leaf, inward=True)
        moves = dict(level.moves)
        for key, access in self.problem.accesses.items():
            if access.is_store:
                continue
            if (access.access.layout, access.loops) == (load.access.layout, load.loops):
                moves[key] = Move(fills[0], depth=_DEPTH_AHEAD, ahead=True)
            else:
                moves[key] = replace(moves[key], mover=fills[-1], fetcher="first")
        places = beside_banks(machine, count, machine.network_index(leaf, fills[0]))
        return self.family({leaf: replace(level, moves=moves, at=places)})

    def on_shards(self, placements: Mapping[str, Placement | None]) -> Iterator[Plan]:
        """Families in which each core works on its own shard of some tensor, or on its own row of shards."""
        problem, leaf = self.problem, self.machine.leaf
        sharded = {name: at for name, at in placements.items() if at and is_sharded(problem, name, at)}
        accesses = [each for each in problem.accesses.values() if each.access.tensor in sharded]
        if self.pins.get("levels", leaf, "fold"):
            return
        following = (lay for each in accesses for lay in lays_on_shards(problem, each, sharded[each.access.tensor]))
        for lay in dict.fromkeys(following):
            level = self._level(leaf, lay)
            by_owners = {
                each.name: replace(level.moves[each.name], fetcher="owner")
                for each in accesses
                if each.loops and level.moves[each.name].is_shared
            }
            yield self.family({leaf: replace(level, moves=level.moves | by_owners)})

    def streamed(self, family: Plan, placements: Mapping[str, Placement]) -> Plan:
        """The family as most climbs leave it: it reads ahead in its loops, and writes while it computes."""
        name = self.machine.staged[0]
        moves = family.levels[name].moves
        streams = self._streamed_loads(moves, placements) | self._streamed_stores(moves)
        return changed(family, ("levels", name, "moves"), moves | streams)

    def _streamed_loads(self, moves: Mapping[str, Move], placements: Mapping[str, Placement]) -> dict[str, Move]:
        """What each core reads for itself has the first mover, or else what lies along the result's columns."""
        problem, machine, name = self.problem, self.machine, self.machine.staged[0]
        fills = machine.movers(name, inward=True)
        if len({machine.network_index(name, mover) for mover in fills}) < len(fills):
            fills = fills[:1]
        loads = [each for each in problem.accesses.values() if not each.is_store and not each.stays_in_place]
        looped = [each for each in loads if each.loops and each.loops[-1] in each.access.axes]
        if len(looped) < 2:
            return {}
        own = {each.name for each in looped if not moves[each.name].is_shared}
        streams = {}
        for each in looped:
            move, tensor = moves[each.name], each.access.tensor
            is_on_shards = is_sharded(problem, tensor, placements.get(tensor))
            may_lie_in_place = each.name in own and is_on_shards and not self._is_walked(each)
            if len(each.sites) > 1 or may_lie_in_place:
                continue
            leads = each.name in own if own else each.access.layout[-1] in problem.kernel.grid
            mover = fills[0] if leads else fills[-1]
            fetcher: Fetcher = "owner" if move.fetcher == "owner" else "turn"
            streams[each.name] = replace(move, mover=mover, depth=_DEPTH_AHEAD, ahead=True, fetcher=fetcher)
        return streams

    def _streamed_stores(self, moves: Mapping[str, Move]) -> dict[str, Move]:
        """A store that is walked keeps its mover busy, so several take turns at the movers."""
        drains = self.machine.movers(self.machine.staged[0], inward=False)
        in_turn = itertools.cycle(reversed(drains))
        return {
            key: replace(moves[key], depth=2, mover=next(in_turn) if self._is_walked(each) else drains[-1])
            for key, each in self.problem.accesses.items()
            if each.is_store and not each.stays_in_place
        }

    def _is_walked(self, access: NamedAccess) -> bool:
        return self.problem.transfers.needs_walking(access.access, access.is_store)

    def _levels(
        self, names: tuple[str, ...], extents: Mapping[str, int], may_split: list[str]
    ) -> Iterator[dict[str, LevelPlan]]:
        """Each promising fold of the first level, with each of those within it. Only one loop is ever split."""
        if not names:
            yield {}
            return
        name, inner = names[0], names[1:]
        for spread in self._spreads(name, extents, may_split):
            level = self._level(name, self.lays(name, tuple(spread.items()))[0])
            split = [axis for axis in may_split if level.spread(axis) > 1]
            for rest in self._levels(inner, self.shares(extents, level), split or may_split):
                yield {name: level} | rest

    def _spreads(self, name: str, extents: Mapping[str, int], may_split: list[str]) -> list[Spread]:
        if self.pins.get("levels", name, "fold") is not None:
            return [{}]  # `lays` then follows the pin.
        keep = _SPREADS_OF_OUTER_LEVELS
        if name == self.machine.leaf:
            keep = max(_FEWEST_SPREADS_OF_CORES, _SPREADS_OF_CORES // len(self.problem.levels) ** 2)
        splittable = may_split if self.machine.network(name, 0).peers else []
        return promising_spreads(self.problem, name, extents, self.bound, keep, splittable)

    def shares(self, extents: Mapping[str, int], level: LevelPlan) -> dict[str, int]:
        """What falls to one of the level's instances. A fold of 0 ways is refused later."""
        granules = self.problem.granules
        return {axis: share_of(whole, max(level.spread(axis), 1), granules[axis]) for axis, whole in extents.items()}

    def _lays(self, name: str, spread: tuple[tuple[str, int], ...]) -> list[Lay]:
        """Those that agree with the pins, best first. A pinned fold takes the place of the spread."""
        problem = self.problem
        fold, along, width = (self.pins.get("levels", name, key) for key in ("fold", "along", "width"))
        if fold is None:
            found = lays(problem, name, dict(spread))
        else:
            found = most_multicast_first(problem, name, lays_of(problem, name, fold))
        if not found:  # The pinned fold fits the array in no way, which this says.
            check_fold(problem, name, LevelPlan({}, (), fold, along or "x", width or self.machine.array(name).shape[0]))
        agreeing = [lay for lay in found if along in (None, lay.along) and width in (None, lay.width)]
        return agreeing or [Lay(found[0].fold, along or found[0].along, width or found[0].width)]

    def _level(self, name: str, lay: Lay) -> LevelPlan:
        problem = self.problem
        level = LevelPlan(
            blocks=dict.fromkeys(problem.axes, 1),
            order=problem.kernel.grid,
            deal="snake" if problem.stops else "blocked",
            moves=self._usual_moves(name) if name in self.machine.staged else {},
            datapaths=self.machine.levels[name].datapath.count,
        )
        return self.laid(name, level, lay)

    def _usual_moves(self, name: str) -> dict[str, Move]:
        fills, drains = self.machine.movers(name, inward=True), self.machine.movers(name, inward=False)
        # Where blocks must be forwarded, chains that all start at one corner flow together.
        can_multicast = self.machine.network(name, 0).multicast != "none"
        fetchers: Iterator[Fetcher] = itertools.cycle(("diagonal", "antidiagonal") if can_multicast else ("first",))
        moves = {}
        for key, access in self.problem.accesses.items():
            move = Move(drains[-1], depth=1) if access.is_store else Move(fills[0], fetcher=next(fetchers))
            if access.is_ordered:  # All of that tensor's accesses need one mover.
                move = Move(drains[-1] if drains[-1] in fills else move.mover, depth=1)
            elif self.pins.get("levels", name, "moves", key, "behind"):
                move = replace(move, depth=2)
            moves[key] = move
        return moves

    def laid(self, name: str, level: LevelPlan, lay: Lay) -> LevelPlan:
        """The level with this fold, and with each load shared as well as that allows."""
        grid = Grid(name, *lay, at=self.pins.get("levels", name, "at") or ())
        moves = dict(level.moves)
        for key, move in level.moves.items():
            access = self.problem.accesses[key]
            if not access.is_store and not access.stays_in_place:
                network = self.machine.network(name, self.machine.network_index(name, move.mover))
                moves[key] = replace(move, share=best_share(self.problem, grid, access, network))
        return replace(level, fold=lay.fold, along=lay.along, width=lay.width, moves=moves)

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
