"""TTNN's programs, as of tenstorrent/tt-metal 2f3626c410b0, chosen by the structure of the kernel."""

from meshfold.errors import Error, NoRule
from meshfold.ir import tile
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.search.baselines.ttnn_attention import attention_plan
from meshfold.search.baselines.ttnn_matmul import default_matmul_plan
from meshfold.search.placements import Boundary


def ttnn(problem: Problem, boundary: Boundary) -> Plan:
    machine = problem.machine
    if len(machine.names) != 2 or len(machine.core.movers) != 2 or machine.tile != (32, 32):
        raise Error(f"--baseline ttnn is for one chip of Tensix cores, which {machine.name} is not. Try naive.")
    placements = boundary.placements(problem, {})
    if any(at != problem.default_placement(name) for name, at in placements.items()):
        raise Error("--baseline ttnn has TTNN's rules for tensors interleaved in DRAM. Leave out --layout.")
    dots = list(tile.find(problem.kernel, tile.DotOp))
    is_convolution = any(each.access.is_gather or each.access.moves_by_rows for each in problem.accesses.values())
    if len(dots) == 1 and not is_convolution and dots[0].over.data == problem.loop_axes:
        return default_matmul_plan(problem)
    if len(dots) == 2 and dots[1].over.data == problem.loop_axes:
        return attention_plan(problem)
    raise NoRule(
        f"TTNN has rules for matmul, attention and decode, and {problem.kernel.title.data} is none. Try naive."
    )
