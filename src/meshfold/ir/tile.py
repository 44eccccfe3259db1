"""The `tile` dialect: what a Kernel computes, on blocks of named axes, with no hardware in sight.

A value is one block along each of its axes. Operations match their operands' axes by name, so there
is no broadcast or transpose to write. A block's size is the Plan's to choose, unless the axis fixes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Dialect, Operation, Region, SSAValue, TypeAttribute
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import IsTerminator, NoTerminator, Pure

from meshfold.dtypes import DType, Tensor
from meshfold.errors import Error
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, ExprAttr, NamesAttr, NumberAttr, RecordAttr, place_of
from meshfold.ir.expr import FALSE, Expr, expr
from meshfold.ir.functions import COMBINES, FUNCTIONS
from meshfold.ir.lengths import Size, as_lengths, as_sizes, capacity, dims_of


class Axis(NamedTuple):
    name: str
    extent: int
    block: int = 0
    """The one block size for which the kernel is right, or 0 if it is right for all."""
    length: Expr = FALSE
    """If each call chooses how many elements there are. Then `extent` is the most."""

    @staticmethod
    def of(name: str, size: Size, block: int = 0) -> Axis:
        return Axis(name, capacity(size), block, *as_lengths([size]))


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    lengths: tuple[Expr, ...] = ()
    """Its shape in a call, if that varies. It is then dense in that shape, and `shape` is the largest."""

    @staticmethod
    def of(name: str, tensor: Tensor) -> Parameter:
        return Parameter(name, tensor.shape, tensor.dtype, as_lengths(tensor.sizes))

    @property
    def tensor(self) -> Tensor:
        return Tensor(as_sizes(self.shape, self.lengths), self.dtype)


@dataclass(frozen=True)
class Signature:
    tensors: tuple[Parameter, ...]
    axes: tuple[Axis, ...]
    grid: tuple[str, ...]
    """The parallel axes. An axis that is neither here nor a loop's is taken whole."""
    ordered: tuple[str, ...] = ()
    """Tensors whose elements one block of the grid may store and then touch again, in the order written."""
    padded: tuple[str, ...] = ()
    """Tensors with room for each axis's extent. Past its length they hold nothing, so a store may run on there."""


@irdl_attr_definition
class SignatureAttr(RecordAttr[Signature]):
    name = "tile.signature"


class BlockOf(NamedTuple):
    axes: tuple[str, ...]
    dtype: DType


@irdl_attr_definition
class TileType(RecordAttr[BlockOf], TypeAttribute):
    name = "tile.block"


def tile_type(axes: Iterable[str], dtype: DType) -> TileType:
    return TileType(BlockOf(tuple(sorted(set(axes))), dtype))


def axes_of(*values: SSAValue) -> frozenset[str]:
    return frozenset(axis for value in values for axis in _block_of(value).axes)


def dtype_of(value: SSAValue) -> DType:
    return _block_of(value).dtype


def _block_of(value: SSAValue) -> BlockOf:
    assert isinstance(value.type, TileType)
    return value.type.data


def refuse(op: Operation, message: str) -> Error:
    return Error(f"{place_of(op)}: {message}")


def names(axes: Iterable[str]) -> str:
    return ", ".join(sorted(axes))


class ValueOp(IRDLOperation):
    """An operation with one result and no effect."""

    result = result_def(TileType)
    traits = traits_def(Pure())

    def needed_axes(self) -> frozenset[str]:
        """The axes that the result must have. It may have more, along which it repeats."""
        return axes_of(*self.operands)

    def verify_(self) -> None:
        if missing := self.needed_axes() - axes_of(self.result):
            raise refuse(self, f"the result of {self.name} lacks the axes {names(missing)}.")


@irdl_op_definition
class ConstantOp(ValueOp):
    name = "tile.constant"
    value = prop_def(NumberAttr)
    assembly_format = "$value attr-dict `:` type($result)"

    def __init__(self, value: float, dtype: DType, axes: Iterable[str] = ()) -> None:
        super().__init__(properties={"value": NumberAttr(value)}, result_types=[tile_type(axes, dtype)])


@irdl_op_definition
class IndexOp(ValueOp):
    """An expression of each lane's position, as data."""

    name = "tile.index"
    index = prop_def(ExprAttr)
    assembly_format = "$index attr-dict `:` type($result)"

    def __init__(self, index: Expr, dtype: DType, axes: Iterable[str] = ()) -> None:
        result = tile_type(index.variables.union(axes), dtype)
        super().__init__(properties={"index": ExprAttr(index)}, result_types=[result])

    def needed_axes(self) -> frozenset[str]:
        return self.index.data.variables


@irdl_op_definition
class LoadOp(ValueOp):
    name = "tile.load"
    access = prop_def(AccessAttr)
    assembly_format = "$access attr-dict `:` type($result)"

    def __init__(self, access: Access, dtype: DType) -> None:
        super().__init__(properties={"access": AccessAttr(access)}, result_types=[tile_type(access.axes, dtype)])

    def needed_axes(self) -> frozenset[str]:
        return self.access.data.axes


@irdl_op_definition
class StoreOp(IRDLOperation):
    """Rounds `value` to the tensor's type and writes it."""

    name = "tile.store"
    value = operand_def(TileType)
    access = prop_def(AccessAttr)
    assembly_format = "$value `to` $access attr-dict `:` type($value)"

    def __init__(self, value: SSAValue, access: Access) -> None:
        super().__init__(operands=[value], properties={"access": AccessAttr(access)})


@irdl_op_definition
class MapOp(ValueOp):
    """An element-wise function, rounded to the result's type."""

    name = "tile.map"
    function = prop_def(StringAttr)
    arguments = var_operand_def(TileType)
    assembly_format = "$function `(` $arguments `)` attr-dict `:` type($arguments) `->` type($result)"

    def __init__(self, function: str, arguments: Sequence[SSAValue], dtype: DType, axes: Iterable[str] = ()) -> None:
        super().__init__(
            operands=[arguments],
            properties={"function": StringAttr(function)},
            result_types=[tile_type(axes_of(*arguments).union(axes), dtype)],
        )

    def verify_(self) -> None:
        super().verify_()
        function = FUNCTIONS.get(self.function.data)
        if function is None or function.arity != len(self.arguments):
            raise refuse(self, f"there is no function {self.function.data} of {len(self.arguments)} values.")


@irdl_op_definition
class MaskOp(ValueOp):
    """`value` in the lanes where `keep` holds, and `fill` elsewhere."""

    name = "tile.mask"
    value = operand_def(TileType)
    keep = prop_def(ExprAttr)
    fill = prop_def(NumberAttr)
    assembly_format = "$value `where` $keep `else` $fill attr-dict `:` type($value) `->` type($result)"

    def __init__(self, value: SSAValue, keep: Expr, fill: float) -> None:
        super().__init__(
            operands=[value],
            properties={"keep": ExprAttr(keep), "fill": NumberAttr(fill)},
            result_types=[tile_type(axes_of(value) | keep.variables, dtype_of(value))],
        )

    def needed_axes(self) -> frozenset[str]:
        return axes_of(self.value) | self.keep.data.variables


@irdl_op_definition
class DotOp(ValueOp):
    """The sum of `lhs * rhs` over some axes, added to `addend`."""

    name = "tile.dot"
    lhs = operand_def(TileType)
    rhs = operand_def(TileType)
    addend = opt_operand_def(TileType)
    over = prop_def(NamesAttr)
    assembly_format = "$lhs `,` $rhs `over` $over (`plus` $addend^)? attr-dict `:` functional-type(operands, results)"

    def __init__(
        self, lhs: SSAValue, rhs: SSAValue, over: Iterable[str], dtype: DType, addend: SSAValue | None = None
    ) -> None:
        summed = tuple(sorted(over))
        axes = axes_of(lhs, rhs).difference(summed) | (axes_of(addend) if addend else frozenset())
        super().__init__(
            operands=[lhs, rhs, addend],
            properties={"over": NamesAttr(summed)},
            result_types=[tile_type(axes, dtype)],
        )

    def needed_axes(self) -> frozenset[str]:
        return axes_of(self.lhs, self.rhs).difference(self.over.data) | axes_of(*self.operands[2:])

    def verify_(self) -> None:
        super().verify_()
        if missing := set(self.over.data) - (axes_of(self.lhs) & axes_of(self.rhs)):
            raise refuse(self, f"both sides of a product must have the summed axes; one lacks {names(missing)}.")


@irdl_op_definition
class ReduceOp(ValueOp):
    """Combines the lanes of one block along some axes."""

    name = "tile.reduce"
    combine = prop_def(StringAttr)
    value = operand_def(TileType)
    over = prop_def(NamesAttr)
    assembly_format = "$combine $value `over` $over attr-dict `:` type($value) `->` type($result)"

    def __init__(self, combine: str, value: SSAValue, over: Iterable[str], dtype: DType) -> None:
        reduced = tuple(sorted(over))
        super().__init__(
            operands=[value],
            properties={"combine": StringAttr(combine), "over": NamesAttr(reduced)},
            result_types=[tile_type(axes_of(value).difference(reduced), dtype)],
        )

    def needed_axes(self) -> frozenset[str]:
        return axes_of(self.value).difference(self.over.data)

    def verify_(self) -> None:
        super().verify_()
        if self.combine.data not in COMBINES:
            raise refuse(self, f"a reduction combines by {names(COMBINES)}, not {self.combine.data}.")
        if missing := set(self.over.data) - axes_of(self.value):
            raise refuse(self, f"the reduced value lacks the axes {names(missing)}.")


@irdl_op_definition
class YieldOp(IRDLOperation):
    name = "tile.yield"
    values = var_operand_def(TileType)
    traits = traits_def(IsTerminator())
    assembly_format = "attr-dict ($values^ `:` type($values))?"

    def __init__(self, values: Sequence[SSAValue]) -> None:
        super().__init__(operands=[values])


def yielded(block: Block) -> tuple[SSAValue, ...]:
    assert isinstance(block.last_op, YieldOp)
    return tuple(block.last_op.values)


class CarryingOp(IRDLOperation):
    """Runs `body` again and again. Its first arguments start as `initial`, then are what it yielded."""

    initial = var_operand_def(TileType)
    final = var_result_def(TileType)
    axis = prop_def(StringAttr)

    @property
    def block(self) -> Block:
        return self.regions[0].block

    def verify_(self) -> None:
        carried = self.block.args[: len(self.initial)]
        if not len(self.initial) == len(carried) == len(yielded(self.block)) == len(self.final):
            raise refuse(self, f"{self.name} must take, yield and return the same number of values.")
        for first, now, following in zip(self.initial, carried, yielded(self.block), strict=True):
            if self.axis.data in axes_of(first, now, following):
                raise refuse(
                    self,
                    f"a value with the axis {self.axis.data} is carried round the loop over that axis. "
                    "Reduce it first, or store it inside the loop.",
                )
            if missing := axes_of(first, following) - axes_of(now):
                raise refuse(self, f"a carried value lacks the axes {names(missing)}.")


@irdl_op_definition
class ForOp(CarryingOp):
    """Visits the blocks of `axis` in order, up to the last that begins before some lane's `stop`.

    `combine`, if not empty, takes the results of two runs over disjoint blocks and yields the result
    of one run over both. It lets a plan split the loop between cores.
    """

    name = "tile.for"
    stop = prop_def(ExprAttr)
    body = region_def("single_block")
    combine = region_def()
    assembly_format = (
        "$axis `until` $stop `(` $initial `)` $body `combine` $combine attr-dict `:` functional-type(operands, results)"
    )

    def __init__(
        self, axis: str, stop: Expr, initial: Sequence[SSAValue], body: Block, combine: Block | None = None
    ) -> None:
        super().__init__(
            operands=[initial],
            properties={"axis": StringAttr(axis), "stop": ExprAttr(stop)},
            regions=[Region(body), Region(combine or [])],
            result_types=[body.arg_types],
        )


@irdl_op_definition
class AllReduceOp(CarryingOp):
    """Merges the values of the cores that split `axis`. `body` takes one's own, then another core's."""

    name = "tile.all_reduce"
    body = region_def("single_block")
    assembly_format = "$axis `(` $initial `)` $body attr-dict `:` functional-type(operands, results)"

    def __init__(self, axis: str, initial: Sequence[SSAValue], body: Block) -> None:
        super().__init__(
            operands=[initial],
            properties={"axis": StringAttr(axis)},
            regions=[Region(body)],
            result_types=[body.arg_types[: len(initial)]],
        )


Kind = TypeVar("Kind")


def walk(root: Operation | Block) -> list[Operation]:
    """What `root.walk()` yields. That passes each operation up through three generators a level, and is slow."""
    found: list[Operation] = []

    def visit(op: Operation) -> None:
        found.append(op)
        for region in op.regions:
            inner = region.first_block and region.first_block.first_op  # Our regions have one block.
            while inner:
                visit(inner)
                inner = inner.next_op

    for op in root.ops if isinstance(root, Block) else [root]:
        visit(op)
    return found


def find(root: Operation | Block, kind: type[Kind]) -> Iterator[Kind]:
    """The operations of one kind within `root`, in order. They may be changed along the way."""
    return (op for op in walk(root) if isinstance(op, kind))


def loops_around(op: Operation) -> list[ForOp]:
    """Outermost first."""
    parent = op.parent_op()
    if parent is None:
        return []
    return [*loops_around(parent), parent] if isinstance(parent, ForOp) else loops_around(parent)


def expressions_in(root: Operation | Block) -> Iterator[Expr]:
    for held in (each for op in walk(root) for each in op.properties.values()):
        if isinstance(held, ExprAttr):
            yield held.data
        elif isinstance(held, AccessAttr):
            yield from (*held.data.index, held.data.valid)


def rewrite(root: Operation | Block, value: Callable[[Expr], Expr], access: Callable[[Access], Access]) -> None:
    """In place: every expression, those of accesses too, and then every access."""
    for op in walk(root):
        for key, held in op.properties.items():
            if isinstance(held, ExprAttr):
                op.properties[key] = ExprAttr(value(held.data))
            elif isinstance(held, AccessAttr):
                index, valid = tuple(map(value, held.data.index)), value(held.data.valid)
                op.properties[key] = AccessAttr(access(replace(held.data, index=index, valid=valid)))


def sources_within(loop: Operation, value: SSAValue) -> set[SSAValue]:
    """The value, and all that the loop computes it from."""
    sources, pending = set[SSAValue](), [value]
    while pending:
        sources.add(each := pending.pop())
        if isinstance(each.owner, Operation) and loop.is_ancestor(each.owner):
            pending += {operand for op in each.owner.walk() for operand in op.operands} - sources
    return sources


def tables_in(root: Operation | Block) -> frozenset[str]:
    return frozenset().union(*(each.tables for each in expressions_in(root)))


@irdl_op_definition
class Kernel(IRDLOperation):
    """Runs its body once for each block of the grid, in any order."""

    name = "tile.kernel"
    title = prop_def(StringAttr)
    signature = prop_def(SignatureAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    assembly_format = "$title $signature $body attr-dict"

    def __init__(self, title: str, signature: Signature, body: Block) -> None:
        super().__init__(
            properties={"title": StringAttr(title), "signature": SignatureAttr(signature)},
            regions=[Region(body)],
        )

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {parameter.name: parameter.tensor for parameter in self.signature.data.tensors}

    @property
    def axes(self) -> dict[str, Axis]:
        return {axis.name: axis for axis in self.signature.data.axes}

    @property
    def extents(self) -> dict[str, int]:
        return {axis.name: axis.extent for axis in self.signature.data.axes}

    @property
    def lengths(self) -> dict[str, Expr]:
        """For the axes whose lengths each call chooses."""
        return {axis.name: axis.length for axis in self.signature.data.axes if axis.length != FALSE}

    @property
    def dims(self) -> dict[str, int]:
        """The run-time lengths that it takes, in order, with their maxima."""
        shapes = (length for parameter in self.signature.data.tensors for length in parameter.lengths)
        return dict(sorted(dims_of([*self.lengths.values(), *shapes, *expressions_in(self)]).items()))

    @property
    def grid(self) -> tuple[str, ...]:
        return self.signature.data.grid

    @property
    def loop_axes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(loop.axis.data for loop in find(self, ForOp)))

    @property
    def splittable_loops(self) -> dict[str, list[ForOp]]:
        """Those whose blocks a plan may spread over cores, by axis. A norm has several, one for each pass."""
        passes: dict[str, list[ForOp]] = {}
        for loop in find(self, ForOp):
            passes.setdefault(loop.axis.data, []).append(loop)
        return {
            axis: loops
            for axis, loops in passes.items()
            if any(loop.combine.blocks for loop in loops) and all(map(self._can_split, loops))
        }

    def _can_split(self, loop: ForOp) -> bool:
        """It gathers values that can be merged, or else each of its steps stores elements of its own."""
        axis, stores = loop.axis.data, [store.access.data for store in find(loop, StoreOp)]
        if loop.parent_op() is not self or loop.stop.data != expr(self.extents[axis]):
            return False
        if loop.initial:
            return bool(loop.combine.blocks) and not stores
        is_apart = all(axis in access.separating(self.extents) and not access.combine for access in stores)
        return is_apart and not self.signature.data.ordered

    @property
    def accesses(self) -> list[LoadOp | StoreOp]:
        return [op for op in self.walk() if isinstance(op, LoadOp | StoreOp)]

    @property
    def tables(self) -> frozenset[str]:
        """The tensors of integers that indices, predicates and loop bounds look up."""
        return tables_in(self)

    @property
    def outputs(self) -> list[str]:
        written = {store.access.data.tensor for store in find(self, StoreOp)}
        return [name for name in self.tensors if name in written]


Tile = Dialect(
    "tile",
    [Kernel, ConstantOp, IndexOp, LoadOp, StoreOp, MapOp, MaskOp, DotOp, ReduceOp, ForOp, AllReduceOp, YieldOp],
    [SignatureAttr, TileType, ExprAttr, NumberAttr, NamesAttr, AccessAttr],
)
