"""What Triton takes for a pointer: a tensor, any object with `data_ptr` and `dtype`, or an address in a table."""

import gc
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from meshfold.dtypes import Array, as_dtype
from meshfold.errors import Error
from meshfold.frontends.launching import as_array, is_tensor, is_torch

TENSOR_SPAN = 1 << 40
"""In a table as a kernel sees it, an address is so many times a tensor's number, from 1, plus an offset in bytes."""

_TRITON_NAMES = {"f32": "fp32", "f16": "fp16", "fp8": "fp8e4nv", "bool": "u1"}
_SIGNED = {f"uint{bits}": f"int{bits}" for bits in (16, 32, 64)}
"""Only its operations tell a kernel's unsigned integers from signed ones, so those share a type here."""


class Pointer(NamedTuple):
    array: Array
    offset: int
    """In elements."""
    element: str
    """As Triton spells it."""


def is_pointer(value: object) -> bool:
    return is_tensor(value) or (hasattr(value, "data_ptr") and hasattr(value, "dtype"))


def as_pointer(value: Any) -> Pointer:
    name = str(value.dtype).removeprefix("torch.")
    dtype = as_dtype(_SIGNED.get(name, "fp8" if name == "fp8e4nv" else name))
    element = f"u{dtype.bits}" if name in _SIGNED else _TRITON_NAMES.get(dtype.name, dtype.name)
    if is_tensor(value):
        return Pointer(_memory_of(value).view(dtype.numpy), 0, element)
    address = value.data_ptr()
    for array in map(_memory_of, filter(is_tensor, _attributes_of(value))):
        if array.itemsize * 8 == dtype.bits and _is_within(address, array):
            return Pointer(array.view(dtype.numpy), (address - array.ctypes.data) // array.itemsize, element)
    raise Error(
        f"this {type(value).__name__} holds no tensor of {dtype.bits} bits at its address. Pass the tensor itself."
    )


def _memory_of(tensor: Any) -> Array:
    if not is_torch(tensor):
        return np.asarray(tensor)
    import torch

    signed = _SIGNED.get(str(tensor.dtype).removeprefix("torch."))
    return as_array(tensor.view(getattr(torch, signed)) if signed else tensor)


def _attributes_of(value: object) -> Iterator[Any]:
    return (getattr(value, name, None) for name in dir(value) if not name.startswith("__"))


def _is_within(address: int, array: Array) -> bool:
    first, end = np.lib.array_utils.byte_bounds(array)
    return bool(first <= address < end or not array.size)


def resolve_tables(arrays: dict[str, Array]) -> Mapping[str, list[str]]:
    """Adds the tensors that any table of addresses points into, and gives their names for each such table.

    The tables are replaced by copies in terms of `TENSOR_SPAN`, which are the same in every call.
    """
    living = [each for each in gc.get_objects() if is_torch(each) and _is_plain(each)]
    # Floats come first, as `as_array` leaves views of them as integers.
    living.sort(key=lambda tensor: (-tensor.nbytes, not tensor.is_floating_point()))
    pointees: dict[str, list[str]] = {}
    for table, addresses in [(name, array) for name, array in arrays.items() if array.dtype == np.int64]:
        owners = {address: _owner_of(address, living) for address in map(int, np.unique(addresses)) if address}
        if not owners or any(owner is None for owner in owners.values()):
            continue
        names = pointees[table] = []
        entries = arrays[table] = np.zeros(addresses.shape, np.int64)
        for position, address in np.ndenumerate(addresses):
            if not address:
                continue
            memory = _memory_of(owners[int(address)])
            name = _name_among(arrays, memory) or f"{table}_{len(names)}"
            arrays.setdefault(name, memory)
            if name not in names:
                names.append(name)
            entries[position] = (names.index(name) + 1) * TENSOR_SPAN + (address - memory.ctypes.data)
    return pointees


def _is_plain(tensor: Any) -> bool:
    import torch

    is_real = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch._is_functional_tensor(tensor)
    return bool(is_real and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous())


def _owner_of(address: int, largest_first: list[Any]) -> Any:
    return next((each for each in largest_first if 0 <= address - each.data_ptr() < each.nbytes), None)


def _name_among(arrays: Mapping[str, Array], memory: Array) -> str | None:
    for name, array in arrays.items():
        if (array.ctypes.data, array.nbytes, array.dtype) == (memory.ctypes.data, memory.nbytes, memory.dtype):
            return name
    return None
