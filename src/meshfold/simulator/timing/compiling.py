"""Has Numba turn a function of the State into LLVM text that needs neither Python nor Numba to run."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from numba import carray, cfunc, njit, types

from meshfold.simulator.timing.tables import State, Table

Function = TypeVar("Function")


class Decorator(Protocol):
    def __call__(self, function: Function) -> Function: ...


# State is passed by value, so a call that is not inlined copies every table's header.
_INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compiled: Decorator = njit(error_model="numpy", _nrt=False, **_INLINED)


def to_llvm(function: Callable[[State, int, int], None], example: State, name: str) -> str:
    """In C, it takes the tables' addresses, two sizes for each, and the function's integers."""
    tables = _finder(example)

    def entry(addresses: Any, sizes: Any, first: int, second: int) -> None:
        function(State(*tables(addresses, sizes)), first, second)

    signature = types.void(types.CPointer(types.voidptr), types.CPointer(types.int64), types.int64, types.int64)
    native = cfunc(signature)(entry)
    text: str = native.inspect_llvm()
    return text.replace(native.native_name, name)


def _finder(examples: Sequence[Table]) -> Any:
    """Numba cannot loop over tables of different types, so each gets a function, which calls the one before."""
    if not examples:
        return njit(lambda at, sizes: (), **_INLINED)
    before, n, dtype = _finder(examples[:-1]), len(examples) - 1, examples[-1].dtype
    shapes = (lambda sizes: sizes[2 * n], lambda sizes: (sizes[2 * n], sizes[2 * n + 1]))
    shape = compiled(shapes[examples[-1].ndim - 1])
    return njit(lambda at, sizes: before(at, sizes) + (carray(at[n], shape(sizes), dtype),), **_INLINED)  # noqa: RUF005
