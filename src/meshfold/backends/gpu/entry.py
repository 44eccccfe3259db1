"""`op.py`: the fixed part in `support/op.py`, then a function with the source's signature."""

import builtins
from collections.abc import Iterator, Sequence

from meshfold.backends.coverage import turns
from meshfold.backends.gpu.module import support, torch_type
from meshfold.backends.names import identifiers, literal, names_in
from meshfold.backends.python import Lengths, indented, parameters, returning, variable_names
from meshfold.backends.request import Request
from meshfold.dtypes import Tensor
from meshfold.ir.module import Module, View


def op_source(request: Request, modules: Sequence[str]) -> str:
    """`modules` has the path of each launch's kernel."""
    fixed = support("op.py")
    name = identifiers([request.name], {*names_in(fixed), *dir(builtins), "ENTRY"})[request.name]
    lines = ["", "LAUNCHES += [", *(f"    _configs({path!r})," for path in modules), "]", "", ""]
    lines += [*_entry(name, request.module), "", "", f"ENTRY = {name}"]
    return fixed + "\n" + "\n".join(lines) + "\n"


def _entry(name: str, module: Module) -> Iterator[str]:
    names = variable_names(module, ["torch"])
    yield f"def {name}({parameters(module, names)}):"
    yield '    """Takes and returns contiguous torch tensors on one GPU."""'
    given = [names[key] for key, value in module.arguments.items() if isinstance(value, Tensor)]
    lengths = Lengths.of(module, [*names.values(), "torch"])
    yield from indented(lengths.reading(module, names))
    for key, value in module.arguments.items():
        if isinstance(value, Tensor):
            yield f"    _expect_tensor({key!a}, {names[key]}, {lengths.shape(value.sizes)}, {torch_type(value.dtype)})"
        else:
            yield f"    _expect_value({key!a}, {names[key]}, {literal(value)})"
    yield f"    _device = _device_of({', '.join(given)})"
    for key in module.written:
        others = [name for name in given if name != names[key]]
        if key in module.arguments and others:
            yield f"    _expect_apart({key!a}, {names[key]}, {', '.join(others)})"
    for number, (launch, turn) in enumerate(zip(module.launches, turns(module), strict=True)):
        for key in turn.made:
            tensor, make = module.made[key], "zeros" if key in turn.cleared else "empty"
            form = f"{lengths.shape(tensor.sizes)}, dtype={torch_type(tensor.dtype)}"
            yield f"    {names[key]} = torch.{make}({form}, device=_device)"
        passed = [*(names[key] for key in turn.tensors), *(lengths.names[each] for each in launch.kernel.dims)]
        yield from indented(lengths.launching(launch, f"_launch({number}, {', '.join(passed)})"))
        yield from (f"    del {names[key]}" for key in turn.dropped)

    def result(view: View) -> str:
        is_shaped = module.tensors[view.name].sizes == view.shape
        return names[view.name] + ("" if is_shaped else f".view({lengths.shape(view.shape)})")

    yield from indented(returning(module, result))
