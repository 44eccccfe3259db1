"""The kernel that is being built while a DSL function runs."""

from __future__ import annotations

import keyword
import sys
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import TypeVar

from xdsl.ir import Block, Operation, SSAValue

from meshfold.errors import Error
from meshfold.ir import lengths
from meshfold.ir.attributes import location
from meshfold.ir.tile import Axis, Parameter

Op = TypeVar("Op", bound=Operation)

_OURS = str(Path(__file__).parent), lengths.__file__
active: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Trace:
    def __init__(self) -> None:
        self.body = Block()
        self.open_blocks: list[Block] = []
        self.axes: dict[str, Axis] = {}
        self.grid: tuple[str, ...] | None = None
        self.tensors: dict[str, Parameter] = {}
        self.names: list[str] = []
        """Of the arguments that are tensors, then of the tensors that the kernel makes."""
        self.rehearsed: dict[Block | None, Error] = {}
        """The rehearsals of the loops that are being recorded, each with the refusal for a use of its values."""

    @property
    def extents(self) -> dict[str, int]:
        return {name: axis.extent for name, axis in self.axes.items()}

    def emit(self, op: Op) -> Op:
        if not self.open_blocks:
            raise refuse("tensors are read, computed on and written only inside `for ... in mf.grid(...)`.")
        for operand in op.operands:
            if block_of(operand) in self.rehearsed:
                raise self.rehearsed[block_of(operand)]
            if block_of(operand) not in self.open_blocks:
                raise refuse("this uses a value from a loop that has ended. Give it a value before the loop.")
        op.location = location(*user_line())
        self.open_blocks[-1].add_op(op)
        return op

    def declare(self, name: str, extent: object, block: int = 0) -> None:
        if not name.isidentifier() or keyword.iskeyword(name) or name == "_":
            raise refuse(f"'{name}' cannot name an axis. Use an identifier.")
        if not hasattr(extent, "__index__") or lengths.capacity(extent) < 1:
            raise refuse(f"axis {name} needs a whole number of elements, 1 or more; it was given {extent!r}.")
        axis = Axis.of(name, extent, block)
        known = self.axes.setdefault(name, axis)
        if known != axis:
            raise refuse(f"axis {name} has {_in_words(known)}, and here {_in_words(axis)}. Use another name.")


def _in_words(axis: Axis) -> str:
    count = lengths.in_words(axis.length) if axis.length.dims else axis.extent
    return f"{count} elements" + (f" in blocks of {axis.block}" if axis.block else "")


def block_of(value: SSAValue) -> Block | None:
    return value.owner if isinstance(value.owner, Block) else value.owner.parent


def current() -> Trace:
    trace = active.get()
    if trace is None:
        raise refuse("this works only inside a function decorated with @mf.kernel.")
    return trace


def user_line() -> tuple[str, int]:
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def refuse(message: str) -> Error:
    file, line = user_line()
    return Error(f"{file}:{line}: {message}")
