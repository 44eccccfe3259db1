"""A graph as a sequence of kernels, with a place for each tensor that passes between them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from meshfold.dtypes import DType
from meshfold.graph.arena import Arena, Life
from meshfold.graph.body import Body
from meshfold.graph.exactness import exact_nodes
from meshfold.graph.fusion import fuse, stored
from meshfold.graph.graph import Graph
from meshfold.graph.kernels import write_body
from meshfold.graph.nodes import Node, Shape
from meshfold.graph.tensors import choose_shapes, finished, with_copies
from meshfold.ir.flow import Options
from meshfold.ir.tile import Kernel
from meshfold.machine.machine import Machine
from meshfold.plan.problem import Problem

_RESIDENT_SHARE = 0.4
"""The most of each scratchpad that tensors between kernels may take from the kernels' own buffers."""


class Step(NamedTuple):
    kernel: Kernel
    nodes: dict[str, Node]
    """By the kernel's names for its tensors."""
    labels: list[str]
    """The source's operators that it carries out, its own first."""


@dataclass(frozen=True)
class Steps:
    steps: list[Step]
    shapes: dict[Node, Shape]
    arena: Arena[Node]
    """Of every tensor that a kernel writes, but for the results."""
    resident: Arena[Node]
    """Of those that stay in the scratchpads, by each core's share."""


def to_steps(graph: Graph, machine: Machine, accumulator: DType) -> Steps:
    bodies, is_tiled = _bodies(graph, machine, accumulator), machine.tile[0] > 1
    bodies = with_copies(bodies) if is_tiled else bodies
    shapes, steps = choose_shapes(bodies, is_tiled), []
    for body in bodies:
        kernel = finished(body, shapes)
        nodes = {name: node for node, name in body.tensors.items() if name in kernel.tensors}
        steps.append(Step(kernel, nodes, body.labels))
    outputs, lives = {stored(node) for node in graph.outputs}, dict[Node, Life]()
    written = {step.nodes["y"] for step in steps}
    for number, step in enumerate(steps):
        for node in (node for node in step.nodes.values() if node in written and node not in outputs):
            lives[node] = Life(node.nbytes, lives[node].first if node in lives else number, number)
    can_stay = (
        graph.fuses and len(machine.staged) == 1 and not machine.is_native and machine.network(machine.leaf, 0).peers
    )
    shares = {}
    for step in steps if can_stay and machine.memory(machine.leaf).keeps_tensors else ():
        if (node := step.nodes["y"]) not in outputs:
            problem = Problem(step.kernel, machine, Options())
            placement = replace(problem.default_placement("y"), memory=machine.memory(machine.leaf).name)
            shares[node] = lives[node]._replace(nbytes=problem.bytes_per_bank("y", placement))
    return Steps(steps, shapes, Arena(lives), _fitting(shares, machine.memory(machine.leaf).usable * _RESIDENT_SHARE))


def _bodies(graph: Graph, machine: Machine, accumulator: DType) -> list[Body]:
    order, exact = {node: number for number, node in enumerate(graph.labels)}, exact_nodes(graph.outputs)
    bodies = []
    for group in fuse(graph, machine):
        bodies.append(body := write_body(group, -accumulator.range[1], exact))
        members = [group.anchor or group.root, *sorted(group.members, key=order.__getitem__)]
        body.labels = list(dict.fromkeys(graph.labels[node] for node in members))
    return bodies


def _fitting(lives: dict[Node, Life], room: float) -> Arena[Node]:
    """Those that hold the most room for longest give way first."""
    kept = {node: life for node, life in lives.items() if life.nbytes <= room}
    while (arena := Arena(kept)).nbytes > room:
        beyond = [life for node, life in kept.items() if arena.offsets[node] + life.nbytes > room]
        crowd = [node for node, life in kept.items() if life.first <= beyond[0].last and beyond[0].first <= life.last]
        del kept[max(crowd, key=lambda node: kept[node].nbytes * (kept[node].last - kept[node].first))]
    return arena
