"""The Module of a host function, found by running it. Tensors are told apart by their memory.

`Recorder` runs it on zeros, which take no room, and so learns what it launches. `Observer` runs it on noise, with
launches that only fill their outputs with more, and so learns whether it does anything else.
"""

import hashlib
import traceback
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from meshfold.backends.coverage import is_overwritten
from meshfold.dtypes import Array, Tensor, as_dtype
from meshfold.errors import Error
from meshfold.frontends.launching import Variants, allocation_of, as_array, is_tensor, no_variants
from meshfold.ir.module import Launch, Module, View, variables_for
from meshfold.ir.storage import Strides
from meshfold.ir.text import text_of
from meshfold.ir.tile import Kernel

_NOISE_PERIOD = 1_000_003
"""Repeating noise is far quicker than drawing it. With a prime period, no two rows are alike."""
_UNSET = "If a kernel writes only part of it, make it with zeros."
_REMEDY = "Emitted code only launches kernels, so do that in a kernel, or outside this function."


class Recorder:
    def __init__(
        self, name: str, parameters: Mapping[str, Any], arguments: Mapping[str, Any], real: Container[str] = ()
    ) -> None:
        """`real` are the arguments whose values are the user's."""
        self.name, self.parameters = name, parameters
        self.arrays = {
            key: as_array(value) for key, value in arguments.items() if isinstance(parameters.get(key), Tensor)
        }
        """Each variable's memory. It is kept, so that no later tensor is given the same."""
        self.examples = {
            key: array.copy() for key, array in self.arrays.items() if key in real and as_dtype(array.dtype).is_integer
        }
        self.made: dict[str, Tensor] = {}
        self.launches: list[Launch] = []

    def launch(self, kernel: Kernel, tensors: Mapping[str, Array], variants: Variants = no_variants) -> None:
        bound = {
            own: self._find(array) or self._make(own, kernel.tensors[own], array) for own, array in tensors.items()
        }
        strides = {own: _strides_in(self.arrays[bound[own]], array) for own, array in tensors.items()}
        views = {
            own: view for own, view in strides.items() if view and not _is_whole(self.arrays[bound[own]], tensors[own])
        }
        self.launches.append(Launch(kernel, bound, variants(), views=views))

    def module(self, result: Any) -> Module:
        """A result that the host computed is no variable, and is left out."""
        is_several = isinstance(result, tuple | list)
        tensors = [each for each in (result if is_several else [result]) if is_tensor(each) and _is_array(each)]
        found = [(self._find(as_array(each)), as_array(each)) for each in tensors]
        views = [View(name, array.shape) for name, array in found if name and array.size == self.arrays[name].size]
        variables = variables_for(self.parameters, self.made, views)
        returned = views if is_several else next(iter(views), None)
        return Module(self.name, self.parameters, variables, self.launches, returned, True, self.examples)

    def _find(self, array: Array) -> str | None:
        return next((name for name, known in self.arrays.items() if np.may_share_memory(array, known)), None)

    def _make(self, name: str, tensor: Tensor, array: Array) -> str:
        while name in self.parameters or name in self.made:
            name += "_"
        whole = allocation_of(array)
        if not _is_whole(whole, array):
            tensor, array = Tensor(whole.shape, tensor.dtype), whole
        self.made[name], self.arrays[name] = tensor, array
        return name


class Observer(Recorder):
    """Refuses any tensor whose contents the host made or changed."""

    def __init__(self, recorded: Module, declared: Mapping[str, Any], place: str) -> None:
        self.recorded, self.place = recorded, place
        self.random = np.random.default_rng(0)
        self.arguments = {name: self._noise(x) if isinstance(x, Tensor) else x for name, x in declared.items()}
        super().__init__(recorded.name, recorded.parameters, self.arguments)
        self.contents = {name: _digest(array) for name, array in self.arrays.items()}
        """As the caller or the last launch left each variable."""

    def launch(self, kernel: Kernel, tensors: Mapping[str, Array], variants: Variants = no_variants) -> None:
        place = self._line_of_launch()
        expected = self.recorded.launches[len(self.launches) :]
        if not expected or text_of(kernel) != text_of(expected[0].kernel):
            raise Error(f"{place}: this launch depends on the values or the strides of tensors. {_REMEDY}")
        for own, array in tensors.items():
            is_known = self._check(array, own, place)
            if not is_known and not is_overwritten(kernel, own) and np.ascontiguousarray(array).view(np.uint8).any():
                raise Error(f"{place}: {own} is computed on the host, or left unset. {_UNSET} {_REMEDY}")
        super().launch(kernel, tensors)
        if self.launches[-1].views != expected[0].views:
            raise Error(f"{place}: this launch depends on the values or the strides of tensors. {_REMEDY}")
        for own, array in tensors.items():
            if own in kernel.outputs:
                array[...] = self._noise(kernel.tensors[own])
        for name in self.launches[-1].bound.values():
            self.contents[name] = _digest(self.arrays[name])

    def module(self, result: Any) -> Module:
        if len(self.launches) != len(self.recorded.launches):
            raise Error(f"{self.place}: the launches of {self.name} depend on its tensors' values. {_REMEDY}")
        for name in self.arrays.keys() - self.made.keys():
            self._check(self.arrays[name], name, self.place)
        for each in result if isinstance(result, tuple | list) else [] if result is None else [result]:
            if not (is_tensor(each) and _is_array(each) and self._check(as_array(each), "the result", self.place)):
                raise Error(f"{self.place}: the result of {self.name} is computed on the host. {_REMEDY}")
            if not _is_whole(self.arrays[name := self._find(as_array(each)) or ""], as_array(each)):
                raise Error(f"{self.place}: the result is a slice or a transpose of {name}. {_REMEDY}")
        return replace(super().module(result), is_hosted=False, examples=self.recorded.examples)

    def _check(self, array: Array, role: str, place: str) -> bool:
        """Whether the array is a variable, or a view of one. That must be as it was left."""
        if (name := self._find(array)) is None:
            return False
        known = self.arrays[name]
        if not _strides_in(known, array):
            raise Error(f"{place}: {role} sees the bytes of {name} as another type, or reaches past them. {_REMEDY}")
        if _digest(known) != self.contents[name]:
            raise Error(f"{place}: {role} is changed on the host. {_REMEDY}")
        return True

    def _line_of_launch(self) -> str:
        file = self.place.rpartition(":")[0]
        callers = [frame for frame in traceback.extract_stack() if frame.filename == file]
        return f"{file}:{callers[-1].lineno}" if callers else self.place

    def _noise(self, tensor: Tensor) -> Array:
        period = self.random.standard_normal(min(tensor.size, _NOISE_PERIOD), np.float32) * 4
        return np.resize(period.astype(tensor.dtype.numpy), tensor.shape)


def _digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def _strides_in(whole: Array, array: Array) -> Strides | None:
    """None unless all of `array` is elements of `whole`, which lie in order."""
    (first, end), (low, high) = map(np.lib.array_utils.byte_bounds, (whole, array))
    offsets = (array.ctypes.data - first, *array.strides)
    if not whole.flags.c_contiguous or array.dtype != whole.dtype or low < first or high > end:
        return None
    if any(offset % array.itemsize for offset in offsets):
        return None
    start, *steps = (offset // array.itemsize for offset in offsets)
    return Strides(start, tuple(steps))


def _is_whole(whole: Array, array: Array) -> bool:
    return array.flags.c_contiguous and (array.ctypes.data, array.size) == (whole.ctypes.data, whole.size)


def _is_array(tensor: Any) -> bool:
    """Whether it has memory that a kernel could have written."""
    try:
        as_array(tensor)
    except Error:
        return False
    return not isinstance(tensor, Tensor)
