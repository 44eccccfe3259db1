"""Which of a core's processors runs each engine. That decides its NoC, and may differ from core to core."""

from collections import defaultdict
from collections.abc import Collection
from itertools import product

from meshfold.backends.metalium.resources import Resources
from meshfold.ir import flow, tile
from meshfold.machine.machine import COMPUTE

Rectangle = tuple[int, int, int, int]
"""Left, top, right and bottom, all included."""
Placement = dict[str, list[Rectangle]]
"""The cores on which a kernel runs as 'noc0', as 'noc1' or as 'compute'."""


def place_engines(resources: Resources) -> dict[flow.EngineOp, Placement]:
    placements: dict[flow.EngineOp, Placement] = {}
    taken: set[tuple[str, int, int]] = set()
    for op in resources.program.engines:
        engine, cores = op.engine.data, defaultdict(list)
        for x, y in product(range(resources.columns), range(resources.rows)):
            network = engine.network.at({resources.x: x, resources.y: y})
            processor = "compute" if engine.name == COMPUTE else f"noc{network}"
            if network > 1 or (processor, x, y) in taken:
                raise tile.refuse(
                    resources.program,
                    f"on Metalium each of two movers keeps to a NoC of its own, unlike {engine.name}. Plan for "
                    "wormhole or blackhole with their own movers.",
                )
            taken.add((processor, x, y))
            cores[processor].append((x, y))
        placements[op] = {processor: rectangles(each) for processor, each in cores.items()}
    return placements


def rectangles(cores: Collection[tuple[int, int]]) -> list[Rectangle]:
    """Disjoint rectangles that hold exactly these cores."""
    remaining, found = set(cores), []
    while remaining:
        left, top = right, bottom = min(remaining)
        while (left, bottom + 1) in remaining:
            bottom += 1
        while all((right + 1, y) in remaining for y in range(top, bottom + 1)):
            right += 1
        remaining -= set(product(range(left, right + 1), range(top, bottom + 1)))
        found.append((left, top, right, bottom))
    return found
