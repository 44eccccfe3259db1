"""From a launch's arguments to the launcher: its tensors are named, and its draft becomes a Kernel."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error
from meshfold.frontends.draft import Draft
from meshfold.frontends.lanes.tables import Tensors
from meshfold.frontends.lanes.views import widen_views
from meshfold.frontends.launching import as_array, check_written, current_launcher, is_tensor
from meshfold.frontends.recover import recover
from meshfold.frontends.strided import Strided
from meshfold.ir import tile
from meshfold.ir.tile import Kernel

MAX_PROGRAMS = 1 << 24
_LAUNCHES_KEPT = 256


class _Lifted(NamedTuple):
    kernel: Kernel
    strided: dict[str, Strided]
    tensors: dict[str, Tensor]
    outputs: list[str]


_recent: dict[object, _Lifted] = {}
"""Tracing a launch takes far longer than running it natively, so each is traced once."""


def launch_lifted(source: Hashable, lift: Callable[[Tensors], Draft], arrays: Mapping[str, Array], place: str) -> None:
    """`source` is all that decides the draft, beside how the arrays lie."""
    key = source, *((array.shape, array.strides, array.dtype) for array in arrays.values())
    if not (known := _recent.get(key)):
        draft, arrays = _drafted(lift, arrays, place)
        arrays = widen_views(draft, arrays)
        known = _recovered(draft, arrays)
        if len(_recent) >= _LAUNCHES_KEPT:
            _recent.clear()
        if all(each.dtype.is_float for each in known.strided.values()):  # A loop's extent may come from the integers.
            _recent[key] = known
    _launch(known, arrays, place)


def _drafted(
    lift: Callable[[Tensors], Draft], arrays: Mapping[str, Array], place: str
) -> tuple[Draft, Mapping[str, Array]]:
    """With the arrays come the tables that it needs. A first try tells if it does, and which integers it stores to."""
    tried = Tensors(dict(arrays), launch=lambda _: None)
    draft = lift(tried)
    written = tile.tables_in(draft.body) & {op.access.data.tensor for op in tile.find(draft.body, tile.StoreOp)}
    if not written and len(tried.arrays) == len(arrays):
        return draft, tried.arrays  # A table of addresses has been replaced in these.
    with_tables = dict(arrays)
    tensors = Tensors(with_tables, lambda each: _launch(_recovered(each, with_tables), with_tables, place), written)
    return lift(tensors), with_tables


def _recovered(draft: Draft, arrays: Mapping[str, Array]) -> _Lifted:
    strided = {name: Strided.of(array, as_dtype(array.dtype)) for name, array in arrays.items()}
    kernel = recover(draft, strided)
    return _Lifted(kernel, strided, kernel.tensors, kernel.outputs)


def _launch(lifted: _Lifted, arrays: Mapping[str, Array], place: str) -> None:
    kernel, strided, tensors, outputs = lifted
    views = {name: _view(arrays[name], strided[name], tensor) for name, tensor in tensors.items()}
    for name in outputs:
        check_written(name, views, place)
    launcher = current_launcher()
    assert launcher
    launcher(kernel, views)


def check_types(arguments: Mapping[str, Any], place: str) -> None:
    for name, value in arguments.items():
        try:
            if is_tensor(value):
                as_dtype(value.dtype)
        except Error as error:
            raise Error(f"{place}: {name}: {error}") from None


def _view(array: Array, strided: Strided, tensor: Tensor) -> Array:
    is_whole = array.flags.c_contiguous and array.size == tensor.size
    return array.reshape(tensor.shape) if is_whole else strided.view(array, tensor.shape)


def named_tensors(passed: Sequence[tuple[str, Any]], place: str) -> tuple[list[Any], dict[str, Array]]:
    """The arguments, with a name for each tensor, and the tensors. Pointers to the very same elements are one."""
    values: list[Any] = []
    arrays: dict[str, Array] = {}
    for argument, value in passed:
        if not is_tensor(value):
            values.append(value)
            continue
        array = as_array(value)
        array = array if array.size else np.zeros(1, array.dtype)  # Every access to it is masked.
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            raise Error(f"{place}: {argument} has the strides {array.strides}. Pass a contiguous copy.")
        same = [name for name, other in arrays.items() if _is_same(other, array)]
        short = argument.removesuffix("_ptr")
        name = argument if short in dict(passed) or not short else short
        unused = f"{name}{len(arrays)}" if name in arrays else name
        values.append(same[0] if same else unused)
        arrays.setdefault(values[-1], array)
    return values, arrays


def _is_same(one: Array, other: Array) -> bool:
    is_alike = (one.shape, one.strides, one.dtype) == (other.shape, other.strides, other.dtype)
    return is_alike and np.may_share_memory(one, other) and one.ctypes.data == other.ctypes.data
