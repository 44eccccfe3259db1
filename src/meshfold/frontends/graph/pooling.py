"""Pooling, as a reduction of an image's windows, which are never written out."""

import math

import numpy as np

from meshfold.dtypes import DType, f32, i64
from meshfold.errors import Error
from meshfold.frontends.graph.graph import Graph
from meshfold.frontends.graph.images import as_images, as_pixels, images_together, taps_of
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.shapes import lanes_of, round_up
from meshfold.frontends.sliding import Sliding
from meshfold.ir.functions import identity


def pool(g: Graph, x: Node, kind: str, sliding: Sliding, ceil: bool = False, counts_padding: bool = True) -> Node:
    """Each window's `max`, `mean` or, with `add`, sum. With `ceil`, a last window may hang over the end."""
    hanging = sliding
    if ceil:
        hanging = sliding._replace(after=tuple(_padding_to_ceiling(*side) for side in zip(*sliding, strict=True)))
    if min(hanging.result) < 1:
        raise Error(f"a window of {sliding.window} does not fit an image of shape {x.shape}")
    combine = "max" if kind == "max" else "add"
    working = _working_type(kind, x.dtype)
    if g.has_channels_last:
        result = _by_pixels(g, combine, x, hanging, working)
    else:
        result = _by_planes(g, combine, g.reshape(g.cast(x, working), (-1, math.prod(sliding.image))), hanging)
    if kind == "mean":
        counted = _with_padding_inside(hanging, sliding.after) if counts_padding else hanging
        counts = _by_planes(g, "add", g.constant(np.ones((1, math.prod(counted.image))), working), counted)
        counts = g.reshape(counts, hanging.result) if g.has_channels_last else counts
        result = g.map("div" if working.is_float else "quotient", result, counts)
    return g.reshape(g.cast(result, x.dtype), (*x.shape[: -len(sliding.image)], *hanging.result))


def _working_type(kind: str, dtype: DType) -> DType:
    if kind == "max":
        return dtype
    if dtype.is_float:
        return f32
    return i64 if kind == "mean" else dtype  # A sum of integers wraps, and their mean must not.


def _by_pixels(g: Graph, combine: str, x: Node, sliding: Sliding, working: DType) -> Node:
    sides = x.shape[-len(sliding.image) :]
    channels = x.shape[-len(sides) - 1] if x.rank > len(sides) else 1
    images = g.reshape(x, (-1, channels, *sides))
    batch, together = images.shape[0], images_together(g, images, sliding)
    pixels = as_pixels(g, images, sliding, together)
    taps = taps_of(g, pixels, sliding.over_batch(batch, together), identity(combine, x.dtype))
    return as_images(g, g.reduce(combine, g.cast(taps, working), [-1]), batch, sliding.result, together)


def _by_planes(g: Graph, combine: str, planes: Node, sliding: Sliding) -> Node:
    shape = planes.shape[0], math.prod(sliding.result), math.prod(sliding.window)
    plane, position, tap = lanes_of(shape)
    pixel, inside = sliding.pixel(position, tap)
    return g.reduce(combine, g.reindex(planes, shape, [plane, pixel], inside, identity(combine, planes.dtype)), [-1])


def _with_padding_inside(hanging: Sliding, after: tuple[int, ...]) -> Sliding:
    """The same windows, over an image that includes the padding which was asked for. What hangs over stays outside."""
    image = tuple(map(sum, zip(hanging.image, hanging.before, after, strict=True)))
    beyond = tuple(now - given for now, given in zip(hanging.after, after, strict=True))
    return hanging._replace(image=image, before=(0,) * len(image), after=beyond)


def _padding_to_ceiling(size: int, window: int, stride: int, before: int, after: int, dilation: int) -> int:
    """The padding after the image with which a last, partial window fits. None may start in that padding."""
    span, end = (window - 1) * dilation + 1, before + size
    last_start = round_up(end + after - span, stride)
    if last_start >= end:
        return last_start - stride + span - end
    return max(after, last_start + span - end)
