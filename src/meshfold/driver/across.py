"""The decisions between a Module's launches, from a user's settings: replayed, pinned, cached or searched for.

1. Which launches are merged (`search/merges.py`).
2. How each variable lies, in tiles or in rows (`search/formats.py`).
3. Which temporaries stay on chip, and in what shards (`search/residency.py`).
4. If much is left off chip, whether all that comes out better for the batch in parts (`ir/parts.py`).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from meshfold.backends.coverage import turns
from meshfold.driver.context import Context
from meshfold.errors import Error, unknown
from meshfold.ir.lengths import varies
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.parts import in_parts
from meshfold.ir.storage import ROWS, TILES, Storage
from meshfold.ir.text import text_of
from meshfold.plan.arena import Life, peak_of
from meshfold.plan.memory import storage_in
from meshfold.plan.pins import Pins, for_launch, pinned_across
from meshfold.plan.plan import Placement
from meshfold.plan.precision import check_patterns, last_match
from meshfold.search.cache import remembered
from meshfold.search.estimates import Estimate
from meshfold.search.formats import choose_storage
from meshfold.search.merges import Merges, choose_merges, with_merges
from meshfold.search.placements import EVERY_TENSOR
from meshfold.search.residency import choose_residency

_WORTH_MERGING = 0.05
"""Of what its parts take beyond their lower bounds. The estimates cannot tell smaller gains from none."""

_WORTH_PARTS = 0.1
"""The least share of a model's time for which its temporaries must keep the home memory busy."""
_ROOM_FOR_A_PART = 0.7
"""Of the memory that holds tensors. Buffers need the rest."""
_MOST_PARTS = 16


class Across(NamedTuple):
    module: Module
    merges: Sequence[Merges]
    fidelities: Sequence[str]
    """Each launch's, if a pattern gives it one."""
    storage: Mapping[str, Storage]
    placements: Mapping[str, Placement]
    """Of the variables whose places are settled before any launch is planned."""
    parts: int = 1


def given_parts(context: Context) -> int:
    """By a pin or a stored plan, or else 1."""
    given = context.replay or [pinned_across({"parts": value}) for value in context.parts_pins.values()]
    if len(counts := sorted({plan.parts for plan in given})) > 1:
        raise Error(f"parts is {counts[0]} for one launch and {counts[1]} for another. Make them alike.")
    return max(counts, default=1)


def decide_across(module: Module, context: Context) -> Across:
    if (count := given_parts(context)) > 1:
        return _Decider(in_parts(module, count), context).decide()._replace(parts=count)

    whole = _Decider(module, context)
    across = whole.decide()
    is_pinned = context.pins or context.parts_pins
    if is_pinned or (count := whole.parts_to_try(across)) == 1:
        return across
    try:
        rival = _Decider(in_parts(module, count), context)
    except Error:  # It has no batch that can be cut.
        return across
    parted = rival.decide()._replace(parts=count)
    return parted if rival.cycles(parted) < whole.cycles(across) else across


def layouts_in(launch: Launch, layouts: Mapping[str, str]) -> dict[str, str]:
    """A model's tensors are known by their variables' names, as its kernels' own are made up."""
    if not launch.labels:
        return dict(layouts)
    named = {own: layouts[name] for own, name in launch.bound.items() if name in layouts}
    return named | {key: layout for key, layout in layouts.items() if key == EVERY_TENSOR}


class _Decider:
    def __init__(self, module: Module, context: Context) -> None:
        self.source, self.context, self.machine = module, context, context.machine
        self.pins, self.layouts = context.pins, context.layouts
        names = list(map(module.names_of, module.launches))
        check_patterns("fidelity", context.fidelities, (name for each in names for name in each))
        self.fidelities = [last_match(context.fidelities, each) for each in names]
        self._estimates: dict[object, Estimate] = {}

    def decide(self) -> Across:
        merges_of = cache(self._merges())
        module, firsts = with_merges(self.source, merges_of)
        self._check_steering(module)
        fidelities = [self.fidelities[number] for number in firsts]
        storage = choose_storage(module, self.machine, self.context.options, self._fixed_formats(module))
        placements = self._placements(module, storage, fidelities)
        return Across(module, list(map(merges_of, range(len(firsts)))), fidelities, storage, placements)

    def parts_to_try(self, across: Across) -> int:
        """The fewest that should leave all temporaries on chip, if those that are not cost enough."""
        module, machine = across.module, self.machine
        if not self._is_free or self.layouts or module.dims or module.entries or module.collectives:
            return 1
        tensors = module.tensors
        sizes = {name: tensors[name].dtype.nbytes(tensors[name].size) for name in self._may_reside(module)}
        moving = 2 * sum(size for name, size in sizes.items() if name not in across.placements) / machine.peak_bandwidth
        if not machine.holder or not moving or moving < _WORTH_PARTS * self.cycles(across):
            return 1
        lifetimes = module.lifetimes
        peak = peak_of({name: Life(size, *lifetimes[name]) for name, size in sizes.items()})
        room = machine.memory(machine.holder).usable * machine.instances(machine.holder) * _ROOM_FOR_A_PART
        batch = next((tensor.shape[0] for tensor in module.having(Role.INPUT).values() if tensor.shape), 1)
        counts = [count for count in range(1, min(batch, _MOST_PARTS) + 1) if batch % count == 0]
        return next((count for count in counts if peak <= room * count), counts[-1])

    def cycles(self, across: Across) -> float:
        def estimated() -> float:
            total = 0.0
            for launch, fidelity in zip(across.module.launches, across.fidelities, strict=True):
                placed = {own: across.placements[x] for own, x in launch.bound.items() if x in across.placements}
                total += (
                    self._estimate(launch, across.storage, fidelity).cycles(placed) + self.machine.header.gap_cycles
                )
            return total

        return float(self._remembered("cycles", across.module, across.fidelities, estimated))

    @property
    def _is_free(self) -> bool:
        """Whether anything is left to search for."""
        context = self.context
        has_choices = len(self.source.launches) > 1 and not self.source.is_hosted and not self.machine.is_native
        is_given = context.replay is not None or context.settings.baseline
        return has_choices and not is_given and context.backend.takes_resident_tensors

    def _merges(self) -> Callable[[int], Merges]:
        """Pins name launches by their numbers, so with any, only the merges that are pinned are made."""
        if (replay := self.context.replay) is not None:
            return lambda number: replay[number].merges if number < len(replay) else ()
        if self.pins or not self._is_free:
            return lambda number: pinned_across(for_launch(self.pins, number)).merges
        chosen = self._remembered("merges", self.source, self.fidelities, self._search_merges)
        return lambda number: tuple(chosen[number])

    def _search_merges(self) -> list[Merges]:
        module, named = self.source, self.layouts.keys()
        storage = choose_storage(module, self.machine, self.context.options, self._fixed_formats(module))
        temporaries = self._may_reside(module)

        def cycles(launch: Launch, number: int) -> float:
            estimate = self._estimate(launch, storage, self.fidelities[number])
            own = [own for own, name in launch.bound.items() if name in temporaries]
            return estimate.at_ease(own) + self.machine.header.gap_cycles

        def gains(parts: Sequence[int], first: Launch, second: Launch, whole: Launch) -> bool:
            vanishing = set(first.bound.values()).difference(whole.bound.values())
            if self.fidelities[parts[0]] != self.fidelities[parts[-1]] or not vanishing.isdisjoint(named):
                return False
            if self._estimate(whole, storage, self.fidelities[parts[0]]).problem.pools_loads:
                return False
            apart = cycles(first, parts[0]) + cycles(second, parts[0])
            least = self._estimate(whole, storage, self.fidelities[parts[0]]).bound.cycles
            return apart - cycles(whole, parts[0]) > _WORTH_MERGING * max(apart - least, 0)

        return choose_merges(module, gains)

    def _may_reside(self, module: Module) -> list[str]:
        if not self.machine.holder or self.layouts.get(EVERY_TENSOR, "free") != "free":
            return []
        local = self.machine.memory(self.machine.holder).name
        in_home = {*module.exchanged, *(name for turn in turns(module) for name in turn.cleared)}
        temporaries = (name for name, tensor in module.having(Role.TEMPORARY).items() if not varies(tensor.sizes))
        return [
            x for x in temporaries if self.layouts.get(x, "free") in ("free", "l1", local, ROWS) and x not in in_home
        ]

    def _placements(
        self, module: Module, storage: Mapping[str, Storage], fidelities: list[str]
    ) -> dict[str, Placement]:
        def estimate_of(number: int) -> Estimate:
            return self._estimate(module.launches[number], storage, fidelities[number])

        fixed = self._fixed_placements(module, estimate_of)
        free = [name for name in self._may_reside(module) if name not in fixed]
        if not free or not self._is_free:
            return fixed
        home = self.machine.memory(self.machine.home).name
        forced = [name for name in free if self.layouts.get(name, "free") not in ("free", ROWS)]
        on_chip = {name: at for name, at in fixed.items() if at.memory != home}

        def search() -> dict[str, Any]:
            estimates = list(map(estimate_of, range(len(module.launches))))
            return {name: vars(at) for name, at in choose_residency(module, estimates, free, forced, on_chip).items()}

        chosen = self._remembered("residency", module, fidelities, search)
        return fixed | {name: Placement(**{**at, "page": tuple(at["page"])}) for name, at in chosen.items()}

    def _fixed_placements(self, module: Module, estimate_of: Callable[[int], Estimate]) -> dict[str, Placement]:
        """A temporary's pins in one launch hold for all. A plan to replay must agree with itself."""
        fixed: dict[str, Placement] = {}
        temporaries, replay = {} if module.is_hosted else module.having(Role.TEMPORARY), self.context.replay
        for number, launch in enumerate(module.launches):
            given = {key: value for key, value in for_launch(self.pins, number).items() if key.startswith("tensors.")}
            for own, name in launch.bound.items():
                if name in module.exchanged:
                    self._refuse_pins_of(own, number, given)
                    fixed[name] = estimate_of(number).problem.default_placement(own)
                if name not in temporaries or name in module.exchanged:
                    continue
                if replay and own in replay[number].tensors:
                    placement = replay[number].tensors[own]
                    if placement.format and fixed.get(name, placement) != placement:
                        key = f"launches.{number}.tensors.{own}"
                        raise Error(f"{key} is not where an earlier launch has {name}. Make them alike.")
                    fixed[name] = placement
                elif any(key.startswith(f"tensors.{own}.") and not key.endswith(".format") for key in given):
                    problem = estimate_of(number).problem
                    fixed[name] = Pins(problem, given).placed(own, fixed.get(name))
        return fixed

    def _refuse_pins_of(self, own: str, number: int, given: Mapping[str, Any]) -> None:
        for key in (key for key in given if key.startswith(f"tensors.{own}.")):
            raise Error(
                f"--pin {key}: a collective moves {own} of launch {number}, so that lies interleaved in the home "
                "memory. Pin it for other launches only."
            )

    def _estimate(self, launch: Launch, storage: Mapping[str, Storage], fidelity: str) -> Estimate:
        seen = storage_in(launch, storage, self.machine)
        if (key := (launch.kernel, tuple(seen.items()), fidelity)) not in self._estimates:
            self._estimates[key] = Estimate(self.context.problem_of(launch.kernel, seen, fidelity))
        return self._estimates[key]

    def _remembered(self, what: str, module: Module, fidelities: Sequence[str], search: Callable[[], Any]) -> Any:
        if self.context.settings.no_cache:
            return search()
        texts = {kernel: text_of(kernel) for kernel in {launch.kernel for launch in module.launches}}
        launches = [(texts[x.kernel], dict(x.bound), x.views, x.when, x.entry, bool(x.labels)) for x in module.launches]
        variables = [(name, each.tensor, each.role.name) for name, each in module.variables.items()]
        goal = self.context.options, self.context.settings.objective
        settings = self.machine.fingerprint(), goal, fidelities, self.layouts, self.pins
        return remembered((what, launches, variables, module.results, module.collectives, settings), search)

    def _fixed_formats(self, module: Module) -> dict[str, str]:
        """By variable: those that a layout, a pin or a plan to replay gives."""
        fixed: dict[str, str] = {}
        for number, launch in enumerate(module.launches):
            layouts, pins, replay = layouts_in(launch, self.layouts), for_launch(self.pins, number), self.context.replay
            for own, name in launch.bound.items():
                if replay and own in replay[number].tensors:
                    fixed[name] = replay[number].tensors[own].format or TILES
                for asked in (layouts.get(own, layouts.get(EVERY_TENSOR)), pins.get(f"tensors.{own}.format")):
                    fixed |= {name: asked} if asked in (TILES, ROWS) else {}
        return fixed | dict.fromkeys(module.exchanged, TILES)

    def _check_steering(self, module: Module) -> None:
        """Refuses layouts, pins and plans that are for other launches than these."""
        count, replay = len(module.launches), self.context.replay
        tensors = dict.fromkeys(
            name for launch in module.launches for name in (launch.bound.values() if launch.labels else launch.bound)
        )
        for tensor in self.layouts.keys() - {EVERY_TENSOR, *tensors}:
            raise unknown("tensor", tensor, tensors, "--layout")
        for key, value in self.pins.items():
            if not any(for_launch({key: value}, number) for number in range(count)):
                raise Error(f"--pin {key}: there are {count} launches, counted from 0.")
        if replay is not None and len(replay) != count:
            raise Error(f"the plan file has {len(replay)} launches, and {module.name} makes {count}. Plan it again.")
