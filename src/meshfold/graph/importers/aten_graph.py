"""Cuts a traced PyTorch graph into runs of operators that meshfold has, and single ones that it leaves to PyTorch."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from meshfold.errors import Error
from meshfold.frontends.launching import as_array
from meshfold.graph.graph import Graph, Unsupported, type_of
from meshfold.graph.importers.aten_operators import OPERATORS, Call
from meshfold.graph.nodes import Node


@dataclass
class Run:
    """A graph, with the traced values that are its inputs and its outputs."""

    graph: Graph
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


def trace(module: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """The module in core ATen operators, without mutation, for these very shapes."""
    table = {
        op: rule for op, rule in core_aten_decompositions().items() if _name(op) not in OPERATORS or _name(op) in _RULED
    }
    tensors = [number for number, value in enumerate(arguments) if torch.is_tensor(value)]

    def of_tensors(*given: Any) -> Any:
        replaced = dict(zip(tensors, given, strict=True))
        return module(*(replaced.get(number, value) for number, value in enumerate(arguments)))

    with torch.no_grad():
        traced = make_fx(torch.func.functionalize(of_tensors), table, "fake", _allow_non_fake_inputs=True)
        found = traced(*(arguments[number].detach() for number in tensors))
    found.graph.eliminate_dead_code()
    return found


_RULED = ("arange", "sum")
"""Their other overloads decompose to the one that meshfold has."""


def _name(target: Any) -> str:
    is_aten = isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"
    return str(target.overloadpacket.__name__ if is_aten else target)


def partition(
    traced: Any, constants: Mapping[Any, Any], make_graph: Callable[[], Graph]
) -> tuple[list[Any], list[str]]:
    """Runs and PyTorch's own nodes, in order; and what was left to PyTorch. `constants` are tensors, by their nodes."""
    parts: list[Any] = []
    left: dict[str, None] = {}
    known: dict[Any, Any] = {}
    run = Run(make_graph())

    def operand(value: Any) -> Any:
        if value not in known:
            example = value.meta.get("val")
            if value in constants:
                type_of(constants[value].dtype)
                known[value] = run.graph.constant(as_array(constants[value]))
            elif torch.is_tensor(example) and example.device.type == "cpu" and _is_static(example):
                known[value] = run.graph.input(value.name, example.shape, type_of(example.dtype))
                run.inputs.append(value)
            else:
                raise Unsupported("an operand is not a CPU tensor of a fixed shape")
        return known[value]

    def close(later: set[Any]) -> None:
        for value, node in known.items():
            if value not in run.inputs and value not in constants and not later.isdisjoint(value.users):
                run.outputs.append(value)
                run.graph.outputs.append(node)
        parts.extend([run] if run.outputs else [])
        known.clear()

    nodes = [node for node in traced.graph.nodes if node.op in ("call_function", "output")]
    picked = set[Any]()
    for number, node in enumerate(nodes):
        if node in picked:
            continue
        try:
            if node.op == "output":
                raise Unsupported("")
            known |= _translated(run.graph, node, operand)
            picked.update(user for user in node.users if user.target is operator.getitem)
        except Unsupported as reason:
            close(set(nodes[number:]) - picked)
            parts.append(node)
            run = Run(make_graph())
            if node.op != "output" and node.target is not operator.getitem:
                left[f"{_name(node.target)}{f' ({reason})' if str(reason) else ''}"] = None
    return parts, list(left)


def _is_static(example: Any) -> bool:
    return all(isinstance(size, int) for size in example.shape)


def _translated(graph: Graph, node: Any, operand: Callable[[Any], Node]) -> dict[Any, Node]:
    """The graph's node for a traced one, or for each result that is picked from it."""
    if (handler := OPERATORS.get(_name(node.target))) is None:
        raise Unsupported("")
    example = node.meta["val"]
    first = example if torch.is_tensor(example) else example[0]
    if not _is_static(first):
        raise Unsupported("its shape depends on data")
    graph.label = node.name
    call = Call(graph, tuple(first.shape), type_of(first.dtype))
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
    try:
        inspect.signature(handler).bind(call, *args, **kwargs)
    except TypeError:
        raise Unsupported(f"as {node.target}") from None
    try:
        results = handler(call, *args, **kwargs)
    except Unsupported:
        raise
    except Error as error:
        raise Unsupported(str(error)) from None
    if isinstance(results, Node):
        found = {node: results}
    elif any(user.args[1] >= len(results) for user in node.users if user.users):
        raise Unsupported("its later results are used")
    else:
        found = {user: results[user.args[1]] for user in node.users if user.users}
    for value, result in found.items():
        if (result.shape, result.dtype) != (tuple(value.meta["val"].shape), type_of(value.meta["val"].dtype)):
            raise Unsupported(f"as {node.target}, for these shapes and types")
    graph.results.update(found.values())
    return found
