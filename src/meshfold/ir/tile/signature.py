"""What a Kernel declares: its tensors and its axes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.irdl import irdl_attr_definition

from meshfold.dtypes import DType, Tensor
from meshfold.ir.attributes import RecordAttr
from meshfold.ir.expr import ZERO, Expr
from meshfold.ir.lengths import Size, as_lengths, as_sizes, capacity


class Axis(NamedTuple):
    name: str
    extent: int
    block: int = 0
    """The one block size for which the kernel is right, or 0 if it is right for all."""
    length: Expr = ZERO
    """If each call chooses how many elements there are. Then `extent` is the most."""

    @staticmethod
    def of(name: str, size: Size, block: int = 0) -> Axis:
        return Axis(name, capacity(size), block, *as_lengths([size]))

    @property
    def varies(self) -> bool:
        return self.length != ZERO


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    lengths: tuple[Expr, ...] = ()
    """Its shape in a call, if that varies. It is then dense in that shape, and `shape` is the largest."""

    @staticmethod
    def of(name: str, tensor: Tensor) -> Parameter:
        return Parameter(name, tensor.shape, tensor.dtype, as_lengths(tensor.sizes))

    @property
    def tensor(self) -> Tensor:
        return Tensor(as_sizes(self.shape, self.lengths), self.dtype)


@dataclass(frozen=True)
class Signature:
    tensors: tuple[Parameter, ...]
    axes: tuple[Axis, ...]
    grid: tuple[str, ...]
    """The parallel axes. An axis that is neither here nor a loop's is taken whole."""
    ordered: tuple[str, ...] = ()
    """Tensors whose elements one block of the grid may store and then touch again, in the order written."""
    padded: tuple[str, ...] = ()
    """Tensors with room for each axis's extent. Past its length they hold nothing, so a store may run on there."""


@irdl_attr_definition
class SignatureAttr(RecordAttr[Signature]):
    name = "tile.signature"
