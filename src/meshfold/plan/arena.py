"""Places tensors in one block of memory, so that those alive together never overlap."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from meshfold.plan.tiling import round_up
from meshfold.support.forking import cached_property

ALIGNMENT = 64


class Life(NamedTuple):
    nbytes: int
    first: int
    last: int
    """The launches from the one that writes it to the last that reads it."""

    def overlaps(self, other: "Life") -> bool:
        return self.first <= other.last and other.first <= self.last


class Arena:
    """The largest first, each in the tightest gap: Pisarchyk and Lee's greedy by size (2020)."""

    def __init__(self, lives: Mapping[str, Life]) -> None:
        self.sizes = {name: life.nbytes for name, life in lives.items()}
        """Without the padding that aligns the next."""
        self.lives = {name: life._replace(nbytes=round_up(life.nbytes, ALIGNMENT)) for name, life in lives.items()}
        self.offsets: dict[str, int] = {}
        for name in sorted(self.lives, key=lambda name: -self.lives[name].nbytes):
            self.offsets[name] = self._tightest_gap(self.lives[name])

    def _tightest_gap(self, life: Life) -> int:
        neighbours = [name for name in self.offsets if self.lives[name].overlaps(life)]
        gaps, end = [], 0
        for neighbour in sorted(neighbours, key=self.offsets.__getitem__):
            room = self.offsets[neighbour] - end
            if room >= life.nbytes:
                gaps.append((room, end))
            end = max(end, self.end_of(neighbour))
        return min(gaps)[1] if gaps else end

    def end_of(self, name: str) -> int:
        return self.offsets[name] + self.lives[name].nbytes

    @property
    def nbytes(self) -> int:
        return max(map(self.end_of, self.offsets), default=0)

    @cached_property
    def depths(self) -> Counter[int]:
        """For each launch, how much of it is in use, up to the end of the last tensor that lives then."""
        depths = Counter[int]()
        for name, life in self.lives.items():
            end = self.end_of(name)
            for launch in range(life.first, life.last + 1):
                depths[launch] = max(depths[launch], end)
        return depths

    @property
    def peak(self) -> int:
        return peak_of(self.lives)


def peak_of(lives: Mapping[str, Life]) -> int:
    """The most bytes that are alive at once, which no arena can be smaller than."""
    changes = Counter[int]()
    for life in lives.values():
        changes[life.first] += life.nbytes
        changes[life.last + 1] -= life.nbytes
    return max(accumulate(changes[number] for number in sorted(changes)), default=0)
