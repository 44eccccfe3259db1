"""TTIR's program ids, branches and loops."""

from xdsl.ir import Operation

from meshfold.dtypes import i32
from meshfold.frontends.lanes.loops import advanced, advances_of, branches, counted, while_holding
from meshfold.frontends.lanes.values import Data, Known, Symbolic
from meshfold.frontends.triton.atomics import takes_lock
from meshfold.frontends.triton.elementwise import select_pointer
from meshfold.frontends.triton.lifter import Handler, TtirLifter, name_of, setting
from meshfold.ir import tile
from meshfold.ir.expr import Expr, ceil_div, expr, maximum, var

_WRITES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas")


def _program_id(lifter: TtirLifter, op: Operation) -> Known:
    return lifter.symbolic(var(lifter.ids[setting(op, "axis")]), op.results[0])


def _programs(lifter: TtirLifter, op: Operation) -> Known:
    return lifter.constant(lifter.draft.extents[lifter.ids[setting(op, "axis")]], i32)


def _if(lifter: TtirLifter, op: Operation, condition: Known) -> list[Known]:
    sides = [lambda region=region: lifter.run(region.block) if region.blocks else [] for region in op.regions]
    taken, other = branches(lifter, condition, sides)
    if taken is None or other is None:
        return taken or other or []
    return [
        select_pointer(lifter, condition, *pair)
        if isinstance(pair[0], Symbolic) and pair[0].tensor
        else lifter.apply("select", condition, *pair)
        for pair in zip(taken, other, strict=True)
    ]


def _jump_if(lifter: TtirLifter, op: Operation, condition: Known, *passed: Known) -> list[Known]:
    """An early return. What follows it runs once for each way of getting there."""
    split = len(op.successors[0].args)
    sides = zip(op.successors, (passed[:split], passed[split:]), strict=True)
    branches(lifter, condition, [lambda side=side: lifter.run(side[0], *side[1]) for side in sides])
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

    hint, program = (
        body.args[0].name_hint or "i",
        next((i for i in lifter.draft.grid if i in lifter.ids and start == var(i)), None),
    )
    trips = lifter.simple(maximum(ceil_div(end - start, stride), 0))
    repeats = not (trips.is_const and trips.const <= 1)
    if program and repeats and (advances := _as_more_programs(lifter, op, program, end, stride, initial)) is not None:
        counter = lifter.draft.extend_grid(program, hint, end.const)
        return step(counter, [advanced(first, advances[n] * (counter // stride)) for n, first in enumerate(initial)])
    return _named(op, counted(lifter, hint, trips, initial, lambda number, state: step(start + number * stride, state)))


def _as_more_programs(
    lifter: TtirLifter, op: Operation, program: str, end: Expr, stride: Expr, initial: list[Known]
) -> dict[int, Expr] | None:
    """If a persistent kernel's loop only stands in for more programs: by how much each further counter advances."""
    stores = [sum(name_of(each) in _WRITES for each in root.walk()) for root in (op, lifter.function)]
    is_last = not any(result.first_use for result in op.results)
    is_whole_kernel = op.parent_op() is lifter.function and is_last and stores[0] == stores[1]
    if not (is_whole_kernel and end.is_const and end.const > 0 and stride == expr(lifter.draft.extents[program])):
        return None
    body, counter = op.regions[0].block, var(lifter.draft.new_axis("", end.const))

    def step(state: list[Known]) -> list[Known]:
        return lifter.run(body, Symbolic(counter, (), lifter.dtype(body.args[0])), *state)

    advances = advances_of(lifter, initial, step, set(counter.variables))
    if len(advances) < len(initial):
        return None
    # What a program stores in a place of its own, it stores again in each step, so their order matters.
    with lifter.on_trial() as block:
        step([advanced(first, advances[n] * (counter // stride)) for n, first in enumerate(initial)])
    accesses = (store.access.data for store in tile.find(block, tile.StoreOp))
    return advances if all(x.combine or counter.variables <= x.index[0].variables for x in accesses) else None


def _while(lifter: TtirLifter, op: Operation, *operands: Known) -> list[Known]:
    before, after = (region.block for region in op.regions)
    if any(name_of(each) in _WRITES for each in before.walk()):
        if takes_lock(lifter, before, after):
            return []
        raise lifter.refuse(
            "the test of a `while` loop may store only to take a lock that starts free, as in "
            "`while tl.atomic_cas(lock, 0, 1) == 1: pass`."
        )
    return _named(
        op, while_holding(lifter, operands, lambda x: lifter.run(before, *x), lambda x: lifter.run(after, *x))
    )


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
