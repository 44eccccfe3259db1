"""A graph as a Module: a launch for each group of nodes, and a variable for each node that is stored."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import count

from meshfold.dtypes import DType, Tensor
from meshfold.frontends.graph.body import Body
from meshfold.frontends.graph.folding import value_of
from meshfold.frontends.graph.fusion import fuse, stored
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.kernels import write_body
from meshfold.frontends.graph.nodes import Input, Node, Shape
from meshfold.frontends.graph.tensors import choose_shapes, finished, with_copies
from meshfold.ir.module import Launch, Module, Role, Variable, View
from meshfold.machine.machine import Machine


def to_module(graph: Graph, machine: Machine, accumulator: DType) -> Module:
    is_tiled = machine.tile[0] > 1
    bodies = _bodies(graph, machine, accumulator)
    bodies = with_copies(bodies) if is_tiled else bodies
    shapes = choose_shapes(bodies, is_tiled, graph.moves_by_runs)
    kernels = [finished(body, shapes) for body in bodies]
    bindings = [
        {own: node for node, own in body.tensors.items() if own in kernel.tensors}
        for body, kernel in zip(bodies, kernels, strict=True)
    ]
    written = [binding[own] for binding, kernel in zip(bindings, kernels, strict=True) for own in kernel.outputs]
    used = [node for binding in bindings for node in binding.values()]
    names, variables = _variables(graph, written, [*used, *map(stored, graph.outputs)], shapes)
    launches = [
        Launch(kernel, {own: names[node] for own, node in binding.items()}, labels=tuple(body.labels))
        for body, kernel, binding in zip(bodies, kernels, bindings, strict=True)
    ]
    results = [View(names[stored(node)], node.shape) for node in graph.outputs]
    return Module(
        name=graph.name,
        parameters={node.name: Tensor(node.shape, node.dtype) for node in graph.inputs},
        variables=variables,
        launches=launches,
        returned=results[0] if len(results) == 1 else results,
        examples={
            names[node]: value
            for node, value in graph.given.items()
            if node in graph.relied_on or node.dtype.is_integer
        },
        assumed=tuple(names[node] for node in graph.relied_on),
    )


def _bodies(graph: Graph, machine: Machine, accumulator: DType) -> list[Body]:
    order = {node: number for number, node in enumerate(graph.labels)}
    bodies = []
    for group in fuse(graph, machine):
        body = write_body(group, -accumulator.range[1])
        members = [group.anchor or group.root, *sorted(group.members, key=order.__getitem__)]
        body.labels = list(dict.fromkeys(graph.labels[node] for node in members))
        bodies.append(body)
    return bodies


def _variables(
    graph: Graph, written: list[Node], used: Iterable[Node], shapes: Mapping[Node, Shape]
) -> tuple[dict[Node, str], dict[str, Variable]]:
    """Each node's name, and the variables by those names. Emitted code shows them."""
    names: dict[Node, str] = {node: node.name for node in graph.inputs}
    variables = {node.name: Variable(Tensor(node.shape, node.dtype), Role.INPUT) for node in graph.inputs}
    outputs, not_owned = set(map(stored, graph.outputs)), {*graph.inputs, *written}
    owned = [node for node in dict.fromkeys(used) if node not in not_owned]
    for kind, nodes in (("weight", owned), ("layer", written)):
        free_names = (f"{kind}{number}" for number in count() if f"{kind}{number}" not in variables)
        for node, name in zip(nodes, free_names, strict=False):
            tensor = Tensor(shapes.get(node, node.shape), node.dtype)
            names[node] = name
            if node in graph.state:
                assert isinstance(node, Input)
                variables[name] = Variable(tensor, Role.STATE, graph.state[node], source_name=node.name)
            elif kind == "weight":
                variables[name] = Variable(tensor, Role.WEIGHT, None if node.is_absent else partial(value_of, node))
            else:
                role = Role.OUTPUT if node in outputs else Role.TEMPORARY
                variables[name] = Variable(tensor, role, is_written_whole=True)
    return names, variables
