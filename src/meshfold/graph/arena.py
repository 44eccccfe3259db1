"""Places tensors in one block of memory, so that those alive together never overlap."""

from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)

ALIGNMENT = 64


class Life(NamedTuple):
    nbytes: int
    first: int
    last: int
    """The launches from the one that writes it to the last that reads it."""


class Arena(Generic[Key]):
    """The largest first, each in the tightest gap: Pisarchyk and Lee's greedy by size (2020)."""

    def __init__(self, lives: Mapping[Key, Life]) -> None:
        self.lives = {
            key: life._replace(nbytes=-(-life.nbytes // ALIGNMENT) * ALIGNMENT) for key, life in lives.items()
        }
        self.offsets: dict[Key, int] = {}
        for key, life in sorted(self.lives.items(), key=lambda pair: -pair[1].nbytes):
            beside = ((at, self.lives[other]) for other, at in self.offsets.items())
            taken = sorted((at, at + x.nbytes) for at, x in beside if x.first <= life.last and life.first <= x.last)
            gaps, end = [], 0
            for start, stop in taken:
                gaps += [(start - end, end)] if start - end >= life.nbytes else []
                end = max(end, stop)
            self.offsets[key] = min(gaps)[1] if gaps else end

    @property
    def nbytes(self) -> int:
        return max((at + self.lives[key].nbytes for key, at in self.offsets.items()), default=0)

    @property
    def peak(self) -> int:
        """The most bytes that are alive at once, which no arena can be smaller than."""
        lives = self.lives.values()
        return max((sum(x.nbytes for x in lives if x.first <= life.first <= x.last) for life in lives), default=0)
