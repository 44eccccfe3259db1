"""What the lifter knows of a value: an expression of where it stands, or data."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from meshfold.dtypes import DType, as_dtype
from meshfold.ir import tile
from meshfold.ir.expr import Expr

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Symbolic:
    """Integers, conditions, or pointers into `tensor`, in terms of program ids, counters, lanes and lookups."""

    expr: Expr
    shape: Shape
    dtype: DType
    tensor: str = ""


@dataclass(frozen=True)
class Data:
    """A value of the Kernel, with the axis along each dimension, or '' where it does not vary."""

    value: SSAValue
    shape: Shape
    dims: tuple[str, ...]
    as_bits: bool = False
    """Whether the source sees these floats as integers. Those are worked out only if they are computed with."""

    @property
    def dtype(self) -> DType:
        """As the source sees it."""
        held = tile.dtype_of(self.value)
        return as_dtype(f"i{held.bits}") if self.as_bits else held

    @property
    def held(self) -> "Data":
        """The values themselves, which for bits are the floats."""
        return replace(self, as_bits=False)


Known = Symbolic | Data
Apply = Callable[..., Known]
"""As `Lifter.apply`."""
Step = Callable[[list[Known]], list[Known]]
"""A loop's body: the carried values in, and their next values out."""
NumberedStep = Callable[[Expr, list[Known]], list[Known]]
"""The same, given the number of the step too."""
