"""`agen`: the address generator's loads, stores and transfers."""

from typing import Self

from xdsl.dialects.builtin import (
    AffineMapAttr,
    AffineSetAttr,
    IndexType,
    MemRefType,
    VectorType,
)
from xdsl.ir import (
    Attribute,
    Dialect,
)
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator

from meshfold.backends.dfir.dialects.syntax import (
    parse_indices,
    parse_subscripts,
    parse_types,
    parse_words,
    print_attributes,
    print_element,
    print_types,
    resolve,
)


@irdl_op_definition
class VectorLoadOp(IRDLOperation):
    name = "agen.vector_load"
    view = operand_def(MemRefType)
    indices = var_operand_def(IndexType)
    multicast_info = opt_operand_def(IndexType)
    affine_map = attr_def(AffineMapAttr)
    load_set = attr_def(AffineSetAttr)
    load_order = attr_def(AffineMapAttr)
    vector = result_def(VectorType)
    irdl_options = (AttrSizedOperandSegments(),)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        view = parser.parse_unresolved_operand()
        subscripts, indices = parse_subscripts(parser)
        attributes = {"affine_map": subscripts, **parser.parse_optional_attr_dict()}
        view_type, *result_types = parse_types(parser)
        operands = [resolve(parser, [view], [view_type]), indices, None]
        return cls(operands=operands, attributes=attributes, result_types=result_types)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_element(printer, self.view, self.affine_map, self.indices)
        print_attributes(printer, self, "affine_map")
        print_types(printer, self.view, self.vector)


@irdl_op_definition
class VectorStoreOp(IRDLOperation):
    name = "agen.vector_store"
    vector = operand_def(VectorType)
    view = operand_def(MemRefType)
    indices = var_operand_def(IndexType)
    affine_map = attr_def(AffineMapAttr)
    store_set = attr_def(AffineSetAttr)
    store_order = attr_def(AffineMapAttr)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        vector = parser.parse_unresolved_operand()
        parser.parse_punctuation(",")
        view = parser.parse_unresolved_operand()
        subscripts, indices = parse_subscripts(parser)
        attributes = {"affine_map": subscripts, **parser.parse_optional_attr_dict()}
        types = parse_types(parser)  # The view's comes first.
        return cls(operands=[*resolve(parser, [vector, view], types[::-1]), indices], attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.vector)
        printer.print_string(", ")
        print_element(printer, self.view, self.affine_map, self.indices)
        print_attributes(printer, self, "affine_map")
        print_types(printer, self.view, self.vector)


@irdl_op_definition
class YieldOp(IRDLOperation):
    name = "agen.yield"
    traits = traits_def(IsTerminator())
    assembly_format = "attr-dict"


@irdl_op_definition
class TransferOp(IRDLOperation):
    """At each point of `time_set`, copies one vector from memory to memory."""

    name = "agen.composite_load_and_store"
    source = operand_def(MemRefType)
    target = operand_def(MemRefType)
    source_indices = var_operand_def(IndexType)
    target_indices = var_operand_def(IndexType)
    time_symbols = var_operand_def(IndexType)
    multicast_info = opt_operand_def(IndexType)
    src_map = attr_def(AffineMapAttr)
    dst_map = attr_def(AffineMapAttr)
    load_set = attr_def(AffineSetAttr)
    load_order = attr_def(AffineMapAttr)
    load_time_addr_map = attr_def(AffineMapAttr)
    store_set = attr_def(AffineSetAttr)
    store_order = attr_def(AffineMapAttr)
    store_time_addr_map = attr_def(AffineMapAttr)
    time_set = attr_def(AffineSetAttr)
    time_order = attr_def(AffineMapAttr)
    body = region_def("single_block")
    irdl_options = (AttrSizedOperandSegments(),)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        views, indices, attributes = [], [], dict[str, Attribute]()
        for end in ("src", "dst"):
            parse_words(parser, end, ":")
            views.append(parser.parse_unresolved_operand())
            attributes[f"{end}_map"], values = parse_subscripts(parser)
            indices.append(values)
        parser.parse_keyword("time_symbols")
        symbols = parse_indices(parser)
        parse_words(parser, ",", "load_iv", "(")
        loaded = parser.parse_argument()
        parser.parse_punctuation(")")
        attributes |= parser.parse_optional_attr_dict()
        body = parser.parse_region([loaded])
        operands = [*resolve(parser, views, parse_types(parser)), *indices, symbols, None]
        return cls(operands=operands, attributes=attributes, regions=[body])

    def print(self, printer: Printer) -> None:
        printer.print_string(" src:")
        print_element(printer, self.source, self.src_map, self.source_indices)
        printer.print_string(" dst:")
        print_element(printer, self.target, self.dst_map, self.target_indices)
        printer.print_string(" time_symbols")
        printer.print_operands(self.time_symbols)
        printer.print_string(", load_iv(")
        printer.print_block_argument(self.body.block.args[0])
        printer.print_string(")")
        print_attributes(printer, self, "src_map", "dst_map")
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        print_types(printer, self.source, self.target)


DIALECT = Dialect("agen", [VectorLoadOp, VectorStoreOp, TransferOp, YieldOp])
