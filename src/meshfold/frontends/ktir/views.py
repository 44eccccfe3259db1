"""Memory views, plain and distributed: which elements of which tensors each lane stands for."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshfold.dtypes import DType
from meshfold.frontends.ktir.lifter import Handler, Lifter, Memory
from meshfold.frontends.ktir.syntax import Op
from meshfold.frontends.ktir.values import Asking, dtype_of, shape_of, without_missing
from meshfold.frontends.positions import lane, lane_extents, lanes
from meshfold.ir.access import Access
from meshfold.ir.expr import TRUE, Expr, all_of, expr, linear, var
from meshfold.ir.ranges import bounds, is_bounded
from meshfold.ir.verify import MAX_EXTENT
from meshfold.support.mlir_syntax import AffineSet, Parametric

_LOCAL_SPACES = ("ct_local", "LX")


def at(access: Access, index: Sequence[Expr], ask: Asking | None = None) -> Access:
    """With `index` in place of its lanes, and as the program that is asked about sees it."""

    def placed(value: Expr) -> Expr:
        own = ask.own(value) if ask else value
        moved = own.substitute({lane(d): each for d, each in enumerate(index)})
        return ask.simplify(moved) if ask else moved

    return replace(access, index=(placed(access.index[0]),), valid=placed(access.valid))


@dataclass(frozen=True)
class MemoryView:
    shape: tuple[int, ...]
    dtype: DType
    parts: tuple[Access, ...]
    """Of flat tensors, in terms of the view's lanes. No two are valid at one lane."""
    coordinates: Expr = TRUE
    """Which lanes of a distributed view it would be a part of."""


def _inside(shape: Sequence[int]) -> Expr:
    return all_of((var(name) >= 0) & (var(name) < size) for name, size in lane_extents(shape).items())


def membership(op: Op, points: AffineSet, coordinates: Sequence[Expr], symbols: Sequence[Expr]) -> Expr:
    function = points.constraints
    if len(function.dims) != len(coordinates) or len(function.symbols) > len(symbols):
        raise op.error(
            f"a set of {op.name} has {len(function.dims)} dimensions and {len(function.symbols)} symbols, "
            f"but there are {len(coordinates)} and {len(symbols)} here."
        )
    values = map(expr, function(*coordinates, *symbols[: len(function.symbols)]))
    return all_of(x.equals(0) if equal else x >= 0 for x, equal in zip(values, points.equalities, strict=True))


def least(condition: Expr, name: str) -> int:
    """The first value of a variable that the condition's plain bounds allow."""
    found = []
    for part in condition.conjuncts():
        call = part.call
        if not call or not call.args[0].is_affine or call.args[0].variables != {name}:
            continue
        factor, constant = call.args[0].coefficient(name), call.args[0].const
        if call.op == "zero":
            found.append(-constant // factor)
        elif call.op == "neg" and factor < 0:
            found.append(constant // -factor + 1)
    return max(found, default=0)


def _memory_view(lifter: Lifter, op: Op) -> list[MemoryView]:
    kind = op.types[0]
    name, address = lifter.trace.bases[op]
    sizes, strides = (lifter.numbers(op, op.settings[key], key) for key in ("sizes", "strides"))
    declared = tuple(size if given is None else given for size, given in zip(sizes, kind.shape, strict=False))
    if not len(sizes) == len(strides) == len(kind.shape) or declared != sizes or min((*sizes, *strides, 0)) < 0:
        raise op.error(f"the sizes {list(sizes)} and strides {list(strides)} do not fit {kind}.")
    shape, dtype = shape_of(replace(kind, shape=sizes), op), dtype_of(kind, op)
    memory = lifter.trace.memories.setdefault(name, Memory(dtype, sorted(filter(None, strides), reverse=True)))
    if memory.dtype is not dtype:
        raise op.error(f"{name} is viewed as both {memory.dtype} and {dtype}. Give each type a base of its own.")
    start = lifter.index(op.operands[0], may_be_missing=True) - address
    offset = _placed(lifter, op, memory, start, linear((lane(d), stride) for d, stride in enumerate(strides)), shape)
    coordinates = TRUE
    if "coordinate_set" in op.settings:
        dynamic = [
            expr(size) for size, given in zip(shape, op.settings["sizes"], strict=True) if type(given) is not int
        ]
        coordinates = membership(op, op.setting("coordinate_set", AffineSet), lanes(shape), dynamic)
    return [MemoryView(shape, dtype, (Access(name, (offset,), _inside(shape)),), coordinates)]


def _placed(lifter: Lifter, op: Op, memory: Memory, start: Expr, within: Expr, shape: tuple[int, ...]) -> Expr:
    """A view's offsets in its tensor, which grows to hold them."""
    extents, space = lifter.trace.draft.extents | lane_extents(shape), op.settings.get("memory_space")
    known = without_missing(start + within)
    low, high = bounds(within if start.lookups and not is_bounded(known, extents) else known, extents)
    if low < 0 or high >= MAX_EXTENT:
        raise op.error(f"this view spans elements {low:,} to {high:,} of its tensor; 0 to {MAX_EXTENT:,} work.")
    memory.is_gathered |= bool(start.lookups)
    words = space.parameters if isinstance(space, Parametric) else ()
    memory.is_local |= any(word in _LOCAL_SPACES for word in words)
    if memory.is_local and len(words) == 1 and lifter.programs > 1:
        # With no core named, each program has a copy of its own. They lie one after another.
        if not memory.reach:
            memory.reach = high + 1
            memory.strides.insert(0, memory.tensor.size)
        if high >= memory.strides[0]:
            raise op.error("this view of a program's scratchpad reaches past the first on its base. Put it first.")
        start += lifter.program * memory.strides[0]
        high += (lifter.programs - 1) * memory.strides[0]
    memory.reach = max(memory.reach, high + 1)
    return start + within


def _distributed_view(lifter: Lifter, op: Op) -> list[MemoryView]:
    views = [lifter.get(use, MemoryView) for use in op.operands]
    dtype, rank = dtype_of(op.types[0], op), len(op.types[0].shape)
    if not views or any(view.dtype is not dtype or len(view.shape) != rank or len(view.parts) > 1 for view in views):
        raise op.error(f"the parts of {op.types[0]} must be plain views of its rank and element type.")
    corners = [[least(view.coordinates, lane(d)) for d in range(rank)] for view in views]
    ends = [np.add(corner, view.shape).tolist() for corner, view in zip(corners, views, strict=True)]
    for (corner, end), (other_corner, other_end) in itertools.combinations(zip(corners, ends, strict=True), 2):
        if all(max(a, b) < min(c, d) for a, b, c, d in zip(corner, other_corner, end, other_end, strict=True)):
            raise op.error(f"the parts that start at {corner} and at {other_corner} overlap.")
    shape = tuple(size or max(end[d] for end in ends) for d, size in enumerate(op.types[0].shape))
    parts, covered = [], 0
    for view, corner, end in zip(views, corners, ends, strict=True):
        own = view.coordinates.substitute({lane(d): var(lane(d)) + start for d, start in enumerate(corner)})
        is_box = lifter.simplify(own, lane_extents(view.shape)) == TRUE
        part = at(view.parts[0], [var(lane(d)) - start for d, start in enumerate(corner)])
        parts.append(part if is_box else replace(part, valid=part.valid & view.coordinates))
        if is_box and min(corner, default=0) >= 0 and all(np.less_equal(end, shape)):
            covered += math.prod(view.shape)
    # Parts that fill the view, and lie in one tensor just as they do in the view, are one part.
    if covered == math.prod(shape) and len({(part.tensor, part.index) for part in parts}) == 1:
        parts = [replace(parts[0], valid=_inside(shape))]
    return [MemoryView(shape, dtype, tuple(parts))]


HANDLERS: dict[str, Handler] = {
    "ktdp.construct_memory_view": _memory_view,
    "ktdp.construct_distributed_memory_view": _distributed_view,
}
