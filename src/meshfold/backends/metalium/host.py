"""`op.py`: the fixed part in `support/op.py`, then a table of the plans and the entry point."""

import builtins
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshfold.backends.coverage import turns
from meshfold.backends.metalium.processors import Placement
from meshfold.backends.metalium.resources import EDGE, ONE, TTNN_TYPES, Resources
from meshfold.backends.metalium.weights import allocated_shape, page_counts
from meshfold.backends.names import identifiers, literal, names_in, plain
from meshfold.backends.python import parameters, returning
from meshfold.backends.request import Request
from meshfold.dtypes import Tensor, f16, fp8
from meshfold.ir.module import Role, View
from meshfold.ir.storage import ROWS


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
    name = identifiers([request.name], {*names_in(fixed), *dir(builtins), "ENTRY", "main", "PLANS"})[request.name]
    numbers = {id(plan): plan for plans in launches for plan in plans}
    lines = ["", *_tensors(request, launches), "PLANS = ["]
    lines += [f"    {line}" for plan in numbers.values() for line in _plan(plan)]
    lines += ["]", "LAUNCHES += ["]
    places = {key: place for place, key in enumerate(numbers)}
    lines += [f"    [{', '.join(f'PLANS[{places[id(plan)]}]' for plan in plans)}]," for plans in launches]
    lines += ["]", "recall_fastest()", "note_sources()", "", "", *_entry(name, request, launches), "", ""]
    lines += [f"ENTRY = {name}", "", 'if __name__ == "__main__":', "    from check import main", ""]
    lines += ["    sys.exit(main(sys.modules[__name__]))"]
    return fixed + "\n" + "\n".join(lines) + "\n"


def _tensors(request: Request, launches: Sequence[Sequence[Emitted]]) -> Iterator[str]:
    module, storage = request.module, request.memory.storage
    for key, value in module.arguments.items():
        if isinstance(value, Tensor):
            yield f"TENSORS[{key!a}] = {allocated_shape(request, key)}, {_type(request, key)}"
    if in_rows := [key for key in storage if storage[key].format == ROWS]:
        yield f"IN_ROWS |= {{{', '.join(map(ascii, in_rows))}}}"
    for key in (key for key in storage if storage[key].dtype in (f16, fp8)):
        yield f"AS_BITS[{key!a}] = {storage[key].dtype.numpy_name!r}"
    for key in module.having(Role.WEIGHT, Role.STATE):
        yield f"PAGES[{key!a}] = {page_counts(storage[key], allocated_shape(request, key))}"
    shards = {}
    for launch, (plan, *_) in reversed(list(zip(module.launches, launches, strict=True))):
        machine = plan.resources.machine
        for home in (home for home in plan.resources.homes.values() if home.level == machine.leaf):
            page = (EDGE, EDGE) if home.stored.format == ROWS else home.page
            shards[launch.bound[home.name]] = f"Shards({page}, {tuple(machine.array(machine.leaf).shape)})"
    if shards:
        yield from ["IN_L1 |= {", *(f"    {key!a}: {each}," for key, each in reversed(shards.items())), "}"]


def _type(request: Request, key: str) -> str:
    return f"ttnn.{TTNN_TYPES[request.memory.storage[key].dtype]}"


def _plan(plan: Emitted) -> Iterator[str]:
    resources, machine = plan.resources, plan.resources.machine
    options = resources.program.options.data
    yield "Plan("
    yield f"    folder={plan.folder!r},"
    yield f"    simulated_cycles={round(plan.cycles)},"
    yield f"    grid=({resources.columns}, {resources.rows}),"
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


def _entry(name: str, request: Request, launches: Sequence[Sequence[Emitted]]) -> Iterator[str]:
    module = request.module
    names = identifiers([*module.arguments, *module.made], ["ttnn", "arena", "device", "Resident"])
    tensors = [key for key, value in module.arguments.items() if isinstance(value, Tensor)]
    yield f"def {name}({parameters(module, names)}):"
    yield '    """Takes and returns tensors on one device. `upload` makes them, and `download` reads them."""'
    for key, value in module.arguments.items():
        planned = "" if key in tensors else f", {literal(value)}"
        yield f"    _expect_{'tensor' if key in tensors else 'value'}({key!a}, {names[key]}{planned})"
    yield f"    device = _device_of({', '.join(names[key] for key in tensors)})"
    yield from (f"    {line}" for line in _launches(request, launches, names))
    if any(plan.resources.complaints for plans in launches for plan in plans):
        yield "    raise_complaints(device)"

    def result(view: View) -> str:
        is_shaped = allocated_shape(request, view.name) == view.shape
        return names[view.name] if is_shaped else f"ttnn.reshape({names[view.name]}, {view.shape})"

    yield from (f"    {line}" for line in returning(module, result))


def _launches(request: Request, launches: Sequence[Sequence[Emitted]], names: Mapping[str, str]) -> Iterator[str]:
    """A temporary is made for its first use, and goes after its last."""
    module, offsets = request.module, _in_arena(request, launches)
    if offsets:
        machine = launches[0][0].resources.machine
        yield f"arena = _arena({request.memory.resident.nbytes}, {machine.instances(machine.leaf)}, device)"
    yield "_expect_room([plans[0] for plans in LAUNCHES], device)"
    for number, turn in enumerate(turns(module)):
        for key in turn.made:
            make = "_zeros" if key in turn.cleared else "_empty"
            made = f"{make}({key!a}, {allocated_shape(request, key)}, {_type(request, key)}, device)"
            yield f"{names[key]} = {f'Resident(arena, {offsets[key]})' if key in offsets else made}"
        yield f"_launch({number}, [{', '.join(names[key] for key in turn.tensors)}])"
        if turn.dropped:
            yield f"del {', '.join(names[key] for key in turn.dropped)}"


def _in_arena(request: Request, launches: Sequence[Sequence[Emitted]]) -> dict[str, int]:
    """The offsets of the resident tensors, but for any that must be cleared, or that a pin has moved."""
    module, offsets = request.module, dict(request.memory.resident.offsets)
    for launch, turn, plans in zip(module.launches, turns(module), launches, strict=True):
        for own, key in launch.bound.items():
            if key in turn.cleared or not all(_is_interleaved_in_l1(own, plan.resources) for plan in plans):
                offsets.pop(key, None)
    return offsets


def _is_interleaved_in_l1(tensor: str, resources: Resources) -> bool:
    home = resources.homes[tensor]
    return home.level == resources.machine.leaf and (home.stored.format == ROWS or home.page == (EDGE, EDGE))
