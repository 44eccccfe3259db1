"""Calls of one compiled kernel that take microseconds: check the arguments, note their addresses, and run."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from meshfold.backends.coverage import is_overwritten
from meshfold.backends.cpu.executable import Executable, Schedule
from meshfold.backends.cpu.pool import address_of
from meshfold.dtypes import Array, Tensor
from meshfold.ir.module import Module, View
from meshfold.support.slabs import ALIGNMENT

_WORTH_ALIGNING = 1 << 17
"""In bytes of a result."""


class QuickCall:
    """Serves the usual call, with dense tensors. For any other it returns None."""

    def __init__(self, executable: Executable, module: Module, library: str) -> None:
        """The results are that `library`'s, or with none, as the arguments are."""
        self.library = library
        self.arguments = module.arguments
        self.names = names = [name for name, value in self.arguments.items() if isinstance(value, Tensor)]
        self.leading = len(names) if list(self.arguments)[: len(names)] == names else -1
        """How many arguments a call has that gives just the tensors, by position."""
        problem, (launch,) = executable.problem, module.launches
        places = {launch.bound[own]: place for place, own in enumerate(problem.tensors)}
        overwritten = {name for own, name in launch.bound.items() if is_overwritten(problem.kernel, own)}
        given: list[Tensor] = [module.arguments[name] for name in names]
        self.inputs = [
            (places.get(name), tensor.shape, tensor.dtype.numpy, tensor.dtype.bits // 8)
            for name, tensor in zip(names, given, strict=True)
        ]
        self.skipped_bytes = executable.skipped_bytes
        self.is_single = isinstance(module.returned, View)
        self.results = [
            (places[name], _maker(Tensor(shape, module.tensors[name].dtype), name in overwritten))
            for name, shape in module.results
        ]
        # These stand in until the first call. They are never touched, so they take no memory.
        blanks = {name: np.empty(tensor.shape, tensor.dtype.numpy) for name, tensor in problem.tensors.items()}
        self.schedule = Schedule([(executable, blanks)])
        self.table, self.pool = self.schedule.tables[0], self.schedule.pool

    @staticmethod
    def of(executable: Executable, module: Module, library: str = "") -> "QuickCall | None":
        """None unless the kernel writes only the tensors that it makes and returns."""
        made = sorted(name for name, _ in module.results)
        (launch,) = module.launches
        are_apart = len(set(launch.bound.values())) == len(launch.bound)
        if made == sorted(launch.written) == sorted(module.made) and are_apart and not executable.needs.packed:
            return QuickCall(executable, module, library)
        return None

    def _tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """The tensors in order, if all else that is given is as it was compiled."""
        given = dict(zip(self.arguments, args, strict=False)) | dict(kwargs)
        if len(given) != len(args) + len(kwargs):
            return None
        tensors = [given.pop(name, None) for name in self.names]
        for name, value in given.items():
            if name not in self.arguments:
                return None
            compiled = self.arguments[name]
            if type(value) is not type(compiled) or value != compiled:
                return None
        return tensors

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tensors = self._tensors(args, kwargs) if kwargs or len(args) != self.leading else args
        if tensors is None:
            return None
        table, torch, results = self.table, None, []
        with self.pool.lock:
            for value, (place, shape, dtype, itemsize) in zip(tensors, self.inputs):  # noqa: B905 (a keyword is slow)
                if type(value) is np.ndarray:
                    if value.shape != shape or value.dtype != dtype or not value.flags.c_contiguous:
                        return None
                    address = address_of(value)
                elif (torch := sys.modules.get("torch")) and _is_dense(torch, value, shape, dtype):
                    address = value.data_ptr()
                else:
                    return None
                if not address or address % itemsize:
                    return None
                if place is not None:
                    table[place] = address + self.skipped_bytes[place]
            for place, make in self.results:
                result = make()
                results.append(result)
                table[place] = address_of(result)
            self.schedule.run_locked()
        if self.library:
            torch = sys.modules["torch"] if self.library == "torch" else None
        if torch:
            results = [_as_torch(torch, result) for result in results]
        return results[0] if self.is_single else tuple(results)


def _maker(tensor: Tensor, is_overwritten: bool) -> Callable[[], Array]:
    """NumPy's arrays start anywhere in a cache line. Moving one's start takes a microsecond, which large ones repay."""
    make = np.empty if is_overwritten else np.zeros
    nbytes, dtype = tensor.dtype.nbytes(tensor.size), tensor.dtype.numpy

    def aligned() -> Array:
        room = make(nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(tensor.shape, dtype, room, -address_of(room) % ALIGNMENT)

    return aligned if nbytes >= _WORTH_ALIGNING else partial(make, tensor.shape, dtype)


@cache
def _torch_type(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def _is_dense(torch: Any, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout is torch.strided
    is_alike = is_plain and value.shape == shape and value.dtype is _torch_type(dtype)
    return bool(is_alike and value.is_contiguous() and not value.is_neg())


def _as_torch(torch: Any, array: Array) -> Any:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    # It is bf16, which torch cannot take from NumPy.
    return torch.from_numpy(array.view(np.int16)).view(_torch_type(array.dtype))
