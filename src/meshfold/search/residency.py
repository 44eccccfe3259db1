"""Where each temporary lies between its launches: in the home memory, or on chip, interleaved or in shards.

A tensor's place changes the time of its writer and of all its readers, and takes room from every launch that it
outlasts. So places are judged by the estimates of all launches together.

1. All that fit start on chip, interleaved.
2. Tensors of equally many rows take each way of sharding together, as one alone would gain little.
3. Each tensor then tries every place by itself.

Like layers' tensors form one class, and move together.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from meshfold.ir.module import Module
from meshfold.plan.arena import Arena, Life
from meshfold.plan.plan import Placement
from meshfold.search.estimates import NEVER, Estimate
from meshfold.search.shards import shards

_FIRST_SHARE = 0.8
"""Of the memory, for tensors at the start. Buffers need the rest."""

_WAYS_FOR_A_GROUP = 4
"""Of sharding, those that suit most of its tensors."""

_LEAST_GAIN = 0.002
"""Of the time of the launches that a move touches. Each new place may cost a search."""

_WORTH_MOVING = 0.003
"""The share of a model's time that a tensor's launches must have, for it to be tried by itself."""


class _Class(NamedTuple):
    """Tensors that like launches use in like ways."""

    uses: tuple[tuple[Estimate, str], ...]
    is_forced: bool
    """Whether the user wants them on chip."""


class _Launches(NamedTuple):
    """Those whose times are the same, wherever tensors lie."""

    estimate: Estimate
    own: tuple[tuple[str, _Class], ...]
    outlasting: tuple[_Class, ...]
    """Other launches' tensors, which take room meanwhile."""
    fixed: tuple[tuple[str, Placement], ...]
    fixed_bytes: int

    @property
    def classes(self) -> tuple[_Class, ...]:
        return *self.outlasting, *(each for _, each in self.own)


Places = Mapping[_Class, Placement | None]
"""None is the home memory."""


def choose_residency(
    module: Module,
    estimates: Sequence[Estimate],
    free: Collection[str],
    forced: Collection[str],
    fixed: Mapping[str, Placement],
) -> dict[str, Placement]:
    """The placements of those of the `free` variables that stay on chip. The `fixed` ones are there already."""
    return _Residency(module, estimates, free, forced, fixed).search()


class _Residency:
    def __init__(
        self,
        module: Module,
        estimates: Sequence[Estimate],
        free: Collection[str],
        forced: Collection[str],
        fixed: Mapping[str, Placement],
    ) -> None:
        uses: defaultdict[str, list[tuple[Estimate, str]]] = defaultdict(list)
        for launch, estimate in zip(module.launches, estimates, strict=True):
            for own, name in launch.bound.items():
                uses[name].append((estimate, own))
        self.module, self.estimates, self.fixed, self.lifetimes = module, estimates, fixed, module.lifetimes
        self.classes = {name: _Class(tuple(uses[name]), name in forced) for name in free}
        self.fixed_sizes = {name: _size(_Class(tuple(uses[name]), True), at) for name, at in fixed.items()}
        machine = estimates[0].machine
        self.room = machine.memory(machine.holder or machine.leaf).usable

        living: defaultdict[int, list[str]] = defaultdict(list)
        for name in (*free, *fixed):
            for number in range(self.lifetimes[name].first, self.lifetimes[name].last + 1):
                living[number].append(name)
        self.kinds = [self._kind(number, living[number]) for number in range(len(estimates))]
        self.counts = Counter(self.kinds)

    def _kind(self, number: int, living: list[str]) -> _Launches:
        bound, classes = self.module.launches[number].bound, self.classes
        others = [name for name in living if name not in bound.values()]
        return _Launches(
            self.estimates[number],
            own=tuple((own, classes[name]) for own, name in bound.items() if name in classes),
            outlasting=tuple(classes[name] for name in others if name in classes),
            fixed=tuple((own, self.fixed[name]) for own, name in bound.items() if name in self.fixed),
            fixed_bytes=sum(self.fixed_sizes.get(name, 0) for name in others),
        )

    def search(self) -> dict[str, Placement]:
        classes = list(dict.fromkeys(self.classes.values()))
        places: Places = {each: _interleaved(each) for each in classes}
        while crowded := self._overflowing(places, self.room * _FIRST_SHARE):
            places = {**places, crowded: None}

        groups = _by_rows(classes)
        ways = list(map(_ways_to_shard, groups))
        for group, its_ways in zip(groups, ways, strict=True):
            resident = [each for each in group if places[each]]
            places = self._best(places, ({each: _sharded(each, across) for each in resident} for across in its_ways))

        total = min(self._cycles(places, self.counts), NEVER)
        for group, its_ways in zip(groups, ways, strict=True):
            for each in group:
                places = self._moved_alone(places, each, its_ways, total)

        while crowded := self._crowding(places):
            places = {**places, crowded: None}
        return {name: at for name, each in self.classes.items() if (at := places[each])}

    def _moved_alone(self, places: Places, tensors: _Class, ways: Sequence[int], total: float) -> Places:
        """Tensors that matter little to the `total` time are tried only if they are off chip, and only interleaved."""
        matters = self._cycles(places, self._touching([tensors])) > _WORTH_MOVING * total
        if places[tensors] and not matters:
            return places
        options: list[Placement | None] = [_interleaved(tensors)]
        if matters:
            options += [_sharded(tensors, across) for across in ways]
        if not tensors.is_forced:
            options.append(None)
        return self._best(places, ({tensors: at} for at in options))

    def _best(self, places: Places, moves: Iterable[Places]) -> Places:
        for move in moves:
            moved, touched = {**places, **move}, self._touching(move)
            if moved != places and self._cycles(moved, touched) < self._cycles(places, touched) * (1 - _LEAST_GAIN):
                places = moved
        return places

    def _touching(self, classes: Collection[_Class]) -> list[_Launches]:
        return [kind for kind in self.counts if any(each in classes for each in kind.classes)]

    def _cycles(self, places: Places, kinds: Iterable[_Launches]) -> float:
        return sum(self.counts[kind] * self._cycles_of(kind, places) for kind in kinds)

    def _cycles_of(self, kind: _Launches, places: Places, gaps: int = 0) -> float:
        placed = {own: at for own, each in kind.own if (at := places[each])} | dict(kind.fixed)
        return kind.estimate.cycles(placed, self._foreign_bytes(kind, places) + gaps)

    def _foreign_bytes(self, kind: _Launches, places: Places) -> int:
        return kind.fixed_bytes + sum(_size(each, places[each]) for each in kind.outlasting)

    def _arena(self, places: Places) -> Arena:
        sizes = {each: _size(each, at) for each, at in places.items() if at}
        of_tensors = {name: sizes[each] for name, each in self.classes.items() if each in sizes} | self.fixed_sizes
        return Arena({name: Life(nbytes, *self.lifetimes[name]) for name, nbytes in of_tensors.items()})

    def _overflowing(self, places: Places, room: float) -> _Class | None:
        """A class to move out, if the tensors that live together take more than `room`."""
        for kind in self.counts:
            largest = _largest(kind, places) if _bytes_in_use(kind, places) > room else None
            if largest:
                return largest
        return None

    def _crowding(self, places: Places) -> _Class | None:
        """The same if a launch does not fit, with the gaps that the arena leaves between tensors."""
        depths = self._arena(places).depths
        for kind, depth in dict.fromkeys((kind, depths[number]) for number, kind in enumerate(self.kinds)):
            gaps = depth - _bytes_in_use(kind, places)
            largest = _largest(kind, places) if self._cycles_of(kind, places, gaps) >= NEVER else None
            if largest:
                return largest
        return None


def _by_rows(classes: Iterable[_Class]) -> list[list[_Class]]:
    """Groups whose tensors have equally many rows, the largest first."""
    groups: defaultdict[object, list[_Class]] = defaultdict(list)
    for each in sorted(classes, key=lambda each: -_size(each, _interleaved(each))):
        estimate, own = each.uses[0]
        groups[estimate.problem.tensors[own].shape[:-1]].append(each)
    return list(groups.values())


def _ways_to_shard(group: Sequence[_Class]) -> list[int]:
    """Counts of shards across. What lies in rows is never cut across, so it has a say only if it is the largest."""
    voters = (each.uses[0] for each in group if _interleaved(each).format == "tiles" or each is group[0])
    votes = Counter(across for estimate, own in voters for across in estimate.ways_to_shard(own))
    return [across for across, _ in votes.most_common(_WAYS_FOR_A_GROUP)]


def _bytes_in_use(kind: _Launches, places: Places) -> int:
    return kind.fixed_bytes + sum(_size(each, places[each]) for each in kind.classes)


def _largest(kind: _Launches, places: Places) -> _Class | None:
    """Of those on chip that may leave. Among equals, one that only outlasts the launch goes first."""
    movable = [each for each in kind.classes if places[each] and not each.is_forced]
    return max(movable, key=lambda each: _size(each, places[each]), default=None)


def _interleaved(tensors: _Class) -> Placement:
    estimate, own = tensors.uses[0]
    return estimate.interleaved(own)


def _sharded(tensors: _Class, across: int) -> Placement:
    estimate, own = tensors.uses[0]
    is_fixed = not any(each.problem.lengths for each, _ in tensors.uses)
    return (shards(estimate.problem, own, across) if is_fixed else None) or _interleaved(tensors)


def _size(tensors: _Class, placement: Placement | None) -> int:
    estimate, own = tensors.uses[0]
    return estimate.problem.bytes_per_instance(own, placement) if placement else 0
