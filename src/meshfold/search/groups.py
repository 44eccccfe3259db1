"""Fits launches on one chip together, and times them so.

Each was planned for the whole chip. Its plan is narrowed until all have cores of their own, and loses its multicasts,
which would reach the others.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from meshfold.errors import Infeasible
from meshfold.ir import flow
from meshfold.lowering.pipeline import lower
from meshfold.machine.machine import Machine
from meshfold.machine.schema import Position
from meshfold.plan.plan import DEEPEST, LevelPlan, MeshDimension, Mode
from meshfold.plan.problem import Neighbours, Problem
from meshfold.search.places import beside_banks
from meshfold.search.result import PlannedLaunch
from meshfold.simulator.timing.run import time_together
from meshfold.simulator.timing.state import Run

_ROOM_FOR_QUEUES = 0.5
"""Of a waiting launch's free scratchpad. Tensors that now live longer need the rest."""


class Group(NamedTuple):
    members: Sequence[PlannedLaunch]
    cycles: float


class Handover(NamedTuple):
    """A tensor that passes between two members, with its name in each."""

    writer: int
    written: str
    reader: int
    read: str


def arranged(members: Sequence[PlannedLaunch], handovers: Sequence[Handover]) -> Group | None:
    groups = []
    for levels in _arrangements(members, handovers):
        with suppress(Infeasible):
            planned = list(map(_with_level, members, levels, _neighbours(members, levels, handovers)))
            if all(map(_can_share_the_chip, planned)):
                runs = [Run(each.program, each.problem.integers) for each in planned]
                groups.append(Group(planned, time_together(runs, members[0].problem.machine)))
    return min(groups, key=lambda group: group.cycles, default=None)


def least_cycles(members: Sequence[PlannedLaunch], handovers: Sequence[Handover]) -> float:
    """None is quicker than alone, they share the home memory, and each computes only once its operands are made."""
    levels = _narrowed(members)
    if not levels or any(each.trace.events_in_full for each in members):  # A sampled one is too long to simulate.
        return math.inf
    ends: list[float] = []
    for number, (each, level) in enumerate(zip(members, levels, strict=True)):
        start = max((ends[handover.writer] for handover in handovers if handover.reader == number), default=0)
        computing = (each.trace.loads["matrix"] + each.trace.loads["vector"]) * _level(each).used / level.used
        ends.append(max(start + computing * each.trace.cycles, each.trace.cycles))
    return max(*ends, sum(each.trace.loads["dram"] * each.trace.cycles for each in members))


def _level(launch: PlannedLaunch) -> LevelPlan:
    return launch.plan.levels[launch.problem.machine.leaf]


def _arrangements(members: Sequence[PlannedLaunch], handovers: Sequence[Handover]) -> Iterator[list[LevelPlan]]:
    """Plans that keep apart already, as those of a file do, stay as they are."""
    levels, machine = list(map(_level, members)), members[0].problem.machine
    taken = {place for level in levels for place in level.at}
    is_apart = len(taken) == sum(level.used for level in levels)
    if is_apart and all(_without_multicast(level, "separate") == level for level in levels):
        yield levels
        return
    levels = _narrowed(members)
    if not levels:
        return
    for reader in {each.reader for each in handovers}:
        awaited = [each.read for each in handovers if each.reader == reader]
        levels[reader] = _for_waiting(members[reader], levels[reader], awaited)
    for mode in ("forward", "separate"):
        yield _placed([_without_multicast(level, mode) for level in levels], machine)


def _narrowed(members: Sequence[PlannedLaunch]) -> list[LevelPlan]:
    """The quickest gives up half of its cores, until all have room. Empty if they never do."""
    machine, levels = members[0].problem.machine, list(map(_level, members))
    cycles = [each.trace.cycles for each in members]
    while sum(level.used for level in levels) > machine.instances(machine.leaf):
        halved = map(_halved, levels, (each.problem for each in members))
        halves = {number: half for number, half in enumerate(halved) if half}
        if not halves:
            return []
        quickest = min(halves, key=cycles.__getitem__)
        levels[quickest], cycles[quickest] = halves[quickest], 2 * cycles[quickest]
    return levels


def _halved(level: LevelPlan, problem: Problem) -> LevelPlan | None:
    """Cores that stand beside banks have a slab each, and stay. A split loop of one step remains one."""
    place = next((place for place, dimension in enumerate(level.fold) if dimension.size > 1), None)
    if place is None or level.at:
        return None
    axis, size = level.fold[place]
    fold = *level.fold[:place], MeshDimension(axis, size // 2), *level.fold[place + 1 :]
    blocks = dict(level.blocks)
    if axis not in problem.kernel.grid and blocks[axis] * level.spread(axis) >= problem.extents[axis]:
        blocks[axis] *= 2
    return replace(level, fold=fold, blocks=blocks)


def _for_waiting(launch: PlannedLaunch, level: LevelPlan, awaited: Collection[str]) -> LevelPlan:
    """One mover takes the awaited tensors. Another streams the rest from the home memory, into longer queues."""
    problem, machine, moves = launch.problem, launch.problem.machine, dict(level.moves)
    loads = {name: each for name, each in problem.accesses.items() if not each.is_store}
    late = [name for name, each in loads.items() if each.access.tensor in awaited]
    streamed = [
        name
        for name, each in loads.items()
        if each.loops and name not in late and not moves[name].hold and not each.is_pooled
        if problem.level_of(launch.plan.tensors[each.access.tensor]) == machine.home
    ]
    movers = machine.movers(machine.leaf, inward=True)
    streaming = moves[streamed[0]].mover if streamed else movers[-1]
    waiting = next((mover for mover in movers if mover != streaming), streaming)
    room = (machine.memory(machine.leaf).usable - launch.timing.scratchpad_bytes) * _ROOM_FOR_QUEUES
    more = int(room // max(1, sum(launch.program.buffers[name].slot_bytes for name in streamed)))
    moves |= {name: replace(moves[name], mover=waiting) for name in late}
    for name in streamed:
        moves[name] = replace(moves[name], mover=streaming, depth=min(moves[name].depth + more, DEEPEST))
    return replace(level, moves=moves)


def _without_multicast(level: LevelPlan, instead: Mode) -> LevelPlan:
    moves = dict(level.moves)
    for name, move in moves.items():
        moves[name] = replace(move, share=tuple(instead if mode == "multicast" else mode for mode in move.share))
    return replace(level, moves=moves, swap_from=None)


def _placed(levels: Sequence[LevelPlan], machine: Machine) -> list[LevelPlan]:
    """Those that stood beside banks choose first."""
    columns, rows = machine.array(machine.leaf).shape
    reading = machine.network_index(machine.leaf, machine.movers(machine.leaf, inward=True)[0])
    placed, taken = list(levels), frozenset[Position]()
    for number, level in sorted(enumerate(levels), key=lambda pair: not pair[1].at):
        if level.at:
            places, width = beside_banks(machine, level.used, reading, taken), level.width
        else:
            free = tuple((x, y) for y in range(rows) for x in range(columns) if (x, y) not in taken)
            places, width = free[: level.used], columns
        placed[number] = replace(level, at=places, along="x", width=min(width, level.used))
        taken = taken.union(places)
    return placed


def _neighbours(
    members: Sequence[PlannedLaunch], levels: Sequence[LevelPlan], handovers: Sequence[Handover]
) -> Iterator[Neighbours]:
    """On each core, every mover that writes for a member wakes all that member's cores, once."""

    def movers(member: int, tensor: str, storing: bool) -> set[str]:
        accesses = members[member].problem.accesses_of(tensor)
        return {levels[member].moves[each.name].mover for each in accesses if each.is_store == storing}

    wakings = {
        (each.writer, mover, each.reader)
        for each in handovers
        for mover in movers(each.writer, each.written, storing=True)
    }
    for number in range(len(members)):
        wakes: defaultdict[str, tuple[Position, ...]] = defaultdict(tuple)
        signals = 0
        for writer, mover, reader in sorted(wakings):
            if writer == number:
                wakes[mover] += levels[reader].at
            if reader == number:
                signals += levels[writer].used
        awaited = [each.read for each in handovers if each.reader == number]
        awaits = {mover: signals for tensor in awaited for mover in movers(number, tensor, storing=False)}
        yield Neighbours(awaits, dict(wakes))


def _with_level(launch: PlannedLaunch, level: LevelPlan, neighbours: Neighbours) -> PlannedLaunch:
    problem = replace(launch.problem, neighbours=neighbours)
    plan = replace(launch.plan, levels={problem.machine.leaf: level})
    return replace(launch, problem=problem, plan=plan, lowered=lower(problem, plan))


def _can_share_the_chip(launch: PlannedLaunch) -> bool:
    """A core has one semaphore to be woken by, and only one mover can count on it."""
    peers = (op.peers.data for op in launch.program.walk() if isinstance(op, flow.SignalOp | flow.SendOp))
    waiting = sum(bool(op.engine.data.awaits) for op in launch.program.engines)
    return waiting <= 1 and not any(each.are_many for each in peers)
