"""The search, from top to bottom.

1. `folds` picks a few dozen promising ways to spread the kernel's axes over each level's array.
2. `space` makes a family of each: every decision but the cores' blocks.
3. `ranking` finds a family's best blocks by the closed-form model (`cost`), on thousands at once.
4. The best families climb, a decision at a time, while the model says that they gain.
5. The best few plans are lowered and simulated, and the winner climbs again with the simulator as judge.

Effort is limited by counts, never by the clock, so the same inputs always give the same plan.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from meshfold.errors import Error
from meshfold.ir.flow import Program
from meshfold.lowering.pipeline import lower
from meshfold.plan.pins import Pins
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Tiling
from meshfold.search.bound import lower_bound
from meshfold.search.cost import estimate
from meshfold.search.placements import Boundary
from meshfold.search.ranking import Candidate, Ranking
from meshfold.search.space import Space
from meshfold.search.work import estimate_work
from meshfold.simulator.timing.run import Trace, run_timing

_FOLDS_EXPLORED = 10
_CLIMBERS = 3
_FINALISTS = 5
_MOST_SIMULATIONS = 16
_MOST_EVENTS = 4_000_000
_WORTH_A_TRY = 1.15
"""How much slower than the model's favourite a plan may look and still be simulated."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    program: Program
    trace: Trace
    model_cycles: float


def model_cycles(problem: Problem, plan: Plan) -> float:
    tiling = Tiling(problem, plan.levels)
    return float(estimate(tiling, estimate_work(tiling), plan.tensors).cycles)


def try_plan(problem: Problem, plan: Plan) -> Trial:
    program = lower(problem, plan)
    return Trial(plan, program, run_timing(program, problem.machine), model_cycles(problem, plan))


def search(
    problem: Problem, pins: Pins, boundary: Boundary, advance: Callable[[float], None] = lambda fraction: None
) -> list[Trial]:
    """The plans that were simulated, fastest first. Raises Error if none is legal and fits."""
    default = {name: problem.default_placement(name) for name in problem.tensors}
    space = Space(problem, pins, lower_bound(problem, default))
    ranking = Ranking(space, pins, boundary)
    starts = list(space.starts())
    ranked = ranking.best(starts) or ranking.best(map(space.leanest, starts))
    if not ranked:
        raise _why_none(problem, ranking)
    explored = _sorted(_climb(ranking, each, space.residencies) for each in ranked[:_FOLDS_EXPLORED])
    climbed = _sorted(
        [*(_climb(ranking, each, space.neighbours) for each in explored[:_CLIMBERS]), *explored[_CLIMBERS:]]
    )
    advance(0.3)
    contest = _Contest(problem, ranking, advance)
    for candidate in climbed[:_FINALISTS]:
        if candidate.cycles <= climbed[0].cycles * _WORTH_A_TRY or len(contest.trials) < 2:
            contest.enter(candidate.family, candidate.choices[0][1])
    if not contest.trials:
        raise contest.refusal or _why_none(problem, ranking)
    contest.refine(space)
    return sorted(contest.trials.values(), key=lambda trial: trial.trace.cycles)


def _sorted(candidates: Iterable[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: candidate.cycles)


def _climb(ranking: Ranking, start: Candidate, steps: Callable[[Plan], Iterator[Plan]]) -> Candidate:
    best = start
    while (better := ranking.best(steps(best.family))) and better[0].cycles < best.cycles * 0.998:
        best = better[0]
    return best


def _why_none(problem: Problem, ranking: Ranking) -> Error:
    if ranking.tightest:
        try:
            lower(problem, ranking.tightest[1])
        except Error as error:
            return Error(f"no plan fits. Even with the smallest blocks allowed, {error}")
    return ranking.refusal or Error(f"no plan of {problem.kernel.title.data} fits {problem.machine.name}.")


class _Contest:
    """Simulates plans until the effort allowed is spent."""

    def __init__(self, problem: Problem, ranking: Ranking, advance: Callable[[float], None]) -> None:
        self.problem, self.ranking, self.advance = problem, ranking, advance
        self.trials: dict[str, Trial] = {}
        self.refusal: Error | None = None
        self.leader: tuple[float, Plan] | None = None

    def has_effort_left(self) -> bool:
        events = [trial.trace.events for trial in self.trials.values()]
        return len(events) < _MOST_SIMULATIONS and sum(events) + max(events, default=0) <= _MOST_EVENTS

    def enter(self, family: Plan, blocks: dict[str, int]) -> bool:
        """Returns whether the plan took the lead."""
        plan = self.ranking.plan(family, blocks)
        if repr(plan) in self.trials or not self.has_effort_left():
            return False
        try:
            self.trials[repr(plan)] = trial = try_plan(self.problem, plan)
        except Error as error:
            self.refusal = self.refusal or error
            return False
        self.advance(0.7 / _MOST_SIMULATIONS)
        if self.leader and self.leader[0] <= trial.trace.cycles:
            return False
        self.leader = trial.trace.cycles, family
        return True

    def refine(self, space: Space) -> None:
        """Tries the leader's other blocks and routings, in the model's order, starting over from each new leader."""
        while self.leader and self.has_effort_left():
            family = self.leader[1]
            near = self.ranking.best([family, *space.routings(family)])
            options = [(each.cycles, each.family, each.choices[0][1]) for each in near]
            options += [
                (cycles, family, other) for each in near if each.family == family for cycles, other in each.choices[1:3]
            ]
            options.sort(key=lambda option: option[0])
            worthwhile = (option for option in options if option[0] <= options[0][0] * _WORTH_A_TRY)
            if not any(self.enter(other, sizes) for _, other, sizes in worthwhile):
                return
