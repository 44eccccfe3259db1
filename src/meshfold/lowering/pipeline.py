"""The list of passes.

The first few make the symbolic program: one core's work, with its blocks still symbols. The search prices that for
thousands of blocks at once. The rest apply one Plan to it.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from weakref import WeakKeyDictionary

from xdsl.ir import Operation

from meshfold.errors import verifying
from meshfold.ir.flow import Program, overlays
from meshfold.ir.tile import Kernel, refuse
from meshfold.lowering.assign_addresses import assign_addresses
from meshfold.lowering.assign_registers import assign_registers
from meshfold.lowering.assign_threads import assign_threads
from meshfold.lowering.distribute import distribute
from meshfold.lowering.insert_fences import insert_fences
from meshfold.lowering.insert_transfers import insert_transfers
from meshfold.lowering.interleave_units import interleave_units
from meshfold.lowering.keep_in_place import keep_in_place
from meshfold.lowering.legalize_transfers import legalize_transfers
from meshfold.lowering.merge_partials import merge_partials
from meshfold.lowering.order_signals import order_signals
from meshfold.lowering.overlay_buffers import overlay_buffers
from meshfold.lowering.schedule_compute import schedule_compute
from meshfold.lowering.set_formats import set_formats
from meshfold.lowering.share_buffers import share_buffers
from meshfold.lowering.share_rings import share_rings
from meshfold.lowering.specialize import specialize
from meshfold.lowering.split_engines import split_engines
from meshfold.plan.legality import check_plan
from meshfold.plan.nest import Nest
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Pooling, Problem

Observer = Callable[[str, Operation], None]
"""Called with each stage's name and result."""

_SYMBOLIC_PASSES: dict[str, Callable[[Program, Problem], None]] = {
    "share-buffers": share_buffers,
    "assign-registers": assign_registers,
    "assign-threads": assign_threads,
    "overlay-buffers": overlay_buffers,
}
_PLAN_PASSES: dict[str, Callable[[Program, Nest], None]] = {
    "distribute": distribute,
    "merge-partials": merge_partials,
    "insert-transfers": insert_transfers,
    "legalize-transfers": legalize_transfers,
    "keep-in-place": keep_in_place,
    "order-signals": order_signals,
    "share-rings": share_rings,
    "assign-addresses": assign_addresses,
    "insert-fences": insert_fences,
    "set-formats": set_formats,
    "interleave-units": interleave_units,
    "split-engines": split_engines,
}
STAGES = ("kernel", "specialize", "schedule-compute", *_SYMBOLIC_PASSES, *_PLAN_PASSES)

_symbolic_programs: WeakKeyDictionary[Problem, dict[object, Program]] = WeakKeyDictionary()


def lower(problem: Problem, plan: Plan, observe: Observer | None = None, until: str = STAGES[-1]) -> Program:
    """The Program after the stage `until`. Raises Infeasible if the plan is not legal, or does not fit."""
    nest = check_plan(problem, plan)
    single, split = _single_steps(nest), nest.split_axes()
    if observe:
        program = _lower_symbolically(problem, single, split, observe)
    else:
        program = symbolic_program(problem, single, split).clone()
    for stage, run in _PLAN_PASSES.items():
        run(program, nest)
        _finish(stage, program, observe)
        if stage == until:
            break
    return program


def symbolic_program(problem: Problem, single: Collection[str], split: Collection[str]) -> Program:
    """It depends only on which loops take a `single` step and which are `split`. Do not change the result."""
    known, loops = _symbolic_programs.setdefault(problem, {}), (frozenset(single), frozenset(split))
    if loops not in known:
        known[loops] = _lower_symbolically(problem, *loops, observe=None)
    return known[loops]


def _lower_symbolically(
    problem: Problem, single: Collection[str], split: Collection[str], observe: Observer | None
) -> Program:
    if observe:
        observe("kernel", problem.kernel)
    kernel = specialize(problem, single, split)
    _finish("specialize", kernel, observe)
    program = schedule_compute(kernel, problem)
    _finish("schedule-compute", program, observe)
    for stage, run in _SYMBOLIC_PASSES.items():
        run(program, problem)
        _finish(stage, program, observe)
    return program


def within_buffer_limit(problem: Problem) -> Problem:
    """The problem, with its accesses pooled as far as it takes for a core to have enough buffers."""
    machine = problem.machine
    if machine.is_native or len(machine.staged) > 1 or _has_enough_buffers(problem):
        return problem
    pooled = replace(problem, pooling=Pooling.LIKE)
    if _has_enough_buffers(pooled) or not machine.has_packer:
        return pooled
    return replace(problem, pooling=Pooling.ALL)


def _has_enough_buffers(problem: Problem) -> bool:
    machine = problem.machine
    limit = machine.memory(machine.leaf).max_buffers - len(problem.transfers.buffers)
    if len(problem.accesses) > limit:
        return False
    return len(overlays(symbolic_program(problem, (), ()).buffers.values())) <= limit


def run_stage(stage: str, op: Operation, nest: Nest) -> Operation:
    """One stage alone, on what the stage before it left, which it may change."""
    if stage == "specialize":
        return specialize(nest.problem, _single_steps(nest), nest.split_axes())
    if stage == "schedule-compute" and isinstance(op, Kernel):
        return schedule_compute(op, nest.problem)
    if stage == "schedule-compute" or not isinstance(op, Program):
        raise refuse(op, f"{stage} cannot run on a {op.name}.")
    if stage in _SYMBOLIC_PASSES:
        _SYMBOLIC_PASSES[stage](op, nest.problem)
    else:
        _PLAN_PASSES[stage](op, nest)
    op.verify_()
    return op


def _finish(stage: str, result: Operation, observe: Observer | None) -> None:
    with verifying(f"the pass {stage}"):
        result.verify_()
    if observe:
        observe(stage, result)


def _single_steps(nest: Nest) -> list[str]:
    return [axis for axis in nest.problem.loop_axes if nest.is_single_step(axis)]
