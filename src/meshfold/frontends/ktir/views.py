"""Memory views and access tiles: which elements of which tensors each lane stands for."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshfold.dtypes import DType
from meshfold.frontends.ktir.lifter import Handler, Lifter, Memory
from meshfold.frontends.ktir.syntax import Op, Subscript
from meshfold.frontends.ktir.values import (
    ARGUMENT,
    MAX_EXTENT,
    Asking,
    dtype_of,
    refuse_missing,
    shape_of,
)
from meshfold.ir.access import Access
from meshfold.ir.expr import FALSE, TRUE, Expr, all_of, expr, linear, lookup, var
from meshfold.ir.ranges import bounds, is_bounded
from meshfold.mlir_syntax import AffineMap, AffineSet, Parametric

_LOCAL_SPACES = ("ct_local", "LX")
_WIDEST_STEP = 256
_SAMPLED = 1 << 10


def lane(dimension: int) -> str:
    """The variable for a position along one dimension of a view or of a tile."""
    return f"lane.d{dimension}"


def lanes_of(shape: Sequence[int]) -> dict[str, int]:
    return {lane(d): size for d, size in enumerate(shape)}


def at(access: Access, index: Sequence[Expr], ask: Asking | None = None) -> Access:
    def placed(value: Expr) -> Expr:
        own = ask.own(value) if ask else value
        moved = own.substitute({lane(d): each for d, each in enumerate(index)})
        return ask.simplify(moved) if ask else moved

    return replace(access, index=(placed(access.index[0]),), valid=placed(access.valid))


@dataclass(frozen=True)
class View:
    shape: tuple[int, ...]
    dtype: DType
    parts: tuple[Access, ...]
    """Of flat tensors, in terms of the view's lanes. No two are valid at one lane."""
    coordinates: Expr = TRUE
    """Which lanes of a distributed view it would be a part of."""


@dataclass(frozen=True)
class Tile:
    shape: tuple[int, ...]
    dtype: DType
    parts: tuple[Access, ...]


def _inside(shape: Sequence[int]) -> Expr:
    return all_of((var(name) >= 0) & (var(name) < size) for name, size in lanes_of(shape).items())


def membership(op: Op, points: AffineSet, coordinates: Sequence[Expr], symbols: Sequence[Expr]) -> Expr:
    function = points.constraints
    if len(function.dims) != len(coordinates) or len(function.symbols) > len(symbols):
        raise op.error(
            f"a set of {op.name} has {len(function.dims)} dimensions and {len(function.symbols)} symbols, "
            f"but there are {len(coordinates)} and {len(symbols)} here."
        )
    values = map(expr, function(*coordinates, *symbols[: len(function.symbols)]))
    return all_of(x.equals(0) if equal else x >= 0 for x, equal in zip(values, points.equalities, strict=True))


def _least(condition: Expr, name: str) -> int:
    """The first value of a variable that the condition's plain bounds allow."""
    found = []
    for part in condition.conjuncts():
        if (call := part.call) and call.args[0].is_affine and call.args[0].variables == {name}:
            factor, constant = call.args[0].coefficient(name), call.args[0].const
            if call.op == "zero" or (call.op == "neg" and factor < 0):
                found.append(-constant // factor if call.op == "zero" else constant // -factor + 1)
    return max(found, default=0)


def _memory_view(lifter: Lifter, op: Op) -> list[View]:
    kind, (name, address) = op.types[0], lifter.trace.bases[op]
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
        coordinates = membership(op, op.setting("coordinate_set", AffineSet), list(map(var, lanes_of(shape))), dynamic)
    return [View(shape, dtype, (Access(name, (offset,), _inside(shape)),), coordinates)]


def _placed(lifter: Lifter, op: Op, memory: Memory, start: Expr, within: Expr, shape: tuple[int, ...]) -> Expr:
    """A view's offsets in its tensor, which grows to hold them."""
    extents, space = lifter.trace.draft.extents | lanes_of(shape), op.settings.get("memory_space")
    known = _without_missing(start + within)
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
        start, high = start + lifter.program * memory.strides[0], high + (lifter.programs - 1) * memory.strides[0]
    memory.reach = max(memory.reach, high + 1)
    return start + within


def _without_missing(value: Expr) -> Expr:
    return value.substitute({name: 0 for name in value.variables if name.startswith(ARGUMENT)})


def _distributed_view(lifter: Lifter, op: Op) -> list[View]:
    views = [lifter.get(use, View) for use in op.operands]
    dtype, rank = dtype_of(op.types[0], op), len(op.types[0].shape)
    if not views or any(view.dtype is not dtype or len(view.shape) != rank or len(view.parts) > 1 for view in views):
        raise op.error(f"the parts of {op.types[0]} must be plain views of its rank and element type.")
    corners = [[_least(view.coordinates, lane(d)) for d in range(rank)] for view in views]
    ends = [np.add(corner, view.shape).tolist() for corner, view in zip(corners, views, strict=True)]
    for (corner, end), (other_corner, other_end) in itertools.combinations(zip(corners, ends, strict=True), 2):
        if all(max(a, b) < min(c, d) for a, b, c, d in zip(corner, other_corner, end, other_end, strict=True)):
            raise op.error(f"the parts that start at {corner} and at {other_corner} overlap.")
    shape = tuple(size or max(end[d] for end in ends) for d, size in enumerate(op.types[0].shape))
    parts, covered = [], 0
    for view, corner, end in zip(views, corners, ends, strict=True):
        own = view.coordinates.substitute({lane(d): var(lane(d)) + start for d, start in enumerate(corner)})
        is_box = lifter.simplify(own, lanes_of(view.shape)) == TRUE
        part = at(view.parts[0], [var(lane(d)) - start for d, start in enumerate(corner)])
        parts.append(part if is_box else replace(part, valid=part.valid & view.coordinates))
        covered += math.prod(view.shape) * (is_box and min(corner, default=0) >= 0 and all(np.less_equal(end, shape)))
    if covered == math.prod(shape) and len({(part.tensor, part.index) for part in parts}) == 1:
        parts = [replace(parts[0], valid=_inside(shape))]
    return [View(shape, dtype, tuple(parts))]


def _points(lifter: Lifter, op: Op, prefix: str) -> tuple[tuple[int, ...], list[Expr], Expr]:
    """A tile's shape, the point of its set at each lane, and which lanes are in the set."""
    shape, points = shape_of(op.types[0], op), op.setting(f"{prefix}_set", AffineSet)
    names = tuple(f"point.d{d}" for d in range(len(shape)))
    order = op.setting(f"{prefix}_order", AffineMap, AffineMap(names, (), names))
    if order.symbols or len(order.dims) != len(shape) or sorted(map(str, order.results)) != sorted(order.dims):
        raise op.error(f"{prefix}_order must be a permutation of the {len(shape)} dimensions of {op.types[0]}.")
    inside = membership(op, points, list(map(var, names)), [lifter.index(use) for use in op.operands[1:]])
    point = []
    for name, dimension in zip(names, order.dims, strict=True):
        side = order.results.index(dimension)
        first, step = _progression(op, inside, name, shape[side])
        point.append(var(lane(side)) * step + first)
    return shape, point, inside.substitute(dict(zip(names, point, strict=True)))


def _progression(op: Op, inside: Expr, name: str, count: int) -> tuple[int, int]:
    """The first value that a set allows one of its dimensions, and the step to the next."""
    first = _least(inside, name)
    tests = [
        part
        for part in inside.conjuncts()
        if part.variables == {name} and not (part.call and part.call.args[0].is_affine)
    ]
    if not tests or abs(first) > MAX_EXTENT:
        return first, 1
    tried = np.arange(first, first + min(count, _SAMPLED) * _WIDEST_STEP)
    allowed = tried[all_of(tests).evaluate({name: tried.astype(object)}) != 0][:count]
    steps = set(np.diff(allowed).tolist())
    if len(allowed) == 0 or len(steps) > 1:
        raise op.error(f"along each dimension, the points of {op.name}'s set must be evenly spaced.")
    return int(allowed[0]), max(steps, default=1)


def _tile(lifter: Lifter, op: Op, view: View, shape: tuple[int, ...], index: Sequence[Expr], inside: Expr) -> Tile:
    if len(index) != len(view.shape):
        raise op.error(f"the view has {len(view.shape)} dimensions, and this tile gives {len(index)} indices.")
    parts = []
    for whole in view.parts:
        part = at(replace(whole, valid=whole.valid & view.coordinates), index)
        offset, memory = lifter.simplify(part.index[0], lanes_of(shape)), lifter.trace.memories[part.tensor]
        shift = offset - _without_missing(offset)
        if not shift.is_affine or memory.shift not in (None, shift) or (shift.variables and len(view.parts) > 1):
            refuse_missing(op, shift, memory.shift or FALSE)
        memory.shift = shift
        # A table's indices are not masked, so that one which leaves the tensor is reported.
        is_masked = op.name == "ktdp.construct_access_tile" or len(view.parts) > 1
        tests = [test for test in part.valid.conjuncts() if is_masked or not test.lookups]
        # A tile that only a missing argument moves is taken to stay within its view.
        refuse_missing(
            op, *(test for test in tests if lifter.simplify(_without_missing(test), lanes_of(shape)) != TRUE)
        )
        valid = lifter.simplify(_without_missing(all_of(tests)) & inside, lanes_of(shape))
        if valid != FALSE:
            parts.append(Access(part.tensor, (offset - shift,), valid))
    if not parts and lifter.reached != FALSE:
        raise op.error("this tile lies wholly outside its view.")
    return Tile(shape, view.dtype, tuple(parts))


def _access_tile(lifter: Lifter, op: Op) -> list[Tile]:
    view = lifter.get(op.operands[0], View)
    anchor = [lifter.affine(op, each, may_be_missing=True) for each in op.settings["anchor"]]
    if "base_map" in op.settings:
        function = op.setting("base_map", AffineMap)
        anchor = list(map(expr, function(*anchor))) if len(function.dims + function.symbols) == len(anchor) else []
    shape, point, inside = _points(lifter, op, "access_tile")
    if len(anchor) != len(point):
        raise op.error(f"{op.types[0]} has {len(point)} dimensions, and {len(anchor)} indices.")
    return [_tile(lifter, op, view, shape, [a + b for a, b in zip(anchor, point, strict=True)], inside)]


def _indirect_tile(lifter: Lifter, op: Op) -> list[Tile]:
    view, variables = lifter.get(op.operands[0], View), op.settings["variables"]
    shape, point, inside = _points(lifter, op, "variables_space")
    if len(variables) != len(point):
        raise op.error(f"{op.types[0]} has {len(point)} dimensions, and {len(variables)} intermediate variables.")
    bound = {use.name: each for use, each in zip(variables, point, strict=True)}
    subscripts = zip(op.settings["subscripts"], (*view.shape, *[1] * len(op.settings["subscripts"])), strict=False)
    index = [_subscript(lifter, op, subscript, bound, size) for subscript, size in subscripts]
    for part in view.parts:
        lifter.trace.memories[part.tensor].is_gathered = True
    return [_tile(lifter, op, view, shape, index, inside)]


def _subscript(lifter: Lifter, op: Op, subscript: Subscript, bound: Mapping[str, Expr], size: int) -> Expr:
    index = [lifter.affine(op, each, bound) for each in subscript.indices]
    if subscript.table is None:
        return index[0]
    table = lifter.get(subscript.table, View)
    if table.dtype.is_float or len(table.parts) > 1 or len(index) != len(table.shape):
        raise op.error(f"{subscript.table.name} must be a plain view of integers, with {len(index)} dimensions.")
    entry = at(table.parts[0], index)
    refuse_missing(op, *entry.index)
    memory = lifter.trace.memories[entry.tensor]
    memory.is_read, memory.indexes = True, min(memory.indexes or size, size)
    lifter.trace.loads.append((entry.tensor, lifter.site))
    return lookup(entry.tensor, entry.index[0])


HANDLERS: dict[str, Handler] = {
    "ktdp.construct_memory_view": _memory_view,
    "ktdp.construct_distributed_memory_view": _distributed_view,
    "ktdp.construct_access_tile": _access_tile,
    "ktdp.construct_indirect_access_tile": _indirect_tile,
}
