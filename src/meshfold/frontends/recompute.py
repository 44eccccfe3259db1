"""Makes a value again from its loads, with other positions along its axes.

Values line up by the names of their axes, so no operation moves data between lanes. A front end that
needs a value reshaped, shifted or along a second axis computes it there instead.
"""

from collections.abc import Callable, Mapping

from xdsl.ir import Operation, SSAValue

from meshfold.frontends.draft import change_expressions, rename_visited_axes, substitute_in_type, values_defined_by
from meshfold.ir import tile
from meshfold.ir.expr import Expr
from meshfold.ir.tile import axes_of


def recomputation(value: SSAValue, positions: Mapping[str, Expr]) -> list[Operation] | None:
    """The operations to repeat, each after those that it uses. None if one of them cannot be."""
    found: dict[Operation, None] = {}
    renames = only_renames(positions)

    def visit(each: SSAValue) -> bool:
        op = each.owner
        if op in found or axes_of(each).isdisjoint(positions):
            return True
        if not isinstance(op, Operation) or any(tile.find(op, tile.StoreOp)):
            return False
        if op.regions and not renames and not all(_is_lane_wise(inner, positions) for inner in op.walk()):
            return False
        if not _can_stand_at(op, positions):
            return False
        operands = (operand for inner in op.walk() for operand in inner.operands)
        if not all(visit(operand) for operand in operands if not op.is_ancestor(operand.owner)):
            return False
        found[op] = None
        return True

    return list(found) if visit(value) else None


def only_renames(positions: Mapping[str, Expr]) -> bool:
    return all(position.is_affine and str(position) in position.variables for position in positions.values())


def _is_lane_wise(op: Operation, positions: Mapping[str, Expr]) -> bool:
    """Whether, within a loop, it keeps the lanes of these axes apart, and can take them at other positions."""
    if isinstance(op, tile.DotOp | tile.ReduceOp):
        return positions.keys().isdisjoint(op.over.data)
    if isinstance(op, tile.ForOp):
        return positions.keys().isdisjoint(op.stop.data.variables)
    return _can_stand_at(op, positions)


def _can_stand_at(op: Operation, positions: Mapping[str, Expr]) -> bool:
    """Only an access may look up its lanes' positions."""
    return not isinstance(op, tile.IndexOp | tile.MaskOp) or not any(at.lookups for at in positions.values())


def recompute(
    value: SSAValue,
    positions: Mapping[str, Expr],
    emit: Callable[[Operation], object],
    copies: dict[SSAValue, SSAValue] | None = None,
) -> SSAValue:
    """`value` where each axis stands at its new position. `copies` shares the work between calls."""
    copies = {} if copies is None else copies
    ops = recomputation(value, positions)
    assert ops is not None
    for op in ops:
        if op.results[0] not in copies:
            copy = op.clone(copies)
            emit(copy)
            for inner in list(copy.walk()):
                _move(inner, positions)
            copies.update(zip(op.results, copy.results, strict=True))
    return copies.get(value, value)


def _move(op: Operation, positions: Mapping[str, Expr]) -> None:
    change_expressions(op, lambda value: value.substitute(positions))
    rename_visited_axes(op, positions)
    for value in values_defined_by(op):
        substitute_in_type(value, positions)
