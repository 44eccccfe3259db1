"""Other people's ways of mapping a kernel. Each is a function that returns a Plan."""

from collections.abc import Callable

from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search.baselines.naive import naive
from meshfold.search.baselines.ttnn import expert, ttnn
from meshfold.search.placements import Boundary

BASELINES: dict[str, Callable[[Problem, Boundary], Plan]] = {"naive": naive, "ttnn": ttnn, "expert": expert}
