"""One point of a sweep, and the row that planning it gives. Both are plain records, fit to travel."""

import hashlib
import sys
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from meshfold.driver.compile import open_source
from meshfold.driver.emitting import warnings
from meshfold.driver.inputs import described, parse_input
from meshfold.driver.model import ModelSource
from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.driver.sources import Source
from meshfold.errors import Error
from meshfold.explore.file import Workload
from meshfold.plan import file as plan_file
from meshfold.plan.plan import Plan
from meshfold.search.module import PlannedModule


@dataclass(frozen=True)
class Point:
    name: str
    """The workload's."""
    workload: Workload
    machine: str
    fields: dict[str, Any]
    """Its varied values, as the sweep's file gives them."""
    changes: dict[str, Any]
    """All that sets it apart from `machine`."""
    tune: bool
    version: str
    """Changes with meshfold, and with any file that the point reads."""
    plan: str = ""
    """A plan file's text, to be replayed in place of a search."""
    hints: tuple[str, ...] = ()
    """The texts of other machines' plans, for the search to start from."""
    objective: str = "time"

    @property
    def key(self) -> str:
        """Names its row on disk. Workloads that are entries of one model have the same, as that is planned whole."""
        workload = self.workload.model_copy(update={"entry": None, "weight": 1.0})
        return hashlib.sha256(repr(replace(self, name="", workload=workload)).encode()).hexdigest()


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
    estimated_static_joules: float = 0.0
    plan: str = ""
    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The figures of each entry of a model."""

    @property
    def joules(self) -> float:
        return self.estimated_joules + self.estimated_static_joules

    def measure(self, name: str) -> float:
        return {"time": self.seconds, "energy": self.joules, "edp": self.seconds * self.joules}[name]

    def for_point(self, point: Point) -> "Row":
        """With the figures of the entry that the point asks for, if it names one."""
        own = self.entries.get(point.workload.entry or "", {})
        plan = sys.intern(self.plan)  # Many machines have the same, and it is most of a row's memory.
        return replace(self, workload=point.name, fields=point.fields, plan=plan, entries={}, **own)


def inputs_of(workload: Workload) -> dict[str, Any]:
    return described({name: parse_input(name, x) if isinstance(x, str) else x for name, x in workload.inputs.items()})


@lru_cache(maxsize=16)
def _opened(source: str, version: str) -> Source | ModelSource:
    """A cluster's worker outlives a sweep, and so the version of the file that it read."""
    return open_source(source)


@lru_cache(maxsize=32)
def _distinct_plans(text: str) -> tuple[Plan, ...]:
    return tuple({repr(plan.levels): plan for plan in plan_file.from_json(text, "a hint")}.values())


def plan_point(point: Point) -> Row:
    try:
        replayed = plan_file.from_json(point.plan, point.name) if point.plan else None
        settings = Settings(
            set=point.changes,
            plan=replayed,
            no_cache=True,
            tune=point.tune,
            objective=point.objective,
            **point.workload.steering,
        )
        hints = [plan for text in point.hints for plan in _distinct_plans(text)]
        planner = Planner(point.machine, settings, hints=hints)
        source = _opened(point.workload.source, point.version)
        planned = source.planned(source.bind((), inputs_of(point.workload)), planner)
    except Error as error:
        return Row(point.name, point.fields, str(error))
    if overflows := warnings(planned):
        return Row(point.name, point.fields, " ".join(overflows))
    entries = {name: _figures(planned.entry(name)) for name in planned.module.entries}
    return Row(point.name, point.fields, plan=plan_file.to_json(planned.plans), entries=entries, **_figures(planned))


def _figures(planned: PlannedModule) -> dict[str, Any]:
    timing = planned.serving({}).timing
    chips = planned.on_mesh.mesh.count if planned.on_mesh else 1
    kept = ("cycles", "seconds", "bound_cycles", "utilization", "dram_bytes", "scratchpad_bytes", "bottleneck")
    static = timing.joules_by_part.get("static", 0.0)
    energy = {"estimated_joules": chips * float(timing.joules - static), "estimated_static_joules": chips * static}
    return {name: getattr(timing, name) for name in kept} | energy
