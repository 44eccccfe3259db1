"""A plan that has been lowered and simulated."""

from dataclasses import dataclass, replace

from meshfold.ir import tile
from meshfold.ir.flow import Program
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import Tiling
from meshfold.search.objective import score
from meshfold.search.sampling import sampled_trace
from meshfold.simulator.timing.run import Trace, run_timing
from meshfold.support.forking import cached_property

MOST_EVENTS = 40_000_000
"""The longest run that is simulated in full: about a minute's worth."""
_EFFORT_TO_LOWER = 150_000
"""The events that could be simulated while one plan is lowered."""
_EFFORT_PER_OPERATION = 400
"""The same, for each operation of a long Program."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    program: Program
    trace: Trace

    @cached_property
    def effort(self) -> float:
        """In simulated events, or what else took as long."""
        return self.trace.events + max(_EFFORT_TO_LOWER, _EFFORT_PER_OPERATION * len(tile.walk(self.program)))


def simulated(problem: Problem, plan: Plan, program: Program, may_sample: bool) -> Trial:
    sample = sampled_trace(Tiling(problem, plan.levels), program) if may_sample else None
    return Trial(plan, program, sample or run_timing(program, problem.machine))


def in_full(problem: Problem, trial: Trial) -> Trial:
    """A sampled trial run to its end, unless that would take minutes."""
    if not 0 < trial.trace.events_in_full <= MOST_EVENTS:
        return trial
    return replace(trial, trace=run_timing(trial.program, problem.machine))


def score_of(problem: Problem, trial: Trial) -> float:
    return float(score(problem, trial.trace.cycles, trial.trace.joules))
