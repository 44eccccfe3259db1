"""The search, from top to bottom.

1. `folds` picks a few dozen promising ways to spread the kernel's axes over each level's array.
2. `space` makes a family of each: every decision but the cores' blocks.
3. `ranking` finds a family's best blocks by the closed-form model (`cost`), on thousands at once.
4. The best families climb through their `neighbourhood`, a decision at a time, while the model says that they gain.
5. In the `contest` the best few plans are simulated, and the winner climbs again with the simulator as judge.

Plans that were found for like machines (`hints`) join the starts. Untuned, they take the place of steps 1 to 4.
For another objective than time, a score (`objective`) stands wherever cycles do.

Effort is limited by counts, never by the clock, so the same inputs always give the same plan.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from meshfold.lowering.pipeline import lower
from meshfold.plan.pins import Pins
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Tiling
from meshfold.search.bound import lower_bound
from meshfold.search.contest import SHARE_OF_PROGRESS, WORTH_A_TRY, CanEmit, Contest, any_program
from meshfold.search.cost import Model
from meshfold.search.hints import family_of
from meshfold.search.neighbourhood import Neighbourhood
from meshfold.search.placements import Boundary
from meshfold.search.ranking import Candidate, Ranking
from meshfold.search.shards import is_in_slabs
from meshfold.search.space import Space
from meshfold.search.trial import Trial, in_full, simulated

_FOLDS_EXPLORED = 6
"""How many of the best starts try the large steps. The model's order of folds is seldom off by more."""
_CLIMBERS = 2
"""How many of those then try every small step, which takes far longer."""
_PLAIN_FINALISTS = 2
_WORTH_SEARCHING = 0.005
"""The least that a kernel must stand to gain, as a part of its model's time, to climb and to have rivals."""
_BLOCKS_TRIED, _BLOCKS_WITH_HINTS = 3, 8
"""Of the leader's family. A search that is given hints is to confirm a result, so it looks further."""
_LONG_RUN_BYTES = 600e6
"""A run is long if the banks could deliver this much even in the least time that it can take."""


def search(
    problem: Problem,
    pins: Pins,
    boundary: Boundary,
    advance: Callable[[float], None] = lambda fraction: None,
    tune: bool = True,
    can_emit: CanEmit = any_program,
    stake: float = 0.0,
    hints: Sequence[Plan] = (),
) -> list[Trial]:
    """The plans that were simulated, best first. Raises Error if none is legal and fits.

    Without `tune`, only the model's favourite is. Plans that cannot be emitted count only if no other is found.
    A kernel that can gain only a small part of `stake` gets less effort.
    """
    space = Space(problem, pins, lower_bound(problem, problem.default_placements))
    ranking = Ranking(space, boundary, blocks_kept=_BLOCKS_WITH_HINTS if hints and tune else _BLOCKS_TRIED)
    new_contest = partial(Contest, ranking, advance, may_sample=is_long(problem))
    free = [name for name, placement in boundary.placements(problem, {}).items() if placement is None]
    near_data = _families_near_their_data(space, boundary, free)
    hinted = ranking.best(family_of(problem, hint) for hint in hints)
    if hinted and not tune:
        contest = new_contest(can_emit, 1.0)
        contest.enter_near_best(ranking.best([*_families(hinted), *near_data]))
        if contest.trials:
            return contest.results()

    # Steps 1 to 3.
    starts = [*space.starts(), *near_data, *_families(hinted)]
    ranked = ranking.best(starts) or ranking.best(map(space.leanest, starts))
    if not ranked:
        raise ranking.why_none()
    worth = min(1.0, max(0.0, ranked[0].cycles - space.bound.cycles) / stake) if stake else 1.0
    tune = tune and worth > _WORTH_SEARCHING

    # Step 4.
    if _breadth(_FOLDS_EXPLORED, worth) < _FOLDS_EXPLORED:
        # Few will climb, so the usual end of a climb is tried at once.
        streamed = (space.streamed(each.family, boundary.given) for each in ranked[:_FOLDS_EXPLORED])
        ranked = ranking.best([*_families(ranked), *streamed])
    climbed = _climbed(ranking, ranked, worth)
    advance(1 - SHARE_OF_PROGRESS)

    # Step 5. The model's favourites are where its errors gather, so plainer plans compete too.
    finalists = list(filter(None, itertools.chain(*itertools.zip_longest(climbed, _plainest(ranked)))))
    share_of_effort = max(worth, _WORTH_SEARCHING)
    contest = new_contest(can_emit, share_of_effort)
    if tune:
        contest.enter_hints(hints, hinted)
    contest.admit(finalists, tune)
    if not contest.trials and contest.refusal:
        # Each shared load takes semaphores, which the model does not count.
        finalists += ranking.best(family for each in climbed for family in space.with_less_sharing(each.family))
        contest.admit(finalists, tune)
    if not contest.trials and contest.has_passed_over:
        # It may be the pages of the free tensors that the back end cannot spell.
        usual = boundary.without_freedom()
        if usual != boundary:
            trials = search(problem, pins, usual, advance, tune, can_emit, stake)
            if can_emit(problem, trials[0].program):
                return trials
        contest = new_contest(any_program, share_of_effort)
        contest.admit(finalists, tune)
    if not contest.trials:
        raise contest.refusal or ranking.why_none()
    if tune:
        contest.refine(Neighbourhood(space).all_steps)
        contest.even_out_banks(free)
    return contest.results()


def _families_near_their_data(space: Space, boundary: Boundary, free: Sequence[str]) -> list[Plan]:
    """Those whose cores work on their own shards, or stand beside the banks that have their slabs."""
    on_shards = list(space.on_shards(boundary.given))
    families = [*on_shards, *(space.streamed(family, boundary.given) for family in on_shards)]
    for tensor in free:
        families += space.beside_banks(tensor)
    for tensor, placement in boundary.given.items():
        if is_in_slabs(space.problem, tensor, placement):
            families += space.beside_banks(tensor, placement)
    return families


def _climbed(ranking: Ranking, ranked: list[Candidate], worth: float) -> list[Candidate]:
    """The best few starts after their climbs, best first. Where none is worth a climb, they are as they were."""
    neighbourhood = Neighbourhood(ranking.space)
    explorers = ranked[: _breadth(_FOLDS_EXPLORED, worth)]
    if not explorers:
        return ranked[:_FOLDS_EXPLORED]
    explored = _best_first(ranking.climb(each, neighbourhood.large_steps) for each in explorers)
    climbers = _without_mirror_images(explored)[: _breadth(_CLIMBERS, worth)]
    return _best_first(ranking.climb(each, neighbourhood.all_steps) if each in climbers else each for each in explored)


def _breadth(most: int, worth: float) -> int:
    """Most of a search's gain comes early, so its breadth falls slowly with what it is worth."""
    return math.ceil(most * math.sqrt(worth)) if worth > _WORTH_SEARCHING else 0


def _without_mirror_images(ranked: list[Candidate]) -> list[Candidate]:
    """Of those whose folds have the same counts, on whichever axes, only the best."""
    firsts: dict[str, Candidate] = {}
    for each in ranked:
        counts = [sorted(map(level.spread, level.blocks)) for level in each.family.levels.values()]
        firsts.setdefault(repr(counts), each)
    return list(firsts.values())


def _plainest(ranked: list[Candidate]) -> list[Candidate]:
    """Those that spread the fewest axes, of the starts that are near the best."""
    near = [each for each in ranked if each.cycles <= ranked[0].cycles * WORTH_A_TRY**2]

    def axes_spread(candidate: Candidate) -> int:
        return sum(len({each.axis for each in level.fold}) for level in candidate.family.levels.values())

    return sorted(near, key=axes_spread)[:_PLAIN_FINALISTS]


def _best_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.cycles)


def _families(candidates: Iterable[Candidate]) -> list[Plan]:
    return [each.family for each in candidates]


# The same judges, for a plan that is given.


def model_cycles(problem: Problem, plan: Plan) -> float:
    tiling = Tiling(problem, plan.levels)
    return float(Model(tiling).terms(tiling, plan.tensors).cycles)


def try_plan(problem: Problem, plan: Plan, may_sample: bool = False) -> Trial:
    return simulated(problem, plan, lower(problem, plan), may_sample)


def time_plan(problem: Problem, plan: Plan) -> Trial:
    return in_full(problem, try_plan(problem, plan, may_sample=is_long(problem)))


def is_long(problem: Problem) -> bool:
    return lower_bound(problem, problem.default_placements).cycles * problem.machine.peak_bandwidth > _LONG_RUN_BYTES
