"""`storage="auto"`: the fastest storage types whose results stay within `max_error` of the unquantised ones.

Each group of tensors is tried alone in each type. Its gain is the target's, by the model's favourite plans, and its
error is measured on this computer, where the same roundings run natively. Choices are taken in the order of gain for
each unit of squared error, as independent errors add up so. All are then measured together, and chosen again
for a smaller budget until they pass.
"""

import glob
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshfold.driver.model import ModelSource
from meshfold.driver.planner import Planner
from meshfold.driver.settings import Settings
from meshfold.dtypes import DTYPES, EXPONENT_GROUP, Array
from meshfold.frontends.graph.folding import value_of
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.quantised import codes_and_scales
from meshfold.ir.module import Module, Role
from meshfold.plan.precision import INTEGERS, ROLES, last_match
from meshfold.search.module import Choice, PlannedModule
from meshfold.search.narrowing import is_multiplied, rounded, uses_in

_MOST_APART = 12
"""With more weights than this, those of like layers are chosen for together."""
_HEADROOM = 0.9
"""The target sums in another order than this computer, so a part of the budget is left unspent."""


def selected(
    source: ModelSource, arguments: Mapping[str, Any], planner: Planner
) -> tuple[dict[str, str], tuple[Choice, ...]]:
    """The `storage` to compile with, and how each part of it was judged."""
    trials, budget = _Trials(source, arguments, planner), (planner.settings.max_error or 0) * _HEADROOM
    options, allowed = trials.alone(), budget
    while chosen := _within(options, allowed):
        if (error := trials.error_of({each.tensors: each.type for each in chosen})) <= budget:
            break
        dearest = max(chosen, key=lambda each: each.error)
        if math.isfinite(error) and dearest.error:  # They add up to more than their squares say.
            allowed = math.hypot(*(each.error for each in chosen)) * min(_HEADROOM, budget / error)
        else:
            options.remove(dearest)
    storage = {each.tensors: each.type for each in chosen}
    together = Choice("all", "", error if chosen else 0.0, trials.seconds - _seconds(trials.on_target(storage)))
    return storage, (*chosen, together)


def _within(options: Sequence[Choice], budget: float) -> list[Choice]:
    """Each step is the change of one group's type that buys the most time for its error, and still fits."""
    chosen: dict[str, Choice] = {}
    while True:
        spare = budget**2 - sum(each.error**2 for each in chosen.values())
        steps = []
        for option in options:
            now = chosen.get(option.tensors, Choice("", "", 0.0, 0.0))
            gain, cost = option.seconds_saved - now.seconds_saved, option.error**2 - now.error**2
            if gain > 0 and cost <= spare:
                steps.append((gain / max(cost, 1e-30), option))
        if not steps:
            break
        _, best = max(steps)
        chosen[best.tensors] = best
    return list(chosen.values())


class _Trials:
    def __init__(self, source: ModelSource, arguments: Mapping[str, Any], planner: Planner) -> None:
        self.source, self.arguments = source, arguments
        self.target = planner.steered(storage=None, max_error=None, tune=False, plan=None, pin=None)
        self.host = Planner("cpu", Settings(tune=False, no_cache=planner.settings.no_cache), planner.show)
        self.plain, self.weights = source.planned(arguments, self.host), dict[str, Array]()
        self.plain.module.require_values("measured")
        self.exact = source.sample(self.plain, self.weights, arguments)
        self.unquantised = self.on_target({})
        self.seconds = _seconds(self.unquantised)

    def on_target(self, storage: Mapping[str, str]) -> PlannedModule:
        return self.source.planned(self.arguments, self.target.steered(storage=storage))

    def alone(self) -> list[Choice]:
        machine, groups, tried = self.target.machine, _groups(self.plain.module), []
        has_block_floats = machine.has_packer and machine.tile[1] % EXPONENT_GROUP == 0
        before = _seconds_by_group(self.unquantised, groups)
        for name in ("bf16", "bfp8", "bfp4") if has_block_floats else ("bf16", *INTEGERS):
            after = _seconds_by_group(self.on_target(dict.fromkeys(groups, name)), groups)
            for pattern in (pattern for pattern in groups if after[pattern] < before[pattern]):
                sampled = (key for key in groups[pattern] if key in self.weights)  # A sample may run one entry only.
                changed = {key: _as_stored(self.weights[key], name) for key in sampled}
                error = self._error(self.source.sample(self.plain, self.weights | changed, self.arguments))
                tried.append(Choice(pattern, name, error, before[pattern] - after[pattern]))
            for role in ("activations", "state") if name in ("bf16", "bfp8") else ():
                if (
                    self.plain.module.having(ROLES[role])
                    and (gain := self.seconds - _seconds(self.on_target({role: name}))) > 0
                ):
                    tried.append(Choice(role, name, self.error_of({role: name}), gain))
        return tried

    def error_of(self, storage: Mapping[str, str]) -> float:
        planned = self.source.planned(self.arguments, self.host.steered(storage=storage))
        return self._error(self.source.sample(planned, {}, self.arguments))

    def _error(self, results: Sequence[Array]) -> float:
        """The worst of the results'. Floats' is their root mean square, and integers' the part of them that differ."""
        errors = [0.0]
        for got, exact in zip(results, self.exact, strict=True):
            if exact.dtype.kind in "iub":
                errors.append(float(np.mean(got != exact)))
                continue
            finite = np.isfinite(wide := exact.astype(np.float64))
            difference, size = np.linalg.norm((got.astype(np.float64) - wide)[finite]), np.linalg.norm(wide[finite])
            errors.append(float(np.nan_to_num(difference / max(float(size), 1e-300), nan=math.inf, posinf=math.inf)))
        return max(errors)


def _groups(module: Module) -> dict[str, list[str]]:
    """The weights of products, by the patterns that name them."""
    uses, groups = uses_in(module), defaultdict[str, list[str]](list)
    weights = {name: x for name, x in module.variables.items() if x.role is Role.WEIGHT and x.tensor.dtype.is_float}
    named = {
        name: glob.escape(x.source_name) for name, x in weights.items() if x.source_name and is_multiplied(uses[name])
    }
    for name, pattern in named.items():
        groups[re.sub(r"\d+", "*", pattern) if len(named) > _MOST_APART else pattern].append(name)
    return groups


def _as_stored(values: Array, storage: str) -> Array:
    matrix = values.reshape(-1, values.shape[-1])
    if storage not in INTEGERS:
        return rounded(values, DTYPES[storage]).astype(values.dtype)
    graph = Graph("weight")
    codes, scales = map(value_of, codes_and_scales(graph, graph.constant(matrix), INTEGERS[storage]))
    return np.ascontiguousarray((codes * scales.astype(np.float32)).astype(values.dtype).reshape(values.shape))


def _seconds(planned: PlannedModule) -> float:
    return planned.serving({}).timing.seconds


def _seconds_by_group(planned: PlannedModule, groups: Mapping[str, object]) -> Mapping[str, float]:
    """Of the launches that read each group's weights."""
    longest, seconds = planned.serving({}), defaultdict[str, float](float)
    for launch, timed in zip(longest.module.launches, longest.launches, strict=True):
        variables = map(planned.module.variables.__getitem__, launch.bound.values())
        names = (variable.source_name for variable in variables if variable.role is Role.WEIGHT)
        seconds[last_match({pattern: pattern for pattern in groups}, names)] += timed.timing.seconds
    return seconds
