"""Turns a user's settings into the steering of each launch, and plans those."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from meshfold.driver.across import Across, decide_across, layouts_in
from meshfold.driver.context import Context
from meshfold.driver.examples import known_integers, seen_by
from meshfold.driver.mesh import asks_for_interleaving, shared_out
from meshfold.driver.settings import PathLike, Settings
from meshfold.dtypes import Array
from meshfold.errors import Error, Infeasible, NoRule, unknown
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.storage import Storage
from meshfold.ir.text import likeness_of, text_of
from meshfold.ir.tile import Kernel
from meshfold.machine.load import load_machine
from meshfold.machine.machine import Machine
from meshfold.machine.mesh import Mesh
from meshfold.plan.memory import MemoryPlan, storage_in
from meshfold.plan.pins import for_launch
from meshfold.plan.plan import Placement, Plan
from meshfold.plan.precision import last_match
from meshfold.plan.problem import Problem
from meshfold.report import progress
from meshfold.search.hints import hints_for
from meshfold.search.kernel import plan_kernel, with_integers
from meshfold.search.module import OnMesh, PlannedModule, most_starved_first, plan_memory, stakes_in, streamed_weights
from meshfold.search.objective import score
from meshfold.search.placements import EVERY_TENSOR, Boundary
from meshfold.search.ranges import in_ranges
from meshfold.search.result import PlannedLaunch
from meshfold.search.side_by_side import side_by_side
from meshfold.search.steering import Steering


class _Surroundings(NamedTuple):
    """What the rest of its Module means for one launch."""

    storage: Mapping[str, Storage]
    fidelity: str
    foreign_bytes: int = 0


class Planner(Context):
    """Plans the launches of one compilation. Equal kernels are planned once, and like ones searched once."""

    def __init__(
        self,
        target: PathLike | Machine,
        settings: Settings,
        show: progress.Progress = progress.silent,
        mesh: Mesh | None = None,
        hints: Sequence[Plan] = (),
    ) -> None:
        """With a `mesh`, it places tensors by chip, and plans for one of those. Searches start from any `hints`."""
        machine = mesh.chip if mesh else target
        super().__init__(machine if isinstance(machine, Machine) else load_machine(machine, settings.set), settings)
        self.target, self.show, self.mesh, self.hints = target, show, mesh, hints
        self._by_text: dict[tuple[str, str, str], PlannedLaunch] = {}
        self._by_likeness: dict[tuple[str, str, str], PlannedLaunch] = {}

    def steered(self, **changes: Any) -> "Planner":
        """With other settings. Kernels that it has planned in the same way are not planned again."""
        other = Planner(self.target, replace(self.settings, **changes), self.show, self.mesh, self.hints)
        other._by_text, other._by_likeness = self._by_text, self._by_likeness
        return other

    def by_chip(self) -> "Planner":
        """One that places tensors by chip, if the machine has several and nothing says to interleave them."""
        mesh = None if self.mesh or self.settings.baseline else Mesh.of(self.machine)
        if not mesh or asks_for_interleaving(self.machine, self.pins, self.replay):
            return self
        return Planner(self.target, self.settings, self.show, mesh, self.hints)

    @property
    def is_given_a_mesh_plan(self) -> bool:
        return bool(self.mesh_pins or (self.replay and self.replay[0].mesh))

    def plan_module(self, module: Module, splits_ranges: bool = True) -> PlannedModule:
        if not self.mesh or not self.mesh.sizes:
            self._refuse_mesh_plan()
            return self._plan_for_machine(module, splits_ranges)
        shared = shared_out(module, self.mesh, self)
        unsteered = replace(self.settings, pin=None, plan=None)
        interleaved = partial(_interleaved, self.target, unsteered, module, splits_ranges)
        planned = self._plan_for_machine(shared.module, splits_ranges)
        return replace(planned, on_mesh=OnMesh(self.mesh, shared.plan, interleaved))

    def _refuse_mesh_plan(self) -> None:
        if not self.is_given_a_mesh_plan:
            return
        if not (mesh := Mesh.of(self.machine)) or not mesh.sizes:
            reason = f"{self.machine.name} is no mesh of several chips. Use one, such as wormhole-n300"
        elif self.settings.baseline or asks_for_interleaving(self.machine, self.pins, self.replay):
            reason = "a baseline, or a pin for the level of chips, interleaves the tensors. Leave that out"
        else:
            reason = "host code between launches needs whole tensors. Compile a kernel or a model that has none"
        raise Error(f"the pins or the plan split the work between chips, but {reason}.")

    def _plan_for_machine(self, module: Module, splits_ranges: bool) -> PlannedModule:
        module = in_ranges(module, self.machine) if splits_ranges and module.dims else module
        with self.show("fitting the launches together"):
            across = decide_across(module, self)
        module = across.module
        seen = [storage_in(launch, across.storage, self.machine) for launch in module.launches]
        memory = plan_memory(module, across.storage, self._resident_bytes(across, seen))
        arounds = self._surroundings(across, seen, memory)
        launches = self._plan_launches(across, seen, arounds)
        with self.show("starting launches together"):
            return self._side_by_side(PlannedModule(module, self.machine, memory, launches))

    def _plan_launches(
        self, across: Across, seen: Sequence[Mapping[str, Storage]], arounds: Sequence[_Surroundings]
    ) -> tuple[PlannedLaunch, ...]:
        module, placements = across.module, dict(across.placements)
        stakes = stakes_in(module, self.machine, self.options, self.settings.tune)
        integers = known_integers(module)
        # A weight is laid out for the launch whose time it counts for most, and the others take it as it lies.
        free = self._free_weights(module, seen)
        order = most_starved_first(module, self.machine, self.options) if free else range(len(arounds))

        # Equal layers share a kernel, and only the first of them takes time.
        unseen = {launch.kernel for launch in module.launches}
        count, launches = len(unseen), dict[int, PlannedLaunch]()
        with (self.show if count > 1 else progress.silent)(f"planning {count:,} kernels") as advance:
            for number in order:
                launch, steering = module.launches[number], self._steering_within(across, number, placements, free)
                planned = self._plan_within(launch, replace(steering, stake=stakes[number]), arounds[number])
                placements |= {name: planned.plan.tensors[own] for own, name in launch.bound.items() if name in free}
                launches[number] = with_integers(planned, seen_by(launch, integers))
                if launch.kernel in unseen:
                    unseen.remove(launch.kernel)
                    advance(1 / count)
        return tuple(launches[number] for number in sorted(launches))

    def plan_launch(self, launch: Launch, number: int = 0, tensors: Mapping[str, Array] | None = None) -> PlannedLaunch:
        """A launch of no Module. The integers among `tensors` are what its lookups are timed on."""
        self._refuse_mesh_plan()
        around = _Surroundings({}, last_match(self.fidelities, [launch.kernel.title.data]))
        return with_integers(self._plan_once(launch, self._steering(number), around), tensors or {})

    def _side_by_side(self, planned: PlannedModule) -> PlannedModule:
        may_choose = self._is_unsteered and self.settings.tune and self.backend.starts_launches_together
        if self.machine.kinds and any(launch.plan.beside for launch in planned.launches):
            raise Error(f"{self.machine.name} has several kinds of core, whose launches take turns. Set beside to 0.")
        try:
            return planned.with_launches(side_by_side(planned.module, planned.launches, may_choose))
        except Infeasible:  # Results that are made earlier leave a launch too little room.
            if not may_choose:
                raise
            return planned

    @property
    def _is_unsteered(self) -> bool:
        return not (self.settings.baseline or self.replay is not None or self.pins)

    def _resident_bytes(self, across: Across, seen: Sequence[Mapping[str, Storage]]) -> dict[str, int]:
        holder, sizes = self.machine.holder and self.machine.memory(self.machine.holder).name, dict[str, int]()
        for launch, storage in zip(across.module.launches, seen, strict=True):
            problem = Problem(launch.kernel, self.machine, self.options, given_storage=storage)
            for own, name in launch.bound.items():
                if name not in sizes and (at := across.placements.get(name)) and at.memory == holder:
                    at = at if at.format else replace(problem.default_placement(own), memory=at.memory)
                    sizes[name] = problem.bytes_per_instance(own, at)
        return sizes

    def _surroundings(
        self, across: Across, seen: Sequence[Mapping[str, Storage]], memory: MemoryPlan
    ) -> list[_Surroundings]:
        """Like launches all leave as much room as the most crowded of them, so that one search serves them."""
        launches, keys, most = across.module.launches, [], Counter[object]()
        for number, launch in enumerate(launches):
            keys.append(key := (launch.kernel, tuple(map(across.placements.get, launch.bound.values()))))
            most[key] = max(most[key], memory.foreign_bytes(number, launch))
        return [_Surroundings(*each) for each in zip(seen, across.fidelities, map(most.__getitem__, keys), strict=True)]

    def _free_weights(self, module: Module, seen: Sequence[Mapping[str, Storage]]) -> set[str]:
        """Those whose pages the search chooses, as the back end writes them out ahead of time."""
        if not self._is_unsteered or not self.backend.writes_weights or len(self.machine.names) > 2:
            return set()
        streamed = streamed_weights(module, self.machine, self.options, seen)
        return {name for name in streamed if self.layout_of(name, "free") == "free"}

    def _steering(self, number: int) -> Steering:
        if self.replay is not None and number >= len(self.replay):
            raise Error(f"the plan file has {len(self.replay)} launches, and this source makes more. Plan it again.")
        return Steering(
            pins=for_launch(self.pins, number),
            boundary=Boundary(self.layouts),
            replay=replace(self.replay[number], mesh=None) if self.replay else None,
            baseline=self.settings.baseline or "",
            tune=self.settings.tune,
            use_cache=not self.settings.no_cache,
        )

    def _steering_within(
        self, across: Across, number: int, placements: Mapping[str, Placement], free: Collection[str]
    ) -> Steering:
        module, steering, machine = across.module, self._steering(number), self.machine
        launch = module.launches[number]
        variables = {own: module.variables[name] for own, name in launch.bound.items()}
        is_up_to_source = EVERY_TENSOR not in self.layouts and machine.staged == (machine.leaf,)
        layouts = {own: variable.layout for own, variable in variables.items() if variable.layout and is_up_to_source}
        layouts |= {own: "free" for own, name in launch.bound.items() if name in free}
        given = {own: placements[name] for own, name in launch.bound.items() if name in placements}
        decided: dict[str, Any] = {"merges": across.merges[number]} if across.merges[number] else {}
        decided |= {"parts": across.parts} if across.parts > 1 else {}
        # Entries share their weights, and each would pack a copy of its own.
        constants = (own for own, variable in variables.items() if variable.role is Role.WEIGHT and not module.entries)
        return replace(
            steering,
            pins={**steering.pins, **decided},
            boundary=Boundary({**layouts, **layouts_in(launch, self.layouts)}, given),
            constants=tuple(constants),
        )

    def _plan_within(self, launch: Launch, steering: Steering, around: _Surroundings) -> PlannedLaunch:
        try:
            return self._plan_once(launch, steering, around)
        except NoRule:
            if not launch.labels:
                raise
            # A baseline has rules for few of a model's operators. The others get our best plan.
            return self._plan_once(launch, replace(steering, baseline=""), around)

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
        choices = list(itertools.product(kernels, self._parts_for(steering)))
        for kernel, part in choices:
            try:
                plan = _replay_released if self.replays_release else self._search_or_borrow
                planned = plan(
                    self.problem_of(kernel, *around, part), steering, lambda share: advance(share / len(choices))
                )
                launches.append(replace(planned, written=kernel))
            except Error as refusal:  # This variant may not suit the pins, the baseline or the kind of core.
                refusals.append(refusal)
        if not launches:
            raise refusals[0]
        return min(launches, key=lambda launch: score(launch.problem, launch.timing.cycles, launch.trace.joules))

    def _parts_for(self, steering: Steering) -> Sequence[Machine]:
        """The kinds of core that a launch may run on."""
        parts, layouts = self.machine.parts, steering.boundary.layouts
        local = {"l1", self.machine.memory(self.machine.leaf).name}
        if self.machine.kinds and any(layout in local for layout in layouts.values()):
            raise Error(
                f"{self.machine.name} has several kinds of core, so no tensor can lie in theirs. Use dram or free."
            )
        kind = steering.pins.get("kind") or (steering.replay and steering.replay.kind)
        if not kind:
            return parts[:1] if steering.replay else parts
        if not (named := [part for part in parts if part.kind == kind]):
            raise unknown("kind of core", str(kind), [part.kind for part in parts if part.kind], self.machine.name)
        return named

    def _search_or_borrow(
        self, problem: Problem, steering: Steering, advance: Callable[[float], None]
    ) -> PlannedLaunch:
        """The steps of an unrolled loop differ only in offsets and constants, and all take the first one's plan."""
        if steering.replay and "dram" in self.layouts.values():
            steering = replace(steering, replay=_with_usual_pages(steering.replay, problem, steering.boundary))
        key = (
            likeness_of(problem.kernel),
            repr(steering),
            repr((problem.foreign_bytes, problem.given_storage, problem.options, problem.machine.kind)),
        )
        if like := self._by_likeness.get(key):
            with suppress(Infeasible):
                replayed = plan_kernel(problem, replace(steering, replay=like.plan), advance)
                return replace(replayed, runners_up=like.runners_up)
        steering = replace(steering, hints=hints_for(problem, self.hints))
        self._by_likeness[key] = plan_kernel(problem, steering, advance, self.backend.can_emit)
        return self._by_likeness[key]


def _interleaved(target: PathLike | Machine, settings: Settings, module: Module, splits_ranges: bool) -> PlannedModule:
    return Planner(target, settings).plan_module(module, splits_ranges)


def _with_usual_pages(plan: Plan, problem: Problem, boundary: Boundary) -> Plan:
    """`--layout NAME=dram` overrules a stored plan, whose pages may suit only the shapes that it was made for."""
    layouts = boundary.layouts
    asked = [name for name in problem.tensors if layouts.get(name, layouts.get(EVERY_TENSOR)) == "dram"]
    return replace(plan, tensors={**plan.tensors, **{name: problem.default_placement(name) for name in asked}})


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


def _variants(launch: Launch, steering: Steering) -> list[Kernel]:
    """A plan names its variant. Pins and baselines are for the kernel as it was first traced."""
    if steering.replay:
        named = [variant for variant in launch.variants if variant.title.data == steering.replay.kernel]
        return named[:1] or [launch.kernel]
    return [launch.kernel] if steering.pins or steering.baseline else [launch.kernel, *launch.variants]
