"""Memory views, access tiles, loads and stores. Lanes outside a view load zero, and store nothing."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshfold.dtypes import DType, boolean
from meshfold.frontends.ktir.elementwise import apply, checked
from meshfold.frontends.ktir.lifter import Handler, Lifter, Memory, Store
from meshfold.frontends.ktir.syntax import Op, Subscript, Use
from meshfold.frontends.ktir.values import (
    ARGUMENT,
    MAX_EXTENT,
    Asking,
    Element,
    Index,
    Tensor,
    dtype_of,
    refuse_missing,
    shape_of,
)
from meshfold.ir import tile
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


def _inside(shape: Sequence[int], corner: Sequence[int] = ()) -> Expr:
    starts = corner or [0] * len(shape)
    return all_of(
        (var(lane(d)) >= start) & (var(lane(d)) < start + size)
        for d, (start, size) in enumerate(zip(starts, shape, strict=True))
    )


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
    declared = [size if given is None else given for size, given in zip(sizes, kind.shape, strict=False)]
    if not len(sizes) == len(strides) == len(kind.shape) or tuple(declared) != sizes:
        raise op.error(f"the sizes {list(sizes)} and strides {list(strides)} do not fit {kind}.")
    shape, dtype = (
        shape_of(replace(kind, shape=sizes) if min(sizes, default=1) > 0 else replace(kind, shape=(0,)), op),
        dtype_of(kind, op),
    )
    start = lifter.index(op.operands[0], may_be_missing=True) - address
    offset = start + linear((lane(d), stride) for d, stride in enumerate(strides))
    extents = lifter.trace.draft.extents | lanes_of(shape)
    known = _without_missing(offset)
    low, high = bounds(known if is_bounded(known, extents) or not known.lookups else offset - start, extents)
    if low < 0 or high >= MAX_EXTENT or min(strides, default=0) < 0:
        raise op.error(f"this view spans elements {low:,} to {high:,} of {name}; 0 to {MAX_EXTENT:,} work.")
    falling = sorted(zip(strides, shape, strict=True), key=lambda pair: -pair[0])
    memory = lifter.trace.memories.setdefault(name, Memory(dtype, tuple(stride for stride, _ in falling)))
    if memory.dtype is not dtype:
        raise op.error(f"{name} is viewed as both {memory.dtype} and {dtype}. Give each type a base of its own.")
    memory.reach, memory.is_gathered = max(memory.reach, high + 1), memory.is_gathered or bool(start.lookups)
    space = op.settings.get("memory_space")
    memory.is_local |= isinstance(space, Parametric) and any(each in space.parameters for each in _LOCAL_SPACES)
    coordinates = TRUE
    if "coordinate_set" in op.settings:
        dynamic = [
            expr(size) for size, given in zip(shape, op.settings["sizes"], strict=True) if not isinstance(given, int)
        ]
        coordinates = membership(op, op.setting("coordinate_set", AffineSet), list(map(var, lanes_of(shape))), dynamic)
    return [View(shape, dtype, (Access(name, (offset,), _inside(shape)),), coordinates)]


def _without_missing(value: Expr) -> Expr:
    return value.substitute({name: 0 for name in value.variables if name.startswith(ARGUMENT)})


def _distributed_view(lifter: Lifter, op: Op) -> list[View]:
    views, dtype, rank = (
        [lifter.get(use, View) for use in op.operands],
        dtype_of(op.types[0], op),
        len(op.types[0].shape),
    )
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
    view, anchor = (
        lifter.get(op.operands[0], View),
        [lifter.affine(op, x, may_be_missing=True) for x in op.settings["anchor"]],
    )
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


def _reached(lifter: Lifter, use: Use) -> tuple[Tile, list[Access]]:
    found = lifter.get(use, Tile)
    return found, [replace(part, valid=part.valid & lifter.reached) for part in found.parts]


def _load(lifter: Lifter, op: Op) -> list[Tensor]:
    if len(op.operands) != 1:
        raise op.error("ktdp.load takes one access tile.")
    (found, parts), site = _reached(lifter, op.operands[0]), lifter.site
    if stored := _just_stored(lifter, found):
        return [checked(op, stored)]
    for part in parts:
        lifter.trace.loads.append((part.tensor, site))
        lifter.trace.memories[part.tensor].is_read = True

    def recipe(index: Index, ask: Asking) -> Element:
        total: Element = ask.made(tile.ConstantOp(0, found.dtype))
        for number, part in enumerate(at(part, index, ask) for part in parts):
            ask.drafting.loads.append((part.tensor, site, ask.site is not site))
            loaded = ask.made(tile.LoadOp(part, found.dtype))
            choices: list[tuple[Element, DType]] = [(part.valid, boolean), (loaded, found.dtype), (total, found.dtype)]
            total = apply(ask, "select", choices, found.dtype) if number else loaded
        return total

    return [checked(op, lifter.tensor(found.shape, found.dtype, recipe))]


def _just_stored(lifter: Lifter, found: Tile) -> Tensor | None:
    """The value that the last store put in this very tile. To use it in place of a load fuses the two computations."""
    if len(found.parts) != 1 or not (store := lifter.latest.get(found.parts[0].tensor)):
        return None
    (offset,), lanes = store.access.index, lanes_of(found.shape)
    is_same = (store.value.shape, store.access.index) == (found.shape, found.parts[0].index)
    is_whole = found.parts[0].valid == TRUE and store.access.valid in (TRUE, lifter.reached)
    is_plain = lanes.keys().isdisjoint((offset - linear((name, offset.coefficient(name)) for name in lanes)).variables)
    return store.value if is_same and is_whole and is_plain and steps_clear(offset, lanes) else None


def steps_clear(offset: Expr, extents: Mapping[str, int]) -> bool:
    """Whether each of some variables steps over all that the smaller ones reach."""
    reach = 1
    for stride, extent in sorted((abs(offset.coefficient(name)), n) for name, n in extents.items() if n > 1):
        if stride < reach:
            return False
        reach += stride * (extent - 1)
    return True


def _store(lifter: Lifter, op: Op) -> list[Tensor]:
    if len(op.operands) != 2:
        raise op.error("ktdp.store takes a tensor and an access tile.")
    value, (found, parts), trace = lifter.get(op.operands[0], Tensor), _reached(lifter, op.operands[1]), lifter.trace
    if (value.shape, value.dtype) != (found.shape, found.dtype):
        raise op.error(f"{value} cannot be stored to a tile of {'x'.join(map(str, (*found.shape, found.dtype)))}.")
    for part in parts:
        earlier = lifter.latest.get(part.tensor)
        if earlier and (earlier.access, earlier.value.shape) == (part, value.shape):
            since = trace.order[earlier.site]
            if not any(name == part.tensor and trace.order[site] > since for name, site in trace.loads):
                trace.stores.remove(earlier)
        lifter.latest[part.tensor] = Store(lifter.site, value, part)
        trace.stores.append(lifter.latest[part.tensor])
    return []


HANDLERS: dict[str, Handler] = {
    "ktdp.construct_memory_view": _memory_view,
    "ktdp.construct_distributed_memory_view": _distributed_view,
    "ktdp.construct_access_tile": _access_tile,
    "ktdp.construct_indirect_access_tile": _indirect_tile,
    "ktdp.load": _load,
    "ktdp.store": _store,
}
