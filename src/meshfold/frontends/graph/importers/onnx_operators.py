"""The table of ONNX's operators, and the handlers of those that do arithmetic.

A handler's parameters are the operator's inputs and attributes, so any other is refused.
"""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from meshfold.dtypes import boolean, f32, i64
from meshfold.errors import Error
from meshfold.frontends.graph import (
    convolutions,
    einsum,
    experts,
    extremes,
    layers,
)
from meshfold.frontends.graph.graph import Unsupported
from meshfold.frontends.graph.importers import onnx_images, onnx_movement, onnx_quantised
from meshfold.frontends.graph.importers.onnx_call import Handler, Integers, Operator, element_type
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.shapes import along
from meshfold.ir.functions import FUNCTIONS
from meshfold.ir.lengths import varies


def _mapped(function: str, swaps: bool = False) -> Handler:
    def handler(op: Operator, *operands: Node) -> Node:
        if len(operands) != FUNCTIONS[function].arity or len({each.dtype for each in operands[-2:]}) > 1:
            raise Error(f"it cannot take inputs of the types {', '.join(str(each.dtype) for each in operands)}")
        return op.graph.map(function, *(reversed(operands) if swaps else operands))

    return handler


def _of_many(function: str) -> Handler:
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
    if len(value) != 1:
        raise Error(f"it has {len(value)} values, and needs one")
    ((kind, held),) = value.items()
    if kind not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise Unsupported(f"it has a {kind}")
    return op.graph.constant(held)


def _filled(op: Operator, shape: Node, value: Any = np.float32(0)) -> Node:  # noqa: B008
    return op.graph.broadcast(op.graph.constant(np.reshape(value, ())), op.integers(shape, "shape"))


def _range(op: Operator, first: Node, last: Node, delta: Node, stash_type: int = 1) -> Node:
    start, limit, step = (op.graph.known(each, "range").item() for each in (first, last, delta))
    if step == 0:
        raise Error("its step is 0")
    if not varies([start, limit]):
        count = max(math.ceil((limit - start) / step), 0)
    else:
        count = limit - start if step == 1 else -((start - limit) // step)
    return op.graph.arange(count, first.dtype, start, step)


def _cast(op: Operator, x: Node, to: int | Node, saturate: int = 1, round_mode: str = "") -> Node:
    return op.converted(x, to.dtype if isinstance(to, Node) else element_type(to), saturate)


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


def _batch_norm(
    op: Operator, x: Node, weight: Node, bias: Node, centre: Node, variance: Node, epsilon: float = 1e-5,
    momentum: float = 0, training_mode: int = 0, spatial: int = 1,
) -> Node:  # fmt: skip
    if training_mode or not spatial:
        raise Unsupported("it is training" if training_mode else "it is not spatial")
    return convolutions.batch_norm(op.graph, x, weight, bias, centre, variance, epsilon)


def _norm(
    centred: bool, op: Operator, x: Node, weight: Node, bias: Node | None = None, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:  # fmt: skip
    y, *statistics = layers.normalise(op.graph, x, axis, epsilon, centred)
    return [op.graph.cast(layers.affine(op.graph, y, weight, bias), x.dtype), *statistics]


def _instance_norm(op: Operator, x: Node, weight: Node, bias: Node, epsilon: float = 1e-5) -> Node:
    weight, bias = (op.graph.reshape(each, along(0, x.rank - 1)) for each in (weight, bias))
    return _norm(True, op, x, weight, bias, 2, epsilon)[0]


def _position(
    combine: str, op: Operator, x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    found = extremes.arg_extreme(op.graph, combine, x, axis, bool(select_last_index))
    return found if keepdims else onnx_movement.squeeze(op, found, [axis])


def _softmax(log: bool, op: Operator, x: Node, axis: int | None = None) -> Node:
    """Before opset 13, it is over all the dimensions from `axis` on."""
    if op.opset >= 13 or axis in (-1, x.rank - 1):
        return layers.softmax(op.graph, x, -1 if axis is None else axis, log)
    rows = onnx_movement.flatten(op, x, 1 if axis is None else axis)
    return op.graph.reshape(layers.softmax(op.graph, rows, -1, log), x.shape)


def _reduce(
    combine: str, op: Operator, x: Node, axes: Integers = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Node:
    reduced = op.integers(axes, "axes") or range(0 if noop_with_empty_axes else x.rank)
    if combine == "mean":
        return layers.mean(op.graph, x, reduced, bool(keepdims))
    return op.graph.reduce(combine, x, reduced, bool(keepdims))


def _running_sum(op: Operator, x: Node, axis: Node, exclusive: int = 0, reverse: int = 0) -> Node:
    return layers.running_sum(op.graph, x, op.integers(axis, "axis")[0], bool(exclusive), bool(reverse))


def _top_k(op: Operator, x: Node, k: Node | int, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Node]:
    return extremes.top_k(op.graph, x, op.integers(k, "k")[0] if isinstance(k, Node) else k, axis, bool(largest))


CONTRIBUTED: dict[str, Handler] = {"MatMulNBits": onnx_quantised.product_of_few_bits}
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
    **onnx_images.OPERATORS,
    **onnx_movement.OPERATORS,
    **onnx_quantised.OPERATORS,
    **{name: _mapped(name.lower()) for name in (*_SAME_NAMES, "And", "Or", "Xor")},
    "Equal": _mapped("eq"),
    "Less": _mapped("lt"),
    "LessOrEqual": _mapped("le"),
    "Greater": _mapped("lt", swaps=True),
    "GreaterOrEqual": _mapped("le", swaps=True),
    "Reciprocal": _mapped("recip"),
    "Where": _mapped("select"),
    "Min": _of_many("min"),
    "Max": _of_many("max"),
    "Sum": _of_many("add"),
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
    "CumSum": _running_sum,
    "MatMul": lambda op, a, b: experts.matmul(op.graph, a, b),
    "Einsum": lambda op, *operands, equation: einsum.einsum(op.graph, equation, operands),
    "TopK": _top_k,
    "Gemm": _gemm,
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
    "ReduceSum": partial(_reduce, "add"),
    "ReduceProd": partial(_reduce, "mul"),
    "ReduceMean": partial(_reduce, "mean"),
    "ReduceMax": partial(_reduce, "max"),
    "ReduceMin": partial(_reduce, "min"),
}
