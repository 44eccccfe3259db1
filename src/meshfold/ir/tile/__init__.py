"""The `tile` dialect: what a Kernel computes, on blocks of named axes, with no hardware in sight.

A value is one block along each of its axes. Operations match their operands' axes by name, so there
is no broadcast or transpose to write. A block's size is the Plan's to choose, unless the axis fixes it.

    signature       tensors and axes
    values          the type of a block
    operations      loads, arithmetic, stores and loops
    traversal       finding and changing those
    kernel          the whole
"""

from meshfold.ir.tile.kernel import Kernel, Tile
from meshfold.ir.tile.operations import (
    AllReduceOp,
    CarryingOp,
    ConstantOp,
    DotOp,
    ForOp,
    IndexOp,
    LoadOp,
    MapOp,
    MaskOp,
    ReduceOp,
    StoreOp,
    ValueOp,
    YieldOp,
    names,
    refuse,
    yielded,
)
from meshfold.ir.tile.signature import Axis, Parameter, Signature, SignatureAttr
from meshfold.ir.tile.traversal import (
    detach_all,
    expressions_in,
    find,
    insert_before,
    loops_around,
    replace_held,
    rewrite,
    sources_within,
    tables_in,
    walk,
)
from meshfold.ir.tile.values import BlockOf, TileType, axes_of, dtype_of, tile_type

__all__ = [
    "AllReduceOp",
    "Axis",
    "BlockOf",
    "CarryingOp",
    "ConstantOp",
    "DotOp",
    "ForOp",
    "IndexOp",
    "Kernel",
    "LoadOp",
    "MapOp",
    "MaskOp",
    "Parameter",
    "ReduceOp",
    "Signature",
    "SignatureAttr",
    "StoreOp",
    "Tile",
    "TileType",
    "ValueOp",
    "YieldOp",
    "axes_of",
    "detach_all",
    "dtype_of",
    "expressions_in",
    "find",
    "insert_before",
    "loops_around",
    "names",
    "refuse",
    "replace_held",
    "rewrite",
    "sources_within",
    "tables_in",
    "tile_type",
    "walk",
    "yielded",
]
