"""Gives each stored node one shape, as a matrix, and turns the flat accesses of all its kernels into windows of it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from meshfold.dtypes import Tensor
from meshfold.errors import verifying
from meshfold.frontends.graph.body import Body, write_copy
from meshfold.frontends.graph.nodes import Input, Node, Shape
from meshfold.frontends.graph.planes import align_planes, plane_for
from meshfold.frontends.graph.positions import Position
from meshfold.frontends.graph.shapes import TILE_EDGE
from meshfold.ir import tile
from meshfold.ir.access import UNIT, Access
from meshfold.ir.attributes import AccessAttr, location
from meshfold.ir.expr import Expr, expr
from meshfold.ir.ranges import bounds_where, rejoined, simplify
from meshfold.ir.simplify import infer_combines
from meshfold.ir.text import structure_of
from meshfold.ir.tile import Axis, Kernel, Parameter, Signature
from meshfold.ir.verify import check_extents, verify_kernel

# The cost of a layout is the base-2 logarithm of how many times slower it makes an access.
_GATHERED = 8
"""A request for each element, where a plain access makes one for some hundreds."""
_BY_ROWS = 2
"""A request for each row of a tile, which is still a run of elements."""
_BATCH_AS_ROWS = 7
"""Worse than tiles that are mostly padding, which is at most 5, and better than a gather."""
_TURNED = 0.5
"""A vector that lies across its result is transposed. That only breaks ties."""


class _Site(NamedTuple):
    body: Body
    op: tile.LoadOp | tile.StoreOp

    @property
    def position(self) -> Position:
        access = self.op.access.data
        return self.body.positions[access.tensor, access.index[0], access.valid]

    def seen(self, width: int) -> Access:
        """Its access, if the tensor's rows are this long."""
        access = self.op.access.data
        return replace(access, index=_index(access.index[0], self.position, width, tuple(self.body.extents.items())))

    def is_irregular(self, width: int) -> bool:
        """Whether it divides an axis, and would still be no window of such rows."""
        seen = self.seen(width)
        lacks_a_side = len(seen.axes) > 1 and UNIT in seen.layout[-2:]
        return not self.op.access.data.index[0].is_affine and (seen.is_gather or seen.moves_by_rows or lacks_a_side)

    def takes_batch_as_rows(self, seen: Access) -> bool:
        """A block would then hold a whole tile's rows of sequences or heads, each with products of its own."""
        return self.body.reduces_its_products and seen.layout[-2] in self.body.batch


def _sites(bodies: Sequence[Body]) -> dict[Node, list[_Site]]:
    sites: defaultdict[Node, list[_Site]] = defaultdict(list)
    for body in bodies:
        nodes = {name: node for node, name in body.tensors.items()}
        for op in body.accesses:
            if op.access.data.tensor not in body.dense:
                sites[nodes[op.access.data.tensor]].append(_Site(body, op))
    return sites


def _width(node: Node, sites: Sequence[_Site], is_tiled: bool, moves_by_runs: bool = False) -> int:
    """The length of a row is the one at which the accesses move most easily."""
    views = [node.shape, *(site.position.shape for site in sites)]
    widths = dict.fromkeys(math.prod(view[d:]) for view in views for d in reversed(range(len(view))))

    def cost(width: int) -> float:
        return sum(_layout_cost(site, width, is_tiled, moves_by_runs) for site in sites)

    return min([*widths, 1], key=cost)


def with_copies(bodies: Sequence[Body]) -> list[Body]:
    """Where tiles move only whole, a kernel that reduces its products copies a tensor whose rows are its batch."""
    before, after = defaultdict[Body, list[Body]](list), defaultdict[Body, list[Body]](list)
    for node, sites in _sites(bodies).items():
        if not any(site.body.reduces_its_products for site in sites):
            continue
        width = _width(node, sites, is_tiled=True)
        for site in sites:
            body, seen = site.body, site.seen(width)
            if site.takes_batch_as_rows(seen) and node in body.tensors:
                head = math.gcd(body.extents.get(seen.layout[-1], 1), width)
                space = node.size // width, width // head, head
                private = Input(space, node.dtype, (), "copy")
                body.tensors = {private if each is node else each: name for each, name in body.tensors.items()}
                is_result = isinstance(site.op, tile.StoreOp)
                copy = write_copy(private, node, space) if is_result else write_copy(node, private, space)
                copy.labels = body.labels[:1]
                (after if is_result else before)[body].append(copy)
    return [each for body in bodies for each in (*before[body], body, *after[body])]


def choose_shapes(
    bodies: Sequence[Body], is_tiled: bool, moves_by_runs: bool, widths: Mapping[Node, int]
) -> dict[Node, Shape]:
    shapes: dict[Node, Shape] = {node: (1, node.size) for body in bodies for node in body.tensors}
    for node, sites in _sites(bodies).items():
        if moves_by_runs:
            sites = _without_irregular(node, sites)
        width = widths.get(node) or _width(node, sites, is_tiled, moves_by_runs)
        shapes[node] = node.size // width, width
        for site in sites:
            site.op.access = AccessAttr(site.seen(width))
    if moves_by_runs:
        for body in bodies:
            align_planes(body)
    return shapes


def _without_irregular(node: Node, sites: list[_Site]) -> list[_Site]:
    """A kernel to which no width gives windows of a tensor sees it flat, and lays its blocks along the longest runs."""
    regular = []
    for body, own in groupby(sites, key=lambda site: site.body):
        together = list(own)
        if not all(site.is_irregular(_width(node, [site], is_tiled=True)) for site in together):
            regular += together
            continue
        body.flat.add(body.tensors[node])
        for site in together:
            access = site.op.access.data
            site.op.access = AccessAttr(replace(access, index=(expr(0), *access.index), plane=plane_for(access, body)))
    return regular


@lru_cache(maxsize=1024)  # A model's like layers ask the same.
def _index(offset: Expr, position: Position, width: int, axes: tuple[tuple[str, int], ...]) -> tuple[Expr, Expr]:
    """The row and the column of an offset, in rows of this width, with as little dividing as can be."""
    extents = dict(axes)
    rows = math.prod(position.shape) // width
    if any(math.prod(position.shape[d:]) == width for d in range(len(position.shape) + 1)):
        row, column = position.within((rows, width), extents)
        if (row.is_affine and column.is_affine) or not offset.is_affine:
            return rejoined(row), rejoined(column)
    row, column = offset.divided(width)
    low, high = bounds_where(column, position.facts(), extents)
    if low // width == high // width:  # The columns never pass the end of a row.
        return row + low // width, column - low // width * width
    return simplify(offset // width, extents), simplify(offset % width, extents)


def _layout_cost(site: _Site, width: int, is_tiled: bool, moves_by_runs: bool) -> float:
    body, seen = site.body, site.seen(width)
    if is_tiled and site.takes_batch_as_rows(seen):
        return _BY_ROWS if moves_by_runs else _BATCH_AS_ROWS
    rows, columns = (body.extents.get(axis, 1) for axis in seen.layout[-2:])
    whole = sorted((body.extents[axis] for axis in seen.axes), reverse=True)
    could_fill = math.prod(min(size, TILE_EDGE) for size in whole[:2])
    fills = min(rows, TILE_EDGE) * min(columns, TILE_EDGE)
    is_turned = len(seen.axes) == 1 and (seen.layout[-2] == "m") != ("m" in seen.axes)
    padding = math.log2(could_fill / fills)
    return _GATHERED * seen.is_gather + _BY_ROWS * seen.moves_by_rows + padding + _TURNED * is_turned


def finished(body: Body, shapes: dict[Node, Shape], known: dict[object, Kernel]) -> Kernel:
    """Equal layers get the very same kernel, which is kept in `known`."""
    used = tile.tables_in(body.block) | {op.access.data.tensor for op in body.accesses}

    def parameter(node: Node, name: str) -> Parameter:
        shape = (1, node.size) if name in body.flat else shapes[node]
        return Parameter.of(name, Tensor(body.dense.get(name, shape), node.dtype))

    parameters = tuple(parameter(node, name) for node, name in body.tensors.items() if name in used)
    axes = tuple(Axis.of(name, size, int(name in body.single)) for name, size in (body.extents | body.lengths).items())
    padded = ("y",) if body.lengths and not body.is_in_place and "y" not in body.dense else ()
    kernel = Kernel(body.title, Signature(parameters, axes, tuple(body.grid), padded=padded), body.block)
    first = known.setdefault(structure_of(kernel), kernel)
    if first is not kernel:
        return first
    kernel.location = location(body.labels[0], 1)
    infer_combines(kernel)
    check_extents(kernel)
    with verifying("fusion"):
        verify_kernel(kernel)
    return kernel
