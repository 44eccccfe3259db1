"""The operations within a Kernel, each with the rules that it can check by itself."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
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
from xdsl.traits import IsTerminator, Pure

from meshfold.dtypes import DType
from meshfold.errors import Error
from meshfold.ir.access import Access
from meshfold.ir.attributes import AccessAttr, ExprAttr, NamesAttr, NumberAttr, place_of
from meshfold.ir.expr import Expr
from meshfold.ir.functions import COMBINES, FUNCTIONS
from meshfold.ir.tile.values import TileType, axes_of, dtype_of, tile_type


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
            operands=[lhs, rhs, addend], properties={"over": NamesAttr(summed)}, result_types=[tile_type(axes, dtype)]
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

    @property
    def blocks(self) -> list[Block]:
        """Its body, and its combine if it has one."""
        return [block for region in self.regions for block in region.blocks]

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
