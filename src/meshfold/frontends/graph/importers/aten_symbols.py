"""Run-time lengths as PyTorch's symbols, while it traces, and its symbols as lengths afterwards."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from meshfold.dtypes import Tensor
from meshfold.ir.expr import FALSE, TRUE, Expr, all_of, dim, expr, maximum, minimum, product
from meshfold.ir.lengths import Dim, Length, Lengths, Size, Undecided, as_size

_OPERATIONS: dict[str, Callable[..., Expr]] = {
    "Add": lambda *terms: sum(terms, expr(0)),
    "Mul": lambda *factors: product(factors),
    **dict.fromkeys(("Pow", "PowByNatural"), lambda base, power: product([base] * power.const)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: expr(as_size(a) // as_size(b))),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Min": minimum,
    "Max": maximum,
    "Equality": Expr.equals,
    "Unequality": lambda a, b: ~a.equals(b),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *tests: all_of(tests),
    "Or": lambda *tests: reduce(operator.or_, tests),
    "Not": operator.invert,
    "BooleanTrue": lambda: TRUE,
    "BooleanFalse": lambda: FALSE,
}
"""By the names of SymPy's classes."""


def usual_length(most: int) -> int:
    """One to trace at. PyTorch takes 0 and 1 for special. The maximum may be too, as some tensor's whole dimension."""
    return max(2, most - 1)


class Symbols:
    """A trace takes the branches that the `hints` take, and notes on what conditions those are right."""

    def __init__(self, dims: Lengths, hints: Lengths | None = None) -> None:
        self.maxima, self.environment = dict(dims), ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True)
        self._values: dict[str, Any] = {}
        self._names: dict[Any, str] = {}
        for number, (name, most) in enumerate(dims.items()):
            hint, source = (hints or {}).get(name, usual_length(most)), ConstantSource(f"length{number}")
            symbol = self.environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self._values[name] = self.environment.create_symintnode(symbol, hint=hint, source=source)
            self._names[symbol] = name

    def stand_in(self, value: Tensor | Length, order: Sequence[int] = ()) -> Any:
        """What is traced in place of a tensor or a number. `order` has the dimensions by falling stride."""
        if isinstance(value, Length):
            return _evaluated(value.expr, self._values)
        sizes = [_evaluated(expr(size), self._values) for size in value.sizes]
        with self.mode:
            dtype = getattr(torch, value.dtype.numpy_name)
            return torch.empty_permuted(sizes, tuple(order or range(len(sizes))), dtype=dtype)

    def limit(self, name: str) -> float:
        """The most that the trace is right for."""
        symbol = next(symbol for symbol, own in self._names.items() if own == name)
        return float(self.environment.var_to_range[symbol].upper)

    def is_fixed(self, name: str) -> bool:
        return not isinstance(self.size(self._values[name]), Length)

    def tighten(self) -> None:
        self.maxima = {name: math.floor(min(most, self.limit(name))) for name, most in self.maxima.items()}

    def size(self, value: Any) -> Size:
        return value if isinstance(value, int) else as_size(self._expression(value.node.expr))

    def shape(self, tensor: Any) -> tuple[Size, ...]:
        return tuple(map(self.size, tensor.shape))

    @property
    def conditions(self) -> list[Expr]:
        """But for those that only say that a size is not 1, which PyTorch's export passes over too."""
        guards = (self.environment.replace(guard.expr) for guard in self.environment.guards)
        tests = (guard for guard in guards if not (type(guard).__name__ == "Unequality" and guard.rhs == 1))
        return list(map(self._expression, tests))

    @property
    def equalities(self) -> list[Expr]:
        """For the lengths that the trace found to follow from others."""
        return [
            dim(name, most).equals(self.size(self._values[name]))
            for name, most in self.maxima.items()
            if self.size(self._values[name]) != Dim(name, most)
        ]

    def _expression(self, value: Any) -> Expr:
        if value in self._names:
            return dim(self._names[value], self.maxima[self._names[value]])
        if getattr(value, "is_Integer", False):
            return expr(int(value))
        if (operation := _OPERATIONS.get(type(value).__name__)) is None:
            raise Undecided(f"{value} is not a size that meshfold can follow. Give the sizes as numbers.")
        return operation(*map(self._expression, value.args))


def _evaluated(value: Expr, symbols: Mapping[str, Any]) -> Any:
    total = value.const
    for atom, factor in value.terms:
        assert not isinstance(atom, str)
        if atom.dim:
            total = total + symbols[atom.dim] * factor
        else:
            operation = {"*": operator.mul, "//": operator.floordiv, "%": operator.mod}[atom.op]
            total = total + operation(*(_evaluated(argument, symbols) for argument in atom.args)) * factor
    return total
