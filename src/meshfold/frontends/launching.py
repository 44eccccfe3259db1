"""How a kernel that is called from Python reaches meshfold."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import numpy as np

from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error
from meshfold.ir.tile import Kernel

Variants = Callable[[], tuple[Kernel, ...]]
"""For a kernel whose blocks are fixed, traces others with other titles that the source says give the same result."""


def no_variants() -> tuple[Kernel, ...]:
    return ()


class Launcher(Protocol):
    def __call__(self, kernel: Kernel, tensors: Mapping[str, Array], variants: Variants = no_variants, /) -> None:
        """Takes a kernel and its tensors by name, and fills those that the kernel writes."""


_launcher: ContextVar[Launcher | None] = ContextVar("launcher", default=None)


@contextmanager
def launching(launcher: Launcher) -> Iterator[None]:
    token = _launcher.set(launcher)
    try:
        yield
    finally:
        _launcher.reset(token)


def current_launcher() -> Launcher | None:
    return _launcher.get()


def take_over(kind: type, method: str, ours: Callable[..., Any]) -> None:
    """From now on. A call outside meshfold has no launcher, and so still reaches the class's own method."""
    theirs = getattr(kind, method)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (ours if current_launcher() else theirs)(*args, **kwargs)

    setattr(kind, method, either)


def defined_at(function: Callable[..., Any]) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def is_torch(value: object) -> bool:
    return _is_torch_type(type(value))  # type: ignore[arg-type]


@cache
def _is_torch_type(own: type) -> bool:
    """By name, so that PyTorch need not be imported."""
    return any(kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in own.__mro__)


def is_tensor(value: object) -> bool:
    return isinstance(value, (np.ndarray, Tensor)) or is_torch(value)


def describe(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value.shape, value.dtype)


def as_array(value: Any) -> Array:
    """A NumPy view of an array or a CPU torch tensor, sharing its memory."""
    if not is_torch(value):
        return np.asarray(value)
    import torch

    if value.device.type != "cpu":
        raise Error(f"a tensor is on {value.device}, and meshfold runs on CPU tensors. Move it with .cpu().")
    if value.layout != torch.strided or value.is_neg():
        raise Error("a tensor is sparse, or negated lazily. Pass its .to_dense().resolve_neg().")
    dtype = as_dtype(value.dtype)
    bits = value.detach().view(getattr(torch, f"int{dtype.bits}"))  # PyTorch gives NumPy no bf16 or fp8.
    array: Array = bits.numpy().view(dtype.numpy)
    return array


def allocation_of(array: Array) -> Array:
    """All the memory that an array is a view of, as it was first shaped if that is known."""
    owner: Any = array
    while not is_torch(owner) and getattr(owner, "base", None) is not None:
        owner = owner.base
    if is_torch(owner):
        elements = owner.untyped_storage().nbytes() // owner.element_size()
        # Its rows are as far apart as the view's are.
        width = next((step for step in sorted(owner.stride()) if step > 1 and elements % step == 0), elements)
        owner = owner.as_strided((elements // width, width), (width, 1), 0).numpy()
    is_plain = isinstance(owner, np.ndarray) and owner.flags.c_contiguous and owner.itemsize == array.itemsize
    return owner.view(array.dtype) if is_plain else array


def check_written(name: str, arrays: Mapping[str, Array], place: str) -> None:
    array = arrays[name]
    if not array.flags.writeable:
        raise Error(f"{place}: {name} is written by the kernel, but its array is read-only. Pass a copy.")
    if any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True)):
        raise Error(f"{place}: {name} is written by the kernel, but its array is broadcast. Pass a copy.")
    for other in arrays:
        if other != name and np.shares_memory(array, arrays[other]):
            raise Error(f"{place}: {name} is written by the kernel and shares memory with {other}. Pass a copy of one.")


def as_torch(array: Array) -> Any:
    import torch

    bits = torch.from_numpy(array.view(f"int{array.itemsize * 8}"))
    return bits.view(getattr(torch, array.dtype.name))
