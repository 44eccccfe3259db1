"""What a launch would take, by the closed-form model and a few families, wherever its tensors lie.

The decisions between launches compare hundreds of these, so none is searched in full.
"""

import itertools
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from meshfold.dtypes import Array
from meshfold.errors import Error
from meshfold.plan.pins import Pins
from meshfold.plan.plan import Placement, Plan
from meshfold.plan.problem import Problem
from meshfold.search.bound import lower_bound
from meshfold.search.placements import Boundary
from meshfold.search.ranking import Ranking
from meshfold.search.shards import shards, ways_across
from meshfold.search.space import Space
from meshfold.support.forking import cached_property

_STARTS, _STARTS_BESIDE_SHARDS = 6, 2
"""Of the promising folds, which come best first. Fewer are tried where some folds follow a tensor's shards."""

_WAYS_TO_SHARD = 4
_WASTE = 1.5
"""How much larger than the least a tensor's shards may be, for their padding and the cores that get none."""

_ROOM_FOR_ONE = 0.45
"""The share of a memory that a tensor can be expected to get. Its launch has others, and buffers."""

NEVER = 1e15
"""The cycles of a launch that does not fit."""


class Estimate:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.machine = problem, problem.machine
        self.bound = lower_bound(problem, problem.default_placements)
        self._space = Space(problem, Pins(problem, {}), self.bound)
        self._ranking = Ranking(self._space, Boundary())
        self._fronts: dict[frozenset[tuple[str, Placement]], tuple[Array, Array]] = {}

    def cycles(self, placed: Mapping[str, Placement], foreign_bytes: int = 0) -> float:
        """The other tensors are in the home memory. If nothing fits, it grows with what is lacking."""
        key = frozenset(placed.items())
        if key not in self._fronts:
            self._fronts[key] = self._front({**self.problem.default_placements, **placed})
        cycles, fullness = self._fronts[key]
        room = 1 - foreign_bytes / self.machine.memory(self.machine.holder or self.machine.leaf).usable
        fitting = cycles[fullness <= room]
        return float(fitting[0] if len(fitting) else NEVER * (1 + fullness.min(initial=2) - room))

    def at_ease(self, temporaries: Collection[str]) -> float:
        """With these tensors wherever suits it best."""
        tensors = [name for name in temporaries if self._is_small(name)]
        options = [{name: self.interleaved(name) for name in tensors}]
        if tensors:
            largest = max(tensors, key=lambda name: self.problem.tensors[name].size)
            for across in self.ways_to_shard(largest):
                options.append({name: shards(self.problem, name, across) or self.interleaved(name) for name in tensors})
        if self.cycles(options[0]) >= NEVER:  # Only then is the home memory worth its estimate.
            options.insert(0, {})
        return min(map(self.cycles, options))

    def interleaved(self, tensor: str) -> Placement:
        memory = self.machine.memory(self.machine.holder or self.machine.home)
        return replace(self.problem.default_placement(tensor), memory=memory.name)

    def ways_to_shard(self, tensor: str) -> list[int]:
        """The counts of shards across it that waste least, and 1, which keeps each row on one core."""
        problem, machine = self.problem, self.machine
        if machine.holder != machine.leaf or len(problem.levels) > 1 or problem.lengths:
            return []
        fewest_for: dict[Placement | None, int] = {}
        for across in ways_across(machine):
            fewest_for.setdefault(shards(problem, tensor, across), across)
        sizes = {across: problem.bytes_per_bank(tensor, at) for at, across in fewest_for.items() if at}
        least = sorted(sizes, key=lambda across: (sizes[across], across))[:_WAYS_TO_SHARD]
        ways = dict.fromkeys([1, *least] if 1 in sizes else least)
        return [across for across in ways if sizes[across] <= sizes[least[0]] * _WASTE]

    def _is_small(self, tensor: str) -> bool:
        if not self.machine.holder:
            return False
        room = self.machine.memory(self.machine.holder).usable * _ROOM_FOR_ONE
        return self.problem.bytes_per_instance(tensor, self.interleaved(tensor)) <= room

    @cached_property
    def _starts(self) -> list[Plan]:
        return list(itertools.islice(self._space.starts(), _STARTS))

    def _front(self, placements: Mapping[str, Placement]) -> tuple[Array, Array]:
        """The quickest plans first, each with how much of the holder it takes, which is less than any before it."""
        aligned = list(self._space.on_shards(placements))
        starts = self._starts[:_STARTS_BESIDE_SHARDS] if aligned else self._starts
        families = [self._space.streamed(each, placements) for each in (*aligned, *starts)]
        families.append(self._space.leanest((aligned or starts)[0]))
        found = [np.array([[NEVER], [np.inf]])]
        for family in families:
            with suppress(Error):  # The family is not legal.
                for _, (cycles, fullness, of_holder) in self._ranking.costs(family, placements):
                    others_fit = (fullness <= 1) | (fullness == of_holder)
                    found.append(np.stack([cycles, of_holder])[:, others_fit])
        cycles, fullness = np.concatenate(found, axis=1)
        quickest_first = np.lexsort([fullness, cycles])
        least_so_far = np.minimum.accumulate(fullness[quickest_first])
        _, records = np.unique(-least_so_far, return_index=True)
        front = quickest_first[records]
        return cycles[front], fullness[front]
