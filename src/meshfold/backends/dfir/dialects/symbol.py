"""`symbol`: the numbers, such as tensors' addresses, that a caller hands to its schedules."""

from xdsl.dialects.builtin import (
    IndexType,
    IntegerAttr,
)
from xdsl.ir import (
    Dialect,
)
from xdsl.irdl import (
    IRDLOperation,
    attr_def,
    irdl_op_definition,
    operand_def,
    result_def,
)

from meshfold.backends.dfir.dialects.syntax import PureOp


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


DIALECT = Dialect("symbol", [CreateSymbolOp, CreateIdOp])
