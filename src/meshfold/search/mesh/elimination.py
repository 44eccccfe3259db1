"""The cheapest choice at every node of a sparse graph, where nodes and pairs of neighbours have costs.

Nodes are eliminated one at a time (Bertelè and Brioschi, 1972): each leaves its neighbours a table of the least that it
can cost for any choices of theirs. That is exact. Where a table would grow too large, a much-used node is set aside as
a *hub*. The others are then solved as if the hubs suited each of them, and again once the hubs have chosen.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array

_LARGEST_TABLE = 1 << 17


class Table(NamedTuple):
    nodes: tuple[int, ...]
    """Ascending."""
    costs: Array
    """With a dimension for each."""


def cheapest(costs: Sequence[Array], links: Sequence[Table]) -> list[int]:
    """`costs` has each node's own. Of choices that cost the same, the first is taken."""
    settled = {node: 0 for node, own in enumerate(costs) if len(own) == 1}
    links = [_given(link, settled) for link in links]
    order, hubs = _order(list(map(len, costs)), links)
    chosen = _solved(order, costs, links, dict.fromkeys(hubs))
    if hubs:
        totals = {hub: costs[hub] for hub in hubs}
        for link in links:
            for hub in hubs.intersection(link.nodes):
                others = {node: chosen.get(node) for node in link.nodes if node != hub}
                totals[hub] = totals[hub] + _given(link, others).costs
        fixed = {hub: int(total.argmin()) for hub, total in totals.items()}
        chosen = fixed | _solved(order, costs, links, fixed)
    return [chosen[node] for node in range(len(costs))]


def _order(sizes: Sequence[int], links: Sequence[Table]) -> tuple[list[int], set[int]]:
    """Always the node that leaves the smallest table."""
    neighbours: dict[int, set[int]] = {node: set() for node in range(len(sizes))}
    for link in links:
        for node in link.nodes:
            neighbours[node].update(other for other in link.nodes if other != node)
    degrees = {node: len(others) for node, others in neighbours.items()}

    def left_by(node: int) -> int:
        return math.prod(sizes[other] for other in neighbours[node])

    def remove(node: int, joins_neighbours: bool) -> None:
        others = neighbours.pop(node)
        for other in others:
            neighbours[other].discard(node)
            neighbours[other].update(others - {other} if joins_neighbours else ())
            heapq.heappush(pending, (left_by(other), other))

    order: list[int] = []
    hubs: set[int] = set()
    pending = sorted((left_by(node), node) for node in neighbours)
    while pending:
        size, node = heapq.heappop(pending)
        if node not in neighbours or size != left_by(node):  # The entry is out of date.
            continue
        if size * sizes[node] > _LARGEST_TABLE and neighbours[node]:
            hub = max(sorted(neighbours[node]), key=degrees.__getitem__)
            hubs.add(hub)
            remove(hub, joins_neighbours=False)
        else:
            order.append(node)
            remove(node, joins_neighbours=True)
    return order, hubs


def _given(table: Table, fixed: Mapping[int, int | None]) -> Table:
    """A node that is fixed to None takes whichever choice is cheapest here."""
    costs = table.costs
    for place, node in reversed(list(enumerate(table.nodes))):
        if node in fixed:
            choice = fixed[node]
            costs = costs.min(place) if choice is None else costs.take(choice, place)
    return Table(tuple(node for node in table.nodes if node not in fixed), costs)


def _spread_over(table: Table, nodes: Sequence[int]) -> Array:
    """Its costs, with a dimension of 1 for each of these nodes that it lacks."""
    return np.expand_dims(table.costs, [place for place, node in enumerate(nodes) if node not in table.nodes])


def _solved(
    order: Sequence[int], costs: Sequence[Array], links: Sequence[Table], fixed: Mapping[int, int | None]
) -> dict[int, int]:
    turns = {node: turn for turn, node in enumerate(order)}
    waiting: defaultdict[int, list[Table]] = defaultdict(list)

    def put_by(table: Table) -> None:
        if table.nodes:
            waiting[min(table.nodes, key=turns.__getitem__)].append(table)

    for link in links:
        put_by(_given(link, fixed))
    best: dict[int, Table] = {}
    for node in order:
        tables = [Table((node,), costs[node]), *waiting.pop(node, [])]
        nodes = sorted({each for table in tables for each in table.nodes})
        total = sum(_spread_over(table, nodes) for table in tables)
        others, place = tuple(each for each in nodes if each != node), nodes.index(node)
        best[node] = Table(others, np.argmin(total, place).astype(np.int16))
        put_by(Table(others, np.min(total, place)))

    chosen: dict[int, int] = {}
    for node in reversed(order):
        chosen[node] = int(best[node].costs[tuple(chosen[other] for other in best[node].nodes)])
    return chosen
