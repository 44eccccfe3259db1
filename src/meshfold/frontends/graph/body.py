"""A kernel of a model while its tensors are still flat. `tensors.py` gives them rows."""

from dataclasses import dataclass, field

from xdsl.ir import Block

from meshfold.frontends.graph.nodes import Node, Shape
from meshfold.frontends.graph.positions import Position
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, var
from meshfold.ir.lengths import Size
from meshfold.support.forking import cached_property


@dataclass(eq=False)
class Body:
    title: str
    labels: list[str] = field(default_factory=list)
    """The source's operators that it carries out, its own first."""
    block: Block = field(default_factory=Block)
    extents: dict[str, int] = field(default_factory=dict)
    lengths: dict[str, Size] = field(default_factory=dict)
    """Of the axes that vary."""
    single: set[str] = field(default_factory=set)
    """The axes by which a mask or a loop's end is looked up. A block has one lane of each."""
    dense: dict[str, Shape] = field(default_factory=dict)
    """The caller's tensors whose shapes vary. Those are not padded, so it sees them in these very shapes."""
    is_in_place: bool = False
    """Whether it changes only part of its result."""
    grid: list[str] = field(default_factory=list)
    tensors: dict[Node, str] = field(default_factory=dict)
    """Named by their order, so that like layers give the very same kernel."""
    positions: dict[tuple[str, Expr, Expr], Position] = field(default_factory=dict)
    """By the tensor, the offset and the predicate of each access."""
    flat: set[str] = field(default_factory=set)
    """The tensors that it sees as one row, whatever shape others give them."""

    @property
    def batch(self) -> list[str]:
        return [axis for axis in self.grid if axis.startswith("b")]

    @property
    def accesses(self) -> list[tile.LoadOp | tile.StoreOp]:
        """In order, so the store of its result is the last."""
        return [op for op in tile.walk(self.block) if isinstance(op, tile.LoadOp | tile.StoreOp)]

    @cached_property
    def reduces_its_products(self) -> bool:
        """Whether one loop both multiplies and reduces, as an attention's does. It then keeps much for each row."""
        loops = tile.find(self.block, tile.ForOp)
        return any(any(tile.find(loop, tile.DotOp)) and any(tile.find(loop, tile.ReduceOp)) for loop in loops)


def axis_names(rank: int) -> list[str]:
    """Those of a batch, and then the rows and the columns."""
    return [*(f"b{d}" for d in range(rank - 2)), *"mn"[:rank]]


def write_copy(source: Node, target: Node, space: Shape) -> Body:
    """Copies the elements in order, as blocks of `space`."""
    names = axis_names(len(space))
    extents = {name: size for name, size in zip(names, space, strict=True) if size > 1}
    position = Position(space, tuple(var(name) * (name in extents) for name in names))
    extents = extents or {"m": 1}
    body, offset = Body("copy", extents=extents, grid=list(extents)), position.offset(extents)
    body.tensors = {source: "x0", target: "y"}
    body.positions = {(name, offset, TRUE): position for name in ("x0", "y")}
    load = tile.LoadOp(Access("x0", (offset,)), source.dtype)
    body.block.add_ops([load, tile.StoreOp(load.result, Access("y", (offset,)))])
    return body
