"""ONNX's operators. A handler's parameters are the operator's inputs and attributes, so any other is refused."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from meshfold.dtypes import boolean, f32, i8, i32, i64, u8
from meshfold.errors import Error
from meshfold.frontends.graph import (
    convolutions,
    einsum,
    experts,
    extremes,
    gathers,
    layers,
    pooling,
    quantised,
    resampling,
    scatters,
)
from meshfold.frontends.graph.graph import Graph, Unsupported, type_of
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.shapes import axis_of, broadcast_shape, lanes_of, with_size
from meshfold.frontends.sliding import Sliding
from meshfold.ir.expr import Expr, maximum, minimum
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.lengths import Length, Size, varies

Integers = Node | Sequence[int] | None
"""An input in newer opsets, and an attribute in older ones."""


class Operator(NamedTuple):
    graph: Graph
    opset: int
    outputs: int

    def integers(self, given: Integers, role: str) -> list[Size]:
        values = self.graph.known(given, role).ravel() if isinstance(given, Node) else given or ()
        return [each if isinstance(each, Length) else int(each) for each in values]


Handler = Callable[..., Node | Sequence[Node]]


def _mapped(function: str, order: int = 1) -> Handler:
    def handler(op: Operator, *operands: Node) -> Node:
        if len(operands) != FUNCTIONS[function].arity or len({each.dtype for each in operands[-2:]}) > 1:
            raise Error(f"it cannot take inputs of the types {', '.join(str(each.dtype) for each in operands)}")
        return op.graph.map(function, *operands[::order])

    return handler


def _folded(function: str) -> Handler:
    return lambda op, *operands: reduce(partial(op.graph.map, function), operands)


def _power(op: Operator, x: Node, y: Node) -> Node:
    g, working = op.graph, x.dtype if x.dtype.is_float or not y.dtype.is_float else f32
    power = g.map("pow", g.cast(x, working), g.cast(y, working))
    # A whole power must not be cut to the integer below for an error in its last place.
    return power if working is x.dtype else g.cast(g.map("mul", power, 1 + 2**-21), x.dtype)


def _hard_sigmoid(op: Operator, x: Node, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return layers.clip(op.graph, op.graph.map("add", op.graph.map("mul", x, alpha), beta), 0, 1)


def _softplus(op: Operator, x: Node) -> Node:
    f = op.graph.map
    return f("add", f("max", x, 0), layers.in_f32("log1p", op.graph, f("exp", f("neg", f("abs", x)))))


def _selu(op: Operator, x: Node, alpha: float = 1.6732632, gamma: float = 1.050701) -> Node:
    f = op.graph.map
    return f("mul", f("select", f("lt", 0, x), x, f("mul", layers.in_f32("expm1", op.graph, x), alpha)), gamma)


def _in_f32(name: str) -> Handler:
    return lambda op, x: layers.in_f32(name, op.graph, x)


def _is_infinite(op: Operator, x: Node, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    f = op.graph.map
    below = f("and", f("eq", x, -math.inf), detect_negative)
    return f("or", below, f("and", f("eq", x, math.inf), detect_positive))


def _dropout(op: Operator, x: Node, ratio: Any = None, training: Node | None = None, seed: int = 0) -> list[Node]:
    if training and op.graph.known(training, "mode") and (ratio is None or op.graph.known(ratio, "ratio")):
        raise Unsupported("it is training")
    return [x, op.graph.broadcast(op.graph.constant(True), x.shape)]


def _constant(op: Operator, **value: Any) -> Node:
    ((kind, held),) = value.items()
    if kind not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise Unsupported(f"it has a {kind}")
    return op.graph.constant(held)


def _filled(op: Operator, shape: Node, value: Any = np.float32(0)) -> Node:  # noqa: B008
    return op.graph.broadcast(op.graph.constant(np.reshape(value, ())), op.integers(shape, "shape"))


def _range(op: Operator, *ends: Node, stash_type: int = 1) -> Node:
    start, limit, step = (op.graph.known(each, "range").item() for each in ends)
    count = -((start - limit) // step) if varies([start, limit]) else max(math.ceil((limit - start) / step), 0)
    if varies([count]) and step == 1:
        count = limit - start
    return op.graph.arange(count, ends[0].dtype, start, step)


def _cast(op: Operator, x: Node, to: int | Node, saturate: int = 1, round_mode: str = "") -> Node:
    dtype = to.dtype if isinstance(to, Node) else type_of(helper.tensor_dtype_to_np_dtype(to))
    if dtype.is_float and not dtype.has_infinity and saturate:
        x = layers.clip(op.graph, op.graph.cast(x, f32), -dtype.range[1], dtype.range[1])
    return op.graph.cast(x, dtype)


def _reshape(op: Operator, x: Node, shape: Node, allowzero: int = 0) -> Node:
    sizes = op.integers(shape, "shape")
    return op.graph.reshape(x, [x.shape[d] if size == 0 and not allowzero else size for d, size in enumerate(sizes)])


def _flatten(op: Operator, x: Node, axis: int = 1) -> Node:
    return op.graph.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(op: Operator, x: Node, axes: Integers = None) -> Node:
    gone = {axis_of(x, axis) for axis in op.integers(axes, "axes")} or {d for d, n in enumerate(x.shape) if n == 1}
    return op.graph.reshape(x, [size for d, size in enumerate(x.shape) if d not in gone])


def _unsqueeze(op: Operator, x: Node, axes: Integers) -> Node:
    shape, added = list(x.shape), op.integers(axes, "axes")
    for axis in sorted(axis % (x.rank + len(added)) for axis in added):
        shape.insert(axis, 1)
    return op.graph.reshape(x, shape)


def _slice(
    op: Operator, x: Node, starts: Integers, ends: Integers, axes: Integers = None, steps: Integers = None
) -> Node:
    firsts, lasts = op.integers(starts, "start"), op.integers(ends, "end")
    along, strides = op.integers(axes, "axes") or range(len(firsts)), op.integers(steps, "step") or [1] * len(firsts)
    for axis, first, last, step in zip(along, firsts, lasts, strides, strict=True):
        is_fixed = not varies([first, x.shape[axis]])
        x = op.graph.slice(x, axis, slice(max(first, -x.shape[axis]) if is_fixed else first, last, step))
    return x


def _split(op: Operator, x: Node, split: Integers = None, axis: int = 0, num_outputs: int = 0) -> list[Node]:
    if (sizes := op.integers(split, "sizes")) and sum(sizes) != x.shape[axis]:
        raise Error(f"the sizes {sizes} do not add up to {x.shape[axis]}")
    return op.graph.split(x, axis, sizes or [-(-x.shape[axis] // op.outputs)] * op.outputs)


def _pad(
    op: Operator,
    x: Node,
    pads: Integers,
    value: Node | float | None = None,
    axes: Integers = None,
    mode: str = "constant",
) -> Node:
    amounts, before, after = op.integers(pads, "padding"), [0] * x.rank, [0] * x.rank
    along = op.integers(axes, "axes") or range(x.rank)
    for number, axis in enumerate(along):
        before[axis], after[axis] = amounts[number], amounts[number + len(along)]
    if mode == "constant":
        fill = op.graph.known(value, "value").item() if isinstance(value, Node) else value
        return op.graph.pad(x, before, after, fill or 0.0)

    x = op.graph.pad(x, [min(amount, 0) for amount in before], [min(amount, 0) for amount in after])
    before, after = ([max(amount, 0) for amount in side] for side in (before, after))

    def source(at: Expr, size: int) -> Expr:
        turned = at % max(2 * size - 2, 1)
        return {
            "edge": maximum(minimum(at, size - 1), 0),
            "wrap": at % size,
            "reflect": minimum(turned, 2 * size - 2 - turned),
        }[mode]

    shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
    return op.graph.reindex(
        x, shape, [source(at - first, n) for at, first, n in zip(lanes_of(shape), before, x.shape, strict=True)]
    )


def _tile(op: Operator, x: Node, repeats: Node) -> Node:
    return op.graph.tile(
        x, [size * count for size, count in zip(x.shape, op.integers(repeats, "repeats"), strict=True)]
    )


def _triangle(op: Operator, x: Node, k: Node | None = None, upper: int = 1) -> Node:
    *_, row, column = index = lanes_of(x.shape)
    diagonal = row + sum(op.integers(k, "diagonal"))
    return op.graph.reindex(x, x.shape, index, column >= diagonal if upper else column <= diagonal)


def _gather_points(op: Operator, x: Node, ids: Node, batch_dims: int = 0) -> Node:
    g, shape = op.graph, ids.shape[:-1]
    batch = [
        g.constant(np.arange(n).reshape(with_size((1,) * len(shape), d, n))) for d, n in enumerate(shape[:batch_dims])
    ]
    places = [g.reshape(each, shape) for each in g.split(ids, -1, [1] * ids.shape[-1])]
    return gathers.gather_points(g, x, [*batch, *places], 0)


def _gemm(
    op: Operator,
    a: Node,
    b: Node,
    c: Node | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    g = op.graph
    a, b = (g.transpose(x, (*range(x.rank - 2), -1, -2)) if turn else x for x, turn in ((a, transA), (b, transB)))
    product = g.map("mul", layers.matmul(g, a, b), alpha)
    return g.map("add", product, g.map("mul", c, beta)) if c else product


def _sliding(
    x: Node, kernel_shape: Sequence[int], auto_pad: str = "NOTSET", pads: Sequence[int] = (),
    strides: Sequence[int] = (), dilations: Sequence[int] = (),
) -> Sliding:  # fmt: skip
    image, rank = x.shape[2:], x.rank - 2
    steps, gaps, amounts = tuple(strides or [1] * rank), tuple(dilations or [1] * rank), tuple(pads or [0] * 2 * rank)
    if auto_pad.startswith("SAME"):
        sides = zip(image, kernel_shape, steps, gaps, strict=True)
        totals = [max((n - 1) // step * step + (k - 1) * gap + 1 - n, 0) for n, k, step, gap in sides]
        before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
        amounts = (*before, *(total - first for total, first in zip(totals, before, strict=True)))
    return Sliding(image, tuple(kernel_shape), steps, amounts[:rank], amounts[rank:], gaps)


def _convolution(op: Operator, x: Node, w: Node, bias: Node | None = None, group: int = 1, **window: Any) -> Node:
    window["kernel_shape"] = w.shape[2:]
    return convolutions.convolution(op.graph, x, w, bias, _sliding(x, **window), group)


def _transposed_convolution(
    op: Operator, x: Node, w: Node, bias: Node | None = None, group: int = 1, output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (), auto_pad: str = "NOTSET", **window: Any,
) -> Node:  # fmt: skip
    window["kernel_shape"] = w.shape[2:]
    sliding, extra = _sliding(x, **window), output_padding or (0,) * (x.rank - 2)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[2 - x.rank :] or [n * step for n, step in zip(sliding.image, sliding.stride, strict=True)]
        sides = zip(sliding.image, sliding.window, sliding.stride, sliding.dilation, extra, wanted, strict=True)
        totals = [(n - 1) * step + more + (k - 1) * gap + 1 - size for n, k, step, gap, more, size in sides]
        before = [max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2) for total in totals]
        after = (total - first for total, first in zip(totals, before, strict=True))
        sliding = sliding._replace(before=tuple(before), after=tuple(after))
    return convolutions.transposed_convolution(op.graph, x, w, bias, sliding, extra, group)


def _pool(
    combine: str,
    op: Operator,
    x: Node,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **window: Any,
) -> Node:
    ceil = bool(ceil_mode) and window.get("auto_pad", "NOTSET") == "NOTSET"
    return pooling.pool(op.graph, x, combine, _sliding(x, **window), ceil, bool(count_include_pad))


def _batch_norm(
    op: Operator,
    x: Node,
    *rest: Node,
    epsilon: float = 1e-5,
    momentum: float = 0,
    training_mode: int = 0,
    spatial: int = 1,
) -> Node:
    if training_mode or not spatial:
        raise Unsupported("it is training" if training_mode else "it is not spatial")
    weight, bias, centre, variance = rest
    return convolutions.batch_norm(op.graph, x, weight, bias, centre, variance, epsilon)


def _norm(
    centred: bool, op: Operator, x: Node, weight: Node, bias: Node | None = None, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:  # fmt: skip
    y, *statistics = layers.normalise(op.graph, x, axis, epsilon, centred)
    return [op.graph.cast(layers.affine(op.graph, y, weight, bias), x.dtype), *statistics]


def _instance_norm(op: Operator, x: Node, weight: Node, bias: Node, epsilon: float = 1e-5) -> Node:
    weight, bias = (op.graph.reshape(each, (-1, *(1,) * (x.rank - 2))) for each in (weight, bias))
    return _norm(True, op, x, weight, bias, 2, epsilon)[0]


def _position(
    combine: str, op: Operator, x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    found = extremes.arg_extreme(op.graph, combine, x, axis, bool(select_last_index))
    return found if keepdims else _squeeze(op, found, [axis])


def _softmax(log: bool, op: Operator, x: Node, axis: int | None = None) -> Node:
    if op.opset >= 13 or axis in (-1, x.rank - 1):
        return layers.softmax(op.graph, x, -1 if axis is None else axis, log)
    return op.graph.reshape(layers.softmax(op.graph, _flatten(op, x, 1 if axis is None else axis), -1, log), x.shape)


def _reduce(
    combine: str, op: Operator, x: Node, axes: Integers = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Node:
    along = op.integers(axes, "axes") or range(0 if noop_with_empty_axes else x.rank)
    if combine == "mean":
        return layers.mean(op.graph, x, along, bool(keepdims))
    return op.graph.reduce(combine, x, along, bool(keepdims))


def _running_sum(op: Operator, x: Node, axis: Node, exclusive: int = 0, reverse: int = 0) -> Node:
    return layers.running_sum(op.graph, x, op.integers(axis, "axis")[0], bool(exclusive), bool(reverse))


def _top_k(op: Operator, x: Node, k: Node | int, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    return extremes.top_k(op.graph, x, op.integers(k, "k")[0] if isinstance(k, Node) else k, axis, bool(largest))


def _resize(
    op: Operator, x: Node, roi: Node | None = None, scales: Node | None = None, sizes: Node | None = None,
    axes: Sequence[int] = (), mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
    antialias: int = 0, keep_aspect_ratio_policy: str = "stretch", extrapolation_value: float = 0,
) -> Node:  # fmt: skip
    if op.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    along = [axis_of(x, axis) for axis in axes or range(x.rank)]
    if sizes and sizes.size:
        wanted = op.integers(sizes, "size")
        factors = [
            1 if new == x.shape[axis] else int(new) / int(x.shape[axis])
            for new, axis in zip(wanted, along, strict=True)
        ]
        if keep_aspect_ratio_policy != "stretch":
            factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(factors)] * len(along)
            wanted = [int(factors[0] * x.shape[axis] + 0.5) for axis in along]
    elif scales:
        factors = op.graph.known(scales, "scale").tolist()
        sides = zip(factors, along, strict=True)
        wanted = [
            x.shape[axis] if factor == 1 else int(np.float32(factor) * np.float32(x.shape[axis]))
            for factor, axis in sides
        ]
    else:
        raise Error("it has neither scales nor sizes")
    how = resampling.Filter(
        mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, bool(exclude_outside), bool(antialias)
    )
    if coordinate_transformation_mode == "tf_crop_and_resize":
        raise Unsupported("it crops")
    for axis, size, factor in zip(along, wanted, factors, strict=True):
        x = x if factor == 1 else resampling.resized(op.graph, x, axis, size, factor, how)
    return x


def _combine(reduction: str) -> str:
    if reduction not in ("none", "add", "max", "min"):
        raise Unsupported(f"it combines by {reduction}")
    return "" if reduction == "none" else reduction


def _scatter_points(op: Operator, x: Node, ids: Node, values: Node, reduction: str = "none") -> Node:
    places = [op.graph.reshape(each, ids.shape[:-1]) for each in op.graph.split(ids, -1, [1] * ids.shape[-1])]
    return scatters.scatter_points(op.graph, x, places, values, _combine(reduction))


def _scatter_elements(op: Operator, x: Node, ids: Node, values: Node, axis: int = 0, reduction: str = "none") -> Node:
    return scatters.scatter_elements(op.graph, x, ids, values, axis, _combine(reduction))


def _scatter_rows(
    op: Operator, x: Node, values: Node, starts: Node | None = None, axis: int = -2, mode: str = "linear"
) -> Node:
    """Each sequence's new rows go into its cache, from its own start on."""
    g, axis, units = op.graph, axis_of(x, axis), (1,) * x.rank
    places = g.reshape(g.arange(values.shape[axis]), with_size(units, axis, -1))
    places = g.map("add", places, g.reshape(starts, with_size(units, 0, -1))) if starts else places
    places = g.map("remainder", places, x.shape[axis]) if mode == "circular" else places
    return scatters.scatter_elements(g, x, g.broadcast(places, values.shape), values, axis)


def _spread(op: Operator, given: Node, x: Node, axis: int, block_size: int) -> Node:
    """A scale or a zero point, so that it broadcasts."""
    if given.size == 1:
        return op.graph.reshape(given, ())
    if not block_size:
        return op.graph.reshape(given, with_size((1,) * x.rank, axis_of(x, axis), -1))
    index = lanes_of(x.shape)
    index[axis] //= block_size
    return op.graph.reindex(given, x.shape, index)


def _dequantise(
    op: Operator,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    scale, zero = _spread(op, scale, x, axis, block_size), zero and _spread(op, zero, x, axis, block_size)
    values = quantised.dequantised(op.graph, x, scale, zero)
    return _cast(op, values, output_dtype) if output_dtype else values


def _quantise(
    op: Operator, x: Node, scale: Node, zero: Node | None = None, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Node:  # fmt: skip
    g = op.graph
    dtype = zero.dtype if zero else type_of(helper.tensor_dtype_to_np_dtype(output_dtype)) if output_dtype else u8
    steps = g.map("div", g.cast(x, f32), g.cast(_spread(op, scale, x, axis, block_size), f32))
    steps = steps if dtype.is_float else g.map("rint", steps)
    steps = g.map("add", steps, g.cast(_spread(op, zero, x, axis, block_size), f32)) if zero else steps
    if dtype.is_float:
        return _cast(op, steps, g.constant(0, dtype), saturate)
    limits = np.iinfo(dtype.numpy)
    held = (zero and g.origins.code_ranges.get(zero)) or range(limits.min, limits.max + 1)
    return g.cast(layers.clip(g, steps, held[0], held[-1]), dtype)


def _integer_product(op: Operator, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    g = op.graph
    a, b = g.cast(a, i32), g.cast(b, i32)
    a = g.map("sub", a, g.cast(g.reshape(a_zero, (-1, 1)) if a_zero.rank == 1 else a_zero, i32)) if a_zero else a
    return layers.matmul(g, a, g.map("sub", b, g.cast(b_zero, i32)) if b_zero else b)


def _product_of_few_bits(
    op: Operator, a: Node, packed: Node, scales: Node, zeros: Node | None = None, order: None = None,
    bias: Node | None = None, *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
) -> Node:  # fmt: skip
    g, blocks, middle = op.graph, -(-K // block_size), 1 << bits - 1
    if order or bits not in (2, 4, 8):
        raise Unsupported("its blocks are reordered" if order else f"it has {bits} bits")

    def unpacked(node: Node, count: int) -> Node:
        """For each column, so many codes about zero. The first lies in the low bits of its byte."""
        octets = g.known(node, "weight").reshape(N, -1, 1).astype(np.int16)
        codes = (octets >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(N, -1)[:, :count] - middle
        return g.named(g.name_of(node), g.constant(codes.T, i8))

    def by_block(node: Node) -> Node:
        row, column = lanes_of((K, N))
        return g.reindex(node, (K, N), [row // block_size, column])

    weight = quantised.widened(g, unpacked(packed, K), a.dtype)
    if zeros and zeros.dtype.is_float:
        weight = g.map(
            "sub", weight, by_block(g.transpose(g.map("sub", g.reshape(zeros, (N, blocks)), middle), (1, 0)))
        )
    elif zeros:
        weight = g.map("sub", weight, g.cast(by_block(unpacked(zeros, blocks)), a.dtype))
    product = layers.matmul(g, a, g.map("mul", weight, by_block(g.transpose(g.reshape(scales, (N, blocks)), (1, 0)))))
    return g.map("add", product, bias) if bias else product


CONTRIBUTED: dict[str, Handler] = {"MatMulNBits": _product_of_few_bits}
"""Of ONNX Runtime's own domain."""
EXPANDED = (
    "Attention", "Celu", "DynamicQuantizeLinear", "Elu", "GroupNormalization", "ReduceL1", "ReduceL2",
    "ReduceSumSquare", "RotaryEmbedding", "Softsign", "Swish", "ThresholdedRelu",
)  # fmt: skip
"""These are imported as the standard defines them, from other operators."""

_SAME_NAMES = (
    "Add", "Sub", "Mul", "Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Tanh", "Sigmoid", "Floor", "Ceil", "Sin", "Cos",
)  # fmt: skip
OPERATORS: dict[str, Handler] = {
    **{name: _mapped(name.lower()) for name in (*_SAME_NAMES, "And", "Or", "Xor")},
    **{name: _mapped(function) for name, function in (("Equal", "eq"), ("Less", "lt"), ("LessOrEqual", "le"))},
    "Greater": _mapped("lt", -1),
    "GreaterOrEqual": _mapped("le", -1),
    "Reciprocal": _mapped("recip"),
    "Where": _mapped("select"),
    "Min": _folded("min"),
    "Max": _folded("max"),
    "Sum": _folded("add"),
    "Div": lambda op, a, b: op.graph.map("div" if a.dtype.is_float else "quotient", a, b),
    "Mod": lambda op, a, b, fmod=0: op.graph.map("remainder", a, b) if fmod else layers.modulo(op.graph, a, b),
    "Round": _in_f32("rint"),
    **{name: _in_f32(name.lower()) for name in ("Tan", "Sinh", "Cosh", "Expm1")},
    "IsInf": _is_infinite,
    "Pow": _power,
    "Not": lambda op, x: op.graph.map("xor", x, True, dtype=boolean),
    "IsNaN": lambda op, x: op.graph.map("ne", x, x),
    "Relu": lambda op, x: op.graph.map("max", x, 0),
    "LeakyRelu": lambda op, x, alpha=0.01: layers.leaky_relu(op.graph, x, alpha),
    "PRelu": lambda op, x, slope: layers.leaky_relu(op.graph, x, slope),
    "Gelu": lambda op, x, approximate="none": layers.gelu(op.graph, x, approximate),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda op, x: op.graph.map("mul", x, _hard_sigmoid(op, x, 1 / 6)),
    "Softplus": _softplus,
    "Mish": lambda op, x: op.graph.map("mul", x, op.graph.map("tanh", _softplus(op, x))),
    "Selu": _selu,
    "Clip": lambda op, x, min=None, max=None: layers.clip(op.graph, x, min, max),
    "Cast": _cast,
    "CastLike": _cast,
    "Identity": lambda op, x: x,
    "Dropout": _dropout,
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Shape": lambda op, x, start=0, end=None: op.graph.constant(x.shape[start:end], i64),
    "Size": lambda op, x: op.graph.constant(x.size, i64),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda op, x, perm=None: op.graph.transpose(x, range(x.rank)[::-1] if perm is None else perm),
    "Expand": lambda op, x, shape: op.graph.broadcast(x, broadcast_shape(x.shape, tuple(op.integers(shape, "shape")))),
    "Concat": lambda op, *parts, axis: op.graph.concatenate(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Tile": _tile,
    "Trilu": _triangle,
    "Gather": lambda op, x, ids, axis=0: gathers.gather(op.graph, x, ids, axis),
    "GatherElements": lambda op, x, ids, axis=0: gathers.gather_elements(op.graph, x, ids, axis),
    "GatherND": _gather_points,
    "CumSum": _running_sum,
    "MatMul": lambda op, a, b: experts.matmul(op.graph, a, b),
    "Einsum": lambda op, *operands, equation: einsum.einsum(op.graph, equation, operands),
    "TopK": _top_k,
    "Resize": _resize,
    "ScatterND": _scatter_points,
    **dict.fromkeys(("Scatter", "ScatterElements"), _scatter_elements),
    "TensorScatter": _scatter_rows,
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "MatMulInteger": _integer_product,
    "Gemm": _gemm,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "mean"),
    "GlobalMaxPool": lambda op, x: _reduce("max", op, x, range(2, x.rank)),
    "GlobalAveragePool": lambda op, x: _reduce("mean", op, x, range(2, x.rank)),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": partial(_norm, True),
    "RMSNormalization": partial(_norm, False),
    "InstanceNormalization": _instance_norm,
    "ArgMax": partial(_position, "max"),
    "ArgMin": partial(_position, "min"),
    "Softmax": partial(_softmax, False),
    "LogSoftmax": partial(_softmax, True),
    **{
        f"Reduce{name}": partial(_reduce, combine)
        for name, combine in (("Sum", "add"), ("Prod", "mul"), ("Mean", "mean"))
    },
    **{f"Reduce{name}": partial(_reduce, name.lower()) for name in ("Max", "Min")},
}
