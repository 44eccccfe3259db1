"""The functions that a DSL kernel calls as `mf.NAME`."""

from collections.abc import Callable, Sequence
from typing import Any

from meshfold.dtypes import as_dtype, f32
from meshfold.frontends.dsl.trace import current, refuse
from meshfold.frontends.dsl.values import Index, Operand, TensorRef, Tile, apply, as_tile, axis_name, contract, varying
from meshfold.frontends.indices import truth_of
from meshfold.ir import tile
from meshfold.ir.expr import var
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.lengths import Length


def empty(shape: Sequence[int], dtype: object, name: str = "out") -> TensorRef:
    """A new tensor for the kernel to fill and return. Plans refer to it by `name`."""
    trace, unique, number = current(), name, 1
    while unique in trace.names:
        number += 1
        unique = f"{name}{number}"
    trace.names.append(unique)
    sizes = (size if isinstance(size, Length) else int(size) for size in shape)
    return TensorRef(unique, varying(sizes), as_dtype(dtype))


def axis(**axes: int) -> Any:
    """Axes that are never cut into blocks, such as a head's dimension: one index, or a tuple of them."""
    for name, extent in axes.items():
        current().declare(name, extent)
    indices = tuple(Index(var(name)) for name in axes)
    return indices[0] if len(indices) == 1 else indices


def full(axes: Index | Sequence[Index], value: float, dtype: object = "f32") -> Tile:
    """A tile of one value, along the given axes."""
    names = tuple(map(axis_name, [axes] if isinstance(axes, Index) else axes))
    return Tile(current().emit(tile.ConstantOp(value, as_dtype(dtype), names)).result, names)


def zeros(axes: Index | Sequence[Index], dtype: object = "f32") -> Tile:
    return full(axes, 0, dtype)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Tile:
    """Chooses lane by lane. A condition on indices costs nothing in blocks where it holds throughout."""
    if isinstance(condition, Index) and isinstance(if_false, float):
        kept = as_tile(if_true)
        if kept.dtype is f32:
            op = current().emit(tile.MaskOp(kept.value, truth_of(condition.expr), if_false))
            return Tile(op.result, tuple(dict.fromkeys([*kept.axes, *sorted(condition.expr.variables)])))
    return apply("select", condition, if_true, if_false)


def dot(left: Tile, right: Tile, *axes: Index) -> Tile:
    """The sum of `left * right` over the axes, on the matrix unit."""
    return contract(as_tile(left), as_tile(right), [axis_name(each) for each in axes])


def maximum(a: Operand, b: Operand) -> Tile:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Tile:
    return apply("min", a, b)


def require(condition: bool, message: str) -> None:
    """Refuses the kernel's arguments with `message` unless `condition` holds."""
    if not condition:
        raise refuse(message)


def _elementwise(function: str) -> Callable[..., Tile]:
    def call(x: Operand, *more: Operand) -> Tile:
        arity = FUNCTIONS[function].arity
        if 1 + len(more) != arity:
            raise refuse(f"mf.{function} takes {arity} values, not {1 + len(more)}.")
        return apply(function, x, *more, floats=True)

    return call


ELEMENTWISE = {name: _elementwise(name) for name, row in FUNCTIONS.items() if row.is_public}
