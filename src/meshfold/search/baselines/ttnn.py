"""Tenstorrent's programs, chosen by the structure of the kernel: the defaults of ttnn 0.81, and what experts sweep."""

from meshfold.errors import Error, NoRule
from meshfold.ir import tile
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search.baselines.expert_matmul import matmul_plans
from meshfold.search.baselines.sweep import fastest
from meshfold.search.baselines.ttnn_attention import attention_plan
from meshfold.search.baselines.ttnn_matmul import axes_of, default_matmul_plan, is_tensix_chip
from meshfold.search.placements import Boundary

_SIMULATED = 12


def ttnn(problem: Problem, boundary: Boundary) -> Plan:
    return default_matmul_plan(problem) if _is_matmul("ttnn", problem, boundary) else attention_plan(problem)


def expert(problem: Problem, boundary: Boundary) -> Plan:
    """The weights are cut into slabs only if their layout is `free`."""
    if not _is_matmul("expert", problem, boundary.without_freedom()):
        return attention_plan(problem, is_expert=True)
    placements, (_, k, n) = boundary.placements(problem, {}), axes_of(problem)
    weights = [named.access.tensor for named in problem.accesses.values() if named.access.axes >= {k, n}]
    plans = matmul_plans(problem, all(placements[name] is None for name in weights))
    return fastest(problem, plans, _SIMULATED)


def _is_matmul(name: str, problem: Problem, boundary: Boundary) -> bool:
    """If not, it is attention. Anything else is refused."""
    machine = problem.machine
    if not is_tensix_chip(machine):
        raise Error(f"--baseline {name} is for one chip of Tensix cores, which {machine.name} is not. Try naive.")
    if boundary.placements(problem, {}) != problem.default_placements:
        raise Error(f"--baseline {name} has TTNN's rules for tensors interleaved in DRAM. Leave out --layout.")
    dots = list(tile.find(problem.kernel, tile.DotOp))
    is_convolution = any(each.access.is_gather or each.access.moves_by_rows for each in problem.accesses.values())
    if len(dots) == 1 and not is_convolution and dots[0].over.data == problem.loop_axes:
        return True
    if len(dots) == 2 and dots[1].over.data == problem.loop_axes:
        return False
    raise NoRule(
        f"TTNN has rules for matmul, attention and decode, and {problem.kernel.title.data} is none. Try naive."
    )
