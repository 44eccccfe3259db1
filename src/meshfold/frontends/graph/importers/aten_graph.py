"""Cuts a traced PyTorch graph into runs of operators that meshfold has, and single ones that it leaves to PyTorch."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx

from meshfold.errors import Error
from meshfold.frontends.graph.graph import Graph, Unsupported, type_of
from meshfold.frontends.graph.importers.aten_operators import OPERATORS, Call
from meshfold.frontends.graph.importers.aten_tracing import is_update, is_view, name_of
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.launching import as_array


@dataclass
class Run:
    """A graph, with the traced values that are its inputs and its outputs."""

    graph: Graph
    inputs: dict[str, Any] = field(default_factory=dict)
    """By the names that the graph has for them. State is among them."""
    outputs: list[Any] = field(default_factory=list)


def partition(
    traced: Any, constants: Mapping[Any, Any], state: Mapping[Any, Any], make_graph: Callable[[], Graph]
) -> tuple[list[Any], list[str]]:
    """Runs and PyTorch's own nodes, in order; and what was left to PyTorch.

    `constants` and `state` are the tensors that the model owns, by their nodes.
    """
    parts: list[Any] = []
    left: dict[str, None] = {}
    known: dict[Any, Any] = {}
    run, taken = Run(make_graph()), list[Any]()

    def operand(value: Any) -> Any:
        if value not in known:
            example = value.meta.get("val")
            owned = constants.get(value, state.get(value))
            if value in constants or (value in state and owned.is_meta):
                known[value] = weight_node(run.graph, value.name, owned)
            elif torch.is_tensor(example) and example.device.type == "cpu" and _is_static(example):
                name, shape, dtype = value.name, example.shape, type_of(example.dtype)
                if value in state:
                    known[value] = run.graph.owned(name, shape, dtype, partial(as_array, state[value].detach()))
                else:
                    known[value] = run.graph.input(name, shape, dtype)
                run.inputs[name] = value
            else:
                raise Unsupported("an operand is not a CPU tensor of a fixed shape")
        return known[value]

    def close(later: set[Any]) -> None:
        """PyTorch makes the views that are used later, so that they share memory as its own do."""
        views = []
        for value in reversed(taken):
            if later.isdisjoint(value.users):
                continue
            if is_view(value):
                views.append(value)
                later.add(value)
            else:
                run.outputs.append(value)
                run.graph.outputs.append(known[value])
        parts.extend([*([run] if run.outputs else []), *reversed(views)])
        taken.clear()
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
            picks = [user for user in node.users if user.target is operator.getitem]
            picked.update(picks)
            taken += [node, *picks]
        except Unsupported as reason:
            close(set(nodes[number:]) - picked)
            parts.append(node)
            run = Run(make_graph())
            if node.op != "output" and node.target is not operator.getitem and not is_update(node):
                left[f"{name_of(node.target)}{f' ({reason})' if str(reason) else ''}"] = None
    return parts, list(left)


def translate(traced: Any, graph: Graph, placeholders: Mapping[Any, Callable[[], Node]]) -> list[Any]:
    """The whole of a trace, with nothing left to PyTorch. Gives its results: a node for each tensor.

    `placeholders` makes the node for each input that is used.
    """
    known: dict[Any, Any] = {}

    def operand(value: Any) -> Any:
        if value not in known:
            is_literal = value.op == "get_attr"
            known[value] = (
                graph.constant(as_array(getattr(traced, value.target))) if is_literal else placeholders[value]()
            )
        return known[value]

    for node in traced.graph.nodes:
        if is_update(node):
            raise Unsupported("it changes an input or a buffer in place")
        if node.op == "call_function" and node.target is not operator.getitem:
            try:
                known |= _translated(graph, node, operand)
            except Unsupported as reason:
                raise Unsupported(f"it uses {name_of(node.target)}{f' ({reason})' if str(reason) else ''}") from None
    return list(fx.node.map_arg(traced.graph.output_node().args[0], operand))


def weight_node(graph: Graph, name: str, tensor: Any) -> Node:
    dtype = type_of(tensor.dtype)
    return graph.absent(name, tensor.shape, dtype) if tensor.is_meta else graph.constant(as_array(tensor))


def _is_static(example: Any) -> bool:
    return all(isinstance(size, int) for size in example.shape)


def _translated(graph: Graph, node: Any, operand: Callable[[Any], Node]) -> dict[Any, Node]:
    """The graph's node for a traced one, or for each result that is picked from it."""
    if (handler := OPERATORS.get(name_of(node.target))) is None:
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
