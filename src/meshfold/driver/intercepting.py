"""Takes over the launches of other languages' kernels, without importing any language that the user does not."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from meshfold.frontends.launching import Launcher, launching
from meshfold.support.importing import after_import

LANGUAGES = {"triton": "triton.intercept", "helion": "triton.helion", "tilelang": "tilelang.intercept"}
"""For each package whose kernels are taken over, the module that does so."""
_CALLED_DIRECTLY = {"helion": "helion", "tilelang": "tilelang", "tvm": "tilelang"}
"""The language of a kernel that needs no host function, by the package of its type."""


@contextmanager
def intercepting(launcher: Launcher) -> Iterator[None]:
    """Hands every kernel that is launched within to `launcher`."""
    with launching(launcher), taking_over():
        yield


@contextmanager
def taking_over() -> Iterator[None]:
    """Each language's launches, from when it is imported."""
    with ExitStack() as stack:
        for language in LANGUAGES:
            stack.enter_context(after_import(language, partial(_intercept, language)))
        yield


def as_host_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that its language lets users call directly becomes a function that launches it."""
    if is_triton_kernel(function):
        from meshfold.frontends.triton.intercept import refuse_bare_kernel

        raise refuse_bare_kernel(function)
    package = type(function).__module__.removeprefix("meshfold.frontends.").partition(".")[0]
    language = _CALLED_DIRECTLY.get(package)
    return _front_end(language).as_host_function(function) if language else function


def is_triton_kernel(value: object) -> bool:
    return type(value).__module__.startswith("triton.runtime")


def _intercept(language: str) -> None:
    _front_end(language).intercept()


def _front_end(language: str) -> ModuleType:
    return importlib.import_module(f"meshfold.frontends.{LANGUAGES[language]}")
