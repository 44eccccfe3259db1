"""`op.py`: the fixed part in `support/op.py`, then a table of the plans and the entry point."""

import builtins
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from meshfold.backends.coverage import Turn, turns
from meshfold.backends.metalium.layouts import allocated_shape, offsets_in_arena, page_counts
from meshfold.backends.metalium.mesh import declaration, dimensions_of
from meshfold.backends.metalium.processors import Placement, rectangles
from meshfold.backends.metalium.resources import EDGE, ONE, TTNN_TYPES, Resources, is_dealt_in_order
from meshfold.backends.metalium.weights import starts_as_zeros
from meshfold.backends.names import identifiers, literal, names_in, plain
from meshfold.backends.python import Lengths, entries_of, indented, parameters, returning, variable_names
from meshfold.backends.request import Request
from meshfold.dtypes import Tensor, f16, fp8, i16
from meshfold.ir.flow import PlacedTensor
from meshfold.ir.lengths import capacity, varies
from meshfold.ir.module import Module, Role, View
from meshfold.ir.storage import ROWS
from meshfold.machine.machine import Machine

_USED_BY_ENTRIES = ("ttnn", "arena", "device", "given", "Arena", "Resident", "CHIPS", "LAUNCHES", "raise_complaints")
"""No argument may hide these. All else that an entry uses starts with an underscore, as no argument does."""
_OWN_NAMES = ("ENTRY", "ENTRIES", "main", "PLANS")
"""What this adds to the fixed part."""


class KernelFile(NamedTuple):
    file: str
    tensors: tuple[int, ...]
    """The positions of those that it reads or writes, among the launch's."""
    placement: Placement


class Emitted(NamedTuple):
    """One plan, once its kernels are written."""

    folder: str
    cycles: float
    resources: Resources
    kernels: Sequence[KernelFile]


def op_source(request: Request, launches: Sequence[Sequence[Emitted]], fixed: str) -> str:
    """`launches` has each launch's plans, fastest first."""
    entries = entries_of(request.module)
    names = identifiers([each.name for each in entries.values()], {*names_in(fixed), *dir(builtins), *_OWN_NAMES})
    lines = ["", *declaration(request), *_tensors(request), *_shards(request, launches), *_plans(launches)]
    lines += ["recall_fastest()", "note_sources()", "", ""]
    for key, module in entries.items():
        lines += [*_Entry(request, key, module, launches).function(names[module.name]), "", ""]
    lines += [
        f"ENTRIES = [{', '.join(names.values())}]",
        "ENTRY = ENTRIES[0]",
        "",
        'if __name__ == "__main__":',
        "    from check import main",
        "",
        "    sys.exit(main(sys.modules[__name__]))",
    ]
    return fixed + "\n" + "\n".join(lines) + "\n"


def _tensors(request: Request) -> Iterator[str]:
    module, storage = request.module, request.memory.storage
    for key, value in module.arguments.items():
        if isinstance(value, Tensor):
            yield f"TENSORS[{key!a}] = {tuple(map(capacity, allocated_shape(request, key)))}, {_type(request, key)}"
    yield from _added_to_set("IN_ROWS", [key for key, stored in storage.items() if stored.format == ROWS])
    for key, stored in storage.items():
        if stored.dtype in (i16, f16, fp8):
            yield f"AS_BITS[{key!a}] = {stored.dtype.numpy_name!r}"
    for key in module.having(Role.WEIGHT, Role.STATE):
        yield f"PAGES[{key!a}] = {page_counts(storage[key], allocated_shape(request, key))}"
    yield from _added_to_set("ZEROS", [key for key, variable in module.variables.items() if starts_as_zeros(variable)])


def _added_to_set(name: str, keys: Sequence[str]) -> list[str]:
    return [f"{name} |= {{{', '.join(map(ascii, keys))}}}"] if keys else []


def _shards(request: Request, launches: Sequence[Sequence[Emitted]]) -> list[str]:
    """For the tensors that ttnn allocates, and that are not interleaved in DRAM. Each lies as its first use has it."""
    in_arena, shards = offsets_in_arena(request), dict[str, str]()
    for launch, (plan, *_) in zip(request.module.launches, launches, strict=True):
        for home in plan.resources.homes.values():
            key, place = launch.bound[home.name], _place(home, plan.resources.machine)
            if place and key not in in_arena:
                shards.setdefault(key, place)
    return ["SHARDS |= {", *(f"    {key!a}: {place}," for key, place in shards.items()), "}"] if shards else []


def _place(home: PlacedTensor, machine: Machine) -> str | None:
    """None for a tensor that is interleaved in DRAM."""
    is_in_rows = home.stored.format == ROWS
    if home.level == machine.leaf:
        if is_in_rows or not is_dealt_in_order(home, machine):
            return "INTERLEAVED_IN_L1"
        return f"Shards({home.page}, {tuple(machine.array(machine.leaf).shape)})"
    if is_in_rows or home.page == (EDGE, EDGE):
        return None
    return f"Shards({home.page}, ({machine.banks(machine.home)}, 1), in_dram=True)"


def _type(request: Request, key: str) -> str:
    return f"ttnn.{TTNN_TYPES[request.memory.storage[key].dtype]}"


def _plans(launches: Sequence[Sequence[Emitted]]) -> Iterator[str]:
    """Launches that are alike share their entries of `PLANS`."""
    distinct = {id(plan): plan for plans in launches for plan in plans}
    places = {key: f"PLANS[{place}]" for place, key in enumerate(distinct)}
    yield "PLANS = ["
    for plan in distinct.values():
        yield from indented(_plan(plan))
    yield "]"
    yield "LAUNCHES += ["
    for plans in launches:
        yield f"    [{', '.join(places[id(plan)] for plan in plans)}],"
    yield "]"


def _plan(plan: Emitted) -> Iterator[str]:
    resources, machine = plan.resources, plan.resources.machine
    options = resources.program.options.data
    yield "Plan("
    yield f"    folder={plan.folder!r},"
    yield f"    simulated_cycles={round(plan.cycles)},"
    yield f"    grid=({resources.columns}, {resources.rows}),"
    yield f"    cores={rectangles(resources.cores)},"
    yield f"    addressed={tuple(map(int, resources.addressed))},"
    yield "    kernels=["
    for file, tensors, placement in plan.kernels:
        for processor, cores in placement.items():
            yield f"        Kernel({file!r}, {processor!r}, cores={cores}, tensors={tensors}),"
    yield "    ],"
    yield "    buffers=["
    for name, buffer in resources.circular.items():
        yield f"        (ttnn.{TTNN_TYPES[buffer.dtype]}, {buffer.page_bytes}, {buffer.pages}),  # {plain(name)}"
    yield "    ],"
    yield f"    semaphores={[int(name == ONE) for name in resources.semaphores]},"
    yield f"    fidelity=ttnn.MathFidelity.{options.fidelity},"
    yield f"    accumulates_in_f32={options.accumulate == 'f32'},"
    yield f"    reserved={machine.memory(machine.leaf).reserved},"
    yield f"    alignment={machine.memory(machine.leaf).alignment},"
    yield f"    complaints={resources.complaints!a},"
    yield "),"


class _Entry:
    """The function for one entry point. A temporary is made for its first use, and goes after its last."""

    def __init__(self, request: Request, key: str, module: Module, launches: Sequence[Sequence[Emitted]]) -> None:
        """`module` has just the launches of the entry `key`."""
        self.request, self.module, self.launches = request, module, launches
        self.names = variable_names(module, _USED_BY_ENTRIES)
        self.lengths = Lengths.of(module, [*self.names.values(), *_USED_BY_ENTRIES])
        self.turns, self.offsets = turns(module), offsets_in_arena(request)
        self.first = next((number for number, launch in enumerate(request.module.launches) if launch.entry == key), 0)
        """The place of its first launch in `LAUNCHES`."""
        launched = {name for turn in self.turns for name in turn.tensors}
        self.only_exchanged = module.having(Role.TEMPORARY).keys() - launched

    def function(self, name: str) -> Iterator[str]:
        yield f"def {name}({parameters(self.module, self.names)}):"
        yield from indented(self._body())

    def _body(self) -> Iterator[str]:
        module, names = self.module, self.names
        tensors = [key for key, value in module.arguments.items() if isinstance(value, Tensor)]
        written = [key for key in tensors if key in module.written]
        yield '"""Takes and returns tensors on one device. `upload` makes them, and `download` reads them."""'
        yield from self.lengths.reading(module, names)
        if written:  # `_as_planned` may put copies in their place.
            yield f"given = [{self._listed(written)}]"
        for key, value in module.arguments.items():
            if isinstance(value, Tensor):
                shape = f", {self.lengths.shape(value.sizes)}" if varies(value.sizes) else ""
                yield f"{names[key]} = _as_planned({key!a}, {names[key]}{shape})"
            else:
                yield f"_expect_value({key!a}, {names[key]}, {literal(value)})"
        yield f"device = _device_of({self._listed(tensors)})"
        yield "_expect_room([plans[0] for plans in LAUNCHES], device)"
        yield from self._launches()
        for place, key in enumerate(written):
            yield f"{names[key]} = _written_back({names[key]}, given[{place}])"
        if any(plan.resources.complaints for plans in self.launches for plan in plans):
            yield "raise_complaints(device)"
        yield from returning(module, self._result)

    def _launches(self) -> Iterator[str]:
        has_arena, depth = not self.offsets.keys().isdisjoint(self.module.made), 0
        if has_arena:
            machine = self.request.items[0].problem.machine
            yield f"arena = Arena({machine.instances(machine.leaf)}, device)"
        yield from self._exchanges(after=-1, dropped=[])
        groups = self.module.groups
        for number, turn in enumerate(self.turns):
            if has_arena and self.request.memory.resident.depths[self.first + number] != depth:
                depth = self.request.memory.resident.depths[self.first + number]
                yield f"arena.resize({depth})"
            if number in groups:
                yield from self._start(groups[number])
            yield from self._exchanges(after=number, dropped=turn.dropped)

    def _start(self, group: Sequence[int]) -> Iterator[str]:
        """Launches that start together. Most are alone."""
        for number in group:
            yield from self._allocations(self.turns[number])
        tensors = {self.first + number: f"[{self._listed(self.turns[number].tensors)}]" for number in group}
        if len(group) > 1:
            yield f"_launch_together({{{', '.join(f'{place}: {own}' for place, own in tensors.items())}}})"
            return
        ((place, own),) = tensors.items()
        launch = self.module.launches[group[0]]
        passed = [own, *(self.lengths.names[name] for name in launch.kernel.dims)]
        yield from self.lengths.launching(launch, f"_launch({place}, {', '.join(passed)})")

    def _allocations(self, turn: Turn) -> Iterator[str]:
        for key in turn.made:
            if key in self.offsets:
                yield f"{self.names[key]} = Resident(arena, {self.offsets[key]})"
            else:
                make = "_zeros" if key in turn.cleared else "_empty"
                shape = self.lengths.shape(allocated_shape(self.request, key))
                yield f"{self.names[key]} = {make}({key!a}, {shape}, {_type(self.request, key)}, device)"

    def _exchanges(self, after: int, dropped: Sequence[str]) -> Iterator[str]:
        """The collectives that follow a launch, and then the end of what none needs any more."""
        collectives = self.module.collectives_after.get(after, [])
        for each in collectives:
            call = f"CHIPS.exchange({each.kind!r}, {self.names[each.source]}, {each.shape}, {dimensions_of(each)})"
            shape = allocated_shape(self.request, each.result)
            yield f"{self.names[each.result]} = _received({each.result!a}, {shape}, {call})"
        ended = [*dropped, *(each.source for each in collectives if each.source in self.only_exchanged)]
        if ended:
            yield f"del {self._listed(dict.fromkeys(ended))}"

    def _result(self, view: View) -> str:
        name = self.names[view.name]
        is_shaped = allocated_shape(self.request, view.name) == view.shape
        return name if is_shaped else f"ttnn.reshape({name}, {self.lengths.shape(view.shape)})"

    def _listed(self, keys: Iterable[str]) -> str:
        return ", ".join(self.names[key] for key in keys)
