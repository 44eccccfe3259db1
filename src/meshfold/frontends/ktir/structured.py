"""The operations of `linalg` that compute. Like `linalg.generic`, each is a nest of parallel and reduced loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from meshfold.dtypes import DType, boolean, f32
from meshfold.frontends.arith import ON_UNSIGNED
from meshfold.frontends.ktir.combiners import Combiner, combining
from meshfold.frontends.ktir.elementwise import NAMED, apply, checked, mapped, select
from meshfold.frontends.ktir.lifter import Handler, Lifter
from meshfold.frontends.ktir.orders import box_point, images, invert
from meshfold.frontends.ktir.shapes import element_of_region, inputs_and_output, position
from meshfold.frontends.ktir.syntax import Op
from meshfold.frontends.ktir.values import Asking, Element, Index, Tensor
from meshfold.ir import tile
from meshfold.ir.expr import FALSE, TRUE, Expr, all_of, expr, var
from meshfold.ir.functions import COMBINES, identity
from meshfold.ir.ranges import bounds
from meshfold.ir.simplify import arguments, constant_of
from meshfold.support.mlir_syntax import AffineMap, Parametric

_PRODUCTS = {
    "linalg.dot": "k k ",
    "linalg.matvec": "mk k m",
    "linalg.vecmat": "k kn n",
    "linalg.matmul": "mk kn mn",
    "linalg.matmul_transpose_a": "km kn mn",
    "linalg.matmul_transpose_b": "mk nk mn",
    "linalg.batch_matmul": "bmk bkn bmn",
    "linalg.contract": "",
}
"""The dimensions of each one's two factors and its result, unless it has maps of its own."""
Term = Callable[[Sequence[Tensor], Index, Asking], Tensor]
"""Takes each operand's element at a point of the nest, and that point."""


def reduced(ask: Asking, function: str, term: SSAValue, over: Sequence[str], dtype: DType) -> SSAValue:
    """`term` combined along some axes. Narrow floats are summed in f32, and rounded once."""
    if not over:
        return term
    op = term.owner
    wide = f32 if dtype.is_float and function in ("add", "mul") else dtype
    if function == "add" and arguments(term, "mul"):
        lhs, rhs = map(_before_widening, arguments(term, "mul"))
        if all(tile.axes_of(side).issuperset(over) for side in (lhs, rhs)) and tile.axes_of(lhs) != tile.axes_of(rhs):
            return ask.made(tile.DotOp(lhs, rhs, over, dtype))
    if function == "add" and isinstance(op, tile.DotOp) and all(tile.axes_of(x).issuperset(over) for x in op.operands):
        total = ask.made(tile.DotOp(op.lhs, op.rhs, {*op.over.data, *over}, wide))
    else:
        total = ask.made(tile.ReduceOp(function, term, over, wide))
    return total if wide is dtype else ask.made(tile.MapOp("copy", [total], dtype))


def _before_widening(value: SSAValue) -> SSAValue:
    for source in arguments(value, "copy"):
        narrow, wide = tile.dtype_of(source), tile.dtype_of(value)
        if narrow.is_float == wide.is_float and narrow.bits < wide.bits and narrow is not boolean:
            return source
    return value


def _after_start(ask: Asking, combiner: Combiner, start: SSAValue, total: SSAValue, dtype: DType) -> Element:
    """A reduction's first running value, combined with the total of its terms."""
    function, number = combiner.function, constant_of(start)
    if number == identity(function, dtype) and function not in ("fmax", "fmin"):  # Those replace a total that is NaN.
        return total
    combined = apply(ask, function, [(start, dtype), (total, dtype)], dtype)
    if combiner.nan_start is None or (number is not None and not math.isnan(number)):
        return combined
    is_number = apply(ask, "eq", [(start, dtype), (start, dtype)], boolean)
    otherwise = start if combiner.nan_start == "kept" else total
    return select(ask, is_number, combined, otherwise, dtype)


@dataclass
class _Nest:
    """Its `maps` take each point of the loops to an element of each operand."""

    lifter: Lifter
    op: Op
    operands: list[Tensor]
    maps: Sequence[AffineMap]

    def __post_init__(self) -> None:
        op, operands = self.op, ", ".join(map(str, self.operands))
        if len(self.maps) != len(self.operands) or not all(map(self._fits, self.maps, self.operands)):
            raise op.error(f"{op.name}'s indexing maps do not fit {operands}.")
        sizes = self._sizes()
        self.extents = {name: max(found, default=0) for name, found in zip(_dims(len(sizes)), sizes, strict=True)}
        if any(len(found) != 1 for found in sizes) or not all(map(self._stays_within, self.maps, self.operands)):
            raise op.error(f"the sizes of {op.name}'s operands disagree: {operands}.")

    def _fits(self, each: object, operand: Tensor) -> bool:
        if not isinstance(each, AffineMap) or each.symbols:
            return False
        return len(each.dims) == len(self.maps[0].dims) and len(each.results) == len(operand.shape)

    def _sizes(self) -> list[set[int]]:
        """For each loop, those of the dimensions that it alone indexes."""
        sizes: list[set[int]] = [set() for _ in self.maps[0].dims]
        for each, operand in zip(self.maps, self.operands, strict=True):
            for result, size in zip(each.results, operand.shape, strict=True):
                if result in each.dims:
                    sizes[each.dims.index(str(result))].add(size)
        return sizes

    def _stays_within(self, each: AffineMap, operand: Tensor) -> bool:
        spans = [bounds(expr(index), self.extents) for index in each(*map(var, self.extents))]
        return all(low >= 0 and high < size for (low, high), size in zip(spans, operand.shape, strict=True))

    def kept(self, output: int) -> list[int]:
        """The dimensions of the nest that an operand's indices depend on."""
        used = frozenset().union(*(expr(index).variables for index in self.maps[output](*map(var, self.extents))))
        return [d for d, name in enumerate(self.extents) if name in used]

    def writers(self, output: int) -> Callable[[Index], tuple[list[Expr], Expr]]:
        """For an element of a result: the `kept` coordinates of the point that writes it, and whether any does."""
        own, kept = self.maps[output], self.kept(output)
        if sorted(map(str, own.results)) == sorted(own.dims[d] for d in kept):
            return lambda index: ([index[own.results.index(own.dims[d])] for d in kept], TRUE)

        def written_by(point: Sequence[Expr]) -> list[Expr]:
            at = dict(zip(kept, point, strict=True))
            return list(map(expr, own(*(at.get(d, FALSE) for d in range(len(own.dims))))))

        what = f"the map of {self.op.name}'s result"
        sides = [self.extents[f"d{d}"] for d in kept] or [1]
        keys = images(self.op, what, written_by(box_point(len(kept))), sides)
        places = [np.unique(row).tolist() for row in keys]
        steps = [set(np.diff(each).tolist()) or {1} for each in places]
        if any(len(each) > 1 for each in steps):
            raise self.op.error(f"{what} must write evenly spaced elements. Use tensor.generate for another pattern.")
        inverse = invert(self.op, what, keys, sides, list(map(len, places)))
        writes_all = math.prod(sides) == math.prod(self.operands[output].shape)

        def writer(index: Index) -> tuple[list[Expr], Expr]:
            lane = [(at - each[0]) // step for at, each, (step,) in zip(index, places, steps, strict=True)]
            point = inverse.point_at(lane)[: len(kept)]
            return point, TRUE if writes_all else all_of(map(Expr.equals, written_by(point), index))

        return writer

    def result(self, output: int, combiner: Combiner | None, term: Term) -> Tensor:
        """With a `combiner`, terms are folded into the operand `output`. Without, each is an element."""
        out, kept, extents = self.operands[output], self.kept(output), list(self.extents.values())
        others = [d for d in range(len(extents)) if d not in kept]
        writer = self.writers(output)

        def recipe(index: Index, ask: Asking) -> Element:
            coordinates, is_written = writer(index)
            found = written(index, list(map(ask.simplify, coordinates)), ask)
            if is_written == TRUE:
                return found
            return select(ask, ask.simplify(is_written), found, ask.element(out, index), out.dtype)

        def written(index: Index, coordinates: Sequence[Expr], ask: Asking) -> Element:
            lanes = ask.drafting.lanes([extents[d] for d in others], ask.site, ask.variables(index))
            at = dict(zip([*kept, *others], (*coordinates, *lanes), strict=True))
            point = tuple(at[d] for d in range(len(extents)))
            scalars = [
                _element(x, [expr(i) for i in each(*point)], ask)
                for each, x in zip(self.maps, self.operands, strict=True)
            ]
            found = term(scalars, point, ask)
            if found.dtype is not out.dtype:
                raise self.op.error(f"{self.op.name} gives {found.dtype} here, but its outs is {out}.")
            if combiner is None:
                return ask.element(found, ())
            over = [str(lane) for lane in lanes if lane.variables]
            total = reduced(ask, combiner.function, ask.data(found, ()), over, out.dtype)
            return total if out.is_undefined else _after_start(ask, combiner, ask.data(out, index), total, out.dtype)

        return self.lifter.tensor(out.shape, out.dtype, recipe)

    def through_region(self, inputs: int) -> list[Tensor]:
        """The results, whose terms the operation's own region computes."""
        return [self._by_region(output, output - inputs) for output in range(inputs, len(self.operands))]

    def _by_region(self, output: int, yielded: int) -> Tensor:
        op, inner, combiner = self.op, self.lifter.for_elements(), None
        if len(self.kept(output)) < len(self.extents):
            combiner, region = combining(op, op.regions[0], output, yielded)
            op, yielded = replace(op, regions=[region]), 0

        def term(scalars: Sequence[Tensor], point: Index, ask: Asking) -> Tensor:
            with inner.changed(position=point):
                return element_of_region(inner, op, scalars[: len(op.regions[0].arguments)], yielded, ask)

        return self.result(output, combiner, term)


def _element(source: Tensor, index: Sequence[Expr], ask: Asking) -> Tensor:
    return Tensor((), source.dtype, ask.site, lambda _, ask: ask.element(source, index))


def _map_of(dims: Sequence[str], results: Sequence[str]) -> AffineMap:
    return AffineMap(tuple(dims), (), tuple(results))


def _dims(rank: int) -> list[str]:
    return [f"d{d}" for d in range(rank)]


def _generic(lifter: Lifter, op: Op) -> list[Tensor]:
    operands, inputs = lifter.operands(op), op.settings["outs"]
    if inputs == len(operands) or len(op.types) != len(operands) - inputs:
        raise op.error("linalg.generic needs an outs and a type for each result.")
    nest = _Nest(lifter, op, operands, op.setting("indexing_maps", tuple))
    kinds = [
        kind.parameters[0] if isinstance(kind, Parametric) and kind.parameters else kind
        for kind in op.setting("iterator_types", tuple)
    ]
    for output in range(inputs, len(operands)):
        if kinds != ["parallel" if d in nest.kept(output) else "reduction" for d in range(len(nest.extents))]:
            raise op.error("linalg.generic's results must have just its parallel dimensions.")
    return [checked(op, result, kind) for result, kind in zip(nest.through_region(inputs), op.types, strict=True)]


def _payload(op: Op) -> str:
    if op.settings["payload"] not in NAMED or op.settings["payload"] in ON_UNSIGNED:
        raise op.error(f"{op.name} of {op.settings['payload']} is not supported.")
    return NAMED[op.settings["payload"]]


def _function_of(op: Op) -> str:
    if op.name == "linalg.map":
        return _payload(op)
    if op.name != "linalg.elementwise":
        return NAMED[op.name]
    kind, *_ = op.setting("kind", Parametric).parameters or [""]
    name = f"linalg.{kind}".removesuffix("_signed")
    if name not in NAMED:
        raise op.error(f"{name} is not supported.")
    return NAMED[name]


def _reduce(lifter: Lifter, op: Op) -> list[Tensor]:
    (source,), out = inputs_and_output(lifter, op, 1)
    dims = _dims(len(source.shape))
    kept = [name for d, name in enumerate(dims) if d not in op.integers("dimensions")]
    if len(kept) == len(dims):
        raise op.error(f"linalg.reduce must name some of the dimensions of {source}.")
    nest = _Nest(lifter, op, [source, out], [_map_of(dims, dims), _map_of(dims, kept)])
    if op.regions:
        return nest.through_region(1)
    function = _payload(op)
    if function not in COMBINES:
        raise op.error(f"linalg.reduce combines by a sum, a product, a maximum or a minimum, not {function}.")
    return [nest.result(1, Combiner(function), lambda scalars, point, ask: scalars[0])]


def _named(lifter: Lifter, op: Op) -> list[Tensor]:
    ins, out = inputs_and_output(lifter, op)
    dims = _dims(len(out.shape))
    nest = _Nest(lifter, op, [*ins, out], op.setting("indexing_maps", tuple, (_map_of(dims, dims),) * (len(ins) + 1)))
    if op.regions:
        return nest.through_region(len(ins))
    function = _function_of(op)
    if function == "div" and not out.dtype.is_float:
        function = "quotient"
    inner = lifter.for_elements()

    def term(scalars: Sequence[Tensor], point: Index, ask: Asking) -> Tensor:
        return replace(mapped(inner, op, function, scalars[:-1], out.dtype), site=ask.site)

    if len(nest.kept(len(ins))) < len(nest.extents):
        raise op.error(f"{op.name}'s result must have all of its dimensions.")
    return [nest.result(len(ins), None, term)]


def _product(lifter: Lifter, op: Op) -> list[Tensor]:
    ins, out = inputs_and_output(lifter, op, 2)
    spelled = _PRODUCTS[op.name].split(" ")
    dims = sorted(set("".join(spelled)), key="bmnk".index)
    maps = op.setting("indexing_maps", tuple, tuple(_map_of(dims, each) for each in spelled))
    if "cast" in op.settings:
        raise op.error(f"{op.name} with a cast of its own is not supported.")

    def term(scalars: Sequence[Tensor], point: Index, ask: Asking) -> Tensor:
        def recipe(index: Index, ask: Asking) -> Element:
            factors = [ask.data(x, ()) for x in scalars[:2]]
            cast = [
                x if tile.dtype_of(x) is out.dtype else ask.made(tile.MapOp("copy", [x], out.dtype)) for x in factors
            ]
            return ask.made(tile.MapOp("mul", cast, out.dtype))

        return Tensor((), out.dtype, ask.site, recipe)

    return [_Nest(lifter, op, [*ins, out], maps).result(2, Combiner("add"), term)]


def _index(lifter: Lifter, op: Op) -> list[Tensor]:
    if not 0 <= op.settings["dimension"] < len(lifter.position):
        raise op.error(f"there is no dimension {op.settings['dimension']} of a linalg.generic here.")
    return [position(lifter.site, lifter.position[op.settings["dimension"]])]


HANDLERS: dict[str, Handler] = {
    **{name: _named for name in (*NAMED, "linalg.map", "linalg.elementwise") if name.startswith("linalg.")},
    **dict.fromkeys(_PRODUCTS, _product),
    "linalg.generic": _generic,
    "linalg.reduce": _reduce,
    "linalg.index": _index,
}
