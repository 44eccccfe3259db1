"""`uniform`: tables by which one program finds a different value on each unit that runs it."""

from typing import Self

from xdsl.dialects.builtin import (
    IndexType,
)
from xdsl.ir import (
    Dialect,
    SSAValue,
)
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_op_definition,
    operand_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from meshfold.backends.dfir.dialects.syntax import INDEX, PureOp, parse_types, print_types


@irdl_op_definition
class MappingOp(PureOp):
    name = "uniform.def_immutable_mapping"
    keys = var_operand_def()
    values = var_operand_def()
    result = result_def(IndexType)
    irdl_options = (AttrSizedOperandSegments(),)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def pair() -> tuple[SSAValue, SSAValue]:
            with parser.in_square_brackets():
                key = parser.parse_operand(INDEX)
                parser.parse_punctuation("->")
                return key, parser.parse_operand(INDEX)

        pairs = parser.parse_comma_separated_list(parser.Delimiter.PAREN, pair)
        return cls(operands=list(zip(*pairs, strict=True)), result_types=parse_types(parser))

    def print(self, printer: Printer) -> None:
        def pair(both: tuple[SSAValue, SSAValue]) -> None:
            with printer.in_square_brackets():
                printer.print_list(both, printer.print_operand, " -> ")

        with printer.in_parens():
            printer.print_list(zip(self.keys, self.values, strict=True), pair)
        print_types(printer, self.result)


@irdl_op_definition
class QueryOp(PureOp):
    name = "uniform.query_map"
    map = operand_def(IndexType)
    key = operand_def(IndexType)
    result = result_def()
    assembly_format = "`(` `map` `` `:` `` $map `,` `key` `` `:` `` $key `)` attr-dict `:` type($result)"


DIALECT = Dialect("uniform", [MappingOp, QueryOp])
