"""Weights that are small integers with scales. They stay narrow in memory, and are widened where they are used."""

from meshfold.dtypes import DType, bfp4, bfp8, f32, i8, i32
from meshfold.frontends.graph import nibbles
from meshfold.frontends.graph.folding import number_of, value_of
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.nodes import Map, Node, Reindex, Shape, Widen, dimension
from meshfold.frontends.graph.shapes import lanes_of

GROUP = 32
"""Along a product's depth, so many weights of 4 bits share a scale. Those of 8 have one for each column."""
_SYMMETRIC_BYTE = range(-127, 128)
"""The codes that bfp8 holds exactly."""


def widened(g: Graph, codes: Node, dtype: DType, held: range | None = None) -> Node:
    """Integers as floats. `held` has the values that a weight's may have, if it is absent."""
    if not codes.is_constant or not codes.size or (codes.is_absent and not held):
        return g.cast(codes, dtype)
    held = held or _range_of(codes)
    if g.moves_by_runs:  # No unit takes integers, but a block float holds them exactly.
        exact = (each for each in (bfp4, bfp8) if max(-held[0], held[-1]) < 2**each.significand)
        return g.cast(g.cast(codes, next(exact, codes.dtype)), dtype)
    if codes.rank == 2 and codes.shape[0] % 2 == 0 and len(held) <= len(nibbles.CODES):
        return nibbles.from_bytes(g, codes, dtype, held)
    return g.cast(codes, dtype)


def _range_of(codes: Node) -> range:
    values = value_of(codes)
    return range(int(values.min()), int(values.max()) + 1)


def dequantised(g: Graph, codes: Node, scale: Node, zero: Node | None = None) -> Node:
    """`(codes - zero) * scale`, of which the last two broadcast."""
    if zero and number_of(zero) == 0:
        zero = None
    if zero and (centred := _centred(g, codes, zero)):
        codes, zero = centred, None
    values = widened(g, codes, scale.dtype) if codes.dtype.is_integer else g.cast(codes, scale.dtype)
    if zero:
        values = g.map("sub", values, g.cast(zero, scale.dtype))
    return g.map("mul", values, scale)


def _centred(g: Graph, codes: Node, zero: Node) -> Node | None:
    """`codes - zero` ahead of time, if both are at hand and that still fits a byte."""
    are_known = all(each.is_constant and not each.is_absent and each.dtype.is_integer for each in (codes, zero))
    if not are_known or codes.dtype.bits != 8 or not codes.size:
        return None
    centred = g.map("sub", g.map("copy", codes, dtype=i32), g.map("copy", zero, dtype=i32))
    held = _range_of(centred)
    return g.cast(centred, i8) if held[0] in _SYMMETRIC_BYTE and held[-1] in _SYMMETRIC_BYTE else None


def by_group(g: Graph, values: Node, shape: Shape, group: int) -> Node:
    """Scales or zero points for each element of a matrix, from a row of them for every so many of its rows."""
    row, column = lanes_of(shape)
    return g.reindex(g.reshape(values, (-1, shape[1])), shape, [row // group, column])


def _largest_code(bits: int) -> int:
    """Codes are symmetric about zero, so the lowest integer of the type goes unused."""
    return (1 << bits - 1) - 1


def codes_and_scales(g: Graph, weight: Node, bits: int) -> tuple[Node, Node]:
    """For a matrix, rounded to the nearest. Each group's largest magnitude gets the largest code."""
    (depth, columns), most = weight.shape, _largest_code(bits)
    group = GROUP if bits == 4 and depth % GROUP == 0 else depth
    grouped = g.reshape(g.cast(weight, f32), (-1, group, columns))
    largest = g.reduce("max", g.map("abs", grouped), [1], keep=True)
    scales = g.cast(g.map("max", g.map("div", largest, most), weight.dtype.range[0]), weight.dtype)
    rounded = g.map("rint", g.map("div", grouped, g.cast(scales, f32)))
    codes = g.cast(g.map("min", g.map("max", rounded, -most), most), i8)
    return g.reshape(codes, weight.shape), by_group(g, scales, weight.shape, group)


def as_stored(g: Graph, x: Node, weight: Node) -> tuple[Node, Node]:
    """Two sides that have the same product, the right one in the integers that the user asks for, if any."""
    is_matrix = weight.is_constant and weight.rank == 2 and weight.dtype.is_float and min(weight.shape) > 1
    if not is_matrix:
        return x, weight
    name = g.name_of(weight)
    bits = g.purpose.integer_bits(name)
    if not bits:
        return x, weight
    g.quantised.append(name)
    codes, scales = codes_and_scales(g, weight, bits)
    if g.purpose.is_for_vectors and bits == 4 and x.dtype is weight.dtype is f32 and weight.shape[0] % GROUP == 0:
        x, fractions = nibbles.from_words(g, x, codes)
        return x, g.map("mul", fractions, scales)
    most = _largest_code(bits)
    return x, g.map("mul", widened(g, codes, weight.dtype, range(-most, most + 1)), scales)


def scaled_by_column(g: Graph, weight: Node) -> tuple[Node, Node | None]:
    """A scale that is the same all down a column can wait until the product is summed."""
    if not (weight.is_widened_weight and isinstance(weight, Map) and weight.function == "mul" and weight.rank == 2):
        return weight, None
    codes, scale = weight.operands
    is_by_column = isinstance(scale, Reindex) and all(str(dimension(0)) not in x.variables for x in scale.expressions)
    return (codes, g.slice(scale, 0, slice(1))) if is_by_column and isinstance(codes, Widen) else (weight, None)
