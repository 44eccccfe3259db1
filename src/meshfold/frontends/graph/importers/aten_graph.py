"""Cuts a traced PyTorch graph into runs of operators that meshfold has, and single ones that it leaves to PyTorch."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence, Set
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
    nodes = [node for node in traced.graph.nodes if node.op == "call_function" and not is_size(node)]
    end = traced.graph.output_node()
    later = {*nodes, end}
    builder = _RunBuilder(Run(make_graph()), constants, state, symbols)
    for node in nodes:
        if node not in later:  # It picks a result, and was taken with the operator that gives it.
            continue
        try:
            later.difference_update(builder.take(node))
        except Unsupported as reason:
            parts += [*builder.close(later), node]
            later.remove(node)
            builder = _RunBuilder(Run(make_graph()), constants, state, symbols)
            if node.target is not operator.getitem and not is_update(node):
                left[reason.of(name_of(node.target))] = None
    return [*parts, *builder.close(later), end], list(left)


class _RunBuilder:
    def __init__(self, run: Run, constants: Mapping[Any, Any], state: Mapping[Any, Any], symbols: Symbols) -> None:
        self.run, self.constants, self.state, self.symbols = run, constants, state, symbols
        self.known: dict[Any, Node] = {}
        self.taken: list[Any] = []

    def take(self, node: Any) -> list[Any]:
        """Adds a traced node to the run, or raises Unsupported. Gives it, with the nodes that pick its results."""
        graph = self.run.graph
        if is_update(node) and not node.users:
            _update(graph, *map(self._operand, node.args[:2]))
            self.run.changed.append(node.args[0])
            return [node]
        self.known |= _translated(graph, node, self._operand, self.symbols)
        taken = [node, *(user for user in node.users if user.target is operator.getitem)]
        self.taken += taken
        return taken

    def close(self, later: Set[Any]) -> list[Any]:
        """The run, if it does anything. PyTorch makes the views that are used later, so that they share memory."""
        run, views = self.run, dict[Any, None]()
        for value in reversed(self.taken):
            if not any(user in later or user in views for user in value.users):
                continue
            if is_view(value):
                views[value] = None
            else:
                run.outputs.append(value)
                run.graph.outputs.append(self.known[value])
        return [*([run] if run.outputs or run.graph.updates else []), *reversed(views)]

    def _operand(self, value: Any) -> Any:
        if is_size(value):
            return self.symbols.size(value.meta["val"])
        if value not in self.known:
            self.known[value] = self._from_outside(value)
        return self.known[value]

    def _from_outside(self, value: Any) -> Node:
        """A weight, state or an input."""
        graph, example = self.run.graph, value.meta.get("val")
        owned = self.constants.get(value, self.state.get(value))
        if value in self.constants or (value in self.state and owned.is_meta):
            return weight_node(graph, value.meta.get("name", value.name), owned)
        if not torch.is_tensor(example) or example.device.type != "cpu" or not _is_backed(example):
            raise Unsupported("an operand is not a CPU tensor of a fixed shape")
        shape, dtype = self.symbols.shape(example), type_of(example.dtype)
        self.run.inputs[value.name] = value
        if value in self.state:
            return graph.owned(value.name, shape, dtype, partial(as_array, owned.detach()))
        return graph.input(value.name, shape, dtype)


def _update(graph: Graph, target: Node, value: Node) -> Node:
    """As `target.copy_(value)`. Gives what the target then holds."""
    graph.updates[target] = graph.broadcast(graph.cast(value, target.dtype), target.shape)
    return graph.updates[target]


def translate(traced: Any, graph: Graph, placeholders: Mapping[Any, Callable[[], Node]], symbols: Symbols) -> list[Any]:
    """The whole of a trace, with nothing left to PyTorch. Gives its results: a node for each tensor.

    `placeholders` makes the node for each input that is used.
    """
    known: dict[Any, Any] = {}

    def operand(value: Any) -> Any:
        if is_size(value):
            return symbols.size(value.meta["val"])
        if value not in known and value.op == "get_attr":
            known[value] = graph.constant(as_array(getattr(traced, value.target)))
        elif value not in known:
            known[value] = placeholders[value]()
        return known[value]

    for node in traced.graph.nodes:
        if is_update(node):
            # Only the results follow, and those see the new value.
            known[node] = known[node.args[0]] = _update(graph, *map(operand, node.args[:2]))
        elif node.op == "call_function" and node.target is not operator.getitem and not is_size(node):
            try:
                known |= _translated(graph, node, operand, symbols)
            except Unsupported as reason:
                raise Unsupported(f"it uses {reason.of(name_of(node.target))}") from None
    return list(fx.node.map_arg(traced.graph.output_node().args[0], operand))


def weight_node(graph: Graph, name: str, tensor: Any) -> Node:
    dtype = type_of(tensor.dtype)
    if tensor.is_meta:
        return graph.absent(name, tensor.shape, dtype)
    return graph.named(name, graph.constant(as_array(tensor)))


def is_size(node: Any) -> bool:
    """Whether this is a number that follows from the run-time lengths."""
    value = node.meta.get("val")
    return isinstance(value, torch.SymInt) and not free_unbacked_symbols(value)


def _is_backed(example: Any) -> bool:
    """Whether its shape follows from those of the inputs, and not from data."""
    return all(isinstance(size, int) or not free_unbacked_symbols(size) for size in example.shape)


def _translated(graph: Graph, node: Any, operand: Callable[[Any], Node], symbols: Symbols) -> dict[Any, Node]:
    """The graph's node for a traced one, or for each result that is picked from it."""
    handler = OPERATORS.get(name_of(node.target))
    if handler is None:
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
    found = {node: results} if isinstance(results, Node) else _picked(node, results)
    for value, result in found.items():
        if (result.shape, result.dtype) != (symbols.shape(value.meta["val"]), type_of(value.meta["val"].dtype)):
            if varies(result.shape):
                raise Undecided(f"the shape of {node.name} cannot be followed. Give the sizes as numbers.")
            raise Unsupported(f"as {node.target}, for these shapes and types")
    graph.results.update(found.values())
    return found


def _picked(node: Any, results: Sequence[Node]) -> dict[Any, Node]:
    """For each `getitem` of an operator's results that is used. A handler may give only the first few."""
    numbers = {user: user.args[1] for user in node.users if user.users}
    if any(number >= len(results) for number in numbers.values()):
        raise Unsupported("its later results are used")
    return {user: results[number] for user, number in numbers.items()}
