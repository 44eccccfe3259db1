"""Fits constants to half of the measured shapes, and scores the result on the other half.

The fit is of logarithms, by Gauss and Newton's steps, with Huber's loss so that a wild row does not drag it. The slopes
are found over wide steps, as contention makes times ragged at a small scale.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshfold.calibration.constants import Constant
from meshfold.calibration.replay import Replay
from meshfold.calibration.tables import Measurement
from meshfold.dtypes import Array
from meshfold.simulator.timing.mechanisms import mechanisms_of

_EVENTS = 30_000_000
"""For one simulation of all the rows in the fit, which is some seconds. Each class has an equal share."""
_MOST_OF_A_CLASS = 60
_FULL_WEIGHT = 20
"""A class counts as this many rows at most, so that none drowns the others."""
_PROBE = 0.2
"""The step over which a slope is found, in logarithms."""
_PROBES_IN_A_RANGE = 20
"""A constant whose bounds are near each other has a shorter probe, and is trusted more in proportion."""
_LONGEST_STEP = 0.5
"""In logarithms."""
_STEPS = 6
_REWEIGHTINGS = 20
_TRUST = 0.7
"""How far a constant is expected to be from the file's, in logarithms."""
_DETERMINED = 0.5
"""The data determines a constant if it cuts the doubt about it to this share."""


class Score(NamedTuple):
    measurement: Measurement
    simulated: float
    """In cycles."""
    mechanism: str
    """The one that it leans on most."""
    events: int

    @property
    def error(self) -> float:
        return self.simulated / self.measurement.cycles - 1


class Fit(NamedTuple):
    values: dict[Constant, float]
    undetermined: list[Constant]


def score(measurement: Measurement, constants: Mapping[str, float]) -> Score:
    replay = measurement.replay
    assert isinstance(replay, Replay)
    cycles, traces = replay.simulate(measurement.target, constants)
    if not traces:
        return Score(measurement, cycles, "collectives", 0)
    run, trace = max(zip(replay.runs, traces, strict=True), key=lambda pair: pair[1].cycles)
    shares = mechanisms_of(run.program, trace)
    return Score(measurement, cycles, max(shares, key=shares.__getitem__), sum(each.events for each in traces))


def split(measurements: Sequence[Measurement]) -> tuple[list[Measurement], list[Measurement]]:
    """Those for the fit, and those left out: every other shape of each kind of table, by size.

    A host's time holds some of its own, so those are left out too unless there are no others.
    """
    shapes = defaultdict(set)
    for each in measurements:
        shapes[each.kind].add(each.shape)
    left_out = {(kind, shape) for kind, own in shapes.items() for shape in sorted(own)[1::2]}
    others = [each for each in measurements if (each.kind, each.shape) not in left_out]
    fitted = [each for each in others if not each.is_timed_on_host] or others
    in_fit = set(fitted)
    return fitted, [each for each in measurements if each not in in_fit]


def spread_of(errors: Iterable[float]) -> tuple[float, float]:
    """The median and the 90th percentile of their sizes."""
    sizes = list(map(abs, errors))
    return statistics.median(sizes), float(np.percentile(sizes, 90))


def as_changes(values: Mapping[Constant, float]) -> dict[str, float]:
    return {key: value for constant, value in values.items() for key in constant.keys}


class _Loss(NamedTuple):
    """Huber's loss of the rows' errors, and a penalty for each constant that has `moved` from the file's value."""

    weights: Array
    """Of each row."""
    noise: Array
    """The error of each row beyond which it counts in proportion, and not as its square."""
    trust: Array
    """How far each constant is expected to move."""

    def __call__(self, errors: Array, moved: Array) -> float:
        sizes = np.abs(errors) / self.noise
        huber = np.where(sizes < 1, sizes**2, 2 * sizes - 1)
        return float(self.weights**2 @ huber + ((moved / self.trust) ** 2).sum())

    def doubt(self, slopes: Array) -> Array:
        """About each constant, once the rows are known."""
        information = (slopes.T * (self.weights / self.noise) ** 2) @ slopes + np.diag(self.trust**-2.0)
        return np.asarray(np.sqrt(np.diag(np.linalg.inv(information))))

    def gradient(self, slopes: Array, errors: Array) -> Array:
        return np.asarray(slopes.T @ (self.weights**2 * np.clip(errors / self.noise, -1, 1) / self.noise))

    def step(self, slopes: Array, errors: Array, moved: Array) -> Array:
        """To the least loss if the slopes held, by reweighted least squares."""
        step = np.zeros(len(moved))
        for _ in range(_REWEIGHTINGS):
            scales = self.weights / np.sqrt(self.noise * np.maximum(np.abs(errors + slopes @ step), self.noise))
            system = np.vstack([slopes * scales[:, None], np.diag(1 / self.trust)])
            step = np.linalg.lstsq(system, -np.concatenate([errors * scales, moved / self.trust]))[0]
        return step


def fit(measurements: Sequence[Measurement], constants: Sequence[Constant], advance: Callable[[float], None]) -> Fit:
    if not constants:
        return Fit({}, [])
    rows = _affordable(measurements)
    first = _fit_near(rows, constants, advance)
    growths = ((value + constant.unit) / (constant.value + constant.unit) for constant, value in first.values.items())
    if all(abs(math.log(growth)) < _TRUST for growth in growths):
        return first
    # So far from the file's values, the slopes are others.
    moved = {each._replace(value=first.values.get(each, each.value)): each for each in constants}
    second = _fit_near(rows, list(moved), advance, as_changes(first.values))
    values = first.values | {moved[each]: value for each, value in second.values.items()}
    return Fit(values, [moved[each] for each in second.undetermined if moved[each] not in values])


def _fit_near(
    rows: Sequence[Measurement],
    constants: Sequence[Constant],
    advance: Callable[[float], None],
    earlier: Mapping[str, float] | None = None,
) -> Fit:
    """A point has the logarithm of each constant plus its unit. The slopes are found once, at the start."""
    units, given = np.array([x.unit for x in constants]), np.array([x.value for x in constants])
    least, most = np.array([x.least for x in constants]), np.array([x.most for x in constants])
    start, lowest, highest = np.log(given + units), np.log(least + units), np.log(most + units)

    def values_at(point: Array) -> dict[Constant, float]:
        values = np.clip(np.exp(point) - units, least, most)
        return {constants[index]: _tidy(values[index]) for index in np.flatnonzero(point != start).tolist()}

    def errors_at(point: Array) -> Array:
        advance(1 / (len(constants) + _STEPS + 1))
        changes = {**(earlier or {}), **as_changes(values_at(point))}
        return np.log([score(each, changes).simulated / each.cycles for each in rows])

    errors = errors_at(start)
    widths = np.minimum(_PROBE, (highest - lowest) / _PROBES_IN_A_RANGE)
    probes = np.diag(np.where(start + widths <= highest, widths, -widths))
    slopes = np.column_stack([(errors_at(start + probe) - errors) / probe.sum() for probe in probes])

    trust = _TRUST * widths / _PROBE
    counts = Counter(each.label for each in rows)
    weights = np.array([min(1, _FULL_WEIGHT / counts[each.label]) ** 0.5 for each in rows])
    loss = _Loss(weights, np.array([each.kind.noise for each in rows]), trust)
    is_free = loss.doubt(slopes) < _DETERMINED * trust

    point, reach = start, _LONGEST_STEP / _TRUST * trust
    for _ in range(_STEPS):
        is_pressed_on_bound = np.where(loss.gradient(slopes, errors) > 0, point <= lowest, point >= highest)
        moving = is_free & ~is_pressed_on_bound
        step = loss.step(slopes * moving, errors, (point - start) * moving)
        step /= max(1, np.abs(step / reach).max())
        trial = np.where(moving, np.clip(point + step, lowest, highest), point)
        trial_errors = errors_at(trial)
        if loss(trial_errors, trial - start) < loss(errors, point - start):
            point, errors = trial, trial_errors
        else:  # The slopes do not hold so far. The next step is a third as long, and its reach is never 0.
            share_taken = np.abs((trial - point) / reach).max()
            reach = share_taken * reach / 3 + 1e-9
    return Fit(values_at(point), [constants[index] for index in np.flatnonzero(~is_free).tolist()])


def _tidy(value: float) -> float:
    """Three digits, and no more than three decimals."""
    return round(float(f"{value:.3g}"), 3)


def _affordable(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Of each class, rows that are spread over it, less the longest if they would take too long."""
    classes = defaultdict(list)
    for each in measurements:
        classes[each.label].append(each)
    rows = []
    for own in classes.values():
        sample = own[:: math.ceil(len(own) / _MOST_OF_A_CLASS)]
        scores = sorted((score(each, {}) for each in sample), key=lambda each: each.events)
        affordable = np.cumsum([each.events for each in scores]) <= _EVENTS / len(classes)
        rows += [each.measurement for each in scores[: max(2, affordable.sum())]]
    return rows
