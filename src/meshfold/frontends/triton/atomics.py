"""TTIR's atomics. Those that commute combine into their tensor. For any other, the programs run one after another."""

from dataclasses import replace
from enum import IntEnum

from xdsl.ir import Block, Operation

from meshfold.frontends.lanes import memory
from meshfold.frontends.lanes.values import Data, Known, Symbolic
from meshfold.frontends.triton.elementwise import comparison_of
from meshfold.frontends.triton.lifter import Handler, TtirLifter, name_of, setting
from meshfold.frontends.triton.memory import targets


class _Kind(IntEnum):
    """Triton's `RMWOp`."""

    AND = 1
    OR = 2
    XOR = 3
    ADD = 4
    FADD = 5
    MAX = 6
    MIN = 7
    UMAX = 8
    UMIN = 9
    XCHG = 10


_COMMUTING = {_Kind.ADD: "add", _Kind.FADD: "add", _Kind.MAX: "max", _Kind.MIN: "min"}
_ON_BITS = {_Kind.MAX: "max", _Kind.UMIN: "max", _Kind.MIN: "min", _Kind.UMAX: "min"}
"""Triton takes a float's maximum as two atomics on its bits, masked by its sign. Negative floats' run backwards."""
_IN_ORDER = _COMMUTING | {_Kind.AND: "and", _Kind.OR: "or", _Kind.XOR: "xor"}


def needs_order(op: Operation) -> bool:
    if name_of(op) != "tt.atomic_rmw":
        return name_of(op) == "tt.atomic_cas"
    return bool(op.results[0].first_use) or setting(op, "atomic_rmw_op") not in _COMMUTING | _ON_BITS


def _update(lifter: TtirLifter, op: Operation, pointer: Symbolic, value: Known, mask: Known | None = None) -> Known:
    kind = _Kind(setting(op, "atomic_rmw_op"))
    if needs_order(op) and kind in (*_IN_ORDER, _Kind.XCHG):
        old = _read(lifter, pointer, mask)
        new = value if kind is _Kind.XCHG else lifter.apply(_IN_ORDER[kind], old, value)
        memory.store(lifter, pointer, new, mask)
        return old
    combine = _COMMUTING.get(kind)
    if isinstance(value, Data) and value.as_bits:
        is_by_sign = mask and memory.split_condition(lifter, mask)[1]
        combine = _ON_BITS.get(kind) if is_by_sign else None
        value = value.held
        pointer = replace(pointer, dtype=value.dtype)
    if not combine or needs_order(op):
        raise lifter.refuse("an atomic maximum or minimum of unsigned integers is not supported. Use signed ones.")
    for own, own_mask in targets(lifter, pointer, mask):
        memory.combine_into(lifter, own, combine, value, own_mask)
    return value


def _read(lifter: TtirLifter, pointer: Symbolic, mask: Known | None = None) -> Known:
    if pointer.shape or pointer.tensor not in lifter.arrays:
        raise lifter.refuse(
            "the result of this atomic depends on the order of its lanes. Use one on a single element of an "
            "argument, or else add, max or min without their result."
        )
    return memory.load(lifter, pointer, mask)


def _compare_and_swap(lifter: TtirLifter, op: Operation, pointer: Symbolic, expected: Known, value: Known) -> Known:
    old = _read(lifter, pointer)
    memory.store(lifter, pointer, lifter.apply("select", lifter.apply("eq", old, expected), value, old))
    return old


def takes_lock(lifter: TtirLifter, test: Block, body: Block) -> bool:
    """Runs `while atomic_cas(lock, free, held) == held: pass`, which never waits while programs run in turn."""
    names = [name_of(op) for op in test.ops][-3:]
    if names != ["tt.atomic_cas", "arith.cmpi", "scf.condition"] or test.args or len(body.ops) > 1:
        return False
    *_, swap, comparison, _ = test.ops
    lifter.run(test)
    lock, free, held = (lifter.known[each] for each in swap.operands)
    relation = comparison_of(comparison)
    awaited = {"eq": held, "ne": free}.get(relation.function) if relation else None
    is_spin = awaited == lifter.known[comparison.operands[1]] and free != held
    return is_spin and isinstance(lock, Symbolic) and bool((lifter.arrays[lock.tensor] == lifter.number(free)).all())


HANDLERS: dict[str, Handler] = {"tt.atomic_rmw": _update, "tt.atomic_cas": _compare_and_swap}
