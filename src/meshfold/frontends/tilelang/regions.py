"""TileLang's operations on whole regions of buffers: copies, products, reductions and atomics."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tvm import tirx

from meshfold.frontends.lanes.reductions import dot, reduced, scanned
from meshfold.frontends.lanes.values import Known, Shape
from meshfold.frontends.positions import lanes
from meshfold.frontends.tilelang.expressions import constant, index_of, name_of, value_of
from meshfold.frontends.tilelang.program import Program
from meshfold.ir.expr import Expr

_REDUCTIONS = {"sum": "add", "abssum": "add", "max": "fmax", "absmax": "fmax", "min": "fmin"}


class _Region(NamedTuple):
    buffer: Any
    origin: Sequence[Expr]
    extents: Shape

    @staticmethod
    def of(program: Program, node: Any) -> "_Region":
        if program.shape:
            raise program.refuse("this acts on a whole region, within T.Parallel. Move it out of that loop.")
        if not isinstance(node, tirx.Call) or name_of(node) != "region":
            raise program.refuse("this takes a region of a buffer, such as x[0:64, 0:64].")
        corner, _, *extents = node.args
        sizes = tuple(constant(program, each, "a region's size") for each in extents)
        return _Region(corner.buffer, index_of(program, corner.indices), sizes)

    @property
    def shape(self) -> Shape:
        """Without its dimensions of one element."""
        return tuple(size for size in self.extents if size > 1)

    def _index(self, positions: Sequence[Expr]) -> list[Expr]:
        steps = iter(positions)
        return [at + next(steps) if size > 1 else at for at, size in zip(self.origin, self.extents, strict=True)]

    def read(self, program: Program, shape: Shape | None = None) -> Known:
        """`shape` differs from its own only by dimensions of one."""
        with program.over(*self.shape) as positions:
            value = program.read(self.buffer, self._index(positions))
        return value if shape is None else program.reshaped(value, shape)

    def write(self, program: Program, value: Known, combine: str = "") -> None:
        with program.over(*self.shape) as positions:
            shaped = program.reshaped(value, self.shape) if value.shape else value
            program.write(self.buffer, self._index(positions), shaped, combine)


def _copy(combine: str, program: Program, *nodes: Any) -> None:
    source, target = (_Region.of(program, each) for each in nodes[:2])
    if source.shape not in (target.shape, ()):
        raise program.refuse(f"this copies a region of {source.extents} to one of {target.extents}. Make them alike.")
    target.write(program, source.read(program), combine)


def _fill(program: Program, region: Any, value: Any) -> None:
    _Region.of(program, region).write(program, value_of(program, value))


def _transposed(program: Program, matrix: Known) -> Known:
    return program.moved(matrix, lanes(matrix.shape)[::-1], matrix.shape[::-1])


def _transpose(program: Program, *nodes: Any) -> None:
    source, target = (_Region.of(program, each) for each in nodes)
    target.write(program, _transposed(program, source.read(program, source.extents[-2:])))


def _gemm(program: Program, *nodes: Any) -> None:
    a, b, c, transposes_a, transposes_b, _m, _n, _k, _policy, clears_node, *_ = nodes
    *sides, target = (_Region.of(program, each) for each in (a, b, c))
    lhs, rhs = (side.read(program, side.extents[-2:]) for side in sides)
    lhs = _transposed(program, lhs) if transposes_a.value else lhs
    rhs = _transposed(program, rhs) if transposes_b.value else rhs
    shape, clears = (lhs.shape[0], rhs.shape[1]), value_of(program, clears_node)
    addend = program.constant(0, program.dtype_named(target.buffer.dtype), shape)
    if program.number(clears) == 0:
        addend = target.read(program, shape)
    elif program.number(clears) is None:
        addend = program.apply("select", clears, addend, target.read(program, shape))
    target.write(program, dot(program, lhs, rhs, addend))


def _reduce(program: Program, source_node: Any, target_node: Any, kind: Any, axis: Any, clears: Any, *_: Any) -> None:
    source, target = _Region.of(program, source_node), _Region.of(program, target_node)
    if kind.value not in _REDUCTIONS:
        raise program.refuse(f"a reduction by {kind.value} is not supported. Use a sum, a maximum or a minimum.")
    terms = program.apply("copy", source.read(program, source.extents), dtype=program.dtype_named(target.buffer.dtype))
    terms = program.apply("abs", terms) if kind.value.startswith("abs") else terms
    combine = _REDUCTIONS[kind.value] if terms.dtype.is_float else _REDUCTIONS[kind.value].removeprefix("f")
    target.write(program, reduced(program, combine, terms, axis.value), "" if clears.value else combine)


def _scan(combine: str, program: Program, source_node: Any, target_node: Any, axis: Any, backward: Any) -> None:
    source, target = _Region.of(program, source_node), _Region.of(program, target_node)
    terms = source.read(program, source.extents)
    target.write(program, scanned(program, combine, terms, axis.value, bool(backward.value)))


def _atomic_on_element(combine: str, program: Program, address: Any, value: Any, *_: Any) -> None:
    element = address.args[0]
    program.write(element.buffer, index_of(program, element.indices), value_of(program, value), combine)


HANDLERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("copy", "async_copy", "tma_copy"), partial(_copy, "")),
    **dict.fromkeys(("gemm", "wgmma_gemm"), _gemm),
    **{f"atomic{each}": partial(_copy, each) for each in ("add", "max", "min")},
    **{f"atomic_{each}_elem_op": partial(_atomic_on_element, each) for each in ("add", "max", "min")},
    "cumsum": partial(_scan, "add"),
    "cummax": partial(_scan, "max"),
    "fill": _fill,
    "reduce": _reduce,
    "transpose": _transpose,
}
