"""A 3x3 convolution with fewer multiplications, after Lavin and Gray (2016), at some cost in accuracy.

Each patch of the image is evaluated at a few points, as are the filters. There the convolution is one product for each
point, and the result's tile is interpolated from those. A tile of 4x4 takes 36 products in place of 144.
"""

import math

import numpy as np

from meshfold.dtypes import Array, f32
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.layers import product
from meshfold.frontends.graph.nodes import Node, Product
from meshfold.frontends.graph.shapes import ceil_div, lanes_of
from meshfold.frontends.sliding import Sliding
from meshfold.ir.lengths import varies

_TAPS = 3
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
"""By a tile's side. Infinity is one more. Points near 1 in size lose the fewest bits."""
_FEWEST_CHANNELS = 32
"""With fewer, the transforms cost what the products save."""
_FEWEST_LARGE_TILES = 12
"""Large tiles have over twice the weights of small ones, which only many tiles repay."""


def suits(x: Node, w: Node, sliding: Sliding, groups: int) -> bool:
    is_plain = sliding.window == (_TAPS, _TAPS) and {*sliding.stride, *sliding.dilation, groups} == {1}
    is_fixed = w.is_constant and not x.is_constant and not varies(x.shape)
    return is_plain and is_fixed and x.dtype is f32 and min(w.shape[:2]) >= _FEWEST_CHANNELS


def convolved(g: Graph, pixels: Node, w: Node, sliding: Sliding) -> Node:
    """From a row of channels for each pixel of a batch of images, to the same for the result."""
    (filters, channels, *_), batch = w.shape, pixels.shape[0] // math.prod(sliding.image)
    large_tiles = batch * math.prod(ceil_div(size, 4) for size in sliding.result)
    side = 4 if large_tiles >= _FEWEST_LARGE_TILES else 2
    of_patch, of_filter, to_tile = (g.constant(np.kron(each, each), f32) for each in _transforms(side))

    patches = _patches(g, pixels, sliding, side)
    at_points = g.transpose(product(g, of_patch, patches), (1, 0, 2))
    taps = g.reshape(g.transpose(w, (2, 3, 1, 0)), (_TAPS**2, channels * filters))
    # It is folded ahead of time, so its operands must not be taken for weights to quantise.
    weights = g.add(Product((of_filter.shape[0], channels * filters), f32, (of_filter, taps)))
    products = product(g, at_points, g.reshape(weights, (-1, channels, filters)))
    tiles = product(g, to_tile, g.transpose(products, (1, 0, 2)))

    down, across = (ceil_div(size, side) for size in sliding.result)
    shape = batch, *sliding.result, filters
    image, y, x, which = lanes_of(shape)
    tile = (image * down + y // side) * across + x // side
    return g.reshape(g.reindex(tiles, shape, [tile, y % side * side + x % side, which]), (-1, filters))


def _patches(g: Graph, pixels: Node, sliding: Sliding, side: int) -> Node:
    """For each tile of the result, the pixels that it needs. The last tiles may hang over the image's end."""
    reach, batch = side + _TAPS - 1, pixels.shape[0] // math.prod(sliding.image)
    after = tuple(last + -size % side for last, size in zip(sliding.after, sliding.result, strict=True))
    by_tiles = sliding._replace(window=(reach, reach), stride=(side, side), after=after).over_batch(batch)
    shape = math.prod(by_tiles.result), reach**2, pixels.shape[1]
    tile, tap, channel = lanes_of(shape)
    pixel, inside = by_tiles.pixel(tile, tap)
    return g.reindex(pixels, shape, [pixel, channel], inside)


def _transforms(side: int) -> tuple[Array, Array, Array]:
    """Along one side: those of a patch, of a filter, and to a tile. They are Toom and Cook's, transposed."""
    points = _POINTS[side]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(len(points) + 1)).T, evaluation(_TAPS), evaluation(side).T
