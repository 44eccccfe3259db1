"""Convolution, as a product of the filters with an image's windows. `convolution` picks one of these ways:

by stretches    an image of few channels, where movers fetch runs (`stretches.py`)
by pixels       with the channels last (`images.py`); then dense, depthwise, in groups, or as in `winograd.py`
by planes       with the channels first, everywhere else
"""

import math
from collections.abc import Sequence

from meshfold.dtypes import DType, f32
from meshfold.errors import Error
from meshfold.frontends.graph import stretches, winograd
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.images import (
    FEW_CHANNELS,
    SET,
    as_images,
    as_pixels,
    images_together,
    stored_copy,
    taps_of,
)
from meshfold.frontends.graph.layers import affine, product
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.origins import Convolution
from meshfold.frontends.graph.shapes import TILE_EDGE, along, lanes_of
from meshfold.frontends.sliding import Sliding
from meshfold.ir.expr import TRUE, all_of

_FEW_TAPS = 25
"""Up to so many, copying each pixel's taps costs less than turning the image into planes and back."""


def convolution(
    g: Graph, x: Node, w: Node, bias: Node | None, sliding: Sliding, groups: int, dtype: DType | None = None
) -> Node:
    """The result has the image's type, unless another is given."""
    channels, (filters, depth, *_) = x.shape[1], w.shape
    if depth * groups != channels or filters % groups or min(sliding.result) < 1:
        raise Error(f"filters of shape {w.shape} in {groups} groups do not fit an image of shape {x.shape}")
    layer = Convolution(x, w, bias, sliding, groups, dtype or x.dtype)
    if stretch := stretches.length_for(g, layer):
        result = stretches.convolved(g, layer, stretch)
    elif g.has_channels_last and not (g.purpose.is_for_vectors and _suits_planes(layer)):
        result = _by_pixels(g, layer)
    else:
        result = _by_planes(g, layer)
    g.origins.convolutions[result] = layer
    return result


def _suits_planes(layer: Convolution) -> bool:
    """Whether a processor's lanes had better lie along a plane's pixels than along the channels."""
    channels, (filters, depth, *window) = layer.x.shape[1], layer.w.shape
    is_awkward_by_channel = depth == 1 and (filters > channels or math.prod(window) > _FEW_TAPS)
    return layer.groups > 1 and (channels <= FEW_CHANNELS or is_awkward_by_channel)


def _by_planes(g: Graph, layer: Convolution) -> Node:
    """The filters are the rows of each product, and the result's pixels its columns."""
    x, w, bias, sliding, groups, dtype = layer
    (batch, channels, *_), (filters, depth, *_) = x.shape, w.shape
    taps = math.prod(sliding.window)
    shape = batch, groups, depth * taps, math.prod(sliding.result)
    image, group, k, position = lanes_of(shape)
    pixel, inside = sliding.pixel(position, k % taps)
    planes = g.reshape(x, (batch * channels, -1))
    windows = g.reindex(planes, shape, [image * channels + group * depth + k // taps, pixel], inside)
    y = product(g, g.reshape(w, (groups, filters // groups, -1)), windows, dtype)
    if bias:
        y = g.map("add", y, g.reshape(bias, (groups, -1, 1)))
    return g.reshape(y, (batch, filters, *sliding.result))


def _by_pixels(g: Graph, layer: Convolution) -> Node:
    """Each way takes a row of channels for each pixel of the batch, and gives a row of filters for each."""
    x, w, bias, sliding, groups, dtype = layer
    (batch, channels, *_), (filters, depth, *_) = x.shape, w.shape
    if g.purpose.is_for_vectors and channels <= FEW_CHANNELS and min(sliding.before + sliding.after) >= 0:
        x, sliding = _with_padding_written(g, x, sliding)
    together = images_together(g, x, sliding)
    pixels, over_batch = as_pixels(g, x, sliding, together), sliding.over_batch(batch, together)

    if g.purpose.uses_winograd and winograd.suits(x, w, sliding, groups):
        y = g.cast(winograd.convolved(g, pixels, w, sliding), dtype)
    elif groups == 1:
        y = _dense(g, pixels, w, over_batch, together, dtype)
    elif depth == 1:
        y = _depthwise(g, pixels, w, over_batch, dtype)
    else:
        y = _in_groups(g, pixels, w, over_batch, groups, dtype)

    y = g.reshape(y, (math.prod(over_batch.result), filters))
    if bias:
        y = g.map("add", y, bias)
    return as_images(g, y, batch, sliding.result, together)


def _with_padding_written(g: Graph, x: Node, sliding: Sliding) -> tuple[Node, Sliding]:
    """A line of a window is then one run, however few its channels."""
    padded = g.pad(x, (0, 0, *sliding.before), (0, 0, *sliding.after))
    none = (0,) * len(sliding.image)
    return padded, sliding._replace(image=padded.shape[2:], before=none, after=none)


def _filters_by_tap(g: Graph, w: Node, groups: int) -> Node:
    """A matrix for each group, with a column for each filter. Its rows have all the channels of each tap in turn."""
    filters, depth, *window = w.shape
    taps = math.prod(window)
    turned = g.transpose(g.reshape(w, (groups, filters // groups, depth, taps)), (0, 3, 2, 1))
    return g.reshape(turned, (groups, taps * depth, filters // groups))


def _dense(g: Graph, pixels: Node, w: Node, sliding: Sliding, together: int, dtype: DType) -> Node:
    filters = _filters_by_tap(g, w, 1)
    return product(g, _windows(g, pixels, sliding, together), g.reshape(filters, filters.shape[1:]), dtype)


def _windows(g: Graph, pixels: Node, sliding: Sliding, together: int) -> Node:
    """A row for each pixel of the result, which has all the channels of each tap in turn.

    A processor's product reads them where they lie, as does one whose windows are strips of tiles. Any others are
    stored, so that each is gathered and tilised by one core. The search merges that with the product where no other
    core needs them.
    """
    if sliding.is_pointwise:
        return pixels
    channels = pixels.shape[1]
    shape = math.prod(sliding.result), math.prod(sliding.window) * channels
    position, k = lanes_of(shape)

    # The taps of a line are neighbours, and can be read as one run, unless something else divides them.
    if g.purpose.is_for_vectors:
        are_taps_apart = any(sliding.before + sliding.after)
    else:
        are_taps_apart = together > 1 or channels % TILE_EDGE == 0
    if are_taps_apart or sliding.dilation[-1] > 1:
        pixel, inside = sliding.pixel(position, k // channels)
        windows = g.reindex(pixels, shape, [pixel, k % channels], inside)
    else:
        element, inside = sliding.with_channels(channels).pixel(position, k)
        # A processor has come here only if there is no padding.
        windows = g.reindex(g.reshape(pixels, (-1,)), shape, [element], TRUE if g.purpose.is_for_vectors else inside)

    are_strips = together > 1 and channels % SET == 0
    return windows if g.purpose.is_for_vectors or are_strips else stored_copy(g, windows)


def _depthwise(g: Graph, pixels: Node, w: Node, sliding: Sliding, dtype: DType) -> Node:
    """Each channel's taps, weighted by its own filter. A product would fill one column of each tile."""
    taps = taps_of(g, pixels, sliding, 0.0, repeats=w.shape[0] // pixels.shape[1])
    weights, summed = g.reshape(w, taps.shape[1:]), -1
    if g.purpose.is_for_vectors:  # Lanes lie along the last axis, so that had better be the channels.
        taps, summed = g.transpose(taps, (0, 2, 1)), 1
        weights = g.map("copy", g.transpose(weights, (1, 0)))
    terms = g.map("mul", taps, weights, dtype=f32 if dtype.is_float else dtype)
    return g.cast(g.reduce("add", terms, [summed]), dtype)


def _in_groups(g: Graph, pixels: Node, w: Node, sliding: Sliding, groups: int, dtype: DType) -> Node:
    filters, depth = _filters_by_tap(g, w, groups), w.shape[1]
    shape = groups, math.prod(sliding.result), filters.shape[1]
    group, position, k = lanes_of(shape)
    pixel, inside = sliding.pixel(position, k // depth)
    windows = g.reindex(pixels, shape, [pixel, group * depth + k % depth], inside)
    return g.transpose(product(g, windows, filters, dtype), (1, 0, 2))


def transposed_convolution(
    g: Graph, x: Node, w: Node, bias: Node | None, sliding: Sliding, extra: Sequence[int], groups: int
) -> Node:
    """A convolution of the image, with zeros between its pixels, by the filters turned round.

    `sliding` has the padding that is taken off the result, and `extra` what is added after it.
    """
    channels, filters, *window = w.shape
    if channels != x.shape[1] or groups < 1 or channels % groups:
        raise Error(f"filters of shape {w.shape} in {groups} groups do not fit an image of shape {x.shape}")
    sides = tuple((size - 1) * step + 1 for size, step in zip(sliding.image, sliding.stride, strict=True))
    shape = (*x.shape[:2], *sides)
    image, channel, *place = lanes_of(shape)
    steps = list(zip(place, sliding.stride, strict=True))
    is_pixel = all_of((at % step).equals(0) for at, step in steps)
    spaced = g.reindex(x, shape, [image, channel, *(at // step for at, step in steps)], is_pixel)

    turned = g.transpose(g.reshape(w, (groups, channels // groups, filters, -1)), (0, 2, 1, 3))
    turned = g.reshape(g.slice(turned, -1, slice(None, None, -1)), (groups * filters, channels // groups, *window))

    reach = [(size - 1) * gap for size, gap in zip(window, sliding.dilation, strict=True)]
    before = tuple(whole - taken for whole, taken in zip(reach, sliding.before, strict=True))
    after = tuple(whole - taken + more for whole, taken, more in zip(reach, sliding.after, extra, strict=True))
    by_ones = sliding._replace(image=sides, stride=(1,) * len(sides), before=before, after=after)
    return convolution(g, spaced, turned, bias, by_ones, groups)


def batch_norm(
    g: Graph, x: Node, weight: Node | None, bias: Node | None, centre: Node, variance: Node, eps: float
) -> Node:
    """After a convolution with constant filters, it is folded into them."""
    scale = affine(g, g.map("rsqrt", g.map("add", g.cast(variance, f32), eps)), weight, None)
    shift = affine(g, g.map("neg", scale), centre, bias)
    layer = g.origins.convolutions.get(x)
    if not layer or not layer.w.is_constant or not scale.is_constant:
        by_channel = along(0, x.rank - 1)
        return affine(g, x, g.reshape(scale, by_channel), g.reshape(shift, by_channel))
    w = layer.w
    scaled = g.cast(g.map("mul", g.cast(w, f32), g.reshape(scale, along(0, w.rank))), w.dtype)
    shifted = affine(g, scale, layer.bias, shift) if layer.bias else shift
    return convolution(g, layer.x, scaled, g.cast(shifted, w.dtype), layer.sliding, layer.groups, layer.dtype)
