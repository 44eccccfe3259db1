"""What all the tables share."""

import csv
import statistics
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meshfold.errors import Error
from meshfold.ir.flow import Program
from meshfold.machine.load import load_machine
from meshfold.machine.machine import Machine
from meshfold.simulator.timing.run import Trace, run_timing
from meshfold.support.files import read_text

DATA = Path(__file__).parent / "data"
Row = dict[str, str]


class Experiment(NamedTuple):
    """A measured row as a Program. `setup` changes the machine to the part that it was measured on."""

    row: Row
    program: Program
    setup: tuple[tuple[str, object], ...]
    reading: Callable[[Trace], float]

    def predict(self, target: str = "", constants: Mapping[str, float] | None = None) -> float:
        machine = machine_for(target or preset_of(self.row), (*self.setup, *(constants or {}).items()))
        return self.reading(run_timing(self.program, machine))


def read_table(path: Path, columns: Iterable[str] = ()) -> list[Row]:
    reader = csv.DictReader(line for line in read_text(path).splitlines() if line.strip(", \t"))
    reader.fieldnames = [name.strip() for name in reader.fieldnames or ()]
    if missing := [name for name in columns if name not in reader.fieldnames]:
        raise Error(f"{path}: the columns {', '.join(missing)} are missing.")
    return [{key: (value or "").strip() for key, value in row.items() if key} for row in reader]


def preset_of(row: Row) -> str:
    return row["chip"].partition("_")[0]


@cache
def machine_for(target: str, changes: tuple[tuple[str, object], ...]) -> Machine:
    return load_machine(target, dict(changes))


def summary(errors: Iterable[float]) -> str:
    """Table cells: how many rows, and the median, 90th percentile and worst of their errors."""
    sizes = [abs(error) for error in errors]
    return f"{len(sizes)} | {statistics.median(sizes):.1%} | {np.percentile(sizes, 90):.1%} | {max(sizes):.1%}"
