"""Which of a model's launches become one: each with the only reader of its result, or a like reader of its input.

A merged launch stands where the first of its parts did. Its plan's `merges` counts the others from there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshfold.errors import Error
from meshfold.ir.merging import merged
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.tile import Kernel

Merges = tuple[int, ...]

Gain = Callable[[Sequence[int], Launch, Launch, Launch], bool]
"""Whether a merged launch is quicker than its two parts. It is given the numbers of all that it carries out."""

_MOST_PARTS = 4
"""Each further one is seldom worth the time that it takes to judge."""


def choose_merges(module: Module, gains: Gain) -> list[Merges]:
    """For each launch that is left."""
    merger, chosen = _Merger(module), []
    for first in merger.remaining():
        launch, parts = module.launches[first], [first]
        while len(parts) < _MOST_PARTS:
            found = merger.first_gain(launch, parts, gains)
            if not found:
                break
            number, launch = found
            parts.append(number)
            merger.places[number] = first
        chosen.append(tuple(number - first for number in parts[1:]))
    return chosen


def with_merges(module: Module, merges_of: Callable[[int], Merges]) -> tuple[Module, list[int]]:
    """`merges_of` is asked for each launch that is left. With the Module, the number that each had before."""
    merger = _Merger(module)
    launches: list[Launch] = []
    firsts = []
    for first in merger.remaining():
        launch, parts = module.launches[first], [first]
        for offset in merges_of(len(launches)):
            number, candidates = first + offset, merger.candidates(launch, parts)
            whole = merger.joined(launch, number) if number in candidates else None
            if whole is None:
                able = [str(other - first) for other in candidates if merger.joined(launch, other)]
                remedy = f"Next it could merge {' or '.join(able)}." if able else "Leave that out."
                raise Error(f"launches.{len(launches)}.merges has {offset}, which it cannot merge. {remedy}")
            launch = whole
            parts.append(number)
            merger.places[number] = first
        launches.append(launch)
        firsts.append(first)
    if len(launches) == len(module.launches):
        return module, firsts
    unused = merger.uses.keys() - {name for launch in launches for name in launch.bound.values()}
    variables = {name: variable for name, variable in module.variables.items() if name not in unused}
    return replace(module, variables=variables, launches=launches), firsts


class _Source(NamedTuple):
    """A tensor of the first or the second of two launches, by that one's name for it."""

    side: int
    own: str


class _Merged(NamedTuple):
    kernel: Kernel
    sources: dict[str, _Source]


class _Merger:
    def __init__(self, module: Module) -> None:
        self.module, self.launches = module, module.launches
        self.places = list(range(len(module.launches)))
        """Where each launch now stands."""
        self.uses: defaultdict[str, list[int]] = defaultdict(list)
        self.writers: defaultdict[str, list[int]] = defaultdict(list)
        for number, launch in enumerate(module.launches):
            for name in dict.fromkeys(launch.bound.values()):
                self.uses[name].append(number)
            for name in launch.written:
                self.writers[name].append(number)
        self._known: dict[object, _Merged | None] = {}

    def remaining(self) -> Iterator[int]:
        return (number for number in range(len(self.launches)) if self.places[number] == number)

    def candidates(self, launch: Launch, parts: Sequence[int]) -> list[int]:
        """The later launches that touch one of its tensors, and that could run as early as it does."""
        if not launch.labels:
            return []
        near = {number for name in launch.bound.values() for number in self.uses[name] if number > parts[-1]}
        unmerged = (number for number in sorted(near) if self.places[number] == number)
        in_entry = (number for number in unmerged if self.launches[number].entry == launch.entry)
        return [number for number in in_entry if self._can_move(number, to=parts[0])]

    def first_gain(self, launch: Launch, parts: Sequence[int], gains: Gain) -> tuple[int, Launch] | None:
        """The earliest launch that is worth merging in, and the result."""
        for number in self.candidates(launch, parts):
            whole = self.joined(launch, number)
            if whole and gains([*parts, number], launch, self.launches[number], whole):
                return number, whole
        return None

    def _can_move(self, number: int, to: int) -> bool:
        if any(self.places[writer] >= to for writer in self.module.awaited_by(self.launches[number]) if writer >= 0):
            return False
        for name in self.launches[number].bound.values():
            # A reader may pass other readers, of which a table that all layers share has very many.
            rivals = self.uses[name] if number in self.writers[name] else self.writers[name]
            if any(to < self.places[other] < number for other in rivals):
                return False
        return True

    def joined(self, launch: Launch, number: int) -> Launch | None:
        """At most one tensor may pass between them, and only one that nothing else uses."""
        later = self.launches[number]
        passed = launch.written.intersection(later.bound.values())
        if len(passed) > 1 or not later.written.isdisjoint(launch.bound.values()):
            return None
        if passed:
            (name,) = passed
            is_private = self.module.variables[name].role is Role.TEMPORARY and len(self.uses[name]) == 2
            return self._merged(launch, later, name) if is_private and name not in self.module.exchanged else None
        return self._merged(launch, later, "")

    def _merged(self, first: Launch, second: Launch, passed: str) -> Launch | None:
        """Like layers get the very same kernel."""
        pair = first, second
        sources = {name: _Source(side, own) for side, launch in enumerate(pair) for own, name in launch.bound.items()}
        key = first.kernel, second.kernel, tuple(map(sources.get, [*first.bound.values(), passed]))
        if key not in self._known:
            self._known[key] = None
            if whole := merged(first, second, passed):
                self._known[key] = _Merged(whole.kernel, {own: sources[name] for own, name in whole.bound.items()})
        known = self._known[key]
        if not known:
            return None
        bound = {own: pair[source.side].bound[source.own] for own, source in known.sources.items()}
        labels = tuple(dict.fromkeys([*first.labels, *second.labels]))
        return replace(second, kernel=known.kernel, bound=bound, labels=labels)
