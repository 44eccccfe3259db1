"""The kinds of table, each known by its columns, and their rows as measurements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from meshfold.calibration import collectives, launches, operators, products, transfers
from meshfold.calibration.replay import Replay, machine_with
from meshfold.calibration.rows import Row, Unrebuildable, read_rows
from meshfold.errors import Error, Infeasible
from meshfold.support.forking import cached_property

_MICROSECONDS = {"time_us": 1.0, "nanoseconds": 1e-3}
"""The columns of times that are not in cycles."""
_CHIPS = ("wormhole", "blackhole")
_LEAST_ON_HOST = 150
"""Microseconds. Of less, too much is the host's own."""


class Kind(NamedTuple):
    columns: tuple[str, ...]
    """Those that it must have, beside its time."""
    time: str
    shape: tuple[str, ...]
    """Rows that agree in these are all in the fit, or all left out."""
    replay: Callable[[Row, str], Replay]
    label: Callable[[Row], str]
    noise: float = 0.05
    """How near a replay can be expected to come. It is less for rows that say more about their program."""


def _operator_label(row: Row) -> str:
    name = row["operator"]
    if name == "copy":
        return "tilise and untilise" if "rows" in row["memory"] + row["out_memory"] else "reshard"
    if name in operators.BY_ROWS:
        return "norms and reductions"
    return name if name in ("attention", "decode") else "element-wise"


def _transfer_label(row: Row) -> str:
    who = "all cores" if row["pattern"].startswith("all") else "one core"
    return f"{'multicasts' if 'multicast' in row['pattern'] else 'reads and writes'}, {who}"


KINDS = (
    Kind(("source", "inputs", "plan"), "time_us", ("source", "inputs"), launches.of_source, lambda row: row["source"]),
    Kind(("program_file",), "time_us", ("program_file",), launches.of_program, lambda row: "emitted launches"),
    Kind(
        ("program", "m", "k", "n", "per_core_m"),
        "math_cycles",
        ("m", "k", "n"),
        products.with_blocks,
        lambda row: "gemm",
        noise=0.03,
    ),
    Kind(("program", "m", "k", "n"), "time_us", ("m", "k", "n"), products.with_config, lambda row: row["program"]),
    Kind(
        ("op", "chips", "whole_tensor_bytes"),
        "time_us",
        ("whole_tensor_bytes",),
        collectives.replay,
        collectives.label,
    ),
    Kind(("pattern", "bytes", "count"), "cycles", ("bytes", "count"), transfers.replay, _transfer_label, noise=0.15),
    Kind(
        ("operator", "shape", "dtype"),
        "nanoseconds",
        ("shape", "q_chunk"),
        operators.replay,
        _operator_label,
        noise=0.15,
    ),
)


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
        return self.row["time_measured_by"].lower().startswith("host")

    @property
    def is_of_device(self) -> bool:
        """Whether it is a run, and its time is mostly the device's."""
        is_too_short = self.is_timed_on_host and self.row.number(self.kind.time) < _LEAST_ON_HOST
        return self.row["kind"].lower() in ("", "run") and not is_too_short

    @cached_property
    def replay(self) -> Replay | Unrebuildable:
        chip, name = _chip_of(self), machine_with(self.target, {}).name
        if chip in _CHIPS and chip not in name and any(other in name for other in _CHIPS):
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
        if not (rows := read_rows(table)):
            raise Error(f"{table} has no rows under its heading.")
        columns = rows[0].cells.keys()
        if not (kind := next((kind for kind in KINDS if columns >= set(kind.columns)), None)):
            nearest = min(KINDS, key=lambda kind: -len(columns & set(kind.columns)))
            missing = ", ".join(name for name in nearest.columns if name not in columns)
            raise Error(f"{table} has no column {missing}. Give {', '.join(nearest.columns)} and {nearest.time}.")
        measurements += [Measurement(row, kind, target) for row in rows]
    return measurements


def _chip_of(measurement: Measurement) -> str:
    return measurement.row["chip"].partition("_")[0].lower()


def of_own_chip(measurements: Sequence[Measurement], target: str) -> list[Measurement]:
    """Where the rows name several chips, those of the one that the machine is named after."""
    chips, name = sorted(set(map(_chip_of, measurements)) - {""}), machine_with(target, {}).name
    own = [chip for chip in chips if chip in name.lower()] if len(chips) > 1 else chips
    if len(chips) > 1 and len(own) != 1:
        raise Error(f"the rows are of {' and '.join(chips)}, and the machine is {name}. Keep the rows of one chip.")
    return [each for each in measurements if _chip_of(each) in ("", *own)]
