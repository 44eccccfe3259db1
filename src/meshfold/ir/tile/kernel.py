"""The Kernel, and the dialect's list of operations."""

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Dialect, Region
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, region_def, traits_def
from xdsl.traits import NoTerminator

from meshfold.dtypes import Tensor
from meshfold.ir.attributes import AccessAttr, ExprAttr, NamesAttr, NumberAttr
from meshfold.ir.expr import Expr, expr
from meshfold.ir.lengths import dims_of
from meshfold.ir.tile.operations import (
    AllReduceOp,
    ConstantOp,
    DotOp,
    ForOp,
    IndexOp,
    LoadOp,
    MapOp,
    MaskOp,
    ReduceOp,
    StoreOp,
    YieldOp,
)
from meshfold.ir.tile.signature import Axis, Signature, SignatureAttr
from meshfold.ir.tile.traversal import expressions_in, find, tables_in
from meshfold.ir.tile.values import TileType


@irdl_op_definition
class Kernel(IRDLOperation):
    """Runs its body once for each block of the grid, in any order."""

    name = "tile.kernel"
    title = prop_def(StringAttr)
    signature = prop_def(SignatureAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    assembly_format = "$title $signature $body attr-dict"

    def __init__(self, title: str, signature: Signature, body: Block) -> None:
        super().__init__(
            properties={"title": StringAttr(title), "signature": SignatureAttr(signature)}, regions=[Region(body)]
        )

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {parameter.name: parameter.tensor for parameter in self.signature.data.tensors}

    @property
    def axes(self) -> dict[str, Axis]:
        return {axis.name: axis for axis in self.signature.data.axes}

    @property
    def extents(self) -> dict[str, int]:
        return {axis.name: axis.extent for axis in self.signature.data.axes}

    @property
    def lengths(self) -> dict[str, Expr]:
        """For the axes whose lengths each call chooses."""
        return {axis.name: axis.length for axis in self.signature.data.axes if axis.varies}

    @property
    def dims(self) -> dict[str, int]:
        """The run-time lengths that it takes, in order, with their maxima."""
        shapes = (length for parameter in self.signature.data.tensors for length in parameter.lengths)
        return dict(sorted(dims_of([*self.lengths.values(), *shapes, *expressions_in(self)]).items()))

    @property
    def grid(self) -> tuple[str, ...]:
        return self.signature.data.grid

    @property
    def loop_axes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(loop.axis.data for loop in find(self, ForOp)))

    @property
    def splittable_loops(self) -> dict[str, list[ForOp]]:
        """Those whose blocks a plan may spread over cores, by axis. A norm has several, one for each pass."""
        passes: dict[str, list[ForOp]] = {}
        for loop in find(self, ForOp):
            passes.setdefault(loop.axis.data, []).append(loop)
        return {
            axis: loops
            for axis, loops in passes.items()
            if any(loop.combine.blocks for loop in loops) and all(map(self._can_split, loops))
        }

    def runs_to_its_end(self, loop: ForOp) -> bool:
        """Whether a loop visits every block of its axis."""
        return loop.stop.data == expr(self.extents[loop.axis.data])

    def _can_split(self, loop: ForOp) -> bool:
        """It gathers values that can be merged, or else each of its steps stores elements of its own."""
        axis, stores = loop.axis.data, [store.access.data for store in find(loop, StoreOp)]
        if loop.parent_op() is not self or not self.runs_to_its_end(loop):
            return False
        if loop.initial:
            return bool(loop.combine.blocks) and not stores
        is_apart = all(axis in access.separating(self.extents) and not access.combine for access in stores)
        return is_apart and not self.signature.data.ordered

    @property
    def accesses(self) -> list[LoadOp | StoreOp]:
        return [op for op in self.walk() if isinstance(op, LoadOp | StoreOp)]

    @property
    def tables(self) -> frozenset[str]:
        """The tensors of integers that indices, predicates and loop bounds look up."""
        return tables_in(self)

    @property
    def outputs(self) -> list[str]:
        written = {store.access.data.tensor for store in find(self, StoreOp)}
        return [name for name in self.tensors if name in written]


Tile = Dialect(
    "tile",
    [Kernel, ConstantOp, IndexOp, LoadOp, StoreOp, MapOp, MaskOp, DotOp, ReduceOp, ForOp, AllReduceOp, YieldOp],
    [SignatureAttr, TileType, ExprAttr, NumberAttr, NamesAttr, AccessAttr],
)
