"""What the lifter knows of a TTIR value: an expression of where it stands, or data."""

import re
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from meshfold.dtypes import DTYPES, DType, boolean, fp8
from meshfold.ir.expr import Expr, var

_ELEMENTS = DTYPES | {"i1": boolean, "f8E4M3FN": fp8}


def lane(dimension: int) -> str:
    """The variable for a position along one dimension of a TTIR tensor."""
    return f"lane.{'abcdefgh'[dimension]}"


@dataclass(frozen=True)
class Symbolic:
    """Integers, conditions, or pointers into `tensor`, in terms of program ids, counters and lanes."""

    expr: Expr
    tensor: str = ""

    def moved(self, places: dict[int, int]) -> "Symbolic":
        return replace(self, expr=self.expr.substitute({lane(old): var(lane(new)) for old, new in places.items()}))


@dataclass(frozen=True)
class Data:
    """A value of the Kernel, with the axis along each dimension, or '' where it does not vary."""

    value: SSAValue
    dims: tuple[str, ...]


Known = Symbolic | Data


def shape_of(value: SSAValue) -> tuple[int, ...]:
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
