"""Decides which values stay in registers, inside the group that uses them, and which need a buffer.

A group may come out too large for the registers. `assign-registers` then splits it.
"""

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from meshfold.ir import tile
from meshfold.ir.layout import Layouts
from meshfold.ir.tile import Kernel, axes_of
from meshfold.lowering.start_products import starts_in_registers
from meshfold.plan.problem import Problem

_DEEPEST = 64
"""A longer chain of operations goes through a buffer, at under 2% of its cost, as what reads a tree recurses."""
_SHARE_OF_BUFFERS = 4
"""All the temporaries that a group reads are alive at once, so it may read one in so many of a core's buffers."""


def is_generated(value: SSAValue) -> bool:
    """Whether a value is made afresh in each group that uses it."""
    return isinstance(value.owner, tile.ConstantOp | tile.IndexOp)


@dataclass
class _Tree:
    """An operation, with all that is computed in registers for it."""

    temporaries: set[SSAValue]
    """Those that it reads."""
    contracts: bool
    """Whether it has a dot or a reduction. A group holds at most one."""
    depth: int = 0


def values_in_registers(kernel: Kernel, problem: Problem, layouts: Layouts) -> set[SSAValue]:
    inner: set[SSAValue] = set()
    trees: dict[Operation, _Tree] = {}
    most_temporaries = problem.machine.memory(problem.machine.leaf).max_buffers // _SHARE_OF_BUFFERS
    places = {op: place for place, op in enumerate(tile.walk(kernel))}
    for op in places:
        temporaries = {value for value in op.operands if _takes_a_buffer(value, problem)}
        trees[op] = tree = _Tree(temporaries, contracts=isinstance(op, tile.DotOp | tile.ReduceOp))
        if starts_in_registers(op):
            inner.add(op.operands[2])
        if not isinstance(op, tile.MapOp | tile.StoreOp) or _wants_buffers(op, problem):
            continue
        wanted = layouts[op.result] if isinstance(op, tile.MapOp) else op.access.data.layout
        sources = [source for source in _movable_into(op) if layouts[source.result] == wanted]
        while sources and len(_read_with(sources, tree, trees)) > most_temporaries:
            # Computing the earliest where it stands frees its temporaries for the others.
            sources.remove(min(sources, key=places.__getitem__))
        for source in sources:
            branch = trees[source]
            if (branch.contracts and tree.contracts) or branch.depth == _DEEPEST:
                continue
            inner.add(source.result)
            tree.temporaries = _read_with([source], tree, trees)
            tree.contracts |= branch.contracts
            tree.depth = max(tree.depth, branch.depth + 1)
    return inner


def _read_with(sources: list[tile.ValueOp], tree: _Tree, trees: dict[Operation, _Tree]) -> set[SSAValue]:
    """The temporaries that a tree reads once it computes `sources` itself."""
    own = tree.temporaries.difference(source.result for source in sources)
    return own.union(*(trees[source].temporaries for source in sources))


def _takes_a_buffer(value: SSAValue, problem: Problem) -> bool:
    """Of its own, if it leaves the registers. A load has its queue anyway, unless it must be copied out of a pool."""
    return problem.pools_loads if isinstance(value.owner, tile.LoadOp) else not is_generated(value)


def _wants_buffers(op: Operation, problem: Problem) -> bool:
    on_matrix = isinstance(op, tile.MapOp) and problem.units.is_on_matrix(op.function.data)
    return on_matrix and not any(map(is_generated, op.operands))


def _movable_into(user: Operation) -> list[tile.ValueOp]:
    owners = (value.owner for value in user.operands)
    return [op for op in owners if isinstance(op, tile.MapOp | tile.ReduceOp | tile.DotOp) and _can_move(op, user)]


def _can_move(source: tile.ValueOp, user: Operation) -> bool:
    adds_in_memory = isinstance(source, tile.DotOp) and source.addend and not starts_in_registers(source)
    if not source.result.has_one_use() or adds_in_memory:
        return False
    following = source.next_op
    while following is not user:
        if following is None or following.regions:
            return False
        following = following.next_op
    return not user.results or axes_of(source.result) == axes_of(*user.results)
