"""`op.py`: the fixed part in `support/op.py`, then a table of the plans and the entry point."""

import builtins
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshfold.backends.coverage import Turn, turns
from meshfold.backends.metalium.mesh import declaration, dimensions_of
from meshfold.backends.metalium.obstacles import offsets_in_arena
from meshfold.backends.metalium.processors import Placement, rectangles
from meshfold.backends.metalium.resources import EDGE, ONE, TTNN_TYPES, Resources, is_dealt_in_order
from meshfold.backends.metalium.weights import allocated_shape, page_counts, starts_as_zeros
from meshfold.backends.names import identifiers, literal, names_in, plain
from meshfold.backends.python import Lengths, entries_of, parameters, returning
from meshfold.backends.request import Request
from meshfold.dtypes import Tensor, f16, fp8, i16
from meshfold.ir.lengths import capacity, varies
from meshfold.ir.module import Role, View
from meshfold.ir.storage import ROWS

_LOCALS = ("ttnn", "arena", "device", "given", "Arena", "Resident", "CHIPS")
_OWN_NAMES = ("ENTRY", "ENTRIES", "main", "PLANS")


class KernelFile(NamedTuple):
    file: str
    tensors: tuple[int, ...]
    """The positions of those that it reads or writes, among the launch's."""
    placement: Placement


class Emitted(NamedTuple):
    folder: str
    cycles: float
    resources: Resources
    kernels: Sequence[KernelFile]


def op_source(request: Request, launches: Sequence[Sequence[Emitted]], fixed: str) -> str:
    entries = entries_of(request.module)
    names = identifiers([each.name for each in entries.values()], {*names_in(fixed), *dir(builtins), *_OWN_NAMES})
    numbers = {id(plan): plan for plans in launches for plan in plans}
    lines = ["", *declaration(request), *_tensors(request, launches), "PLANS = ["]
    lines += [f"    {line}" for plan in numbers.values() for line in _plan(plan)]
    lines += ["]", "LAUNCHES += ["]
    places = {key: place for place, key in enumerate(numbers)}
    lines += [f"    [{', '.join(f'PLANS[{places[id(plan)]}]' for plan in plans)}]," for plans in launches]
    lines += ["]", "recall_fastest()", "note_sources()", "", ""]
    for key, entry in entries.items():
        lines += [*_entry(names[entry.name], key, request, launches), "", ""]
    lines += [
        f"ENTRIES = [{', '.join(names.values())}]",
        "ENTRY = ENTRIES[0]",
        "",
        'if __name__ == "__main__":',
        "    from check import main",
        "",
    ]
    lines += ["    sys.exit(main(sys.modules[__name__]))"]
    return fixed + "\n" + "\n".join(lines) + "\n"


def _tensors(request: Request, launches: Sequence[Sequence[Emitted]]) -> Iterator[str]:
    module, storage = request.module, request.memory.storage
    for key, value in module.arguments.items():
        if isinstance(value, Tensor):
            yield f"TENSORS[{key!a}] = {tuple(map(capacity, allocated_shape(request, key)))}, {_type(request, key)}"
    if in_rows := [key for key in storage if storage[key].format == ROWS]:
        yield f"IN_ROWS |= {{{', '.join(map(ascii, in_rows))}}}"
    for key in (key for key in storage if storage[key].dtype in (i16, f16, fp8)):
        yield f"AS_BITS[{key!a}] = {storage[key].dtype.numpy_name!r}"
    for key in module.having(Role.WEIGHT, Role.STATE):
        yield f"PAGES[{key!a}] = {page_counts(storage[key], allocated_shape(request, key))}"
    if zeros := [key for key, variable in module.variables.items() if starts_as_zeros(variable)]:
        yield f"ZEROS |= {{{', '.join(map(ascii, zeros))}}}"
    shards, resident = {}, offsets_in_arena(request)
    for launch, (plan, *_) in reversed(list(zip(module.launches, launches, strict=True))):
        machine = plan.resources.machine
        for home in (home for home in plan.resources.homes.values() if launch.bound[home.name] not in resident):
            page = (EDGE, EDGE) if home.stored.format == ROWS else home.page
            if home.level == machine.leaf and (home.stored.format == ROWS or not is_dealt_in_order(home, machine)):
                shards[launch.bound[home.name]] = "INTERLEAVED_IN_L1"
            elif home.level == machine.leaf:
                shards[launch.bound[home.name]] = f"Shards({page}, {tuple(machine.array(machine.leaf).shape)})"
            elif page != (EDGE, EDGE):
                shards[launch.bound[home.name]] = f"Shards({page}, ({machine.banks(machine.home)}, 1), in_dram=True)"
    if shards:
        yield from ["SHARDS |= {", *(f"    {key!a}: {each}," for key, each in reversed(shards.items())), "}"]


def _type(request: Request, key: str) -> str:
    return f"ttnn.{TTNN_TYPES[request.memory.storage[key].dtype]}"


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


def _entry(name: str, entry: str, request: Request, launches: Sequence[Sequence[Emitted]]) -> Iterator[str]:
    module = entries_of(request.module)[entry]
    names = identifiers([*module.arguments, *module.made], _LOCALS)
    lengths = Lengths.of(module, [*names.values(), *_LOCALS])
    tensors = [key for key, value in module.arguments.items() if isinstance(value, Tensor)]
    yield f"def {name}({parameters(module, names)}):"
    yield '    """Takes and returns tensors on one device. `upload` makes them, and `download` reads them."""'
    yield from (f"    {line}" for line in lengths.reading(module, names))
    if written := [key for key in tensors if key in module.written]:
        yield f"    given = [{', '.join(names[key] for key in written)}]"
    for key, value in module.arguments.items():
        if key not in tensors:
            yield f"    _expect_value({key!a}, {names[key]}, {literal(value)})"
        else:
            shape = f", {lengths.shape(value.sizes)}" if varies(value.sizes) else ""
            yield f"    {names[key]} = _as_planned({key!a}, {names[key]}{shape})"
    yield f"    device = _device_of({', '.join(names[key] for key in tensors)})"
    yield from (f"    {line}" for line in _launches(entry, request, launches, names, lengths))
    for place, key in enumerate(written):
        yield f"    {names[key]} = _written_back({names[key]}, given[{place}])"
    if any(plan.resources.complaints for plans in launches for plan in plans):
        yield "    raise_complaints(device)"

    def result(view: View) -> str:
        is_shaped = allocated_shape(request, view.name) == view.shape
        return names[view.name] if is_shaped else f"ttnn.reshape({names[view.name]}, {lengths.shape(view.shape)})"

    yield from (f"    {line}" for line in returning(module, result))


def _launches(
    entry: str, request: Request, launches: Sequence[Sequence[Emitted]], names: Mapping[str, str], lengths: Lengths
) -> Iterator[str]:
    """A temporary is made for its first use, and goes after its last."""
    module, resident = entries_of(request.module)[entry], request.memory.resident
    offsets = offsets_in_arena(request)
    yield "_expect_room([plans[0] for plans in LAUNCHES], device)"
    if has_arena := not offsets.keys().isdisjoint(module.made):
        machine = launches[0][0].resources.machine
        yield f"arena = Arena({machine.instances(machine.leaf)}, device)"
    first = next((number for number, launch in enumerate(request.module.launches) if launch.entry == entry), 0)
    depth, groups, all_turns = 0, module.groups, turns(module)
    only_passed_on = module.having(Role.TEMPORARY).keys() - {key for turn in all_turns for key in turn.tensors}

    def making(turn: Turn) -> Iterator[str]:
        for key in turn.made:
            make = "_zeros" if key in turn.cleared else "_empty"
            made = f"{make}({key!a}, {lengths.shape(allocated_shape(request, key))}, {_type(request, key)}, device)"
            yield f"{names[key]} = {f'Resident(arena, {offsets[key]})' if key in offsets else made}"

    def tensors_of(number: int) -> str:
        return f"[{', '.join(names[key] for key in all_turns[number].tensors)}]"

    def exchanging(number: int) -> Iterator[str]:
        """The collectives that follow a launch, and then the end of what none needs any more."""
        collectives = module.collectives_after.get(number, [])
        for each in collectives:
            call = f"CHIPS.exchange({each.kind!r}, {names[each.source]}, {each.shape}, {dimensions_of(each)})"
            yield f"{names[each.result]} = _received({each.result!a}, {allocated_shape(request, each.result)}, {call})"
        ending = [each.source for each in collectives if each.source in only_passed_on]
        if dropped := dict.fromkeys([*(all_turns[number].dropped if number >= 0 else ()), *ending]):
            yield f"del {', '.join(names[key] for key in dropped)}"

    yield from exchanging(-1)
    for number, launch in enumerate(module.launches):
        if has_arena and resident.depths[first + number] != depth:
            yield f"arena.resize({(depth := resident.depths[first + number])})"
        group = groups.get(number, [])
        for member in group:
            yield from making(all_turns[member])
        if len(group) > 1:
            yield f"_launch_together({{{', '.join(f'{first + each}: {tensors_of(each)}' for each in group)}}})"
        elif group:
            passed = [tensors_of(number), *map(lengths.names.__getitem__, launch.kernel.dims)]
            yield from lengths.launching(launch, f"_launch({first + number}, {', '.join(passed)})")
        yield from exchanging(number)
