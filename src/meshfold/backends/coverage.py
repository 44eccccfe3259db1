"""What a kernel's accesses cover: whether they leave any of a tensor's earlier contents, or may reach past it."""

from typing import NamedTuple

from meshfold.backends.names import plain
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, expr
from meshfold.ir.lengths import Size, as_size
from meshfold.ir.module import Module, Role
from meshfold.ir.tile import Kernel
from meshfold.plan.problem import Problem


class Turn(NamedTuple):
    """One launch, and the temporaries whose lives begin and end with it."""

    tensors: list[str]
    """In the order of the kernel's own."""
    made: list[str]
    cleared: list[str]
    """Those of `made` that it does not overwrite."""
    dropped: list[str]


def turns(module: Module) -> list[Turn]:
    lifetimes, made, temporaries = module.lifetimes, module.made, module.having(Role.TEMPORARY)
    unmade = made.keys() - {each.result for each in module.collectives}  # A collective makes its own result.
    found = []
    for number, launch in enumerate(module.launches):
        tensors = [launch.bound[own] for own in launch.kernel.tensors]
        distinct = dict.fromkeys(tensors)
        fresh = [name for name in distinct if name in unmade]
        unmade.difference_update(fresh)
        kept = {launch.bound[own] for own in launch.bound if not is_overwritten(launch.kernel, own)}
        kept |= {launch.bound[own] for own in launch.views}  # A view may be only a part of its tensor.
        cleared = [name for name in fresh if name in kept and not module.variables[name].is_written_whole]
        dropped = [name for name in distinct if name in temporaries and lifetimes[name].last == number]
        found.append(Turn(tensors, fresh, cleared, dropped))
    return found


class Check(NamedTuple):
    """Emitted code makes the `complaint` unless 0 <= `position` < `size`."""

    position: Expr
    size: Size
    complaint: str


def checked_indices(problem: Problem, access: Access) -> list[Check]:
    """The indices that data could send out of their dimensions."""
    return [
        Check(index, size, plain(f"an index into {access.tensor} is outside 0 to {size - 1}"))
        for index, size in problem.transfers.unproved_bounds(access)
        if index.lookups or access.valid.lookups
    ]


def is_overwritten(kernel: Kernel, tensor: str) -> bool:
    """True only if the kernel never reads the tensor, and one store plainly writes all of it."""
    sites = [op for op in kernel.accesses if op.access.data.tensor == tensor]
    is_only_stored = all(isinstance(op, tile.StoreOp) and not op.access.data.combine for op in sites)
    return is_only_stored and any(_covers(kernel, op) for op in sites)


def _covers(kernel: Kernel, store: tile.LoadOp | tile.StoreOp) -> bool:
    """Whether each index counts through its whole dimension, with axes of its own as the digits."""
    access, extents = store.access.data, kernel.extents
    may_stop_early = any(loop.stop.data != expr(extents[loop.axis.data]) for loop in tile.loops_around(store))
    if access.valid != TRUE or may_stop_early:
        return False
    unused = extents | {axis: as_size(length) for axis, length in kernel.lengths.items()}
    for index, size in zip(access.index, kernel.tensors[access.tensor].sizes, strict=True):
        reach = 1
        for axis, stride in sorted(index.terms, key=lambda term: term[1]):
            if not isinstance(axis, str) or axis not in unused or stride != reach:
                return False
            reach *= unused.pop(axis)
        if index.const or reach != size:
            return False
    return True
