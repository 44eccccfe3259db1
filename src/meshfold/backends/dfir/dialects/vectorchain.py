"""`vectorchain`: arithmetic on vectors."""

from collections.abc import Sequence
from enum import auto
from typing import ClassVar, Self

from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    IntegerAttr,
    VectorType,
)
from xdsl.dialects.utils import EnumAttribute
from xdsl.ir import (
    Dialect,
    SpacedOpaqueSyntaxAttribute,
)
from xdsl.irdl import (
    AttrSizedOperandSegments,
    attr_def,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.str_enum import StrEnum

from meshfold.backends.dfir.dialects.syntax import (
    PureOp,
    parse_types,
    print_attributes,
    print_types,
    resolve,
)


class BinaryOperator(StrEnum):
    AND0 = auto()
    OR0 = auto()
    XNOR = auto()
    AND_NOT = auto()
    MIN = auto()
    MAX = auto()
    ABS_MIN = auto()
    ABS_MAX = auto()
    ADD = auto()
    MUL = auto()
    SUB = auto()
    MUL_DIV2 = auto()


class Comparison(StrEnum):
    COMPARE_EQ = auto()
    COMPARE_NEQ = auto()
    COMPARE_LT = auto()
    COMPARE_LE = auto()
    COMPARE_GT = auto()
    COMPARE_GE = auto()


class ScanOrder(StrEnum):
    LEFT_TO_RIGHT = auto()
    RIGHT_TO_LEFT = auto()


@irdl_attr_definition
class BinaryOperatorAttr(EnumAttribute[BinaryOperator], SpacedOpaqueSyntaxAttribute):
    name = "vectorchain.binary_operator"


@irdl_attr_definition
class ComparisonAttr(EnumAttribute[Comparison], SpacedOpaqueSyntaxAttribute):
    name = "vectorchain.element_wise_compare_operator"


@irdl_attr_definition
class ScanOrderAttr(EnumAttribute[ScanOrder], SpacedOpaqueSyntaxAttribute):
    name = "vectorchain.eval_order"


class UnaryOp(PureOp):
    operand = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format: ClassVar[str] = "$operand attr-dict `:` type($operand) `,` type($result)"


@irdl_op_definition
class CastOp(UnaryOp):
    name = "vectorchain.cast"


@irdl_op_definition
class NegOp(UnaryOp):
    name = "vectorchain.neg"


@irdl_op_definition
class FloorOp(UnaryOp):
    name = "vectorchain.floor"


@irdl_op_definition
class ExpOp(UnaryOp):
    name = "vectorchain.fast_exp"


@irdl_op_definition
class LogOp(UnaryOp):
    name = "vectorchain.ln_estimate"


@irdl_op_definition
class ReciprocalOp(UnaryOp):
    name = "vectorchain.rec_estimate"


@irdl_op_definition
class RsqrtOp(UnaryOp):
    name = "vectorchain.rsqrt_estimate"


@irdl_op_definition
class ScanOp(UnaryOp):
    name = "vectorchain.scan_with_gap"
    reduction_op = attr_def(BinaryOperatorAttr)
    gap = attr_def(IntegerAttr)
    eval_order = attr_def(ScanOrderAttr)


class PairOp(PureOp):
    lhs = operand_def(VectorType)
    rhs = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format: ClassVar[str] = "$lhs `,` $rhs attr-dict `:` type($lhs) `,` type($rhs) `,` type($result)"


@irdl_op_definition
class BinaryOp(PairOp):
    name = "vectorchain.binary"
    binary_op = attr_def(BinaryOperatorAttr)
    op_specific_map = attr_def(AffineMapAttr)


@irdl_op_definition
class CompareOp(PairOp):
    name = "vectorchain.element_wise_compare"
    compare_op = attr_def(ComparisonAttr)


@irdl_op_definition
class MultiplyAccumulateOp(PureOp):
    name = "vectorchain.multiply_and_accumulate"
    lhs = operand_def(VectorType)
    rhs = operand_def(VectorType)
    addend = operand_def(VectorType)
    reduction_map = attr_def(AffineMapAttr)
    result = result_def(VectorType)
    assembly_format = (
        "$lhs `,` $rhs `,` $addend attr-dict `:` type($lhs) `,` type($rhs) `,` type($addend) `,` type($result)"
    )


@irdl_op_definition
class SelectionOp(PureOp):
    name = "vectorchain.element_wise_selection"
    cond = operand_def(VectorType)
    lhs = operand_def(VectorType)
    rhs = operand_def(VectorType)
    result = result_def(VectorType)
    assembly_format = (
        "$cond `?` $lhs `:` $rhs attr-dict `:` type($cond) `,` type($lhs) `,` type($rhs) `,` type($result)"
    )


@irdl_op_definition
class BitstreamOp(PureOp):
    """A vector, given by each element's bits."""

    name = "vectorchain.constant_bitstream"
    value = attr_def(ArrayAttr[IntegerAttr])
    result = result_def(VectorType)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(attributes=parser.parse_optional_attr_dict(), result_types=parse_types(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {{value = [{', '.join(hex(bits.value.data % 2**64) for bits in self.value)}]}}")
        print_types(printer, self.result)


@irdl_op_definition
class ShuffleOp(PureOp):
    """The elements at `indices`, repeated. Index -1 is the first `variable`."""

    name = "vectorchain.shuffle"
    input = operand_def(VectorType)
    variable = var_operand_def()
    pad = var_operand_def()
    mask = opt_operand_def(VectorType)
    indices = attr_def(ArrayAttr)
    repetition = attr_def(IntegerAttr)
    result = result_def(VectorType)
    irdl_options = (AttrSizedOperandSegments(),)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def role_and_operands() -> tuple[str, Sequence[UnresolvedOperand]]:
            return parser.parse_identifier(), parser.parse_op_args_list()

        given = dict(parser.parse_comma_separated_list(parser.Delimiter.NONE, role_and_operands))
        attributes = parser.parse_optional_attr_dict()
        types, operands = parse_types(parser), []
        for role in ("input", "variable", "pad", "mask"):
            values = given.get(role, [])
            operands.append(resolve(parser, values, types[: len(values)]))
            del types[: len(values)]
        return cls(operands=operands, attributes=attributes, result_types=types)

    def print(self, printer: Printer) -> None:
        printer.print_string(" input")
        printer.print_operands([self.input])
        for role, values in (
            ("variable", self.variable),
            ("pad", self.pad),
            ("mask", [self.mask] if self.mask else []),
        ):
            if values:
                printer.print_string(f", {role}")
                printer.print_operands(values)
        print_attributes(printer, self)
        print_types(printer, *self.operands, self.result)


DIALECT = Dialect(
    "vectorchain",
    [
        *(CastOp, NegOp, FloorOp, ExpOp, LogOp, ReciprocalOp, RsqrtOp, ScanOp),
        *(BinaryOp, CompareOp, MultiplyAccumulateOp, SelectionOp, BitstreamOp, ShuffleOp),
    ],
    [BinaryOperatorAttr, ComparisonAttr, ScanOrderAttr],
)
