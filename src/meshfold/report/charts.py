"""Scales and timelines, as the numbers that a page's charts are drawn from."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array
from meshfold.simulator.timing.tables import Cause

COLUMNS = 480


class Scale:
    """A logarithmic axis that holds some values with a margin, from `start` to `end` on the page."""

    def __init__(self, values: Iterable[float], start: float, end: float, margin: float = 1.15) -> None:
        positive = [value for value in values if value > 0] or [1.0]
        self.low, self.high, self.start, self.end = min(positive) / margin, max(positive) * margin, start, end

    def __call__(self, value: float) -> float:
        share = math.log((value if value > 0 else self.low) / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for digits in ((1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), tuple(n / 10 for n in range(10, 100, 2))):
            found = [
                digit * 10.0**power
                for power in powers
                for digit in digits
                if self.low <= digit * 10.0**power <= self.high
            ]
            if len(found) >= 3:
                break
        return found[:: len(found) // 6 + 1]


def short(value: float, unit: str = "") -> str:
    """With a metric prefix."""
    value = float(f"{value:.3g}")
    power = min(max(math.floor(math.log10(abs(value)) / 3), -4), 5) if value else 0
    return f"{value / 1000.0**power:.3g}{' ' * bool(unit)}{'pnµm kMGTP'[power + 4].strip()}{unit}"


class Lane(NamedTuple):
    label: str
    paths: dict[str, str]
    """For each cause, in a box that is COLUMNS wide and 1 high."""


def lane(label: str, spans: Array, cycles: float) -> Lane:
    """In each slice of time the causes are stacked by their shares, so that no short stall is lost."""
    edges, floor, paths = np.linspace(0, cycles, COLUMNS + 1), np.ones(COLUMNS), {}
    for cause in Cause:
        own = spans[spans["cause"] == cause]
        if not len(own):
            continue
        totals = np.cumsum(own["end"] - own["start"])
        times, sums = (
            np.column_stack([own["start"], own["end"]]),
            np.column_stack([totals - (own["end"] - own["start"]), totals]),
        )
        top = floor - np.diff(np.interp(edges, times.ravel(), sums.ravel())) / edges[1]
        upper, lower = (np.round(side, 2).tolist() for side in (top, floor))
        starts = [at for at in range(COLUMNS) if not at or (upper[at], lower[at]) != (upper[at - 1], lower[at - 1])]
        runs = zip(starts, [*starts[1:], COLUMNS], strict=True)
        paths[cause.name.lower()] = "".join(
            f"M{a} {upper[a]:g}H{b}V{lower[a]:g}H{a}" for a, b in runs if lower[a] > upper[a]
        )
        floor = top
    return Lane(label, paths)
