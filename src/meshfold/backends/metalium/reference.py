"""`check.py`: the fixed part in `support/check.py`, then each Kernel as NumPy code."""

import math
import re
from collections.abc import Iterator

from xdsl.ir import Block, SSAValue

from meshfold.backends.names import identifiers, literal
from meshfold.backends.request import Item, Request
from meshfold.dtypes import Tensor, boolean, f32
from meshfold.ir import tile
from meshfold.ir.expr import Atom, Expr
from meshfold.ir.functions import FUNCTIONS, OPERANDS
from meshfold.ir.module import Module

_LARGEST_BLOCK = 1 << 22
_ON_TRUTHS = {name: f"np.logical_{name}(x, y)" for name in ("and", "or", "xor")}
"""Here truths are 0.0 and 1.0, as they are on the device."""
_OPERAND = re.compile(rf"\b({'|'.join(OPERANDS)})\b")
_INDEX_FORMS = {
    **{sign: f"({{}}) {sign} ({{}})" for sign in ("*", "//", "%", "<<")},
    **{"min": "np.minimum({}, {})", "max": "np.maximum({}, {})", "select": "np.where({}, {}, {})"},
    **{"neg": "1 * ({} < 0)", "zero": "1 * ({} == 0)", "and": "({}) & ({})", "or": "({}) | ({})"},
}


def check_source(request: Request, fixed: str) -> str:
    module, lines = request.module, [""]
    for key, value in module.arguments.items():
        is_tensor = isinstance(value, Tensor)
        given = f"Input({value.shape}, is_truth={value.dtype is boolean})" if is_tensor else literal(value)
        lines.append(f"ARGUMENTS[{key!a}] = {given}")
    maps = [op for item in request.items for op in tile.find(item.problem.kernel, tile.MapOp)]
    lines.append(f"JUMPS += {sorted({op.function.data for op in maps if FUNCTIONS[op.function.data].jumps})}")
    for number, item in enumerate(request.items):
        lines += ["", "", *_Reference(item).function(f"launch{number}")]
    lines += ["", "", *_whole(module), "", "", "def main(op):", "    return run(op, reference)"]
    return fixed + "\n" + "\n".join(lines) + "\n"


def _whole(module: Module) -> Iterator[str]:
    inputs = [key for key, value in module.arguments.items() if isinstance(value, Tensor)]
    names = {key: f"{name}_tensor" for key, name in identifiers([*inputs, *module.made]).items()}
    yield f"def reference(device, {', '.join(names[key] for key in inputs)}):"
    yield '    """What the entry point returns, and the arguments that it writes."""'
    for key, tensor in module.made.items():
        yield f"    {names[key]} = np.zeros({tensor.shape})"
    written: dict[str, str] = {}
    for number, launch in enumerate(module.launches):
        kernel, bound = launch.kernel, launch.bound
        views = (f"{names[bound[own]]}.reshape({tensor.shape})" for own, tensor in kernel.tensors.items())
        yield f"    launch{number}(device, {', '.join(views)})"
        written |= {bound[own]: names[bound[own]] for own in kernel.outputs if bound[own] in inputs}
    results = ", ".join(f"{names[view.name]}.reshape({view.shape})" for view in module.results)
    yield f"    return [{results}], {{{', '.join(f'{key!a}: {name}' for key, name in written.items())}}}"


class _Reference:
    def __init__(self, item: Item) -> None:
        self.kernel, self.options = item.problem.kernel, item.problem.options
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

    def function(self, name: str) -> Iterator[str]:
        yield f"def {name}(device, {', '.join(self.tensors.values())}):"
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
                dtype = self.kernel.tensors[op.access.data.tensor].dtype.name
                yield f"{self._place(op)} = device.stored({self._name(op.value)}, {dtype!r})"
            elif isinstance(op, tile.ValueOp):
                yield f"{self._name(op.result)} = {self._value(op)}"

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
        narrow = self.options.accumulate != "f32"
        match op:
            case tile.LoadOp():
                value = self._place(op)
                if dtype is not f32:
                    return value
            case tile.ConstantOp():
                return f"np.float64('{op.value.data!r}')"
            case tile.IndexOp():
                value = self._index(op.index.data)
            case tile.MaskOp():
                return f"np.where({self._index(op.keep.data)}, {operands[0]}, float('{op.fill.data!r}'))"
            case tile.DotOp():
                sides, held = ", ".join(map(self._spread, op.operands[:2])), self.options.accumulate
                value = f"device.dot({sides}, {self._over(op)}, product, ROUNDING_ERRORS[{held!r}])"
                if op.addend:  # The packer adds, and rounds to the nearest.
                    return f"device.round({value} + {operands[2]}, ROUNDING_ERRORS[{held!r}])"
            case tile.ReduceOp():
                lanes = self._spread(op.value)
                reduced = f"device.cut({lanes}, product).sum" if op.combine.data == "add" else f"{lanes}.max"
                value = f"device.cut({reduced}({self._over(op)}, keepdims=True), CUT_ERROR)"
            case _:
                assert isinstance(op, tile.MapOp)
                value = self._function(op.function.data, operands)
        if not dtype.is_float:
            return f"1.0 * (({value}) != 0)" if dtype is boolean else f"1.0 * ({value})"
        return f"device.cut({value}, {'CUT_ERROR' if narrow or dtype.significand < 11 else 'SOURCE_ERROR'})"

    def _function(self, function: str, operands: list[str]) -> str:
        row = FUNCTIONS[function]
        value = _OPERAND.sub(lambda found: operands[OPERANDS.index(found[0])], _ON_TRUTHS.get(function, row.meaning))
        if row.ulps > 0.5:
            kind = self.options.exp if function == "exp" else "accurate"
            return f"device.round({value}, FUNCTION_ERRORS[{kind!r}])"
        return f"device.cut({value}, product)" if function == "mul" else value

    def _spread(self, value: SSAValue) -> str:
        """A constant has the axes of its type only once it is spread along them."""
        zeros = " + ".join(f"0 * {self.axes[axis]}" for axis in sorted(tile.axes_of(value)))
        return self._name(value) if isinstance(value.owner, tile.LoadOp) else f"({self._name(value)} + ({zeros}))"

    def _over(self, op: tile.DotOp | tile.ReduceOp) -> tuple[int, ...]:
        return tuple(map(list(self.axes).index, op.over.data))

    def _place(self, op: tile.LoadOp | tile.StoreOp) -> str:
        access = op.access.data
        return f"{self.tensors[access.tensor]}[{', '.join(map(self._index, access.index)) or '()'}]"

    def _index(self, index: Expr) -> str:
        terms = [self._atom(atom) + (f" * {k}" if k != 1 else "") for atom, k in index.terms]
        return " + ".join([*terms, *([str(index.const)] if index.const or not terms else [])])

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return self.axes[atom]
        return f"({_INDEX_FORMS[atom.op].format(*map(self._index, atom.args))})"

    def _name(self, value: SSAValue) -> str:
        return self.values.setdefault(value, f"v{len(self.values)}")
