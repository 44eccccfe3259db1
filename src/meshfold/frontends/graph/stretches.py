"""Convolution of an image of few channels, where movers fetch runs. A pixel is too short a run, so planes stay whole.

A row of the product is a *stretch* of neighbouring pixels of the result. Its window is one aligned *piece* of each line
of the image that those need. Each pixel of the stretch has the filters, shifted to its own place, among zeros:

                                      | a 0 |
    (y0 y1) = (x0 x1 x2 x3 x4 x5)  @  | b 0 |      for the filter (a b c), a stride of 2 and a stretch of 2
                                      | c a |
                                      | 0 b |
                                      | 0 c |
                                      | 0 0 |
"""

import math
from typing import NamedTuple

from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.images import FEW_CHANNELS, SET, channels_last_shape, images_together, stored_copy
from meshfold.frontends.graph.layers import product
from meshfold.frontends.graph.nodes import Node, Reindex, Shape
from meshfold.frontends.graph.origins import Convolution
from meshfold.frontends.graph.shapes import TILE_EDGE, lanes_of, round_up
from meshfold.frontends.sliding import Sliding
from meshfold.ir.lengths import varies


def length_for(g: Graph, layer: Convolution) -> int:
    """How many pixels make a stretch, so that each piece starts aligned. It is 0 if another way suits the layer."""
    x, w, sliding = layer.x, layer.w, layer.sliding
    if not g.moves_by_runs or layer.groups != 1 or not w.is_constant or x.is_constant or varies(x.shape):
        return 0
    is_planar = isinstance(g.channels_last(x), Reindex) or x.shape[1] == 1
    if x.shape[1] > FEW_CHANNELS or not is_planar:
        return 0
    aligned, width, stride = g.aligned_lanes(x.dtype), sliding.result[-1], sliding.stride[-1]
    fewest = aligned // math.gcd(aligned, stride)
    if width % fewest:
        return 0
    # Windows that overlap are read again and again, unless each stretch is longer than what they share.
    overlaps = (sliding.window[-1] - 1) * sliding.dilation[-1] >= stride
    is_short = fewest * stride < TILE_EDGE
    return 2 * fewest if overlaps and is_short and width % (2 * fewest) == 0 else fewest


def convolved(g: Graph, layer: Convolution, stretch: int) -> Node:
    x, w, bias, sliding, _, dtype = layer
    batch, filters = x.shape[0], w.shape[0]
    lines, pieces, skipped = _cut_lines(g, x, sliding, stretch)
    shifted = _shifted_filters(g, w, sliding, stretch, pieces.length, skipped)
    down, together = _down_the_lines(sliding, x.shape[1]), images_together(g, x, sliding)

    # The product's elements come in four parts, of which the middle two are in the wrong order for an image.
    if together > 1:
        windows = _pieces_by_strips(g, lines, down, pieces)
        parts: Shape = windows.shape[0] // together, together, stretch, filters
    elif pieces.step % TILE_EDGE == pieces.length % TILE_EDGE == 0:
        windows = _pieces_by_tiles(g, lines, down.over_batch(batch), pieces)
        parts = 1, *windows.shape[:2], stretch * filters
    else:
        windows = _pieces_by_runs(g, lines, down.over_batch(batch), pieces)
        parts = 1, 1, windows.shape[0], stretch * filters

    y = product(g, windows, shifted, dtype)
    if bias:
        y = g.map("add", y, g.map("copy", g.tile(bias, (stretch * filters,))))
    return g.channels_first(g.swapped(y, parts, channels_last_shape(batch, sliding.result, together)), together)


class _Pieces(NamedTuple):
    """Of each line of an image."""

    start: int
    step: int
    length: int
    number: int

    @property
    def span(self) -> int:
        """From the start of the first to the end of the last."""
        return (self.number - 1) * self.step + self.length


def _cut_lines(g: Graph, x: Node, sliding: Sliding, stretch: int) -> tuple[Node, _Pieces, int]:
    """The image as a row for each line; its pieces; and how many elements of a piece come before its first window."""
    size, taps, stride, before, _, dilation = (sides[-1] for sides in sliding)
    aligned, width = g.aligned_lanes(x.dtype), sliding.result[-1]
    lead = round_up(before, aligned)
    skipped = lead - before
    length = round_up(skipped + (stretch - 1) * stride + (taps - 1) * dilation + 1, aligned)

    # The lines are padded by whole tiles, so that no piece is cut short.
    left = round_up(lead, TILE_EDGE)
    last_end = (width - stretch) * stride - lead + length
    right = round_up(max(last_end - size, 0), TILE_EDGE) + -size % aligned
    lines = stored_copy(g, g.pad_along(g.reshape(x, (-1, size)), 1, left, right))
    return lines, _Pieces(left - lead, stretch * stride, length, width // stretch), skipped


def _shifted_filters(g: Graph, w: Node, sliding: Sliding, stretch: int, length: int, skipped: int) -> Node:
    """A row for each element of a window's pieces, and a column for each filter of each pixel of a stretch."""
    filters, channels = w.shape[:2]
    taps, stride, dilation = sliding.window[-1], sliding.stride[-1], sliding.dilation[-1]
    shape = channels * math.prod(sliding.window[:-1]), length, stretch, filters
    line, element, pixel, which = lanes_of(shape)
    reach = element - pixel * stride - skipped
    is_tap = (reach >= 0) & (reach < taps * dilation) & (reach % dilation).equals(0)
    shifted = g.reindex(g.reshape(w, (filters, -1, taps)), shape, [which, line, reach // dilation], is_tap)
    return g.reshape(shifted, (-1, stretch * filters))


def _down_the_lines(sliding: Sliding, channels: int) -> Sliding:
    """How a window takes whole lines: those of every channel, and then as it slides along all but the last side."""
    all_channels = Sliding((channels,), window=(channels,), stride=(1,), before=(0,), after=(0,), dilation=(1,))
    return Sliding(*(first + sides[:-1] for first, sides in zip(all_channels, sliding, strict=True)))


def _pieces_by_runs(g: Graph, lines: Node, down: Sliding, pieces: _Pieces) -> Node:
    """A row for each stretch of the result, which has its piece of each line that it needs."""
    shape = (math.prod(down.result) * pieces.number, math.prod(down.window) * pieces.length)
    position, k = lanes_of(shape)
    line, inside = down.pixel(position // pieces.number, k // pieces.length)
    column = pieces.start + position % pieces.number * pieces.step + k % pieces.length
    return stored_copy(g, g.reindex(lines, shape, [line, column], inside))


def _pieces_by_tiles(g: Graph, lines: Node, down: Sliding, pieces: _Pieces) -> Node:
    """The same as a matrix for each place in a line. Whole lines are gathered, and the pieces are tiles of those."""
    count, needed = math.prod(down.result), math.prod(down.window)
    span = pieces.span
    shape = (count, needed * span)
    position, k = lanes_of(shape)
    line, inside = down.pixel(position, k // span)
    gathered = stored_copy(g, g.reindex(lines, shape, [line, pieces.start + k % span], inside))
    stack = (pieces.number, count, needed * pieces.length)
    place, position, k = lanes_of(stack)
    return g.reindex(gathered, stack, [position, k // pieces.length * span + place * pieces.step + k % pieces.length])


def _pieces_by_strips(g: Graph, lines: Node, down: Sliding, pieces: _Pieces) -> Node:
    """The same for images in sets. The lines are put in that order, and each piece of a set is a strip of those."""
    per_image = math.prod(down.image)
    span = pieces.span
    sets = g.reshape(g.stride(lines, 1, pieces.start, span), (-1, SET, per_image, span))
    in_sets = stored_copy(g, g.reshape(g.transpose(sets, (0, 2, 1, 3)), (-1, span)))

    down = down.over_batch(lines.shape[0] // per_image // SET)
    shape = math.prod(down.result) * pieces.number * SET, math.prod(down.window) * pieces.length
    position, k = lanes_of(shape)
    stretch = position // SET
    line, inside = down.pixel(stretch // pieces.number, k // pieces.length)
    column = stretch % pieces.number * pieces.step + k % pieces.length
    return g.reindex(in_sets, shape, [line * SET + position % SET, column], inside)
