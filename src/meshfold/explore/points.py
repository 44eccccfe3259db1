"""A sweep's points: every workload on every combination of the varied fields."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshfold.driver.compile import check_settings_suit, open_source
from meshfold.driver.settings import Settings
from meshfold.errors import Error
from meshfold.explore.file import Sweep, Workload, parse_sweep
from meshfold.explore.planning import Point, inputs_of
from meshfold.machine.load import NODE_KEY, full_key, load_machine, machine_text, presets
from meshfold.machine.machine import Machine
from meshfold.machine.process import names_a_table, read_process
from meshfold.machine.schema import Process
from meshfold.search.cache import source_digest
from meshfold.support import documents
from meshfold.support.files import read_text

MAX_POINTS = 1_000_000
_COMBINATIONS_TRIED = 64
"""If none of so many is a machine, the sweep is taken to be at fault."""
_FILE = re.compile(r"(?i)(.*\.(?:py|npy|onnx|mlir|ktir|pt2))(:[^:/]*)?")

Design = tuple[int, ...]
"""One machine of a sweep: the place of its value in each varied field's list."""


@dataclass(frozen=True)
class Space:
    """A sweep's machines. They may be far too many to list."""

    sweep: Sweep
    folder: Path
    """That of the sweep's file, from which it names other files."""

    @property
    def target(self) -> str:
        given = self.sweep.machine
        is_preset = given.strip().lower() in presets() or not Path(given).suffix
        return given if is_preset else str(self.folder / given)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.sweep.vary.values()))

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def budget(self) -> int:
        """The most machines that are planned."""
        return min(self.count, self.sweep.goal.points or self.count)

    def designs(self) -> Iterator[Design]:
        return itertools.product(*map(range, self.sizes))

    def fields(self, design: Design) -> dict[str, Any]:
        return {key: values[place] for (key, values), place in zip(self.sweep.vary.items(), design, strict=True)}

    def changes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """With those that every machine has. A process's table lies beside the sweep, and not beside the machine."""
        changes = {**self.sweep.set, **fields}
        for key, value in changes.items():
            if full_key(key) == NODE_KEY and names_a_table(value):
                changes[key] = str(self.folder / value.strip())
        return changes

    def machine(self, fields: Mapping[str, Any]) -> Machine:
        return load_machine(self.target, self.changes(fields))


@dataclass(frozen=True)
class Points(Space):
    workloads: Mapping[str, Workload]
    """With their files' full paths."""
    versions: Mapping[str, str]

    def at(self, design: Design, name: str) -> Point:
        fields = self.fields(design)
        return Point(
            name,
            self.workloads[name],
            self.target,
            fields,
            self.changes(fields),
            tune=bool(self.sweep.tune),
            version=self.versions[name],
            objective=self.sweep.goal.minimize,
        )


def read_sweep(path: Path) -> Points:
    """Refuses what would fail at every point, before any is planned."""
    text, file = read_text(path), str(path)
    space = Space(parse_sweep(text, file), path.resolve().parent)
    if (count := space.budget * len(space.sweep.workloads)) > MAX_POINTS:
        remedy = "Lower goal.points" if space.budget < space.count else "Vary fewer values, or give goal.points"
        raise Error(f"{file} has {count:,} points, and the limit is {MAX_POINTS:,}. {remedy}.")
    varied_processes = _varied_processes(space, file, text)
    machine_version = [_machine_version(space, file), varied_processes]
    workloads, versions = {}, {}
    for name, given in space.sweep.workloads.items():
        workloads[name], read = _located(given, space.folder)
        try:
            _check_workload(workloads[name])
        except Error as error:
            raise Error(f"{documents.locate(file, text, ['workloads', name])}: {error}") from None
        stamps = [(each.stat().st_size, each.stat().st_mtime_ns) for each in read]
        versions[name] = hashlib.sha256(repr([source_digest(), machine_version, stamps]).encode()).hexdigest()
    return Points(space.sweep, space.folder, workloads, versions)


def _varied_processes(space: Space, file: str, text: str) -> list[Process]:
    """A node that cannot be read is a mistake in the sweep, and not a machine that does not fit."""
    processes = []
    for key, nodes in space.sweep.vary.items():
        if full_key(key) == NODE_KEY:
            try:
                processes += [read_process({"node": node}, key, "", space.folder) for node in nodes]
            except Error as error:
                raise Error(f"{documents.locate(file, text, ['vary', key])}: {error}") from None
    return processes


def _machine_version(space: Space, file: str) -> tuple[str, Process]:
    """What changes with the machine's file, and with the table of its process. Some combination must be a machine."""
    errors = []
    for step in range(_COMBINATIONS_TRIED):
        # Each field goes through its values at a pace of its own.
        design = tuple(step // pace % size for pace, size in enumerate(space.sizes, 1))
        try:
            machine = space.machine(space.fields(design))
        except Error as error:
            errors.append(error)
            continue
        if machine.is_native:
            raise Error(f"{file}: a processor is timed, not simulated, so it cannot be varied.")
        return machine_text(space.target), machine.process
    raise Error(f"{file}: {errors[0]}")


def _check_workload(workload: Workload) -> None:
    source = open_source(workload.source)
    source.bind((), inputs_of(workload))
    check_settings_suit(source, Settings(**workload.steering))
    if workload.entry and not workload.source.startswith("hf:"):
        raise Error(f"entry is for hf: sources, and {source.name} has only one. Leave it out.")


def _located(workload: Workload, folder: Path) -> tuple[Workload, list[Path]]:
    """With its files' full paths and its pins' dotted keys; and those files."""
    read: list[Path] = []

    def located(text: Any) -> Any:
        if isinstance(text, str) and text.startswith("hf:") and (model := folder / text[3:]).is_dir():
            read.extend(model.glob("config.json"))
            return f"hf:{model}"
        if not isinstance(text, str) or not (named := _FILE.fullmatch(text)):
            return text
        read.append(folder / named[1])
        return f"{read[-1]}{named[2] or ''}"

    inputs = {name: located(value) for name, value in workload.inputs.items()}
    pins = dict(documents.flatten(workload.pin))
    return workload.model_copy(update={"source": located(workload.source), "inputs": inputs, "pin": pins}), read
