"""TTIR's pointers, loads and stores."""

from collections.abc import Iterator
from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from meshfold.dtypes import boolean, i64
from meshfold.frontends.lanes import memory
from meshfold.frontends.lanes.values import Known, Symbolic
from meshfold.frontends.triton.lifter import Handler, TtirLifter, name_of, setting
from meshfold.frontends.triton.pointers import TENSOR_SPAN
from meshfold.ir.expr import Expr, expr, linear

_FROM_TABLE = "*"
"""Stands for the tensor of a pointer that was loaded from a table. Its expression is in elements from address 0."""


def _offset(lifter: TtirLifter, op: Operation, pointer: Symbolic, offset: Known) -> Known:
    return replace(pointer, expr=pointer.expr + lifter.index(offset, "an address"))


def _from_integer(lifter: TtirLifter, op: Operation, address: Known) -> Known:
    found, dtype = lifter.index(address, "an address"), lifter.dtype(op.results[0])
    entries = [call for call in found.lookups if call.table in lifter.pointees]
    if len(entries) != 1:
        raise lifter.refuse(
            "this makes a pointer of an integer that is not one tensor's `data_ptr()` in a table of int64."
        )
    return Symbolic(found // dtype.nbytes(1), address.shape, dtype, _FROM_TABLE)


def _to_integer(lifter: TtirLifter, op: Operation, pointer: Symbolic) -> Known:
    """For `if pointer:`. Tensors have no addresses here, but none is null."""
    others = (x for use in op.results[0].uses for x in use.operation.operands if x is not op.results[0])
    is_tested = all(name_of(use.operation) == "arith.cmpi" for use in op.results[0].uses)
    if not is_tested or pointer.tensor == _FROM_TABLE or any(not _is_null(each) for each in others):
        raise lifter.refuse("a pointer's address can only be compared with 0. Compute with offsets instead.")
    return lifter.constant(TENSOR_SPAN, i64, pointer.shape)


def _is_null(value: SSAValue) -> bool:
    op = value.owner
    return isinstance(op, Operation) and name_of(op) == "arith.constant" and setting(op, "value") == "0"


def targets(lifter: TtirLifter, pointer: Symbolic, mask: Known | None) -> Iterator[tuple[Symbolic, Known | None]]:
    """The pointer and its mask, for each tensor that it may point into."""
    if pointer.tensor != _FROM_TABLE:
        yield pointer, mask
        return
    (call,) = (call for call in pointer.expr.lookups if call.table in lifter.pointees)
    entry = linear([(call, 1)])
    for number, tensor in enumerate(lifter.pointees[call.table], start=1):
        is_it: Known = Symbolic((entry // TENSOR_SPAN).equals(number), pointer.shape, boolean)
        offset = pointer.expr.replaced(entry, _offset_in(lifter, call.table, entry, number))
        yield replace(pointer, expr=offset, tensor=tensor), lifter.apply("and", mask, is_it) if mask else is_it


def _offset_in(lifter: TtirLifter, table: str, entry: Expr, number: int) -> Expr:
    """In bytes. Most tables point at the start of each tensor."""
    return entry - number * TENSOR_SPAN if (lifter.arrays[table] % TENSOR_SPAN).any() else expr(0)


def _load(
    lifter: TtirLifter, op: Operation, pointer: Symbolic, mask: Known | None = None, other: Known | None = None
) -> Known:
    for own, own_mask in targets(lifter, pointer, mask):
        other = memory.load(lifter, own, own_mask, other)  # Each tensor fills the lanes that point into it.
    assert other
    return other


def _store(
    lifter: TtirLifter, op: Operation, pointer: Symbolic, value: Known, mask: Known | None = None
) -> list[Known]:
    for own, own_mask in targets(lifter, pointer, mask):
        memory.store(lifter, own, value, own_mask)
    return []


HANDLERS: dict[str, Handler] = {
    "tt.addptr": _offset,
    "tt.int_to_ptr": _from_integer,
    "tt.ptr_to_int": _to_integer,
    "tt.load": _load,
    "tt.store": _store,
}
