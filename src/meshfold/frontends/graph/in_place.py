"""Decides where each scatter writes, and how a call's changes reach its inputs and its state.

    k2 = scatter(k, new);  y = q @ k2;  k <- k2      =>      scatter new into k;  y = q @ k

A scatter writes into its base if nothing needs the old values afterwards, and otherwise into a copy of it. A change
that is not made in place is copied in at the end of the call, when nothing can need the old values any more.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from meshfold.frontends.graph.body import Body
from meshfold.frontends.graph.fusion import Group, fuse, stored
from meshfold.frontends.graph.graph import Entry, Graph
from meshfold.frontends.graph.nodes import Input, Map, Node, Scatter, Shape
from meshfold.machine.machine import Machine

Write = Callable[[Group, Mapping[Node, Shape]], Body]
"""Gives a group's body, knowing the nodes that are not padded."""


class Written(NamedTuple):
    bodies: list[Body]
    results: list[tuple[Node, Shape]]
    """The node that holds each, and the result's own shape."""
    dense: dict[Node, Shape]


def write_entry(graph: Graph, entry: Entry, machine: Machine, write: Write) -> Written:
    updates = {target: value for target, value in entry.updates.items() if stored(value) is not target}
    # The nodes that may lie in an input in turn. Only the last is sure to be there in the end.
    versions = {version: target for target, value in updates.items() for version in _versions(target, value)}
    finals = {stored(value) for target, value in updates.items() if versions.get(stored(value)) is target}
    for target, value in updates.items():
        if versions.get(stored(value), target) is not target:  # It lies in another input, which changes too.
            updates[target] = _copied(value)

    def needs_own_place(result: Node) -> bool:
        is_passing = stored(result) in versions and stored(result) not in finals
        is_padded_scatter = isinstance(stored(result), Scatter) and bool(result.factors)
        return is_passing or is_padded_scatter

    results = [_copied(result) if needs_own_place(result) else result for result in entry.outputs]
    dense = {stored(node): node.sizes for node in (*reversed(results), *entry.inputs) if node.factors}
    needed = [*results, *updates.values()]
    writer = _Writer(write, dense, versions, kept=set(map(stored, needed)))
    writer.add(fuse(graph, needed, machine))
    for target, value in updates.items():
        if writer.home(value) is not target:
            writer.homes[writer.copy(stored(value), dense.get(target))] = target

    returned = []
    for result in results:
        home = writer.home(result)
        if graph.moves_by_runs and home.is_owned and result.size:  # It lies as pages, which only kernels read.
            home = writer.copy(stored(result))
        returned.append((home, result.sizes))
    for body in writer.bodies:
        body.tensors = {writer.homes.get(node, node): name for node, name in body.tensors.items()}
    return Written(writer.bodies, returned, dense)


def _versions(target: Node, value: Node) -> Iterator[Node]:
    """A changed input, and the scatters that lead from it to its new value, if some do."""
    yield target
    chain = [stored(value)]
    while isinstance(chain[-1], Scatter):
        chain.append(stored(chain[-1].operands[0]))
    if chain[-1] is target:
        yield from chain


def _copied(node: Node) -> Node:
    return Map(node.shape, node.dtype, (node,), "copy", factors=node.factors)


class _Writer:
    def __init__(self, write: Write, dense: dict[Node, Shape], versions: Mapping[Node, Node], kept: set[Node]) -> None:
        self.write, self.dense, self.versions, self.kept = write, dense, versions, kept
        self.bodies: list[Body] = []
        self.homes: dict[Node, Node] = {}
        """For the nodes that lie in another's tensor."""

    def home(self, node: Node) -> Node:
        return self.homes.get(stored(node), stored(node))

    def add(self, groups: list[Group]) -> None:
        bodies = [self.write(group, self.dense) for group in groups]
        last_reads = {node: n for n, body in enumerate(bodies) for node, own in body.tensors.items() if own != "y"}
        bases = {n: stored(group.root.operands[0]) for n, group in enumerate(groups) if isinstance(group.root, Scatter)}
        last_scatters = {base: number for number, base in bases.items()}
        for number, (group, body) in enumerate(zip(groups, bodies, strict=True)):
            if base := bases.get(number):
                is_last = last_reads.get(base, -1) < number == last_scatters[base]
                is_free = is_last and self._may_change(base, group.root)
                self.homes[group.root] = self.home(base) if is_free else self.copy(base)
            self.bodies.append(body)

    def _may_change(self, base: Node, scatter: Node) -> bool:
        home = self.home(base)
        if base in self.kept or base in self.dense or home.is_constant:
            return False
        return not isinstance(home, Input) or self.versions.get(scatter) is home

    def copy(self, node: Node, dense_as: Shape | None = None) -> Node:
        # It stands for a tensor of its own, even where what it copies is a constant.
        copy = _copied(node)
        vars(copy).update(is_constant=False)
        body = self.write(Group(copy, members={copy}), self.dense | ({copy: dense_as} if dense_as else {}))
        body.title = "copy"
        self.bodies.append(body)
        return copy
