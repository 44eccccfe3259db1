"""Which launches start together, each on cores of its own.

Those that need nothing of each other fill and drain at once. One that needs another's result starts too: its weights
stream into a deep queue while the mover that takes the result waits to be woken. `groups.py` arranges each group.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from meshfold.errors import Error
from meshfold.ir.expr import TRUE
from meshfold.ir.module import Launch, Module
from meshfold.search.groups import Group, Handover, arranged, least_cycles
from meshfold.search.kernel import timed_again
from meshfold.search.result import PlannedLaunch

_REACH = 4
"""How many launches earlier one may start. Its results take room from then on."""

_WORTH_TRYING, _WORTH_DOING = 0.97, 0.99
"""The most that a launch may take with a group, of their times apart: by a lower bound, and by the simulator."""

_STREAMING = 0.5
"""The least share of its time for which a launch must keep the home memory busy, to gain by starting before it can."""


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
        self._tried: dict[object, Group | None] = {}

    def choose(self, number: int) -> None:
        hosts = (host for host in range(max(number - _REACH, 0), number) if not self._obstacle(number, host))
        gains = {host: self._gain(number, host) for host in hosts}
        if any(gain > 0 for gain in gains.values()):
            self._join(number, max(gains, key=gains.__getitem__))

    def insist(self, number: int, host: int) -> None:
        start = self.starts[host] if host >= 0 else host
        if start != host:
            raise Error(
                f"launches.{number}.beside is {number - host}, but launch {host} itself starts with launch {start}. "
                f"Set it to {number - start}."
            )
        if obstacle := self._obstacle(number, host):
            raise Error(f"launches.{number}.beside is {number - host}, but {obstacle}. Set it to 0.")
        self._join(number, host)

    def launches(self) -> list[PlannedLaunch]:
        launches = list(self.alone)
        known: dict[object, PlannedLaunch] = {}  # Like groups have the very same members, which are timed once.
        for host, numbers in self.groups.items():
            if len(numbers) == 1:
                continue
            group = self._group(numbers)
            if not group:
                raise Error(
                    f"launches {' and '.join(map(str, numbers))} cannot each have cores of their own, with no "
                    f"multicast and one mover that waits. Set launches.{numbers[-1]}.beside to 0."
                )
            for number, member in zip(numbers, group.members, strict=True):
                key = id(member), number - host
                if key not in known:
                    timed = timed_again(replace(member, plan=replace(member.plan, beside=number - host)))
                    known[key] = replace(timed, together=math.ceil(group.cycles) if number == host else 0)
                launches[number] = known[key]
        return launches

    def _join(self, number: int, host: int) -> None:
        self.groups[host] += self.groups.pop(number)
        self.starts[number] = host

    def _obstacle(self, number: int, host: int) -> str:
        """Why a launch cannot start with an earlier one, if it cannot."""
        launches, machine = self.module.launches, self.alone[number].problem.machine
        if not machine.has_packer or len(machine.names) > 2 or self.module.is_hosted:
            return "that is for one chip of cores with packers, and for launches with no host code between them"
        if host not in self.groups or launches[host].entry != launches[number].entry:
            return "no launch starts there"
        is_conditional = any(launch.when != TRUE for launch in launches[host : number + 1])
        if is_conditional or launches[host].kernel.dims or launches[number].kernel.dims:
            return "they depend on run-time lengths"
        last = max(self.module.awaited_by(launches[number]), default=-1)
        if last >= host:
            return f"it must wait for the collective after launch {last}"
        for other in range(host, number):
            start = self.starts[other]
            if start >= host and not _can_overlap(launches[other], launches[number], can_wait=start == host):
                return f"it must wait for launch {other} to end"
        return ""

    def _gain(self, number: int, host: int) -> float:
        """The cycles that are saved if a launch joins the host's group. It is 0 if they are too few to count on."""
        numbers, own = [*self.groups[host], number], self.alone[number]
        before = self._group(self.groups[host])
        assert before  # Each member joined only because the group with it could be arranged.
        handovers = self._handovers(numbers)
        must_wait = any(each.reader == len(numbers) - 1 for each in handovers)
        if must_wait and own.trace.loads["dram"] < _STREAMING:
            return 0
        apart = before.cycles + own.trace.cycles
        if least_cycles([self.alone[each] for each in numbers], handovers) > apart * _WORTH_TRYING:
            return 0
        after = self._group(numbers)
        with_gap = apart + own.problem.machine.header.gap_cycles
        return with_gap - after.cycles if after and after.cycles < with_gap * _WORTH_DOING else 0

    def _handovers(self, numbers: Sequence[int]) -> tuple[Handover, ...]:
        launches = [self.module.launches[number] for number in numbers]
        return tuple(
            Handover(writer, written, reader, read)
            for reader, later in enumerate(launches)
            for writer, earlier in enumerate(launches[:reader])
            for written in earlier.kernel.outputs
            for read, name in later.bound.items()
            if name == earlier.bound[written]
        )

    def _group(self, numbers: Sequence[int]) -> Group | None:
        members, handovers = [self.alone[number] for number in numbers], self._handovers(numbers)
        if len(members) == 1:
            return Group(members, members[0].trace.cycles)
        key = tuple(map(_identity, members)), handovers
        if key not in self._tried:
            self._tried[key] = arranged(members, handovers)
        return self._tried[key]


def _identity(launch: PlannedLaunch) -> object:
    """Equal for launches that run alike: the very same Program, on the same tables."""
    return id(launch.program), *(table.tobytes() for table in launch.problem.integers.values())


def _can_overlap(earlier: Launch, later: Launch, can_wait: bool) -> bool:
    """A mover can wait for what it loads, but every engine may look a table up."""
    needed = {later.bound[own] for own in (later.kernel.tables if can_wait else later.bound)}
    return earlier.written.isdisjoint(needed) and later.written.isdisjoint(earlier.bound.values())
