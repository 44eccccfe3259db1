"""From a launch's arguments to the launcher: its tensors are named, and its draft becomes a Kernel."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import count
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

_LAUNCHES_KEPT = 256


class _Lifted(NamedTuple):
    kernel: Kernel
    strided: dict[str, Strided]
    tensors: dict[str, Tensor]
    outputs: list[str]
    """The kernel's own, which are slow to work out at each launch."""


_recent: dict[object, _Lifted] = {}
"""Tracing a launch takes far longer than running it natively, so each is traced once."""


def launch_lifted(source: Hashable, lift: Callable[[Tensors], Draft], arrays: Mapping[str, Array], place: str) -> None:
    """`source` is all that decides the draft, beside how the arrays lie."""
    key = source, *((array.shape, array.strides, array.dtype) for array in arrays.values())
    known = _recent.get(key)
    if known is None:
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
    written = tile.tables_in(draft.body) & draft.stored_tensors()
    if not written and len(tried.arrays) == len(arrays):
        return draft, tried.arrays  # A table of addresses has been replaced in these.
    with_tables = dict(arrays)

    def launch_earlier(earlier: Draft) -> None:
        _launch(_recovered(earlier, with_tables), with_tables, place)

    return lift(Tensors(with_tables, launch_earlier, written)), with_tables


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
        name = next((name for name, other in arrays.items() if _is_same(other, array)), None)
        if name is None:
            name = _name_for(argument, dict(passed), arrays)
            arrays[name] = array
        values.append(name)
    return values, arrays


def _name_for(argument: str, arguments: Collection[str], taken: Collection[str]) -> str:
    """`x_ptr` is `x`. The tensors of a tuple share their argument, and are numbered."""
    short = argument.removesuffix("_ptr")
    name = stem = argument if short in arguments or not short else short
    numbers = count(len(taken))
    while name in taken:
        name = f"{stem}{next(numbers)}"
    return name


def _is_same(one: Array, other: Array) -> bool:
    is_alike = (one.shape, one.strides, one.dtype) == (other.shape, other.strides, other.dtype)
    return is_alike and np.may_share_memory(one, other) and one.ctypes.data == other.ctypes.data
