"""How images lie, for the layers that slide windows over them.

Where movers fetch runs of elements, and on processors, the channels come last: a pixel is then one run, and a row of
a window often is. Results are still given channels first, as views that the next layer's own transpose undoes.

If the batch allows, images lie in sets of half a tile's rows, with each pixel of the whole set together. A window
then slides by half tiles, so no tensor need leave its tiles, or its narrow type.
"""

import math

from meshfold.frontends.graph.fusion import stored
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.nodes import Map, Node, Reindex, Shape
from meshfold.frontends.graph.shapes import TILE_EDGE, lanes_of
from meshfold.frontends.sliding import Sliding
from meshfold.ir.lengths import Size, varies

SET = TILE_EDGE // 2
FEW_CHANNELS = 8
"""A pixel of no more is too short a run to be worth a request, or to be aligned."""


def images_together(g: Graph, x: Node, sliding: Sliding) -> int:
    """Images stay as they lie. If they must be copied anyway, they go in sets for windows that overlap."""
    if lying := g.images_together(x):
        return lying
    is_copied = isinstance(stored(g.channels_last(x)), Reindex) or x.shape[1] == 1
    if not is_copied or not g.moves_by_runs or varies(x.shape) or x.is_constant:
        return 1
    fills_sets = x.shape[0] % (SET * g.purpose.batch_parts) == 0
    return SET if fills_sets and sliding.overlaps else 1


def as_pixels(g: Graph, x: Node, sliding: Sliding, together: int) -> Node:
    """A row of channels for each pixel.

    An image that does not lie so is copied, as windows read it many times. So is one that others read too, which
    may want it in tiles where windows want rows. If none does, whatever computes the image writes this copy alone.
    """
    channels, turned = x.shape[1], g.channels_last(x, together)
    must_be_turned = isinstance(stored(turned), Reindex) and not turned.is_constant
    has_windows = not sliding.is_pointwise
    if must_be_turned or (has_windows and together > 1):
        g.barriers.add(stored(turned))
        if together > 1 and channels % SET == 0:
            g.widths[stored(turned)] = channels
    elif has_windows and g.moves_by_runs:
        turned = stored_copy(g, turned)
    elif has_windows and not turned.is_constant:
        g.barriers.add(stored(turned))
    return g.reshape(turned, (-1, channels))


def as_images(g: Graph, pixels: Node, batch: Size, sides: tuple[int, ...], together: int) -> Node:
    """The inverse of `as_pixels`."""
    return g.channels_first(g.reshape(pixels, channels_last_shape(batch, sides, together)), together)


def channels_last_shape(batch: Size, sides: tuple[int, ...], together: int) -> Shape:
    return batch // together, *sides[:-1], sides[-1] * together, -1


def taps_of(g: Graph, pixels: Node, sliding: Sliding, fill: float, repeats: int = 1) -> Node:
    """By pixel of the result, by channel, of which each may repeat, and by tap."""
    shape = math.prod(sliding.result), pixels.shape[1] * repeats, math.prod(sliding.window)
    position, channel, tap = lanes_of(shape)
    pixel, inside = sliding.pixel(position, tap)
    return g.reindex(pixels, shape, [pixel, channel // repeats], inside, fill)


def stored_copy(g: Graph, x: Node) -> Node:
    """A tensor of its own, so that others who read `x` have no say in its layout."""
    if x.is_constant or not g.purpose.fuses:
        return x
    return g.barrier(g.add(Map(x.shape, x.dtype, (x,), "copy")))
