"""A graph as a Module: a launch for each group of nodes, and a variable for each node that is stored."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import count

from meshfold.dtypes import DType, Tensor, bf16
from meshfold.frontends.graph.body import Body, write_copy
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
    results = list(graph.outputs)
    for number, node in enumerate(results):
        if (
            graph.moves_by_runs and stored(node).is_owned and node.size
        ):  # A weight lies as pages, which only kernels read.
            results[number] = Input(node.shape, node.dtype, (), "copy")
            width = (1, *node.shape)[-1]
            bodies.append(write_copy(stored(node), results[number], (node.size // width, width)))
            bodies[-1].labels = [graph.labels.get(node, "result")]
    bodies = with_copies(bodies) if is_tiled else bodies
    shapes = choose_shapes(bodies, is_tiled, graph.moves_by_runs)
    kernels = [finished(body, shapes) for body in bodies]
    bindings = [
        {own: node for node, own in body.tensors.items() if own in kernel.tensors}
        for body, kernel in zip(bodies, kernels, strict=True)
    ]
    written = [binding[own] for binding, kernel in zip(bindings, kernels, strict=True) for own in kernel.outputs]
    used = [node for binding in bindings for node in binding.values()]
    names, variables = _variables(graph, written, used, list(map(stored, results)), shapes)
    launches = [
        Launch(kernel, {own: names[node] for own, node in binding.items()}, labels=tuple(body.labels))
        for body, kernel, binding in zip(bodies, kernels, bindings, strict=True)
    ]
    views = [View(names[stored(node)], node.shape) for node in results]
    return Module(
        name=graph.name,
        parameters={node.name: Tensor(node.shape, node.dtype) for node in graph.inputs},
        variables=variables,
        launches=launches,
        returned=views[0] if len(views) == 1 else views,
        examples={
            names[node]: value
            for node, value in graph.given.items()
            if node in graph.relied_on or node.dtype.is_integer
        },
        assumed=tuple(names[node] for node in graph.relied_on),
    )


def _bodies(graph: Graph, machine: Machine, accumulator: DType) -> list[Body]:
    order = {node: number for number, node in enumerate(graph.labels)}
    # A packer would round the lowest f32 to an infinity, and the matrix unit would cut it to a greater number.
    lowest = -(bf16 if machine.has_packer else accumulator).range[1]
    bodies = []
    for group in fuse(graph, machine):
        body = write_body(group, lowest)
        members = [group.anchor or group.root, *sorted(group.members, key=order.__getitem__)]
        body.labels = list(dict.fromkeys(graph.labels[node] for node in members))
        bodies.append(body)
    return bodies


def _variables(
    graph: Graph, written: list[Node], used: Iterable[Node], outputs: list[Node], shapes: Mapping[Node, Shape]
) -> tuple[dict[Node, str], dict[str, Variable]]:
    """Each node's name, and the variables by those names. Emitted code shows them."""
    names: dict[Node, str] = {node: node.name for node in graph.inputs}
    variables = {node.name: Variable(Tensor(node.shape, node.dtype), Role.INPUT) for node in graph.inputs}
    not_owned = {*graph.inputs, *written}
    owned = [node for node in dict.fromkeys([*used, *outputs]) if node not in not_owned]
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
