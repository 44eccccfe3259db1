"""PyTorch's core ATen operators. Operands arrive as nodes and plain values, with the type of the result."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from meshfold.dtypes import DType, boolean, f32
from meshfold.frontends.graph import images, layers
from meshfold.frontends.graph.graph import Graph, Operand, Unsupported, type_of
from meshfold.frontends.graph.nodes import Node, Shape
from meshfold.frontends.sliding import Sliding


class Call(NamedTuple):
    """The shape and the type are those that PyTorch gives the first result."""

    graph: Graph
    shape: Shape
    dtype: DType

    def typed(self, *operands: Operand, dtype: DType | None = None) -> list[Node]:
        kind, g = dtype or self.dtype, self.graph
        return [g.cast(each, kind) if isinstance(each, Node) else g.constant(each, kind) for each in operands]

    def map(self, function: str, *operands: Operand) -> Node:
        """A number keeps its precision beside a narrow float, as in PyTorch."""
        kind = f32 if self.dtype.is_float else self.dtype
        given = [self.typed(each, dtype=self.dtype if isinstance(each, Node) else kind)[0] for each in operands]
        if self.dtype is boolean:
            function = {"add": "or", "mul": "and"}.get(function, function)
        return self.graph.map(function, *given, dtype=self.dtype)


Handler = Callable[..., Node | Sequence[Node]]


def _mapped(function: str) -> Handler:
    return lambda call, *operands: call.map(function, *operands)


def _sum(function: str, call: Call, a: Operand, b: Operand, alpha: float = 1) -> Node:
    return call.map(function, a, b if alpha == 1 else call.map("mul", b, alpha))


def _compare(function: str, order: int, call: Call, *operands: Operand) -> Node:
    a, b = (
        torch.empty(x.shape, dtype=getattr(torch, x.dtype.numpy_name), device="meta") if isinstance(x, Node) else x
        for x in operands
    )
    return call.graph.map(function, *call.typed(*operands[::order], dtype=type_of(torch.result_type(a, b))))


def _divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise Unsupported("it rounds")
    return call.map("div", a, b)


def _reshape(call: Call, x: Node, *_: Any) -> Node:
    return call.graph.reshape(x, call.shape)


def _converted(call: Call, x: Node, device: Any = None, **_: Any) -> Node:
    if device and str(device) != "cpu":
        raise Unsupported(f"it moves a tensor to {device}")
    return call.graph.cast(x, call.dtype)


def _filled(call: Call, value: float) -> Node:
    return call.graph.broadcast(call.graph.constant(value, call.dtype), call.shape)


def _arange(call: Call, start: float, end: float, step: float = 1, **_: Any) -> Node:
    return call.graph.constant(start + step * np.arange(call.shape[0]), call.dtype)


def _slice(call: Call, x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    return call.graph.slice(x, dim, slice(start, end, step))


def _select(call: Call, x: Node, dim: int, index: int) -> Node:
    return _reshape(call, _slice(call, x, dim, index, index + 1 or None))


def _flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    for dim in dims[: x.rank]:
        x = call.graph.slice(x, dim, slice(None, None, -1))
    return x


def _pad(call: Call, x: Node, pad: Sequence[int], value: float = 0) -> Node:
    amounts = [*pad, *[0] * (2 * x.rank - len(pad))]
    return call.graph.pad(x, amounts[-2::-2], amounts[::-2], value)


def _index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    given = {d: ids for d, ids in enumerate(indices) if ids is not None}
    if max(given) - min(given) >= len(given) or any(ids.dtype is boolean for ids in given.values()):
        raise Unsupported("its indices are masks, or are not adjacent")
    return call.graph.gather_points(x, list(given.values()), min(given))


def _addmm(call: Call, c: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    product = call.map("mul", layers.matmul(call.graph, a, b), alpha)
    return _sum("add", call, product, c, beta) if beta else product


def _each(given: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(given) * rank if len(given) == 1 else tuple(given)


def _sliding(x: Node, rank: int, *numbers: Sequence[int]) -> Sliding:
    window, stride, padding, dilation = (_each(each, rank) for each in numbers)
    return Sliding(x.shape[-rank:], window, stride or window, padding, padding, dilation)


def _convolution(call: Call, x: Node, w: Node, bias: Node | None, *settings: Any) -> Node:
    *numbers, transposed, extra, groups = settings
    sliding = _sliding(x, w.rank - 2, w.shape[2:], *numbers)
    if transposed:
        return images.transposed_convolution(call.graph, x, w, bias, sliding, _each(extra, w.rank - 2), groups)
    return images.convolution(call.graph, x, w, bias, sliding, groups)


def _max_pool(
    rank: int, call: Call, x: Node, window: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,), ceil_mode: bool = False,
) -> list[Node]:  # fmt: skip
    return [images.pool(call.graph, x, "max", _sliding(x, rank, window, stride, padding, dilation), ceil_mode)]


def _average_pool(
    rank: int, call: Call, x: Node, window: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True,
) -> Node:  # fmt: skip
    return images.pool(
        call.graph, x, "add", _sliding(x, rank, window, stride, padding, (1,)), ceil_mode, count_include_pad
    )


def _batch_norm(
    call: Call, x: Node, weight: Node, bias: Node, mean: Node, variance: Node, _: float, eps: float
) -> list[Node]:
    return [images.batch_norm(call.graph, x, weight, bias, mean, variance, eps)]


def _batch_norm_in_mode(call: Call, *operands: Any) -> list[Node]:
    *tensors, training, momentum, eps = operands
    if training:
        raise Unsupported("it is training")
    return _batch_norm(call, *tensors, momentum, eps)  # type: ignore[call-arg]


def _layer_norm(call: Call, x: Node, shape: Shape, weight: Node | None, bias: Node | None, eps: float) -> list[Node]:
    y = layers.normalise(call.graph, x, x.rank - len(shape), eps)[0]
    return call.typed(layers.affine(call.graph, y, weight, bias))


def _group_norm(call: Call, x: Node, weight: Node | None, bias: Node | None, *settings: Any) -> list[Node]:
    g, (batch, channels, pixels, groups, eps) = call.graph, settings
    y = g.reshape(layers.normalise(g, g.reshape(x, (batch, groups, -1)), 2, eps)[0], (batch, channels, pixels))
    y = layers.affine(g, y, *(each and g.reshape(each, (-1, 1)) for each in (weight, bias)))
    return [_reshape(call, *call.typed(y))]


def _reduce(
    combine: str, call: Call, x: Node, dim: int | Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
    (typed,) = call.typed(x)
    g = call.graph
    return _reshape(call, layers.mean(g, typed, axes) if combine == "mean" else g.reduce(combine, typed, axes))


def _variance(
    call: Call, x: Node, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Node:
    g, axes, wide = call.graph, dim or range(x.rank), call.graph.cast(x, f32)
    offsets = g.map("sub", wide, layers.mean(g, wide, axes))
    squares = g.reduce("add", g.map("mul", offsets, offsets), axes)
    count = x.size // max(squares.size, 1) - (1 if correction is None else correction)
    return _reshape(call, *call.typed(g.map("div", squares, max(count, 0))))


def _position(combine: str, call: Call, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    searched = call.graph.reshape(x, (-1,)) if dim is None else x
    return _reshape(call, layers.arg_extreme(call.graph, combine, searched, dim or 0))


def _extreme(
    combine: str, call: Call, x: Node, dim: Node | int | None = None, keepdim: bool = False
) -> Node | list[Node]:
    """Of two tensors, of all of one, or with its position along a dimension."""
    if isinstance(dim, Node):
        return call.map(combine, x, dim)
    value = _reduce(combine, call, x, dim)
    return value if dim is None else [value, _position(combine, call, x, dim)]


def _in_f32(name: str) -> Handler:
    return lambda call, x: layers.in_f32(name, call.graph, *call.typed(x)) if call.dtype.is_float else x


def _attention(
    call: Call, q: Node, k: Node, v: Node, dropout_p: float = 0, is_causal: bool = False, attn_mask: Node | None = None,
    scale: float | None = None,
) -> list[Node]:  # fmt: skip
    if dropout_p:
        raise Unsupported("it has dropout")
    return [layers.attention(call.graph, q, k, v, attn_mask, is_causal, scale)]


def _softmax(log: bool, call: Call, x: Node, dim: int, half_to_float: bool) -> Node:
    return layers.softmax(call.graph, call.typed(x)[0], dim, log) if x.rank else _filled(call, not log)


_FUNCTIONS = (
    "mul", "neg", "abs", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "erf", "tanh", "sigmoid", "sin", "cos", "pow",
)  # fmt: skip
OPERATORS: dict[str, Handler] = {
    **{name: _mapped(name) for name in _FUNCTIONS},
    **{f"{kind}_{name}": _mapped(name) for kind in ("logical", "bitwise") for name in ("and", "or", "xor")},
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_compare, name, 1) for name in ("lt", "le", "eq", "ne")},
    **{name: partial(_compare, function, -1) for name, function in (("gt", "lt"), ("ge", "le"))},
    **{name: lambda call, x, name=name: call.map(name, x) if x.dtype.is_float else x for name in ("floor", "ceil")},
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh_copy"), _reshape),
    **dict.fromkeys(("_to_copy", "clone"), _converted),
    "copy": lambda call, _, x: call.graph.broadcast(*call.typed(x), call.shape),
    "reciprocal": _mapped("recip"),
    "maximum": _mapped("max"),
    "minimum": _mapped("min"),
    "div": _divide,
    "fmod": _mapped("remainder"),
    "remainder": lambda call, a, b: layers.modulo(call.graph, *call.typed(a, b)),
    "round": _in_f32("rint"),
    **{name: _in_f32(name) for name in ("trunc", "log1p", "expm1", "log10", "tan", "sinh", "cosh")},
    "logical_not": lambda call, x: call.map("xor", x, True),
    "bitwise_not": lambda call, x: call.map("xor", x, True if x.dtype is boolean else -1),
    "isnan": lambda call, x: call.graph.map("ne", x, x),
    "isinf": lambda call, x: _compare("eq", 1, call, call.graph.map("abs", x), math.inf),
    "relu": lambda call, x: call.map("max", x, 0),
    "leaky_relu": lambda call, x, slope=0.01: layers.leaky_relu(call.graph, x, slope),
    "gelu": lambda call, x, approximate="none": call.typed(
        layers.gelu(call.graph, call.graph.cast(x, f32), approximate)
    )[0],
    "clamp": lambda call, x, min=None, max=None: layers.clip(call.graph, call.typed(x)[0], min, max),
    "hardtanh": lambda call, x, low=-1, high=1: layers.clip(call.graph, x, low, high),
    "where": lambda call, condition, a, b: call.graph.map("select", condition, *call.typed(a, b)),
    "full": lambda call, _, value, **settings: _filled(call, value),
    "full_like": lambda call, _, value, **settings: _filled(call, value),
    "scalar_tensor": lambda call, value, **settings: _filled(call, value),
    "arange": _arange,
    "permute": lambda call, x, order: call.graph.transpose(x, order),
    "expand": lambda call, x, *_, **settings: call.graph.broadcast(x, call.shape),
    "slice": _slice,
    "select": _select,
    "split_with_sizes": lambda call, x, sizes, dim=0: call.graph.split(x, dim, sizes),
    "flip": _flip,
    "cat": lambda call, parts, dim=0: _reshape(call, call.graph.concatenate(call.typed(*parts), dim)),
    "constant_pad_nd": _pad,
    "repeat": lambda call, x, _: call.graph.tile(x, call.shape),
    "embedding": lambda call, table, ids, *_: call.graph.gather(table, ids, 0, wraps=False),
    "index_select": lambda call, x, dim, ids: _reshape(call, call.graph.gather(x, ids, dim, wraps=False)),
    "index": _index,
    "gather": lambda call, x, dim, ids, sparse_grad=False: call.graph.gather_elements(x, ids, dim, wraps=False),
    "cumsum": lambda call, x, dim, dtype=None: layers.running_sum(call.graph, call.typed(x)[0], dim),
    **dict.fromkeys(("mm", "bmm"), lambda call, a, b: layers.matmul(call.graph, a, b)),
    "addmm": _addmm,
    "convolution": _convolution,
    **{f"max_pool{rank}d_with_indices": partial(_max_pool, rank) for rank in (2, 3)},
    **{f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (2, 3)},
    "_native_batch_norm_legit_no_training": _batch_norm,
    "native_batch_norm": _batch_norm_in_mode,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
    **{name: partial(_reduce, combine) for name, combine in (("sum", "add"), ("amax", "max"), ("amin", "min"))},
    **{name: partial(_reduce, combine) for name, combine in (("mean", "mean"), ("any", "max"), ("prod", "mul"))},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{f"arg{name}": partial(_position, name) for name in ("max", "min")},
    "var": _variance,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}
