"""Takes over TileLang's compilation and its launches, which on a machine without a GPU would fail."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import numpy as np
from tilelang.jit import JITImpl

from meshfold.errors import Error
from meshfold.frontends.launching import as_torch, current_launcher
from meshfold.frontends.tilelang.launch import launch, names_of, title_of
from meshfold.support.forking import cached_property


@cache
def intercept() -> None:
    """From now on. TileLang's own compiler runs only once a kernel is used outside meshfold."""
    module: Any = sys.modules["tilelang.jit"]
    theirs = module.cached

    def deferred(func: Any, out_idx: Any = None, **options: Any) -> Deferred:
        return Deferred(func, out_idx, partial(theirs, func=func, out_idx=out_idx, **options))

    module.cached = deferred


class Deferred:
    """Stands for a compiled kernel."""

    def __init__(self, function: Any, outputs: int | Sequence[int] | None, compile: Callable[[], Any]) -> None:
        self.prim_func, self._compile = function, compile
        numbers = [outputs] if isinstance(outputs, int) else outputs or ()
        self.outputs = [number % len(function.params) for number in numbers]

    def __call__(self, *args: Any) -> Any:
        return launch(self.prim_func, self.outputs, args) if current_launcher() else self._theirs(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._theirs, name)

    @cached_property
    def _theirs(self) -> Any:
        return self._compile()


def as_host_function(source: Any) -> Callable[..., Any]:
    """For a `T.prim_func`, a kernel that was compiled from one, or a jitted function of tensors.

    The last tensors of a bare `T.prim_func` may be left out, and are then its results.
    """
    intercept()
    if isinstance(source, JITImpl):
        return _calling_with_torch(source)
    function, outputs = (source.prim_func, source.outputs) if isinstance(source, Deferred) else (source, [])
    names = [name for number, name in enumerate(names_of(function)) if number not in outputs]

    def host(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs)]
        return launch(function, outputs or range(len(given), len(function.params)), given)

    default = inspect.Parameter.empty if outputs else None
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default) for name in names]
    host.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    host.__name__ = title_of(function)
    return host


def _calling_with_torch(jitted: Any) -> Callable[..., Any]:
    def given(value: Any) -> Any:
        return as_torch(value) if isinstance(value, np.ndarray) else value

    @wraps(jitted.func.orig_func)
    def host(*args: Any, **kwargs: Any) -> Any:
        result = jitted(*map(given, args), **{name: given(value) for name, value in kwargs.items()})
        if isinstance(result, Deferred):
            raise Error(f"{host.__name__} makes a kernel from sizes. Call it, and compile the kernel that it returns.")
        return result

    return host
