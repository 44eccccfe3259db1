"""Members of a level's logical grid, as the physical positions that operations name."""

from meshfold.ir.expr import Expr, ExprLike, expr
from meshfold.ir.flow import Peers
from meshfold.plan.grid import Dimensions
from meshfold.plan.nest import Nest


def one_member(nest: Nest, level: str, dimensions: Dimensions, rank: ExprLike) -> Peers:
    """The instance with the given rank in the running instance's group."""
    grid = nest.grids[level]
    x, y = grid.position(nest.simplify(grid.member(grid.own, dimensions, expr(rank))))
    return Peers(level, nest.simplify(x), nest.simplify(y))


def whole_group(nest: Nest, level: str, dimensions: Dimensions) -> Peers:
    first, lattice = one_member(nest, level, dimensions, 0), nest.grids[level].lattice(dimensions)
    assert lattice
    return Peers(level, first.x, first.y, *lattice)


def own_rank(nest: Nest, level: str, dimensions: Dimensions) -> Expr:
    grid = nest.grids[level]
    return nest.simplify(grid.rank(grid.own, dimensions))
