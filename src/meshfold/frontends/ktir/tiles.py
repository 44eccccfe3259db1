"""Access tiles, direct and indirect: which elements of a view each lane stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshfold.dtypes import DType
from meshfold.frontends.ktir.lifter import Handler, Lifter
from meshfold.frontends.ktir.orders import box_point, images, invert
from meshfold.frontends.ktir.syntax import Op, Subscript
from meshfold.frontends.ktir.values import Load, refuse_missing, shape_of, without_missing
from meshfold.frontends.ktir.views import MemoryView, at, least, membership
from meshfold.frontends.positions import lane, lane_extents, lanes
from meshfold.ir.access import Access
from meshfold.ir.expr import FALSE, TRUE, Expr, all_of, expr, lookup, var
from meshfold.ir.verify import MAX_EXTENT
from meshfold.support.mlir_syntax import AffineMap, AffineSet

_SAMPLED, _WIDEST_STEP = 1 << 10, 256
"""A set's spacing is found by trying values: enough for this many points, which are at most that far apart."""


@dataclass(frozen=True)
class Tile:
    shape: tuple[int, ...]
    dtype: DType
    parts: tuple[Access, ...]


def _points(lifter: Lifter, op: Op, prefix: str) -> tuple[tuple[int, ...], list[Expr], Expr]:
    """A tile's shape, the point of its set at each lane, and which lanes are in the set."""
    shape, points = shape_of(op.types[0], op), op.setting(f"{prefix}_set", AffineSet)
    names = tuple(f"point.d{d}" for d in range(len(shape)))
    order = op.setting(f"{prefix}_order", AffineMap, AffineMap(names, (), names))
    if order.symbols or not len(order.dims) == len(order.results) == len(shape):
        raise op.error(f"{prefix}_order must have the {len(shape)} dimensions of {op.types[0]}, and as many results.")
    inside = membership(op, points, list(map(var, names)), [lifter.index(use) for use in op.operands[1:]])
    if sorted(map(str, order.results)) == sorted(order.dims):
        point = []
        for name, dimension in zip(names, order.dims, strict=True):
            side = order.results.index(dimension)
            first, step = _progression(op, inside, name, shape[side])
            point.append(var(lane(side)) * step + first)
    else:
        point = [
            lifter.simplify(each, lane_extents(shape)) for each in _sorted_points(op, prefix, inside, names, shape)
        ]
    return shape, point, inside.substitute(dict(zip(names, point, strict=True)))


def _sorted_points(op: Op, prefix: str, inside: Expr, names: Sequence[str], shape: tuple[int, ...]) -> list[Expr]:
    """The point at each lane, if the lanes take the points in the lexicographic order of their images."""
    ranges = []
    for name in names:
        last = -least(inside.substitute({name: -var(name)}), name)
        first, step = _progression(op, inside, name, max(1, last - least(inside, name) + 1))
        ranges.append(range(first, max(first, min(last, first + MAX_EXTENT)) + 1, step))

    def in_set(point: Sequence[Expr]) -> list[Expr]:
        return [count * each.step + each.start for count, each in zip(point, ranges, strict=True)]

    what, sides = f"{prefix}_order", list(map(len, ranges))
    order = op.setting(what, AffineMap)
    keys = images(op, what, list(map(expr, order(*in_set(box_point(len(names)))))), sides)
    return in_set(invert(op, what, keys, sides, shape).point_at(lanes(shape)))


def _progression(op: Op, inside: Expr, name: str, count: int) -> tuple[int, int]:
    """The first value that a set allows one of its dimensions, and the step to the next."""
    first = least(inside, name)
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


def _check_rank(op: Op, view: MemoryView, indices: int) -> None:
    if indices != len(view.shape):
        raise op.error(f"the view has {len(view.shape)} dimensions, and this tile gives {indices} indices.")


def _tile(
    lifter: Lifter, op: Op, view: MemoryView, shape: tuple[int, ...], index: Sequence[Expr], inside: Expr
) -> Tile:
    extents, parts = lane_extents(shape), []
    for whole in view.parts:
        part = at(replace(whole, valid=whole.valid & view.coordinates), index)
        offset = _without_shift(lifter, op, view, part.tensor, lifter.simplify(part.index[0], extents))
        # A table's indices are not masked, so that one which leaves the tensor is reported.
        is_masked = op.name == "ktdp.construct_access_tile" or len(view.parts) > 1
        tests = [test for test in part.valid.conjuncts() if is_masked or not test.lookups]
        # A tile that only a missing argument moves is taken to stay within its view.
        refuse_missing(op, *(test for test in tests if lifter.simplify(without_missing(test), extents) != TRUE))
        valid = lifter.simplify(without_missing(all_of(tests)) & inside, extents)
        if valid != FALSE:
            parts.append(Access(part.tensor, (offset,), valid))
    if not parts and lifter.reached != FALSE:
        raise op.error("this tile lies wholly outside its view.")
    return Tile(shape, view.dtype, tuple(parts))


def _without_shift(lifter: Lifter, op: Op, view: MemoryView, tensor: str, offset: Expr) -> Expr:
    """What arguments without a value add to an offset goes to the tensor's address. All its tiles must agree on it."""
    memory = lifter.trace.memories[tensor]
    shift = offset - without_missing(offset)
    if not shift.is_affine or memory.shift not in (None, shift) or (shift.variables and len(view.parts) > 1):
        refuse_missing(op, shift, FALSE if memory.shift is None else memory.shift)
    memory.shift = shift
    return offset - shift


def _access_tile(lifter: Lifter, op: Op) -> list[Tile]:
    view = lifter.get(op.operands[0], MemoryView)
    anchor = [lifter.affine(op, each, may_be_missing=True) for each in op.settings["anchor"]]
    if "base_map" in op.settings:
        function = op.setting("base_map", AffineMap)
        anchor = list(map(expr, function(*anchor))) if len(function.dims + function.symbols) == len(anchor) else []
    shape, point, inside = _points(lifter, op, "access_tile")
    if len(anchor) != len(point):
        raise op.error(f"{op.types[0]} has {len(point)} dimensions, and {len(anchor)} indices.")
    _check_rank(op, view, len(point))
    return [_tile(lifter, op, view, shape, [a + b for a, b in zip(anchor, point, strict=True)], inside)]


def _indirect_tile(lifter: Lifter, op: Op) -> list[Tile]:
    view, variables = lifter.get(op.operands[0], MemoryView), op.settings["variables"]
    shape, point, inside = _points(lifter, op, "variables_space")
    if len(variables) != len(point):
        raise op.error(f"{op.types[0]} has {len(point)} dimensions, and {len(variables)} intermediate variables.")
    bound = {use.name: each for use, each in zip(variables, point, strict=True)}
    subscripts = op.settings["subscripts"]
    _check_rank(op, view, len(subscripts))
    index = [_subscript(lifter, op, each, bound, size) for each, size in zip(subscripts, view.shape, strict=True)]
    for part in view.parts:
        lifter.trace.memories[part.tensor].is_gathered = True
    return [_tile(lifter, op, view, shape, index, inside)]


def _subscript(lifter: Lifter, op: Op, subscript: Subscript, bound: Mapping[str, Expr], size: int) -> Expr:
    index = [lifter.affine(op, each, bound) for each in subscript.indices]
    if subscript.table is None:
        return index[0]
    table = lifter.get(subscript.table, MemoryView)
    if table.dtype.is_float or len(table.parts) > 1 or len(index) != len(table.shape):
        raise op.error(f"{subscript.table.name} must be a plain view of integers, with {len(index)} dimensions.")
    entry = at(table.parts[0], index)
    refuse_missing(op, *entry.index)
    memory = lifter.trace.memories[entry.tensor]
    memory.is_read = True
    memory.indexes = min(memory.indexes or size, size)
    lifter.trace.loads.append(Load(entry.tensor, lifter.site))
    return lookup(entry.tensor, entry.index[0])


HANDLERS: dict[str, Handler] = {
    "ktdp.construct_access_tile": _access_tile,
    "ktdp.construct_indirect_access_tile": _indirect_tile,
}
