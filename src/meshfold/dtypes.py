"""Element types: their sizes, their rounding, and their bytes in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from meshfold.errors import Error, unknown
from meshfold.support.forking import cached_property

Array: TypeAlias = NDArray[Any]

EXPONENT_GROUP = 16
"""Consecutive elements of a block-float type that share an exponent byte."""

# That byte is the exponent field of the group's largest element, as an f32.
_FRACTION_BITS = 23
_EXPONENT_BIAS = 127
_NAN_EXPONENT = 255


@dataclass(frozen=True, repr=False)
class DType:
    name: str
    bits: int
    numpy_name: str
    significand: int = 0
    """Bits of precision, the leading one included; 0 for exact types."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """Types are compared by identity."""
        return as_dtype, (self.name,)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The type of arrays that hold such values outside the simulator."""
        # Planning alone never needs ml_dtypes, which is slow to import.
        library = np if hasattr(np, self.numpy_name) else import_module("ml_dtypes")
        scalar: type[np.generic] = getattr(library, self.numpy_name)
        return np.dtype(scalar)

    @property
    def is_float(self) -> bool:
        return self.significand > 0

    @property
    def is_integer(self) -> bool:
        return "int" in self.numpy_name

    @property
    def working(self) -> np.dtype[Any]:
        """The NumPy type that arithmetic on these values runs in."""
        if self.is_float:
            return np.dtype(np.float32)
        return self.numpy if self.numpy.kind == "b" else np.dtype(np.int64)

    @property
    def range(self) -> tuple[float, float]:
        """A float type's smallest normal and largest finite magnitudes."""
        limits = import_module("ml_dtypes").finfo(self.numpy)
        return float(limits.smallest_normal), float(limits.max)

    @property
    def all_ones(self) -> int:
        """The integer or truth that has every bit set."""
        return int(np.invert(np.zeros((), self.numpy)))

    @property
    def has_infinity(self) -> bool:
        return self.is_float and self.bits >= 16

    @property
    def bytes_per_element(self) -> float:
        return self.bits / 8

    def nbytes(self, elements: int) -> int:
        return math.ceil(elements * self.bytes_per_element)

    def round(self, values: Array) -> Array:
        """The nearest values that this type can hold, as a working array."""
        if self.is_integer and values.dtype.kind == "f":
            values = np.nan_to_num(values)
        return values.astype(self.numpy, copy=False).astype(self.working, copy=False)

    def rounding_error(self, values: Array) -> Array:
        """The most by which `round` can move each value."""
        if not self.is_float:
            return np.zeros((), np.float32)
        error: Array = np.maximum(np.abs(values), self.range[0]) * 2.0**-self.significand
        return error

    def encode(self, values: Array) -> Array:
        return np.ascontiguousarray(values.astype(self.numpy, copy=False)).reshape(-1).view(np.uint8)

    def decode(self, raw: Array, shape: tuple[int, ...]) -> Array:
        return raw.view(self.numpy).reshape(shape).astype(self.working)


@dataclass(frozen=True, repr=False)
class BlockFloat(DType):
    """Sign-and-magnitude mantissas; each run of 16 along the last dimension shares an exponent."""

    @property
    def bytes_per_element(self) -> float:
        return self.bits / 8 + 1 / EXPONENT_GROUP

    def round(self, values: Array) -> Array:
        return self._join(*self._split(values), values.shape)

    def rounding_error(self, values: Array) -> Array:
        # A whole step, as the largest of a group may be clipped rather than rounded up.
        exponents, mantissas = self._split(values)
        return self._join(exponents, np.ones_like(mantissas), values.shape)

    def encode(self, values: Array) -> Array:
        exponents, mantissas = self._split(values)
        codes = (np.abs(mantissas) | (mantissas < 0) << self.significand).astype(np.uint8).reshape(-1)
        if self.bits == 4:
            codes = codes[0::2] | codes[1::2] << 4
        return np.concatenate([exponents.reshape(-1), codes])

    def decode(self, raw: Array, shape: tuple[int, ...]) -> Array:
        groups = math.prod(shape) // EXPONENT_GROUP
        codes = raw[groups:].astype(np.int32)
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1)
        magnitudes = codes & (2**self.significand - 1)
        mantissas = np.where(codes >> self.significand, -magnitudes, magnitudes)
        return self._join(raw[:groups].reshape(-1, 1), mantissas.reshape(-1, EXPONENT_GROUP), shape)

    def _split(self, values: Array) -> tuple[Array, Array]:
        """Biased exponents and signed mantissas, a group a row. An infinity or a NaN makes its whole group NaN."""
        rows = np.atleast_1d(values).astype(np.float32)
        padding = [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % EXPONENT_GROUP)]
        groups = np.pad(rows, padding).reshape(-1, EXPONENT_GROUP)
        exponents = (np.abs(groups).view(np.uint32) >> _FRACTION_BITS).max(axis=1, keepdims=True).astype(np.uint8)
        limit = 2**self.significand - 1
        mantissas = np.clip(np.rint(np.nan_to_num(groups / self._step(exponents))), -limit, limit)
        return exponents, mantissas.astype(np.int32)

    def _join(self, exponents: Array, mantissas: Array, shape: tuple[int, ...]) -> Array:
        values = (mantissas * self._step(exponents)).astype(np.float32)
        width = shape[-1] if shape else 1
        return values.reshape(math.prod(shape[:-1]), -1)[:, :width].reshape(shape)

    def _step(self, exponents: Array) -> Array:
        """What the last bit of a mantissa is worth. Its first is worth 2 to the exponent."""
        last_bit = exponents.astype(np.float64) - _EXPONENT_BIAS - (self.significand - 1)
        return np.where(exponents == _NAN_EXPONENT, np.nan, 2.0**last_bit)


f32 = DType("f32", 32, "float32", 24)
f16 = DType("f16", 16, "float16", 11)
bf16 = DType("bf16", 16, "bfloat16", 8)
fp8 = DType("fp8", 8, "float8_e4m3fn", 4)
bfp8 = BlockFloat("bfp8", 8, "float32", 7)
bfp4 = BlockFloat("bfp4", 4, "float32", 3)
i8 = DType("i8", 8, "int8")
u8 = DType("u8", 8, "uint8")
i16 = DType("i16", 16, "int16")
i32 = DType("i32", 32, "int32")
i64 = DType("i64", 64, "int64")
boolean = DType("bool", 8, "bool")

DTYPES = {dtype.name: dtype for dtype in (f32, f16, bf16, fp8, bfp8, bfp4, i8, u8, i16, i32, i64, boolean)}
_ALIASES = {d.numpy_name: d for d in DTYPES.values() if not isinstance(d, BlockFloat)} | {
    "fp32": f32,
    "fp16": f16,
    "e4m3": fp8,
    "bfloat8_b": bfp8,
    "bfloat4_b": bfp4,
}


def as_dtype(spelling: object) -> DType:
    """The type meant by a name in any common spelling, or by a NumPy or torch type."""
    if isinstance(spelling, DType):
        return spelling
    if isinstance(spelling, np.dtype) and spelling.isnative and spelling.type.__name__ in _ALIASES:
        return _ALIASES[spelling.type.__name__]
    text = np.dtype(spelling).name if isinstance(spelling, type | np.dtype) else str(spelling)
    name = text.strip().lower().removeprefix("torch.")
    if found := DTYPES.get(name) or _ALIASES.get(name):
        return found
    if name == "float64":
        raise Error("float64 is not a type of any target. Convert it first, as in x.astype('float32').")
    raise unknown("type", text, DTYPES)


@dataclass(frozen=True, init=False)
class Tensor:
    """A tensor's shape and element type, without its data. A size may be an `mf.Dim`, which each call chooses."""

    shape: tuple[int, ...]
    """With the maximum in place of each size that a call chooses."""
    dtype: DType
    sizes: tuple[Any, ...] = field(repr=False)

    def __init__(self, shape: Sequence[Any], dtype: object) -> None:
        sizes = _checked_sizes(shape)
        object.__setattr__(self, "sizes", sizes)
        object.__setattr__(self, "shape", tuple(getattr(size, "max", size) for size in sizes))
        object.__setattr__(self, "dtype", as_dtype(dtype))

    def __str__(self) -> str:
        sizes = (f"({text})" if " " in text else text for text in map(str, self.sizes))
        return f"{'x'.join(sizes)}:{self.dtype}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _checked_sizes(shape: Sequence[Any]) -> tuple[Any, ...]:
    """Each is an int or a Length. That class lies in a layer above, so it is known by its `expr`."""
    with suppress(TypeError, ValueError, OverflowError):
        given = tuple(shape)
        sizes = tuple(size if hasattr(size, "expr") else int(size) for size in given)
        if sizes == given:
            return sizes
    raise Error(f"a tensor's shape is {shape!r}. Give whole numbers, as in mf.Tensor((64, 64), 'bf16').")
