"""Which machines of a sweep are worth their hardware, and which a lesser one beats."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from meshfold.explore.points import Row
from meshfold.machine.schema import parse_size
from meshfold.support.documents import parse_sides

_NOTICEABLE = 1.01
_DRAWBACKS = {"cycles", "reserved", "header", "loss", "picojoules"}
"""Words in the keys of which more is less hardware."""


def quantity(value: Any) -> float | None:
    """How much of something a field's value is: a number, a size, or the count of a shape. Else None."""
    parts = parse_sides(value) if isinstance(value, list | str) else [value]
    with suppress(TypeError, ValueError):
        return float(math.prod(float(parse_size(part)) for part in parts))
    return None


def pareto_front(rows: Sequence[Row], workload: str) -> list[Row]:
    """Fastest first, the machines that no other matches in time with no more of any field.

    Machines that differ in a field that is no amount are not compared.
    """
    fitting = [row for row in rows if row.workload == workload and not row.reason]
    costs = [_costs(row.fields) for row in fitting]
    kept: dict[tuple[str, ...], list[list[float]]] = {}
    front = []
    for row, (kind, amounts) in sorted(
        zip(fitting, costs, strict=True), key=lambda pair: (pair[0].seconds, pair[1][1])
    ):
        faster = kept.setdefault(kind, [])
        if not faster or not (np.array(faster) <= amounts).all(axis=1).any():
            faster.append(amounts)
            front.append(row)
    return front


def _costs(fields: Mapping[str, Any]) -> tuple[tuple[str, ...], list[float]]:
    amounts = {key: quantity(value) for key, value in fields.items()}
    kind = tuple(str(fields[key]) for key, amount in amounts.items() if amount is None)
    return kind, [-x if _DRAWBACKS & set(re.split("[._]", key)) else x for key, x in amounts.items() if x is not None]


def beaten(rows: Sequence[Row], workload: str) -> Iterator[tuple[int, Row]]:
    """The place of each row that is slower than a machine with no more of any field, and the fastest such machine."""
    front = [(row, *_costs(row.fields)) for row in pareto_front(rows, workload)]
    for number, row in enumerate(rows):
        if row.workload == workload and not row.reason:
            kind, amounts = _costs(row.fields)
            best = next(x for x, like, less in front if like == kind and np.less_equal(less, amounts).all())
            if best.seconds * _NOTICEABLE < row.seconds:
                yield number, best
