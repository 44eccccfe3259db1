"""The compute engine's operations: groups with their steps, masks and padding, and a packer's settings and fences."""

from collections.abc import Iterable

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    opt_region_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
)
from xdsl.traits import IsTerminator, NoTerminator

from meshfold.ir import tile
from meshfold.ir.attributes import ExprAttr, NumberAttr
from meshfold.ir.expr import FALSE, Expr, expr
from meshfold.ir.flow.attributes import CountsAttr, SettingAttr, SlotAttr, SpanAttr, StepAttr
from meshfold.ir.flow.control import Scope, Statement
from meshfold.ir.flow.records import Slot, Span
from meshfold.ir.steps import SCALAR, Setting, Step


@irdl_op_definition
class UnpackOp(IRDLOperation):
    """A slot's block, in registers."""

    name = "flow.unpack"
    slot = prop_def(SlotAttr)
    result = result_def(tile.TileType)
    assembly_format = "$slot attr-dict `:` type($result)"

    def __init__(self, slot: Slot, kind: Attribute) -> None:
        super().__init__(properties={"slot": SlotAttr(slot)}, result_types=[kind])


@irdl_op_definition
class PackOp(IRDLOperation):
    """Rounds `value` into a slot, adding it to what is there if `accumulate` holds."""

    name = "flow.pack"
    value = operand_def(tile.TileType)
    slot = prop_def(SlotAttr)
    accumulate = prop_def(ExprAttr)
    traits = traits_def(IsTerminator())
    assembly_format = "$value `to` $slot `adding` $accumulate attr-dict `:` type($value)"

    def __init__(self, value: SSAValue, slot: Slot, accumulate: Expr = FALSE) -> None:
        properties: dict[str, Attribute] = {"slot": SlotAttr(slot), "accumulate": ExprAttr(accumulate)}
        super().__init__(operands=[value], properties=properties)


@irdl_op_definition
class StepOp(Statement):
    name = "flow.step"
    step = prop_def(StepAttr)
    assembly_format = "$step attr-dict"

    def __init__(self, step: Step) -> None:
        self._hold(step=StepAttr(step))


@irdl_op_definition
class ConfigureOp(Statement):
    name = "flow.configure"
    setting = prop_def(SettingAttr)
    assembly_format = "$setting attr-dict"

    def __init__(self, setting: Setting) -> None:
        self._hold(setting=SettingAttr(setting))


@irdl_op_definition
class FenceOp(Statement):
    """`wait` stops the unpacker until all that was packed has landed. `hold` also stops the packer, until `release`."""

    name = "flow.fence"
    kind = prop_def(StringAttr)
    assembly_format = "$kind attr-dict"

    def __init__(self, kind: str = "wait") -> None:
        self._hold(kind=StringAttr(kind))


@irdl_op_definition
class ComputeOp(Statement):
    """A tree of `tile` operations that stays in registers, from unpacks to one pack.

    It runs on whole tiles, `subblock` (rows, columns) of them at a time, so it also computes the padding
    of a ragged tile. A dot or a reduction, if any, takes its operands straight from unpacks. Operands'
    tiles lie as the result's do, or have a unit dimension to broadcast, except in a bare unpack and
    pack, which changes the layout.

    `body` says what is computed, and `schedule` how: the steps of one round, which leave the result in register 0.
    """

    name = "flow.compute"
    span = prop_def(SpanAttr)
    subblock = prop_def(CountsAttr)
    body = region_def("single_block")
    schedule = opt_region_def()
    traits = traits_def(NoTerminator())
    assembly_format = "`over` $span `by` $subblock $body (`steps` $schedule^)? attr-dict"

    def __init__(self, span: Span, body: Iterable[Operation]) -> None:
        properties: dict[str, Attribute] = {"span": SpanAttr(span), "subblock": CountsAttr((1, 1))}
        IRDLOperation.__init__(self, properties=properties, regions=[Region(Block(body)), None])

    @property
    def step_ops(self) -> list[StepOp]:
        return [op for op in self.schedule.ops if isinstance(op, StepOp)] if self.schedule else []

    @property
    def steps(self) -> list[Step]:
        return [op.step.data for op in self.step_ops]

    @property
    def is_scalar(self) -> bool:
        """Whether a processor computes its lanes one by one."""
        return any(step.unit == SCALAR for step in self.steps)

    @property
    def registers(self) -> int:
        return max((step.registers for step in self.steps), default=1)

    @property
    def sources(self) -> dict[str, Slot]:
        """The slot that it unpacks from each buffer."""
        return {op.slot.data.buffer: op.slot.data for op in self.body.ops if isinstance(op, UnpackOp)}

    @property
    def pack(self) -> PackOp:
        assert isinstance(self.body.block.last_op, PackOp)
        return self.body.block.last_op

    @property
    def target(self) -> str:
        """The buffer that it writes."""
        return self.pack.slot.data.buffer

    @property
    def accumulates(self) -> bool:
        """Whether it ever adds to what its target holds."""
        return self.pack.accumulate.data != FALSE

    @property
    def contraction(self) -> tile.DotOp | tile.ReduceOp | None:
        return next((op for op in self.body.ops if isinstance(op, tile.DotOp | tile.ReduceOp)), None)

    @property
    def contracted(self) -> list[str]:
        """The buffers that its contraction reads."""
        return [unpacked_from(side) for side in self.contraction.operands[:2]] if self.contraction else []


@irdl_op_definition
class OverlapOp(Scope):
    """Two groups that take turns, a round each. The second reads what the first wrote a row of subblocks before.

    The packer's thread issues the first one's vector work, which thus runs under the second one's products.
    """

    name = "flow.overlap"
    assembly_format = "$body attr-dict"

    def __init__(self, leader: ComputeOp, follower: ComputeOp) -> None:
        self._hold([leader, follower])

    @property
    def groups(self) -> tuple[ComputeOp, ComputeOp]:
        leader, follower = (op for op in self.block.ops if isinstance(op, ComputeOp))
        return leader, follower


@irdl_op_definition
class InterleaveOp(Scope):
    """Groups that are each run in slices of so many `rows` of an axis. The two units work on different slices at once.

    No slice needs another's results, so to run each group whole gives the same values.
    """

    name = "flow.interleave"
    axis = prop_def(StringAttr)
    rows = prop_def(ExprAttr)
    assembly_format = "$rows `of` $axis $body attr-dict"

    def __init__(self, axis: str, rows: int, groups: Iterable[Operation]) -> None:
        self._hold(groups, axis=StringAttr(axis), rows=ExprAttr(expr(rows)))

    @property
    def groups(self) -> list[ComputeOp]:
        return [op for op in self.block.ops if isinstance(op, ComputeOp)]


class FillOp(Statement):
    """Sets some of a slot's lanes to `fill`. On a core with a packer, `assign-registers` gives it a unit."""

    slot = prop_def(SlotAttr)
    fill = prop_def(NumberAttr)
    span = prop_def(SpanAttr)
    unit = opt_prop_def(StringAttr)

    @property
    def target(self) -> str:
        return self.slot.data.buffer

    @property
    def is_scalar(self) -> bool:
        """Whether a processor writes the lanes one by one."""
        return self.unit is not None and self.unit.data == SCALAR


@irdl_op_definition
class MaskOp(FillOp):
    """Sets a slot's lanes to `fill` where `keep`, an expression of their positions, fails."""

    name = "flow.mask"
    keep = prop_def(ExprAttr)
    assembly_format = "$slot `where` $keep `else` $fill `over` $span (`on` $unit^)? attr-dict"

    def __init__(self, slot: Slot, keep: Expr, fill: float, span: Span) -> None:
        self._hold(slot=SlotAttr(slot), keep=ExprAttr(keep), fill=NumberAttr(fill), span=SpanAttr(span))


@irdl_op_definition
class PadOp(FillOp):
    """Sets to `fill` the lanes of a slot's last tiles along `axis` that lie past the span."""

    name = "flow.pad"
    axis = prop_def(StringAttr)
    assembly_format = "$slot `along` $axis `with` $fill `over` $span (`on` $unit^)? attr-dict"

    def __init__(self, slot: Slot, axis: str, fill: float, span: Span) -> None:
        self._hold(slot=SlotAttr(slot), axis=StringAttr(axis), fill=NumberAttr(fill), span=SpanAttr(span))


def unpacked_from(value: SSAValue) -> str:
    assert isinstance(value.owner, UnpackOp)
    return value.owner.slot.data.buffer
