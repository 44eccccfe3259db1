"""What the dialects' definitions share, most of it for parsing and printing."""

from collections.abc import Sequence

from xdsl.dialects.builtin import (
    AffineMapAttr,
    IndexType,
)
from xdsl.ir import (
    Attribute,
    SSAValue,
)
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.irdl import (
    IRDLOperation,
    traits_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.traits import Pure

INDEX = IndexType()


class PureOp(IRDLOperation):
    traits = traits_def(Pure())


def parse_subscripts(parser: Parser) -> tuple[AffineMapAttr, Sequence[SSAValue]]:
    subscripts, values = parser.parse_affine_map_of_ssa_ids()
    dimensions = [AffineExpr.dimension(d) for d in range(len(values))]
    return AffineMapAttr(subscripts.replace_dims_and_symbols([], dimensions, len(values), 0)), values


def print_element(printer: Printer, view: SSAValue, subscripts: AffineMapAttr, values: Sequence[SSAValue]) -> None:
    def subscript(each: AffineExpr) -> None:
        if isinstance(each, AffineDimExpr):
            printer.print_operand(values[each.position])
        else:
            printer.print_string(str(each))

    printer.print_operand(view)
    with printer.in_square_brackets():
        printer.print_list(subscripts.data.results, subscript)


def parse_types(parser: Parser) -> list[Attribute]:
    parser.parse_punctuation(":")
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


def print_types(printer: Printer, *values: SSAValue) -> None:
    printer.print_string(" : ")
    printer.print_list((value.type for value in values), printer.print_attribute)


def print_attributes(printer: Printer, op: IRDLOperation, *implied: str) -> None:
    hidden = (*implied, "operandSegmentSizes")
    printer.print_op_attributes(dict(sorted(op.attributes.items())), reserved_attr_names=hidden)


def parse_words(parser: Parser, *words: str) -> None:
    for word in words:
        parser.parse_characters(word)


def parse_indices(parser: Parser) -> list[SSAValue]:
    return parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: parser.parse_operand(INDEX))


def resolve(parser: Parser, operands: Sequence[UnresolvedOperand], types: Sequence[Attribute]) -> list[SSAValue]:
    return list(parser.resolve_operands(operands, types, parser.pos))


def identity_map(rank: int) -> AffineMapAttr:
    return AffineMapAttr(AffineMap.identity(rank))
