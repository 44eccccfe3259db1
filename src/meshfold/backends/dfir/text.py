"""Dataflow IR as text, and back."""

import io
import re

from xdsl.context import Context
from xdsl.dialects import arith, builtin, func, memref, scf
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException

from meshfold.backends.dfir.dialects import DIALECTS
from meshfold.errors import Error

_STRING_OR_AFFINE = re.compile(r'"(?:[^"\\]|\\.)*"|affine_(map|set)<.*?\)>')


def to_text(module: builtin.ModuleOp, generic: bool = False) -> str:
    """Maps and sets get aliases, as MLIR's own printer gives them."""
    stream, aliases = io.StringIO(), dict[str, str]()
    Printer(stream, print_generic_format=generic).print_op(module)

    def alias(match: re.Match[str]) -> str:
        return aliases.setdefault(match[0], f"#{match[1]}{len(aliases)}") if match[1] else match[0]

    body = _STRING_OR_AFFINE.sub(alias, stream.getvalue()).removeprefix("builtin.")
    return "".join(f"{name} = {text}\n" for text, name in aliases.items()) + body + "\n"


def from_text(text: str, file: str = "<text>") -> builtin.ModuleOp:
    """Operations of other dialects may stand in generic form."""
    context = Context(allow_unregistered=True)
    for dialect in (builtin.Builtin, arith.Arith, func.Func, memref.MemRef, scf.Scf, *DIALECTS):
        context.load_dialect(dialect)
    try:
        module = Parser(context, text, file).parse_module()
        module.verify()
    except (ParseError, VerifyException) as error:
        raise Error(str(error)) from None
    return module
