"""ONNX's operators that only move elements: views, padding, gathers and scatters."""

import math

import numpy as np

from meshfold.errors import Error
from meshfold.frontends.graph import gathers, scatters
from meshfold.frontends.graph.graph import Graph, Unsupported
from meshfold.frontends.graph.importers.onnx_call import Handler, Integers, Operator
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.shapes import along, axis_of, broadcast_shape, ceil_div, lanes_of
from meshfold.ir.expr import Expr, maximum, minimum
from meshfold.ir.lengths import varies


def _reshape(op: Operator, x: Node, shape: Node, allowzero: int = 0) -> Node:
    sizes = op.integers(shape, "shape")
    return op.graph.reshape(x, [x.shape[d] if size == 0 and not allowzero else size for d, size in enumerate(sizes)])


def flatten(op: Operator, x: Node, axis: int = 1) -> Node:
    return op.graph.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(op: Operator, x: Node, axes: Integers = None) -> Node:
    ones = {d for d, size in enumerate(x.shape) if size == 1}
    gone = {axis_of(x, axis) for axis in op.integers(axes, "axes")} or ones
    return op.graph.reshape(x, [size for d, size in enumerate(x.shape) if d not in gone])


def _unsqueeze(op: Operator, x: Node, axes: Integers) -> Node:
    shape, added = list(x.shape), op.integers(axes, "axes")
    for axis in sorted(axis % (x.rank + len(added)) for axis in added):
        shape.insert(axis, 1)
    return op.graph.reshape(x, shape)


def _slice(
    op: Operator, x: Node, starts: Integers, ends: Integers, axes: Integers = None, steps: Integers = None
) -> Node:
    firsts, lasts = op.integers(starts, "start"), op.integers(ends, "end")
    sliced = op.integers(axes, "axes") or range(len(firsts))
    strides = op.integers(steps, "step") or [1] * len(firsts)
    for axis, first, last, step in zip(sliced, firsts, lasts, strides, strict=True):
        size = x.shape[axis_of(x, axis)]
        # Backwards from before the start, ONNX takes the first element, where Python takes none.
        start = first if varies([first, size]) else max(first, -size)
        x = op.graph.slice(x, axis, slice(start, last, step))
    return x


def _split(op: Operator, x: Node, split: Integers = None, axis: int = 0, num_outputs: int = 0) -> list[Node]:
    sizes, whole = op.integers(split, "sizes"), x.shape[axis_of(x, axis)]
    if sizes and sum(sizes) != whole:
        raise Error(f"the sizes {sizes} do not add up to {whole}")
    return op.graph.split(x, axis, sizes or [ceil_div(whole, op.outputs)] * op.outputs)


def _triangle(op: Operator, x: Node, k: Node | None = None, upper: int = 1) -> Node:
    *_, row, column = index = lanes_of(x.shape)
    diagonal = row + sum(op.integers(k, "diagonal"))
    return op.graph.reindex(x, x.shape, index, column >= diagonal if upper else column <= diagonal)


def _pad(
    op: Operator, x: Node, pads: Integers, value: Node | float | None = None, axes: Integers = None,
    mode: str = "constant",
) -> Node:  # fmt: skip
    g, amounts = op.graph, op.integers(pads, "padding")
    padded = [axis_of(x, axis) for axis in op.integers(axes, "axes") or range(x.rank)]
    if len(amounts) != 2 * len(padded):
        raise Error(f"it has {len(amounts)} pads, and needs two for each of {len(padded)} dimensions")
    before, after = [0] * x.rank, [0] * x.rank
    for number, axis in enumerate(padded):
        before[axis], after[axis] = amounts[number], amounts[number + len(padded)]
    if mode == "constant":
        fill = g.known(value, "value").item() if isinstance(value, Node) else value
        return g.pad(x, before, after, fill or 0.0)

    # Negative amounts crop it, before anything is repeated.
    x = g.pad(x, [min(amount, 0) for amount in before], [min(amount, 0) for amount in after])
    before, after = [max(amount, 0) for amount in before], [max(amount, 0) for amount in after]
    shape = [sum(sizes) for sizes in zip(x.shape, before, after, strict=True)]
    sides = zip(lanes_of(shape), before, x.shape, strict=True)
    return g.reindex(x, shape, [_repeated_from(at - first, size, mode) for at, first, size in sides])


def _repeated_from(at: Expr, size: int, mode: str) -> Expr:
    """The element of a dimension that a place before or after it repeats."""
    match mode:
        case "edge":
            return maximum(minimum(at, size - 1), 0)
        case "wrap":
            return at % size
        case "reflect":
            there_and_back = 2 * size - 2
            turned = at % max(there_and_back, 1)
            return minimum(turned, there_and_back - turned)
    raise Unsupported(f"its mode is {mode}")


def _tile(op: Operator, x: Node, repeats: Node) -> Node:
    counts = op.integers(repeats, "repeats")
    return op.graph.tile(x, [size * count for size, count in zip(x.shape, counts, strict=True)])


def _coordinates(g: Graph, ids: Node) -> list[Node]:
    """A tensor for each of the coordinates that lie along the last dimension."""
    if not ids.rank:
        raise Error("its indices are a scalar, and need a dimension for their coordinates")
    return [g.reshape(each, ids.shape[:-1]) for each in g.split(ids, -1, [1] * ids.shape[-1])]


def _gather_points(op: Operator, x: Node, ids: Node, batch_dims: int = 0) -> Node:
    g, shape = op.graph, ids.shape[:-1]
    batch = [g.constant(np.arange(size).reshape(along(d, len(shape)))) for d, size in enumerate(shape[:batch_dims])]
    return gathers.gather_points(g, x, [*batch, *_coordinates(g, ids)], 0)


def _scatter_points(op: Operator, x: Node, ids: Node, values: Node, reduction: str = "none") -> Node:
    return scatters.scatter_points(op.graph, x, _coordinates(op.graph, ids), values, _combine(reduction))


def _combine(reduction: str) -> str:
    if reduction not in ("none", "add", "max", "min"):
        raise Unsupported(f"it combines by {reduction}")
    return "" if reduction == "none" else reduction


def _scatter_elements(op: Operator, x: Node, ids: Node, values: Node, axis: int = 0, reduction: str = "none") -> Node:
    return scatters.scatter_elements(op.graph, x, ids, values, axis, _combine(reduction))


def _scatter_rows(
    op: Operator, x: Node, values: Node, starts: Node | None = None, axis: int = -2, mode: str = "linear"
) -> Node:
    """Each sequence's new rows go into its cache, from its own start on."""
    g, axis = op.graph, axis_of(x, axis)
    places = g.reshape(g.arange(values.shape[axis]), along(axis, x.rank))
    places = g.map("add", places, g.reshape(starts, along(0, x.rank))) if starts else places
    places = g.map("remainder", places, x.shape[axis]) if mode == "circular" else places
    return scatters.scatter_elements(g, x, g.broadcast(places, values.shape), values, axis)


OPERATORS: dict[str, Handler] = {
    "Reshape": _reshape,
    "Flatten": flatten,
    "Squeeze": squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda op, x, perm=None: op.graph.transpose(x, range(x.rank)[::-1] if perm is None else perm),
    "Expand": lambda op, x, shape: op.graph.broadcast(x, broadcast_shape(x.shape, tuple(op.integers(shape, "shape")))),
    "Concat": lambda op, *parts, axis: op.graph.concatenate(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Pad": _pad,
    "Tile": _tile,
    "Trilu": _triangle,
    "Gather": lambda op, x, ids, axis=0: gathers.gather(op.graph, x, ids, axis),
    "GatherElements": lambda op, x, ids, axis=0: gathers.gather_elements(op.graph, x, ids, axis),
    "GatherND": _gather_points,
    "ScatterND": _scatter_points,
    **dict.fromkeys(("Scatter", "ScatterElements"), _scatter_elements),
    "TensorScatter": _scatter_rows,
}
