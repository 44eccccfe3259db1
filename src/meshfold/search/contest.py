"""The search's last step: lowers and simulates the model's favourites, until the effort allowed is spent."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from meshfold.errors import Error, Infeasible
from meshfold.ir.flow import Program
from meshfold.lowering.pipeline import lower
from meshfold.plan.pins import changed
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search.hints import family_of
from meshfold.search.objective import score
from meshfold.search.paging import even_pitches
from meshfold.search.ranking import Blocks, Candidate, Ranking, Steps
from meshfold.search.trial import MOST_EVENTS, Trial, in_full, score_of, simulated

WORTH_A_TRY = 1.15
"""How much slower than the model's favourite a plan may look and still be simulated."""
SHARE_OF_PROGRESS = 0.7
"""Of a search's progress bar."""
_FEWEST_TRIALS = 3
"""The model's favourite and two rivals."""
_EFFORT, _USUAL_CORES = 3_600_000, 64
"""In simulated events, for so many cores: a few seconds."""
_GROWTH_OF_EFFORT = 0.4
"""A larger machine gets more, by this power of its cores."""
_KEPT_FOR_REFINING = 0.55
"""The share of the effort that the finalists leave, for the winner's neighbours."""
_NEAR_ENOUGH = 1.02
"""So near the lower bound, nothing is left to find."""
_UNEVEN = 1.1
"""The busiest bank's work over the mean, from which other pitches are tried."""
_FOLDS_REPITCHED, _PITCHES_TRIED = 2, 8
_HINTS_TRIED = 2
"""Of the families that were hinted, in the model's order."""

CanEmit = Callable[[Problem, Program], bool]


def any_program(problem: Problem, program: Program) -> bool:
    return True


class _Leader(NamedTuple):
    score: float
    family: Plan


class _Option(NamedTuple):
    family: Plan
    blocks: Blocks


class Contest:
    def __init__(
        self,
        ranking: Ranking,
        advance: Callable[[float], None],
        can_emit: CanEmit,
        share_of_effort: float,
        may_sample: bool,
    ) -> None:
        self.problem, self.ranking = ranking.problem, ranking
        self.advance, self.can_emit, self.may_sample = advance, can_emit, may_sample
        cores = self.problem.machine.instances(self.problem.machine.leaf)
        self.effort = _EFFORT * share_of_effort * math.pow(max(1, cores / _USUAL_CORES), _GROWTH_OF_EFFORT)
        self.has_passed_over = False
        """Whether some plan was left out because it could not be emitted."""
        self.tries_ties = False
        """Whether blocks that the model cannot tell apart, such as mirror images, are each simulated."""
        self.trials: dict[str, Trial] = {}
        self.refusal: Error | None = None
        """Why the first plan that could not be lowered could not."""
        self.leader: _Leader | None = None

    def admit(self, finalists: Iterable[Candidate], tune: bool) -> None:
        """Without `tune`, only the first that can be lowered."""
        for candidate in finalists:
            if self._effort_left() > _KEPT_FOR_REFINING or self._lacks_rivals():
                self._enter(candidate.family, candidate.choices[0].sizes)
            if self.trials and not tune:
                return

    def enter_near_best(self, ranked: Sequence[Candidate]) -> None:
        for candidate in ranked[:_HINTS_TRIED]:
            if candidate.cycles <= ranked[0].cycles * WORTH_A_TRY:
                self._enter(candidate.family, candidate.choices[0].sizes)

    def enter_hints(self, hints: Sequence[Plan], hinted: Sequence[Candidate]) -> None:
        """With their own blocks, and with those that suit this machine. That takes nothing from the rest's effort."""
        problem = self.problem
        self.tries_ties = bool(hints)
        allowed, self.effort = self.effort, math.inf
        untried = [each.family for each in hinted[: 2 * _HINTS_TRIED]]
        for hint in hints:
            family = self.ranking.pins.impose(family_of(problem, hint))
            if family in untried:
                untried.remove(family)
                blocks = hint.levels[problem.machine.leaf].blocks
                self._enter(family, {axis: min(size, problem.extents[axis]) for axis, size in blocks.items()})
        self.enter_near_best(hinted)
        self.effort = allowed + sum(trial.effort for trial in self.trials.values())

    def refine(self, neighbours: Steps) -> None:
        """Tries the leader's other blocks and routings, in the model's order, starting over from each new leader."""
        while self.leader and self._effort_left() >= 0:
            options = self._worth_trying(self.leader.family, neighbours)
            if not any(self._enter(family, blocks.sizes) for family, blocks in options):
                return

    def even_out_banks(self, free: Sequence[str]) -> None:
        """A pitch that keeps pages near their cores may overload some banks. Only the simulator can weigh the two."""
        problem, machine = self.problem, self.problem.machine
        if machine.has_packer:  # Its runtime leaves no gaps between pages.
            return
        ranked = self._ranked()
        trace = ranked[0].trace
        if_even = trace.dram_bytes / machine.memory(machine.home).rate / machine.banks(machine.home)
        is_uneven = trace.bottleneck == "dram" and trace.loads["dram"] * trace.cycles > if_even * _UNEVEN
        free = [name for name in free if not self.ranking.pins.get("tensors", name, "pitch")]
        if not is_uneven or not free:
            return
        largest = max(free, key=lambda name: problem.tensors[name].size)
        best_by_fold: dict[object, Trial] = {}
        for trial in ranked:
            best_by_fold.setdefault(tuple(level.fold for level in trial.plan.levels.values()), trial)
        for trial in list(best_by_fold.values())[:_FOLDS_REPITCHED]:
            self._try_pitches(trial, largest)

    def results(self) -> list[Trial]:
        winner, *others = self._ranked()
        return [in_full(self.problem, winner), *others]

    def _ranked(self) -> list[Trial]:
        return sorted(self.trials.values(), key=lambda trial: score_of(self.problem, trial))

    def _effort_left(self) -> float:
        """The share that would remain after one more simulation. None does once a plan is near the bound."""
        if self.leader and self.leader.score < score(self.problem, self.ranking.space.bound.cycles, 0) * _NEAR_ENOUGH:
            return -1
        efforts = [trial.effort for trial in self.trials.values()]
        return 1 - (sum(efforts) + max(efforts, default=0)) / self.effort

    def _lacks_rivals(self) -> bool:
        """A few plans are compared whatever the effort, unless even a sample of one takes many seconds."""
        samples = (trial.trace.events for trial in self.trials.values() if trial.trace.events_in_full)
        return len(self.trials) < _FEWEST_TRIALS and max(samples, default=0) < MOST_EVENTS / 4

    def _enter(self, family: Plan, blocks: dict[str, int]) -> bool:
        """Returns whether the plan took the lead."""
        if self._effort_left() < 0 and not self._lacks_rivals():
            return False
        trial = self._simulate(self.ranking.plan(family, blocks))
        if not trial:
            return False
        entrant = _Leader(score_of(self.problem, trial), family)
        if self.leader and self.leader.score <= entrant.score:
            return False
        self.leader = entrant
        return True

    def _simulate(self, plan: Plan) -> Trial | None:
        """None if it has been, or cannot be."""
        if repr(plan) in self.trials:
            return None
        try:
            program = lower(self.problem, plan)
        except Infeasible as error:
            self.refusal = self.refusal or error
            return None
        if not self.can_emit(self.problem, program):
            self.has_passed_over = True
            return None
        trial = self.trials[repr(plan)] = simulated(self.problem, plan, program, self.may_sample)
        self.advance(SHARE_OF_PROGRESS * trial.effort / _EFFORT)
        return trial

    def _try_pitches(self, trial: Trial, tensor: str) -> None:
        affordable = int(self.effort / trial.effort / _FEWEST_TRIALS)
        pitches = even_pitches(self.problem, tensor, trial.plan.tensors[tensor])
        for pitch in pitches[: min(affordable, _PITCHES_TRIED)]:
            self._simulate(changed(trial.plan, ("tensors", tensor, "pitch"), pitch))

    def _worth_trying(self, family: Plan, neighbours: Steps) -> list[_Option]:
        near = self.ranking.best([family, *neighbours(family)])
        own = next((each for each in near if each.family == family), None)
        options = [_Option(each.family, each.choices[0]) for each in near]
        if own:
            options += [_Option(family, blocks) for blocks in own.choices[1 : self.ranking.blocks_kept]]
        options.sort(key=lambda option: option.blocks.cycles)
        if own and own.even:  # The model is at its worst on ragged blocks, so the best that have none go early.
            options.insert(1, _Option(family, own.even))

        # Where the model sees no difference at all, there is seldom any.
        distinct: dict[object, _Option] = {}
        for option in options:
            sizes = tuple(option.blocks.sizes.values()) if self.tries_ties else ()
            distinct.setdefault((round(option.blocks.cycles, 3), sizes), option)
        limit = options[0].blocks.cycles * WORTH_A_TRY
        return [option for option in distinct.values() if option.blocks.cycles <= limit]
