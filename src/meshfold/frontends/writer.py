"""Adds operations to a draft that is being rewritten."""

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshfold.dtypes import DType
from meshfold.ir import tile
from meshfold.ir.attributes import like


class Writer:
    """Its operations go in at one point. They have the source line of `line`, and `dtype`, unless they are told."""

    def __init__(self, at: InsertPoint, line: Operation, dtype: DType) -> None:
        self.at, self.line, self.dtype = at, line, dtype

    def emit(self, op: tile.ValueOp, line: Operation | None = None) -> SSAValue:
        Rewriter.insert_op(like(line or self.line, op), self.at)
        return op.result

    def apply(self, function: str, *operands: SSAValue | float, dtype: DType | None = None) -> SSAValue:
        values = [x if isinstance(x, SSAValue) else self.emit(tile.ConstantOp(x, self.dtype)) for x in operands]
        return self.emit(tile.MapOp(function, values, dtype or self.dtype))
