"""A graph as a Module: a launch for each group of nodes, and a variable for each node that is stored."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import count

from meshfold.dtypes import Array, DType, Tensor, bf16
from meshfold.frontends.graph.body import Body
from meshfold.frontends.graph.folding import value_of, value_with
from meshfold.frontends.graph.fusion import Group, stored
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.in_place import Write, write_entry
from meshfold.frontends.graph.kernels import write_body
from meshfold.frontends.graph.nodes import Attention, Input, Node, Shape
from meshfold.frontends.graph.padding import padded
from meshfold.frontends.graph.tensors import choose_shapes, finished, with_copies
from meshfold.ir.lengths import varies
from meshfold.ir.module import Entry, Launch, Module, Role, Variable, View
from meshfold.ir.tile import Kernel
from meshfold.machine.machine import Machine


def to_module(graph: Graph, machine: Machine, accumulator: DType) -> Module:
    graph, is_tiled = padded(graph), machine.tile[0] > 1
    write = _body_writer(graph, machine, accumulator)
    entries = {entry.name: write_entry(graph, entry, machine, write) for entry in graph.all_entries}
    complete = with_copies if is_tiled and not graph.moves_by_runs else list
    bodies = {body: name for name, entry in entries.items() for body in complete(entry.bodies)}

    shapes = choose_shapes(list(bodies), is_tiled, graph.moves_by_runs, graph.widths)
    known: dict[object, Kernel] = {}
    kernels = [finished(body, shapes, known) for body in bodies]

    bindings = [
        {own: node for node, own in body.tensors.items() if own in kernel.tensors}
        for body, kernel in zip(bodies, kernels, strict=True)
    ]
    written = [binding[own] for binding, kernel in zip(bindings, kernels, strict=True) for own in kernel.outputs]
    used = [node for binding in bindings for node in binding.values()]
    outputs = [node for entry in entries.values() for node, _ in entry.results]
    shapes |= {node: sizes for entry in entries.values() for node, sizes in entry.dense.items()}
    names, variables = _variables(graph, written, used, outputs, shapes)

    launches = [
        Launch(kernel, {own: names[node] for own, node in binding.items()}, labels=tuple(body.labels), entry=entry)
        for (body, entry), kernel, binding in zip(bodies.items(), kernels, bindings, strict=True)
    ]
    views = {name: [View(names[node], sizes) for node, sizes in entry.results] for name, entry in entries.items()}
    results = [view for each in views.values() for view in each]
    return Module(
        name=graph.name,
        parameters={name: variable.tensor for name, variable in variables.items() if variable.role is Role.INPUT},
        variables=variables,
        launches=launches,
        returned=results[0] if len(results) == 1 else results,
        examples={names[node]: value for node, value in _examples(graph).items() if node in names},
        assumed=tuple(names[node] for node in graph.relied_on),
        conditions=tuple(graph.conditions),
        entries={
            x.name: Entry(tuple(names[node] for node in x.inputs), views[x.name]) for x in graph.entries if x.name
        },
    )


def _ragged_sequences(graph: Graph, machine: Machine) -> dict[int, int]:
    """An attention takes each sequence's rows apart. If those are no whole tiles, all kernels had better do so."""
    height, found = machine.tile[0], dict[int, int]()
    for node in graph.labels if graph.moves_by_runs else ():
        if isinstance(node, Attention) and node.rank > 2 and not node.factors and not varies(node.shape):
            count, length = node.shape[0], node.shape[-2]
            # Padding shorter ones to a tile each would more than double the rows.
            if count > 1 and length % height and 2 * length > height:
                found[count * length] = length
    return found


def _examples(graph: Graph) -> dict[Node, Array]:
    given = {node: x for node, x in graph.given.items() if node in graph.relied_on or node.dtype.is_integer}
    return given | {stored(node): values for node, values in graph.typical.items()}


def _body_writer(graph: Graph, machine: Machine, accumulator: DType) -> Write:
    # A packer would round the lowest f32 to an infinity, and the matrix unit would cut it to a greater number.
    lowest = -(bf16 if machine.has_packer else accumulator).range[1]
    sequences = _ragged_sequences(graph, machine)
    order = {node: number for number, node in enumerate(graph.labels)}

    def write(group: Group, dense: Mapping[Node, Shape]) -> Body:
        body = write_body(group, lowest, dense, sequences, graph.moves_by_runs)
        members = sorted((node for node in group.members if node in order), key=order.__getitem__)
        labels = (graph.labels.get(node, "copy") for node in (group.anchor or group.root, *members))
        body.labels = list(dict.fromkeys(labels))
        return body

    return write


def _variables(
    graph: Graph, written: list[Node], used: Iterable[Node], outputs: list[Node], shapes: Mapping[Node, Shape]
) -> tuple[dict[Node, str], dict[str, Variable]]:
    """Each node's name, and the variables by those names. Emitted code shows them."""
    inputs = [node for entry in graph.all_entries for node in entry.inputs if isinstance(node, Input)]
    names: dict[Node, str] = {node: node.name for node in inputs}
    variables = {node.name: Variable(Tensor(node.sizes, node.dtype), Role.INPUT) for node in inputs}
    made = dict.fromkeys(node for node in written if node not in names and node not in graph.state)
    owned = [node for node in dict.fromkeys([*used, *outputs]) if node not in names and node not in made]

    def variable(node: Node) -> Variable:
        tensor = Tensor(shapes.get(node, node.shape), node.dtype)
        if node in made:
            role = Role.OUTPUT if node in outputs else Role.TEMPORARY
            return Variable(tensor, role, is_written_whole=True, source_name=graph.labels.get(node, ""))
        if isinstance(node, Input):
            return Variable(tensor, Role.STATE, graph.state[node], source_name=node.name)
        return Variable(tensor, Role.WEIGHT, _reader(graph, node), source_name=graph.name_of(node))

    for stem, nodes in (("weight", owned), ("layer", made)):
        free_names = (f"{stem}{number}" for number in count() if f"{stem}{number}" not in variables)
        for node, name in zip(nodes, free_names, strict=False):
            names[node], variables[name] = name, variable(node)
    return names, variables


def _reader(graph: Graph, weight: Node) -> Callable[[], Array] | None:
    if not weight.is_absent:
        return partial(value_of, weight)
    return partial(value_with, weight, graph.weights) if graph.weights else None
