"""Builds a graph with NumPy's operations, rewriting as it goes.

Equal nodes are made once, identities are dropped, and views of views are joined. Constants are folded when
they are asked for, and dead nodes are never reached.
"""

import builtins
import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from meshfold.dtypes import Array, DType, as_dtype, boolean, f32, i64
from meshfold.errors import Error
from meshfold.frontends.graph.folding import number_of, value_of
from meshfold.frontends.graph.indexing import Element, sizes_in
from meshfold.frontends.graph.nodes import (
    UNLIMITED,
    Absent,
    Constant,
    Index,
    Input,
    Map,
    Node,
    Reduce,
    Reindex,
    Reshape,
    Shape,
    Widen,
    dimension,
    in_order,
)
from meshfold.frontends.graph.origins import Origins, Swap
from meshfold.frontends.graph.purpose import Purpose
from meshfold.frontends.graph.shapes import (
    axis_of,
    broadcast_shape,
    by_dimension,
    extents_of,
    flat,
    lanes_of,
    with_size,
)
from meshfold.frontends.graph.spelling import gelu_of
from meshfold.ir.expr import TRUE, Expr, all_of, expr, select
from meshfold.ir.functions import identity
from meshfold.ir.lengths import Length, Size, capacity, least, varies
from meshfold.ir.ranges import simplify

Operand = Node | Length | float
_COMPARISONS = ("lt", "le", "eq", "ne")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}
"""The right operand that leaves the left one as it is."""
_COMMUTATIVE = ("add", "mul")
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt", -1: "recip"}
"""The powers that have functions of their own."""
_SWAP = 0, 2, 1, 3
_MOST_COMPARED = 64
"""Constants of up to so many elements are one node if they are equal. Larger ones are weights, and are not read."""
_WORTH_KEEPING_NARROW = 1024
"""A weight of fewer elements than a tile's saves nothing by staying narrow."""


class Unsupported(Error):
    """An operator, or a use of one, that the graph cannot hold. It has no text if the operator is unknown."""

    def of(self, operator: str) -> str:
        return f"{operator} ({self})" if str(self) else operator


class Entry(NamedTuple):
    name: str
    inputs: list[Node]
    outputs: list[Node]
    updates: dict[Node, Node]


class Graph:
    def __init__(self, name: str, purpose: Purpose | None = None) -> None:
        self.name, self.purpose = name, purpose or Purpose()

        # What it takes, gives and owns.
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.updates: dict[Node, Node] = {}
        """The value that each call leaves in an input, or in state."""
        self.entries: list[Entry] = []
        """Those that are finished, if there are several."""
        self.conditions: list[Expr] = []
        """What has been taken for granted of the run-time lengths."""
        self.names: dict[Node, str] = {}
        """What the source calls its weights."""
        self.weights: Callable[[str], Array] | None = None
        """Gives absent weights by name, if they can be had later."""
        self.quantised: list[str] = []
        """The names of the weights that have been quantised."""
        self.given: dict[Node, Array] = {}
        """The values of inputs, where they are known before the run."""
        self.typical: dict[Node, Array] = {}
        """For tables that are computed, the values to time them on."""
        self.state: dict[Node, Callable[[], Array] | None] = {}
        """Tensors that the model owns and that may change between calls, each with a way to read it."""
        self.relied_on: set[Node] = set()
        """The inputs whose values have decided a shape."""

        # What is noted of nodes as they are made.
        self.label = ""
        """The name of the operator that is being imported."""
        self.labels: dict[Node, str] = {}
        self.results: set[Node] = set()
        """The nodes that are results of the source's own operators."""
        self.barriers: set[Node] = set()
        """Nodes that are stored whatever fusion would prefer."""
        self.widths: dict[Node, int] = {}
        """For stored nodes whose readers need rows of just that length."""
        self.origins = Origins()
        self._nodes: dict[object, Node] = {}

    @property
    def is_as_released(self) -> bool:
        """Whether it must give the very launches of release 0.1, whose plans are being replayed."""
        return self.purpose.limits == UNLIMITED

    @property
    def moves_by_runs(self) -> bool:
        return bool(self.purpose.run_alignment)

    @property
    def has_channels_last(self) -> bool:
        return self.moves_by_runs or self.purpose.is_for_vectors

    def aligned_lanes(self, dtype: DType) -> int:
        return max(1, self.purpose.run_alignment * 8 // dtype.bits)

    def end_entry(self, name: str) -> None:
        self.entries.append(Entry(name, self.inputs, self.outputs, self.updates))
        self.inputs, self.outputs, self.updates = [], [], {}

    @property
    def all_entries(self) -> list[Entry]:
        return self.entries or [Entry("", self.inputs, self.outputs, self.updates)]

    def require(self, condition: Expr) -> None:
        self.conditions += [test for test in simplify(condition, {}).conjuncts() if test not in self.conditions]

    def name_of(self, node: Node) -> str:
        """That of the largest weight that a constant is made of."""
        named = [each for each in in_order([node], self.names.__contains__) if each in self.names]
        return self.names[max(named, key=lambda each: each.size)] if named else ""

    def add(self, node: Node) -> Node:
        """The node, or an equal one that was added before."""
        first = self._nodes.setdefault(_likeness(node), node)
        self.labels.setdefault(first, self.label)
        return first

    def barrier(self, node: Node) -> Node:
        """The same node, which will be stored."""
        self.barriers.add(node)
        return node

    def input(self, name: str, shape: Sequence[Size], dtype: DType, value: Array | None = None) -> Node:
        node = Input(tuple(shape), dtype, (), name)
        self.inputs.append(node)
        if value is not None:
            self.given[node] = value
        return node

    def owned(self, name: str, shape: Sequence[Size], dtype: DType, read: Callable[[], Array] | None) -> Node:
        node = Input(tuple(shape), dtype, (), name, is_state=True)
        self.state[node] = read
        return node

    def constant(self, value: Any, dtype: DType | None = None) -> Node:
        array = np.asarray(value)
        if array.dtype == object and varies(array.flat):  # It holds lengths, as a tensor's shape does.
            place = flat(lanes_of(array.shape), array.shape)
            chosen = sum((select(place.equals(n), size, 0) for n, size in enumerate(array.flat)), expr(0))
            return self.cast(self.index(array.shape, chosen), dtype or i64)
        dtype = dtype or type_of(np.dtype(np.float32) if array.dtype == np.float64 else array.dtype)
        with np.errstate(over="ignore"):
            return self.add(Constant(array.shape, dtype, (), array.astype(dtype.numpy, copy=False)))

    def absent(self, name: str, shape: Sequence[Size], dtype: DType) -> Node:
        return self.named(name, self.add(Absent(tuple(shape), dtype, (), name)))

    def named(self, name: str, weight: Node) -> Node:
        self.names.setdefault(weight, name)
        return weight

    def index(self, shape: Sequence[Size], value: Expr) -> Node:
        return self.add(Index(tuple(shape), i64, (), value))

    def arange(self, count: Size, dtype: DType = i64, start: Size = 0, step: Size = 1) -> Node:
        if not varies([count, start, step]):
            return self.constant(start + step * np.arange(count), dtype)
        if isinstance(start, float) or isinstance(step, float):
            return self.cast(self.map("add", self.map("mul", self.arange(count, f32), step), start), dtype)
        return self.cast(self.index((count,), dimension(0) * step + start), dtype)

    def tables_for(self, elements: Sequence[Element], shape: Sequence[Size]) -> list[Node]:
        return [self.reindex(node, shape, position) for node, position in elements]

    def known(self, node: Node, role: str) -> Array:
        """The value of a node that decides a shape."""
        if not node.is_constant and (sizes := sizes_in(node)) is not None:
            return sizes
        sources = in_order([node], lambda each: each.is_constant)
        inputs = {each for each in sources if isinstance(each, Input) and each.size}
        if node.is_absent or any(each.varies for each in sources) or not inputs <= self.given.keys():
            raise Unsupported(f"its {role} is not known until the model runs")
        self.relied_on |= inputs
        return value_of(node, self.given)

    def map(self, function: str, *operands: Operand, dtype: DType | None = None) -> Node:
        """Broadcasts. Numbers take the type of the last node."""
        nodes = [each for each in operands if isinstance(each, Node)]
        shape = broadcast_shape(*(node.shape for node in nodes))
        common = dtype or nodes[-1].dtype
        given = [each if isinstance(each, Node) else self.constant(each, common) for each in operands]
        dtype = dtype or (boolean if function in _COMPARISONS else common)
        return self._simplified(function, given, shape, dtype) or self._map(function, given, shape, dtype)

    def _simplified(self, function: str, operands: list[Node], shape: Shape, dtype: DType) -> Node | None:
        """The same for less work, if the numbers among the operands allow it."""
        first, last = operands[0], operands[-1]
        if kept := _unchanged_by(function, operands, dtype):
            return self.broadcast(kept, shape)
        if function == "select" and (choice := number_of(first)) is not None:
            return self.broadcast(self.cast(operands[1] if choice else last, dtype), shape)
        if function == "pow" and not first.is_constant and dtype.is_float and first.dtype is dtype:
            return self._power(first, number_of(last), shape)
        if function == "div" and not first.is_constant and dtype is f32:
            reciprocal = _exact_reciprocal(number_of(last))
            return self.map("mul", self.broadcast(first, shape), reciprocal, dtype=dtype) if reciprocal else None
        if function == "mul" and not self.is_as_released and (gelu := gelu_of(operands)):
            name, argument = gelu
            return self.map(name, argument) if (argument.shape, argument.dtype) == (shape, dtype) else None
        return None

    def _power(self, x: Node, exponent: float | None, shape: Shape) -> Node | None:
        if exponent in _ROOTS:
            return self.map(_ROOTS[exponent], self.broadcast(x, shape))
        if exponent not in (2, 3):
            return None
        base = self.broadcast(x, shape)
        square = self.map("mul", base, base)
        return square if exponent == 2 else self.map("mul", square, base)

    def _map(self, function: str, operands: list[Node], shape: Shape, dtype: DType) -> Node:
        spread = [self.broadcast(each, shape) for each in operands]
        if together := self._first_together(spread):
            turned = [self.channels_last(each, together) for each in spread]
            return self.channels_first(self._before_swap(function, turned, dtype), together)
        return self._before_swap(function, spread, dtype)

    def swapped(self, x: Node, parts: Shape, shape: Sequence[Size]) -> Node:
        """`x` in four `parts`, with the middle two swapped. Element-wise work on it is done before the swap."""
        view = self.reshape(self.transpose(self.reshape(x, parts), _SWAP), shape)
        self.origins.swaps[view] = Swap(x.shape, parts)
        return view

    def _before_swap(self, function: str, operands: list[Node], dtype: DType) -> Node:
        swaps = [self.origins.swaps[each] for each in operands if each in self.origins.swaps]
        if not swaps:
            return self.add(Map(operands[0].shape, dtype, tuple(operands), function))
        shape, parts = swaps[0]

        def unswapped(x: Node) -> Node:
            in_parts = self.reshape(x, [parts[d] for d in _SWAP])
            return self.reshape(self.transpose(in_parts, _SWAP), shape)

        before = self.add(Map(shape, dtype, tuple(map(unswapped, operands)), function))
        return self.swapped(before, parts, operands[0].shape)

    def channels_last(self, x: Node, together: int = 1) -> Node:
        """With `together`, the images go in sets of so many, and the last side has each pixel of a set in turn."""
        if together == 1:
            return self.transpose(x, [0, *range(2, x.rank), 1])
        batch, channels, *sides, last = x.shape
        sets = self.reshape(x, (batch // together, together, *x.shape[1:]))
        turned = self.transpose(sets, [0, *range(3, sets.rank), 1, 2])
        return self.reshape(turned, (batch // together, *sides, last * together, channels))

    def channels_first(self, x: Node, together: int = 1) -> Node:
        """The inverse. What is computed from this, element by element, is computed with the channels last too."""
        if together == 1:
            view = self.transpose(x, [0, -1, *range(1, x.rank - 1)])
        else:
            count, *sides, last, channels = x.shape
            sets = self.reshape(x, (count, *sides, last // together, together, channels))
            turned = self.transpose(sets, [0, -2, -1, *range(1, x.rank - 1)])
            view = self.reshape(turned, (count * together, *turned.shape[2:]))
        self.origins.channels_last[view] = together
        return view

    def images_together(self, x: Node) -> int:
        """How many images share each pixel, if it lies with its channels last. Otherwise 0."""
        return 0 if x.is_constant else self.origins.channels_last.get(x, 0)

    def _first_together(self, nodes: Sequence[Node]) -> int:
        """The same for the first of these that lies so."""
        return next(filter(None, map(self.images_together, nodes)), 0)

    def cast(self, x: Node, dtype: DType) -> Node:
        if x.dtype is dtype:
            return x
        is_narrow = x.is_constant and x.dtype.bits <= 8 < dtype.bits and x.dtype is not boolean
        if is_narrow and x.size >= _WORTH_KEEPING_NARROW and not self.is_as_released:
            return self.add(Widen(x.shape, dtype, (x,), "copy"))
        return self.map("ne", x, 0) if dtype is boolean else self.map("copy", x, dtype=dtype)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        """A size of -1 stands for what the others leave."""
        given = [size if varies([size]) else int(size) for size in shape]
        others = math.prod(size for size in given if size != -1)
        filled = tuple(x.size // (others or 1) if size == -1 else size for size in given)
        if math.prod(filled) != x.size:
            raise Error(f"a tensor of shape {x.shape} cannot take the shape {tuple(shape)}")
        x = x.operands[0] if isinstance(x, Reshape) else x
        return x if x.shape == filled else self.add(Reshape(filled, x.dtype, (x,)))

    def reindex(
        self,
        x: Node,
        shape: Sequence[Size],
        index: Sequence[Expr],
        valid: Expr = TRUE,
        fill: float = 0.0,
        tables: Sequence[Node] = (),
    ) -> Node:
        """See `Reindex`. It is joined with a plain one below it, and is a reshape if it moves nothing."""
        if isinstance(x, Reindex) and x.valid == TRUE and not x.tables:
            at = by_dimension(index)
            joined = [each.substitute(at) for each in x.index]
            if sum(each.operations for each in joined) <= self.purpose.limits.operations:
                index, x = joined, x.operands[0]
        extents = extents_of(shape)
        index = [each if each.is_affine else simplify(each, extents) for each in index]
        valid = simplify(valid, extents)
        has_all = valid == TRUE and math.prod(shape) == x.size
        if has_all and flat(index, x.shape, extents) == flat(lanes_of(shape), shape, extents):
            return self.reshape(x, shape)
        return self.add(Reindex(tuple(shape), x.dtype, (x, *tables), tuple(index), valid, fill))

    def broadcast(self, x: Node, shape: Sequence[Size]) -> Node:
        if x.shape == tuple(shape):
            return x
        if broadcast_shape(x.shape, tuple(shape)) != tuple(shape):
            raise Error(f"a tensor of shape {x.shape} cannot be broadcast to {tuple(shape)}")
        lanes = lanes_of(shape)[len(shape) - x.rank :]
        view = self.reindex(x, shape, [at * (size != 1) for at, size in zip(lanes, x.shape, strict=True)])
        self.origins.broadcasts[view] = x
        return view

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        order = [axis_of(x, axis) for axis in order]
        if sorted(order) != list(range(x.rank)):
            raise Error(f"{order} is no order of {x.rank} dimensions")
        if x.is_widened_weight and isinstance(x, Map):  # The narrow weight itself is turned, ahead of time.
            turned = tuple(self.transpose(operand, order) for operand in x.operands)
            return self.add(type(x)(turned[0].shape, x.dtype, turned, x.function))
        return self.reindex(x, [x.shape[d] for d in order], [dimension(order.index(d)) for d in range(x.rank)])

    def slice(self, x: Node, axis: int, part: slice) -> Node:
        axis = axis_of(x, axis)
        return self.stride(x, axis, *self.steps_of(part, x.shape[axis]))

    def stride(self, x: Node, axis: int, start: Size, count: Size, step: int = 1) -> Node:
        index = lanes_of(x.shape)
        index[axis] = index[axis] * step + start
        return self.reindex(x, with_size(x.shape, axis, count), index)

    def steps_of(self, part: builtins.slice, size: Size, count: Size | None = None) -> tuple[Size, Size, int]:
        """A slice's start, count and step. Where lengths vary, it is required to start within its dimension."""
        if not varies([size, part.start, part.stop]):
            kept = range(size)[part]
            return kept.start, len(kept), kept.step
        step = part.step or 1
        is_forward = step > 0
        lowest, highest = (0, size) if is_forward else (-1, size - 1)

        def clamped(at: Size | None, default: Size) -> Size:
            if at is None:
                return default
            if capacity(at + size) < 0:
                return lowest
            return at + size if capacity(at) < 0 else least(at, highest)

        start = clamped(part.start, lowest if is_forward else highest)
        if count is None:
            stop = clamped(part.stop, highest if is_forward else lowest)
            count = (stop - start + step - (1 if is_forward else -1)) // step
        for end in (expr(start), expr(start + (count - 1) * step)):
            self.require((end >= 0) & (end < size))
        return start, count, step

    def split(self, x: Node, axis: int, sizes: Sequence[Size]) -> list[Node]:
        return [self.slice(x, axis, slice(start, stop)) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def tile(self, x: Node, shape: Sequence[Size]) -> Node:
        """Repeats `x` to fill a shape, which may have more dimensions."""
        added = len(shape) - x.rank
        sides = zip(lanes_of(shape)[added:], x.shape, shape[added:], strict=True)
        return self.reindex(x, shape, [at if size == whole else at % (size or 1) for at, size, whole in sides])

    def pad(self, x: Node, before: Sequence[int], after: Sequence[int], fill: float = 0.0) -> Node:
        shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
        index = [at - first for at, first in zip(lanes_of(shape), before, strict=True)]
        starts = [at >= 0 for at, added in zip(index, before, strict=True) if added]
        ends = [at < size for at, size, added in zip(index, x.shape, after, strict=True) if added]
        return self.reindex(x, shape, index, all_of([*starts, *ends]), fill)

    def pad_along(self, x: Node, axis: int, before: Size, after: Size, fill: float = 0.0) -> Node:
        none = (0,) * x.rank
        return self.pad(x, with_size(none, axis, before), with_size(none, axis, after), fill)

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        parts = [part for part in parts if part.size] or parts[:1]
        axis = axis_of(parts[0], axis)
        if len({with_size(part.shape, axis, 0) for part in parts}) > 1:
            raise Error(f"tensors of shapes {[part.shape for part in parts]} cannot be joined along dimension {axis}")
        together = self._first_together(parts)
        if together and all(part.shape[0] % together == 0 for part in parts):
            turned = [self.channels_last(part, together) for part in parts]
            if not any(map(self.images_together, turned)):
                turned_axis = (0, -1, *range(1, parts[0].rank))[axis]
                return self.channels_first(self.concatenate(turned, turned_axis), together)
        most = self.purpose.limits.loads
        if len(parts) > most:
            # Each part is padded to the whole, so many are joined a few at a time.
            runs = [parts[start : start + most] for start in range(0, len(parts), most)]
            joined_runs = [self.concatenate(run, axis) for run in runs]
            self.barriers.update(run for run in joined_runs if isinstance(run, Map) and not run.is_constant)
            return self.concatenate(joined_runs, axis)
        return self._overlaid(parts, axis)

    def _overlaid(self, parts: Sequence[Node], axis: int) -> Node:
        """The sum of the parts, each padded with zeros to where it lies in the whole."""
        total = sum(part.shape[axis] for part in parts)
        end = parts[0].shape[axis]
        joined = self.pad_along(parts[0], axis, 0, total - end)
        for part in parts[1:]:
            start, end = end, end + part.shape[axis]
            padded = self.pad_along(part, axis, start, total - end)
            joined = self._map("or" if part.dtype is boolean else "add", [joined, padded], padded.shape, part.dtype)
        return joined

    def reduce(self, combine: str, x: Node, axes: Sequence[int], keep: bool = False) -> Node:
        axes = sorted({axis_of(x, axis) for axis in axes}) if x.rank else []
        others = [d for d in range(x.rank) if d not in axes]
        rows, columns = math.prod(x.shape[d] for d in others), math.prod(x.shape[d] for d in axes)
        shape = [1 if d in axes else size for d, size in enumerate(x.shape) if keep or d not in axes]
        if columns == 0:
            return self.broadcast(self.constant(identity(combine, x.dtype), x.dtype), shape)
        matrix = self.reshape(self.transpose(x, [*others, *axes]), (rows, columns))
        return self.reshape(matrix if columns == 1 else self.add(Reduce((rows,), x.dtype, (matrix,), combine)), shape)


def _likeness(node: Node) -> tuple[object, ...]:
    """What equal nodes share."""
    if isinstance(node, Constant):
        return node.shape, node.dtype, node.array.tobytes() if node.size <= _MOST_COMPARED else node
    held = (getattr(node, each.name) for each in fields(node))
    # As text, a NaN equals itself, and the two zeros differ.
    return type(node), *(str(value) if isinstance(value, float) else value for value in held)


def _unchanged_by(function: str, operands: Sequence[Node], dtype: DType) -> Node | None:
    """The operand that is the result, as the other is neutral. Constants are folded in any case."""
    if function not in _NEUTRAL:
        return None
    orders = (operands, operands[::-1]) if function in _COMMUTATIVE else (operands,)
    for kept, other in orders:
        if kept.dtype is dtype and not kept.is_constant and number_of(other) == _NEUTRAL[function]:
            return kept
    return None


def _exact_reciprocal(number: float | None) -> float | None:
    """That of a power of two, if it is well within the range of f32."""
    if number is None or abs(math.frexp(number)[0]) != 0.5:
        return None
    return 1 / number if 1e-30 < abs(number) < 1e30 else None


def type_of(spelling: object) -> DType:
    try:
        return as_dtype(spelling)
    except Error:
        raise Unsupported(f"the type {spelling} is not supported") from None
