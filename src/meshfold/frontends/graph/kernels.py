"""Writes one group of nodes as the body of a Kernel."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import BlockFloat, DType, f32
from meshfold.frontends.graph.body import Body, axis_names
from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.fusion import LONGEST_WHOLE, Group, stored, stored_at
from meshfold.frontends.graph.nodes import (
    Attention,
    Index,
    Map,
    Node,
    Product,
    Reduce,
    Reindex,
    Reshape,
    Scatter,
    Shape,
    Widen,
    in_order,
    runs,
)
from meshfold.frontends.graph.positions import Position
from meshfold.frontends.indices import as_index
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, all_of, expr, minimum, var
from meshfold.ir.functions import identity
from meshfold.ir.lengths import Size, capacity, varies
from meshfold.ir.ranges import simplify
from meshfold.ir.simplify import simplify_block, widen_types
from meshfold.ir.tile import axes_of, dtype_of

Op = TypeVar("Op", bound=Operation)
_TITLES = {Product: "matmul", Attention: "attention", Reduce: "reduce", Scatter: "scatter"}


def write_body(
    group: Group, lowest: float, dense: Mapping[Node, Shape], sequences: Mapping[int, int], moves_by_runs: bool
) -> Body:
    """`lowest` is where a running maximum starts. `dense` has the nodes that are not padded, with their shapes.

    `sequences` has the counts of rows that are several sequences, each with the length of one.
    """
    spaces = [_by_sequence(space, sequences) for space in _spaces_for(group, moves_by_runs)]
    bodies = []
    for space in dict.fromkeys(spaces):
        bodies.append(_Writer(group, lowest, dense).write(space))
        if not _layout_cost(bodies[-1]):
            break
    return min(bodies, key=_layout_cost)


def _spaces_for(group: Group, moves_by_runs: bool) -> list[Shape]:
    """The shapes that the kernel's axes may have, with the one to prefer first."""
    anchor = group.anchor
    if isinstance(anchor, Scatter):
        return _spaces_of(_squeezed(anchor.operands[1].space))[::-1]
    if isinstance(anchor, Reduce):
        # Across windows or matrices, it combines whole tiles, if its rows keep their shape.
        is_across = moves_by_runs and isinstance(stored(anchor.operands[0]), Reindex)
        return [_shape_of_rows(anchor), anchor.space] if is_across else [anchor.space, _shape_of_rows(anchor)]
    if anchor:
        return [anchor.space]
    shape = _squeezed(group.root.space)
    if not group.matrix:
        return _spaces_of(shape)
    *rows, row = group.matrix.space
    lead = next((shape[:d] for d in range(len(shape)) if runs(shape[d:]) == (row,)), ())
    return [(*rows, row), (*(lead or rows), row)]


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _by_sequence(space: Shape, sequences: Mapping[int, int]) -> Shape:
    if len(space) != 2 or varies(space) or space[0] not in sequences:
        return space
    rows, columns = space
    return rows // sequences[rows], sequences[rows], columns


def _spaces_of(shape: Shape) -> list[Shape]:
    """With all but the last dimension merged; with the last two merged; and as it is."""
    return [(*runs(shape[:-1]), *shape[-1:]), (*shape[:-2], *runs(shape[-2:])), shape or (1,)]


def _shape_of_rows(reduction: Reduce) -> Shape:
    """The dimensions that were joined to make a reduction's rows."""
    matrix = reduction.operands[0]
    shape = matrix.operands[0].space if isinstance(matrix, Reshape) else matrix.space
    leads = (shape[:d] for d in range(len(shape), 0, -1))
    return next((lead for lead in leads if runs(lead) == runs(reduction.space)), reduction.space)


def _layout_cost(body: Body) -> int:
    """Accesses that divide an axis, and of those, ones that never step along the last."""
    last = body.grid[-1]
    offsets = [offset for _, offset, _ in body.positions if not offset.is_affine and not offset.lookups]
    return sum(1 + (last in offset.variables and not offset.coefficient(last)) for offset in offsets)


@dataclass
class _Scope:
    """The body of the kernel or of a loop, with the values that have been written there."""

    axis: str
    block: Block
    values: dict[object, SSAValue] = field(default_factory=dict)


class _Writer:
    def __init__(self, group: Group, lowest: float, dense: Mapping[Node, Shape]) -> None:
        self.group, self.lowest, self.dense = group, lowest, dense
        without_anchor = "rows" if group.matrix else "elementwise"
        self.body = Body(_TITLES[type(group.anchor)] if group.anchor else without_anchor)
        self.late_scaling: Node | None = None
        """The scaling of an attention's scores that is left out of them. See `_scaling_of`."""
        self.extents, self.scopes = self.body.extents, [_Scope("", self.body.block)]

    def write(self, space: Shape) -> Body:
        group = self.group
        names = axis_names(len(space))
        if isinstance(group.anchor, Attention):
            names[-1] = "e"
        position = Position(tuple(map(capacity, space)), tuple(map(self._axis, names, space)))
        is_whole = group.matrix or (isinstance(group.anchor, Attention) and position.shape[-1] <= LONGEST_WHOLE)
        parallel = names[:-1] if is_whole else names
        self.body.grid += [name for name in parallel if name in self.extents] or ["m"]
        self.extents.setdefault(self.body.grid[0], 1)

        def store(*_: SSAValue) -> list[SSAValue]:
            value = self._value(group.views[0].operands[0] if group.views else group.root, position)
            self.body.tensors[group.root] = "y"
            access = self._access(group.root, stored_at(group.views, position, self.extents))
            self.scopes[-1].block.add_op(tile.StoreOp(value, access))
            return []

        if isinstance(group.anchor, Scatter):
            self._scatter(group.anchor, position)
        elif group.matrix:
            self._loop("n", [], store)
        else:
            store()
        widen_types(self.body.block)
        simplify_block(self.body.block)
        return self.body

    def _scatter(self, node: Scatter, position: Position) -> None:
        values = node.operands[1]
        value = self._value(values, position)
        at = position.variables(values.shape, self.extents, self._elements(node, position))
        place = Position(node.shape, tuple(simplify(index.substitute(at), self.extents) for index in node.index))
        self.body.tensors[node], self.body.is_in_place = "y", True
        access = self._access(node, place)
        repeats = tuple(axis for axis in self.body.grid if axis not in access.axes)
        self.scopes[-1].block.add_op(tile.StoreOp(value, replace(access, combine=node.combine, repeats=repeats)))

    def _elements(self, node: Node, position: Position) -> list[Expr]:
        """Of its tables, as lookups."""
        elements = []
        for table in node.tables:
            element = as_index(self._value(table, position), self.body.dense, self.extents)
            assert element is not None, "fusion stores what a table is a view of"
            elements.append(element)
        return elements

    def _axis(self, name: str, size: Size) -> Expr:
        if capacity(size) == 1:
            return expr(0)
        self.extents[name] = capacity(size)
        if varies([size]):
            self.body.lengths[name] = size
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

    def _constant(self, value: float, dtype: DType = f32, axes: frozenset[str] = frozenset()) -> SSAValue:
        return self._emit(tile.ConstantOp(value, dtype, axes))

    def _apply(self, function: str, *operands: SSAValue) -> SSAValue:
        return self._emit(tile.MapOp(function, operands, dtype_of(operands[0])))

    def _loop(
        self, axis: str, initial: Sequence[SSAValue], step: Callable[..., list[SSAValue]], stop: Expr | None = None
    ) -> Sequence[SSAValue]:
        block = Block(arg_types=[value.type for value in initial])
        self.scopes = [*self.scopes, _Scope(axis, block)]
        block.add_op(tile.YieldOp(step(*block.args)))
        self.scopes = self.scopes[:-1]
        loop = tile.ForOp(axis, expr(self.extents[axis]) if stop is None else stop, initial, block)
        self.scopes[-1].block.add_op(loop)
        return loop.final

    def _access(self, node: Node, position: Position, fill: float = 0.0) -> Access:
        tensor, offset = self.body.tensors[node], position.offset(self.extents)
        self.body.positions[tensor, offset, position.valid] = position
        index = [offset]
        if node in self.dense:
            self.body.dense[tensor] = self.dense[node]
            index = position.within(tuple(map(capacity, self.dense[node])), self.extents)
        return Access(tensor, tuple(index), position.valid, fill if position.valid != TRUE else 0.0)

    def _value(self, node: Node, position: Position, fill: float = 0.0) -> SSAValue:
        """In lanes that are not valid, a load gives `fill`, and anything else gives what it likes."""
        offset = position.offset(self.extents)
        key = node, offset, position.valid, fill
        with self._outermost(offset.variables | position.valid.variables) as scope:
            if key not in scope.values:
                scope.values[key] = self._computed(node, position, fill)
            return scope.values[key]

    def _computed(self, node: Node, position: Position, fill: float) -> SSAValue:
        if node not in self.group.members:
            return self._loaded(node, position, fill)
        match node:
            case Map() if node is not self.late_scaling:
                is_cast = node.function == "copy"
                operands = [self._value(operand, position) for operand in node.operands]
                return self._emit(tile.MapOp(node.function, operands, node.dtype if is_cast else _working(node.dtype)))
            case Index():
                value = node.value.substitute(position.variables(node.shape, self.extents))
                return self._emit(tile.IndexOp(simplify(value, self.extents), node.dtype))
            case Reindex():
                return self._reindexed(node, position, fill)
            case Reduce():
                return self._reduced(node, position)
            case Product():
                return self._product(node, position)
            case Attention():
                return self._attention(node, position)
        return self._value(node.operands[0], position, fill)  # A reshape, or the scaling that waits.

    def _loaded(self, node: Node, position: Position, fill: float) -> SSAValue:
        number = number_of(node)
        if number is not None:
            return self._constant(number, node.dtype)
        self.body.tensors.setdefault(node, f"{'w' if node.is_owned else 'x'}{len(self.body.tensors)}")
        return self._emit(tile.LoadOp(self._access(node, position, fill), node.dtype))

    def _reindexed(self, node: Reindex, position: Position, fill: float) -> SSAValue:
        moved, keep = position.through(node, self.extents, self._elements(node, position))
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
        (matrix,), dtype = node.operands, _working(node.dtype)
        name = "n" if self.group.matrix else "k"
        if node is self.group.anchor:
            shape, rows = position.shape, position.index
        else:
            shape, rows = node.shape, tuple(position.within(node.shape, self.extents))
        lanes = self._axis(name, matrix.sizes[1])
        at = position.at((*shape, matrix.shape[1]), (*rows, lanes))

        def step(total: SSAValue) -> list[SSAValue]:
            part = self._emit(tile.ReduceOp(node.combine, self._along(matrix, at, lanes), [name], dtype))
            return [self._apply(node.combine, total, part)]

        start = self._constant(identity(node.combine, dtype), dtype, position.offset(self.extents).variables)
        return self._loop(name, [start], step)[0]

    def _product(self, node: Product, position: Position) -> SSAValue:
        (lhs, rhs), dtype, is_anchor = node.operands[:2], _working(node.dtype), node is self.group.anchor
        *batch, m, n = position.within(node.shape, self.extents)
        k = self._axis("k" if is_anchor else "d", lhs.sizes[-1])

        def step(total: SSAValue | None = None) -> list[SSAValue]:
            left = self._along(lhs, position.at(lhs.shape, (*batch, m, k)), k)
            right = self._along(rhs, position.at(rhs.shape, (*batch, k, n)), k)
            if k.is_const:
                return [self._emit(tile.MapOp("mul", [left, right], dtype))]
            left, right = self._narrow(left, lhs), self._narrow(right, rhs)
            return [self._emit(tile.DotOp(left, right, k.variables, dtype, total))]

        if not is_anchor or k.is_const:  # An attention's scores take a whole head at once.
            return step()[0]
        zeros = self._constant(0, dtype, position.offset(self.extents).variables)
        if not node.tables:
            return self._loop("k", [zeros], step)[0]
        (count,) = self._elements(node, position)
        self._look_up_by(count)
        # For rows that are not in use, the loop ends before it starts. For any other, this end is past the depth.
        (total,) = self._loop("k", [zeros], step, (count - m) * self.extents["k"])
        return self._emit(tile.MaskOp(total, m < count, 0.0))

    def _look_up_by(self, value: Expr) -> None:
        self.body.single.update(value.looked_up_by)

    def _narrow(self, value: SSAValue, node: Node) -> SSAValue:
        """An operand of a product, in the type that the model gives it. The matrix unit widens a block float itself."""
        if isinstance(node, Widen) and isinstance(value.owner, tile.MapOp):
            narrow = value.owner.arguments[0]
            return narrow if isinstance(dtype_of(narrow), BlockFloat) else value
        return value if dtype_of(value) is node.dtype else self._emit(tile.MapOp("copy", [value], node.dtype))

    def _adds_to_scores(self, node: Attention) -> bool:
        scores = in_order(node.operands[:1], lambda each: each not in self.group.members or isinstance(each, Product))
        return any(isinstance(each, Map) and each.function in ("add", "select") for each in scores)

    def _scaling_of(self, scores: Node) -> Node | None:
        """Their product with a positive number. That can wait for the exponential, which may take it for free."""
        if scores not in self.group.members:
            return None
        match scores:
            case Map(function="mul", operands=(Product() | Reshape(), factor)) if 0 < (number_of(factor) or 0) <= 1:
                return scores
            case Map(function="select", operands=(_, kept, dropped)) if number_of(dropped) == -math.inf:
                return self._scaling_of(kept)
            case Reshape(operands=(inner,)) | Map(function="copy", operands=(inner,)) if inner.dtype.is_float:
                return self._scaling_of(inner)
        return None

    def _attention(self, node: Attention, position: Position) -> SSAValue:
        """Flash attention: a loop over the keys `n` carries each row's top score, total weight and mixed values."""
        (scores, values), f = node.operands[:2], self._apply
        self.late_scaling = self._scaling_of(scores)
        scale = self.late_scaling and number_of(self.late_scaling.operands[1])
        *batch, m, e = position.within(node.shape, self.extents)
        self._axis("n", scores.sizes[-1])
        self.extents["n"], n = scores.shape[-1], var("n")  # Even one key needs its loop.
        at_scores = position.at(scores.shape, (*batch, m, n))
        at_values = position.at(values.shape, (*batch, n, e))
        tests = self._kept_scores(node, at_scores)
        # A mask may add the very lowest number to a whole row, which must then not lie below the starting top.
        may_sink = -self.lowest < scores.dtype.range[1] and not node.safe and self._adds_to_scores(node)

        def power(exponent: SSAValue) -> SSAValue:
            return f("exp", f("mul", exponent, self._constant(scale)) if scale else exponent)

        def step(top: SSAValue, total: SSAValue, mixed: SSAValue) -> list[SSAValue]:
            block = self._emit(tile.MapOp("copy", [self._value(scores, at_scores)], f32, "n"))
            if may_sink:
                block = f("max", block, self._constant(self.lowest))
            for test in tests:
                block = self._emit(tile.MaskOp(block, test, -math.inf))
            new_top = f("max", top, self._emit(tile.ReduceOp("max", block, "n", f32)))
            weights = self._narrow(power(f("sub", block, new_top)), values)
            fade = power(f("sub", top, new_top))
            v = self._narrow(self._along(values, at_values, n), values)
            new_total = f("add", f("mul", total, fade), self._emit(tile.ReduceOp("add", weights, "n", f32)))
            new_mixed = self._emit(tile.DotOp(weights, v, "n", f32, f("mul", mixed, fade)))
            return [new_top, new_total, new_mixed]

        rows = frozenset().union(*(each.variables for each in (*batch, m)))
        starts = [(self.lowest, rows), (0.0, rows), (0.0, rows | e.variables)]
        initial = [self._constant(start, f32, axes) for start, axes in starts]
        _, total, mixed = self._loop("n", initial, step, _end_of_keys(tests))
        if node.safe:
            total = f("max", total, self._constant(f32.range[0]))
        return f("mul", mixed, f("recip", total))

    def _kept_scores(self, node: Attention, at_scores: Position) -> list[Expr]:
        """The tests that a score must pass to count."""
        shape, (*batch, m, n) = at_scores.shape, at_scores.index
        # The tables are the same along a row, so the first column's serve.
        elements = self._elements(node, at_scores.at(shape, (*batch, m, expr(0))))
        tests = list(node.keep.substitute(at_scores.variables(shape, self.extents, elements)).conjuncts())
        if node.causal:
            tests.append(n <= m)
        self._look_up_by(all_of(tests))
        return tests


def _end_of_keys(tests: Sequence[Expr]) -> Expr | None:
    """A test is that some margin is negative. Where that is `n - end`, no key from `end` on counts."""
    margins = [test.call.args[0] for test in tests if test.call]
    ends = [var("n") - margin for margin in margins if margin.coefficient("n") == 1]
    return minimum(*ends) if ends else None


def _working(dtype: DType) -> DType:
    return f32 if dtype.is_float else dtype
