"""A baseline with no reuse."""

from meshfold.plan.pins import Pins
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search.placements import Boundary
from meshfold.search.search import search


def naive(problem: Problem, boundary: Boundary) -> Plan:
    """The best plan with no reuse: each core reads every block for itself, every time that it needs it."""
    pins = {
        f"{level}.moves.{access}.{key}": value
        for level in problem.machine.staged
        for access in problem.accesses
        for key, value in (("share", "separate"), ("hold", ""))
    }
    return search(problem, Pins(problem, pins), boundary)[0].plan
