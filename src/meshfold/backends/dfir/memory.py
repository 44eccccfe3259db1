"""Views of memory, and the address generator's loads, stores and transfers on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import AffineMapAttr, AffineSetAttr, MemRefType
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.ir.affine import AffineConstraintExpr, AffineConstraintKind, AffineExpr, AffineMap, AffineSet

from meshfold.backends.dfir.builder import Builder, name_hint
from meshfold.backends.dfir.dialects import agen, dataflow
from meshfold.backends.dfir.dialects.syntax import identity_map
from meshfold.backends.dfir.vectors import element_type, vector_type
from meshfold.dtypes import DType
from meshfold.ir.expr import FALSE, Expr, ExprLike, expr

_ZERO = AffineExpr.constant(0)


class Element(NamedTuple):
    view: SSAValue
    dtype: DType
    place: tuple[Expr, ...]

    def moved(self, by: ExprLike) -> "Element":
        """Along its row."""
        return self._replace(place=(*self.place[:-1], self.place[-1] + by))


def view(code: Builder, unit: SSAValue, start: SSAValue, shape: Sequence[int], dtype: DType, name: str) -> SSAValue:
    """Row-major."""
    offset = sum((AffineExpr.dimension(d) * math.prod(shape[d + 1 :]) for d in range(len(shape))), _ZERO)
    op = dataflow.ViewOp(
        operands=[unit, start],
        attributes={"layout_map": AffineMapAttr(AffineMap(len(shape), 0, (offset,)))},
        result_types=[MemRefType(element_type(dtype), shape)],
    )
    return code.pure(op, name_hint(name))


def load(code: Builder, first: Element, count: int, dimension: int = -1) -> SSAValue:
    """`count` elements along one dimension."""
    rank = len(first.place)
    op = agen.VectorLoadOp(
        operands=[first.view, list(map(code.index, first.place)), None],
        attributes={"affine_map": identity_map(rank), **_lanes("load", rank, count, dimension)},
        result_types=[vector_type(first.dtype, count)],
    )
    return code.add(op).vector


def store(code: Builder, vector: SSAValue, first: Element, count: int) -> None:
    rank = len(first.place)
    attributes = {"affine_map": identity_map(rank), **_lanes("store", rank, count)}
    code.add(
        agen.VectorStoreOp(operands=[vector, first.view, list(map(code.index, first.place))], attributes=attributes)
    )


def copy_row(code: Builder, source: Element, target: Element, count: ExprLike, lanes: int) -> None:
    """Whole vectors, then what is left.

    A transfer's steps advance both of its ends by one stride, so it never goes on to another row.
    """
    vectors, rest = (code.simplify(part) for part in (expr(count) // lanes, expr(count) % lanes))
    _transfer(code, source, target, vectors, lanes)
    if rest.is_const:  # One short vector, if any.
        steps, width = expr(min(rest.const, 1)), rest.const
    else:  # A vector's length is part of its type, so these go one by one.
        steps, width = rest, 1
    _transfer(code, source.moved(vectors * lanes), target.moved(vectors * lanes), steps, width)


def _transfer(code: Builder, source: Element, target: Element, steps: Expr, lanes: int) -> None:
    if steps == FALSE:
        return
    time = AffineExpr.dimension(0)
    symbols = [] if steps.is_const else [code.index(steps)]
    last = AffineExpr.symbol(0) - 1 if symbols else AffineExpr.constant(steps.const - 1)
    attributes: dict[str, Attribute] = {
        "time_set": AffineSetAttr(AffineSet(1, len(symbols), _up_to(time, last))),
        "time_order": identity_map(1),
    }
    for verb, end, element in (("load", "src", source), ("store", "dst", target)):
        rank = len(element.place)
        attributes |= {f"{end}_map": identity_map(rank), **_lanes(verb, rank, lanes)}
        attributes[f"{verb}_time_addr_map"] = AffineMapAttr(AffineMap(1, 0, (*[_ZERO] * (rank - 1), time * lanes)))
    with code.when(steps > 0):
        indices = [list(map(code.index, element.place)) for element in (source, target)]
        body = Region(Block([agen.YieldOp()], arg_types=[vector_type(source.dtype, lanes)]))
        operands = [source.view, target.view, *indices, symbols, None]
        code.add(agen.TransferOp(operands=operands, attributes=attributes, regions=[body]))


def _lanes(verb: str, rank: int, count: int, dimension: int = -1) -> dict[str, Attribute]:
    lasts = [count - 1 if d == dimension % rank else 0 for d in range(rank)]
    tests = (
        test for d, last in enumerate(lasts) for test in _up_to(AffineExpr.dimension(d), AffineExpr.constant(last))
    )
    return {f"{verb}_set": AffineSetAttr(AffineSet(rank, 0, tuple(tests))), f"{verb}_order": identity_map(rank)}


def _up_to(position: AffineExpr, last: AffineExpr) -> tuple[AffineConstraintExpr, ...]:
    if last == _ZERO:
        return (AffineConstraintExpr(AffineConstraintKind.eq, position, _ZERO),)
    return tuple(AffineConstraintExpr(AffineConstraintKind.ge, side, _ZERO) for side in (position, last - position))
