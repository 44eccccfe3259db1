"""Decides which nodes are written to memory. Each is then the root of a kernel, which computes the rest inline.

1. A product or an attention takes the element-wise work that follows it, and the views that its store can absorb.
2. From the outputs back, a reduction joins the kernel that spreads it over the same rows again, as in a norm.
3. Any other element-wise node is computed wherever it is used, if the machine does that faster than it stores it.

No kernel grows past what `Growth` allows, so a graph's compile time is about linear in its size.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.growth import Growth, loaded_operands
from meshfold.frontends.graph.nodes import (
    Attention,
    Index,
    Input,
    Map,
    Node,
    Product,
    Reduce,
    Reindex,
    Reshape,
    Scatter,
    View,
    dimension,
    in_order,
    is_folded,
    runs,
)
from meshfold.frontends.graph.positions import Position
from meshfold.frontends.graph.shapes import TILE_EDGE, ceil_div, extents_of, lanes_of
from meshfold.ir.costs import function_cycles
from meshfold.ir.expr import TRUE, Expr, var
from meshfold.ir.walks import run_walk
from meshfold.machine.machine import Machine

LONGEST_WHOLE = 256
"""The most elements of a head that a kernel takes at once."""
_LAUNCH_CYCLES = 2000
"""What a kernel's filling and draining costs, roughly."""
_BLOCK = 512
"""The side of a typical block of a product. Each block across it computes an inline operand again."""
_MOST_REPEATS_OF_ROWS = 8
"""How often a kernel may compute what needs a row's statistics, before storing it is cheaper."""
_OPERATIONS_ON_A_ROW, _LAUNCHES_FOR_A_ROW = 4, 8
"""A norm's work on each element, and what its passes cost apart: two more launches, and merging their parts."""
_MOST_LOOKING_UP = 1
"""A gather that more kernels than this need is stored, and they read it plainly."""
_DEEPEST = 100
"""The longest chain of nodes between two products that one kernel computes. Kernels are written by recursion."""


@dataclass(eq=False)
class Group:
    root: Node
    anchor: Node | None = None
    """The product, attention, reduction or scatter whose elements the kernel's lanes are."""
    matrix: Node | None = None
    """In a kernel that reduces rows and spreads the results over them again, a node of those rows."""
    members: set[Node] = field(default_factory=set)
    views: list[Node] = field(default_factory=list)
    """From the last node that is computed to the root, if the store absorbs any."""


def fuse(graph: Graph, results: Sequence[Node], machine: Machine) -> list[Group]:
    """In an order in which they can run."""
    return _Fusion(graph, results, machine).groups()


def stored(node: Node) -> Node:
    """The node whose tensor holds this one, as a reshape has none of its own."""
    while isinstance(node, Reshape) and not is_folded(node):
        node = node.operands[0]
    return node


def stored_at(views: list[Node], position: Position, extents: dict[str, int]) -> Position:
    """Where a chain of reshapes and transposes takes an element."""
    for view in views:
        if isinstance(view, Reindex) and view.order:
            index = position.within(view.operands[0].shape, extents)
            position = Position(view.shape, tuple(index[d] for d in view.order))
    return position


class _Fusion:
    def __init__(self, graph: Graph, results: Sequence[Node], machine: Machine) -> None:
        self.graph, self.machine = graph, machine
        needed = in_order(results, is_folded)
        self.order = [node for node in needed if not isinstance(node, Input) and not is_folded(node)]
        self.place = {node: number for number, node in enumerate(self.order)}
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in self.order:
            for operand in dict.fromkeys(node.operands):
                self.users[operand].append(node)
        self.forced = {stored(node) for node in results} | graph.barriers
        """The nodes that are stored whatever it costs."""
        self.homes: dict[Node, list[Group]] = {}
        """The groups that compute each node."""
        self.times: dict[Node, float] = {}
        """How many elements of each node are computed, in all."""
        self.growth = Growth[Group](graph.purpose.limits)

    def groups(self) -> list[Group]:
        self._force_stores()
        for node in self.order:
            if isinstance(node, Attention):
                self._take_scores(self._anchor(node), node.operands[0])
        for node in self.order:
            if isinstance(node, Product) and node not in self.homes:
                self._anchor(node)
        needing_rows = self._needing_rows()
        for node in reversed(self.order):
            if node not in self.homes:
                self._place(node, node in needing_rows)
        return [group for node in self.order for group in self.homes[node] if group.root is node]

    def _force_stores(self) -> None:
        """Of what must be in memory, and of enough else that no chain of inline nodes is too deep."""
        depths: dict[Node, int] = {}
        in_epilogues: set[Node] = set()
        for node in self.order:
            # An epilogue ends in a store, so a stream of residuals does not deepen from layer to layer.
            led_by = [each for each in node.operands if each in in_epilogues and len(self.users[each]) == 1]
            is_in_epilogue = isinstance(node, Product) or (led_by and isinstance(node, Map | Reshape))
            if is_in_epilogue and not self.graph.is_as_released:
                in_epilogues.add(node)
            operands = led_by if node in in_epilogues else node.operands
            inline_depths = [depths.get(each, 0) for each in operands if each not in self.forced]
            depths[node] = 0 if isinstance(node, Product | Attention) else 1 + max(inline_depths, default=0)
            if depths[node] > _DEEPEST and self._may_end_a_chain(node):
                self.forced.add(node)

            self.forced.update(map(_viewed, node.tables))  # They are looked up in memory.
            if isinstance(node, Scatter):
                self.forced.update([node, stored(node.operands[0])])
            if not self.graph.purpose.fuses and node in self.graph.results and not node.is_widened_weight:
                self.forced.add(_viewed(node))

    def _may_end_a_chain(self, node: Node) -> bool:
        """A reshape has no tensor of its own, and a broadcast's would be needlessly large."""
        if self.graph.is_as_released:
            return isinstance(node, Map)
        return not isinstance(node, Reshape) and not _spreads(node)

    def _needing_rows(self) -> set[Node]:
        """The reductions that have no group yet, and what is computed from them before anything is stored."""
        found: set[Node] = set()
        for node in self.order:
            follows_one = any(each in found and each not in self.forced for each in node.operands)
            if node not in self.homes and (isinstance(node, Reduce) or follows_one):
                found.add(node)
        return found

    def _join(self, node: Node, groups: list[Group], times: float) -> None:
        self.homes[node], self.times[node] = groups, times
        for group in groups:
            group.members.add(node)
            self.growth.join(group, node)

    def _anchor(self, anchor: Node) -> Group:
        """Starts a group with a product or an attention, its epilogue, and the views that its store absorbs."""
        computed = self._with_epilogue(anchor)
        group = Group(computed[-1], anchor)
        self._absorb_views(group, anchor)
        for node in reversed((*computed, *group.views)):
            self._join(node, [group], node.size)
        return group

    def _with_epilogue(self, anchor: Node) -> list[Node]:
        """The epilogue ends at the last node that all the paths from the anchor pass through."""
        taken, waiting = [anchor], set(self.users[anchor])
        loads, length = set(anchor.operands), 1
        while waiting and taken[-1] not in self.forced:
            node = min(waiting, key=self.place.__getitem__)
            waiting.remove(node)
            loads.update(operand for operand in loaded_operands(node) if operand not in taken)
            if (
                not isinstance(node, Map | Reshape)
                or node in self.homes
                or len(loads) > self.graph.purpose.limits.loads
            ):
                break
            taken.append(node)
            if not waiting and isinstance(node, Map):
                length = len(taken)
            waiting.update(self.users[node])
        return taken[:length]

    def _absorb_views(self, group: Group, anchor: Node) -> None:
        """Moves a group's root on through the transposes that follow it, as far as its store can write them well."""
        extents, start = extents_of(anchor.shape), Position(anchor.shape, tuple(lanes_of(anchor.shape)))
        views, node = list[Node](), group.root
        while node not in self.forced and len(self.users[node]) == 1:
            (node,) = self.users[node]
            if node in self.homes or not (isinstance(node, Reshape) or (isinstance(node, Reindex) and node.order)):
                return
            views = [*views, node]
            offset = stored_at(views, start, extents).offset(extents)
            if offset.operations > self.graph.purpose.limits.operations:
                return
            if isinstance(node, Reindex) and self._can_store_as(node, offset, extents):
                group.root, group.views = node, views

    def _can_store_as(self, view: Node, offset: Expr, extents: dict[str, int]) -> bool:
        """In whole rows. If the view would be copied anyway, and movers write runs, then in runs of half a tile."""
        columns = str(dimension(len(extents) - 1))
        if offset.is_affine:
            return offset.coefficient(columns) == 1
        if not self.graph.moves_by_runs or view not in self.graph.barriers:
            return False
        walk = run_walk(offset, TRUE, columns, extents)
        return walk.step == 1 and walk.period % (TILE_EDGE // 2) == 0

    def _take_scores(self, group: Group, scores: Node) -> None:
        """The chain from a product of heads to the scores is computed a block at a time, and never stored."""

        def chain(node: Node) -> list[Node]:
            if node not in self.place or node in self.homes or node in self.forced or len(self.users[node]) > 1:
                return []
            if isinstance(node, Product):
                is_of_heads = node.operands[0].shape[-1] <= LONGEST_WHOLE and node.shape[-2:] == scores.shape[-2:]
                return [node] if is_of_heads else []
            if isinstance(node, Map | Reshape):
                for operand in node.operands:
                    if rest := chain(operand):
                        return [node, *rest]
            return []

        for node in chain(scores):
            self._join(node, [group], node.size)

    def _place(self, node: Node, needs_rows: bool) -> None:
        """Computes a node in all the groups of its users, or starts a group that stores it."""
        groups = list(dict.fromkeys(group for user in self.users[node] for group in self.homes[user]))
        times = self._times_inline(node, groups)
        if not self._is_inline(node, groups, times, needs_rows):
            anchor = node if isinstance(node, Reduce | Scatter) else None
            lanes = node.operands[1] if isinstance(node, Scatter) else node
            self._join(node, [Group(node, anchor)], lanes.size)
        elif isinstance(node, Reduce):
            groups[0].matrix = node.operands[0]
            self._join(node, groups, node.size)
        else:
            self._join(node, groups, times)

    def _times_inline(self, node: Node, groups: list[Group]) -> float:
        """Within one kernel, users at the same position share the work."""
        most = dict.fromkeys(groups, 0.0)
        for user in self.users[node]:
            homes, demand = self.homes[user], self._demand(user, node)
            for group in homes:
                most[group] = max(most[group], demand / len(homes))
        return sum(most.values())

    def _is_inline(self, node: Node, groups: list[Group], times: float, needs_rows: bool) -> bool:
        is_shared_gather = node.tables and len(groups) > _MOST_LOOKING_UP and not self.graph.is_as_released
        if node in self.forced or is_shared_gather:
            return False
        if node.is_constant or node.is_widened_weight:
            return True
        if not all(self.growth.allows(group, node) for group in groups):
            return False
        if isinstance(node, View | Index):
            return True
        if isinstance(node, Reduce):
            return len(groups) == 1 and not self._idles_cores(node) and _is_spread_over_its_rows(groups[0], node)
        if needs_rows:
            return len(groups) == 1 and not groups[0].anchor and times <= _MOST_REPEATS_OF_ROWS * node.size
        return self._is_cheaper_inline(node, times)

    def _idles_cores(self, reduction: Reduce) -> bool:
        """On some machines, a kernel that passes twice over a row keeps it on one core. Apart, passes can split it."""
        machine, (rows, columns) = self.machine, reduction.operands[0].shape
        if machine.is_native or machine.spreads_merges or self.graph.is_as_released:
            return False
        height, cores = machine.tile[0], machine.instances(machine.leaf)
        on_one_core = _OPERATIONS_ON_A_ROW * height * columns * machine.vector.cycles["default"] / machine.vector.lanes
        idle_share = 1 - ceil_div(rows, height) / cores
        return bool(on_one_core * idle_share > _LAUNCHES_FOR_A_ROW * _LAUNCH_CYCLES)

    def _demand(self, user: Node, node: Node) -> float:
        """How many elements of `node` are computed for one of its users."""
        if node in user.tables and not isinstance(user, Reindex):
            return self.times[user]
        if isinstance(user, Product | Attention):
            side = user.operands.index(node)
            across = 1 if isinstance(user, Attention) and side == 0 else user.shape[-1 - side]
            cores = self.machine.instances(self.machine.leaf)
            blocks_across = min(across / TILE_EDGE, max(math.sqrt(cores), across / _BLOCK))
            return float(node.size * max(1, blocks_across))
        if isinstance(user, Reduce) or _spreads(user):
            return float(self.times[user] * node.size / user.size)
        return self.times[user]

    def _is_cheaper_inline(self, node: Node, times: float) -> bool:
        machine, vector = self.machine, self.machine.vector
        assert isinstance(node, Map)
        # In cycles of the whole machine, for each element.
        computing = function_cycles(node.function, vector.cycles) / vector.lanes / machine.instances(machine.leaf)
        moving = node.dtype.bytes_per_element / machine.peak_bandwidth
        more_loads = sum(not _spreads(operand) for operand in node.operands) - 1
        computing_again = (times - node.size) * (computing + more_loads * moving)
        storing_and_loading = 2 * node.size * moving + _LAUNCH_CYCLES
        return bool(computing_again < storing_and_loading)


def _spreads(node: Node) -> bool:
    """Whether this is a plain broadcast, whose operand a block computes once for all its lanes."""
    plain = isinstance(node, Reindex) and all(len(at.terms) < 2 and at.is_affine for at in node.index)
    return plain and bool(node.size > node.operands[0].size)


def _viewed(node: Node) -> Node:
    """What lies under any views that look nothing up."""
    while isinstance(node, View) and not is_folded(node) and not node.tables:
        node = node.operands[0]
    return node


def _is_spread_over_its_rows(group: Group, reduction: Reduce) -> bool:
    """Whether the group's root is that matrix again, and each of its elements needs only its own row's result."""
    (matrix,) = reduction.operands
    rows, columns = matrix.shape
    if group.anchor or group.root.size != matrix.size or runs(group.root.space) != runs(matrix.space):
        return False
    if group.matrix and group.matrix.sizes != matrix.sizes:
        return False
    extents, seen = {"m": rows, "n": columns}, set[tuple[Node, Position]]()
    whole = Position((rows, columns), (var("m") * (rows > 1), var("n")))

    def offsets(node: Node, position: Position) -> Iterator[Expr | None]:
        """At which the reduction is needed. None stands for one under a mask."""
        if node is reduction:
            yield position.offset(extents) if position.valid.is_const else None
        elif node in group.members and (node, position) not in seen:
            seen.add((node, position))
            if isinstance(node, Reindex):  # A gather's ids are stored.
                yield from offsets(node.operands[0], position.through(node, extents)[0])
            else:
                for operand in node.operands:
                    yield from offsets(operand, whole if isinstance(node, Reduce) else position)

    return set(offsets(group.root, whole)) == {whole.index[0]}
