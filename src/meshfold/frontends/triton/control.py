"""TTIR's program ids, branches and loops."""

from functools import partial

from xdsl.ir import Block, Operation, Region

from meshfold.dtypes import i32
from meshfold.frontends.lanes.induction import Induction, find_induction
from meshfold.frontends.lanes.loops import branches, counted, while_holding
from meshfold.frontends.lanes.values import Data, Known, NumberedStep, Symbolic
from meshfold.frontends.triton.atomics import takes_lock
from meshfold.frontends.triton.elementwise import selected
from meshfold.frontends.triton.lifter import Handler, TtirLifter, name_of, setting
from meshfold.ir import tile
from meshfold.ir.expr import Expr, ceil_div, expr, maximum, var

_WRITES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas")


def _program_id(lifter: TtirLifter, op: Operation) -> Known:
    return lifter.symbolic(var(lifter.ids[setting(op, "axis")]), op.results[0])


def _programs(lifter: TtirLifter, op: Operation) -> Known:
    return lifter.constant(lifter.draft.extents[lifter.ids[setting(op, "axis")]], i32)


def _if(lifter: TtirLifter, op: Operation, condition: Known) -> list[Known]:
    def run(region: Region) -> list[Known]:
        return lifter.run(region.block) if region.blocks else []

    taken, other = branches(lifter, condition, [partial(run, region) for region in op.regions])
    if taken is None or other is None:
        return taken or other or []
    return [selected(lifter, condition, *pair) for pair in zip(taken, other, strict=True)]


def _jump_if(lifter: TtirLifter, op: Operation, condition: Known, *passed: Known) -> list[Known]:
    """An early return. What follows it runs once for each way of getting there."""
    split = len(op.successors[0].args)
    sides = zip(op.successors, (passed[:split], passed[split:]), strict=True)
    branches(lifter, condition, [partial(lifter.run, block, *arguments) for block, arguments in sides])
    return []


def _jump(lifter: TtirLifter, op: Operation, *passed: Known) -> list[Known]:
    lifter.run(op.successors[0], *passed)
    return []


def _for(lifter: TtirLifter, op: Operation, *operands: Known) -> list[Known]:
    start, end, stride = (lifter.index(bound, "a loop's bound") for bound in operands[:3])
    if not stride.is_const or stride.const < 1:
        raise lifter.refuse("a loop's step must be the same positive number in every program.")
    body, initial = op.regions[0].block, list(operands[3:])

    def step(counter: Expr, state: list[Known]) -> list[Known]:
        return lifter.run(body, Symbolic(counter, (), operands[0].dtype), *state)

    hint = body.args[0].name_hint or "i"
    trips = lifter.simple(maximum(ceil_div(end - start, stride), 0))
    repeats = not (trips.is_const and trips.const <= 1)
    program = _persistent_id(lifter, op, start, end, stride) if repeats else None
    induction = _as_more_programs(lifter, initial, step, end.const, stride.const) if program else None
    if program and induction:
        counter = lifter.draft.extend_grid(program, hint, end.const)
        return step(counter, induction.after(counter // stride))
    return _named(op, counted(lifter, hint, trips, initial, lambda number, state: step(start + number * stride, state)))


def _persistent_id(lifter: TtirLifter, loop: Operation, start: Expr, end: Expr, stride: Expr) -> str | None:
    """The grid's axis, if the whole kernel is `for i in range(program_id, N, num_programs)`."""
    program = next((axis for axis in lifter.draft.grid if axis in lifter.ids and start == var(axis)), None)
    if program is None or stride != expr(lifter.draft.extents[program]) or not end.is_const or end.const <= 0:
        return None
    is_last = loop.parent_op() is lifter.function and not any(result.first_use for result in loop.results)
    return program if is_last and _count_writes(loop) == _count_writes(lifter.function) else None


def _count_writes(root: Operation | Block) -> int:
    return sum(name_of(op) in _WRITES for op in root.walk())


def _as_more_programs(
    lifter: TtirLifter, initial: list[Known], step: NumberedStep, end: int, stride: int
) -> Induction | None:
    """If each step of a persistent loop could be a program of its own. It may carry nothing but further counters."""
    counter = var(lifter.draft.new_axis("", end))
    induction = find_induction(lifter, initial, partial(step, counter), counter.variables)
    if induction.others(initial):
        return None
    # What a program stores in a place of its own, it stores again in each step, so their order matters.
    with lifter.on_trial() as block:
        step(counter, induction.after(counter // stride))
    accesses = (store.access.data for store in tile.find(block, tile.StoreOp))
    return induction if all(x.combine or counter.variables <= x.index[0].variables for x in accesses) else None


def _while(lifter: TtirLifter, op: Operation, *operands: Known) -> list[Known]:
    before, after = (region.block for region in op.regions)
    if _count_writes(before):
        if takes_lock(lifter, before, after):
            return []
        raise lifter.refuse(
            "the test of a `while` loop may store only to take a lock that starts free, as in "
            "`while tl.atomic_cas(lock, 0, 1) == 1: pass`."
        )
    return _named(op, while_holding(lifter, operands, lifter.step_of(before), lifter.step_of(after)))


def _named(op: Operation, finals: list[Known]) -> list[Known]:
    for final, result in zip(finals, op.results, strict=True):
        if isinstance(final, Data):
            final.value.name_hint = result.name_hint
    return finals


HANDLERS: dict[str, Handler] = {
    "tt.get_program_id": _program_id,
    "tt.get_num_programs": _programs,
    "scf.if": _if,
    "scf.for": _for,
    "scf.while": _while,
    "cf.cond_br": _jump_if,
    "cf.br": _jump,
}
