"""The block sizes worth trying for one fold, as arrays with a candidate to an element."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from meshfold.dtypes import Array
from meshfold.plan.pins import Pins
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div

_MOST_CANDIDATES = 6000
"""In one batch. Up to here, NumPy's time for each call matters more than the arrays' length."""
_FEWEST_SIZES, _MOST_SIZES = 3, 20
"""For one axis."""
_MOST_TRIPS = 4096
"""With more, a ragged last block is too small a part to matter."""


def block_choices(problem: Problem, shares: Mapping[str, int], pins: Pins) -> Iterator[dict[str, Array]]:
    """The cores' blocks, in batches that agree on which loops take a single step."""
    leaf = problem.machine.leaf
    free = [axis for axis in problem.axes if shares[axis] > problem.granules[axis]]
    most = max(_FEWEST_SIZES, min(_MOST_SIZES, int(_MOST_CANDIDATES ** (1 / max(len(free), 1)))))
    sizes = {}
    choose = _powers_of_two if problem.machine.core.datapath.blocks == "powers-of-two" else _sizes
    for axis in problem.axes:
        given = pins.get("levels", leaf, "blocks", axis) or problem.kernel.axes[axis].block
        sizes[axis] = np.array([given] if given else choose(shares[axis], problem.granules[axis], most))
    for single_steps in itertools.product((False, True), repeat=len(problem.loop_axes)):
        chosen = dict(sizes)
        for axis, is_single_step in zip(problem.loop_axes, single_steps, strict=True):
            chosen[axis] = sizes[axis][(sizes[axis] >= shares[axis]) == is_single_step]
        combinations = np.meshgrid(*chosen.values(), indexing="ij")
        blocks = {axis: each.ravel() for axis, each in zip(chosen, combinations, strict=True)}
        need = _least_bytes(problem, blocks)
        if len(need):
            # The smallest stay even if they cannot, so that a refusal can say by how much they miss.
            could_fit = need <= max(problem.machine.memory(leaf).usable, need.min())
            yield {axis: block[could_fit] for axis, block in blocks.items()}


def _sizes(share: int, granule: int, most: int) -> list[int]:
    """Sizes that cut a share evenly: from each band of sizes, the one that wastes least."""
    units = ceil_div(share, granule)
    even = {ceil_div(units, trips) for trips in range(1, min(units, _MOST_TRIPS) + 1)}
    even |= {1 << power for power in range(units.bit_length())}
    if len(even) > most:
        bands: dict[int, list[int]] = {}
        for size in sorted(even):
            bands.setdefault(round(math.log(size, units) * (most - 1)), []).append(size)

        def waste_then_oddness(size: int) -> tuple[int, int]:
            return -units % size, -(size & -size)

        even = {units} | {min(band, key=waste_then_oddness) for band in bands.values()}
    return [min(size * granule, share) for size in sorted(even)]


def _powers_of_two(share: int, granule: int, most: int) -> list[int]:
    """The last may be cut down to the share. If there are too many, every other is left out."""
    sizes = [min(granule << power, share) for power in range((ceil_div(share, granule) - 1).bit_length() + 1)]
    return sizes if len(sizes) <= most else sorted({*sizes[::2], sizes[-1]})


def _least_bytes(problem: Problem, blocks: Mapping[str, Array]) -> Array:
    """One block of each access."""
    total = np.zeros(len(next(iter(blocks.values()))) if blocks else 1)
    for named in problem.accesses.values():
        elements = math.prod(np.minimum(blocks.get(a, np.inf), problem.extents[a]) for a in sorted(named.access.axes))
        total += elements * problem.tensors[named.access.tensor].dtype.bytes_per_element
    return total
