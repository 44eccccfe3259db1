"""The operations of IBM's Dataflow IR that meshfold emits, as dataflow-scheduler-mlir-dialects defines them."""

from collections.abc import Sequence
from enum import auto
from typing import ClassVar, Self

from xdsl.dialects.builtin import (
    AffineMapAttr,
    AffineSetAttr,
    ArrayAttr,
    BoolAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    VectorType,
)
from xdsl.dialects.utils import EnumAttribute
from xdsl.ir import (
    Attribute,
    Dialect,
    SpacedOpaqueSyntaxAttribute,
    SSAValue,
)
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    attr_def,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    opt_operand_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure
from xdsl.utils.str_enum import StrEnum

INDEX = IndexType()


class PureOp(IRDLOperation):
    traits = traits_def(Pure())


def _parse_subscripts(parser: Parser) -> tuple[AffineMapAttr, Sequence[SSAValue]]:
    subscripts, values = parser.parse_affine_map_of_ssa_ids()
    dimensions = [AffineExpr.dimension(d) for d in range(len(values))]
    return AffineMapAttr(subscripts.replace_dims_and_symbols([], dimensions, len(values), 0)), values


def _print_element(printer: Printer, view: SSAValue, subscripts: AffineMapAttr, values: Sequence[SSAValue]) -> None:
    def subscript(each: AffineExpr) -> None:
        if isinstance(each, AffineDimExpr):
            printer.print_operand(values[each.position])
        else:
            printer.print_string(str(each))

    printer.print_operand(view)
    with printer.in_square_brackets():
        printer.print_list(subscripts.data.results, subscript)


def _parse_types(parser: Parser) -> list[Attribute]:
    parser.parse_punctuation(":")
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


def _print_types(printer: Printer, *values: SSAValue) -> None:
    printer.print_string(" : ")
    printer.print_list((value.type for value in values), printer.print_attribute)


def _print_attributes(printer: Printer, op: IRDLOperation, *implied: str) -> None:
    hidden = (*implied, "operandSegmentSizes")
    printer.print_op_attributes(dict(sorted(op.attributes.items())), reserved_attr_names=hidden)


def _parse_words(parser: Parser, *words: str) -> None:
    for word in words:
        parser.parse_characters(word)


def _parse_indices(parser: Parser) -> list[SSAValue]:
    return parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: parser.parse_operand(INDEX))


def _resolve(parser: Parser, operands: Sequence[UnresolvedOperand], types: Sequence[Attribute]) -> list[SSAValue]:
    return list(parser.resolve_operands(operands, types, parser.pos))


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
        _parse_words(parser, "iter_arg", ":")
        own = parser.parse_argument(expect_type=False).resolve(INDEX)
        parser.parse_punctuation("->")
        units, attributes = _parse_indices(parser), parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        body = parser.parse_region([own])
        body.block.add_op(ReturnOp())
        return cls(operands=[units], attributes=attributes, regions=[body])

    def print(self, printer: Printer) -> None:
        printer.print_string(" iter_arg : ")
        printer.print_block_argument(self.body.block.args[0], print_type=False)
        printer.print_string(" -> ")
        printer.print_operands(self.units)
        _print_attributes(printer, self)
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
        view, (subscripts, indices) = parser.parse_unresolved_operand(), _parse_subscripts(parser)
        attributes, types = {"affine_map": subscripts, **parser.parse_optional_attr_dict()}, _parse_types(parser)
        operands = [_resolve(parser, [view], types[:1]), indices, None]
        return cls(operands=operands, attributes=attributes, result_types=types[1:])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        _print_element(printer, self.view, self.affine_map, self.indices)
        _print_attributes(printer, self, "affine_map")
        _print_types(printer, self.view, self.vector)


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
        view, (subscripts, indices) = parser.parse_unresolved_operand(), _parse_subscripts(parser)
        attributes = {"affine_map": subscripts, **parser.parse_optional_attr_dict()}
        return cls(
            operands=[*_resolve(parser, [vector, view], _parse_types(parser)[::-1]), indices], attributes=attributes
        )

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.vector)
        printer.print_string(", ")
        _print_element(printer, self.view, self.affine_map, self.indices)
        _print_attributes(printer, self, "affine_map")
        _print_types(printer, self.view, self.vector)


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
            _parse_words(parser, end, ":")
            views.append(parser.parse_unresolved_operand())
            attributes[f"{end}_map"], values = _parse_subscripts(parser)
            indices.append(values)
        parser.parse_keyword("time_symbols")
        symbols = _parse_indices(parser)
        _parse_words(parser, ",", "load_iv", "(")
        loaded = parser.parse_argument()
        parser.parse_punctuation(")")
        attributes |= parser.parse_optional_attr_dict()
        body = parser.parse_region([loaded])
        operands = [*_resolve(parser, views, _parse_types(parser)), *indices, symbols, None]
        return cls(operands=operands, attributes=attributes, regions=[body])

    def print(self, printer: Printer) -> None:
        printer.print_string(" src:")
        _print_element(printer, self.source, self.src_map, self.source_indices)
        printer.print_string(" dst:")
        _print_element(printer, self.target, self.dst_map, self.target_indices)
        printer.print_string(" time_symbols")
        printer.print_operands(self.time_symbols)
        printer.print_string(", load_iv(")
        printer.print_block_argument(self.body.block.args[0])
        printer.print_string(")")
        _print_attributes(printer, self, "src_map", "dst_map")
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        _print_types(printer, self.source, self.target)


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
        return cls(attributes=parser.parse_optional_attr_dict(), result_types=_parse_types(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {{value = [{', '.join(hex(bits.value.data % 2**64) for bits in self.value)}]}}")
        _print_types(printer, self.result)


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
        given = dict(
            parser.parse_comma_separated_list(
                parser.Delimiter.NONE, lambda: (parser.parse_identifier(), parser.parse_op_args_list())
            )
        )
        attributes, types, operands = parser.parse_optional_attr_dict(), _parse_types(parser), []
        for role in ("input", "variable", "pad", "mask"):
            values = given.get(role, [])
            operands.append(_resolve(parser, values, types[: len(values)]))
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
        _print_attributes(printer, self)
        _print_types(printer, *self.operands, self.result)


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
        return cls(operands=list(zip(*pairs, strict=True)), result_types=_parse_types(parser))

    def print(self, printer: Printer) -> None:
        def pair(both: tuple[SSAValue, SSAValue]) -> None:
            with printer.in_square_brackets():
                printer.print_list(both, printer.print_operand, " -> ")

        with printer.in_parens():
            printer.print_list(zip(self.keys, self.values, strict=True), pair)
        _print_types(printer, self.result)


@irdl_op_definition
class QueryOp(PureOp):
    name = "uniform.query_map"
    map = operand_def(IndexType)
    key = operand_def(IndexType)
    result = result_def()
    assembly_format = "`(` `map` `` `:` `` $map `,` `key` `` `:` `` $key `)` attr-dict `:` type($result)"


@irdl_op_definition
class CreateSymbolOp(PureOp):
    """The value that the caller gave to `SymbolId`."""

    name = "symbol.create_symbol"
    result = result_def(IndexType)
    assembly_format = "attr-dict `:` type($result)"


@irdl_op_definition
class CreateIdOp(IRDLOperation):
    name = "symbol.create_id"
    input = operand_def()
    symbol_id = attr_def(IntegerAttr)
    assembly_format = "$input attr-dict `:` type($input)"


DIALECTS = (
    Dialect("dataflow", [GetUnitOp, ProgramUnitOp, ReturnOp, ViewOp, SyncSendOp, SyncRecvOp, SendOp, ReceiveOp]),
    Dialect("agen", [VectorLoadOp, VectorStoreOp, TransferOp, YieldOp]),
    Dialect(
        "vectorchain",
        [
            *(CastOp, NegOp, FloorOp, ExpOp, LogOp, ReciprocalOp, RsqrtOp, ScanOp),
            *(BinaryOp, CompareOp, MultiplyAccumulateOp, SelectionOp, BitstreamOp, ShuffleOp),
        ],
        [BinaryOperatorAttr, ComparisonAttr, ScanOrderAttr],
    ),
    Dialect("uniform", [MappingOp, QueryOp]),
    Dialect("symbol", [CreateSymbolOp, CreateIdOp]),
)


def identity_map(rank: int) -> AffineMapAttr:
    return AffineMapAttr(AffineMap.identity(rank))
