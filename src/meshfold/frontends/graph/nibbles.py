"""Codes of 4 bits, packed ahead of time and taken apart by the kernel that multiplies them.

There are two packings, as they trade generality for speed:

    from_bytes    two rows to a byte. It gives the very codes, so they may then be offset, scaled or gathered
    from_words    eight rows to a word. It saves the mask on each code, but holds only for a product in f32
"""

import numpy as np

from meshfold.dtypes import DType, f32, i8, i32
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.nodes import Node, Pattern
from meshfold.frontends.graph.shapes import lanes_of
from meshfold.ir.expr import power_of_two

CODES = range(-8, 8)
_BITS = 4
_BASE = 1 << _BITS
_PER_WORD = i32.bits // _BITS
_TOP = _BASE ** (_PER_WORD - 1)
"""The place value of a word's top nibble."""


def from_bytes(g: Graph, codes: Node, dtype: DType, held: range) -> Node:
    """Two rows share a byte, so that a row's codes stay adjacent. Each is moved to the top of a word, sign and all."""
    offset = 0 if held[0] in CODES and held[-1] in CODES else held[0] - CODES[0]
    nibbles = g.map("sub", g.map("copy", codes, dtype=i32), offset)
    even, odd = (g.slice(nibbles, 0, slice(first, None, 2)) for first in (0, 1))
    packed = g.cast(g.map("add", g.map("and", even, _BASE - 1), g.map("mul", odd, _BASE)), i8)

    row, column = lanes_of(codes.shape)
    both = g.reindex(g.cast(packed, i32), codes.shape, [row // 2, column])
    for_even, for_odd = _TOP, _TOP // _BASE
    raising = g.add(Pattern(codes.shape, i32, (), for_even + row % 2 * (for_odd - for_even)))
    at_top = g.map("and", g.map("mul", both, raising), -_TOP)
    return g.cast(g.map("add", g.map("mul", g.cast(at_top, f32), 1 / _TOP), offset), dtype)


def from_words(g: Graph, x: Node, codes: Node) -> tuple[Node, Node]:
    """Two sides whose product is `x @ codes`. The codes are a word's signed digits, and one shift reads each.

    With a digit at the top, those below it remain as a fraction: f[k] = code[k] + f[k - 1] / 16.
    The left side makes up for that, as the sum of x[k] * code[k] is that of (x[k] - x[k + 1] / 16) * f[k].
    """
    digits = g.reshape(g.map("copy", codes, dtype=i32), (-1, _PER_WORD, codes.shape[1]))
    places = g.constant(_BASE ** np.arange(_PER_WORD)[:, None], i32)
    words = g.reduce("add", g.map("mul", digits, places), [1])
    row, column = lanes_of(codes.shape)
    raising = g.add(Pattern(codes.shape, i32, (), power_of_two((_PER_WORD - 1 - row % _PER_WORD) * _BITS)))
    raised = g.map("mul", g.reindex(words, codes.shape, [row // _PER_WORD, column]), raising)

    *others, k = lanes_of(x.shape)
    following = g.reindex(x, x.shape, [*others, k + 1], k % _PER_WORD < _PER_WORD - 1)
    left = g.map("sub", x, g.map("mul", following, 1 / _BASE))
    return left, g.map("mul", g.cast(raised, f32), 1 / _TOP)
