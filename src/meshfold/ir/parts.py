"""Runs a Module on one part of its batch after another, so that its temporaries are smaller.

    t = f(x);  y = g(t)      =>      t0 = f(x[:4]);  y[:4] = g(t0);  t1 = f(x[4:]);  y[4:] = g(t1)

Each launch is cut along an axis of its grid. That is sound if every part of the axis touches only its own part of each
tensor that passes between launches, which is proved from the indices. Launches that need no input run once, first.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from itertools import product

from meshfold.dtypes import Tensor
from meshfold.errors import Error, verifying
from meshfold.ir import tile
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, ExprAttr
from meshfold.ir.expr import Expr, expr, var
from meshfold.ir.module import Launch, Module, Role
from meshfold.ir.ranges import simplify
from meshfold.ir.storage import flat_offset
from meshfold.ir.text import text_of
from meshfold.ir.tile import Kernel, Parameter, SignatureAttr
from meshfold.ir.verify import verify_kernel

MAX_PARTS = 256


class Indivisible(Error):
    def __init__(self, count: int, reason: str, remedy: str = "Use 1.") -> None:
        super().__init__(f"parts is {count}, but {reason}. {remedy}")
        self.count, self.reason, self.remedy = count, reason, remedy

    def __reduce__(self) -> tuple[object, ...]:
        return Indivisible, (self.count, self.reason, self.remedy)


def in_parts(module: Module, count: int) -> Module:
    """Raises Error if some launch mixes the parts, or the Module keeps anything from one call to the next."""
    if count > MAX_PARTS:
        raise Error(
            f"parts is {count:,}, and the limit is {MAX_PARTS}, as each part has launches of its own. Use fewer."
        )
    once, repeated, passed = by_need_of_inputs(module)
    smaller = [name for name in module.having(Role.TEMPORARY) if name in passed]
    if obstacle := _obstacle(module, once, passed, smaller, count):
        raise Indivisible(count, f"{module.name} {obstacle}")

    launches, cut = list(once), cache(_kernels_in_parts)
    for part, launch in product(range(count), repeated):
        if launch.views or launch.variants:
            raise _has_no_axis(launch, count)
        kernels = cut(launch.kernel, count, _own_names(launch, passed), _own_names(launch, smaller))
        if not kernels:
            raise _has_no_axis(launch, count)
        bound = {key: f"{name}_{part}" if name in smaller else name for key, name in launch.bound.items()}
        launches.append(replace(launch, kernel=kernels[part], bound=bound))

    variables = {name: variable for name, variable in module.variables.items() if name not in smaller}
    for name, part in product(smaller, range(count)):
        whole = module.variables[name]
        variables[f"{name}_{part}"] = replace(whole, tensor=_part_of(whole.tensor, count))
    return replace(module, variables=variables, launches=launches)


def _own_names(launch: Launch, variables: Collection[str]) -> frozenset[str]:
    """What its kernel calls them."""
    return frozenset(own for own, name in launch.bound.items() if name in variables)


def _has_no_axis(launch: Launch, count: int) -> Indivisible:
    axes = " ".join(f"{axis}={launch.kernel.extents[axis]}" for axis in launch.kernel.grid)
    subject = launch.labels[0] if launch.labels else launch.kernel.title.data
    return Indivisible(
        count,
        f"{subject} has no axis ({axes}) that falls into {count} parts, each with its own stretch of every tensor",
        "Use 1, or a count that divides a batch that comes first and is not mixed.",
    )


def _obstacle(module: Module, once: list[Launch], passed: set[str], smaller: list[str], count: int) -> str:
    if module.is_hosted or module.dims or module.entries:
        return "has host code, run-time lengths or several entry points"
    if module.collectives:
        return "has collectives between its launches"
    if kept := [name for name in module.written if name not in module.made]:
        return f"writes {module.variables[kept[0]].source_name or kept[0]}, which outlives a call"
    for tensor in map(module.tensors.__getitem__, smaller):
        if not _divides(tensor, count):
            return f"passes a tensor of {tensor} between launches, whose first size {count} does not divide"
    shared = passed.intersection([*module.examples, *(name for launch in once for name in launch.bound.values())])
    if shared or any(f"{name}_{part}" in module.variables for name in smaller for part in range(count)):
        return "needs some of its temporaries whole"
    return ""


def by_need_of_inputs(module: Module) -> tuple[list[Launch], list[Launch], set[str]]:
    """The launches that need none, those that do, and what those write."""
    once, repeated = [], []
    passed: set[str] = set()
    inputs = module.having(Role.INPUT).keys()
    for launch in module.launches:
        if (passed | inputs).isdisjoint(launch.bound.values()):
            once.append(launch)
        else:
            repeated.append(launch)
            passed |= launch.written
    return once, repeated, passed


def _lead(tensor: Tensor) -> int:
    """The dimension that is cut: the first that has several elements."""
    return next((d for d, size in enumerate(tensor.shape) if size > 1), 0)


def _divides(tensor: Tensor, count: int) -> bool:
    return bool(tensor.shape) and tensor.shape[_lead(tensor)] % count == 0


def _part_of(tensor: Tensor, count: int) -> Tensor:
    lead = _lead(tensor)
    return Tensor((*tensor.shape[:lead], tensor.shape[lead] // count, *tensor.shape[lead + 1 :]), tensor.dtype)


def _kernels_in_parts(kernel: Kernel, count: int, passed: frozenset[str], smaller: frozenset[str]) -> list[Kernel]:
    """One for each part, and the very same one for parts that do the same. Empty if no axis will do."""
    axis = next((axis for axis in kernel.grid if _keeps_parts_apart(kernel, axis, count, passed)), None)
    divides = all(_divides(kernel.tensors[name], count) for name in smaller)
    if not axis or not divides or not passed.isdisjoint(kernel.tables):
        return []
    tensors = {name: _part_of(tensor, count) if name in smaller else tensor for name, tensor in kernel.tensors.items()}
    signature, step = kernel.signature.data, kernel.extents[axis] // count
    signature = replace(
        signature,
        tensors=tuple(Parameter.of(name, tensor) for name, tensor in tensors.items()),
        axes=tuple(each._replace(extent=step) if each.name == axis else each for each in signature.axes),
    )
    kernels, known = [], dict[str, Kernel]()
    for part in range(count):
        shifted = kernel.clone()
        shifted.signature = SignatureAttr(signature)
        _shift(shifted, axis, part * step, smaller)
        with verifying("cutting the batch into parts"):
            verify_kernel(shifted)
        kernels.append(known.setdefault(text_of(shifted), shifted))
    return kernels


def _keeps_parts_apart(kernel: Kernel, axis: str, count: int, passed: Collection[str]) -> bool:
    """Whether a step of one part along the axis is a step of one part in each of these tensors, and no more.

    Accesses stay within their tensors, so the first part then touches only the first part of each.
    """
    step, rest = divmod(kernel.extents[axis], count)
    if rest or step % (kernel.axes[axis].block or 1):
        return False
    extents = kernel.extents | {axis: step}
    for access in (op.access.data for op in kernel.accesses if op.access.data.tensor in passed):
        shape = kernel.tensors[access.tensor].shape
        flat = flat_offset(access.index, shape)
        offset, valid = simplify(flat, extents), simplify(access.valid, extents)
        for part in range(1, count):
            moved = {axis: var(axis) + part * step}
            distance = simplify(flat.substitute(moved), extents) - offset
            is_same = simplify(access.valid.substitute(moved), extents) == valid
            if not is_same or offset.lookups or distance * count != expr(part * math.prod(shape)):
                return False
    return True


def _shift(kernel: Kernel, axis: str, start: int, smaller: Collection[str]) -> None:
    """Moves a kernel to the part that begins at `start`. Each part has the `smaller` tensors to itself."""
    extents = kernel.extents

    def shifted(value: Expr) -> Expr:
        moved = value.substitute({axis: var(axis) + start})
        # What stays the same keeps its form, so that parts which do the same are one kernel.
        return value if simplify(moved, extents) == simplify(value, extents) else moved

    def shifted_access(access: Access) -> Access:
        return access if access.tensor in smaller else access.with_expressions(shifted)

    tile.replace_held(kernel, ExprAttr, shifted)
    tile.replace_held(kernel, AccessAttr, shifted_access)
