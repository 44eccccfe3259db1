"""Writes one group of nodes as the body of a Kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import DType, f32
from meshfold.frontends.graph.body import Body
from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.fusion import LONGEST_WHOLE, Group, stored_at
from meshfold.frontends.graph.nodes import Attention, Map, Node, Product, Reduce, Reindex, Reshape, Shape, in_order
from meshfold.frontends.graph.positions import Position
from meshfold.frontends.indices import as_index
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, expr, var
from meshfold.ir.functions import identity
from meshfold.ir.simplify import simplify_block, widen_types
from meshfold.ir.tile import axes_of, dtype_of

Op = TypeVar("Op", bound=Operation)
_TITLES = {Product: "matmul", Attention: "attention", Reduce: "reduce"}


def write_body(group: Group, lowest: float) -> Body:
    """`lowest` is where a running maximum starts: the least finite number that the accumulator holds."""
    shape = tuple(size for size in group.root.shape if size > 1)
    if group.anchor:
        spaces = [group.anchor.shape]
        if isinstance(group.anchor, Reduce):
            spaces.append(_shape_of_rows(group.anchor))
    elif group.row:
        lead = next((shape[:d] for d in range(len(shape)) if math.prod(shape[d:]) == group.row), ())
        spaces = [(group.root.size // group.row, group.row), (*(lead or (group.root.size // group.row,)), group.row)]
    else:
        spaces = [(math.prod(shape[:-1]), *shape[-1:]), (*shape[:-2], math.prod(shape[-2:])), shape or (1,)]
    bodies = []
    for space in dict.fromkeys(spaces):
        bodies.append(body := _Writer(group, lowest).write(space))
        if not _layout_cost(body):
            break
    return min(bodies, key=_layout_cost)


def _shape_of_rows(reduction: Reduce) -> Shape:
    """The dimensions that were joined to make a reduction's rows."""
    matrix = reduction.operands[0]
    shape = matrix.operands[0].shape if isinstance(matrix, Reshape) else matrix.shape
    return next(
        (shape[:d] for d in range(len(shape), 0, -1) if math.prod(shape[:d]) == reduction.size), reduction.shape
    )


def _layout_cost(body: Body) -> int:
    """Accesses that divide an axis, and of those, ones that never step along the last."""
    last = body.grid[-1]
    offsets = [offset for _, offset, _ in body.positions if not offset.is_affine and not offset.lookups]
    return sum(1 + (last in offset.variables and not offset.coefficient(last)) for offset in offsets)


@dataclass
class _Scope:
    axis: str
    block: Block
    values: dict[object, SSAValue] = field(default_factory=dict)


class _Writer:
    def __init__(self, group: Group, lowest: float) -> None:
        self.group, self.lowest = group, lowest
        without_anchor = "rows" if group.row else "elementwise"
        self.body = Body(_TITLES[type(group.anchor)] if group.anchor else without_anchor)
        self.extents, self.scopes = self.body.extents, [_Scope("", self.body.block)]

    def write(self, space: Shape) -> Body:
        group = self.group
        names = [*(f"b{d}" for d in range(len(space) - 2)), *"mn"[: len(space)]]
        if isinstance(group.anchor, Attention):
            names[-1] = "e"
        position = Position(space, tuple(map(self._axis, names, space)))
        is_whole = group.row or (isinstance(group.anchor, Attention) and space[-1] <= LONGEST_WHOLE)
        self.body.grid += [name for name in names[: -1 if is_whole else None] if name in self.extents] or ["m"]
        self.extents.setdefault(self.body.grid[0], 1)

        def store(*_: SSAValue) -> list[SSAValue]:
            value = self._value(group.views[0].operands[0] if group.views else group.root, position)
            self.body.tensors[group.root] = "y"
            access = self._access("y", stored_at(group.views, position, self.extents))
            self.scopes[-1].block.add_op(tile.StoreOp(value, access))
            return []

        if group.row:
            self._loop("n", [], store)
        else:
            store()
        widen_types(self.body.block)
        simplify_block(self.body.block)
        return self.body

    def _axis(self, name: str, extent: int) -> Expr:
        if extent == 1:
            return expr(0)
        self.extents[name] = extent
        return var(name)

    @contextmanager
    def _outermost(self, axes: frozenset[str]) -> Iterator[_Scope]:
        """Steps out of the loops that a value does not depend on."""
        kept = self.scopes
        self.scopes = kept[: 1 + max((n for n, scope in enumerate(kept) if scope.axis in axes), default=0)]
        yield self.scopes[-1]
        self.scopes = kept

    def _emit(self, op: tile.ValueOp) -> SSAValue:
        self.scopes[-1].block.add_op(op)
        return op.result

    def _apply(self, function: str, *operands: SSAValue) -> SSAValue:
        return self._emit(tile.MapOp(function, operands, dtype_of(operands[0])))

    def _loop(
        self, axis: str, initial: Sequence[SSAValue], step: Callable[..., list[SSAValue]], stop: Expr | None = None
    ) -> Sequence[SSAValue]:
        self.scopes = [*self.scopes, _Scope(axis, block := Block(arg_types=[value.type for value in initial]))]
        block.add_op(tile.YieldOp(step(*block.args)))
        self.scopes = self.scopes[:-1]
        self.scopes[-1].block.add_op(
            loop := tile.ForOp(axis, expr(self.extents[axis]) if stop is None else stop, initial, block)
        )
        return loop.final

    def _access(self, tensor: str, position: Position, fill: float = 0.0) -> Access:
        self.body.positions[tensor, (offset := position.offset(self.extents)), position.valid] = position
        return Access(tensor, (offset,), position.valid, fill if position.valid != TRUE else 0.0)

    def _value(self, node: Node, position: Position, fill: float = 0.0) -> SSAValue:
        """In lanes that are not valid, a load gives `fill`, and anything else gives what it likes."""
        offset = position.offset(self.extents)
        with self._outermost(offset.variables | position.valid.variables) as scope:
            if (key := (node, offset, position.valid, fill)) not in scope.values:
                scope.values[key] = self._computed(node, position, fill)
            return scope.values[key]

    def _computed(self, node: Node, position: Position, fill: float) -> SSAValue:
        if node not in self.group.members and (number := number_of(node)) is not None:
            return self._emit(tile.ConstantOp(number, node.dtype))
        if node not in self.group.members:
            name = self.body.tensors.setdefault(node, f"{'w' if node.is_owned else 'x'}{len(self.body.tensors)}")
            return self._emit(tile.LoadOp(self._access(name, position, fill), node.dtype))
        match node:
            case Map():
                is_cast = node.function == "copy"
                operands = [self._value(operand, position) for operand in node.operands]
                return self._emit(tile.MapOp(node.function, operands, node.dtype if is_cast else _working(node.dtype)))
            case Reindex():
                return self._reindexed(node, position, fill)
            case Reduce():
                return self._reduced(node, position)
            case Product():
                return self._product(node, position)
            case Attention():
                return self._attention(node, position)
        return self._value(node.operands[0], position, fill)

    def _reindexed(self, node: Reindex, position: Position, fill: float) -> SSAValue:
        gathered = None
        for ids in node.operands[1:]:
            gathered = as_index(self._value(ids, position), {}, self.extents)
            assert gathered is not None
        moved, keep = position.through(node, self.extents, gathered)
        value = self._value(node.operands[0], moved, fill if keep == TRUE else node.fill)
        is_filled = isinstance(value.owner, tile.LoadOp) and value.owner.access.data.fill == node.fill
        return value if keep == TRUE or is_filled else self._emit(tile.MaskOp(value, keep, node.fill))

    def _along(self, node: Node, position: Position, axis: Expr) -> SSAValue:
        """A node's value, with every lane of an axis that is about to be summed over."""
        value = self._value(node, position)
        if axis.variables <= axes_of(value):
            return value
        return self._emit(tile.MapOp("copy", [value], dtype_of(value), axis.variables))

    def _reduced(self, node: Reduce, position: Position) -> SSAValue:
        (matrix,), dtype, name = node.operands, _working(node.dtype), "n" if self.group.row else "k"
        rows = position.index if node is self.group.anchor else position.within(node.shape, self.extents)
        shape = position.shape if node is self.group.anchor else node.shape
        at = position.at((*shape, matrix.shape[1]), (*rows, lanes := self._axis(name, matrix.shape[1])))

        def step(total: SSAValue) -> list[SSAValue]:
            part = self._emit(tile.ReduceOp(node.combine, self._along(matrix, at, lanes), [name], dtype))
            return [self._apply(node.combine, total, part)]

        start = self._emit(
            tile.ConstantOp(identity(node.combine, dtype), dtype, position.offset(self.extents).variables)
        )
        return self._loop(name, [start], step)[0]

    def _product(self, node: Product, position: Position) -> SSAValue:
        (lhs, rhs), dtype, is_anchor = node.operands, _working(node.dtype), node is self.group.anchor
        *batch, m, n = position.within(node.shape, self.extents)
        k = self._axis("k" if is_anchor else "d", lhs.shape[-1])

        def step(total: SSAValue | None = None) -> list[SSAValue]:
            left = self._along(lhs, position.at(lhs.shape, (*batch, m, k)), k)
            right = self._along(rhs, position.at(rhs.shape, (*batch, k, n)), k)
            if k.is_const:
                return [self._emit(tile.MapOp("mul", [left, right], dtype))]
            return [
                self._emit(tile.DotOp(self._narrow(left, lhs), self._narrow(right, rhs), k.variables, dtype, total))
            ]

        if not is_anchor or k.is_const:
            return step()[0]
        zeros = self._emit(tile.ConstantOp(0, dtype, position.offset(self.extents).variables))
        return self._loop("k", [zeros], step)[0]

    def _narrow(self, value: SSAValue, node: Node) -> SSAValue:
        """An operand of a product, in the type that the model gives it."""
        return value if dtype_of(value) is node.dtype else self._emit(tile.MapOp("copy", [value], node.dtype))

    def _adds_to_scores(self, node: Attention) -> bool:
        scores = in_order(node.operands[:1], lambda each: each not in self.group.members or isinstance(each, Product))
        return any(isinstance(each, Map) and each.function in ("add", "select") for each in scores)

    def _attention(self, node: Attention, position: Position) -> SSAValue:
        (scores, values), f = node.operands, self._apply
        *batch, m, e = position.within(node.shape, self.extents)
        self.extents["n"], n = scores.shape[-1], var("n")

        def step(top: SSAValue, total: SSAValue, mixed: SSAValue) -> list[SSAValue]:
            s = self._emit(
                tile.MapOp("copy", [self._value(scores, position.at(scores.shape, (*batch, m, n)))], f32, "n")
            )
            if -self.lowest < scores.dtype.range[1] and not node.safe and self._adds_to_scores(node):
                s = f("max", s, self._emit(tile.ConstantOp(self.lowest, f32)))  # A mask may add the very lowest.
            s = self._emit(tile.MaskOp(s, n <= m, -math.inf)) if node.causal else s
            new_top = f("max", top, self._emit(tile.ReduceOp("max", s, "n", f32)))
            weights, fade = self._narrow(f("exp", f("sub", s, new_top)), values), f("exp", f("sub", top, new_top))
            v = self._narrow(self._along(values, position.at(values.shape, (*batch, n, e)), n), values)
            new_total = f("add", f("mul", total, fade), self._emit(tile.ReduceOp("add", weights, "n", f32)))
            return [new_top, new_total, self._emit(tile.DotOp(weights, v, "n", f32, f("mul", mixed, fade)))]

        rows = frozenset().union(*(each.variables for each in (*batch, m)))
        starts = [(self.lowest, rows), (0.0, rows), (0.0, rows | e.variables)]
        initial = [self._emit(tile.ConstantOp(start, f32, axes)) for start, axes in starts]
        _, total, mixed = self._loop("n", initial, step, m + 1 if node.causal else None)
        if node.safe:
            total = f("max", total, self._emit(tile.ConstantOp(f32.range[0], f32)))
        return f("mul", mixed, f("recip", total))


def _working(dtype: DType) -> DType:
    return f32 if dtype.is_float else dtype
