"""What a handler of an ONNX operator is given. Its parameters are the operator's inputs and attributes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx import helper

from meshfold.dtypes import DType, f32
from meshfold.frontends.graph import layers
from meshfold.frontends.graph.graph import Graph, Unsupported, type_of
from meshfold.frontends.graph.nodes import Node
from meshfold.ir.lengths import Length, Size

Handler = Callable[..., Node | Sequence[Node]]
Integers = Node | Sequence[int] | None
"""An input in newer opsets, and an attribute in older ones."""


class Operator(NamedTuple):
    graph: Graph
    opset: int
    outputs: int

    def integers(self, given: Integers, role: str) -> list[Size]:
        values = self.graph.known(given, role).ravel() if isinstance(given, Node) else given or ()
        return [each if isinstance(each, Length) else int(each) for each in values]

    def converted(self, x: Node, dtype: DType, saturate: int = 1) -> Node:
        """With `saturate`, a float type that has no infinity takes its largest number for what is too large."""
        if dtype.is_float and not dtype.has_infinity and saturate:
            x = layers.clip(self.graph, self.graph.cast(x, f32), -dtype.range[1], dtype.range[1])
        return self.graph.cast(x, dtype)


def element_type(number: int) -> DType:
    if number not in helper.get_all_tensor_dtypes():
        raise Unsupported(f"ONNX has no type numbered {number}")
    return type_of(helper.tensor_dtype_to_np_dtype(number))
