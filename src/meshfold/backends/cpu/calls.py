"""Calls of a compiled DSL kernel that take microseconds: check the arguments, note their addresses, and run."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from meshfold.backends.coverage import is_overwritten
from meshfold.backends.cpu.executable import Executable, Schedule
from meshfold.backends.cpu.pool import address_of
from meshfold.backends.cpu.views import ALIGNMENT
from meshfold.backends.request import View, Wiring
from meshfold.dtypes import Array, Tensor

_WORTH_ALIGNING = 1 << 17


class QuickCall:
    """Serves the usual call, with dense tensors given by position. For any other it returns None."""

    def __init__(self, executable: Executable, wiring: Wiring, names: Sequence[str]) -> None:
        problem, places = executable.problem, {name: n for n, name in enumerate(executable.problem.tensors)}
        given: list[Tensor] = [wiring.arguments[name] for name in names]
        self.inputs = [
            (places.get(name), tensor.shape, tensor.dtype.numpy, tensor.dtype.bits // 8)
            for name, tensor in zip(names, given, strict=True)
        ]
        self.is_single = isinstance(wiring.returned, View)
        self.results = [
            (places[name], _maker(Tensor(shape, problem.tensors[name].dtype), is_overwritten(problem.kernel, name)))
            for name, shape in _returned(wiring)
        ]
        # These stand in until the first call. They are never touched, so they take no memory.
        blanks = {name: np.empty(tensor.shape, tensor.dtype.numpy) for name, tensor in problem.tensors.items()}
        self.schedule = Schedule([(executable, blanks)])
        self.table, self.pool = self.schedule.tables[0], self.schedule.pool

    @staticmethod
    def of(executable: Executable, wiring: Wiring, names: Sequence[str]) -> Callable[[Sequence[Any]], Any] | None:
        """None unless the tensors come first, and the kernel writes only those that it makes and returns."""
        made = sorted(name for name, _ in _returned(wiring))
        leading = list(wiring.arguments)[: len(names)] == list(names)
        if leading and made == sorted(executable.outputs) == sorted(wiring.temporaries) and not executable.needs.packed:
            return QuickCall(executable, wiring, names).run
        return None

    def run(self, args: Sequence[Any]) -> Any:
        if len(args) != len(self.inputs):
            return None
        table, torch, results = self.table, None, []
        with self.pool.lock:
            for value, (place, shape, dtype, itemsize) in zip(args, self.inputs):  # noqa: B905 (a keyword is slow)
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
                    table[place] = address
            for place, make in self.results:
                results.append(result := make())
                table[place] = address_of(result)
            self.schedule.run_locked()
        if torch:
            results = [_as_torch(torch, result) for result in results]
        return results[0] if self.is_single else tuple(results)


def _returned(wiring: Wiring) -> list[View]:
    return [wiring.returned] if isinstance(wiring.returned, View) else wiring.returned or []


def _maker(tensor: Tensor, is_overwritten: bool) -> Callable[[], Array]:
    """NumPy's arrays start anywhere in a cache line. Moving one's start takes a microsecond, which large ones repay."""
    make, nbytes, dtype = np.empty if is_overwritten else np.zeros, tensor.dtype.nbytes(tensor.size), tensor.dtype.numpy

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
    return torch.from_numpy(array.view(np.int16)).view(_torch_type(array.dtype))
