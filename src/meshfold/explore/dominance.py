"""Which machines of a sweep are worth their hardware, and which a lesser one beats."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from meshfold.explore.planning import Row
from meshfold.machine.schema import parse_size
from meshfold.support.documents import parse_sides

NOISE = 1.03
"""Two tuned searches of one problem may end this far apart, so a smaller ratio says nothing of the machines."""
_WORTH_A_REPLAY = 1.01
"""A machine that is slower than a lesser one by more than this is beaten."""
_DRAWBACKS = {"cycles", "reserved", "header", "loss", "stall", "picojoules"}
"""Words in the keys of which more is less hardware."""


def quantity(value: Any) -> float | None:
    """How much of something a field's value is: a number, a size, or the count of a shape. Else None."""
    parts = parse_sides(value) if isinstance(value, list | str) else [value]
    with suppress(TypeError, ValueError, OverflowError):
        amount = math.prod(float(parse_size(part)) for part in parts)
        return amount if math.isfinite(amount) else None
    return None


def is_amount(key: str, value: Any) -> bool:
    """Whether it is one number or size, and leaves the cores where they are."""
    is_shape = isinstance(value, list | str) and len(parse_sides(value)) > 1
    return not is_shape and not _shares_out_cores(key) and quantity(value) is not None


def _shares_out_cores(key: str) -> bool:
    """More of one kind is less of another."""
    return ".kinds." in key and key.endswith((".columns", ".rows"))


class _Hardware(NamedTuple):
    """How much a machine has. Machines that differ in a field with no quantity are not compared."""

    family: tuple[str, ...]
    """Its values of those fields."""
    amounts: list[float]
    """Of the others. A drawback's is negative, so that more is always more hardware."""

    @staticmethod
    def of(row: Row) -> "_Hardware":
        family, amounts = [], []
        for key, value in row.fields.items():
            if _shares_out_cores(key) or (amount := quantity(value)) is None:
                family.append(str(value))
            else:
                amounts.append(-amount if _DRAWBACKS & set(re.split("[._]", key)) else amount)
        return _Hardware(tuple(family), amounts)


class _Front:
    """Of one family: fastest first, the machines that no other matches in time with no more hardware."""

    def __init__(self, fields: int) -> None:
        self.rows: list[Row] = []
        self._amounts = np.empty((0, fields))

    def add(self, row: Row, hardware: _Hardware) -> None:
        self.rows.append(row)
        self._amounts = np.vstack([self._amounts, hardware.amounts])

    def lesser(self, hardware: _Hardware) -> Iterator[Row]:
        """Fastest first, its machines that have no more of anything."""
        return (self.rows[place] for place in np.flatnonzero((self._amounts <= hardware.amounts).all(axis=1)))


def _fronts(rows: Sequence[Row], workload: str) -> dict[tuple[str, ...], _Front]:
    machines = [(row, _Hardware.of(row)) for row in rows if _runs(row, workload)]
    fronts: dict[tuple[str, ...], _Front] = {}
    for row, hardware in sorted(machines, key=lambda pair: (pair[0].seconds, pair[1].amounts)):
        front = fronts.setdefault(hardware.family, _Front(len(hardware.amounts)))
        if not any(front.lesser(hardware)):
            front.add(row, hardware)
    return fronts


def _runs(row: Row, workload: str) -> bool:
    return row.workload == workload and not row.reason


def pareto_front(rows: Sequence[Row], workload: str, noise: float = 1.0) -> list[Row]:
    """Fastest first, the machines that no other matches in time, to within `noise`, with no more of any field."""
    unmatched = []
    for front in _fronts(rows, workload).values():
        for row in front.rows:
            rivals = (other for other in front.lesser(_Hardware.of(row)) if other is not row)
            if (fastest := next(rivals, None)) is None or fastest.seconds > row.seconds * noise:
                unmatched.append(row)
    return sorted(unmatched, key=lambda row: row.seconds)


def beaten(rows: Sequence[Row], workload: str) -> Iterator[tuple[int, Row]]:
    """The place of each row that is slower than a machine with no more of any field, and the fastest such machine."""
    fronts = _fronts(rows, workload)
    for place, row in enumerate(rows):
        if _runs(row, workload):
            hardware = _Hardware.of(row)
            best = next(fronts[hardware.family].lesser(hardware))
            if best.seconds * _WORTH_A_REPLAY < row.seconds:
                yield place, best


class Neighbours:
    """Finds the rows that run the same workload and differ only in amounts, by how many times those differ."""

    def __init__(self, rows: Sequence[Row]) -> None:
        hardware = [_Hardware.of(row) for row in rows]
        self._groups = [(row.workload, each.family) for row, each in zip(rows, hardware, strict=True)]
        self._logarithms = [[math.log1p(abs(amount)) for amount in each.amounts] for each in hardware]
        members = defaultdict(list)
        for place, group in enumerate(self._groups):
            members[group].append(place)
        self._members = {
            group: (np.array(places), np.array([self._logarithms[place] for place in places]))
            for group, places in members.items()
        }

    def nearest_first(self, place: int) -> Iterator[int]:
        """The places of rows, from that of one."""
        places, logarithms = self._members[self._groups[place]]
        distances = np.abs(logarithms - self._logarithms[place]).sum(axis=1)
        return map(int, places[distances.argsort(kind="stable")])
