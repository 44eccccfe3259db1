"""What the lifter knows of a TTIR value: an expression of where it stands, or data."""

import re
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from meshfold.dtypes import DTYPES, DType, boolean, fp8
from meshfold.ir import tile
from meshfold.ir.expr import Expr

Shape = tuple[int, ...]

_ELEMENTS = DTYPES | {"i1": boolean, "f8E4M3FN": fp8}


def lane(dimension: int) -> str:
    """The variable for a position along one dimension of a TTIR tensor."""
    return f"lane.d{dimension}"


@dataclass(frozen=True)
class Symbolic:
    """Integers, conditions, or pointers into `tensor`, in terms of program ids, counters, lanes and lookups."""

    expr: Expr
    shape: Shape
    dtype: DType
    tensor: str = ""


@dataclass(frozen=True)
class Data:
    """A value of the Kernel, with the axis along each dimension, or '' where it does not vary."""

    value: SSAValue
    shape: Shape
    dims: tuple[str, ...]
    as_bits: bool = False
    """Whether the source sees these floats as integers. Only their sign can then be asked for."""

    @property
    def dtype(self) -> DType:
        return tile.dtype_of(self.value)


Known = Symbolic | Data


def shape_of(value: SSAValue) -> Shape:
    sizes = re.match(r"tensor<((?:\d+x)*)", str(value.type))
    return tuple(map(int, re.findall(r"\d+", sizes[1]))) if sizes else ()


def element_name(value: SSAValue) -> str:
    return re.sub(r"^tensor<(\d+x)*|!tt\.ptr<|>+$", "", str(value.type))


def element_of(value: SSAValue) -> DType | None:
    return _ELEMENTS.get(element_name(value))


def parse_number(text: str, dtype: DType) -> float:
    if text in ("true", "false"):
        return int(text == "true")
    if not dtype.is_float:
        return int(text, 0)
    if text.startswith("0x"):
        return float(np.array(int(text, 16), f"uint{dtype.bits}").view(dtype.numpy))
    return float(text)
