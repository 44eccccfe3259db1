"""A compute group as one assignment."""

from collections.abc import Collection, Mapping

from xdsl.ir import SSAValue

from meshfold.backends.code import enclosed
from meshfold.backends.gpu.values import (
    TYPES,
    Value,
    aligned,
    apply,
    as_operand,
    constant,
    converted,
    permuted,
    typed,
    working,
)
from meshfold.backends.gpu.writer import PREDICATES, Dimensions, Writer
from meshfold.backends.interface import unexpected
from meshfold.dtypes import DType, bf16, boolean, f16, f32, fp8, i8, i32
from meshfold.ir import flow, tile
from meshfold.ir.expr import FALSE, TRUE, Expr
from meshfold.ir.functions import identity

_REDUCTIONS = {
    "add": "tl.sum({}, {})",
    "mul": "tl.reduce({}, {}, multiply)",
    "max": "reduce_max({}, {})",
    "min": "reduce_min({}, {})",
    "fmax": "tl.max({}, {})",
    "fmin": "tl.min({}, {})",
}


class Computer:
    def __init__(self, code: Writer, buffers: Mapping[str, flow.Buffer], zero_padded: Collection[str]) -> None:
        """`zero_padded` names the buffers whose lanes past an axis hold 0. In the others they may hold anything."""
        self.code, self.buffers, self.zero_padded = code, buffers, zero_padded

    def held(self, name: str) -> Value:
        buffer = self.buffers[name]
        return Value(self.code.variable(name), buffer.dtype, self.code.dimensions(buffer.layout))

    def assign(self, name: str, value: Value) -> None:
        """A variable keeps one shape and type, as Triton's loops demand."""
        target = self.held(name)
        value, shape = converted(value, target.dtype), self.code.shape(target.dimensions)
        if value.number is not None:
            value = typed(value, shape)
        elif set(value.dimensions) != set(target.dimensions):
            value = value._replace(text=f"tl.broadcast_to({value.text}, {shape})")
        self.code.line(f"{target.text} = {value.text}")

    def compute(self, op: flow.ComputeOp) -> None:
        """The first step of a loop adds too: its target is cleared beforehand."""
        name, adds = op.pack.slot.data.buffer, op.pack.accumulate.data != FALSE
        target, root = self.held(name), op.pack.value.owner
        if adds and isinstance(root, tile.DotOp):
            self.assign(name, self._dot(root, target.dimensions, target))
            return
        value = self._value(op.pack.value, target.dimensions)
        self.assign(name, apply(op, "add", [target, value], target.dtype) if adds else value)

    def mask(self, op: flow.MaskOp) -> None:
        name = op.slot.data.buffer
        target = self.held(name)
        arguments = [
            self._index(op.keep.data, boolean, target.dimensions),
            target,
            constant(op.fill.data, target.dtype),
        ]
        self.assign(name, apply(op, "select", arguments, target.dtype))

    def _value(self, value: SSAValue, dimensions: Dimensions) -> Value:
        dtype = tile.dtype_of(value)
        match op := value.owner:
            case flow.UnpackOp():
                return aligned(self.held(op.slot.data.buffer), dimensions)
            case tile.ConstantOp():
                return constant(op.value.data, dtype)
            case tile.IndexOp():
                return self._index(op.index.data, dtype, dimensions)
            case tile.MapOp():
                arguments = [self._value(argument, dimensions) for argument in op.arguments]
                return apply(op, op.function.data, arguments, dtype, self.code.problem.options.exp == "fast")
            case tile.DotOp():
                return self._dot(op, dimensions)
            case tile.ReduceOp():
                return aligned(self._reduce(op), dimensions)
        assert isinstance(op, tile.ValueOp)
        raise unexpected(op, "the Triton back end")

    def _index(self, index: Expr, dtype: DType, dimensions: Dimensions) -> Value:
        index = self.code.known(index)
        if index.is_const:
            return constant(index.const, dtype)
        text, own = self.code.over(index, dimensions), tuple(axis for axis in dimensions if axis in index.variables)
        if index.call and index.call.op in PREDICATES:
            return converted(Value(text if dimensions else f"truth({text})", boolean, own), dtype)
        return converted(Value(f"{enclosed(text)}.to({TYPES[working(dtype)]})", working(dtype), own), dtype)

    def _operand(self, value: SSAValue, over: Collection[str], dtype: DType, fill: float) -> Value:
        """One side of a dot or a reduction, with `fill` in the lanes that it must ignore."""
        name, inside = _buffer_of(value), self.code.inside(over)
        held = converted(self.held(name), dtype)
        if inside == TRUE or (not fill and name in self.zero_padded):
            return held
        other = as_operand(constant(fill, dtype))
        masked = f"tl.where({self.code.over(inside, held.dimensions)}, {held.text}, {other.text})"
        return held._replace(text=masked)

    def _reduce(self, op: tile.ReduceOp) -> Value:
        dtype, combine = tile.dtype_of(op.result), op.combine.data
        kind = working(dtype, tile.dtype_of(op.value))
        operand = self._operand(op.value, op.over.data, kind, identity(combine, kind))
        if not kind.is_float and combine in ("max", "min"):
            combine = f"f{combine}"  # There is no NaN to pass on.
        return converted(_reduced(operand, combine, op.over.data), dtype)

    def _dot(self, op: tile.DotOp, dimensions: Dimensions, addend: Value | None = None) -> Value:
        dtype, over = tile.dtype_of(op.result), op.over.data
        left, right = (self.held(_buffer_of(side)).dimensions for side in (op.lhs, op.rhs))
        summed = tuple(axis for axis in left if axis in over)
        batch = tuple(axis for axis in left if axis in right and axis not in over)
        rows = tuple(axis for axis in left if axis not in right)
        columns = tuple(axis for axis in right if axis not in left)
        kind = working(dtype)
        unit = _unit_type({tile.dtype_of(op.lhs), tile.dtype_of(op.rhs)}, kind)
        if not (summed and rows and columns and unit):  # `tl.dot` cannot do it, so it is a product and then a sum.
            joint = (*batch, *rows, *summed, *columns)
            terms = [aligned(self._operand(side, over, kind, 0), joint) for side in (op.lhs, op.rhs)]
            product = _reduced(apply(op, "mul", terms, kind)._replace(dimensions=joint), "add", over)
        else:
            lhs = self._matrices(self._operand(op.lhs, over, unit, 0), batch, rows, summed)
            rhs = self._matrices(self._operand(op.rhs, over, unit, 0), batch, summed, columns)
            own = (*batch, *rows, *columns)
            is_flat = max(map(len, (batch, rows, columns))) == 1
            if addend and is_flat and (addend.dimensions, addend.dtype) == (own, kind):
                return Value(f"dot({lhs}, {rhs}, {addend.text})", kind, own)
            text = f"dot({lhs}, {rhs})"
            product = Value(text if is_flat else f"tl.reshape({text}, {self.code.shape(own)})", kind, own)
        product = aligned(converted(product, dtype), dimensions)
        return apply(op, "add", [addend, product], addend.dtype) if addend else product

    def _matrices(self, value: Value, *groups: Dimensions) -> str:
        """`value` with one dimension for each group of axes."""
        text = permuted(value, sum(groups, ())).text
        if max(map(len, groups)) == 1:
            return text
        sizes = [" * ".join(map(self.code.width, group)) for group in groups if group]
        return f"tl.reshape({text}, [{', '.join(sizes)}])"


def _buffer_of(value: SSAValue) -> str:
    assert isinstance(value.owner, flow.UnpackOp)
    return value.owner.slot.data.buffer


def _unit_type(sides: set[DType], total: DType) -> DType | None:
    """The narrowest type that `tl.dot` takes and that holds both sides exactly, if it can give a `total`."""
    if total is not f32:
        return i8 if total is i32 and sides <= {i8, boolean} else None
    holders = {fp8: {fp8}, f16: {f16, fp8, i8}, bf16: {bf16, fp8, i8}}
    return next((dtype for dtype, held in holders.items() if sides <= held), f32)


def _reduced(value: Value, combine: str, over: Collection[str]) -> Value:
    text = value.text
    for place, axis in reversed(list(enumerate(value.dimensions))):
        if axis in over:
            text = _REDUCTIONS[combine].format(text, place)
    return Value(text, value.dtype, tuple(axis for axis in value.dimensions if axis not in over))
