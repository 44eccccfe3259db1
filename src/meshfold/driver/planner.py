"""Turns a user's settings into the steering of each launch, and plans those."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from meshfold.backends import usual_backend
from meshfold.driver.settings import EVERYTHING, PathLike, Settings
from meshfold.dtypes import Array
from meshfold.errors import Error, Infeasible, NoRule, unknown
from meshfold.ir.flow import Options
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.storage import ROWS, TILES, Storage
from meshfold.ir.text import likeness_of, text_of
from meshfold.ir.tile import Kernel
from meshfold.lowering.pipeline import within_buffer_limit
from meshfold.machine.load import load_machine
from meshfold.plan import file
from meshfold.plan.memory import MemoryPlan, storage_in
from meshfold.plan.pins import for_launch
from meshfold.plan.plan import Plan
from meshfold.plan.precision import Precision, check_patterns, last_match
from meshfold.plan.problem import Problem
from meshfold.report import progress
from meshfold.search.formats import choose_storage
from meshfold.search.kernel import plan_kernel, with_integers
from meshfold.search.module import PlannedModule, plan_memory, stakes_in
from meshfold.search.placements import EVERY_TENSOR, Boundary
from meshfold.search.ranges import in_ranges
from meshfold.search.result import PlannedLaunch
from meshfold.search.steering import Steering
from meshfold.support.files import read_text


class _Surroundings(NamedTuple):
    """What the rest of its Module means for one launch."""

    foreign_bytes: int
    storage: Mapping[str, Storage]
    fidelity: str = ""


class Planner:
    """Plans the launches of one compilation. Equal kernels are planned once, and like ones searched once."""

    def __init__(self, target: PathLike, settings: Settings, show: progress.Progress = progress.silent) -> None:
        self.target, self.settings, self.show = target, settings, show
        self.machine = load_machine(target, settings.set)
        self.backend = usual_backend(self.machine)
        self.options = Options(
            settings.choices("fidelity").get(EVERYTHING, ""), settings.accumulate, settings.exp.lower()
        )
        self.fidelities = {key: name for key, name in settings.choices("fidelity").items() if key != EVERYTHING}
        self.precision = Precision.of({} if settings.storage == "auto" else settings.choices("storage"))
        self.replay = _plans_in(settings)
        self.layouts = {EVERY_TENSOR: settings.layout} if isinstance(settings.layout, str) else settings.layout or {}
        self._by_text: dict[tuple[str, str, str], PlannedLaunch] = {}
        self._by_likeness: dict[tuple[str, str, str], PlannedLaunch] = {}

    @property
    def replays_release(self) -> bool:
        """Whether the plans to replay are of release 0.1, which gave tensors no formats."""
        return any(placement.format is None for plan in self.replay or () for placement in plan.tensors.values())

    def steered(self, **changes: Any) -> "Planner":
        """With other settings. Kernels that it has planned in the same way are not planned again."""
        other = Planner(self.target, replace(self.settings, **changes), self.show)
        other._by_text, other._by_likeness = self._by_text, self._by_likeness
        return other

    def plan_module(self, module: Module, splits_ranges: bool = True) -> PlannedModule:
        module = in_ranges(module, self.machine) if splits_ranges and module.dims else module
        self._check_steering(module)
        storage = choose_storage(module, self.machine, self.options, self._fixed_formats(module))
        memory = plan_memory(module, self.machine, storage, self._may_reside())
        launches, stakes = [], stakes_in(module, self.machine, self.options)
        for number, launch in enumerate(module.launches):
            steering = replace(self._steering_within(module, memory, number), stake=stakes[number])
            fidelity = last_match(self.fidelities, _names_of(launch, module))
            around = _Surroundings(memory.foreign_bytes(launch), storage_in(launch, storage, self.machine), fidelity)
            try:
                planned = self._plan_once(launch, steering, around)
            except NoRule:
                if not launch.labels:
                    raise
                # A baseline has rules for few of a model's operators. The others get our best plan.
                planned = self._plan_once(launch, replace(steering, baseline=""), around)
            examples = {
                own: launch.seen(own, module.examples[name])
                for own, name in launch.bound.items()
                if name in module.examples
            }
            launches.append(with_integers(planned, examples))
        return PlannedModule(module, self.machine, memory, tuple(launches))

    def plan_launch(self, launch: Launch, number: int = 0, tensors: Mapping[str, Array] | None = None) -> PlannedLaunch:
        """A launch of no Module. The integers among `tensors` are what its lookups are timed on."""
        around = _Surroundings(0, {}, last_match(self.fidelities, [launch.kernel.title.data]))
        return with_integers(self._plan_once(launch, self._steering(number), around), tensors or {})

    def problem_of(self, kernel: Kernel, around: _Surroundings | None = None) -> Problem:
        options = replace(self.options, fidelity=around.fidelity) if around and around.fidelity else self.options
        problem = Problem.of(kernel, self.machine, options, self.backend.instructions)
        if around:
            problem = replace(problem, foreign_bytes=around.foreign_bytes, given_storage=around.storage)
        return within_buffer_limit(problem)

    def _may_reside(self) -> bool:
        if self.settings.baseline or self.layouts.get(EVERY_TENSOR, "free").strip().lower() != "free":
            return False
        return self.backend.takes_resident_tensors or self.replays_release

    def _layouts_in(self, launch: Launch) -> dict[str, str]:
        """A model's tensors are known by their variables' names, as its kernels' own are made up."""
        if not launch.labels:
            return dict(self.layouts)
        named = {own: self.layouts[name] for own, name in launch.bound.items() if name in self.layouts}
        return named | {key: layout for key, layout in self.layouts.items() if key == EVERY_TENSOR}

    def _fixed_formats(self, module: Module) -> dict[str, str]:
        """By variable: those that a layout, a pin or a plan to replay gives."""
        fixed: dict[str, str] = {}
        for number, launch in enumerate(module.launches):
            layouts, steering = self._layouts_in(launch), self._steering(number)
            for own, name in launch.bound.items():
                if steering.replay and own in steering.replay.tensors:
                    fixed[name] = steering.replay.tensors[own].format or TILES
                layout = layouts.get(own, layouts.get(EVERY_TENSOR, "")).strip().lower()
                for asked in (layout, steering.pins.get(f"tensors.{own}.format")):
                    fixed |= {name: asked} if asked in (TILES, ROWS) else {}
        return fixed

    def _steering(self, number: int) -> Steering:
        if self.replay is not None and number >= len(self.replay):
            raise Error(f"the plan file has {len(self.replay)} launches, and this source makes more. Plan it again.")
        return Steering(
            pins=for_launch(self.settings.pin or {}, number),
            boundary=Boundary(self.layouts),
            replay=self.replay[number] if self.replay else None,
            baseline=self.settings.baseline or "",
            tune=self.settings.tune,
            use_cache=not self.settings.no_cache,
        )

    def _steering_within(self, module: Module, memory: MemoryPlan, number: int) -> Steering:
        launch, steering, machine = module.launches[number], self._steering(number), self.machine
        variables = {own: module.variables[name] for own, name in launch.bound.items()}
        scratchpad = machine.memory(machine.leaf).name
        resident = {f"tensors.{own}.memory": scratchpad for own in memory.resident_in(launch)}
        is_up_to_source = EVERY_TENSOR not in self.layouts and machine.staged == (machine.leaf,)
        layouts = {own: variable.layout for own, variable in variables.items() if variable.layout and is_up_to_source}
        # Entries share their weights, and each would pack a copy of its own.
        return replace(
            steering,
            pins={**resident, **steering.pins},
            boundary=Boundary({**layouts, **self._layouts_in(launch)}),
            constants=tuple(
                own for own, variable in variables.items() if variable.role is Role.WEIGHT and not module.entries
            ),
        )

    def _plan_once(self, launch: Launch, steering: Steering, around: _Surroundings) -> PlannedLaunch:
        key = text_of(launch.kernel), repr(steering), repr(around)
        if key not in self._by_text:
            with self.show(f"planning {launch.kernel.title.data}") as advance:
                self._by_text[key] = self._fastest_variant(_variants(launch, steering), steering, around, advance)
        return self._by_text[key]

    def _fastest_variant(
        self, kernels: Sequence[Kernel], steering: Steering, around: _Surroundings, advance: Callable[[float], None]
    ) -> PlannedLaunch:
        launches, refusals = [], []
        for kernel in kernels:
            try:
                plan = _replay_released if self.replays_release else self._search_or_borrow
                planned = plan(self.problem_of(kernel, around), steering, lambda share: advance(share / len(kernels)))
                launches.append(replace(planned, written=kernel))
            except Error as refusal:
                refusals.append(refusal)
        if not launches:
            raise refusals[0]
        return min(launches, key=lambda launch: launch.timing.cycles)

    def _search_or_borrow(
        self, problem: Problem, steering: Steering, advance: Callable[[float], None]
    ) -> PlannedLaunch:
        """The steps of an unrolled loop differ only in offsets and constants, and all take the first one's plan."""
        key = (
            likeness_of(problem.kernel),
            repr(steering),
            repr((problem.foreign_bytes, problem.given_storage, problem.options)),
        )
        if like := self._by_likeness.get(key):
            with suppress(Infeasible):
                replayed = plan_kernel(problem, replace(steering, replay=like.plan), advance)
                return replace(replayed, runners_up=like.runners_up)
        self._by_likeness[key] = plan_kernel(problem, steering, advance, self.backend.can_emit)
        return self._by_likeness[key]

    def _check_steering(self, module: Module) -> None:
        """Refuses layouts, pins and plans that are for other launches than these."""
        count = len(module.launches)
        tensors = dict.fromkeys(
            name for launch in module.launches for name in (launch.bound.values() if launch.labels else launch.bound)
        )
        for tensor in self.layouts.keys() - {EVERY_TENSOR, *tensors}:
            raise unknown("tensor", tensor, tensors, "--layout")
        check_patterns("fidelity", self.fidelities, (name for x in module.launches for name in _names_of(x, module)))
        for key, value in (self.settings.pin or {}).items():
            if not any(for_launch({key: value}, number) for number in range(count)):
                raise Error(f"--pin {key}: there are {count} launches, counted from 0.")
        if self.replay is not None and len(self.replay) != count:
            raise Error(
                f"the plan file has {len(self.replay)} launches, and {module.name} makes {count}. Plan it again."
            )


def _names_of(launch: Launch, module: Module) -> list[str]:
    """What a pattern may know it by: its weights, its operators and its kernel."""
    variables = map(module.variables.__getitem__, launch.bound.values())
    owned = (variable.source_name for variable in variables if variable.role in (Role.WEIGHT, Role.STATE))
    return [*owned, *launch.labels, launch.kernel.title.data]


def _replay_released(problem: Problem, steering: Steering, advance: Callable[[float], None]) -> PlannedLaunch:
    """Release 0.1 took each tensor to lie as its kernel sees it, and kept no room for staging or wider lanes.

    A plan that counted on that is timed as it was then, and Metalium asks for a new one.
    """
    assert steering.replay
    as_seen, tensors = replace(problem, given_storage={}), dict(steering.replay.tensors)
    for name in tensors.keys() & problem.tensors.keys():
        was, now = as_seen.default_placement(name), problem.default_placement(name)
        if (tensors[name].page, tensors[name].pitch) == (was.page, was.pitch):
            tensors[name] = replace(tensors[name], pitch=now.pitch)
    try:
        return plan_kernel(problem, replace(steering, replay=replace(steering.replay, tensors=tensors)), advance)
    except Infeasible:
        if not problem.transfers.are_walked:
            raise
        return plan_kernel(replace(as_seen, legalizes=False), steering, advance)


def _plans_in(settings: Settings) -> Sequence[Plan] | None:
    if isinstance(settings.plan, str | os.PathLike):
        return file.from_json(read_text(Path(settings.plan)), os.fspath(settings.plan))
    return [settings.plan] if isinstance(settings.plan, Plan) else settings.plan


def _variants(launch: Launch, steering: Steering) -> list[Kernel]:
    """A plan names its variant. Pins and baselines are for the kernel as it was first traced."""
    if steering.replay:
        named = [variant for variant in launch.variants if variant.title.data == steering.replay.kernel]
        return named[:1] or [launch.kernel]
    return [launch.kernel] if steering.pins or steering.baseline else [launch.kernel, *launch.variants]
