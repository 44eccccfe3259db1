"""`op.py`: the fixed part in `support/op.py`, then a table of the plans and the entry point."""

import builtins
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from meshfold.backends.coverage import turns
from meshfold.backends.metalium.processors import Placement
from meshfold.backends.metalium.resources import EDGE, ONE, TTNN_TYPES, Resources
from meshfold.backends.names import identifiers, literal, names_in, plain
from meshfold.backends.request import Request, View, Wiring
from meshfold.dtypes import Tensor
from meshfold.errors import Error
from meshfold.ir import tile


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


def op_source(request: Request, wiring: Wiring, launches: Sequence[Sequence[Emitted]], fixed: str) -> str:
    name = identifiers([request.name], {*names_in(fixed), *dir(builtins), "ENTRY", "main"})[request.name]
    lines = ["", *_tensors(wiring), "LAUNCHES += ["]
    for plans, bound in zip(launches, wiring.launches, strict=True):
        lines += ["    [", *(f"        {line}" for plan in plans for line in _plan(plan, bound)), "    ],"]
    lines += ["]", "recall_fastest()", "", "", *_entry(name, request, wiring, launches), "", ""]
    lines += [f"ENTRY = {name}", "", 'if __name__ == "__main__":', "    from check import main", ""]
    lines += ["    sys.exit(main(sys.modules[__name__]))"]
    return fixed + "\n" + "\n".join(lines) + "\n"


def _tensors(wiring: Wiring) -> Iterator[str]:
    for key, value in wiring.arguments.items():
        if isinstance(value, Tensor):
            if value.dtype not in TTNN_TYPES:
                raise Error(f"{key} is {value.dtype}, which the Metalium back end does not take. Pass bf16.")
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
    yield "),"


def _entry(name: str, request: Request, wiring: Wiring, launches: Sequence[Sequence[Emitted]]) -> Iterator[str]:
    names = identifiers([*wiring.arguments, *wiring.temporaries], ["ttnn"])
    tensors = {key: value for key, value in wiring.arguments.items() if isinstance(value, Tensor)}
    if not tensors:
        raise Error(f"{request.name} takes no tensor, so op.py could not know the device. Pass it its output.")
    yield f"def {name}({wiring.parameters(names)}):"
    yield '    """Takes and returns tiled tensors on one device. `memory_config` says where each is best kept."""'
    for key, value in wiring.arguments.items():
        planned = "" if key in tensors else f", {literal(value)}"
        yield f"    _expect_{'tensor' if key in tensors else 'value'}({key!a}, {names[key]}{planned})"
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    yield from (f"    {line}" for line in _launches(request, wiring, launches, names, shapes))

    def result(view: View) -> str:
        return names[view.name] if shapes[view.name] == view.shape else f"_reshaped({names[view.name]}, {view.shape})"

    yield from (f"    {line}" for line in wiring.returning(result))


def _launches(
    request: Request,
    wiring: Wiring,
    launches: Sequence[Sequence[Emitted]],
    names: Mapping[str, str],
    shapes: dict[str, tuple[int, ...]],
) -> Iterator[str]:
    """`shapes` starts with the arguments, and follows what each name holds. A temporary goes after its last use."""
    device = f"{names[next(iter(shapes))]}.device()"
    for number, turn in enumerate(turns(request, wiring)):
        kernel, bound, passed = request.items[number].problem.kernel, wiring.launches[number], []
        for own in launches[number][0].resources.tensors:
            key, tensor = bound[own], kernel.tensors[own]
            if key not in shapes:
                make = "_zeros" if key in turn.cleared else "_empty"
                yield f"{names[key]} = {make}({key!a}, {tensor.shape}, ttnn.{TTNN_TYPES[tensor.dtype]}, {device})"
                shapes[key] = tensor.shape
            if _pages(shapes[key]) == _pages(tensor.shape):
                passed.append(names[key])
            elif own not in kernel.outputs:
                passed.append(f"_reshaped({names[key]}, {tensor.shape})")
            elif key in wiring.temporaries:
                yield f"{names[key]} = _reshaped({names[key]}, {tensor.shape})"
                shapes[key] = tensor.shape
                passed.append(names[key])
            else:
                raise tile.refuse(
                    kernel,
                    f"{key} is written in place as {tensor}, whose tiles are not its own. Pass it in that shape.",
                )
        yield f"_launch({number}, [{', '.join(passed)}])"
        if turn.dropped:
            yield f"del {', '.join(names[key] for key in turn.dropped)}"


def _pages(shape: tuple[int, ...]) -> tuple[int, int]:
    """Equal for two shapes of one tensor if its tiles are the same in both."""
    rows, columns = (1, 1, *shape)[-2:]
    return rows if rows % EDGE else 0, columns
