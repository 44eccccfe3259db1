"""Resizing, a dimension at a time: each element is a weighted sum of a few near its place in the source."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from meshfold.dtypes import Array, f32
from meshfold.frontends.graph import gathers
from meshfold.frontends.graph.graph import Graph, Unsupported
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.shapes import along, lanes_of, with_size

_REACHES = {"linear": 1, "cubic": 2}
"""How many elements on either side each filter takes."""
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Filter(NamedTuple):
    """In the words of ONNX's Resize."""

    mode: str
    transformation: str
    nearest: str
    cubic: float
    excludes_outside: bool
    antialias: bool


def resized(g: Graph, x: Node, axis: int, size: int, scale: float, how: Filter) -> Node:
    if how.mode != "nearest" and how.mode not in _REACHES:
        raise Unsupported(f"its mode is {how.mode}")
    if how.nearest not in _ROUNDINGS:
        raise Unsupported(f"it rounds by {how.nearest}")
    old = int(x.shape[axis])
    places = _places(old, size, scale, how.transformation)
    if how.mode == "nearest":
        return _taken(g, x, axis, np.clip(_ROUNDINGS[how.nearest](places), 0, old - 1).astype(np.int64))
    # To shrink without aliasing, the filter is stretched.
    stretch = min(scale, 1) if how.antialias else 1
    reach = math.ceil(_REACHES[how.mode] / stretch)
    taps = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    weights = _weights(np.abs(taps - places) * stretch, how)
    if how.excludes_outside:
        weights *= (taps >= 0) & (taps < old)
    weights /= weights.sum(0)
    wide, terms = g.cast(x, f32), []
    for positions, shares in zip(np.clip(taps, 0, old - 1), weights, strict=True):
        spread = g.constant(shares.reshape(along(axis, x.rank)), f32)
        terms.append(g.map("mul", _taken(g, wide, axis, positions), spread))
    total = reduce(partial(g.map, "add"), terms)
    return g.cast(total if x.dtype.is_float else g.map("rint", total), x.dtype)


def _places(old: int, size: int, scale: float, transformation: str) -> Array:
    """Where in the source each element of the result lies."""
    at, exact = np.arange(size, dtype=np.float64), scale * old
    centred = (at + 0.5) / scale - 0.5
    match transformation:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + old / 2 * (1 - size / exact)
        case "pytorch_half_pixel":
            return centred if size > 1 else at
        case "align_corners":
            return at * (old - 1) / (size - 1) if size > 1 else at
        case "asymmetric":
            return at / scale
    raise Unsupported(f"its coordinates are {transformation}")


def _weights(distance: Array, how: Filter) -> Array:
    if how.mode == "linear":
        return np.asarray(np.maximum(1 - distance, 0))
    # Keys's cubic convolution (1981).
    near = ((how.cubic + 2) * distance - how.cubic - 3) * distance**2 + 1
    far = how.cubic * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taken(g: Graph, x: Node, axis: int, positions: Array) -> Node:
    """Plain repeats need no table."""
    repeats = max(len(positions) // x.shape[axis], 1)
    if not np.array_equal(positions, np.arange(len(positions)) // repeats):
        return gathers.gather(g, x, g.constant(positions), axis, wraps=False)
    index = lanes_of(x.shape)
    index[axis] //= repeats
    return g.reindex(x, with_size(x.shape, axis, len(positions)), index)
