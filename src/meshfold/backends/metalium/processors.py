"""Which of a core's processors runs each engine. That decides its NoC, and may differ from core to core."""

from collections import defaultdict
from collections.abc import Collection
from itertools import product

from meshfold.backends.metalium.resources import Resources
from meshfold.ir import flow
from meshfold.machine.machine import COMPUTE

Rectangle = tuple[int, int, int, int]
"""Left, top, right and bottom, all included."""
Placement = dict[str, list[Rectangle]]
"""The cores on which a kernel runs as 'noc0', as 'noc1' or as 'compute'."""


def place_engines(resources: Resources) -> dict[flow.EngineOp, Placement]:
    placements: dict[flow.EngineOp, Placement] = {}
    for op in resources.program.engines:
        cores = defaultdict(list)
        for core in resources.cores:
            cores[_processor(op.engine.data, core, resources)].append(core)
        placements[op] = {processor: rectangles(each) for processor, each in cores.items()}
    return placements


def has_a_processor_each(resources: Resources) -> bool:
    """Whether, on every core, each engine can have a processor to itself."""
    engines = [op.engine.data for op in resources.program.engines]
    is_uniform = all(engine.network.is_const for engine in engines)
    for core in [(0, 0)] if is_uniform else resources.cores:
        wanted = {_processor(engine, core, resources) for engine in engines}
        if len(wanted) < len(engines) or not wanted <= {"compute", "noc0", "noc1"}:
            return False
    return True


def _processor(engine: flow.Engine, core: tuple[int, int], resources: Resources) -> str:
    network = engine.network.at({resources.x: core[0], resources.y: core[1]})
    return "compute" if engine.name == COMPUTE else f"noc{network}"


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
