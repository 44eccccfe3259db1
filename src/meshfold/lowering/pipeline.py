"""The list of passes."""

from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

from xdsl.ir import Operation

from meshfold.errors import verifying
from meshfold.ir.flow import Program
from meshfold.ir.tile import Kernel, refuse
from meshfold.lowering.assign_addresses import assign_addresses
from meshfold.lowering.distribute import distribute
from meshfold.lowering.insert_transfers import insert_transfers
from meshfold.lowering.merge_partials import merge_partials
from meshfold.lowering.order_signals import order_signals
from meshfold.lowering.schedule_compute import schedule_compute
from meshfold.lowering.share_buffers import share_buffers
from meshfold.lowering.specialize import specialize
from meshfold.lowering.split_engines import split_engines
from meshfold.plan.legality import check_plan
from meshfold.plan.nest import Nest
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem

Observer = Callable[[str, Operation], None]
"""Called with each stage's name and result."""

_PLAN_PASSES: dict[str, Callable[[Program, Nest], None]] = {
    "distribute": distribute,
    "merge-partials": merge_partials,
    "insert-transfers": insert_transfers,
    "order-signals": order_signals,
    "assign-addresses": assign_addresses,
    "split-engines": split_engines,
}
STAGES = ("kernel", "specialize", "schedule-compute", "share-buffers", *_PLAN_PASSES)

_outlines: WeakKeyDictionary[Problem, dict[object, Program]] = WeakKeyDictionary()


def outline(
    problem: Problem, single: Collection[str], split: Collection[str], observe: Observer | None = None
) -> Program:
    """One core's work with its blocks still symbols: what the search prices, and where lowering starts.

    It depends only on which loops take a `single` step and which are `split`. Do not change the result.
    """
    known, key = _outlines.setdefault(problem, {}), (frozenset(single), frozenset(split))
    if key in known and not observe:
        return known[key]
    if observe:
        observe("kernel", problem.kernel)
    kernel = specialize(problem, single, split)
    _finish("specialize", kernel, observe)
    program = schedule_compute(kernel, problem)
    _finish("schedule-compute", program, observe)
    share_buffers(program, problem)
    _finish("share-buffers", program, observe)
    known[key] = program
    return program


def _finish(stage: str, result: Operation, observe: Observer | None) -> None:
    with verifying(f"the pass {stage}"):
        result.verify_()
    if observe:
        observe(stage, result)


def lower(problem: Problem, plan: Plan, observe: Observer | None = None, until: str = STAGES[-1]) -> Program:
    """The Program after the stage `until`. Raises Infeasible if the plan is not legal, or does not fit."""
    nest = check_plan(problem, plan)
    program = outline(problem, _single_steps(nest), nest.split_axes(), observe).clone()
    for stage, run in _PLAN_PASSES.items():
        run(program, nest)
        _finish(stage, program, observe)
        if stage == until:
            break
    return program


def run_stage(stage: str, op: Operation, nest: Nest) -> Operation:
    """One stage alone, on what the stage before it left, which it may change."""
    if stage == "specialize":
        return specialize(nest.problem, _single_steps(nest), nest.split_axes())
    if stage == "schedule-compute" and isinstance(op, Kernel):
        return schedule_compute(op, nest.problem)
    if stage == "schedule-compute" or not isinstance(op, Program):
        raise refuse(op, f"{stage} cannot run on a {op.name}.")
    if stage == "share-buffers":
        share_buffers(op, nest.problem)
    else:
        _PLAN_PASSES[stage](op, nest)
    op.verify_()
    return op


def _single_steps(nest: Nest) -> list[str]:
    return [axis for axis in nest.problem.kernel.loop_axes if nest.is_single_step(axis)]
