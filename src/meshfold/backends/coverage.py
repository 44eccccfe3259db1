"""What a kernel's accesses cover: whether they leave any of a tensor's earlier contents, or may reach past it."""

from typing import NamedTuple

from meshfold.backends.names import plain
from meshfold.backends.request import Request, Wiring
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, expr
from meshfold.ir.tile import Kernel
from meshfold.plan.native import unproved_bounds
from meshfold.plan.problem import Problem


class Turn(NamedTuple):
    """One launch, and the temporaries whose lives begin and end with it."""

    tensors: list[str]
    """In the order of the kernel's own."""
    made: list[str]
    cleared: list[str]
    """Those of `made` that it does not overwrite."""
    dropped: list[str]


def turns(request: Request, wiring: Wiring) -> list[Turn]:
    last = {key: number for number, bound in enumerate(wiring.launches) for key in bound.values()}
    returned, unmade, found = {view.name for view in wiring.results}, set(wiring.temporaries), []
    for number, (item, bound) in enumerate(zip(request.items, wiring.launches, strict=True)):
        kernel = item.problem.kernel
        tensors = [bound[own] for own in kernel.tensors]
        own = [key for key in dict.fromkeys(tensors) if key in wiring.temporaries]
        made = [key for key in own if key in unmade]
        cleared = [key for key in made if any(bound[n] == key and not is_overwritten(kernel, n) for n in bound)]
        found.append(Turn(tensors, made, cleared, [key for key in own if last[key] == number and key not in returned]))
        unmade.difference_update(made)
    return found


class Check(NamedTuple):
    position: Expr
    size: int
    complaint: str


def checked_indices(problem: Problem, access: Access) -> list[Check]:
    """The indices that data could send out of their dimensions."""
    return [
        Check(index, size, plain(f"an index into {access.tensor} is outside 0 to {size - 1}"))
        for index, size in unproved_bounds(problem, access)
        if index.lookups or access.valid.lookups
    ]


def is_overwritten(kernel: Kernel, tensor: str) -> bool:
    """True only if the kernel never reads the tensor, and one store plainly writes all of it."""
    sites = [op for op in kernel.accesses if op.access.data.tensor == tensor]
    return all(isinstance(op, tile.StoreOp) and not op.access.data.combine for op in sites) and any(
        _covers(kernel, op) for op in sites
    )


def _covers(kernel: Kernel, store: tile.LoadOp | tile.StoreOp) -> bool:
    access, extents = store.access.data, kernel.extents
    if access.valid != TRUE or any(
        loop.stop.data != expr(extents[loop.axis.data]) for loop in tile.loops_around(store)
    ):
        return False
    unused = dict(extents)
    for index, size in zip(access.index, kernel.tensors[access.tensor].shape, strict=True):
        reach = 1
        for axis, stride in sorted(index.terms, key=lambda term: term[1]):
            if not isinstance(axis, str) or axis not in unused or stride != reach:
                return False
            reach *= unused.pop(axis)
        if index.const or reach != size:
            return False
    return True
