"""Builds a graph with NumPy's operations, rewriting as it goes.

Equal nodes are made once, identities are dropped, and views of views are joined. Constants are folded when
they are asked for, and dead nodes are never reached.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from meshfold.dtypes import Array, DType, as_dtype, boolean, f32, i64
from meshfold.errors import Error
from meshfold.frontends.graph.folding import number_of, value_of
from meshfold.frontends.graph.nodes import (
    GATHERED,
    Absent,
    Constant,
    Input,
    Limits,
    Map,
    Node,
    Reduce,
    Reindex,
    Reshape,
    Shape,
    dimension,
    in_order,
)
from meshfold.ir.expr import OUTSIDE, TRUE, Expr, all_of, expr, select, var
from meshfold.ir.functions import identity
from meshfold.ir.ranges import simplify

Operand = Node | float
_COMPARISONS = ("lt", "le", "eq", "ne")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}
_SMALL = 64


class Unsupported(Error):
    """An operator, or a use of one, that the graph cannot hold."""


class Graph:
    def __init__(
        self, name: str, fuses: bool = True, limits: Limits | None = None, moves_by_runs: bool = False
    ) -> None:
        self.name, self.fuses, self.limits = name, fuses, limits or Limits()
        self.moves_by_runs = moves_by_runs
        """Whether the machine's movers fetch what is not whole tiles in runs, which should then be long."""
        self.inputs: list[Input] = []
        self.outputs: list[Node] = []
        self.given: dict[Node, Array] = {}
        """The values of inputs, where they are known before the run."""
        self.state: dict[Node, Callable[[], Array]] = {}
        """Tensors that the model owns and that may change between calls, each with a way to read it."""
        self.relied_on: set[Node] = set()
        """The inputs whose values have decided a shape."""
        self.label = ""
        """The name of the operator that is being imported."""
        self.labels: dict[Node, str] = {}
        self.results: set[Node] = set()
        """The nodes that are results of the source's own operators."""
        self.barriers: set[Node] = set()
        """Nodes that are stored whatever fusion would prefer."""
        self.remarks: dict[tuple[str, Node], Any] = {}
        """How a node was made, for the rewrites that look back at that."""
        self._nodes: dict[object, Node] = {}

    def add(self, node: Node) -> Node:
        key = (type(node), *(str(held) if isinstance(held, float) else held for held in self._parts(node)))
        self.labels.setdefault(known := self._nodes.setdefault(key, node), self.label)
        return known

    @staticmethod
    def _parts(node: Node) -> list[object]:
        if isinstance(node, Constant):
            return [node.shape, node.dtype, node.array.tobytes() if node.size <= _SMALL else node]
        return [getattr(node, each.name) for each in fields(node)]

    def input(self, name: str, shape: Sequence[int], dtype: DType, value: Array | None = None) -> Node:
        self.inputs.append(node := Input(tuple(shape), dtype, (), name))
        self.given |= {} if value is None else {node: value}
        return node

    def owned(self, name: str, shape: Sequence[int], dtype: DType, read: Callable[[], Array]) -> Node:
        node = Input(tuple(shape), dtype, (), name, is_state=True)
        self.state[node] = read
        return node

    def constant(self, value: Any, dtype: DType | None = None) -> Node:
        array = np.asarray(value)
        dtype = dtype or type_of(np.dtype(np.float32) if array.dtype == np.float64 else array.dtype)
        with np.errstate(over="ignore"):
            return self.add(Constant(array.shape, dtype, (), array.astype(dtype.numpy, copy=False)))

    def absent(self, name: str, shape: Sequence[int], dtype: DType) -> Node:
        return self.add(Absent(tuple(shape), dtype, (), name))

    def known(self, node: Node, role: str) -> Array:
        """The value of a node that decides a shape."""
        sources = in_order([node], lambda each: each.is_constant)
        inputs = {each for each in sources if isinstance(each, Input) and each.size}
        if node.is_absent or not inputs <= self.given.keys():
            raise Unsupported(f"its {role} is not known until the model runs")
        self.relied_on |= inputs
        return value_of(node, self.given)

    def map(self, function: str, *operands: Operand, dtype: DType | None = None) -> Node:
        """Broadcasts. Numbers take the type of the last node."""
        nodes = [each for each in operands if isinstance(each, Node)]
        shape, common = broadcast_shape(*(node.shape for node in nodes)), dtype or nodes[-1].dtype
        given = [each if isinstance(each, Node) else self.constant(each, common) for each in operands]
        dtype = dtype or (boolean if function in _COMPARISONS else common)
        last = number_of(given[-1]) if not given[0].is_constant else None
        if function == "pow" and last in (2, 3, 0.5, -0.5, -1) and dtype.is_float and given[0].dtype is dtype:
            base = self.broadcast(given[0], shape)
            if last > 1:
                return self.map("mul", base if last == 2 else self.map("mul", base, base), base)
            return self.map({0.5: "sqrt", -0.5: "rsqrt", -1: "recip"}[last], base)
        if function == "div" and last and dtype is f32 and _has_reciprocal(last) and abs(math.frexp(last)[0]) == 0.5:
            function, given[1] = "mul", self.constant(1 / last, dtype)
        for kept, other in (given, given[::-1])[: 1 + (function in ("add", "mul"))] if function in _NEUTRAL else ():
            if kept.dtype is dtype and not kept.is_constant and number_of(other) == _NEUTRAL[function]:
                return self.broadcast(kept, shape)
        if function == "select" and (choice := number_of(given[0])) is not None:
            return self.broadcast(self.cast(given[2 - bool(choice)], dtype), shape)
        return self._map(function, given, shape, dtype)

    def _map(self, function: str, operands: list[Node], shape: Shape, dtype: DType) -> Node:
        spread = [self.broadcast(each, shape) for each in operands]
        if any(map(self._lies_channels_last, spread)):
            turned = tuple(map(self.channels_last, spread))
            return self.channels_first(self.add(Map(turned[0].shape, dtype, turned, function)))
        return self.add(Map(shape, dtype, tuple(spread), function))

    def channels_last(self, x: Node) -> Node:
        return self.transpose(x, [0, *range(2, x.rank), 1])

    def channels_first(self, x: Node) -> Node:
        """What is computed from this, element by element, is computed with the channels last too."""
        view = self.transpose(x, [0, -1, *range(1, x.rank - 1)])
        self.remarks["channels last", view] = x
        return view

    def _lies_channels_last(self, x: Node) -> bool:
        return ("channels last", x) in self.remarks and not x.is_constant

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype is dtype:
            return x
        return self.map("ne", x, 0) if dtype is boolean else self.map("copy", x, dtype=dtype)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        known = math.prod(size for size in shape if size != -1)
        filled = tuple(x.size // max(known, 1) if size == -1 else int(size) for size in shape)
        if math.prod(filled) != x.size:
            raise Error(f"a tensor of shape {x.shape} cannot take the shape {tuple(shape)}")
        x = x.operands[0] if isinstance(x, Reshape) else x
        return x if x.shape == filled else self.add(Reshape(filled, x.dtype, (x,)))

    def reindex(
        self, x: Node, shape: Sequence[int], index: Sequence[Expr], valid: Expr = TRUE, fill: float = 0.0, *by: Node
    ) -> Node:
        extents = {f"d{d}": max(size, 1) for d, size in enumerate(shape)}
        if isinstance(x, Reindex) and x.valid == TRUE and len(x.operands) == 1:
            at = {f"d{d}": each for d, each in enumerate(index)}
            joined = [each.substitute(at) for each in x.index]
            if sum(each.operations for each in joined) <= self.limits.operations:
                index, x = joined, x.operands[0]
        index, valid = [each if each.is_affine else simplify(each, extents) for each in index], simplify(valid, extents)
        if (
            valid == TRUE
            and math.prod(shape) == x.size
            and flat(index, x.shape, extents) == flat(own(shape), shape, extents)
        ):
            return self.reshape(x, shape)
        return self.add(Reindex(tuple(shape), x.dtype, (x, *by), tuple(index), valid, fill))

    def broadcast(self, x: Node, shape: Sequence[int]) -> Node:
        if x.shape == tuple(shape):
            return x
        if broadcast_shape(x.shape, tuple(shape)) != tuple(shape):
            raise Error(f"a tensor of shape {x.shape} cannot be broadcast to {tuple(shape)}")
        lanes = own(shape)[len(shape) - x.rank :]
        return self.reindex(x, shape, [at * (size != 1) for at, size in zip(lanes, x.shape, strict=True)])

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        order = [axis_of(x, axis) for axis in order]
        if sorted(order) != list(range(x.rank)):
            raise Error(f"{order} is no order of {x.rank} dimensions")
        return self.reindex(x, [x.shape[d] for d in order], [dimension(order.index(d)) for d in range(x.rank)])

    def slice(self, x: Node, axis: int, part: slice) -> Node:
        axis = axis_of(x, axis)
        kept = range(x.shape[axis])[part]
        index = own(x.shape)
        index[axis] = index[axis] * kept.step + kept.start
        return self.reindex(x, with_size(x.shape, axis, len(kept)), index)

    def split(self, x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
        return [self.slice(x, axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def tile(self, x: Node, shape: Sequence[int]) -> Node:
        """Repeats `x` to fill a shape, which may have more dimensions."""
        lanes = own(shape)[len(shape) - x.rank :]
        return self.reindex(x, shape, [at % max(size, 1) for at, size in zip(lanes, x.shape, strict=True)])

    def pad(self, x: Node, before: Sequence[int], after: Sequence[int], fill: float = 0.0) -> Node:
        shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
        index = [at - first for at, first in zip(own(shape), before, strict=True)]
        inside = all_of((at >= 0) & (at < size) for at, size in zip(index, x.shape, strict=True))
        return self.reindex(x, shape, index, inside, fill)

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        parts = [part for part in parts if part.size] or parts[:1]
        axis = axis_of(parts[0], axis)
        if len({with_size(part.shape, axis, 0) for part in parts}) > 1:
            raise Error(f"tensors of shapes {[part.shape for part in parts]} cannot be joined along dimension {axis}")
        if any(map(self._lies_channels_last, parts)):
            turned = [self.channels_last(part) for part in parts]
            if not any(map(self._lies_channels_last, turned)):
                return self.channels_first(self.concatenate(turned, (0, -1, *range(1, parts[0].rank))[axis]))
        most = self.limits.loads
        if len(parts) > most:
            # Each part is padded to the whole, so many are joined a few at a time.
            runs = [parts[start : start + most] for start in range(0, len(parts), most)]
            joined_runs = [self.concatenate(run, axis) for run in runs]
            self.barriers.update(run for run in joined_runs if isinstance(run, Map) and not run.is_constant)
            return self.concatenate(joined_runs, axis)
        total, start, joined, none = sum(part.shape[axis] for part in parts), 0, None, (0,) * parts[0].rank
        for part in parts:
            end = start + part.shape[axis]
            padded = self.pad(part, with_size(none, axis, start), with_size(none, axis, total - end))
            function = "or" if part.dtype is boolean else "add"
            joined, start = self._map(function, [joined, padded], padded.shape, part.dtype) if joined else padded, end
        assert joined
        return joined

    def gather(self, x: Node, ids: Node, axis: int, wraps: bool = True) -> Node:
        """As `numpy.take`. With `wraps`, negative ids count from the end."""
        axis = axis_of(x, axis)
        size, shape = x.shape[axis], (*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :])
        lanes = own(shape)
        if ids.is_constant and ids.size and not ids.is_absent:
            places = np.where(wraps & (value_of(ids) < 0), value_of(ids) + size, value_of(ids)).ravel()
            if not 0 <= places.min() <= places.max() < size:
                raise Error(f"indices from {places.min()} to {places.max()} reach outside a dimension of {size}")
            if len(steps := set(np.diff(places).tolist()) or {0}) == 1:
                place = flat(lanes[axis : axis + ids.rank], ids.shape) * steps.pop() + int(places[0])
                return self.reindex(x, shape, [*lanes[:axis], place, *lanes[axis + ids.rank :]])
        spread = self.reindex(
            self.cast(ids, i64) if ids.dtype is boolean else ids, shape, lanes[axis : axis + ids.rank]
        )
        return self._gather(x, spread, [*lanes[:axis], None, *lanes[axis + ids.rank :]], wraps)

    def gather_elements(self, x: Node, ids: Node, axis: int, wraps: bool = True) -> Node:
        """As `numpy.take_along_axis`."""
        index = [None if d == axis_of(x, axis) else at for d, at in enumerate(own(ids.shape))]
        return self._gather(x, ids, index, wraps)

    def gather_points(self, x: Node, ids: Sequence[Node], axis: int) -> Node:
        """As NumPy's indexing by several tensors of positions, for the dimensions from `axis` on."""
        if len(ids) == 1:
            return self.gather(x, ids[0], axis)
        f, joined = self.map, self.constant(0, i64)
        for each, size in zip(ids, x.shape[axis:], strict=False):
            place = self.cast(each, i64)
            place = f("select", f("lt", place, 0), f("add", place, size), place)
            checked = f("select", f("and", f("le", 0, place), f("lt", place, size)), place, x.size)
            joined = f("add", f("mul", joined, size), checked)
        return self.gather(self.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + len(ids) :])), joined, axis, False)

    def _gather(self, x: Node, ids: Node, index: Sequence[Expr | None], wraps: bool = True) -> Node:
        """A node of the shape of `ids`, whose elements stand for the None in `index`."""
        axis = [at is None for at in index].index(True)
        place, size = var(GATHERED), x.shape[axis]
        place = select(place < 0, place + size, place) if wraps else place
        if math.prod(x.shape[:axis]) > 1:
            place = select((place >= 0) & (place < size), place, OUTSIDE)
        return self.reindex(x, ids.shape, [place if at is None else at for at in index], TRUE, 0.0, ids)

    def reduce(self, combine: str, x: Node, axes: Sequence[int], keep: bool = False) -> Node:
        axes = sorted({axis_of(x, axis) for axis in axes})[: x.rank]
        others = [d for d in range(x.rank) if d not in axes]
        rows, columns = (math.prod(x.shape[d] for d in part) for part in (others, axes))
        shape = [1 if d in axes else size for d, size in enumerate(x.shape) if keep or d not in axes]
        if columns == 0:
            return self.broadcast(self.constant(identity(combine, x.dtype), x.dtype), shape)
        matrix = self.reshape(self.transpose(x, [*others, *axes]), (rows, columns))
        return self.reshape(matrix if columns == 1 else self.add(Reduce((rows,), x.dtype, (matrix,), combine)), shape)


def _has_reciprocal(number: float) -> bool:
    """Whether one over it is well within the range of f32."""
    return 1e-30 < abs(number) < 1e30


def type_of(spelling: object) -> DType:
    try:
        return as_dtype(spelling)
    except Error:
        raise Unsupported(f"the type {spelling} is not supported") from None


def own(shape: Sequence[int]) -> list[Expr]:
    return [dimension(d) for d in range(len(shape))]


def flat(index: Sequence[Expr], shape: Sequence[int], extents: dict[str, int] | None = None) -> Expr:
    offset = sum((at * math.prod(shape[d + 1 :]) for d, at in enumerate(index)), expr(0))
    return simplify(offset, extents) if extents else offset


def with_size(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def axis_of(x: Node, axis: int) -> int:
    if not -max(x.rank, 1) <= axis < max(x.rank, 1):
        raise Error(f"a tensor of shape {x.shape} has no dimension {axis}")
    return int(axis) % max(x.rank, 1)


def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None
