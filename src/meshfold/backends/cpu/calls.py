"""Calls of a compiled DSL kernel that take microseconds: check the arguments, note their addresses, and run."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meshfold.backends.coverage import is_overwritten
from meshfold.backends.cpu.executable import Executable, Schedule
from meshfold.backends.cpu.views import ALIGNMENT
from meshfold.backends.request import View, Wiring
from meshfold.dtypes import Array, Tensor

_DATA = object.__basicsize__
"""In NumPy's ABI, an array's address follows the object's header. Reading it there saves a microsecond."""
_WORTH_ALIGNING = 1 << 17
_word_at = ctypes.c_void_p.from_address


class QuickCall:
    """Serves the usual call: dense tensors of one library, by position. It declines any other."""

    def __init__(self, executable: Executable, wiring: Wiring, names: Sequence[str]) -> None:
        problem, places = executable.problem, {name: n for n, name in enumerate(executable.problem.tensors)}
        declared: Mapping[str, Tensor] = wiring.arguments
        self.inputs = [
            (places.get(name), declared[name].shape, declared[name].dtype.numpy, declared[name].dtype.bits // 8)
            for name in names
        ]
        returned = wiring.returned
        views: list[View] = returned if isinstance(returned, list) else [returned] if returned else []
        self.is_single = isinstance(returned, View)
        self.results = [
            (
                places[name],
                _maker(problem.tensors[name], is_overwritten(problem.kernel, name)),
                shape,
                problem.tensors[name].dtype.numpy,
            )
            for name, shape in views
        ]
        # These stand in until the first call. They are never touched, so they take no memory.
        blanks = {name: np.empty(tensor.shape, tensor.dtype.numpy) for name, tensor in problem.tensors.items()}
        self.schedule = Schedule([(executable, blanks)])
        self.table, self.pool = self.schedule.tables[0], self.schedule.pool

    @staticmethod
    def of(executable: Executable, wiring: Wiring, names: Sequence[str]) -> "QuickCall | None":
        """None unless the kernel writes only tensors that it makes, and returns each of them once."""
        returned = wiring.returned if isinstance(wiring.returned, list) else [wiring.returned]
        made = sorted(view.name for view in returned if view)
        leading = list(wiring.arguments)[: len(names)] == list(names)
        if leading and made == sorted(executable.outputs) == sorted(wiring.temporaries) and not executable.needs.packed:
            return QuickCall(executable, wiring, names)
        return None

    def __call__(self, args: Sequence[Any]) -> Any:
        if len(args) != len(self.inputs):
            return None
        table, torch, results = self.table, None, []
        with self.pool.lock:
            for value, (place, shape, dtype, itemsize) in zip(args, self.inputs, strict=False):
                if type(value) is np.ndarray:
                    if value.shape != shape or value.dtype != dtype or not value.flags.c_contiguous:
                        return None
                    address = _word_at(id(value) + _DATA).value
                elif (torch := sys.modules.get("torch")) and _is_dense(torch, value, shape, dtype):
                    address = value.data_ptr()
                else:
                    return None
                if not address or address % itemsize:
                    return None
                if place is not None:
                    table[place] = address
            for place, make, shape, dtype in self.results:
                results.append(result := make(shape, dtype))
                table[place] = _word_at(id(result) + _DATA)
            self.schedule.run_locked()
        if torch:
            results = [_as_torch(torch, result) for result in results]
        return results[0] if self.is_single else tuple(results)


def _maker(tensor: Tensor, is_overwritten: bool) -> Callable[..., Array]:
    """NumPy's arrays start anywhere in a cache line. Moving one's start takes a microsecond, which large ones repay."""
    make, nbytes = np.empty if is_overwritten else np.zeros, tensor.dtype.nbytes(tensor.size)

    def aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        room = make(nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, room, -(_word_at(id(room) + _DATA).value or 0) % ALIGNMENT)

    return aligned if nbytes >= _WORTH_ALIGNING else make


_TORCH_TYPES: dict[np.dtype[Any], Any] = {}


def _torch_type(torch: Any, dtype: np.dtype[Any]) -> Any:
    if dtype not in _TORCH_TYPES:
        _TORCH_TYPES[dtype] = getattr(torch, dtype.name)
    return _TORCH_TYPES[dtype]


def _is_dense(torch: Any, value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout is torch.strided
    return (
        is_plain
        and value.shape == shape
        and value.dtype is _torch_type(torch, dtype)
        and value.is_contiguous()
        and not value.is_neg()
    )


def _as_torch(torch: Any, array: Any) -> Any:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(_torch_type(torch, array.dtype))
