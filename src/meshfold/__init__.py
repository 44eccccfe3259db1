"""meshfold: a compiler for spatial dataflow accelerators. The names here are public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshfold.errors import Error

if TYPE_CHECKING:
    from meshfold.api import compile, on
    from meshfold.compiler import Compiled
    from meshfold.dtypes import Tensor
    from meshfold.frontends.dsl import *  # noqa: F403

__version__ = "0.1.0"

# Imported on first use, so that `meshfold --help` loads nothing heavy.
_HOMES = {
    "meshfold.api": ("compile", "on"),
    "meshfold.compiler": ("Compiled",),
    "meshfold.dtypes": ("Tensor",),
    "meshfold.frontends.dsl": (
        *("kernel", "grid", "loop", "axis", "empty", "full", "zeros", "where", "maximum", "minimum", "require"),
        *("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "dot"),
    ),
}
__all__ = ["Compiled", "Error", "Tensor", "compile", "on"]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'meshfold' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted(["Error", *(name for names in _HOMES.values() for name in names)])
