"""Kernels and Programs as MLIR text, and back."""

import copyreg
import io
from functools import lru_cache

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.ir import Data, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException

from meshfold.errors import Error
from meshfold.ir.flow import Flow, Program
from meshfold.ir.tile import ConstantOp, Kernel, LoadOp, StoreOp, Tile, walk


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


@lru_cache(maxsize=256)
def text_of(kernel: Kernel) -> str:
    """For a kernel that is finished. Front ends hand over the same one again for a launch that they have seen."""
    return to_text(kernel)


def structure_of(kernel: Kernel) -> str:
    """Equal for kernels whose texts are, and far quicker to make."""
    numbers: dict[object, int] = {}
    parts = []
    for op in walk(kernel):
        made = [*op.results, *(argument for region in op.regions for block in region.blocks for argument in block.args)]
        values = [numbers.setdefault(value, len(numbers)) for value in (*op.operands, *made, op.parent)]
        held = [each.data for each in (*op.properties.values(), *op.result_types) if isinstance(each, Data)]
        parts.append((op.name, values, held))
    return repr(parts)


def likeness_of(kernel: Kernel) -> str:
    """Equal for kernels that differ only in their constants, and in where their accesses start."""
    parts: list[object] = [kernel.title, kernel.signature]
    numbers: dict[object, int] = {}
    for op in kernel.body.walk():
        held = {key: each.data for key, each in op.properties.items() if isinstance(each, Data)}
        if isinstance(op, ConstantOp):
            held = {}
        if isinstance(op, LoadOp | StoreOp):
            access = op.access.data
            moving = [index.terms for index in access.index]
            held = {"access": (access.tensor, moving, sorted(access.valid.variables), access.combine, access.repeats)}
        operands = [numbers.setdefault(operand, len(numbers)) for operand in op.operands]
        parts.append((op.name, held, operands, op.result_types))
    return repr(parts)


def _read_one(text: str) -> Operation:
    return from_text(text)[0]


# xDSL's operations are linked lists, which `pickle` and `copy` would recurse along.
for _kind in (Kernel, Program):
    copyreg.pickle(_kind, lambda op: (_read_one, (to_text(op, locations=True),)))  # type: ignore[arg-type, return-value]
