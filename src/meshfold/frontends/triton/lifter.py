"""The run of a TTIR function: what is known of each of its values, and how its operations and types are read."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import DenseArrayBase, FileLineColLoc, IntegerAttr, StringAttr, UnregisteredOp
from xdsl.ir import Block, Operation, SSAValue

from meshfold.dtypes import DTYPES, DType, boolean, fp8
from meshfold.frontends.lanes.lifter import Lifter
from meshfold.frontends.lanes.tables import Tensors
from meshfold.frontends.lanes.values import Known, Shape, Step, Symbolic
from meshfold.ir.expr import Expr

Handler = Callable[..., Known | list[Known]]
_ELEMENTS = DTYPES | {"i1": boolean, "f8E4M3FN": fp8}


def name_of(op: Operation) -> str:
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name


def setting(op: Operation, key: str) -> Any:
    held = op.properties[key]
    if isinstance(held, DenseArrayBase):
        return held.get_values()
    if isinstance(held, IntegerAttr):
        return held.value.data
    return held.data if isinstance(held, StringAttr) else held


def shape_of(value: SSAValue) -> Shape:
    sizes = re.match(r"tensor<((?:\d+x)*)", str(value.type))
    return tuple(map(int, re.findall(r"\d+", sizes[1]))) if sizes else ()


def _element_name(value: SSAValue) -> str:
    """That of a pointer is what it points to."""
    return re.sub(r"^tensor<(\d+x)*|!tt\.ptr<|>+$", "", str(value.type))


def parse_number(text: str, dtype: DType) -> float:
    if text in ("true", "false"):
        return int(text == "true")
    if not dtype.is_float:
        return int(text, 0)
    if text.startswith("0x"):
        return float(np.array(int(text, 16), f"uint{dtype.bits}").view(dtype.numpy))
    return float(text)


class TtirLifter(Lifter):
    def __init__(
        self,
        function: Operation,
        grid: Sequence[int],
        tensors: Tensors,
        handler_of: Callable[[str], Handler],
    ) -> None:
        super().__init__(setting(function, "sym_name"), function, grid, tensors)
        self.function, self.handler_of = function, handler_of
        self.known: dict[SSAValue, Known] = {}
        self.pointees: Mapping[str, Sequence[str]] = {}
        """For each table of pointers, the tensors that it points into."""

    def run(self, block: Block, *arguments: Known) -> list[Known]:
        """Returns the operands of the block's last operation."""
        self.known.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            if isinstance(op.location, FileLineColLoc):
                self.source = op
            results = self.handler_of(name_of(op))(self, op, *(self.known[operand] for operand in op.operands))
            self.known.update(zip(op.results, results if isinstance(results, list) else [results], strict=True))
            for value in op.results:
                self._note_scalar(value)
        assert block.last_op
        return [self.known[operand] for operand in block.last_op.operands]

    def _note_scalar(self, value: SSAValue) -> None:
        """It may prove to be a coordinate of the grid, which then takes its name."""
        known, scalars = self.known[value], self.draft.scalars
        if isinstance(known, Symbolic) and not known.tensor and not known.shape:
            scalars[known.expr] = value.name_hint or scalars.get(known.expr, "")

    def step_of(self, block: Block) -> Step:
        return lambda arguments: self.run(block, *arguments)

    def dtype(self, value: SSAValue) -> DType:
        name = _element_name(value)
        if name not in _ELEMENTS:
            raise self.refuse(f"the type {name} is not supported. Use f32, f16, bf16, fp8 (e4m3) or an integer.")
        return _ELEMENTS[name]

    def symbolic(self, value: Expr, like_value: SSAValue) -> Symbolic:
        return Symbolic(self.simple(value, shape_of(like_value)), shape_of(like_value), self.dtype(like_value))
