"""Finds a GELU that is spelt out, as JAX's and older ONNX files' are, by the polynomials round its curve."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from meshfold.frontends.graph.folding import number_of
from meshfold.frontends.graph.nodes import Map, Node

Polynomial = dict[tuple[int, ...], float]
"""The coefficient for each power of some nodes."""


class _Spelling(NamedTuple):
    function: str
    argument: Polynomial
    """Of the curve, in x."""
    whole: Polynomial
    """The function, in x and the curve."""


_TANH_SLOPE = math.sqrt(2 / math.pi)
_HALVED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
"""`x * (1 + curve) / 2`."""
_BY_CURVE = {
    "erf": _Spelling("gelu", {(1,): math.sqrt(0.5)}, _HALVED),
    "erfc": _Spelling("gelu", {(1,): -math.sqrt(0.5)}, {(1, 1): 0.5}),
    "tanh": _Spelling("gelu_tanh", {(1,): _TANH_SLOPE, (3,): _TANH_SLOPE * 0.044715}, _HALVED),
}
_DEEPEST = 6
"""The most sums and products that are looked through, between the result and the curve or the curve and x."""
_LEAST_DIGITS = 2**-13
"""The constants are often typed to four or five digits."""


def gelu_of(factors: Sequence[Node]) -> tuple[str, Node] | None:
    """The function and its argument, if that is what the product of these is, up to the rounding of its constants."""
    near = list(dict.fromkeys(each for factor in factors for each in _within(factor, _DEEPEST)))
    for curve in (each for each in near if isinstance(each, Map) and each.function in _BY_CURVE):
        spelling = _BY_CURVE[curve.function]
        tolerance = max(_LEAST_DIGITS, 2.0 ** (1 - curve.dtype.significand))
        for x in (each for each in near if each.dtype is curve.dtype and each is not curve):
            whole = _times(*(_polynomial(factor, (x, curve), _DEEPEST) for factor in factors))
            if not _is_close(whole, spelling.whole, tolerance):
                continue
            if _is_close(_polynomial(curve.operands[0], (x,), _DEEPEST), spelling.argument, tolerance):
                return spelling.function, x
    return None


def _within(node: Node, depth: int) -> Iterator[Node]:
    yield node
    if depth and isinstance(node, Map) and node.function in ("add", "mul", "neg"):
        for operand in node.operands:
            yield from _within(operand, depth - 1)


def _polynomial(node: Node, unknowns: Sequence[Node], depth: int) -> Polynomial | None:
    if any(node is each for each in unknowns):
        return {tuple(int(node is each) for each in unknowns): 1.0}
    if (number := number_of(node)) is not None:
        return {(0,) * len(unknowns): number}
    if not depth or not isinstance(node, Map) or node.function not in ("add", "mul", "div", "neg"):
        return None
    if node.function == "neg":
        return _times(_polynomial(node.operands[0], unknowns, depth - 1), {(0,) * len(unknowns): -1.0})
    one, other = (_polynomial(each, unknowns, depth - 1) for each in node.operands)
    if node.function == "div":
        divisor = number_of(node.operands[1])
        return _times(one, {(0,) * len(unknowns): 1 / divisor}) if divisor else None
    if node.function == "mul" or one is None or other is None:
        return _times(one, other)
    return {powers: one.get(powers, 0) + other.get(powers, 0) for powers in one | other}


def _times(one: Polynomial | None, other: Polynomial | None) -> Polynomial | None:
    if one is None or other is None:
        return None
    total: Polynomial = {}
    for (first, a), (second, b) in product(one.items(), other.items()):
        powers = tuple(map(sum, zip(first, second, strict=True)))
        total[powers] = total.get(powers, 0) + a * b
    return total


def _is_close(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=tolerance) for powers in wanted)
