"""A few plans cover a run-time length: each launch that has one becomes several, for ranges that halve.

    launch for tokens to 4096      =>      one for 2049 to 4096; one for 1025 to 2048; ...

Any plan serves shorter lengths too, but its folds and blocks suit the longest.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from meshfold.ir.binding import with_lengths
from meshfold.ir.expr import dim
from meshfold.ir.lengths import dims_of
from meshfold.ir.module import Launch, Module
from meshfold.ir.ranges import simplify
from meshfold.machine.machine import Machine
from meshfold.plan.tiling import ceil_div, round_up

_HALVINGS = 3
"""The last range then takes in an eighth of the maximum."""
_SHORTEST = 32
"""A tile's rows. Shorter lengths take as long."""
_NATIVE_RATIO = 16
"""A processor wastes nothing on a block that is partly filled, so its plans suit far wider ranges."""


def in_ranges(module: Module, machine: Machine) -> Module:
    narrowed = cache(lambda kernel, name, most: with_lengths(kernel, {name: dim(name, most)}))

    def launches_for(launch: Launch) -> Iterator[Launch]:
        if not (dims := dims_of(launch.kernel.lengths.values())):
            yield launch
            return
        name = max(dims, key=dims.__getitem__)
        length, ends = dim(name, dims[name]), _ends(dims[name], machine)
        for most, shorter in zip(ends, [*ends[1:], 0], strict=True):
            kernel = launch.kernel if most == ends[0] else narrowed(launch.kernel, name, most)
            yield replace(launch, kernel=kernel, when=simplify((length > shorter) & (length <= most), {}))

    return replace(module, launches=[each for launch in module.launches for each in launches_for(launch)])


def _ends(longest: int, machine: Machine) -> list[int]:
    """Of each range, the longest first."""
    ratios = [_NATIVE_RATIO] if machine.is_native else [2 ** (halving + 1) for halving in range(_HALVINGS)]
    ends = {round_up(ceil_div(longest, ratio), _SHORTEST) for ratio in ratios if longest >= ratio * _SHORTEST // 2}
    if not machine.is_native and longest >= _SHORTEST * _NATIVE_RATIO:
        ends.add(_SHORTEST)
    return [longest, *sorted((end for end in ends if end < longest), reverse=True)]
