"""ONNX's operators on images: those that slide a window, and `Resize`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from meshfold.errors import Error
from meshfold.frontends.graph import convolutions, pooling, resampling
from meshfold.frontends.graph.graph import Unsupported
from meshfold.frontends.graph.importers.onnx_call import Handler, Operator
from meshfold.frontends.graph.nodes import Node
from meshfold.frontends.graph.shapes import axis_of
from meshfold.frontends.sliding import Sliding
from meshfold.ir.lengths import Size

_SAME = ("SAME_UPPER", "SAME_LOWER")


def _sliding(
    x: Node, kernel_shape: Sequence[int] = (), auto_pad: str = "NOTSET", pads: Sequence[int] = (),
    strides: Sequence[int] = (), dilations: Sequence[int] = (), **others: Any,
) -> Sliding:  # fmt: skip
    if others:
        raise Unsupported(f"it has the attribute {', '.join(others)}")
    if auto_pad not in ("NOTSET", "VALID", "", *_SAME):
        raise Unsupported(f"its auto_pad is {auto_pad}")
    image, rank = x.shape[2:], x.rank - 2
    window, amounts = tuple(kernel_shape), tuple(pads or [0] * 2 * rank)
    steps, gaps = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
    sliding = Sliding(image, window, steps, amounts[:rank], amounts[rank:], gaps)
    if rank < 1 or any(len(sides) != rank for sides in sliding) or min(*window, *steps, *gaps) < 1:
        given = f"a window of {window}, strides of {steps}, dilations of {gaps} and pads of {amounts}"
        raise Error(f"{given} cannot slide over images of shape {x.shape}")
    if auto_pad not in _SAME:
        return sliding
    # The result has a pixel for every stride that starts within the image.
    sides = zip(image, window, steps, gaps, strict=True)
    totals = [max((size - 1) // step * step + (taps - 1) * gap + 1 - size, 0) for size, taps, step, gap in sides]
    return _with_padding(sliding, totals, more_before=auto_pad == "SAME_LOWER")


def _with_padding(sliding: Sliding, totals: Sequence[int], more_before: bool) -> Sliding:
    """Each total is shared between the two ends. One that is negative goes to the far end."""
    before = tuple(max(0, (total + more_before) // 2) for total in totals)
    after = tuple(total - first for total, first in zip(totals, before, strict=True))
    return sliding._replace(before=before, after=after)


def _convolution(op: Operator, x: Node, w: Node, bias: Node | None = None, group: int = 1, **window: Any) -> Node:
    window["kernel_shape"] = w.shape[2:]
    return convolutions.convolution(op.graph, x, w, bias, _sliding(x, **window), group)


def _transposed_convolution(
    op: Operator, x: Node, w: Node, bias: Node | None = None, group: int = 1, output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (), auto_pad: str = "NOTSET", **window: Any,
) -> Node:  # fmt: skip
    window["kernel_shape"] = w.shape[2:]
    sliding, rank = _sliding(x, **window), x.rank - 2
    extra = output_padding or (0,) * rank
    if output_shape or auto_pad in _SAME:
        wanted = output_shape[-rank:] or [size * step for size, step in zip(sliding.image, sliding.stride, strict=True)]
        sides = zip(sliding.image, sliding.window, sliding.stride, sliding.dilation, extra, strict=True)
        uncut = [(size - 1) * step + (taps - 1) * gap + 1 + more for size, taps, step, gap, more in sides]
        totals = [whole - kept for whole, kept in zip(uncut, wanted, strict=True)]
        sliding = _with_padding(sliding, totals, more_before=auto_pad != "SAME_UPPER")
    return convolutions.transposed_convolution(op.graph, x, w, bias, sliding, extra, group)


def _pool(
    kind: str, op: Operator, x: Node, ceil_mode: int = 0, count_include_pad: int = 0, storage_order: int = 0,
    **window: Any,
) -> Node:  # fmt: skip
    ceil = bool(ceil_mode) and window.get("auto_pad", "NOTSET") == "NOTSET"
    return pooling.pool(op.graph, x, kind, _sliding(x, **window), ceil, bool(count_include_pad))


def _resize(
    op: Operator, x: Node, roi: Node | None = None, scales: Node | None = None, sizes: Node | None = None,
    axes: Sequence[int] = (), mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
    antialias: int = 0, keep_aspect_ratio_policy: str = "stretch", extrapolation_value: float = 0,
) -> Node:  # fmt: skip
    if op.opset < 11:  # Its second input was then the scales, and it had one way to place pixels.
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    if coordinate_transformation_mode == "tf_crop_and_resize":
        raise Unsupported("it crops")
    how = resampling.Filter(
        mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, bool(exclude_outside), bool(antialias)
    )
    resized = [axis_of(x, axis) for axis in axes or range(x.rank)]
    old = [x.shape[axis] for axis in resized]
    if 0 in old:
        raise Unsupported("its input is empty")
    if sizes and sizes.size:
        new, factors = _to_sizes(old, op.integers(sizes, "size"), keep_aspect_ratio_policy)
    elif scales:
        factors = op.graph.known(scales, "scale").ravel().tolist()
        new = [_scaled(size, factor) for size, factor in zip(old, factors, strict=True)]
    else:
        raise Error("it has neither scales nor sizes")
    for axis, size, factor in zip(resized, new, factors, strict=True):
        if factor != 1:
            x = resampling.resized(op.graph, x, axis, size, factor, how)
    return x


def _to_sizes(old: Sequence[Size], wanted: list[Size], policy: str) -> tuple[list[Size], list[float]]:
    """The new sizes, and the factors that give them. Only a dimension that stays as it is may vary."""
    factors = [1.0 if new == size else int(new) / int(size) for size, new in zip(old, wanted, strict=True)]
    if policy == "stretch":
        return wanted, factors
    common = min(factors) if policy == "not_larger" else max(factors)
    return [int(common * size + 0.5) for size in old], [common] * len(old)


def _scaled(size: Size, factor: float) -> Size:
    """In f32, as the factor is one."""
    return size if factor == 1 else int(np.float32(factor) * np.float32(size))


OPERATORS: dict[str, Handler] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "mean"),
    "Resize": _resize,
}
