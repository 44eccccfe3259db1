"""Plans that were found for a like machine, as families for a search to start from."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from meshfold.plan.plan import LevelPlan, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div, round_up


def hints_for(problem: Problem, plans: Iterable[Plan]) -> tuple[Plan, ...]:
    """Those that have this kernel's axes and accesses, and this machine's levels and movers."""
    suited = (plan for plan in plans if plan.kernel == problem.kernel.title.data and _has_its_keys(problem, plan))
    alone = (Plan(plan.kernel, plan.levels, problem.default_placements) for plan in suited)
    return tuple({repr(plan): plan for plan in alone}.values())


def _has_its_keys(problem: Problem, plan: Plan) -> bool:
    def is_suited(name: str, level: LevelPlan) -> bool:
        accesses = problem.accesses.keys() if name in problem.machine.staged else set()
        has_axes = level.blocks.keys() == set(problem.axes) and set(level.order) == set(problem.kernel.grid)
        movers = {move.mover for move in level.moves.values()}
        return has_axes and level.moves.keys() == accesses and movers <= problem.machine.levels[name].movers.keys()

    return tuple(plan.levels) == tuple(problem.levels) and all(is_suited(*each) for each in plan.levels.items())


def family_of(problem: Problem, plan: Plan) -> Plan:
    """The cores' blocks are left open, and an outer level's count the inner level's waves."""
    levels = {}
    for (name, level), (_, inner) in pairwise(plan.levels.items()):
        waves = {}
        for axis, size in inner.blocks.items():
            wave = round_up(size, problem.granules[axis]) * inner.spread(axis)
            waves[axis] = ceil_div(level.blocks[axis], wave)
        levels[name] = replace(level, blocks=waves)
    cores = plan.levels[problem.machine.leaf]
    levels[problem.machine.leaf] = replace(cores, blocks=dict.fromkeys(cores.blocks, 1))
    return replace(plan, levels=levels)
