"""Launches that need nothing of each other start together, each on cores of its own.

One's weights then stream while the others compute, and all fill and drain at once. Each was planned for the whole
chip, so its plan is narrowed to leave the others room, and the simulator judges them together.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from meshfold.errors import Error
from meshfold.ir import flow
from meshfold.ir.expr import TRUE
from meshfold.ir.module import Launch, Module
from meshfold.lowering.pipeline import lower
from meshfold.machine.machine import Machine
from meshfold.machine.schema import Position
from meshfold.plan.plan import LevelPlan, Mode
from meshfold.search.kernel import timed_again
from meshfold.search.places import beside_banks
from meshfold.search.result import PlannedLaunch
from meshfold.simulator.timing.run import time_together
from meshfold.simulator.timing.state import Run

_REACH = 3
"""How many launches earlier one may start. Its results take room from then on."""

_WORTH_TRYING, _WORTH_DOING = 0.9, 0.98
"""The most that a group may take of its members' times: by a lower bound, and by the simulator."""


class _Group(NamedTuple):
    members: Sequence[PlannedLaunch]
    cycles: float


def side_by_side(module: Module, launches: Sequence[PlannedLaunch], may_choose: bool) -> list[PlannedLaunch]:
    """With the groups that their plans ask for, or else with any that are quicker."""
    schedule = _Schedule(module, launches)
    for number, launch in enumerate(launches):
        if launch.plan.beside:
            schedule.insist(number, number - launch.plan.beside)
        elif may_choose and module.launches[number].labels:
            schedule.choose(number)
    return schedule.launches()


class _Schedule:
    def __init__(self, module: Module, alone: Sequence[PlannedLaunch]) -> None:
        self.module, self.alone = module, alone
        self.starts = list(range(len(alone)))
        """The launch with which each starts."""
        self.groups = {number: [number] for number in self.starts}
        self._tried: dict[object, _Group | None] = {}

    def choose(self, number: int) -> None:
        hosts = (host for host in range(max(number - _REACH, 0), number) if not self._obstacle(number, host))
        gains = {host: self._gain(number, host) for host in hosts if _is_promising(self._members(host, number))}
        if gains and gains[best := max(gains, key=gains.__getitem__)] > 0:
            self._join(number, best)

    def insist(self, number: int, host: int) -> None:
        obstacle = self._obstacle(number, host)
        if obstacle or not self._group(host, number):
            reason = obstacle or "they cannot each have cores of their own, with no multicast"
            raise Error(f"launches.{number}.beside is {number - host}, but {reason}. Set it to 0.")
        self._join(number, host)

    def launches(self) -> list[PlannedLaunch]:
        launches, known = list(self.alone), dict[object, PlannedLaunch]()
        for host, numbers in self.groups.items():
            if len(numbers) > 1 and (group := self._group(host)):
                for number, member in zip(numbers, group.members, strict=True):
                    if (key := (id(member), number - host)) not in known:
                        timed = timed_again(replace(member, plan=replace(member.plan, beside=number - host)))
                        known[key] = replace(timed, together=math.ceil(group.cycles) if number == host else 0)
                    launches[number] = known[key]
        return launches

    def _join(self, number: int, host: int) -> None:
        self.groups[host] += self.groups.pop(number)
        self.starts[number] = host

    def _obstacle(self, number: int, host: int) -> str:
        launches, machine = self.module.launches, self.alone[number].problem.machine
        if not machine.has_packer or len(machine.names) > 2 or self.module.is_hosted:
            return "that is for one chip of cores with packers, and for launches with no host code between them"
        if host not in self.groups or launches[host].entry != launches[number].entry:
            return "no launch starts there"
        if any(x.when != TRUE for x in launches[host : number + 1]) or any(
            launches[x].kernel.dims for x in (host, number)
        ):
            return "they depend on run-time lengths"
        later = (other for other in range(host, number) if self.starts[other] >= host)
        return next((f"it must wait for launch {x}" for x in later if _conflict(launches[x], launches[number])), "")

    def _gain(self, number: int, host: int) -> float:
        before, after = self._group(host), self._group(host, number)
        assert before
        apart = before.cycles + self.alone[number].trace.cycles + self.alone[host].problem.machine.header.gap_cycles
        return apart - after.cycles if after and after.cycles < apart * _WORTH_DOING else 0

    def _members(self, host: int, *more: int) -> list[PlannedLaunch]:
        return [self.alone[number] for number in (*self.groups[host], *more)]

    def _group(self, host: int, *more: int) -> _Group | None:
        members = self._members(host, *more)
        if len(members) == 1:
            return _Group(members, members[0].trace.cycles)
        key = tuple((id(x.program), *(table.tobytes() for table in x.problem.integers.values())) for x in members)
        if key not in self._tried:
            self._tried[key] = min(_arrangements(members), key=lambda group: group.cycles, default=None)
        return self._tried[key]


def _conflict(one: Launch, other: Launch) -> bool:
    return not (one.written.isdisjoint(other.bound.values()) and other.written.isdisjoint(one.bound.values()))


def _level(launch: PlannedLaunch) -> LevelPlan:
    return launch.plan.levels[launch.problem.machine.leaf]


def _is_promising(members: Sequence[PlannedLaunch]) -> bool:
    if any(each.trace.events_in_full for each in members) or not (levels := _narrowed(members)):
        return False
    traces = [each.trace for each in members]
    slowdowns = [_level(each).used / level.used for each, level in zip(members, levels, strict=True)]
    computing = np.multiply([(x.loads["matrix"] + x.loads["vector"]) * x.cycles for x in traces], slowdowns)
    least = max(*computing, *(x.cycles for x in traces), sum(x.loads["dram"] * x.cycles for x in traces))
    return bool(least < _WORTH_TRYING * sum(x.cycles for x in traces))


def _arrangements(members: Sequence[PlannedLaunch]) -> Iterator[_Group]:
    """As they are, if they keep apart already. A multicast would reach the others' cores."""
    machine = members[0].problem.machine
    if _keep_apart(members):
        yield _timed(members)
        return
    levels = _narrowed(members)
    instead: Mode
    for instead in ("forward", "separate") if levels else ():
        with suppress(Error):
            placed = _placed([_without_multicast(level, instead) for level in levels], machine)
            if _keep_apart(arranged := list(map(_with_level, members, placed))):
                yield _timed(arranged)


def _timed(members: Sequence[PlannedLaunch]) -> _Group:
    runs = [Run(each.program, each.problem.integers) for each in members]
    return _Group(members, time_together(runs, members[0].problem.machine))


def _keep_apart(members: Sequence[PlannedLaunch]) -> bool:
    places = [place for each in members for place in _level(each).at]
    sends = (op for each in members for op in each.program.walk() if isinstance(op, flow.SignalOp | flow.SendOp))
    is_disjoint = len(set(places)) == sum(_level(each).used for each in members)
    return is_disjoint and all(op.peers.data.columns * op.peers.data.rows == 1 for op in sends)


def _narrowed(members: Sequence[PlannedLaunch]) -> list[LevelPlan]:
    """The quickest gives up half of its cores, until all have room. None, if they never do."""
    machine, levels = members[0].problem.machine, list(map(_level, members))
    cycles = [each.trace.cycles for each in members]
    while sum(level.used for level in levels) > machine.instances(machine.leaf):
        halves = {n: half for n, level in enumerate(levels) if (half := _halved(level, members[n].problem.kernel.grid))}
        if not halves:
            return []
        quickest = min(halves, key=cycles.__getitem__)
        levels[quickest], cycles[quickest] = halves[quickest], 2 * cycles[quickest]
    return levels


def _halved(level: LevelPlan, grid: Sequence[str]) -> LevelPlan | None:
    """Cores that stand beside banks have a slab each, and stay."""
    for place, dimension in enumerate(level.fold if not level.at else ()):
        if dimension.axis in grid and dimension.size > 1:
            half = dimension._replace(size=dimension.size // 2)
            return replace(level, fold=(*level.fold[:place], half, *level.fold[place + 1 :]))
    return None


def _without_multicast(level: LevelPlan, instead: Mode) -> LevelPlan:
    moves = dict(level.moves)
    for name, move in moves.items():
        moves[name] = replace(move, share=tuple(instead if mode == "multicast" else mode for mode in move.share))
    return replace(level, moves=moves, swap_from=None)


def _placed(levels: Sequence[LevelPlan], machine: Machine) -> list[LevelPlan]:
    """Those that stood beside banks choose first."""
    (columns, rows), placed, taken = machine.array(machine.leaf).shape, list(levels), frozenset[Position]()
    reading = machine.network_index(machine.leaf, machine.movers(machine.leaf, inward=True)[0])
    for number, level in sorted(enumerate(levels), key=lambda pair: not pair[1].at):
        free = tuple((x, y) for y in range(rows) for x in range(columns) if (x, y) not in taken)
        places = beside_banks(machine, level.used, reading, taken) if level.at else free[: level.used]
        width = level.width if level.at else columns
        placed[number], taken = replace(level, at=places, along="x", width=min(width, level.used)), taken.union(places)
    return placed


def _with_level(launch: PlannedLaunch, level: LevelPlan) -> PlannedLaunch:
    plan = replace(launch.plan, levels={launch.problem.machine.leaf: level})
    return replace(launch, plan=plan, lowered=lower(launch.problem, plan))
