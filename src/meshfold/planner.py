"""Turns a user's keywords into the steering of each launch, and plans it."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from meshfold.dtypes import Array
from meshfold.errors import Error, unknown
from meshfold.files import read_text
from meshfold.frontends.launching import VARIANTS
from meshfold.ir.flow import Options
from meshfold.ir.text import to_text
from meshfold.ir.tile import Kernel
from meshfold.machine.load import load_machine
from meshfold.plan import file
from meshfold.plan.pins import for_launch
from meshfold.plan.plan import Plan
from meshfold.plan.problem import Problem
from meshfold.report import progress
from meshfold.search.launch import Launch, Steering, plan_launch, with_integers
from meshfold.search.placements import EVERY_TENSOR, Boundary

PathLike = str | os.PathLike[str]


class Planner:
    """Plans the launches of one compilation, in order. Its keywords are those of `compile` and `on`."""

    def __init__(
        self,
        target: PathLike,
        *,
        pin: Mapping[str, Any] | None = None,
        set: Mapping[str, Any] | None = None,
        plan: PathLike | Plan | Sequence[Plan] | None = None,
        baseline: str | None = None,
        layout: str | Mapping[str, str] | None = None,
        no_cache: bool = False,
        tune: bool = True,
        fidelity: str | None = None,
        accumulate: str = "f32",
        exp: str = "accurate",
    ) -> None:
        _check_kinds(Mapping, pin=pin, set=set)
        _check_kinds(str, baseline=baseline, fidelity=fidelity, accumulate=accumulate, exp=exp)
        if plan is not None and baseline:
            raise Error("a plan to replay and a baseline each decide everything. Give one of them.")
        self.machine = load_machine(target, set)
        self.options = Options(fidelity or "", accumulate, exp.lower())
        self.pins, self.baseline, self.use_cache = pin or {}, baseline or "", not no_cache
        self.layouts = {EVERY_TENSOR: layout} if isinstance(layout, str) else dict(layout or {})
        if isinstance(plan, str | os.PathLike):
            plan = file.from_json(read_text(Path(plan)), os.fspath(plan))
        self.replay = [plan] if isinstance(plan, Plan) else plan
        self.tune = tune
        self.launches: list[Launch] = []
        self.progress: progress.Progress = progress.silent
        self._known: dict[str, Launch] = {}

    def add(
        self,
        kernel: Kernel,
        constants: Collection[str] = (),
        tensors: Mapping[str, Array] | None = None,
        resident: Collection[str] = (),
        taken: int = 0,
    ) -> Launch:
        """Plans the next launch.

        `constants` never change, so a processor may pack them ahead of time. The integers among `tensors` are what
        lookups are timed on. `resident` tensors lie in the scratchpads, of which those of other launches take `taken`.
        """
        number = len(self.launches)
        if self.replay is not None and number >= len(self.replay):
            raise Error(f"the plan file has {len(self.replay)} launches, and this source makes more. Plan it again.")
        replay = self.replay[number] if self.replay else None
        local = {f"tensors.{name}.memory": self.machine.memory(self.machine.leaf).name for name in resident}
        pins, boundary = local | for_launch(self.pins, number), Boundary(self.layouts)
        steering = Steering(pins, boundary, replay, self.baseline, self.use_cache, self.tune, tuple(sorted(constants)))
        if (key := text_of(kernel) + repr((steering, taken))) not in self._known:
            with self.progress(f"planning {kernel.title.data}") as advance:
                self._known[key] = self._fastest(_variants(kernel, steering), steering, taken, advance)
        self.launches.append(with_integers(self._known[key], tensors or {}))
        return self.launches[-1]

    def _fastest(
        self, kernels: Sequence[Kernel], steering: Steering, taken: int, advance: Callable[[float], None]
    ) -> Launch:
        launches, refusals = [], []
        for kernel in kernels:
            try:
                problem = replace(Problem.of(kernel, self.machine, self.options), taken=taken)
                launches.append(plan_launch(problem, steering, lambda share: advance(share / len(kernels))))
            except Error as refusal:
                refusals.append(refusal)
        if not launches:
            raise refusals[0]
        return min(launches, key=lambda launch: launch.timing.cycles)

    def check_steering(self, name: str, kernels: Sequence[Kernel]) -> None:
        """Refuses layouts, pins and plans that are for other launches than these."""
        tensors = dict.fromkeys(tensor for kernel in kernels for tensor in kernel.tensors)
        for tensor in self.layouts.keys() - {EVERY_TENSOR, *tensors}:
            raise unknown("tensor", tensor, tensors, "--layout")
        for key, value in self.pins.items():
            if not any(for_launch({key: value}, number) for number in range(len(kernels))):
                raise Error(f"--pin {key}: there are {len(kernels)} launches, counted from 0.")
        if self.replay is not None and len(self.replay) != len(kernels):
            raise Error(f"the plan file has {len(self.replay)} launches, and {name} makes {len(kernels)}.")


def _check_kinds(kind: type, **keywords: Any) -> None:
    for name, value in keywords.items():
        if value is not None and not isinstance(value, kind):
            raise Error(
                f"{name}= steers the planner, and takes a {kind.__name__}, not {type(value).__name__}. "
                "If the source has an argument of that name, pass it by position."
            )


def _variants(kernel: Kernel, steering: Steering) -> list[Kernel]:
    """A plan names its variant. Pins and baselines are for the kernel as it was first traced."""
    variants = VARIANTS.get(kernel, [])
    if steering.replay:
        return [next((each for each in variants if each.title.data == steering.replay.kernel), kernel)]
    return [kernel] if steering.pins or steering.baseline else [kernel, *variants]


@lru_cache(maxsize=256)
def text_of(kernel: Kernel) -> str:
    """Front ends hand over the same Kernel again for a launch that they have seen."""
    return to_text(kernel)
