"""How an access's blocks lie in their tensor's pages, on a core with a packer. Blocks may be arrays of candidates."""

import math
from functools import lru_cache

import numpy as np

from meshfold.ir.access import UNIT
from meshfold.ir.expr import TRUE, expr, var
from meshfold.ir.walks import TileWalk
from meshfold.plan.grid import Grid
from meshfold.plan.plan import Placement
from meshfold.plan.problem import NamedAccess, Problem
from meshfold.plan.tiling import Count, Loop, Tiling, ceil_div, round_up


def tiles_together(tiling: Tiling, access: NamedAccess, placement: Placement) -> tuple[Count, Count]:
    """The rows and columns of tiles that are contiguous in both a page and a slot, wherever the block is."""
    problem, (height, width) = tiling.problem, tiling.problem.machine.tile
    if placement.page == (height, width) or not _is_direct(problem, access):
        return 1, 1
    layout, sizes = access.access.layout, problem.padded_shape(access.access.tensor)[1:]
    block = tiling.shape(layout, problem.machine.leaf)[-2:]
    rows, columns = (
        side if page >= size else np.gcd(_spacing(tiling, axis, side), page)
        for axis, side, page, size in zip(layout[-2:], block, placement.page, sizes, strict=True)
    )
    has_whole_rows = (columns == block[1]) & (columns == placement.page[1])
    return np.where(has_whole_rows, rows // height, 1), columns // width


def _spacing(tiling: Tiling, axis: str, block: Count) -> Count:
    """What every block's start is a multiple of."""
    leaf = tiling.problem.machine.leaf
    level = tiling.levels[leaf]
    if level.spread(axis) == 1 or not tiling.is_blocked(axis, level):
        return block
    return np.gcd(block, round_up(tiling.cuts[Loop(axis, leaf)].share, tiling.problem.granules[axis]))


def _is_direct(problem: Problem, access: NamedAccess) -> bool:
    """Whether a block is a plain rectangle of its tensor's tiles, at the place that its last two axes give."""
    transfers, plane = problem.transfers, access.access.layout[-2:]
    if not transfers.are_walked or len(problem.levels) > 1 or access.stays_in_place or access.access.combine:
        return False
    walk = transfers.walk(access.access, access.is_store)
    if not isinstance(walk, TileWalk) or not transfers.is_plain(access.access, access.is_store):
        return False
    is_fixed = problem.lengths.keys().isdisjoint(plane) and not transfers.storage[access.access.tensor].lengths
    corner = [expr(0) if axis == UNIT else var(axis) for axis in plane]
    return is_fixed and access.access.valid == TRUE and [walk.row, walk.column] == corner


def lies_in_place(tiling: Tiling, access: NamedAccess, placement: Placement | None) -> Count:
    """Whether each core's blocks are its own shard of the tensor, in the order of the shard's tiles."""
    problem, leaf = tiling.problem, tiling.problem.machine.leaf
    if placement is None or problem.level_of(placement) != leaf or not _is_direct(problem, access):
        return False
    level, plane = tiling.levels[leaf], access.access.layout[-2:]
    is_alone = len(problem.accesses_of(access.access.tensor)) == 1
    is_unshared = not tiling.stages(access, leaf) and not level.moves[access.name].ahead
    if not is_alone or not is_unshared or problem.stops or not _fold_follows_pages(tiling, access, placement):
        return False

    *matrices, rows, columns = tiling.shape(access.access.layout, leaf)
    is_in_order = (columns == placement.page[1]) | (placement.page[0] == problem.machine.tile[0])
    is_in_order &= math.prod(matrices) == 1  # Another access may make a block a whole tile long along the stack.
    if len(access.sites) > 1:  # Equal loads become one only where their loops take a single step.
        is_in_order &= tiling.trips(tiling.steps(access.loops)) == 1
    for axis, block, page, edge in zip(plane, (rows, columns), placement.page, problem.machine.tile, strict=True):
        cut = tiling.cuts.get(Loop(axis, leaf))
        is_in_order &= (round_up(cut.share, edge) if cut else block) == page
        is_in_order &= (page % block == 0) & (cut is None or tiling.is_blocked(axis, level) | (cut.trips == 1))
    return is_in_order


def _fold_follows_pages(tiling: Tiling, access: NamedAccess, placement: Placement) -> bool:
    """Whether each core works within one matrix of the stack, and stands where its page is dealt."""
    problem, leaf = tiling.problem, tiling.problem.machine.leaf
    layout, walk = access.access.layout, problem.transfers.walk(access.access, access.is_store)
    assert isinstance(walk, TileWalk)
    stack, rows, _ = problem.padded_shape(access.access.tensor)
    outer = layout[:-2]
    if len(outer) > 1 or walk.matrix != sum(map(var, outer), expr(0)):
        return False
    if math.prod(map(tiling.levels[leaf].spread, outer)) != stack:
        return False
    strides: tuple[int, ...] = placement.pitch, 1
    if outer:
        strides = ceil_div(rows, placement.page[0]) * placement.pitch, *strides
    return _owns_its_page(tiling.grids[leaf], layout, strides, problem.machine.array(leaf).shape[0])


@lru_cache(maxsize=1024)
def _owns_its_page(grid: Grid, layout: tuple[str, ...], strides: tuple[int, ...], array_columns: int) -> bool:
    """`strides` are how far the deal of pages advances along each axis."""
    everyone = np.arange(grid.used)
    ranks = (grid.rank(everyone, grid.dimensions_of(axis)) for axis in layout)
    pages = sum(rank * stride for rank, stride in zip(ranks, strides, strict=True))
    x, y = grid.place(everyone)
    return bool((pages == y * array_columns + x).all())
