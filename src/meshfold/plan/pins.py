"""Decisions that the user has fixed, by the dotted keys of a plan file."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from meshfold.errors import unknown
from meshfold.plan.plan import LevelPlan, Move, Placement, Plan
from meshfold.plan.problem import Problem
from meshfold.plan.tiling import ceil_div
from meshfold.support import documents

Holder = TypeVar("Holder")

_KEY = re.compile(r"(launches[.\[](?P<launch>\d+)\]?\.)?(?P<rest>.*)", re.DOTALL)
"""It matches any text."""


def for_launch(pins: Mapping[str, Any], number: int) -> dict[str, Any]:
    """The pins that concern one launch: those that name it, and those that name none."""
    found = {}
    for key, value in pins.items():
        launch, rest = _parsed(key)
        if launch in (None, number):
            found[rest] = value
    return found


def pins_of_parts(pins: Mapping[str, Any]) -> dict[str, Any]:
    """Whichever launch they name, they concern the whole model."""
    return {key: value for key, value in pins.items() if _parsed(key)[1] == "parts"}


def _parsed(key: str) -> tuple[int | None, str]:
    """The launch that a key names, and the key within that launch's plan."""
    match = _KEY.fullmatch(key.strip())
    assert match
    return int(match["launch"]) if match["launch"] else None, match["rest"]


def pinned_across(given: Mapping[str, Any]) -> Plan:
    """An empty plan, with the pins that decide which launches there are."""
    decisions = {key: given[key] for key in ("merges", "parts") if key in given}
    return documents.validate(Plan, {"kernel": "", "levels": {}, "tensors": {}, **decisions}, "--pin")


class Pins:
    """A key may leave out `levels.`, and then the innermost level's name too."""

    def __init__(self, problem: Problem, given: Mapping[str, Any]) -> None:
        self.problem = problem
        # The values are written into a whole plan, whose validation gives them their types.
        sample = _any_plan(problem)
        known, table = sample.dotted_keys(), sample.as_table()
        paths = []
        for key, value in given.items():
            full = _in_full(key, problem.machine.leaf, known)
            documents.assign(table, full, value)
            paths.append(tuple(full.split(".")))
        typed = documents.validate(Plan, table, "--pin")
        self.values = {path: _get(typed, path) for path in paths}
        if problem.machine.kind:
            self.values["kind",] = problem.machine.kind

        self.placements: dict[str, dict[str, Any]] = {}
        """For each tensor whose place is pinned, those fields of its Placement."""
        for (table_name, *rest), value in self.values.items():
            if table_name == "tensors" and rest[1] != "format":
                self.placements.setdefault(rest[0], {})[rest[1]] = value

    def get(self, *path: str) -> Any:
        return self.values.get(path)

    def placed(self, tensor: str, placement: Placement | None) -> Placement:
        """`placement`, or else the usual one, with what is pinned of it. Another page brings its own pitch."""
        placement = placement or self.problem.default_placement(tensor)
        pinned = self.placements.get(tensor, {})
        page = pinned.get("page", placement.page)
        if page != placement.page:
            placement = replace(placement, pitch=ceil_div(self.problem.padded_shape(tensor)[2], page[1]))
        return replace(placement, **pinned)

    def impose(self, plan: Plan) -> Plan:
        for tensor in self.placements.keys() & plan.tensors.keys():
            plan = changed(plan, ("tensors", tensor), self.placed(tensor, plan.tensors[tensor]))
        for path, value in self.values.items():
            with suppress(KeyError):  # Another kernel's plan may lack the key. `check_plan` says so.
                plan = changed(plan, path, value)
        return plan


def _in_full(key: str, leaf: str, known: Collection[str]) -> str:
    for full in (key, f"levels.{key}", f"levels.{leaf}.{key}"):
        if full in known:
            return full
    raise unknown("key", key.removeprefix("levels."), (each.removeprefix("levels.") for each in known), "--pin")


def changed(holder: Holder, path: tuple[str, ...], value: Any) -> Holder:
    """A copy of a plan, or of a part of one, with one decision replaced."""
    new = changed(_get(holder, path[:1]), path[1:], value) if path[1:] else value
    if isinstance(holder, dict):
        return {**holder, path[0]: new}  # type: ignore[return-value]
    return replace(holder, **{path[0]: new})  # type: ignore[type-var]


def _get(holder: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        holder = holder[key] if isinstance(holder, dict) else getattr(holder, key)
    return holder


def _any_plan(problem: Problem) -> Plan:
    levels = {
        name: LevelPlan(
            dict.fromkeys(problem.axes, 1),
            problem.kernel.grid,
            moves=dict.fromkeys(problem.accesses if name in problem.machine.staged else (), Move("")),
        )
        for name in problem.levels
    }
    return Plan(problem.kernel.title.data, levels, problem.default_placements, kind=problem.machine.kind)
