"""Puts numbers, or lengths with smaller maxima, in place of the run-time lengths of a Kernel or a Program.

    m below dim('tokens', 4096)      =>      m below 100

The simulators and the reference run what this leaves, so they need know nothing of lengths.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from xdsl.ir import Operation

from meshfold.dtypes import DType
from meshfold.ir import flow, tile
from meshfold.ir.attributes import ExprAttr, RecordAttr
from meshfold.ir.expr import ZERO, Expr, ExprLike, expr
from meshfold.ir.lengths import as_lengths, as_sizes, capacity
from meshfold.ir.ranges import bounds
from meshfold.ir.storage import Storage

Op = TypeVar("Op", bound=Operation)
Record = TypeVar("Record")


def with_lengths(op: Op, lengths: Mapping[str, ExprLike]) -> Op:
    bound = op.clone()
    for inner in tile.walk(bound):
        for key, held in inner.properties.items():
            if isinstance(held, RecordAttr):
                inner.properties[key] = type(held)(record_with_lengths(held.data, lengths))
    if isinstance(op, tile.Kernel) and isinstance(bound, tile.Kernel):
        for loop in tile.find(bound, tile.ForOp):
            if op.runs_to_its_end(loop):  # It still does, wherever that now is.
                loop.stop = ExprAttr(expr(bound.extents[loop.axis.data]))
    return bound


def record_with_lengths(record: Record, lengths: Mapping[str, ExprLike]) -> Record:
    """For anything that an attribute holds."""
    bound: Any = record
    if isinstance(record, Expr):
        bound = record.with_dims(lengths)
    elif isinstance(record, tuple):
        parts = [record_with_lengths(part, lengths) for part in record]
        bound = type(record)(*parts) if hasattr(record, "_fields") else tuple(parts)
    elif dataclasses.is_dataclass(record) and not isinstance(record, DType):
        parts = [record_with_lengths(getattr(record, field.name), lengths) for field in dataclasses.fields(record)]
        bound = type(bound)(*parts)
    result: Record = _refitted(bound, record)
    return result


def _refitted(record: Any, before: Any) -> Any:
    """With the capacities that its lengths now call for."""
    if isinstance(record, tile.Axis) and before.varies:
        length = ZERO if record.length.is_const else record.length
        return record._replace(extent=bounds(record.length, {})[1], length=length)
    if not isinstance(record, tile.Parameter | Storage | flow.PlacedTensor) or not record.lengths:
        return record
    sizes = as_sizes(record.shape, record.lengths)
    changes: dict[str, Any] = {"shape": tuple(map(capacity, sizes)), "lengths": as_lengths(sizes)}
    if isinstance(record, tile.Parameter):
        return record._replace(**changes)
    record = dataclasses.replace(record, **changes)
    if isinstance(record, flow.PlacedTensor) and before.pitch == before.pages_across:
        return dataclasses.replace(record, pitch=record.pages_across)
    return record
