"""Arithmetic on shapes, and on the expressions by which a node names its own elements."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from meshfold.errors import Error
from meshfold.frontends.graph.nodes import Node, Shape, dimension
from meshfold.ir.expr import Expr, expr
from meshfold.ir.lengths import Size, capacity
from meshfold.ir.ranges import Extents, simplify

TILE_EDGE = 32
"""The side of the tiles that layouts are chosen for."""


def lanes_of(shape: Sequence[Size]) -> list[Expr]:
    """The index that takes each element of a node of this shape where it is: `d0`, `d1` and so on."""
    return [dimension(d) for d in range(len(shape))]


def by_dimension(index: Iterable[Expr]) -> dict[str, Expr]:
    """What to substitute in a node's expressions, to have them at this index."""
    return {str(dimension(d)): at for d, at in enumerate(index)}


def extents_of(shape: Sequence[Size]) -> dict[str, int]:
    """The ranges of `lanes_of(shape)`. None is empty, as anything at all could be proved of that."""
    return {str(dimension(d)): max(capacity(size), 1) for d, size in enumerate(shape)}


def flat(index: Sequence[Expr], shape: Sequence[Size], extents: Extents | None = None) -> Expr:
    """The offset in row-major order. With `extents`, it is simplified for them."""
    offset = sum((at * math.prod(shape[d + 1 :]) for d, at in enumerate(index)), expr(0))
    return simplify(offset, extents) if extents else offset


def with_size(shape: Sequence[Size], axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def along(axis: int, rank: int, size: Size = -1) -> Shape:
    """The shape in which a vector broadcasts along one of so many dimensions."""
    return tuple(size if d == axis else 1 for d in range(rank))


def axis_of(x: Node, axis: int) -> int:
    """Counted from the first. As in PyTorch, a scalar may be taken to have one dimension."""
    rank = max(x.rank, 1)
    if not -rank <= axis < rank:
        raise Error(f"a tensor of shape {x.shape} has no dimension {axis}")
    return int(axis) % rank


def broadcast_shape(*shapes: Shape) -> Shape:
    last_first = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = set(sizes) - {1}
        if len(longer) > 1:
            raise Error(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
        last_first.append(longer.pop() if longer else 1)
    return tuple(reversed(last_first))


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
