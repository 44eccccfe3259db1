"""A sweep file, the points that it stands for, and what planning one of them gives."""

import hashlib
import itertools
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from meshfold.driver.compile import open_source
from meshfold.driver.emitting import warnings
from meshfold.driver.inputs import described, parse_input
from meshfold.driver.model import ModelSource
from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.driver.sources import Source
from meshfold.errors import Error
from meshfold.machine.load import load_machine, machine_text, presets
from meshfold.machine.schema import Table
from meshfold.plan import file as plan_file
from meshfold.search.cache import source_digest
from meshfold.support import documents
from meshfold.support.files import read_text

FORMAT = 1
MAX_POINTS = 1_000_000
_FILE = re.compile(r"(?i)(.*\.(?:py|npy|onnx|mlir|ktir))(:[^:/]*)?")


class Workload(Table):
    source: str
    inputs: dict[str, str | bool | int | float] = Field(default_factory=dict)
    pin: dict[str, Any] = Field(default_factory=dict)
    layout: str | dict[str, str] | None = None
    baseline: str | None = None
    fidelity: str | None = None
    accumulate: str = "f32"
    exp: str = "accurate"


class Sweep(Table):
    format: int = FORMAT
    machine: str
    tune: bool = False
    set: dict[str, Any] = Field(default_factory=dict)
    vary: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], Field(min_length=1)]
    workloads: Annotated[dict[str, Workload], Field(min_length=1)]


@dataclass(frozen=True)
class Point:
    name: str
    workload: Workload
    machine: str
    fields: dict[str, Any]
    fixed: dict[str, Any]
    tune: bool
    version: str
    """Changes with meshfold, and with any file that the point reads."""
    plan: str = ""
    """A plan file's text, to be replayed in place of a search."""

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()


@dataclass(frozen=True)
class Row:
    workload: str
    fields: dict[str, Any]
    reason: str = ""
    """Why there are no figures, if there are none."""
    cycles: int = 0
    seconds: float = 0.0
    bound_cycles: int = 0
    utilization: float = 0.0
    dram_bytes: int = 0
    scratchpad_bytes: int = 0
    estimated_joules: float = 0.0
    bottleneck: str = ""
    plan: str = ""


def read_sweep(path: Path) -> tuple[Sweep, list[Point]]:
    """Refuses what would fail at every point, before any is planned. Files are named from the sweep's own folder."""
    text, file = read_text(path), str(path)
    document = documents.parse_toml(text, file)
    documents.check_format(document, FORMAT, file)
    for table in ("set", "vary"):
        if isinstance(document.get(table), dict):
            document[table] = dict(documents.flatten(document[table]))
    sweep = documents.validate(Sweep, document, file, text)
    if (count := math.prod(map(len, sweep.vary.values())) * len(sweep.workloads)) > MAX_POINTS:
        raise Error(f"{file} has {count:,} points, and the limit is {MAX_POINTS:,}. Vary fewer values.")
    is_preset = sweep.machine.strip().lower() in presets() or not Path(sweep.machine).suffix
    machine = sweep.machine if is_preset else str(path.resolve().parent / sweep.machine)
    combinations = [dict(zip(sweep.vary, values, strict=True)) for values in itertools.product(*sweep.vary.values())]
    _check_some_machine(machine, [sweep.set | fields for fields in combinations], file)
    points = []
    for name, given in sweep.workloads.items():
        workload, read = _located(given, path.resolve().parent)
        try:
            open_source(workload.source).bind((), _inputs(workload))
        except Error as error:
            raise Error(f"{documents.locate(file, text, ['workloads', name])}: {error}") from None
        version = repr(
            [source_digest(), machine_text(machine), *((x.stat().st_size, x.stat().st_mtime_ns) for x in read)]
        )
        digest = hashlib.sha256(version.encode()).hexdigest()
        points += [Point(name, workload, machine, fields, sweep.set, sweep.tune, digest) for fields in combinations]
    return sweep, points


def _check_some_machine(machine: str, changes: list[dict[str, Any]], file: str) -> None:
    errors = []
    for each in changes[:: len(changes) // 64 + 1]:
        try:
            if load_machine(machine, each).is_native:
                raise Error("a processor is timed, not simulated, so it cannot be varied.")
            return
        except Error as error:
            errors.append(error)
    raise Error(f"{file}: {errors[0]}")


def _located(workload: Workload, folder: Path) -> tuple[Workload, list[Path]]:
    read: list[Path] = []

    def located(text: Any) -> Any:
        if not isinstance(text, str) or not (named := _FILE.fullmatch(text)):
            return text
        read.append(folder / named[1])
        return f"{read[-1]}{named[2] or ''}"

    inputs = {name: located(value) for name, value in workload.inputs.items()}
    pins = dict(documents.flatten(workload.pin))
    return workload.model_copy(update={"source": located(workload.source), "inputs": inputs, "pin": pins}), read


def _inputs(workload: Workload) -> dict[str, Any]:
    return described({name: parse_input(name, x) if isinstance(x, str) else x for name, x in workload.inputs.items()})


@lru_cache(maxsize=16)
def _opened(source: str, version: str) -> Source | ModelSource:
    """A cluster's worker outlives a sweep, and so the version of the file that it read."""
    return open_source(source)


def plan_point(point: Point) -> Row:
    steering = point.workload.model_dump(exclude={"source", "inputs"})
    try:
        replayed = plan_file.from_json(point.plan, point.name) if point.plan else None
        settings = Settings(set=point.fixed | point.fields, plan=replayed, no_cache=True, tune=point.tune, **steering)
        planner = Planner(point.machine, settings)
        source = _opened(point.workload.source, point.version)
        planned = source.planned(source.bind((), _inputs(point.workload)), planner)
    except Error as error:
        return Row(point.name, point.fields, str(error))
    if overflows := warnings(planned):
        return Row(point.name, point.fields, " ".join(overflows))
    timing = planned.serving({}).timing
    kept = ("cycles", "seconds", "bound_cycles", "utilization", "dram_bytes", "scratchpad_bytes", "bottleneck")
    chips = planned.on_mesh.mesh.count if planned.on_mesh else 1
    joules = chips * sum(launch.trace.joules for launch in planned.serving({}).launches)
    figures = {name: getattr(timing, name) for name in kept}
    plan = plan_file.to_json(planned.plans)
    return Row(point.name, point.fields, estimated_joules=joules, plan=plan, **figures)
