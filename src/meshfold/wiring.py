"""Finds how a source's arguments, launches and results are joined, for back ends that write its host code.

A host function is run on random data, with launches that only fill their outputs with more. Tensors are
told apart by their memory, and any whose contents the host made or changed is refused.
"""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from meshfold.backends.coverage import is_overwritten
from meshfold.backends.request import View, Wiring
from meshfold.dtypes import Array, Tensor
from meshfold.errors import Error
from meshfold.frontends.dsl.function import KernelFunction
from meshfold.frontends.dsl.values import TensorRef
from meshfold.frontends.launching import as_array, is_tensor
from meshfold.ir.text import to_text
from meshfold.ir.tile import Kernel
from meshfold.sources import Source

if TYPE_CHECKING:
    from meshfold.frontends.ktir.function import KtirFunction

_REMEDY = "Emitted code only launches kernels, so do that in a kernel, or outside this function."


def find_wiring(source: Source, declared: Mapping[str, Any], kernels: Sequence[Kernel]) -> Wiring:
    bound = inspect.BoundArguments(source.signature, dict(declared))  # type: ignore[arg-type, unused-ignore]
    bound.apply_defaults()
    arguments = {
        name: bound.arguments[name]
        for name, parameter in source.signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    if source.ktir:
        return _of_ktir(source.ktir, arguments, kernels)
    if not isinstance(source.function, KernelFunction):
        return _Observer(source, arguments, kernels).observe(declared)
    traced = source.function.trace(declared)
    tensors = traced.kernel.tensors
    several = isinstance(traced.returned, tuple | list)
    returned = traced.returned if several else [traced.returned]
    if traced.returned is not None and not all(isinstance(value, TensorRef) for value in returned):
        raise Error(f"{_start_of(source)}: {source.name} returns something other than tensors. Return only those.")
    views = [View(value.name, value.shape) for value in returned if value is not None]
    temporaries = {name: tensor for name, tensor in tensors.items() if not is_tensor(arguments.get(name))}
    return Wiring(
        arguments, temporaries, [{name: name for name in tensors}], views if several else next(iter(views), None)
    )


def _of_ktir(function: "KtirFunction", arguments: Mapping[str, Any], kernels: Sequence[Kernel]) -> Wiring:
    tensors, given = (
        function.tensors_for(arguments),
        {name: value for name, value in arguments.items() if value is not None},
    )
    written = [View(name, tensor.shape) for name, tensor in tensors.items() if any(name in k.outputs for k in kernels)]
    return Wiring(
        given,
        {name: tensor for name, tensor in tensors.items() if name not in given},
        [{name: name for name in kernel.tensors} for kernel in kernels],
        written if len(written) > 1 else written[0],
        function.start_addresses(arguments),
    )


def _start_of(source: Source) -> str:
    code = getattr(inspect.unwrap(source.function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else source.name


@dataclass
class _Storage:
    name: str
    array: Array
    contents: bytes
    """As the caller or the last launch left it."""


class _Observer:
    def __init__(self, source: Source, arguments: Mapping[str, Any], kernels: Sequence[Kernel]) -> None:
        self.source, self.arguments, self.kernels = source, arguments, kernels
        self.random = np.random.default_rng(0)
        self.storages: list[_Storage] = []
        self.temporaries: dict[str, Tensor] = {}
        self.launches: list[dict[str, str]] = []

    def observe(self, declared: Mapping[str, Any]) -> Wiring:
        given = dict(declared)
        for name, value in declared.items():
            if isinstance(value, Tensor):
                given[name] = array = self._noise(value)
                self.storages.append(_Storage(name, array, array.tobytes()))
        result, place = self.source.call(given, declared, self._launch), _start_of(self.source)
        if len(self.launches) != len(self.kernels):
            raise Error(f"{place}: the launches of {self.source.name} depend on its tensors' values. {_REMEDY}")
        for storage in self.storages:
            if storage.name in declared:
                self._find(storage.array, storage.name, place)
        returned: View | list[View] | None = None
        if isinstance(result, tuple | list):
            returned = [self._view(each, place) for each in result]
        elif result is not None:
            returned = self._view(result, place)
        return Wiring(self.arguments, self.temporaries, self.launches, returned)

    def _view(self, result: Any, place: str) -> View:
        storage = self._find(as_array(result), "the result", place) if is_tensor(result) else None
        if not storage:
            raise Error(f"{place}: the result of {self.source.name} is computed on the host. {_REMEDY}")
        return View(storage.name, tuple(result.shape))

    def _launch(self, kernel: Kernel, tensors: Mapping[str, Array]) -> None:
        start = _start_of(self.source)
        callers = [frame for frame in traceback.extract_stack() if frame.filename == start.rpartition(":")[0]]
        place = f"{callers[-1].filename}:{callers[-1].lineno}" if callers else start
        planned = self.kernels[len(self.launches) :]
        if not planned or to_text(kernel) != to_text(planned[0]):
            raise Error(f"{place}: this launch depends on the values or the strides of tensors. {_REMEDY}")
        self.launches.append({})
        for name, array in tensors.items():
            storage = self._find(array, name, place)
            if not storage:
                if not is_overwritten(kernel, name) and np.ascontiguousarray(array).view(np.uint8).any():
                    raise Error(f"{place}: {name} is computed on the host before this launch. {_REMEDY}")
                fresh = name
                while fresh in self.arguments or fresh in self.temporaries:
                    fresh += "_"
                self.temporaries[fresh] = kernel.tensors[name]
                self.storages.append(storage := _Storage(fresh, array, array.tobytes()))
            if name in kernel.outputs:
                array[...] = self._noise(kernel.tensors[name])
                storage.contents = array.tobytes()
            self.launches[-1][name] = storage.name

    def _find(self, array: Array, name: str, place: str) -> _Storage | None:
        for storage in self.storages:
            known = storage.array
            if not np.may_share_memory(array, known):
                continue
            same = (array.ctypes.data, array.size, array.dtype) == (known.ctypes.data, known.size, known.dtype)
            if not (same and array.flags.c_contiguous and known.flags.c_contiguous):
                raise Error(f"{place}: {name} is a slice or a transpose of {storage.name}. {_REMEDY}")
            if array.tobytes() != storage.contents:
                raise Error(f"{place}: {name} is changed on the host. {_REMEDY}")
            return storage
        return None

    def _noise(self, tensor: Tensor) -> Array:
        return np.asarray(self.random.standard_normal(tensor.shape, np.float32) * 4).astype(tensor.dtype.numpy)
