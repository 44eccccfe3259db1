"""ONNX's operators on quantised tensors."""

from functools import partial

import numpy as np
from onnx import TensorProto

from meshfold.dtypes import f32, i8, i32
from meshfold.errors import Error
from meshfold.frontends.graph import layers, quantised
from meshfold.frontends.graph.graph import Graph, Unsupported
from meshfold.frontends.graph.importers.onnx_call import Handler, Operator, element_type
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.shapes import along, axis_of, ceil_div, lanes_of, with_size


def _spread(g: Graph, given: Node, x: Node, axis: int, block_size: int) -> Node:
    """A scale or a zero point, so that it broadcasts."""
    if given.size == 1:
        return g.reshape(given, ())
    axis = axis_of(x, axis)
    if not block_size:
        return g.reshape(given, along(axis, x.rank))
    needed = with_size(x.shape, axis, ceil_div(x.shape[axis], block_size))
    if given.shape != needed:
        raise Error(f"blocks of {block_size} need scales and zero points of shape {needed}, and not {given.shape}")
    index = lanes_of(x.shape)
    index[axis] //= block_size
    return g.reindex(given, x.shape, index)


def _dequantise(
    op: Operator, x: Node, scale: Node, zero: Node | None = None, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> Node:  # fmt: skip
    spread = partial(_spread, op.graph, x=x, axis=axis, block_size=block_size)
    values = quantised.dequantised(op.graph, x, spread(scale), zero and spread(zero))
    return op.converted(values, element_type(output_dtype)) if output_dtype else values


def _quantise(
    op: Operator, x: Node, scale: Node, zero: Node | None = None, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, saturate: int = 1, precision: int = 0,
) -> Node:  # fmt: skip
    g, spread = op.graph, partial(_spread, op.graph, x=x, axis=axis, block_size=block_size)
    dtype = zero.dtype if zero else element_type(output_dtype or TensorProto.UINT8)
    steps = g.map("div", g.cast(x, f32), g.cast(spread(scale), f32))
    if not dtype.is_float:
        steps = g.map("rint", steps)
    if zero:
        steps = g.map("add", steps, g.cast(spread(zero), f32))
    if dtype.is_float:
        return op.converted(steps, dtype, saturate)
    limits = np.iinfo(dtype.numpy)
    held = (zero and g.origins.code_ranges.get(zero)) or range(limits.min, limits.max + 1)
    return g.cast(layers.clip(g, steps, held[0], held[-1]), dtype)


def _integer_product(op: Operator, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    g = op.graph
    a, b = g.cast(a, i32), g.cast(b, i32)
    if a_zero:
        by_row = g.reshape(a_zero, (-1, 1)) if a_zero.rank == 1 else a_zero
        a = g.map("sub", a, g.cast(by_row, i32))
    if b_zero:
        b = g.map("sub", b, g.cast(b_zero, i32))
    return layers.matmul(g, a, b)


def product_of_few_bits(
    op: Operator, a: Node, packed: Node, scales: Node, zeros: Node | None = None, order: Node | None = None,
    bias: Node | None = None, *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
) -> Node:  # fmt: skip
    """ONNX Runtime's MatMulNBits. Its codes, scales and zero points all lie column by column."""
    if order or bits not in (2, 4, 8):
        raise Unsupported("its blocks are reordered" if order else f"it has {bits} bits")
    if min(K, N, block_size) < 1:
        raise Error(f"K is {K}, N is {N} and block_size is {block_size}, but each must be 1 or more")
    g, blocks, middle = op.graph, ceil_div(K, block_size), 1 << bits - 1

    def unpacked(node: Node, count: int) -> Node:
        """For each column, so many codes about zero. The first lies in the low bits of its byte."""
        if node.size % N or node.size // N * 8 < count * bits:
            raise Error(f"{node.size} bytes are not {N} columns of {count} codes of {bits} bits")
        octets = g.known(node, "weight").reshape(N, -1, 1).astype(np.int16)
        codes = (octets >> np.arange(0, 8, bits)) % (1 << bits)
        return g.named(g.name_of(node), g.constant(codes.reshape(N, -1)[:, :count].T - middle, i8))

    def for_each_code(by_block: Node) -> Node:
        return quantised.by_group(g, by_block, (K, N), block_size)

    weight = quantised.widened(g, unpacked(packed, K), a.dtype)
    if zeros and zeros.dtype.is_float:
        about_zero = g.map("sub", g.reshape(zeros, (N, blocks)), middle)
        weight = g.map("sub", weight, for_each_code(g.transpose(about_zero, (1, 0))))
    elif zeros:
        weight = g.map("sub", weight, g.cast(for_each_code(unpacked(zeros, blocks)), a.dtype))
    weight = g.map("mul", weight, for_each_code(g.transpose(g.reshape(scales, (N, blocks)), (1, 0))))
    product = layers.matmul(g, a, weight)
    return g.map("add", product, bias) if bias else product


OPERATORS: dict[str, Handler] = {
    "QuantizeLinear": _quantise,
    "DequantizeLinear": _dequantise,
    "MatMulInteger": _integer_product,
}
