"""What a DSL function handles: tensors, indices into them, and the tiles that it loads and computes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from meshfold import dtypes
from meshfold.dtypes import DType, Tensor
from meshfold.errors import Error
from meshfold.frontends.dsl.trace import current, refuse
from meshfold.frontends.indices import as_index, is_condition
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, all_of, expr
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.lengths import Length, Size, as_size
from meshfold.ir.periods import is_inside
from meshfold.ir.ranges import bounds, simplify

Operand: TypeAlias = "Tile | Index | Length | float"
_BITWISE = ("and", "or", "xor")


def _index_method(combine: Callable[[Expr, Expr], Expr], on_tiles: str) -> Callable[[Index, Any], Any]:
    """Integers and indices give an index. With anything else, the index is first made a tile."""

    def method(self: Index, other: Any) -> Any:
        if isinstance(other, Index | Length | int | np.integer):
            return Index(combine(self.expr, index_expr(other)))
        return getattr(as_tile(self), on_tiles)(other)

    return method


@dataclass(frozen=True, eq=False)
class Index:
    """A position along each axis that it names, in every lane of a block; or a condition on those."""

    expr: Expr

    __add__ = _index_method(operator.add, "__add__")
    __radd__ = _index_method(operator.add, "__radd__")
    __sub__ = _index_method(operator.sub, "__sub__")
    __rsub__ = _index_method(lambda a, b: b - a, "__rsub__")
    __mul__ = _index_method(operator.mul, "__mul__")
    __rmul__ = _index_method(operator.mul, "__rmul__")
    __floordiv__ = _index_method(operator.floordiv, "__floordiv__")
    __mod__ = _index_method(operator.mod, "__mod__")
    __lt__ = _index_method(operator.lt, "__lt__")
    __le__ = _index_method(operator.le, "__le__")
    __gt__ = _index_method(operator.gt, "__gt__")
    __ge__ = _index_method(operator.ge, "__ge__")
    __eq__ = _index_method(Expr.equals, "__eq__")
    __ne__ = _index_method(lambda a, b: ~a.equals(b), "__ne__")
    __and__ = _index_method(lambda a, b: _condition(a) & _condition(b), "__and__")
    __or__ = _index_method(lambda a, b: _condition(a) | _condition(b), "__or__")

    def __truediv__(self, other: Operand) -> Tile:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tile:
        return apply("div", other, self)

    def __neg__(self) -> Index:
        return Index(-self.expr)

    def __invert__(self) -> Index:
        return Index(~_condition(self.expr))

    def __bool__(self) -> bool:
        raise refuse("an index differs from lane to lane, so `if` cannot test it. Use mf.where.")


def _condition(value: Expr) -> Expr:
    if not is_condition(value):
        raise refuse(f"&, | and ~ combine comparisons, and {value} is not one.")
    return value


def index_expr(index: object) -> Expr:
    if isinstance(index, Index | Length):
        return index.expr
    if isinstance(index, int | np.integer):
        return expr(int(index))
    if isinstance(index, Tile):
        shapes = {name: parameter.tensor.sizes for name, parameter in current().tensors.items()}
        found = as_index(index.value, shapes, current().extents)
        if found is not None:
            return found
        raise refuse("a tile can be an index only if it is made of loaded integers and axes, with no reduction.")
    raise refuse(f"an index is made of axes and integers, not of {type(index).__name__}.")


def axis_name(axis: object) -> str:
    value = index_expr(axis)
    match value.terms, value.const:
        case ((str(name), 1),), 0:
            return name
    raise refuse(f"expected an axis from mf.grid, mf.loop or mf.axis, and got {value}.")


def _tile_method(function: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    return lambda self, other: apply(function, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class Tile:
    """A block of values. Operations match axes by name; the order matters only to `@` and `T`."""

    value: SSAValue
    axes: tuple[str, ...]

    __array_priority__ = 100  # So that NumPy's scalars leave the operation to the tile.
    __add__, __radd__ = _tile_method("add"), _tile_method("add", swapped=True)
    __sub__, __rsub__ = _tile_method("sub"), _tile_method("sub", swapped=True)
    __mul__, __rmul__ = _tile_method("mul"), _tile_method("mul", swapped=True)
    __truediv__, __rtruediv__ = _tile_method("div"), _tile_method("div", swapped=True)
    __pow__, __rpow__ = _tile_method("pow"), _tile_method("pow", swapped=True)
    __lt__, __gt__ = _tile_method("lt"), _tile_method("lt", swapped=True)
    __le__, __ge__ = _tile_method("le"), _tile_method("le", swapped=True)
    __eq__, __ne__ = _tile_method("eq"), _tile_method("ne")
    __and__, __or__, __xor__ = _tile_method("and"), _tile_method("or"), _tile_method("xor")

    @property
    def dtype(self) -> DType:
        return tile.dtype_of(self.value)

    @property
    def T(self) -> Tile:
        """The same values with the last two axes exchanged."""
        return Tile(self.value, (*self.axes[:-2], *self.axes[:-3:-1]))

    def __floordiv__(self, divisor: int) -> Tile:
        """Of integers, by a positive number."""
        if self.dtype.is_float or not isinstance(divisor, int | Length) or divisor < 1:
            raise refuse(f"`//` and `%` divide integers by a positive number, not {self.dtype} values by {divisor}.")
        # `quotient` rounds toward zero. For a negative x, x // d is that of x + 1, less 1, and neither overflows.
        is_negative = self < 0
        quotient: Tile = apply("quotient", self + is_negative, divisor) - is_negative
        return quotient

    def __mod__(self, divisor: int) -> Tile:
        remainder: Tile = self - self // divisor * divisor
        return remainder

    def __neg__(self) -> Tile:
        return apply("neg", self)

    def __invert__(self) -> Tile:
        return apply("xor", self, True if self.dtype is dtypes.boolean else -1)

    def __abs__(self) -> Tile:
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise refuse("a tile has no value until the kernel runs, so `if` cannot test it. Use mf.where.")

    def __matmul__(self, other: Tile) -> Tile:
        """Sums over this tile's last axis, in f32 (or i32)."""
        if not isinstance(other, Tile) or not self.axes or self.axes[-1] not in other.axes:
            found = other.axes if isinstance(other, Tile) else ()
            raise refuse(
                f"`@` sums over the last of the axes {self.axes}, but the right side has {found}. "
                "Index both with one axis from mf.loop or mf.axis. A number, as from range(), is no axis."
            )
        return contract(self, other, self.axes[-1:])

    def to(self, dtype: object) -> Tile:
        """Rounded to another type."""
        return Tile(current().emit(tile.MapOp("copy", [self.value], dtypes.as_dtype(dtype))).result, self.axes)

    def sum(self, *axes: Index) -> Tile:
        """The sum of this block's lanes along the axes, by default the last."""
        return self._reduce("add", axes)

    def max(self, *axes: Index) -> Tile:
        return self._reduce("max", axes)

    def min(self, *axes: Index) -> Tile:
        return self._reduce("min", axes)

    def _reduce(self, combine: str, axes: Sequence[Index]) -> Tile:
        over = [axis_name(axis) for axis in axes] or self.axes[-1:]
        op = current().emit(tile.ReduceOp(combine, self.value, over, arithmetic_type([self.dtype])))
        return Tile(op.result, tuple(axis for axis in self.axes if axis not in over))


class Varying(Length):
    """A size that each call chooses. Beside a float, or in a true division, it is a tile of one number.

    It refuses a comparison whose outcome depends on the call, as an `if` would take one branch for all.
    """

    __hash__ = Length.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Length | int) and self._decide(self.expr.equals(other))

    def __add__(self, other: Any) -> Any:
        return apply("add", self, other) if isinstance(other, float) else super().__add__(other)

    def __mul__(self, other: Any) -> Any:
        return apply("mul", self, other) if isinstance(other, float) else super().__mul__(other)

    def __sub__(self, other: Any) -> Any:
        return apply("sub", self, other) if isinstance(other, float) else super().__sub__(other)

    __radd__, __rmul__ = __add__, __mul__
    __truediv__, __rtruediv__, __pow__ = _tile_method("div"), _tile_method("div", swapped=True), _tile_method("pow")

    def __bool__(self) -> bool:
        return self != 0

    def _like(self, value: Expr) -> Size:
        return varying([as_size(value)])[0]

    def _undecided(self, need: str) -> Error:
        return refuse(str(super()._undecided(need)))


def varying(sizes: Iterable[Size]) -> tuple[Size, ...]:
    return tuple(Varying(size.expr) if isinstance(size, Length) else size for size in sizes)


def plain(sizes: Iterable[Size]) -> tuple[Size, ...]:
    """The inverse of `varying`."""
    return tuple(as_size(size) if isinstance(size, Length) else size for size in sizes)


def is_always(size: Size, other: Size) -> bool:
    """Whether two sizes are equal in every call."""
    return expr(size) == expr(other)


def contract(left: Tile, right: Tile, over: Sequence[str]) -> Tile:
    op = current().emit(tile.DotOp(left.value, right.value, over, arithmetic_type([left.dtype, right.dtype])))
    return Tile(op.result, tuple(axis for axis in dict.fromkeys(left.axes + right.axes) if axis not in over))


def arithmetic_type(operands: Sequence[DType]) -> DType:
    """Arithmetic runs in 32 bits, however narrow the tensors are."""
    if any(dtype.is_float for dtype in operands):
        return dtypes.f32
    return dtypes.i64 if dtypes.i64 in operands else dtypes.i32


def as_tile(operand: object) -> Tile:
    op: tile.ValueOp
    match operand:
        case Tile():
            return operand
        case Index(expr=index) | Length(expr=index):
            op = tile.IndexOp(index, dtypes.boolean if is_condition(index) else dtypes.i32)
        case bool() | np.bool_():
            op = tile.ConstantOp(int(operand), dtypes.boolean)
        case int() | np.integer():
            op = tile.ConstantOp(int(operand), dtypes.i32 if abs(int(operand)) < 2**31 else dtypes.i64)
        case float() | np.floating():
            op = tile.ConstantOp(float(operand), dtypes.f32)
        case TensorRef():
            raise refuse(f"{operand.name} is a whole tensor. Index it to get a tile, as in {operand.name}[m, n].")
        case _:
            raise refuse(f"expected a tile or a number, and got {type(operand).__name__}.")
    return Tile(current().emit(op).result, tuple(sorted(tile.axes_of(op.result))))


def apply(function: str, *operands: Operand, floats: bool = False) -> Tile:
    tiles = [as_tile(operand) for operand in operands]
    dtype = dtypes.f32 if floats else _result_type(function, [each.dtype for each in tiles])
    op = current().emit(tile.MapOp(function, [each.value for each in tiles], dtype))
    widest_first = sorted(tiles, key=lambda each: -len(each.axes))
    return Tile(op.result, tuple(dict.fromkeys(axis for each in widest_first for axis in each.axes)))


def _result_type(function: str, operands: Sequence[DType]) -> DType:
    values = operands[1:] if function == "select" else operands
    keeps_truths = function in (*_BITWISE, "select") and set(values) == {dtypes.boolean}
    if keeps_truths or FUNCTIONS[function].gives_truth:
        return dtypes.boolean
    dtype = dtypes.f32 if function in ("div", "pow") else arithmetic_type(values)
    if function in _BITWISE and dtype.is_float:
        raise refuse(f"`{function}` needs integers or conditions, not {dtype} values.")
    return dtype


def _predicate(where: Index | Tile | None) -> Expr:
    if isinstance(where, Tile) and where.dtype is dtypes.boolean:
        return index_expr(where)
    return TRUE if where is None else simplify(_condition(index_expr(where)), current().extents)


def _within(position: Expr, size: Size) -> Expr:
    """`0 <= position < size`, without either test if it always holds."""
    trace = current()
    low, high = bounds(position, trace.extents)
    ends_within = high < size if isinstance(size, int) else is_inside(position, TRUE, size, tuple(trace.axes.values()))
    after_start = TRUE if low >= 0 else position >= 0
    before_end = TRUE if ends_within else position < size
    return after_start & before_end


@dataclass(frozen=True, eq=False)
class TensorRef:
    """A tensor outside the cores. Indexing it loads a tile, and assigning to it stores one."""

    name: str
    shape: tuple[Size, ...]
    dtype: DType

    def __str__(self) -> str:
        return str(self.tensor)

    @property
    def tensor(self) -> Tensor:
        return Tensor(plain(self.shape), self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, *shape: Any) -> TensorRef:
        """The same elements in row-major order. A kernel sees each tensor in one shape."""
        wanted = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        size = math.prod(plain(self.shape))
        known = math.prod(extent for extent in plain(wanted) if extent != -1)
        extents = [size // (known or 1) if extent == -1 else extent for extent in plain(wanted)]
        filled = Tensor(extents, self.dtype).sizes
        if math.prod(filled) != size:
            count = size if isinstance(size, Length) else f"{size:,}"
            raise refuse(f"{self.name} has {count} elements, so it cannot take the shape {wanted}.")
        return TensorRef(self.name, varying(filled), self.dtype)

    def __getitem__(self, key: Any) -> Tile:
        return self.load(key)

    def load(self, key: Any, fill: float | None = None, where: Index | Tile | None = None) -> Tile:
        """Lanes where `where` fails give `fill`. Without `where`, so do positions outside the tensor."""
        index, valid = self._index(key), _predicate(where)
        if fill is not None and where is None:
            valid = all_of(map(_within, index, self.tensor.sizes))
        access = Access(self.name, index, valid, fill if fill is not None and valid != TRUE else 0.0)
        op = current().emit(tile.LoadOp(access, self.dtype))
        axes = (axis for each in (*index, valid) for axis in sorted(each.variables))
        return Tile(op.result, tuple(dict.fromkeys(axes)))

    def __setitem__(self, key: Any, value: Operand) -> None:
        self.store(key, value)

    def store(self, key: Any, value: Operand, where: Index | Tile | None = None) -> None:
        stored, access = as_tile(value).value, Access(self.name, self._index(key), _predicate(where))
        # Simplifying an index drops the axes that have one lane, and the value may still have them.
        single = sorted(axis for axis in tile.axes_of(stored) - access.axes if current().extents[axis] == 1)
        current().emit(tile.StoreOp(stored, replace(access, repeats=tuple(single))))

    def _index(self, key: Any) -> tuple[Expr, ...]:
        parts = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, slice) for part in parts):
            raise refuse("name the axis of a whole dimension: `d = mf.axis(d=size)`, then index with d.")
        if len(parts) != self.ndim:
            raise refuse(f"{self.name} is {self}, so it takes {self.ndim} indices, not {len(parts)}.")
        parameter = tile.Parameter.of(self.name, self.tensor)
        seen = current().tensors.setdefault(self.name, parameter)
        if seen != parameter:
            raise refuse(f"{self.name} is used as {seen.tensor} and as {self}. Use one shape throughout.")
        return tuple(
            index if index.is_affine else simplify(index, current().extents) for index in map(index_expr, parts)
        )
