"""`op.py`: the fixed part in `support/op.py`, then a table of the plans and the entry point."""

import builtins
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshfold.backends.coverage import turns
from meshfold.backends.metalium.processors import Placement
from meshfold.backends.metalium.resources import EDGE, ONE, TTNN_TYPES, Resources
from meshfold.backends.names import identifiers, literal, names_in, plain
from meshfold.backends.python import parameters, returning
from meshfold.backends.request import Request
from meshfold.dtypes import Tensor
from meshfold.ir.module import Module, View
from meshfold.ir.tile import Kernel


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
    module = request.module
    name = identifiers([request.name], {*names_in(fixed), *dir(builtins), "ENTRY", "main"})[request.name]
    lines = ["", *_tensors(module), "LAUNCHES += ["]
    for plans, launch in zip(launches, module.launches, strict=True):
        lines += ["    [", *(f"        {line}" for plan in plans for line in _plan(plan, launch.bound)), "    ],"]
    lines += ["]", "recall_fastest()", "note_sources()", "", "", *_entry(name, request, module, launches), "", ""]
    lines += [f"ENTRY = {name}", "", 'if __name__ == "__main__":', "    from check import main", ""]
    lines += ["    sys.exit(main(sys.modules[__name__]))"]
    return fixed + "\n" + "\n".join(lines) + "\n"


def _tensors(module: Module) -> Iterator[str]:
    for key, value in module.arguments.items():
        if isinstance(value, Tensor):
            yield f"TENSORS[{key!a}] = {value.shape}, ttnn.{TTNN_TYPES[value.dtype]}"


def _plan(plan: Emitted, bound: Mapping[str, str]) -> Iterator[str]:
    resources = plan.resources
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
    machine = resources.machine
    array = tuple(machine.array(machine.leaf).shape)
    homes = resources.program.homes.values()
    shards = [f"{bound[home.name]!a}: Shards({home.page}, {array})" for home in homes if home.level == machine.leaf]
    yield f"    shards={{{', '.join(shards)}}},"
    yield f"    reserved={machine.memory(machine.leaf).reserved},"
    yield "),"


def _entry(name: str, request: Request, module: Module, launches: Sequence[Sequence[Emitted]]) -> Iterator[str]:
    names = identifiers([*module.arguments, *module.made], ["ttnn", "arena"])
    tensors = {key: value for key, value in module.arguments.items() if isinstance(value, Tensor)}
    yield f"def {name}({parameters(module, names)}):"
    yield '    """Takes and returns tiled tensors on one device. `memory_config` says where each is best kept."""'
    for key, value in module.arguments.items():
        planned = "" if key in tensors else f", {literal(value)}"
        yield f"    _expect_{'tensor' if key in tensors else 'value'}({key!a}, {names[key]}{planned})"
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    yield from (f"    {line}" for line in _launches(request, module, launches, names, shapes))

    def result(view: View) -> str:
        return names[view.name] if shapes[view.name] == view.shape else f"_reshaped({names[view.name]}, {view.shape})"

    yield from (f"    {line}" for line in returning(module, result))


def _launches(
    request: Request,
    module: Module,
    launches: Sequence[Sequence[Emitted]],
    names: Mapping[str, str],
    shapes: dict[str, tuple[int, ...]],
) -> Iterator[str]:
    """`shapes` starts with the arguments, and follows what each name holds. A temporary goes after its last use."""
    device = f"{names[next(iter(shapes))]}.device()"
    offsets = _in_arena(request, launches)
    if offsets:
        machine = launches[0][0].resources.machine
        yield f"arena = _arena({request.memory.resident.nbytes}, {machine.instances(machine.leaf)}, {device})"
    for number, (launch, turn) in enumerate(zip(module.launches, turns(module), strict=True)):
        kernel, passed = launch.kernel, []
        for own in launches[number][0].resources.tensors:
            key, tensor = launch.bound[own], kernel.tensors[own]
            if key not in shapes:
                make = "_zeros" if key in turn.cleared else "_empty"
                made = f"{make}({key!a}, {tensor.shape}, ttnn.{TTNN_TYPES[tensor.dtype]}, {device})"
                yield f"{names[key]} = {f'Resident(arena, {offsets[key]})' if key in offsets else made}"
                shapes[key] = tensor.shape
            is_reshaped = _pages(shapes[key]) != _pages(tensor.shape)
            if is_reshaped and own in kernel.outputs:
                yield f"{names[key]} = _reshaped({names[key]}, {tensor.shape})"
                shapes[key], is_reshaped = tensor.shape, False
            passed.append(f"_reshaped({names[key]}, {tensor.shape})" if is_reshaped else names[key])
        yield f"_launch({number}, [{', '.join(passed)}])"
        if turn.dropped:
            yield f"del {', '.join(names[key] for key in turn.dropped)}"


def _in_arena(request: Request, launches: Sequence[Sequence[Emitted]]) -> dict[str, int]:
    """The offsets of the resident tensors, but for any that ttnn must clear or reshape, or that a pin has moved."""
    module, offsets = request.module, dict(request.memory.resident.offsets)
    for launch, turn, plans in zip(module.launches, turns(module), launches, strict=True):
        for own, key in launch.bound.items():
            homes = [(plan.resources.program.homes[own], plan.resources.machine) for plan in plans]
            is_interleaved = all((home.level, home.page) == (machine.leaf, (EDGE, EDGE)) for home, machine in homes)
            keeps_shape = _pages(launch.kernel.tensors[own].shape) == _pages(module.variables[key].tensor.shape)
            if key in turn.cleared or not is_interleaved or not keeps_shape:
                offsets.pop(key, None)
    return offsets


def reshapes_in_place(module: Module) -> Iterator[tuple[Kernel, str, Tensor]]:
    """Each argument that a kernel writes in a shape with other tiles than the caller's."""
    for launch in module.launches:
        for own in launch.kernel.outputs:
            key, view = launch.bound[own], launch.kernel.tensors[own]
            if key not in module.made and _pages(module.variables[key].tensor.shape) != _pages(view.shape):
                yield launch.kernel, key, view


def _pages(shape: tuple[int, ...]) -> tuple[int, int]:
    """Equal for two shapes of one tensor if its tiles are the same in both."""
    rows, columns = (1, 1, *shape)[-2:]
    return rows if rows % EDGE else 0, columns
