"""The kinds of table, each known by its columns, and their rows as measurements."""

import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshfold.calibration import collectives, launches, operators, products, transfers
from meshfold.calibration.reading import read_rows
from meshfold.calibration.replay import Replay, machine_with
from meshfold.calibration.rows import Row, Unrebuildable
from meshfold.errors import Error, Infeasible
from meshfold.support.forking import cached_property

_MICROSECONDS = {"time_us": 1.0, "nanoseconds": 1e-3}
"""The columns of times that are not in cycles."""
_CHIPS = ("wormhole", "blackhole")
_LEAST_ON_HOST = 150
"""Microseconds. Of less, too much is the host's own."""


class Kind(NamedTuple):
    """Of table."""

    columns: tuple[str, ...]
    """Those that it must have, beside its time."""
    time: str
    shape: tuple[str, ...]
    """Rows that agree in these are all in the fit, or all left out."""
    replay: Callable[[Row, str], Replay]
    label: Callable[[Row], str]
    """A row's class, by which errors are reported and rows are weighted."""
    noise: float = 0.05
    """How near a replay can be expected to come. It is less for rows that say more about their program."""


KINDS = (
    Kind(
        columns=("source", "inputs", "plan"),
        time="time_us",
        shape=("source", "inputs"),
        replay=launches.of_source,
        label=lambda row: row["source"],
    ),
    Kind(
        columns=("program_file",),
        time="time_us",
        shape=("program_file",),
        replay=launches.of_program,
        label=lambda row: "emitted launches",
    ),
    Kind(
        columns=("program", "m", "k", "n", "per_core_m"),
        time="math_cycles",
        shape=("m", "k", "n"),
        replay=products.with_blocks,
        label=lambda row: "gemm",
        noise=0.03,
    ),
    Kind(
        columns=("program", "m", "k", "n"),
        time="time_us",
        shape=("m", "k", "n"),
        replay=products.with_config,
        label=lambda row: row.word("program"),
    ),
    Kind(
        columns=("op", "chips", "whole_tensor_bytes"),
        time="time_us",
        shape=("whole_tensor_bytes",),
        replay=collectives.replay,
        label=collectives.label,
    ),
    Kind(
        columns=("pattern", "bytes", "count"),
        time="cycles",
        shape=("bytes", "count"),
        replay=transfers.replay,
        label=transfers.label,
        noise=0.15,
    ),
    Kind(
        columns=("operator", "shape", "dtype"),
        time="nanoseconds",
        shape=("shape", "q_chunk"),
        replay=operators.replay,
        label=operators.label,
        noise=0.15,
    ),
)
"""A table is of the first whose columns it has."""


@dataclass(frozen=True, eq=False)
class Measurement:
    row: Row
    kind: Kind
    target: str

    @property
    def label(self) -> str:
        return self.kind.label(self.row)

    @property
    def shape(self) -> tuple[tuple[int, str], ...]:
        """It sorts numbers by their size."""
        return tuple((len(self.row[column]), self.row[column]) for column in self.kind.shape)

    @property
    def is_timed_on_host(self) -> bool:
        return self.row.word("time_measured_by").startswith("host")

    @property
    def is_of_device(self) -> bool:
        """Whether it is a run, and its time is mostly the device's."""
        is_too_short = self.is_timed_on_host and self.row.number(self.kind.time) < _LEAST_ON_HOST
        return self.row.word("kind") in ("", "run") and not is_too_short

    @cached_property
    def replay(self) -> Replay | Unrebuildable:
        chip, name = _chip_of(self), machine_with(self.target, {}).name
        named_after = [each for each in _CHIPS if each in name.lower()]
        if chip in _CHIPS and named_after and chip not in named_after:
            return Unrebuildable(f"{self.row}: it was measured on {chip}, and the machine is {name}.")
        try:
            return self.kind.replay(self.row, self.target)
        except Unrebuildable as reason:
            return reason
        except Infeasible as reason:
            return Unrebuildable(f"{self.row}: {reason}")
        except Error as error:
            raise error if str(error).startswith(str(self.row)) else Error(f"{self.row}: {error}") from None

    @property
    def cycles(self) -> float:
        assert isinstance(self.replay, Replay)
        time = self.row.number(self.kind.time)
        if self.kind.time not in _MICROSECONDS:
            return time
        return time * _MICROSECONDS[self.kind.time] / self.replay.microseconds(self.target, 1)

    def predicted_microseconds(self) -> float:
        if not isinstance(self.replay, Replay):
            return math.nan
        return self.replay.microseconds(self.target, self.replay.simulate(self.target, {})[0])


def read_measurements(tables: Sequence[Path], target: str) -> list[Measurement]:
    if machine_with(target, {}).is_native:
        raise Error(f"{target} is measured, not simulated, so there is nothing to calibrate. Give an accelerator.")
    measurements = []
    for table in tables:
        rows = read_rows(table, known={name for kind in KINDS for name in (*kind.columns, kind.time)})
        kind = _kind_of(table, rows[0].cells.keys())
        measurements += [Measurement(row, kind, target) for row in rows]
    return measurements


def _kind_of(table: Path, columns: Set[str]) -> Kind:
    for kind in KINDS:
        if columns >= set(kind.columns):
            return kind
    nearest = max(KINDS, key=lambda kind: len(columns & set(kind.columns)))
    missing = ", ".join(name for name in nearest.columns if name not in columns)
    raise Error(f"{table} has no column {missing}. Give {', '.join(nearest.columns)} and {nearest.time}.")


def _chip_of(measurement: Measurement) -> str:
    return measurement.row.word("chip").partition("_")[0]


def of_own_chip(measurements: Sequence[Measurement], target: str) -> list[Measurement]:
    """Where the rows name several chips, those of the one that the machine is named after."""
    chips, name = sorted(set(map(_chip_of, measurements)) - {""}), machine_with(target, {}).name
    own = [chip for chip in chips if chip in name.lower()] if len(chips) > 1 else chips
    if len(chips) > 1 and len(own) != 1:
        raise Error(f"the rows are of {' and '.join(chips)}, and the machine is {name}. Keep the rows of one chip.")
    return [each for each in measurements if _chip_of(each) in ("", *own)]
