"""The fastest of a baseline's settings, as its user would find by a sweep."""

from collections.abc import Iterable
from contextlib import suppress

from meshfold.errors import Error, Infeasible
from meshfold.plan.legality import check_plan
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search.search import is_long, model_cycles, try_plan
from meshfold.search.trial import Trial


def fastest(problem: Problem, plans: Iterable[Plan], simulated: int) -> Plan:
    """So many are simulated, in the model's order."""
    ranked: list[tuple[float, Plan]] = []
    for plan in plans:
        with suppress(Infeasible):
            check_plan(problem, plan)
            ranked.append((model_cycles(problem, plan), plan))
    trials: list[Trial] = []
    refusal = "none is legal here"
    for _, plan in sorted(ranked, key=lambda pair: pair[0]):
        try:
            trials.append(try_plan(problem, plan, may_sample=is_long(problem)))
        except Infeasible as error:
            refusal = str(error)
        if len(trials) == simulated:
            break
    if not trials:
        raise Error(f"the baseline's program fits with none of its settings: {refusal}")
    return min(trials, key=lambda trial: trial.trace.cycles).plan
