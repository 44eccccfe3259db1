"""A machine and a user's settings for it, checked and parsed once. Every decision of a compilation is made in one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshfold.backends import usual_backend
from meshfold.driver.settings import EVERYTHING, Settings
from meshfold.errors import Error
from meshfold.ir.flow import Options
from meshfold.ir.storage import Storage
from meshfold.ir.tile import Kernel
from meshfold.lowering.pipeline import within_buffer_limit
from meshfold.machine.machine import Machine
from meshfold.plan import file
from meshfold.plan.pins import pins_of_parts
from meshfold.plan.plan import Plan
from meshfold.plan.precision import Precision
from meshfold.plan.problem import Problem
from meshfold.search.mesh.pins import PREFIX
from meshfold.search.placements import EVERY_TENSOR
from meshfold.support.files import read_text


class Context:
    def __init__(self, machine: Machine, settings: Settings) -> None:
        if machine.is_native and settings.objective != "time":
            raise Error(f"{machine.name} is timed, and its energy is not known. Leave out the objective.")
        self.machine, self.settings = machine, settings
        self.backend = usual_backend(machine)
        self.replay = _plans_in(settings)
        self.precision = Precision.of({} if settings.storage == "auto" else settings.choices("storage"))

        self.fidelities = dict(settings.choices("fidelity"))
        """By the pattern of the launches that they are for."""
        self.options = Options(self.fidelities.pop(EVERYTHING, ""), settings.accumulate, settings.exp.lower())

        pins = settings.pin or {}
        self.parts_pins = pins_of_parts(pins)
        self.mesh_pins = {key: value for key, value in pins.items() if key.strip().startswith(PREFIX)}
        self.pins: Mapping[str, Any] = {
            key: value for key, value in pins.items() if key not in self.parts_pins and key not in self.mesh_pins
        }
        """Those that concern launches. The others leave them all free."""

        layouts = {EVERY_TENSOR: settings.layout} if isinstance(settings.layout, str) else settings.layout or {}
        self.layouts: Mapping[str, str] = {name: layout.strip().lower() for name, layout in layouts.items()}

    @property
    def replays_release(self) -> bool:
        """Whether the plans to replay are of release 0.1, which gave tensors no formats."""
        return any(placement.format is None for plan in self.replay or () for placement in plan.tensors.values())

    def layout_of(self, tensor: str, default: str) -> str:
        return self.layouts.get(tensor, self.layouts.get(EVERY_TENSOR, default))

    def options_with(self, fidelity: str) -> Options:
        return replace(self.options, fidelity=fidelity or self.options.fidelity)

    def problem_of(
        self,
        kernel: Kernel,
        storage: Mapping[str, Storage] | None = None,
        fidelity: str = "",
        foreign_bytes: int = 0,
        part: Machine | None = None,
    ) -> Problem:
        """For one `part` of a machine with several kinds of core: by default, the first."""
        machine = part or self.machine.parts[0]
        problem = Problem.of(kernel, machine, self.options_with(fidelity), self.backend.instructions)
        problem = replace(problem, objective=self.settings.objective)
        return within_buffer_limit(replace(problem, foreign_bytes=foreign_bytes, given_storage=storage or {}))


def _plans_in(settings: Settings) -> Sequence[Plan] | None:
    given: object = settings.plan
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        return file.from_json(read_text(Path(given)), os.fspath(given))
    if isinstance(given, Plan):
        return [given]
    if not isinstance(given, Sequence) or not all(isinstance(each, Plan) for each in given):
        raise Error(f"plan= takes a plan file's path, or a Compiled's `plan`, and not this {type(given).__name__}.")
    return given
