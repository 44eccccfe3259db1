"""TTIR's pointers, loads, stores and atomics."""

from dataclasses import replace

from xdsl.ir import Operation

from meshfold.frontends.lanes import memory
from meshfold.frontends.lanes.values import Data, Known, Symbolic
from meshfold.frontends.triton.lifter import Handler, TtirLifter, setting

_ATOMICS = {4: "add", 5: "add", 6: "max", 7: "min"}
_ATOMICS_ON_BITS = {6: "max", 9: "max", 7: "min", 8: "min"}
"""By Triton's numbers. It takes a float's maximum as two atomics on its bits, masked by its sign."""


def _offset(lifter: TtirLifter, op: Operation, pointer: Symbolic, offset: Known) -> Known:
    return replace(pointer, expr=pointer.expr + lifter.index(offset, "an address"))


def _load(lifter: TtirLifter, op: Operation, pointer: Symbolic, *masking: Known) -> Known:
    return memory.load(lifter, pointer, *masking)


def _store(
    lifter: TtirLifter, op: Operation, pointer: Symbolic, value: Known, mask: Known | None = None
) -> list[Known]:
    memory.store(lifter, pointer, value, mask)
    return []


def _atomic(lifter: TtirLifter, op: Operation, pointer: Symbolic, value: Known, mask: Known | None = None) -> Known:
    combine = _ATOMICS.get(setting(op, "atomic_rmw_op"))
    if isinstance(value, Data) and value.as_bits:
        is_by_sign = mask and memory.split_condition(lifter, mask)[1]
        combine = _ATOMICS_ON_BITS.get(setting(op, "atomic_rmw_op")) if is_by_sign else None
        pointer, value = replace(pointer, dtype=value.dtype), replace(value, as_bits=False)
    if not combine:
        raise lifter.refuse("of the atomics, only add, max and min are supported.")
    if op.results[0].first_use:
        raise lifter.refuse("the value that an atomic returns depends on the order of programs, so it cannot be used.")
    memory.combine_into(lifter, pointer, combine, value, mask)
    return value


HANDLERS: dict[str, Handler] = {"tt.addptr": _offset, "tt.load": _load, "tt.store": _store, "tt.atomic_rmw": _atomic}
