"""`dataflow`: units, their programs and memories, and the signals and vectors that pass between them."""

from typing import Self

from xdsl.dialects.builtin import (
    AffineMapAttr,
    BoolAttr,
    IndexType,
    MemRefType,
    StringAttr,
    VectorType,
)
from xdsl.ir import (
    Dialect,
)
from xdsl.irdl import (
    IRDLOperation,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

from meshfold.backends.dfir.dialects.syntax import INDEX, PureOp, parse_indices, parse_words, print_attributes


@irdl_op_definition
class GetUnitOp(PureOp):
    name = "dataflow.get_unit"
    unit_name = attr_def(StringAttr, attr_name="name")
    unit_type = attr_def(StringAttr, attr_name="type")
    units = var_result_def(IndexType)
    assembly_format = "attr-dict `:` type($units)"


@irdl_op_definition
class ReturnOp(IRDLOperation):
    name = "dataflow.return"
    traits = traits_def(IsTerminator())


@irdl_op_definition
class ProgramUnitOp(IRDLOperation):
    """One program, which each of `units` runs with its own handle as the argument."""

    name = "dataflow.program_unit"
    units = var_operand_def(IndexType)
    body = region_def("single_block")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parse_words(parser, "iter_arg", ":")
        own = parser.parse_argument(expect_type=False).resolve(INDEX)
        parser.parse_punctuation("->")
        units, attributes = parse_indices(parser), parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        body = parser.parse_region([own])
        body.block.add_op(ReturnOp())
        return cls(operands=[units], attributes=attributes, regions=[body])

    def print(self, printer: Printer) -> None:
        printer.print_string(" iter_arg : ")
        printer.print_block_argument(self.body.block.args[0], print_type=False)
        printer.print_string(" -> ")
        printer.print_operands(self.units)
        print_attributes(printer, self)
        printer.print_string(" : ")
        printer.print_region(self.body, print_entry_block_args=False, print_block_terminators=False)


@irdl_op_definition
class ViewOp(PureOp):
    """`start` counts elements."""

    name = "dataflow.get_logical_memory_view"
    unit = operand_def(IndexType)
    start = operand_def(IndexType)
    layout_map = attr_def(AffineMapAttr)
    view = result_def(MemRefType)
    assembly_format = "$unit `,` $start attr-dict `:` type($unit) `,` type($start) `,` type($view)"


@irdl_op_definition
class SyncSendOp(IRDLOperation):
    name = "dataflow.sync_send"
    unit = operand_def(IndexType)
    wait_immediately_for_async_transfers = opt_attr_def(BoolAttr)
    assembly_format = "$unit attr-dict `:` type($unit)"


@irdl_op_definition
class SyncRecvOp(IRDLOperation):
    name = "dataflow.sync_recv"
    unit = operand_def(IndexType)
    assembly_format = "$unit attr-dict `:` type($unit)"


@irdl_op_definition
class SendOp(IRDLOperation):
    name = "dataflow.send"
    unit = operand_def(IndexType)
    vector = operand_def(VectorType)
    assembly_format = "$unit `,` $vector attr-dict `:` type($vector)"


@irdl_op_definition
class ReceiveOp(IRDLOperation):
    name = "dataflow.receive"
    unit = operand_def(IndexType)
    vector = result_def(VectorType)
    assembly_format = "$unit attr-dict `:` type($vector)"


DIALECT = Dialect("dataflow", [GetUnitOp, ProgramUnitOp, ReturnOp, ViewOp, SyncSendOp, SyncRecvOp, SendOp, ReceiveOp])
