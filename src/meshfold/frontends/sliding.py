"""The index arithmetic of a window that slides over an image of any rank, whose pixels are numbered in one row."""

import math
from typing import Any, NamedTuple


class Sliding(NamedTuple):
    """Each field has a number for each of the image's dimensions. `before` and `after` are its padding."""

    image: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def result(self) -> tuple[int, ...]:
        """The sides of the image that it makes."""
        sides = []
        for size, window, stride, before, after, dilation in zip(*self, strict=True):
            span = (window - 1) * dilation + 1
            sides.append((before + size + after - span) // stride + 1)
        return tuple(sides)

    @property
    def is_pointwise(self) -> bool:
        return {*self.window, *self.stride} == {1} and {*self.before, *self.after} == {0}

    @property
    def overlaps(self) -> bool:
        sides = zip(self.window, self.dilation, self.stride, strict=True)
        return any((size - 1) * gap >= step for size, gap, step in sides)

    def over_batch(self, count: int, together: int = 1) -> "Sliding":
        """For so many images, one after another. Or in sets, where each pixel is that of so many images in turn."""
        sets, images = (count // together, 1, 1, 0, 0, 1), (together, 1, 1, 0, 0, 1)
        sides = zip(sets, self, images, strict=True)
        return Sliding(*((first, *rest, last) if together > 1 else (first, *rest) for first, rest, last in sides))

    def with_channels(self, count: int) -> "Sliding":
        """For an image whose last dimension has so many elements for each pixel. It must not be dilated."""
        image, window, stride, before, after = ((*sizes[:-1], sizes[-1] * count) for sizes in self[:-1])
        return Sliding(image, window, stride, before, after, self.dilation)

    def pixel(self, position: Any, tap: Any) -> tuple[Any, Any]:
        """For a pixel of the result and an element of its window: the image's pixel, and whether there is one.

        Both are the DSL's indices, or both are expressions.
        """
        pixel, inside, result = position * 0, position >= 0, self.result
        for side, size in enumerate(self.image):
            line = position // math.prod(result[side + 1 :])
            pitch = math.prod(self.image[side + 1 :])
            in_window = tap // math.prod(self.window[side + 1 :]) % self.window[side]
            shift = in_window * self.dilation[side] - self.before[side]
            at = line % result[side] * self.stride[side] + shift
            inside &= (at >= 0) & (at < size)
            # Without the remainder, the lines cancel wherever this is a plain shift of the position.
            place = line - position // math.prod(result[side:]) * result[side] if side else line
            pixel += (place * self.stride[side] + shift) * pitch
        return pixel, inside
