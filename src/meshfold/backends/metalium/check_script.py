"""`check.py`: the fixed part in `support/check.py`, then each Kernel in NumPy, then the calls to check."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from meshfold.backends.indices import index_limits
from meshfold.backends.metalium.mesh import dimensions_of
from meshfold.backends.metalium.reference import Reference
from meshfold.backends.names import identifiers, literal
from meshfold.backends.python import entries_of, indented
from meshfold.backends.request import Item, Request
from meshfold.dtypes import Tensor
from meshfold.ir import tile
from meshfold.ir.expr import TRUE
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.lengths import Lengths, Size, sizes_at
from meshfold.ir.module import Launch, Module
from meshfold.ir.sharding import Sizes


def check_source(request: Request, fixed: str) -> str:
    kernels, cases = _Kernels(), list[str]()
    chips = request.mesh.sizes if request.mesh else ()
    for place, (key, entry) in enumerate(entries_of(request.module).items()):
        launches = zip(request.module.launches, request.items, strict=True)
        items = [item for launch, item in launches if launch.entry == key]
        for lengths in _lengths_to_check(entry):
            calls = {
                number: kernels.name_of(item, lengths)
                for number, item in enumerate(items)
                if entry.launches[number].is_made_at(lengths)
            }
            label = ", ".join([entry.name, *(f"{name} {length}" for name, length in lengths.items())])
            cases += ["", "", *_whole(entry, calls, lengths, chips)]
            cases += ["", "", "arguments = {}", *_arguments(request, entry, lengths)]
            cases.append(f"CASES.append(Case({label!a}, {place}, arguments, reference))")
    maps = [op for item in request.distinct_items for op in tile.find(item.problem.kernel, tile.MapOp)]
    jumps = sorted({op.function.data for op in maps if _jumps(op)})
    return fixed + "\n" + "\n".join(["", f"JUMPS += {jumps}", *kernels.definitions(), *cases]) + "\n"


class _Kernels:
    """Kernels whose code comes out the same share one function."""

    def __init__(self) -> None:
        self._by_text: dict[str, str] = {}
        self._by_item: dict[Hashable, str] = {}

    def name_of(self, item: Item, lengths: Lengths) -> str:
        key = id(item), *lengths.items()
        if key not in self._by_item:
            text = "\n".join(Reference(item, lengths).function())
            self._by_item[key] = self._by_text.setdefault(text, f"kernel{len(self._by_text)}")
        return self._by_item[key]

    def definitions(self) -> Iterator[str]:
        for text, name in self._by_text.items():
            yield from ["", "", f"def {name}{text}"]


def _lengths_to_check(module: Module) -> list[Lengths]:
    """For each range of a length, one that ends within a tile, if the Module allows it."""
    ranges = dict.fromkeys(tuple(launch.kernel.dims.items()) for launch in module.launches if launch.when != TRUE)
    found = []
    for own in ranges or [()]:
        ends = module.dims | dict(own)
        ragged = {name: end - end // 10 for name, end in ends.items()}
        found.append(next((each for each in (ragged, ends) if module.allows(each)), module.dims))
    distinct = {repr(each): each for each in reversed(found)}
    return list(distinct.values())


def _arguments(request: Request, module: Module, lengths: Lengths) -> Iterator[str]:
    limits = index_limits(module.interface)
    for key, value in module.arguments.items():
        if not isinstance(value, Tensor):
            given = literal(value)
        elif key in module.parameters:
            shape = sizes_at(module.interface.parameters[key].sizes, lengths)
            given = f"Input({shape}, {value.dtype.name!r}, limit={limits.get(key, 0)})"
        else:
            given = f"Input({request.memory.storage[key].shape}, {value.dtype.name!r}, is_owned=True)"
        yield f"arguments[{key!a}] = {given}"


def _jumps(op: tile.MapOp) -> bool:
    """Whether an error in the last place of an operand can make a large one."""
    truncates = op.function.data == "copy" and not tile.dtype_of(op.result).is_float
    return (FUNCTIONS[op.function.data].jumps or truncates) and any(tile.dtype_of(x).is_float for x in op.operands)


def _whole(module: Module, calls: Mapping[int, str], lengths: Lengths, chips: Sizes) -> Iterator[str]:
    """`calls` has the kernel of each launch that is made. On a mesh, every tensor's first dimensions are its chips."""
    inputs = [key for key, value in module.arguments.items() if isinstance(value, Tensor)]
    names = {key: f"{name}_tensor" for key, name in identifiers([*inputs, *module.made]).items()}

    def on_all(shape: Sequence[Size]) -> tuple[Size, ...]:
        return *chips, *sizes_at(shape, lengths)

    def exchanging(number: int) -> Iterator[str]:
        for each in module.collectives_after.get(number, ()):
            source = f"{names[each.source]}.reshape({on_all(each.shape)})"
            dtype = module.variables[each.source].tensor.dtype.name
            arguments = f"device, {each.kind!r}, {source}, {dimensions_of(each)}, dtype={dtype!r}"
            yield f"{names[each.result]} = exchange({arguments})"

    def launching(launch: Launch, call: str) -> Iterator[str]:
        views = []
        for own, tensor in launch.kernel.tensors.items():
            name, view = names[launch.bound[own]] + ("[chip]" if chips else ""), launch.views.get(own)
            if view:
                views.append(f"view({name}, {tensor.shape}, {view.start}, {view.steps})")
            else:
                views.append(f"{name}.reshape({sizes_at(tensor.sizes, lengths)})")
        statement = f"{call}(device, {', '.join(views)})"
        yield from [f"for chip in np.ndindex{chips}:", f"    {statement}"] if chips else [statement]

    yield f"def reference(device, {', '.join(names[key] for key in inputs)}):"
    yield '    """What the entry point returns, and the arguments that it writes, each with its name."""'
    for key, tensor in module.made.items():
        yield f"    {names[key]} = np.zeros({on_all(tensor.sizes)}, {'float' if tensor.dtype.is_float else 'np.int64'})"
    for number in range(-1, len(module.launches)):
        if number in calls:
            yield from indented(launching(module.launches[number], calls[number]))
        yield from indented(exchanging(number))
    results = ", ".join(f"({view.name!a}, {names[view.name]}.reshape({on_all(view.shape)}))" for view in module.results)
    written = ", ".join(f"({key!a}, {names[key]})" for key in module.written if key in inputs)
    yield f"    return [{results}], [{written}]"
