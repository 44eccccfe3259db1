"""StableHLO's and CHLO's operators that have no regions, as nodes of a graph. Each follows the specification's name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from meshfold.dtypes import Array, DType, Tensor, boolean
from meshfold.frontends.graph import convolutions, extremes, layers
from meshfold.frontends.graph.graph import Graph, Unsupported, type_of
from meshfold.frontends.graph.importers.stablehlo_values import Value, broadcast_in_dim, inverse, mapped, uncast
from meshfold.frontends.graph.nodes import Map, Node, gathered
from meshfold.frontends.graph.origins import Shift
from meshfold.frontends.graph.shapes import lanes_of
from meshfold.frontends.sliding import Sliding
from meshfold.ir.expr import Expr, all_of, expr, maximum, minimum
from meshfold.ir.functions import identity

_ELEMENTS = {"i1": "bool", "ui8": "uint8", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_ELEMENTS |= {"i8": "int8", "i32": "int32", "i64": "int64", "f8E4M3FN": "float8_e4m3fn"}


class Call(NamedTuple):
    """One operation, as its handler sees it."""

    g: Graph
    op: Any

    @property
    def result(self) -> Tensor:
        return tensor_of(self.op.results[0].type)

    def attribute(self, name: str) -> Any:
        return self.op.attributes[name] if name in self.op.attributes else None  # noqa: SIM401

    def integer(self, name: str) -> int:
        return int(self.attribute(name).value)

    def integers(self, name: str, count: int = 0) -> tuple[int, ...]:
        """If it is left out, so many ones."""
        return (1,) * count if self.attribute(name) is None else tuple(map(int, self.attribute(name)))

    def padding(self, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        given = self.attribute("padding")
        pairs = np.zeros((rank, 2), int) if given is None else np.broadcast_to(np.array(given), (rank, 2))
        return tuple(pairs[:, 0].tolist()), tuple(pairs[:, 1].tolist())


def tensor_of(kind: Any) -> Tensor:
    if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
        raise Unsupported(f"{kind} is no tensor of a fixed shape")
    if (name := _ELEMENTS.get(str(kind.element_type))) is None:
        raise Unsupported(f"the type {kind.element_type} is none of f32, f16, bf16, fp8, i8, u8, i32, i64 and bool")
    return Tensor(kind.shape, type_of(np.dtype(name)))


def constant(call: Call) -> Node:
    tensor, held = call.result, call.attribute("value")
    if held.is_splat:
        return call.g.broadcast(call.g.constant(held.get_splat_value().value, tensor.dtype), tensor.shape)
    return call.g.constant(_elements(held, tensor), tensor.dtype)


def _elements(held: Any, tensor: Tensor) -> Array:
    """The bindings give no buffer of a type that NumPy lacks, so those are read from their text."""
    if not tensor.dtype.is_float or tensor.dtype.numpy.isbuiltin == 1:
        return np.array(held)
    text = str(held).removeprefix("dense<").partition("> :")[0]
    if text.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), tensor.dtype.numpy).reshape(tensor.shape)
    words = text.replace("[", "").replace("]", "").split(", ")
    bits = np.dtype(f"uint{tensor.dtype.bits}")
    numbers = [np.array(int(x, 16), bits).view(tensor.dtype.numpy) if x.startswith("0x") else x for x in words]
    return np.array(list(map(float, numbers))).reshape(tensor.shape)


def iota(call: Call) -> Node:
    shape = call.result.shape
    return call.g.cast(call.g.index(shape, lanes_of(shape)[call.integer("iota_dimension")]), call.result.dtype)


def elementwise(function: str, call: Call, *operands: Value) -> Value:
    return mapped(call.g, function, *operands, dtype=call.result.dtype)


def extreme(function: str, call: Call, one: Value, other: Value) -> Value:
    for kept, bound in ((one, other), (other, one)):
        if bound.number == identity(function, kept.dtype):
            return kept
    return elementwise({"max": "or", "min": "and"}[function] if one.dtype is boolean else function, call, one, other)


def subtract(call: Call, x: Value, other: Value) -> Value:
    difference = elementwise("sub", call, x, other)
    if other.is_spread("max", x) and other.reduction:
        call.g.origins.shifts[difference.node] = Shift(x.node, x.order, other.reduction.axes)
    return difference


def divide(call: Call, x: Value, other: Value) -> Value:
    """`exp(s - max(s)) / sum(exp(s - max(s)))` becomes the graph's own softmax, which a product can take in."""
    g, weights = call.g, uncast(x.node)
    if not x.dtype.is_float:
        return elementwise("quotient", call, x, other)
    if isinstance(weights, Map) and weights.function == "exp" and other.is_spread("add", x) and other.reduction:
        shift = g.origins.shifts.get(uncast(weights.operands[0]))
        if shift and (shift.order, shift.axes) == (x.order, other.reduction.axes):
            softmax = layers.softmax(g, shift.scores, shift.order[shift.axes[0]])
            return Value(g.cast(softmax, x.dtype), x.order)
    return elementwise("div", call, x, other)


def convert(call: Call, x: Value) -> Value:
    dtype = call.result.dtype
    return Value(call.g.cast(x.node, dtype), x.order, x.reduction if dtype.is_float else None)


def compare(call: Call, a: Value, b: Value) -> Value:
    direction = stablehlo.ComparisonDirectionAttr(call.attribute("comparison_direction")).value.lower()
    if a.dtype.is_float and "TOTALORDER" in str(call.attribute("compare_type")):
        raise Unsupported("it compares floats by their total order")
    function, operands = {"gt": ("lt", (b, a)), "ge": ("le", (b, a))}.get(direction, (direction, (a, b)))
    return mapped(call.g, function, *operands)


def _of_one(compute: Callable[[Graph, Node], Node], call: Call, x: Value) -> Value:
    return Value(compute(call.g, x.node), x.order)


def _not(g: Graph, x: Node) -> Node:
    return g.map("xor", x, x.dtype.all_ones)


def _sign(g: Graph, x: Node) -> Node:
    return g.map("select", g.map("lt", 0, x), 1, g.map("select", g.map("lt", x, 0), -1, x))


def clamp(call: Call, low: Value, x: Value, high: Value) -> Value:
    return mapped(call.g, "min", mapped(call.g, "max", x, low), high)


def transpose(call: Call, x: Value) -> Value:
    return Value(x.node, tuple(x.order[d] for d in call.integers("permutation")))


def broadcast(call: Call, x: Value) -> Value:
    return broadcast_in_dim(call.g, x, call.result.shape, call.integers("broadcast_dimensions"))


def concatenate(call: Call, *parts: Value) -> Node:
    return call.g.concatenate([part.plain(call.g) for part in parts], call.integer("dimension"))


def sliced(call: Call, x: Value) -> Node:
    shape, steps = call.result.shape, zip(call.integers("start_indices"), call.integers("strides"), strict=True)
    index = [at * step + start for at, (start, step) in zip(lanes_of(shape), steps, strict=True)]
    return call.g.reindex(x.plain(call.g), shape, index)


def reverse(call: Call, x: Value) -> Node:
    turned, shape = call.integers("dimensions"), x.shape
    index = [shape[d] - 1 - at if d in turned else at for d, at in enumerate(lanes_of(shape))]
    return call.g.reindex(x.plain(call.g), shape, index)


def pad(call: Call, x: Value, fill: Value) -> Node:
    if fill.number is None:
        raise Unsupported("its padding is not a constant")
    before, steps = call.integers("edge_padding_low"), [gap + 1 for gap in call.integers("interior_padding")]
    return _spaced(call.g, x.plain(call.g), call.result.shape, before, steps, fill.number)


def _spaced(g: Graph, x: Node, shape: Sequence[int], before: Sequence[int], steps: Sequence[int], fill: float) -> Node:
    """With `fill` before its elements, between them, and after them up to `shape`."""
    index, tests = [], []
    for at, size, first, step in zip(lanes_of(shape), x.shape, before, steps, strict=True):
        index.append((at - first) // step)
        tests += [at >= first, at - first <= (size - 1) * step, ((at - first) % step).equals(0)]
    return g.reindex(x, shape, index, all_of(tests), fill)


def _starts(
    g: Graph, starts: Sequence[Node], rooms: Sequence[int], shape: Sequence[int]
) -> tuple[list[Expr], list[Node]]:
    """Of a window, each kept within the room that it has. With them, the tables that they look up."""
    places, tables = [], list[Node]()
    for start, room in zip(starts, rooms, strict=True):
        if start.is_constant and start.size == 1:
            places.append(expr(int(np.clip(g.known(start, "start").item(), 0, room))))
        else:
            places.append(minimum(maximum(gathered(len(tables)), 0), room))
            tables.append(g.broadcast(start, shape))
    return places, tables


def dynamic_slice(call: Call, x: Value, *starts: Value) -> Node:
    g, shape = call.g, call.result.shape
    rooms = [whole - size for whole, size in zip(x.shape, shape, strict=True)]
    places, tables = _starts(g, [start.node for start in starts], rooms, shape)
    index = [at + start for at, start in zip(lanes_of(shape), places, strict=True)]
    return g.reindex(x.plain(g), shape, index, tables=tables)


def dynamic_update_slice(call: Call, x: Value, update: Value, *starts: Value) -> Node:
    g, shape = call.g, x.shape
    rooms = [whole - size for whole, size in zip(shape, update.shape, strict=True)]
    places, tables = _starts(g, [start.node for start in starts], rooms, shape)
    index = [at - start for at, start in zip(lanes_of(shape), places, strict=True)]
    inside = all_of(test for at, size in zip(index, update.shape, strict=True) for test in (at >= 0, at < size))
    is_new = g.reindex(g.constant(1, boolean), shape, [], inside, 0, tables)
    return g.map("select", is_new, g.reindex(update.plain(g), shape, index, inside, 0.0, tables), x.plain(g))


def gather(call: Call, x: Value, ids: Value) -> Node:
    g, shape, sizes = call.g, call.result.shape, call.integers("slice_sizes")
    numbers, lanes = stablehlo.GatherDimensionNumbers(call.attribute("dimension_numbers")), lanes_of(shape)
    batch = [at for d, at in enumerate(lanes) if d not in numbers.offset_dims]
    vector, table = numbers.index_vector_dim, ids.plain(g)
    in_table = [*batch[:vector], None, *batch[vector:]][: table.rank]

    windows = iter(lanes[d] for d in numbers.offset_dims)
    single = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    index = [expr(0) if d in single else next(windows) for d in range(len(sizes))]
    for d, paired in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        index[d] = batch[paired - (paired > vector)]

    moved = numbers.start_index_map
    starts = [g.reindex(table, shape, [expr(k) if at is None else at for at in in_table]) for k in range(len(moved))]
    places, tables = _starts(g, starts, [x.shape[d] - sizes[d] for d in moved], shape)
    for d, place in zip(moved, places, strict=True):
        index[d] += place
    return g.reindex(x.plain(g), shape, index, tables=tables)


def _multipliable(g: Graph, a: Node, b: Node, dtype: DType) -> tuple[Node, Node]:
    """A product's operands share a type, which may be narrower than its result's, but not of another kind."""
    if a.dtype is b.dtype and a.dtype.is_float == dtype.is_float:
        return a, b
    return g.cast(a, dtype), g.cast(b, dtype)


class _Side(NamedTuple):
    """One operand of a product, with its dimensions by what they do."""

    value: Value
    batch: list[int]
    summed: list[int]

    @property
    def free(self) -> list[int]:
        """As they lie, but with the longest last."""
        lying = [d for d in inverse(self.value.order) if d not in (*self.batch, *self.summed)]
        longest = max(reversed(lying), key=self.value.shape.__getitem__, default=None)
        return sorted(lying, key=lambda d: d == longest) if self.batch else lying

    def sizes(self, dimensions: Sequence[int]) -> list[int]:
        return [self.value.shape[d] for d in dimensions]


def dot_general(call: Call, lhs: Value, rhs: Value) -> Value:
    """With a batch, only one free dimension of the first operand makes rows. Heads that share their keys stay apart."""
    g, numbers = call.g, stablehlo.DotDimensionNumbers(call.attribute("dot_dimension_numbers"))
    sides = (
        _Side(lhs, numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
        _Side(rhs, numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions),
    )
    # An attention wants its softmax on the left, and any other product its weight on the right.
    is_swapped = uncast(rhs.node) in g.origins.softmaxes or (lhs.node.is_constant and not rhs.node.is_constant)
    left, right = sides[::-1] if is_swapped else sides

    batch, depth = left.sizes(left.batch), math.prod(left.sizes(left.summed))
    rows, columns = left.sizes(left.free), right.sizes(right.free)
    a = g.reshape(left.value.arranged(g, [*left.batch, *left.free, *left.summed]), (*batch, *(rows or [1]), depth))
    b = right.value.arranged(g, [*right.batch, *right.summed, *right.free])
    b = g.reshape(b, (*batch, *(1 for _ in rows[1:]), depth, math.prod(columns)))
    dtype = call.result.dtype
    a, b = _multipliable(g, a, b, dtype)
    node = g.reshape(layers.matmul(g, a, b, dtype), (*batch, *rows, *columns))

    of_left = [len(batch) + place for place in inverse(left.free)]
    of_right = [len(batch) + len(rows) + place for place in inverse(right.free)]
    return Value(node, (*range(len(batch)), *(of_right + of_left if is_swapped else of_left + of_right)))


def convolution(call: Call, x: Value, w: Value) -> Value:
    g, numbers = call.g, stablehlo.ConvDimensionNumbers(call.attribute("dimension_numbers"))
    rank, dtype = len(numbers.input_spatial_dimensions), call.result.dtype
    if call.integer("batch_group_count") != 1 or any(call.attribute("window_reversal") or ()):
        raise Unsupported("it groups its batch, or reverses its window")
    of_image = numbers.input_batch_dimension, numbers.input_feature_dimension
    of_filters = numbers.kernel_output_feature_dimension, numbers.kernel_input_feature_dimension
    of_result = numbers.output_batch_dimension, numbers.output_feature_dimension

    image = x.arranged(g, [*of_image, *numbers.input_spatial_dimensions])
    if numbers.input_feature_dimension == rank + 1:  # This moves nothing, but notes that its channels lie last.
        image = g.channels_first(g.channels_last(image))
    filters = w.arranged(g, [*of_filters, *numbers.kernel_spatial_dimensions])
    image, filters = _multipliable(g, image, filters, dtype)

    (before, after), gaps = call.padding(rank), call.integers("lhs_dilation", rank)
    if max(gaps) > 1 or min(*before, *after) < 0:
        sides = zip(image.shape[2:], gaps, before, after, strict=True)
        spaced = [first + (size - 1) * gap + 1 + last for size, gap, first, last in sides]
        image = _spaced(g, image, (*image.shape[:2], *spaced), (0, 0, *before), (1, 1, *gaps), 0.0)
        before = after = (0,) * rank
    strides, dilation = call.integers("window_strides", rank), call.integers("rhs_dilation", rank)
    sliding = Sliding(image.shape[2:], filters.shape[2:], strides, before, after, dilation)
    node = convolutions.convolution(g, image, filters, None, sliding, call.integer("feature_group_count"), dtype)
    return Value(node, inverse((*of_result, *numbers.output_spatial_dimensions)))


def top_k(call: Call, x: Value) -> list[Node]:
    values, places = extremes.top_k(call.g, x.plain(call.g), call.integer("k"), -1)
    return [values, call.g.cast(places, tensor_of(call.op.results[1].type).dtype)]


def custom_call(call: Call, *operands: Value) -> list[Value]:
    if (target := call.attribute("call_target_name").value) != "Sharding":
        raise Unsupported(f"it calls {target}")
    return list(operands)


_SAME_NAMES = (
    "add", "abs", "and", "or", "xor", "floor", "ceil", "log", "sqrt", "rsqrt", "tan", "tanh", "remainder", "select",
)  # fmt: skip
_FUNCTIONS = {
    **{name: name for name in _SAME_NAMES},
    "multiply": "mul",
    "negate": "neg",
    "power": "pow",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "logistic": "sigmoid",
    "sine": "sin",
    "cosine": "cos",
    "round_nearest_even": "rint",
    "round_nearest_afz": "round",
    "is_finite": "finite",
}
_OF_ONE: dict[str, Callable[[Graph, Node], Node]] = {
    "stablehlo.not": _not,
    "stablehlo.sign": _sign,
    "chlo.square": lambda g, x: g.map("mul", x, x),
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"stablehlo.{name}": partial(elementwise, function) for name, function in _FUNCTIONS.items()},
    **{f"chlo.{name}": partial(elementwise, name) for name in ("erf", "erfc", "sinh", "cosh", "tan")},
    **{name: partial(_of_one, compute) for name, compute in _OF_ONE.items()},
    **{
        f"stablehlo.{each.__name__}": each
        for each in (
            constant, iota, subtract, divide, convert, compare, clamp, transpose, reverse, pad, dynamic_slice,
            dynamic_update_slice, gather, dot_general, convolution, concatenate, custom_call,
        )
    },
    "stablehlo.maximum": partial(extreme, "max"),
    "stablehlo.minimum": partial(extreme, "min"),
    "stablehlo.slice": sliced,
    "stablehlo.reshape": lambda call, x: call.g.reshape(x.plain(call.g), call.result.shape),
    "stablehlo.broadcast_in_dim": broadcast,
    "stablehlo.optimization_barrier": lambda call, *operands: list(operands),
    "sdy.sharding_constraint": lambda call, x: x,
    "chlo.top_k": top_k,
}  # fmt: skip
