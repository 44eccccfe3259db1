"""Kernels and Programs as MLIR text, and back."""

import io

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException

from meshfold.errors import Error
from meshfold.ir.flow import Flow
from meshfold.ir.tile import Tile


def to_text(op: Operation, locations: bool = False) -> str:
    stream = io.StringIO()
    Printer(stream, print_debuginfo=locations).print_op(op)
    return stream.getvalue() + "\n"


def from_text(text: str, file: str = "<text>") -> list[Operation]:
    """The kernels and programs in `text`, verified."""
    context = Context()
    for dialect in (Builtin, Tile, Flow):
        context.load_dialect(dialect)
    try:
        module = Parser(context, text, file).parse_module()
        module.verify()
    except (ParseError, VerifyException) as error:
        raise Error(str(error)) from None
    return [module.body.block.detach_op(op) for op in list(module.ops)]
