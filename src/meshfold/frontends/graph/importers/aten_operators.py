"""PyTorch's core ATen operators. Operands arrive as nodes and plain values, with the type of the result."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from meshfold.dtypes import DType, boolean, f32, i8
from meshfold.frontends.graph import (
    convolutions,
    experts,
    extremes,
    gathers,
    layers,
    nibbles,
    pooling,
    quantised,
    scatters,
)
from meshfold.frontends.graph.attention import attention
from meshfold.frontends.graph.graph import Graph, Operand, Unsupported, type_of
from meshfold.frontends.graph.nodes import Node, Shape
from meshfold.frontends.graph.shapes import with_size
from meshfold.frontends.sliding import Sliding
from meshfold.ir.lengths import Length


class Call(NamedTuple):
    """The shape and the type are those that PyTorch gives the first result."""

    graph: Graph
    shape: Shape
    dtype: DType

    def cast(self, operand: Operand, dtype: DType | None = None) -> Node:
        """As a node, of the result's type unless another is given."""
        g, dtype = self.graph, dtype or self.dtype
        return g.cast(operand, dtype) if isinstance(operand, Node) else g.constant(operand, dtype)

    def typed(self, *operands: Operand, dtype: DType | None = None) -> list[Node]:
        return [self.cast(each, dtype) for each in operands]

    def map(self, function: str, *operands: Operand) -> Node:
        """A number keeps its precision beside a narrow float, as in PyTorch."""
        of_numbers = f32 if self.dtype.is_float else self.dtype
        given = [self.cast(each, self.dtype if isinstance(each, Node) else of_numbers) for each in operands]
        if self.dtype is boolean:
            function = {"add": "or", "mul": "and"}.get(function, function)
        return self.graph.map(function, *given, dtype=self.dtype)


Handler = Callable[..., Node | Sequence[Node]]


def _mapped(function: str) -> Handler:
    return lambda call, *operands: call.map(function, *operands)


def _sum(function: str, call: Call, a: Operand, b: Operand, alpha: float = 1) -> Node:
    return call.map(function, a, b if alpha == 1 else call.map("mul", b, alpha))


def _compare(function: str, call: Call, a: Operand, b: Operand) -> Node:
    """In the type to which PyTorch promotes the two."""
    common = type_of(torch.result_type(_promoted_like(a), _promoted_like(b)))
    return call.graph.map(function, *call.typed(a, b, dtype=common))


def _promoted_like(operand: Operand) -> Any:
    """Promotion looks only at an operand's type, and at whether it has dimensions."""
    if isinstance(operand, Node):
        return torch.empty((1,) * operand.rank, dtype=getattr(torch, operand.dtype.numpy_name), device="meta")
    return 1 if isinstance(operand, Length) else operand


def _divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        left, right = call.typed(a, b)
        return layers.rounded_quotient(call.graph, left, right, rounding_mode)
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
    return call.graph.arange(call.shape[0], call.dtype, start, step)


def _slice(call: Call, x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    steps = call.graph.steps_of(slice(start, end, step), x.shape[dim], call.shape[dim])
    return call.graph.stride(x, dim % x.rank, *steps)


def _select(call: Call, x: Node, dim: int, index: int) -> Node:
    start, *_ = call.graph.steps_of(slice(index, None), x.shape[dim], count=1)
    return _reshape(call, call.graph.stride(x, dim % x.rank, start, 1))


def _put_slice(
    call: Call, x: Node, values: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    first, *_ = call.graph.steps_of(slice(start, end, step), x.shape[dim], values.shape[dim])
    return scatters.scatter_slice(call.graph, x, call.cast(values), dim % x.rank, first, step)


def _put_one(call: Call, x: Node, values: Node, dim: int, index: int) -> Node:
    return _put_slice(call, x, call.graph.reshape(values, with_size(x.shape, dim % x.rank, 1)), dim, index)


def _put(call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    g, (mask, *others) = call.graph, indices
    if mask and mask.dtype is boolean and not others and values.size == 1:
        new = call.map("add", x, g.reshape(values, ())) if accumulate else g.reshape(values, ())
        return g.map("select", g.reshape(mask, (*mask.shape, *(1,) * (x.rank - mask.rank))), call.cast(new), x)
    if any(ids and ids.dtype.bits == 8 for ids in indices):
        raise Unsupported("its indices are masks")
    return scatters.scatter_points(g, x, indices, values, "add" if accumulate else "")


def _put_rows(combine: str, call: Call, x: Node, dim: int, ids: Node, values: Node, alpha: float = 1) -> Node:
    if not x.rank:
        raise Unsupported("it has no dimensions")
    rows = call.map("mul", values, alpha) if alpha != 1 else values
    indices = [*[None] * (dim % x.rank), call.graph.reshape(ids, (-1,))]
    return scatters.scatter_points(call.graph, x, indices, rows, combine)


def _put_elements(combine: str, call: Call, x: Node, dim: int, ids: Node, values: Operand) -> Node:
    return scatters.scatter_elements(call.graph, x, ids, call.cast(values), dim, combine)


def _top_k(call: Call, x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    if not x.rank or not k:
        raise Unsupported("it chooses nothing")
    return extremes.top_k(call.graph, x, k, dim, largest)


def _product_of_bytes(call: Call, x: Node, codes: Node, scales: Node) -> Node:
    g = call.graph
    return layers.matmul(g, x, quantised.dequantised(g, g.transpose(codes, (1, 0)), call.cast(scales)))


def _product_of_nibbles(call: Call, x: Node, packed: Node, group: int, scales_and_zeros: Node) -> Node:
    g, depth, columns = call.graph, x.shape[1], call.shape[1]
    if packed.is_absent:
        codes = g.absent(g.name_of(packed), (depth, columns), i8)
    else:
        # The packing depends on the processor, so PyTorch's own product undoes it.
        plain = torch.stack([torch.ones(depth // group, columns), torch.zeros(depth // group, columns)], -1)
        weights = torch.from_numpy(g.known(packed, "weight").copy())
        unpacked = torch.ops.aten._weight_int4pack_mm_for_cpu(torch.eye(depth), weights, group, plain)
        codes = g.named(g.name_of(packed), g.constant(unpacked.numpy(), i8))
    scales, zeros = (quantised.by_group(g, each, codes.shape, group) for each in g.split(scales_and_zeros, -1, [1, 1]))
    scaled = g.map("mul", quantised.widened(g, codes, x.dtype, nibbles.CODES), scales)
    return layers.matmul(g, x, g.map("add", scaled, zeros))


def _flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    for dim in dims[: x.rank]:
        x = call.graph.slice(x, dim, slice(None, None, -1))
    return x


def _pad(call: Call, x: Node, pad: Sequence[int], value: float = 0) -> Node:
    """`pad` has a pair of amounts for each of the last dimensions, starting from the very last."""
    amounts = [*pad, *[0] * (2 * x.rank - len(pad))]
    before, after = amounts[0::2], amounts[1::2]
    return call.graph.pad(x, before[::-1], after[::-1], value)


def _index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    given = {d: ids for d, ids in enumerate(indices) if ids is not None}
    if max(given) - min(given) >= len(given) or any(ids.dtype is boolean for ids in given.values()):
        raise Unsupported("its indices are masks, or are not adjacent")
    return gathers.gather_points(call.graph, x, list(given.values()), min(given))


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
        return convolutions.transposed_convolution(call.graph, x, w, bias, sliding, _each(extra, w.rank - 2), groups)
    return convolutions.convolution(call.graph, x, w, bias, sliding, groups)


def _max_pool(
    rank: int, call: Call, x: Node, window: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,), ceil_mode: bool = False,
) -> list[Node]:  # fmt: skip
    return [pooling.pool(call.graph, x, "max", _sliding(x, rank, window, stride, padding, dilation), ceil_mode)]


def _average_pool(
    rank: int, call: Call, x: Node, window: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,),
    ceil_mode: bool = False, count_include_pad: bool = True,
) -> Node:  # fmt: skip
    sliding = _sliding(x, rank, window, stride, padding, (1,))
    return pooling.pool(call.graph, x, "mean", sliding, ceil_mode, count_include_pad)


def _batch_norm(
    call: Call, x: Node, weight: Node, bias: Node, mean: Node, variance: Node, _: float, eps: float
) -> list[Node]:
    return [convolutions.batch_norm(call.graph, x, weight, bias, mean, variance, eps)]


def _batch_norm_in_mode(
    call: Call, x: Node, weight: Node, bias: Node, mean: Node, variance: Node, training: bool, momentum: float,
    eps: float,
) -> list[Node]:  # fmt: skip
    if training:
        raise Unsupported("it is training")
    return _batch_norm(call, x, weight, bias, mean, variance, momentum, eps)


def _layer_norm(call: Call, x: Node, shape: Shape, weight: Node | None, bias: Node | None, eps: float) -> list[Node]:
    y = layers.normalise(call.graph, x, x.rank - len(shape), eps)[0]
    return [call.cast(layers.affine(call.graph, y, weight, bias))]


def _group_norm(call: Call, x: Node, weight: Node | None, bias: Node | None, *settings: Any) -> list[Node]:
    g, (batch, channels, pixels, groups, eps) = call.graph, settings
    y = g.reshape(layers.normalise(g, g.reshape(x, (batch, groups, -1)), 2, eps)[0], (batch, channels, pixels))
    y = layers.affine(g, y, *(each and g.reshape(each, (-1, 1)) for each in (weight, bias)))
    return [_reshape(call, call.cast(y))]


def _reduce(
    combine: str, call: Call, x: Node, dim: int | Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
    g, typed = call.graph, call.cast(x)
    return _reshape(call, layers.mean(g, typed, axes) if combine == "mean" else g.reduce(combine, typed, axes))


def _any(call: Call, x: Node, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Node:
    """For bytes, PyTorch gives bytes of 0 and 1. With no dimensions named, unlike its sum, it reduces none."""
    truths = call.graph.cast(x, boolean)
    is_reduced = isinstance(dim, int) or dim is None or len(dim) > 0
    return _reduce("max", call, truths, dim) if is_reduced else call.cast(truths)


def _variance(
    call: Call, x: Node, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Node:
    g, axes, wide = call.graph, dim or range(x.rank), call.graph.cast(x, f32)
    offsets = g.map("sub", wide, layers.mean(g, wide, axes))
    squares = g.reduce("add", g.map("mul", offsets, offsets), axes)
    count = g.map("sub", g.constant(x.size // (squares.size or 1), f32), 1 if correction is None else correction)
    return _reshape(call, call.cast(g.map("div", squares, g.map("max", count, 0))))


def _position(combine: str, call: Call, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    searched = call.graph.reshape(x, (-1,)) if dim is None else x
    return _reshape(call, extremes.arg_extreme(call.graph, combine, searched, dim or 0))


def _extreme(
    combine: str, call: Call, x: Node, dim: Node | int | None = None, keepdim: bool = False
) -> Node | list[Node]:
    """Of two tensors, of all of one, or with its position along a dimension."""
    if isinstance(dim, Node):
        return call.map(combine, x, dim)
    value = _reduce(combine, call, x, dim)
    return value if dim is None else [value, _position(combine, call, x, dim)]


def _in_f32(name: str) -> Handler:
    return lambda call, x: layers.in_f32(name, call.graph, call.cast(x)) if call.dtype.is_float else x


def _gelu(call: Call, x: Node, approximate: str = "none") -> Node:
    return call.cast(layers.gelu(call.graph, call.graph.cast(x, f32), approximate))


def _whole(function: str, call: Call, x: Node) -> Node:
    return call.map(function, x) if x.dtype.is_float else x


def _attention(
    call: Call, q: Node, k: Node, v: Node, dropout_p: float = 0, is_causal: bool = False, attn_mask: Node | None = None,
    scale: float | None = None,
) -> list[Node]:  # fmt: skip
    if dropout_p:
        raise Unsupported("it has dropout")
    return [attention(call.graph, q, k, v, attn_mask, is_causal, scale)]


def _softmax(log: bool, call: Call, x: Node, dim: int, half_to_float: bool) -> Node:
    return layers.softmax(call.graph, call.cast(x), dim, log) if x.rank else _filled(call, not log)


_FUNCTIONS = (
    "mul", "neg", "abs", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "erf", "erfc", "tanh", "sigmoid",
    "sin", "cos", "pow",
)  # fmt: skip
OPERATORS: dict[str, Handler] = {
    **{name: _mapped(name) for name in _FUNCTIONS},
    **{f"{kind}_{name}": _mapped(name) for kind in ("logical", "bitwise") for name in ("and", "or", "xor")},
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_compare, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda call, a, b: _compare("lt", call, b, a),
    "ge": lambda call, a, b: _compare("le", call, b, a),
    **{name: partial(_whole, name) for name in ("floor", "ceil")},
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh_copy"), _reshape),
    **dict.fromkeys(("_to_copy", "clone"), _converted),
    "copy": lambda call, _, x, non_blocking=False: call.graph.broadcast(call.cast(x), call.shape),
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
    "isinf": lambda call, x: _compare("eq", call, call.graph.map("abs", x), math.inf),
    "relu": lambda call, x: call.map("max", x, 0),
    "leaky_relu": lambda call, x, slope=0.01: layers.leaky_relu(call.graph, x, slope),
    "gelu": _gelu,
    "clamp": lambda call, x, min=None, max=None: layers.clip(call.graph, call.cast(x), min, max),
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
    "embedding": lambda call, table, ids, *_: gathers.gather(call.graph, table, ids, 0, wraps=False),
    "index_select": lambda call, x, dim, ids: _reshape(call, gathers.gather(call.graph, x, ids, dim, wraps=False)),
    "index": _index,
    "gather": lambda call, x, dim, ids, sparse_grad=False: gathers.gather_elements(
        call.graph, x, ids, dim, wraps=False
    ),
    "cumsum": lambda call, x, dim, dtype=None: layers.running_sum(call.graph, call.cast(x), dim),
    **dict.fromkeys(("mm", "bmm"), lambda call, a, b: experts.matmul(call.graph, a, b)),
    "_weight_int8pack_mm": _product_of_bytes,
    "_weight_int4pack_mm_for_cpu": _product_of_nibbles,
    "topk": _top_k,
    "index_put": _put,
    "index_copy": partial(_put_rows, ""),
    "index_add": partial(_put_rows, "add"),
    "scatter": partial(_put_elements, ""),
    "scatter_add": partial(_put_elements, "add"),
    "slice_scatter": _put_slice,
    "select_scatter": _put_one,
    "floor_divide": partial(_divide, rounding_mode="floor"),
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
    "sum": partial(_reduce, "add"),
    "prod": partial(_reduce, "mul"),
    "mean": partial(_reduce, "mean"),
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "any": _any,
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{f"arg{name}": partial(_position, name) for name in ("max", "min")},
    "var": _variance,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}
