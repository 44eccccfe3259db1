"""The values of `-i`, and the other flags that take NAME=VALUE."""

import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error
from meshfold.ir.lengths import Dim, Lengths, capacity, sizes_at
from meshfold.search.placements import EVERY_TENSOR
from meshfold.support.documents import parse_sides, parse_value

_TENSOR = re.compile(
    r"(?P<shape>\d[\d_]{0,30}(?:\s*[x×]\s*\d[\d_]{0,30})*)\s*(?::(?P<dtype>[^:]+)(?::(?P<range>.*))?)?"  # noqa: RUF001
)
_WORDS = {"true": True, "false": False, "none": None}
_RANGES = {"b": (0, 1), "i": (-8, 7), "u": (0, 15)}
"""Of random integers, by NumPy's letter for their kind."""


def pairs(flag: str, texts: Iterable[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if not name or not equals:
            raise Error(f"{flag} {text}: expected NAME=VALUE.")
        if found.setdefault(name, value) != value:
            raise Error(f"{flag} gives {name} twice, as {found[name]} and as {value}. Keep one.")
    return found


def settings(flag: str, texts: Iterable[str] | None) -> dict[str, Any]:
    """Dotted keys of a plan or of a machine, with their values."""
    given = pairs(flag, texts).items()
    return {key: text if _is_place(key, text) else parse_value(text) for key, text in given}


def _is_place(key: str, text: str) -> bool:
    """One in the first column, such as `0x3`, which TOML would read as a number."""
    return key.rpartition(".")[2] in ("swap_from", "at") and text.startswith("0x")


def counts(flag: str, texts: Iterable[str] | None) -> dict[str, int]:
    given = pairs(flag, texts)
    for name, text in given.items():
        if not re.fullmatch(r"\d[\d_]{0,18}(?<!_)", text) or "__" in text:
            raise Error(f"{flag} {name}={text}: expected a whole number, as in {flag} tokens=512.")
    return {name: int(text) for name, text in given.items()}


def layouts(texts: Iterable[str] | None) -> dict[str, str]:
    return pairs("--layout", [text if "=" in text else f"{EVERY_TENSOR}={text}" for text in texts or ()])


@dataclass(frozen=True)
class RandomTensor:
    """Standard normal, or integers drawn evenly from a range. Nothing is drawn until `fill`."""

    tensor: Tensor
    bounds: tuple[int, int] | None

    @staticmethod
    def like(tensor: Tensor, limit: int = 0) -> "RandomTensor":
        """With a `limit`, indices below it."""
        if limit and not tensor.dtype.is_float:
            return RandomTensor(tensor, (0, min(limit, 1 << tensor.dtype.bits - 1) - 1))
        return RandomTensor(tensor, _RANGES.get(tensor.dtype.numpy.kind) if not tensor.dtype.is_float else None)

    def at(self, lengths: Lengths) -> "RandomTensor":
        return RandomTensor(Tensor(sizes_at(self.tensor.sizes, lengths), self.tensor.dtype), self.bounds)

    def fill(self, name: str, seed: int) -> Array:
        generator, dtype = np.random.default_rng([seed % 2**63, zlib.crc32(name.encode())]), self.tensor.dtype
        if self.bounds:
            values: Array = generator.integers(*self.bounds, self.tensor.shape, endpoint=True)
        else:
            values = generator.standard_normal(self.tensor.shape, np.float32)
        return dtype.round(values).astype(dtype.numpy, copy=False)


def described(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """With each random tensor's shape and type in its place."""
    return {name: value.tensor if isinstance(value, RandomTensor) else value for name, value in inputs.items()}


def parse_input(name: str, text: str, dims: Mapping[str, Dim] | None = None) -> Any:
    """A RandomTensor, an array from a file, a scalar, a list of numbers, or one of the `dims`."""
    try:
        if dims and (varying := _with_lengths(text, dims)) is not None:
            return varying
        if text.lower().endswith(".npy"):
            return _load(Path(text))
        match = _TENSOR.fullmatch(text.lower())
        if match and not match[0].replace("_", "").isdecimal():
            return _random_tensor(match)
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        for number in (int, float):
            try:
                return number(text)
            except ValueError:
                continue
        numbers = parse_value(f"[{text.strip('[]()')}]")
        if numbers and isinstance(numbers, list) and all(type(each) in (int, float) for each in numbers):
            return tuple(numbers)
        if not text.isidentifier():
            raise Error("expected a tensor such as 64x64:bf16, an .npy file, a number, a word, or a list of numbers.")
    except Error as error:
        raise Error(f"-i {name}={text}: {error}") from None
    return text


def _with_lengths(text: str, dims: Mapping[str, Dim]) -> Any:
    """None unless it is a length, or a tensor with one in its shape."""
    shape, colon, rest = text.partition(":")
    size = "|".join([*map(re.escape, sorted(dims, key=len, reverse=True)), r"\d[\d_]{0,30}"])
    if not re.fullmatch(rf"\s*(?:{size})(?:\s*[xX×]\s*(?:{size}))*\s*", shape):  # noqa: RUF001
        return None
    words = re.findall(rf"(?:^|[xX×])\s*({size})(?=\s*(?:[xX×]|$))", shape)  # noqa: RUF001
    if dims.keys().isdisjoint(words):
        return None
    if len(words) == 1 and not colon:
        return dims[words[0]]
    sizes = [dims.get(word) or int(word.replace("_", "")) for word in words]
    longest = _TENSOR.fullmatch("x".join(str(capacity(size)) for size in sizes) + colon + rest.lower())
    if not longest:
        return None
    drawn = _random_tensor(longest)
    return RandomTensor(Tensor(sizes, drawn.tensor.dtype), drawn.bounds)


def _random_tensor(match: re.Match[str]) -> RandomTensor:
    if not match["dtype"]:
        raise Error(f"give the type too, as in {match['shape']}:bf16.")
    tensor = Tensor([int(extent) for extent in parse_sides(match["shape"].replace("_", ""))], match["dtype"])
    if not tensor.size:
        raise Error("this tensor is empty. Make each size 1 or more.")
    if match["range"] is None:
        return RandomTensor.like(tensor)
    ends = re.fullmatch(r"\s*(-?\d{1,18})\s*\.\.\s*(-?\d{1,18})\s*", match["range"])
    if not ends or int(ends[1]) > int(ends[2]):
        raise Error("expected a rising range of integers, such as 0..999.")
    bounds = int(ends[1]), int(ends[2])
    if not tensor.dtype.is_float and tuple(tensor.dtype.round(np.array(bounds))) != bounds:
        raise Error(f"{tensor.dtype} cannot hold that range. Use a wider type.")
    return RandomTensor(tensor, bounds)


def _load(path: Path) -> Array:
    try:
        array = np.load(path, mmap_mode="c", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise Error(f"cannot read it as a NumPy array: {reason}.") from None
    if not isinstance(array, np.ndarray):
        raise Error("this is an archive of arrays. Save one with numpy.save.")
    if array.dtype.kind == "V":
        raise Error("the file does not say what type its elements are, as happens to bf16 and fp8. Save it as float32.")
    return np.asarray(array, as_dtype(array.dtype).numpy)
