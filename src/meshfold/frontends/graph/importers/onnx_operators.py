"""ONNX's operators. A handler's parameters are the operator's inputs and attributes, so any other is refused."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from meshfold.dtypes import boolean, f32, i64
from meshfold.errors import Error
from meshfold.frontends.graph import images, layers
from meshfold.frontends.graph.graph import Graph, Unsupported, axis_of, broadcast_shape, own, type_of, with_size
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.sliding import Sliding
from meshfold.ir.expr import Expr, maximum, minimum
from meshfold.ir.functions import FUNCTIONS

Integers = Node | Sequence[int] | None
"""An input in newer opsets, and an attribute in older ones."""


class Operator(NamedTuple):
    graph: Graph
    opset: int
    outputs: int

    def integers(self, given: Integers, role: str) -> list[int]:
        return [
            int(each) for each in (self.graph.known(given, role).ravel() if isinstance(given, Node) else given or ())
        ]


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
    return op.graph.constant(start + step * np.arange(max(math.ceil((limit - start) / step), 0)), ends[0].dtype)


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
        x = op.graph.slice(x, axis, slice(max(first, -x.shape[axis]), last, step))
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
        x, shape, [source(at - first, n) for at, first, n in zip(own(shape), before, x.shape, strict=True)]
    )


def _tile(op: Operator, x: Node, repeats: Node) -> Node:
    return op.graph.tile(
        x, [size * count for size, count in zip(x.shape, op.integers(repeats, "repeats"), strict=True)]
    )


def _triangle(op: Operator, x: Node, k: Node | None = None, upper: int = 1) -> Node:
    *_, row, column = index = own(x.shape)
    diagonal = row + sum(op.integers(k, "diagonal"))
    return op.graph.reindex(x, x.shape, index, column >= diagonal if upper else column <= diagonal)


def _gather_points(op: Operator, x: Node, ids: Node, batch_dims: int = 0) -> Node:
    g, shape = op.graph, ids.shape[:-1]
    batch = [
        g.constant(np.arange(n).reshape(with_size((1,) * len(shape), d, n))) for d, n in enumerate(shape[:batch_dims])
    ]
    places = [g.reshape(each, shape) for each in g.split(ids, -1, [1] * ids.shape[-1])]
    return g.gather_points(x, [*batch, *places], 0)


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
    return images.convolution(op.graph, x, w, bias, _sliding(x, **window), group)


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
    return images.transposed_convolution(op.graph, x, w, bias, sliding, extra, group)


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
    return images.pool(op.graph, x, combine, _sliding(x, **window), ceil, bool(count_include_pad))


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
    return images.batch_norm(op.graph, x, weight, bias, centre, variance, epsilon)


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
    found = layers.arg_extreme(op.graph, combine, x, axis, bool(select_last_index))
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


EXPANDED = (
    "Attention", "Celu", "Elu", "GroupNormalization", "ReduceL1", "ReduceL2", "ReduceSumSquare",
    "RotaryEmbedding", "Softsign", "Swish", "ThresholdedRelu",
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
    "Gather": lambda op, x, ids, axis=0: op.graph.gather(x, ids, axis),
    "GatherElements": lambda op, x, ids, axis=0: op.graph.gather_elements(x, ids, axis),
    "GatherND": _gather_points,
    "CumSum": _running_sum,
    "MatMul": lambda op, a, b: layers.matmul(op.graph, a, b),
    "Gemm": _gemm,
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "add"),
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
