"""Compiles the event loop with Numba. Its cache only saves time, so it may be damaged, or have nowhere to go."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol, TypeVar

from numba import njit

Function = TypeVar("Function")


class Decorator(Protocol):
    def __call__(self, function: Function) -> Function: ...


# State is passed by value, so a call that is not inlined copies every table's header.
compiled: Decorator = njit(
    error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


def entry_point(function: Callable[..., None]) -> Callable[..., None]:
    """For a function that Python calls, and that raises nothing itself."""
    try:
        native = njit(error_model="numpy", _nrt=False, cache=True)(function)
    except RuntimeError:  # No folder can be written.
        native = njit(error_model="numpy", _nrt=False)(function)

    @wraps(function)
    def call(*arguments: Any) -> None:
        try:
            native(*arguments)
        except Exception:
            if not native.signatures:  # It was reading that failed, not writing.
                native.recompile()  # This empties the cache.
            native(*arguments)

    return call
