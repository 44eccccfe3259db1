"""A Kernel as NumPy code for `check.py`, with a disturbance wherever the device's arithmetic rounds or cuts."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from xdsl.ir import Block, SSAValue

from meshfold.backends.names import identifiers
from meshfold.backends.python import indented
from meshfold.backends.request import Item, Version
from meshfold.dtypes import DType, bf16, f16, fp8
from meshfold.ir import tile
from meshfold.ir.binding import with_lengths
from meshfold.ir.expr import Atom, Expr
from meshfold.ir.functions import COMBINES, FUNCTIONS, GELUS, OPERANDS
from meshfold.ir.lengths import Lengths
from meshfold.plan.tiling import ceil_div

_LARGEST_BLOCK = 1 << 22
"""In lanes, each of which is a float64: 32 MiB for one value."""
_EXACT = ("max", "min", "fmax", "fmin", "select", "neg", "abs")
"""These give one of their operands, or its opposite, so they round nothing."""
_OPERAND = re.compile(rf"\b({'|'.join(OPERANDS)})\b")
_INDEX_FORMS = {
    **{sign: f"({{}}) {sign} ({{}})" for sign in ("*", "//", "%", "<<")},
    **{"min": "np.minimum({}, {})", "max": "np.maximum({}, {})", "select": "np.where({}, {}, {})"},
    **{"neg": "1 * ({} < 0)", "zero": "1 * ({} == 0)", "and": "({}) & ({})", "or": "({}) | ({})"},
}


class Reference:
    """Each axis is a dimension of every array, and a block is the array of its positions along one."""

    def __init__(self, item: Item, lengths: Lengths) -> None:
        self.kernel, self.options = with_lengths(item.problem.kernel, lengths), item.problem.options
        self.axes = {axis: f"{name}_lanes" for axis, name in identifiers(self.kernel.axes).items()}
        self.tensors = {tensor: f"{name}_tensor" for tensor, name in identifiers(self.kernel.tensors).items()}
        self.values: dict[SSAValue, str] = {}
        self.sizes = {name: axis.block or axis.extent for name, axis in self.kernel.axes.items()}
        """Of a block, along each axis."""
        self._match_steps(item.versions)
        self._halve_large_blocks()

    def _match_steps(self, versions: Sequence[Version]) -> None:
        """Each step of a loop rounds what it carries, so the reference takes as many as any plan does."""
        for version in versions:
            for buffer in version.program.buffers.values():
                for axis, size in zip(buffer.layout, buffer.shape, strict=True):
                    if axis in self.kernel.loop_axes:
                        self.sizes[axis] = min(self.sizes[axis], size)

    def _halve_large_blocks(self) -> None:
        free = [axis for axis in self.kernel.grid if not self.kernel.axes[axis].block]
        for op in tile.find(self.kernel, tile.ValueOp):
            axes = tile.axes_of(op.result)
            for axis in (axis for axis in free if axis in axes):
                while self.sizes[axis] > 1 and math.prod(self.sizes[each] for each in axes) > _LARGEST_BLOCK:
                    self.sizes[axis] = ceil_div(self.sizes[axis], 2)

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
        yield from indented(self._block(loop.block))
        if carried:
            yield f"    {carried} = {', '.join(map(self._name, tile.yielded(loop.block)))}"

    def _value(self, op: tile.ValueOp) -> str:
        operands, dtype = list(map(self._name, op.operands)), tile.dtype_of(op.result)
        match op:
            case tile.LoadOp():
                value = f"load({self._place(op)}, {_number(op.access.data.fill, dtype)})"
                if dtype.significand <= bf16.significand:  # The registers hold all of its bits.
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
        return self._cut(value, dtype)

    def _cut(self, value: str, dtype: DType) -> str:
        """As a float is, on its way through the registers."""
        is_narrow = self.options.accumulate != "f32" or dtype.significand < f16.significand
        return f"device.cut({value}, {'CUT_ERROR' if is_narrow else 'SOURCE_ERROR'})"

    def _product(self, op: tile.DotOp) -> str:
        sides, dtype = f"{self._spread(op.lhs)}, {self._spread(op.rhs)}", tile.dtype_of(op.result)
        held = f"ROUNDING_ERRORS[{self.options.accumulate!r}]"
        addend = f" + {self._name(op.addend)}" if op.addend else ""
        if not dtype.is_float:
            return f"whole(Exact().dot({sides}, {self._over(op)}, 0, 0){addend}, {dtype.name!r})"
        value = f"device.dot({sides}, {self._over(op)}, product, {held})"
        if op.addend:  # The packer adds, and rounds to the nearest.
            return f"device.round({value}{addend}, {held})"
        return self._cut(value, dtype)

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
        if index.const or not terms:
            terms.append(str(index.const))
        return " + ".join(terms)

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
