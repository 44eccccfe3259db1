"""Traces a module to core ATen operators, without mutation."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from meshfold.frontends.graph.importers.aten_operators import OPERATORS

aten = torch.ops.aten

_ONE_OVERLOAD = ("arange", "sum")
"""Their other overloads decompose to the one that meshfold has."""


class Untraceable(Exception):
    """PyTorch could not trace a graph, and says why."""


def first_line(error: Exception) -> str:
    """PyTorch and transformers follow what went wrong with pages of advice. A line that ends in a colon goes on."""
    return re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0].rstrip(". ")


def as_traced(module: Any, arguments: Sequence[Any]) -> list[Any]:
    """Dynamo passes a float that it has made symbolic as a tensor, which the graph only unwraps. This does."""
    placeholders = (node for node in module.graph.nodes if node.op == "placeholder")
    return [
        np.float64(value.item()) if _is_wrapped_float(node, value) else value
        for node, value in zip(placeholders, arguments, strict=False)
    ]


def _is_wrapped_float(placeholder: Any, value: Any) -> bool:
    if not torch.is_tensor(value) or value.dtype is not torch.float64 or value.dim():
        return False
    return all(user.op == "call_method" and user.target == "item" for user in placeholder.users)


def trace(module: Any, arguments: Sequence[Any]) -> Any:
    """Its inputs are the tensors and the symbols among `arguments`. Those that it changes are written at the end."""
    if any(torch.is_tensor(value) and value.is_meta for value in arguments):
        module, arguments = on_cpu(module), list(map(_blank_on_cpu, arguments))
    places = [number for number, value in enumerate(arguments) if is_traced(value)]
    sizes = (size for number in places for size in getattr(arguments[number], "shape", [arguments[number]]))
    mode = "symbolic" if any(isinstance(size, torch.SymInt) for size in sizes) else "fake"
    inputs = [x.detach() if torch.is_tensor(x) else x for x in map(arguments.__getitem__, places)]

    def of_tensors(*given: Any) -> Any:
        replaced = dict(zip(places, given, strict=True))
        return module(*(replaced.get(number, value) for number, value in enumerate(arguments)))

    def once(function: Callable[..., Any]) -> Any:
        tracer = make_fx(function, _decompositions(), mode, _allow_non_fake_inputs=True)
        try:
            with torch.no_grad(), no_choice_of_library():
                return tracer(*inputs)
        except (RuntimeError, AssertionError, NotImplementedError) as error:
            raise Untraceable(first_line(error)) from error

    # Mutation is removed afterwards. That cannot be done under vmap, and it fixes the sizes of composite operators.
    traced = once(of_tensors)
    if any(map(_mutates, traced.graph.nodes)):
        traced = once(torch.func.functionalize(traced))
    if any(_mutates(node) and not is_update(node) for node in traced.graph.nodes):  # A decomposition has done so.
        traced = once(torch.func.functionalize(traced))
    _return_changed_inputs(traced.graph)
    for assertion in (aten._assert_tensor_metadata.default, aten._assert_scalar.default):
        for node in traced.graph.find_nodes(op="call_function", target=assertion):
            traced.graph.erase_node(node)  # Tracing has just passed it, or has made it a condition.
    traced.graph.eliminate_dead_code()
    return traced


@contextmanager
def no_choice_of_library() -> Iterator[None]:
    """PyTorch picks a convolution's library by the batch, which would tie a trace to batches on one side of 16."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), torch.backends.nnpack.flags(enabled=False):
        yield


def is_traced(argument: Any) -> bool:
    return torch.is_tensor(argument) or isinstance(argument, torch.SymInt)


def _blank_on_cpu(value: Any) -> Any:
    """Tracing looks only at its shape, so its memory is never touched and takes no room."""
    return torch.empty_like(value, device="cpu") if torch.is_tensor(value) and value.is_meta else value


def on_cpu(module: Any) -> Any:
    """A copy of a graph that makes on the CPU whatever it made on the meta device. PyTorch decomposes those apart."""
    copy = torch.fx.GraphModule(module, deepcopy(module.graph))
    for name, inner in module.named_children():
        if isinstance(inner, torch.fx.GraphModule):
            setattr(copy, name, on_cpu(inner))

    def moved(value: Any) -> Any:
        return torch.device("cpu") if isinstance(value, torch.device) else value

    for node in copy.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
    copy.recompile()
    return copy


def _mutates(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


def _is_aten(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"


def name_of(target: Any) -> str:
    return str(target.overloadpacket.__name__ if _is_aten(target) else getattr(target, "__name__", target))


def is_update(node: Any) -> bool:
    """Whether this writes an input's new value back."""
    return node.target is aten.copy_.default and node.args[0].op == "placeholder"


def is_view(node: Any) -> bool:
    """Whether this shares its first operand's memory."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return _is_aten(node.target) and bool(node.target.is_view)


def _return_changed_inputs(graph: Any) -> None:
    """A result that is a changed input, or a view of one, must share that input's memory."""
    inputs, end = {node.args[1]: node.args[0] for node in graph.nodes if is_update(node)}, graph.output_node()

    def shared(value: Any) -> Any:
        if value not in inputs and is_view(value):
            base = shared(value.args[0])
            if base is not value.args[0]:
                inputs[value] = graph.node_copy(value, lambda each: base if each is value.args[0] else each)
        return inputs.get(value, value)

    with graph.inserting_before(end):
        end.args = torch.fx.node.map_arg(end.args, shared)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    more = [aten._adaptive_avg_pool2d, aten.elu]
    rules = {**core_aten_decompositions(), **get_decompositions(more)}
    needed = {op: rule for op, rule in rules.items() if name_of(op) not in OPERATORS or name_of(op) in _ONE_OVERLOAD}
    return needed | {
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }


def _multi_head_attention(
    query: Any, key: Any, value: Any, width: int, heads: int, in_weight: Any, in_bias: Any, out_weight: Any,
    out_bias: Any, mask: Any = None, need_weights: bool = True, average: bool = True, mask_type: int | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    """`nn.MultiheadAttention` in inference. A mask of type 1 is of each sequence's keys."""
    sides = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*side).unflatten(-1, (heads, -1)).transpose(1, 2) for side in sides)
    scores = q @ k.transpose(-1, -2) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average else weights


def _encoder_layer(
    x: Any, width: int, heads: int, in_weight: Any, in_bias: Any, out_weight: Any, out_bias: Any, is_gelu: bool,
    norm_first: bool, eps: float, first_gain: Any, first_bias: Any, second_gain: Any, second_bias: Any,
    up_weight: Any, up_bias: Any, down_weight: Any, down_bias: Any, mask: Any = None, mask_type: int | None = None,
) -> Any:  # fmt: skip
    """`nn.TransformerEncoderLayer` in inference."""

    def attend(y: Any) -> Any:
        weights = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(y, y, y, width, heads, *weights, mask, need_weights=False, mask_type=mask_type)[0]

    def feed(y: Any) -> Any:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(y, up_weight, up_bias)), down_weight, down_bias)

    for layer, gain, bias in ((attend, first_gain, first_bias), (feed, second_gain, second_bias)):
        if norm_first:
            x = x + layer(functional.layer_norm(x, x.shape[-1:], gain, bias, eps))
        else:
            x = functional.layer_norm(x + layer(x), x.shape[-1:], gain, bias, eps)
    return x
