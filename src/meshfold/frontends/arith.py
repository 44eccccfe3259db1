"""MLIR's `arith` dialect, which TTIR and KTIR both use, in terms of `tile.map`'s functions."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

Operand = TypeVar("Operand")

PLAIN = {
    **{f"arith.{name}{kind}": name for name in ("add", "sub", "mul") for kind in "if"},
    **{f"arith.{name}i": name for name in ("and", "or", "xor")},
    **{f"arith.{name}": "copy" for name in ("extf", "truncf", "extsi", "trunci", "sitofp", "fptosi", "index_cast")},
    "arith.divf": "div",
    "arith.divsi": "quotient",
    "arith.remsi": "remainder",
    "arith.remf": "remainder",
    "arith.negf": "neg",
    "arith.maxsi": "max",
    "arith.minsi": "min",
    "arith.maximumf": "max",
    "arith.minimumf": "min",
    "arith.maxnumf": "fmax",
    "arith.minnumf": "fmin",
    "arith.select": "select",
}
ON_UNSIGNED = {
    **{f"arith.{name}": "copy" for name in ("extui", "uitofp", "index_castui")},
    "arith.divui": "quotient",
    "arith.remui": "remainder",
    "arith.maxui": "max",
    "arith.minui": "min",
}
"""These are their functions only for operands that are not negative."""


class Comparison(NamedTuple):
    function: str
    is_swapped: bool = False

    def in_order(self, operands: Sequence[Operand]) -> Sequence[Operand]:
        """As the function takes them."""
        return operands[::-1] if self.is_swapped else operands


COMPARISONS = {
    **{name: Comparison(name) for name in ("eq", "ne", "lt", "le")},
    "gt": Comparison("lt", is_swapped=True),
    "ge": Comparison("le", is_swapped=True),
}
"""By the relation that a predicate names."""
