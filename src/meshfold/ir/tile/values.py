"""The type of a Kernel's values: a block along each of some named axes."""

from collections.abc import Iterable
from typing import NamedTuple

from xdsl.ir import SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition

from meshfold.dtypes import DType
from meshfold.ir.attributes import RecordAttr


class BlockOf(NamedTuple):
    axes: tuple[str, ...]
    dtype: DType


@irdl_attr_definition
class TileType(RecordAttr[BlockOf], TypeAttribute):
    name = "tile.block"


def tile_type(axes: Iterable[str], dtype: DType) -> TileType:
    return TileType(BlockOf(tuple(sorted(set(axes))), dtype))


def axes_of(*values: SSAValue) -> frozenset[str]:
    return frozenset(axis for value in values for axis in _block_of(value).axes)


def dtype_of(value: SSAValue) -> DType:
    return _block_of(value).dtype


def _block_of(value: SSAValue) -> BlockOf:
    assert isinstance(value.type, TileType)
    return value.type.data
