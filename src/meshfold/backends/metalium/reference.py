"""`check.py`: the fixed part in `support/check.py`, then each Kernel as NumPy code."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from xdsl.ir import Block, SSAValue

from meshfold.backends.indices import index_limits
from meshfold.backends.metalium.mesh import dimensions_of
from meshfold.backends.names import identifiers, literal
from meshfold.backends.python import entries_of
from meshfold.backends.request import Item, Request
from meshfold.dtypes import DType, Tensor, bf16, f16, fp8
from meshfold.ir import tile
from meshfold.ir.binding import with_lengths
from meshfold.ir.expr import TRUE, Atom, Expr
from meshfold.ir.functions import COMBINES, FUNCTIONS, GELUS, OPERANDS
from meshfold.ir.lengths import Lengths, Size, sizes_at
from meshfold.ir.module import Launch, Module
from meshfold.ir.sharding import Sizes

_LARGEST_BLOCK = 1 << 22
_EXACT = ("max", "min", "fmax", "fmin", "select", "neg", "abs")
"""These give one of their operands, or its opposite, so they round nothing."""
_OPERAND = re.compile(rf"\b({'|'.join(OPERANDS)})\b")
_INDEX_FORMS = {
    **{sign: f"({{}}) {sign} ({{}})" for sign in ("*", "//", "%", "<<")},
    **{"min": "np.minimum({}, {})", "max": "np.maximum({}, {})", "select": "np.where({}, {}, {})"},
    **{"neg": "1 * ({} < 0)", "zero": "1 * ({} == 0)", "and": "({}) & ({})", "or": "({}) | ({})"},
}


def check_source(request: Request, fixed: str) -> str:
    maps = [op for item in request.distinct_items for op in tile.find(item.problem.kernel, tile.MapOp)]
    cases, functions = [], dict[str, str]()  # The kernels' names, by their text.
    for place, (name, entry) in enumerate(entries_of(request.module).items()):
        items = [x for launch, x in zip(request.module.launches, request.items, strict=True) if launch.entry == name]
        for lengths in _lengths_to_check(entry):
            made = {number: x for number, x in enumerate(items) if entry.launches[number].is_made_at(lengths)}
            distinct = {id(item): item for item in made.values()}
            texts = {key: "\n".join(_Reference(item, lengths).function()) for key, item in distinct.items()}
            calls = {
                number: functions.setdefault(texts[id(x)], f"kernel{len(functions)}") for number, x in made.items()
            }
            label = ", ".join([entry.name, *(f"{name} {length}" for name, length in lengths.items())])
            cases += [
                "",
                "",
                *_whole(entry, calls, lengths, request.mesh.sizes if request.mesh else ()),
                "",
                "",
                "arguments = {}",
                *_arguments(request, entry, lengths),
            ]
            cases.append(f"CASES.append(Case({label!a}, {place}, arguments, reference))")
    lines = ["", f"JUMPS += {sorted({op.function.data for op in maps if _jumps(op)})}"]
    for text, name in functions.items():
        lines += ["", "", f"def {name}{text}"]
    return fixed + "\n" + "\n".join([*lines, *cases]) + "\n"


def _lengths_to_check(module: Module) -> list[Lengths]:
    """For each range of a length, one that ends within a tile, if the Module allows it."""
    ranges = dict.fromkeys(tuple(launch.kernel.dims.items()) for launch in module.launches if launch.when != TRUE)
    found = []
    for ends in (module.dims | dict(each) for each in ranges or [()]):
        ragged = {name: end - end // 10 for name, end in ends.items()}
        found.append(next((each for each in (ragged, ends) if module.allows(each)), module.dims))
    return list({repr(each): each for each in reversed(found)}.values())


def _arguments(request: Request, module: Module, lengths: Lengths) -> Iterator[str]:
    limits = index_limits(module.interface)
    for key, value in module.arguments.items():
        given = literal(value)
        if isinstance(value, Tensor) and key in module.parameters:
            shape = sizes_at(module.interface.parameters[key].sizes, lengths)
            given = f"Input({shape}, {value.dtype.name!r}, limit={limits.get(key, 0)})"
        elif isinstance(value, Tensor):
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
            name, view = names[launch.bound[own]] + "[chip]" * bool(chips), launch.views.get(own)
            views.append(
                f"view({name}, {tensor.shape}, {view.start}, {view.steps})"
                if view
                else f"{name}.reshape({sizes_at(tensor.sizes, lengths)})"
            )
        statement = f"{call}(device, {', '.join(views)})"
        yield from [f"for chip in np.ndindex{chips}:", f"    {statement}"] if chips else [statement]

    yield f"def reference(device, {', '.join(names[key] for key in inputs)}):"
    yield '    """What the entry point returns, and the arguments that it writes, each with its name."""'
    for key, tensor in module.made.items():
        yield f"    {names[key]} = np.zeros({on_all(tensor.sizes)}, {'float' if tensor.dtype.is_float else 'np.int64'})"
    for number in range(-1, len(module.launches)):
        if number in calls:
            yield from (f"    {line}" for line in launching(module.launches[number], calls[number]))
        yield from (f"    {line}" for line in exchanging(number))
    results = ", ".join(f"({view.name!a}, {names[view.name]}.reshape({on_all(view.shape)}))" for view in module.results)
    written = ", ".join(f"({key!a}, {names[key]})" for key in module.written if key in inputs)
    yield f"    return [{results}], [{written}]"


class _Reference:
    def __init__(self, item: Item, lengths: Lengths) -> None:
        self.kernel, self.options = with_lengths(item.problem.kernel, lengths), item.problem.options
        self.axes = {axis: f"{name}_lanes" for axis, name in identifiers(self.kernel.axes).items()}
        self.tensors = {tensor: f"{name}_tensor" for tensor, name in identifiers(self.kernel.tensors).items()}
        self.values: dict[SSAValue, str] = {}
        self.sizes = {name: axis.block or axis.extent for name, axis in self.kernel.axes.items()}
        # Each step of a loop rounds what it carries, so the reference takes as many as any plan does.
        for version in item.versions:
            for buffer in version.program.buffers.values():
                for axis, size in zip(buffer.layout, buffer.shape, strict=True):
                    if axis in self.kernel.loop_axes:
                        self.sizes[axis] = min(self.sizes[axis], size)
        free = [axis for axis in self.kernel.grid if not self.kernel.axes[axis].block]
        for op in tile.find(self.kernel, tile.ValueOp):
            axes = tile.axes_of(op.result)
            for axis in (axis for axis in free if axis in axes):
                while self.sizes[axis] > 1 and math.prod(map(self.sizes.__getitem__, axes)) > _LARGEST_BLOCK:
                    self.sizes[axis] = -(-self.sizes[axis] // 2)

    def function(self) -> Iterator[str]:
        """Its text after its name."""
        yield f"(device, {', '.join(self.tensors.values())}):"
        yield f"    product = PRODUCT_ERRORS[{self.options.fidelity!r}]"
        for axis, extent in self.kernel.extents.items():
            if axis not in self.kernel.grid:
                yield f"    [{self.axes[axis]}] = {self._blocks(axis, extent)}"
        indent = "    "
        for axis in self.kernel.grid:
            yield f"{indent}for {self.axes[axis]} in {self._blocks(axis, self.sizes[axis])}:"
            indent += "    "
        yield from (indent + line for line in self._block(self.kernel.body.block))

    def _blocks(self, axis: str, size: int) -> str:
        return f"blocks({self.kernel.extents[axis]}, {size}, {list(self.axes).index(axis)}, {len(self.axes)})"

    def _block(self, block: Block) -> Iterator[str]:
        for op in block.ops:
            if isinstance(op, tile.ForOp):
                yield from self._loop(op)
            elif isinstance(op, tile.StoreOp):
                yield self._store(op)
            elif isinstance(op, tile.ValueOp):
                yield f"{self._name(op.result)} = {self._value(op)}"

    def _store(self, op: tile.StoreOp) -> str:
        access = op.access.data
        value = f"device.stored({self._name(op.value)}, {self.kernel.tensors[access.tensor].dtype.name!r})"
        value += "".join(f" + 0 * {self.axes[axis]}" for axis in access.repeats)
        combine = f", np.{COMBINES[access.combine].__name__}" if access.combine else ""
        return f"store({self._place(op)}, {value}{combine})"

    def _loop(self, loop: tile.ForOp) -> Iterator[str]:
        axis = loop.axis.data
        carried = ", ".join(map(self._name, loop.block.args))
        self.values |= dict(zip(loop.final, map(self._name, loop.block.args), strict=True))
        if carried:
            yield f"{carried} = {', '.join(map(self._name, loop.initial))}"
        yield f"for {self.axes[axis]} in {self._blocks(axis, self.sizes[axis])}:"
        yield f"    if {self.axes[axis]}.min() >= np.max({self._index(loop.stop.data)}):"
        yield "        break"
        yield from (f"    {line}" for line in self._block(loop.block))
        if carried:
            yield f"    {carried} = {', '.join(map(self._name, tile.yielded(loop.block)))}"

    def _value(self, op: tile.ValueOp) -> str:
        operands, dtype = list(map(self._name, op.operands)), tile.dtype_of(op.result)
        match op:
            case tile.LoadOp():
                value = f"load({self._place(op)}, {_number(op.access.data.fill, dtype)})"
                if dtype.significand <= bf16.significand:
                    return value
            case tile.ConstantOp():
                return _number(op.value.data, dtype)
            case tile.IndexOp():
                value = self._index(op.index.data)
            case tile.MaskOp():
                return f"np.where({self._index(op.keep.data)}, {operands[0]}, {_number(op.fill.data, dtype)})"
            case tile.DotOp():
                return self._product(op)
            case tile.ReduceOp():
                value = self._reduction(op)
                if op.combine.data in _EXACT:  # Its error would hide an element from a test for equality.
                    return value
            case _:
                assert isinstance(op, tile.MapOp)
                value = self._function(op)
                if dtype.is_float and _is_exact(op):
                    return value
        if not dtype.is_float:
            return f"whole({value}, {dtype.name!r})"
        if dtype is fp8:
            return f"device.stored({value}, 'fp8')"
        is_narrow = self.options.accumulate != "f32" or dtype.significand < f16.significand
        return f"device.cut({value}, {'CUT_ERROR' if is_narrow else 'SOURCE_ERROR'})"

    def _product(self, op: tile.DotOp) -> str:
        sides, held = ", ".join(map(self._spread, op.operands[:2])), f"ROUNDING_ERRORS[{self.options.accumulate!r}]"
        addend, dtype = f" + {self._name(op.addend)}" if op.addend else "", tile.dtype_of(op.result)
        if not dtype.is_float:
            return f"whole(Exact().dot({sides}, {self._over(op)}, 0, 0){addend}, {dtype.name!r})"
        value = f"device.dot({sides}, {self._over(op)}, product, {held})"
        if op.addend:  # The packer adds, and rounds to the nearest.
            return f"device.round({value}{addend}, {held})"
        is_narrow = self.options.accumulate != "f32" or dtype.significand < f16.significand
        return f"device.cut({value}, {'CUT_ERROR' if is_narrow else 'SOURCE_ERROR'})"

    def _reduction(self, op: tile.ReduceOp) -> str:
        lanes, combine = self._spread(op.value), op.combine.data
        rounds = tile.dtype_of(op.result).is_float and combine not in _EXACT
        terms = f"device.cut({lanes}, product)" if rounds else lanes
        reduced = f"np.{COMBINES[combine].__name__}.reduce({terms}, {self._over(op)}, keepdims=True)"
        return f"device.cut({reduced}, CUT_ERROR)" if rounds else reduced

    def _function(self, op: tile.MapOp) -> str:
        function, operands = op.function.data, list(map(self._name, op.operands))
        row = FUNCTIONS[function]
        value = _OPERAND.sub(lambda found: operands[OPERANDS.index(found[0])], row.meaning)
        if not tile.dtype_of(op.result).is_float:
            return value
        if function in GELUS:
            return f"device.shift({value}, FAST_GELU_ERROR)"
        if row.ulps > 0.5:
            kind = self.options.exp if function == "exp" else "accurate"
            return f"device.round({value}, FUNCTION_ERRORS[{kind!r}])"
        return f"device.cut({value}, product)" if function == "mul" else f"1.0 * {value}"

    def _spread(self, value: SSAValue) -> str:
        """A constant has the axes of its type only once it is spread along them."""
        zeros = " + ".join(f"0 * {self.axes[axis]}" for axis in sorted(tile.axes_of(value))) or "0"
        return self._name(value) if isinstance(value.owner, tile.LoadOp) else f"({self._name(value)} + ({zeros}))"

    def _over(self, op: tile.DotOp | tile.ReduceOp) -> tuple[int, ...]:
        return tuple(map(list(self.axes).index, op.over.data))

    def _place(self, op: tile.LoadOp | tile.StoreOp) -> str:
        access = op.access.data
        return (
            f"{self.tensors[access.tensor]}, [{', '.join(map(self._index, access.index))}], {self._index(access.valid)}"
        )

    def _index(self, index: Expr) -> str:
        terms = [self._atom(atom) + (f" * {k}" if k != 1 else "") for atom, k in index.terms]
        return " + ".join([*terms, *([str(index.const)] if index.const or not terms else [])])

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return self.axes[atom]
        if atom.table:
            return f"look_up({self.tensors[atom.table]}, {self._index(atom.args[0])})"
        return f"({_INDEX_FORMS[atom.op].format(*map(self._index, atom.args))})"

    def _name(self, value: SSAValue) -> str:
        return self.values.setdefault(value, f"v{len(self.values)}")


def _number(value: float, dtype: DType) -> str:
    return f"np.float64('{value!r}')" if dtype.is_float else f"np.int64({int(dtype.round(np.asarray(value)))})"


def _is_exact(op: tile.MapOp) -> bool:
    """Whether it passes on a value that the device has already cut as much as it would this one."""
    result = tile.dtype_of(op.result)
    is_widening = all(tile.dtype_of(x).significand <= result.significand for x in op.operands)
    is_of_floats = not any(tile.dtype_of(x).is_integer or isinstance(x.owner, tile.ConstantOp) for x in op.operands)
    return op.function.data in (*_EXACT, "copy") and is_widening and is_of_floats
