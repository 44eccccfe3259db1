"""Cuts a traced PyTorch graph into runs of operators that meshfold has, and single ones that it leaves to PyTorch."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from meshfold.errors import Error
from meshfold.frontends.graph.graph import Graph, Unsupported, type_of
from meshfold.frontends.graph.importers.aten_operators import OPERATORS, Call
from meshfold.frontends.graph.importers.aten_symbols import Symbols
from meshfold.frontends.graph.importers.aten_tracing import is_update, is_view, name_of
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.launching import as_array
from meshfold.ir.lengths import Undecided, varies


@dataclass
class Run:
    """A graph, with the traced values that are its inputs and its outputs."""

    graph: Graph
    inputs: dict[str, Any] = field(default_factory=dict)
    """By the names that the graph has for them. State is among them."""
    outputs: list[Any] = field(default_factory=list)
    changed: list[Any] = field(default_factory=list)
    """The inputs that it writes."""


def partition(
    traced: Any,
    constants: Mapping[Any, Any],
    state: Mapping[Any, Any],
    make_graph: Callable[[], Graph],
    symbols: Symbols,
) -> tuple[list[Any], list[str]]:
    """Runs and PyTorch's own nodes, in order; and what was left to PyTorch.

    `constants` and `state` are the tensors that the model owns, by their nodes.
    """
    parts: list[Any] = []
    left: dict[str, None] = {}
    known: dict[Any, Any] = {}
    run, taken = Run(make_graph()), list[Any]()

    def operand(value: Any) -> Any:
        if is_size(value):
            return symbols.size(value.meta["val"])
        if value not in known:
            example = value.meta.get("val")
            owned = constants.get(value, state.get(value))
            if value in constants or (value in state and owned.is_meta):
                known[value] = weight_node(run.graph, value.meta.get("name", value.name), owned)
            elif torch.is_tensor(example) and example.device.type == "cpu" and _is_backed(example):
                name, shape, dtype = value.name, symbols.shape(example), type_of(example.dtype)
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
        parts.extend([*([run] if run.outputs or run.graph.updates else []), *reversed(views)])
        taken.clear()
        known.clear()

    nodes = [node for node in traced.graph.nodes if node.op in ("call_function", "output") and not is_size(node)]
    picked = set[Any]()
    for number, node in enumerate(nodes):
        if node in picked:
            continue
        try:
            if node.op == "output":
                raise Unsupported("")
            if is_update(node) and not node.users:
                target, value = map(operand, node.args[:2])
                run.graph.updates[target] = run.graph.broadcast(run.graph.cast(value, target.dtype), target.shape)
                run.changed.append(node.args[0])
                continue
            known |= _translated(run.graph, node, operand, symbols)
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


def translate(traced: Any, graph: Graph, placeholders: Mapping[Any, Callable[[], Node]], symbols: Symbols) -> list[Any]:
    """The whole of a trace, with nothing left to PyTorch. Gives its results: a node for each tensor.

    `placeholders` makes the node for each input that is used.
    """
    known: dict[Any, Any] = {}

    def operand(value: Any) -> Any:
        if is_size(value):
            return symbols.size(value.meta["val"])
        if value not in known:
            is_literal = value.op == "get_attr"
            known[value] = (
                graph.constant(as_array(getattr(traced, value.target))) if is_literal else placeholders[value]()
            )
        return known[value]

    for node in traced.graph.nodes:
        if is_update(node):
            target = operand(node.args[0])
            graph.updates[target] = graph.broadcast(graph.cast(operand(node.args[1]), target.dtype), target.shape)
            known[node] = known[node.args[0]] = graph.updates[target]  # Only the results follow.
        elif node.op == "call_function" and node.target is not operator.getitem and not is_size(node):
            try:
                known |= _translated(graph, node, operand, symbols)
            except Unsupported as reason:
                raise Unsupported(f"it uses {name_of(node.target)}{f' ({reason})' if str(reason) else ''}") from None
    return list(fx.node.map_arg(traced.graph.output_node().args[0], operand))


def weight_node(graph: Graph, name: str, tensor: Any) -> Node:
    dtype = type_of(tensor.dtype)
    return (
        graph.absent(name, tensor.shape, dtype)
        if tensor.is_meta
        else graph.named(name, graph.constant(as_array(tensor)))
    )


def is_size(node: Any) -> bool:
    """Whether this is a number that follows from the run-time lengths."""
    value = node.meta.get("val")
    return isinstance(value, torch.SymInt) and not free_unbacked_symbols(value)


def _is_backed(example: Any) -> bool:
    """Whether its shape follows from those of the inputs, and not from data."""
    return all(isinstance(size, int) or not free_unbacked_symbols(size) for size in example.shape)


def _translated(graph: Graph, node: Any, operand: Callable[[Any], Node], symbols: Symbols) -> dict[Any, Node]:
    """The graph's node for a traced one, or for each result that is picked from it."""
    if (handler := OPERATORS.get(name_of(node.target))) is None:
        raise Unsupported("")
    example = node.meta["val"]
    first = example[0] if isinstance(example, tuple | list) else example
    if not torch.is_tensor(first) or not _is_backed(first):
        raise Unsupported("its shape depends on data")
    graph.label = node.name
    call = Call(graph, symbols.shape(first), type_of(first.dtype))
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
    try:
        inspect.signature(handler).bind(call, *args, **kwargs)
    except TypeError:
        raise Unsupported(f"as {node.target}") from None
    try:
        results = handler(call, *args, **kwargs)
    except (Unsupported, Undecided):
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
        if (result.shape, result.dtype) != (symbols.shape(value.meta["val"]), type_of(value.meta["val"].dtype)):
            if varies(result.shape):
                raise Undecided(f"the shape of {node.name} cannot be followed. Give the sizes as numbers.")
            raise Unsupported(f"as {node.target}, for these shapes and types")
    graph.results.update(found.values())
    return found
