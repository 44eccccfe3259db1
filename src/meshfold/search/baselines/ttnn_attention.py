"""How TTNN splits attention and flash decoding over cores, at whichever chunk sizes simulate fastest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from meshfold.plan.grid import Grid
from meshfold.plan.pins import changed
from meshfold.plan.plan import LevelPlan, MeshDimension, Mode, Move, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div
from meshfold.search.baselines.sweep import fastest
from meshfold.search.baselines.ttnn_matmul import axes_of

CHUNKS = (32, 64, 128, 256, 512, 1024)
_SIMULATED = 4


def attention_plan(problem: Problem, is_expert: bool = False) -> Plan:
    return fastest(problem, _plans(problem, is_expert), _SIMULATED * (1 + is_expert))


def _plans(problem: Problem, is_expert: bool) -> Iterator[Plan]:
    queries, _, keys = axes_of(problem)
    if problem.extents.get(queries, 1) <= CHUNKS[0] and keys in problem.splittable:
        for plan in _decode_plans(problem):
            yield from [plan, with_values_on_noc1(problem, plan)] if is_expert else [plan]
        return
    for chunks in itertools.product(CHUNKS, CHUNKS):
        yield prefill_plan(problem, *chunks)
        if is_expert:
            yield from (prefill_plan(problem, *chunks, is_even=True, chains=chains) for chains in (False, True))


def with_values_on_noc1(problem: Problem, plan: Plan) -> Plan:
    leaf, (_, writer) = problem.machine.leaf, problem.machine.core.movers
    values = [name for name, named in problem.accesses.items() if not named.is_store][-1]
    return changed(plan, ("levels", leaf, "moves", values, "mover"), writer)


def _spread_in_order(problem: Problem, counts: dict[str, int]) -> dict[str, int]:
    spread, cores = dict[str, int](), problem.machine.instances(problem.machine.leaf)
    for axis, count in counts.items():
        spread[axis] = min(cores // math.prod(spread.values()), count)
    return spread


def _spread_evenly(problem: Problem, counts: dict[str, int]) -> dict[str, int]:
    """The streaming kernel deals chunks over all the cores. This is the fold that comes nearest to that."""
    cores = problem.machine.instances(problem.machine.leaf)
    useful = (sorted({ceil_div(count, share) for share in range(1, count + 1)}) for count in counts.values())
    spreads = (ways for ways in itertools.product(*useful) if math.prod(ways) <= cores)

    def waves_then_idle_cores(ways: tuple[int, ...]) -> tuple[int, int, tuple[int, ...]]:
        return math.prod(map(ceil_div, counts.values(), ways)), cores - math.prod(ways), ways[::-1]

    return dict(zip(counts, min(spreads, key=waves_then_idle_cores), strict=True))


def prefill_plan(
    problem: Problem, query_chunk: int, key_chunk: int, is_even: bool = False, chains: bool = False
) -> Plan:
    """Batches, then heads, then query chunks are spread. Cores that share a head pass its keys on.

    Causal ones do so only with `chains`, and then only between those that have the same queries.
    """
    queries, _, keys = axes_of(problem)
    counts = {
        axis: ceil_div(problem.extents[axis], query_chunk if axis == queries else 1) for axis in problem.kernel.grid
    }
    spread = (_spread_evenly if is_even else _spread_in_order)(problem, counts)
    plan = _plan(problem, spread, {queries: query_chunk, keys: key_chunk})
    level = plan.levels[problem.machine.leaf]
    if problem.stops:  # TTNN mirrors chunks only when each core has an even number. Always doing so is no slower.
        level = replace(level, deal="snake")
    grid = Grid.of(problem.machine.leaf, level)
    row = grid.lattice(grid.dimensions_of(queries))
    share: Mode = "multicast" if row and row.rows == 1 and row.is_rectangle and not problem.stops else "forward"
    sharing = {queries}
    if problem.stops:
        sharing = counts.keys() - {queries} if chains else set()
    moves = dict(level.moves)
    for name, named in problem.accesses.items():
        dimensions = grid.dimensions_without(named.access.axes)
        modes = tuple(share if level.fold[dimension].axis in sharing else "separate" for dimension in dimensions)
        moves[name] = replace(moves[name], share=modes or ("separate",))
    return replace(plan, levels={problem.machine.leaf: replace(level, moves=moves)})


def _decode_plans(problem: Problem) -> Iterator[Plan]:
    """The cores of a key head share its cache, and merge in a tree."""
    queries, _, keys = axes_of(problem)
    heads = {axis: problem.extents[axis] for axis in problem.kernel.grid if axis != queries}
    for chunk in CHUNKS:
        chunks = ceil_div(problem.extents[keys], chunk)
        spread = _spread_in_order(problem, heads | {keys: chunks})
        spread[keys] = ceil_div(chunks, ceil_div(chunks, spread[keys]))
        yield _plan(problem, spread, {queries: CHUNKS[0], keys: chunk})


def _plan(problem: Problem, spread: dict[str, int], sizes: dict[str, int]) -> Plan:
    machine = problem.machine
    reader, writer = machine.core.movers
    level = LevelPlan(
        blocks={axis: sizes.get(axis, 1) for axis in problem.axes},
        order=problem.kernel.grid,
        fold=tuple(MeshDimension(axis, size) for axis, size in spread.items() if size > 1),
        width=machine.array(machine.leaf).shape[0],
        moves={name: Move(writer, 1) if named.is_store else Move(reader) for name, named in problem.accesses.items()},
    )
    return Plan(problem.kernel.title.data, {machine.leaf: level}, problem.default_placements)
