"""Finds the plans that the model likes, and times them on this computer."""

import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from meshfold.backends.cpu.executable import Executable, Schedule
from meshfold.backends.cpu.module import check_kernel
from meshfold.dtypes import Array, Tensor
from meshfold.errors import Error
from meshfold.ir.splitting import split
from meshfold.plan.pins import Pins
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Tiling
from meshfold.search.bound import lower_bound
from meshfold.search.native.cost import CacheModel
from meshfold.search.native.space import NativeSpace
from meshfold.search.placements import Boundary
from meshfold.search.ranking import Ranking

_CLIMBERS = 2
"""Folds that are climbed. Over a few threads, folds differ little."""
_BLOCKS_KEPT = 100
"""For each family. Most are too like a better one to be finalists."""
_FINALISTS = 8
"""Each takes LLVM a good part of a second."""
_WORTH_A_TRY = 1.12
"""How much slower than the model's favourite a plan may look and still be timed."""
_ANOTHER_SIZE = 1.9
"""Blocks within this factor of each other behave alike."""
_ROUNDS = 5
"""The finalists take turns, so that a slow spell of the computer falls on all of them."""
_SECONDS_A_TURN = 0.004
_SECONDS_IN_ALL = 3.0
_HOPELESS = 1.15
"""A plan that is this far behind after two rounds drops out."""
_MOST_BYTES_TIMED = 1 << 30
_SAMPLE_SECONDS, _LONGEST_TIMED_SECONDS = 0.3, 10.0
"""What a sample is cut down to, and the most if it cannot be."""
_WAYS = (2, 3, 5, 7)
_SHORTEST_SIDE = 512
"""Of a sample, so that it has whole blocks and reuses them as the whole does."""


class Sample(NamedTuple):
    """One of so many equal parts of a problem's grid."""

    problem: Problem
    parts: int


def sample_of(problem: Problem) -> Sample | None:
    """The whole, or a part that is small enough to time. None if it has none."""
    parts = 1
    while not _is_small(problem):
        smaller = _part_of(problem)
        if not smaller:
            return Sample(problem, parts) if _is_small(problem, _LONGEST_TIMED_SECONDS) else None
        problem, parts = smaller.problem, parts * smaller.parts
    return Sample(problem, parts)


def _part_of(problem: Problem) -> Sample | None:
    """The longest axis that can be is cut, in the fewest ways."""
    kernel = problem.kernel
    if kernel.dims or any(storage.view for storage in problem.given_storage.values()):
        return None
    longest_first = sorted(kernel.grid, key=lambda axis: -kernel.extents[axis])
    for axis, ways in itertools.product(longest_first, _WAYS):
        if kernel.extents[axis] < ways * _SHORTEST_SIDE:
            continue
        if cut := split(kernel, axis, ways):
            return Sample(replace(problem, kernel=cut.kernel, given_storage={}), ways)
    return None


def _is_small(problem: Problem, seconds: float = _SAMPLE_SECONDS) -> bool:
    """Timing fills every tensor, and runs the whole kernel."""
    nbytes = sum(tensor.dtype.nbytes(tensor.size) for tensor in problem.tensors.values())
    least_seconds = problem.machine.seconds(lower_bound(problem, problem.default_placements).cycles)
    return nbytes <= _MOST_BYTES_TIMED and least_seconds <= seconds


def model_cycles(problem: Problem, plan: Plan) -> float:
    tiling = Tiling(problem, plan.levels)
    return float(CacheModel(tiling)(tiling, plan.tensors).cycles)


def finalists(problem: Problem, pins: Pins, constants: Collection[str], with_rivals: bool = True) -> list[Plan]:
    """The model's favourite, then the best few that differ from it and from each other."""
    check_kernel(problem)
    space = NativeSpace(problem, pins, lower_bound(problem, problem.default_placements), constants)
    ranking = Ranking(space, Boundary(), CacheModel, _BLOCKS_KEPT)
    ranked = ranking.best(space.starts())
    if not ranked:
        raise ranking.why_none()
    climbed = [ranking.climb(each, space.neighbours) for each in ranked[:_CLIMBERS]]
    best = min(climbed, key=lambda each: each.cycles)
    if not with_rivals:
        return [ranking.plan(best.family, best.choices[0].sizes)]
    families = ranking.best([*(each.family for each in climbed), *space.neighbours(best.family)])
    options = [(cycles, each.family, blocks) for each in families for cycles, blocks in each.choices]
    chosen: list[tuple[Plan, dict[str, int]]] = []
    for cycles, family, blocks in sorted(options, key=lambda option: option[0]):
        if len(chosen) == _FINALISTS or cycles > best.cycles * _WORTH_A_TRY:
            break
        if all(_differences(problem, (family, blocks), other) >= min(len(chosen), 2) for other in chosen):
            chosen.append((family, blocks))
    return list(itertools.starmap(ranking.plan, chosen))


def _differences(problem: Problem, *pair: tuple[Plan, dict[str, int]]) -> int:
    """A change of fold or of packing counts for two, as the model judges those least well."""
    (one, ours), (other, theirs) = ((family.levels[problem.machine.leaf], blocks) for family, blocks in pair)
    ratios = (max(ours[axis] / theirs[axis], theirs[axis] / ours[axis]) for axis in ours)
    packs = sum(one.moves[name].pack != other.moves[name].pack for name in one.moves)
    sizes = sum(int(math.log(ratio, _ANOTHER_SIZE)) for ratio in ratios)
    return 2 * (packs + (one.fold != other.fold)) + sizes + (one.registers != other.registers)


def measured_cycles(
    problem: Problem, executables: Sequence[Executable], advance: Callable[[float], None]
) -> list[float]:
    """The least time of each, taken in turns, or infinity if time ran out. Cycles are of the machine file's clock."""
    tensors = {name: _made_up(tensor) for name, tensor in problem.tensors.items()}
    schedules = [Schedule([(executable, tensors)]) for executable in executables]
    # One thread's own time is right even on a busy computer, where the system counts it finely enough.
    is_alone = sys.platform == "linux" and all(each.needs.threads == 1 for each in executables)
    clock = time.thread_time if is_alone else time.perf_counter
    times, deadline = [math.inf] * len(schedules), time.perf_counter() + _SECONDS_IN_ALL
    for turn in range(_ROUNDS):
        for number, schedule in enumerate(schedules):
            is_first_of_all = turn == number == 0
            has_hope = turn < 2 or times[number] < min(times) * _HOPELESS
            if is_first_of_all or (has_hope and time.perf_counter() < deadline):
                times[number] = min(times[number], _turn(schedule, clock))
        advance(0.3 / _ROUNDS)
    return [seconds / problem.machine.seconds(1) for seconds in times]


def _turn(schedule: Schedule, clock: Callable[[], float]) -> float:
    times: list[float] = []
    end = time.perf_counter() + _SECONDS_A_TURN
    while not times or time.perf_counter() < end:
        start = clock()
        try:
            schedule.run()
        except Error:
            end = 0  # Made-up indices may well be outside their tensors. The launch still ran to its end.
        times.append(clock() - start)
    return statistics.median_low(times)


def _made_up(tensor: Tensor) -> Array:
    """Integers are zeros, the likeliest index to be within bounds."""
    noise = np.random.default_rng(0).random(min(tensor.size, 1 << 14), np.float32) * tensor.dtype.is_float
    return np.resize(noise.astype(tensor.dtype.numpy), tensor.shape)
