"""Which sizes of a graph under `torch.compile` become run-time lengths, and with what capacities.

Dynamo says which sizes may vary, but not how far, and with `dynamic=True` it says so of nearly all. So a size becomes
a length at once only if there are few such, and otherwise when it is seen to change. Sizes that have always been
equal are one length. Capacities leave much room, so that growing shapes are planned for a few times in all.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from meshfold.ir.lengths import Lengths

_FEW = 2
_ROOM, _LEAST_CAPACITY = 4, 256
"""A length gets this many times its size. One that is the only one gets at least so much."""


class Place(NamedTuple):
    argument: int
    dimension: int | None
    """None for an argument that is a number."""


class Varying(NamedTuple):
    names: dict[Place, str]
    capacities: dict[str, int]

    def lengths(self, sizes: Mapping[Place, int]) -> Lengths | None:
        """None unless they fit."""
        lengths: dict[str, int] = {}
        for place, name in self.names.items():
            if lengths.setdefault(name, sizes[place]) != sizes[place] or not 2 <= sizes[place] <= self.capacities[name]:
                return None
        return lengths


FIXED = Varying({}, {})


class History:
    def __init__(self, placeholders: Sequence[Any], owned: Sequence[bool]) -> None:
        self.places: list[Place] = []
        for number, placeholder in enumerate(placeholders):
            example = None if owned[number] else placeholder.meta.get("example_value")
            sizes = dict(enumerate(example.shape)) if isinstance(example, torch.Tensor) else {None: example}
            symbolic = (
                d for d, size in sizes.items() if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
            )
            self.places += [Place(number, dimension) for dimension in symbolic]
        self._seen: list[Mapping[Place, int]] = []

    def sizes(self, arguments: Sequence[Any]) -> dict[Place, int]:
        return {Place(n, d): arguments[n] if d is None else arguments[n].shape[d] for n, d in self.places}

    def varying(self, sizes: Mapping[Place, int]) -> Varying:
        """For a call that nothing planned so far can serve."""
        self._seen.append(sizes)
        alike: defaultdict[tuple[int, ...], list[Place]] = defaultdict(list)
        for place in (place for place in self.places if sizes[place] >= 2):  # PyTorch takes 0 and 1 for special.
            alike[tuple(each[place] for each in self._seen)].append(place)
        chosen = [past for past in alike if len(alike) <= _FEW or len(set(past)) > 1]
        least = _LEAST_CAPACITY if len(chosen) == 1 else 1
        names = {place: f"length{number}" for number, past in enumerate(chosen) for place in alike[past]}
        rooms = (max(least, 1 << (max(past) * _ROOM - 1).bit_length()) for past in chosen)
        return Varying(names, {f"length{number}": room for number, room in enumerate(rooms)})
