"""meshfold: a compiler for spatial dataflow accelerators. The names here are public; all else is private."""

from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshfold.errors import Error

if TYPE_CHECKING:
    from meshfold.driver.compile import compile, load, on
    from meshfold.driver.compiled import Compiled
    from meshfold.dtypes import Tensor
    from meshfold.frontends.dsl import *  # noqa: F403
    from meshfold.ir.lengths import Dim

__version__ = "0.2.0"
__all__ = ["Compiled", "Dim", "Error", "Tensor", "compile", "load", "on"]

# Imported on first use, so that `meshfold --help` loads nothing heavy.
_HOMES = {
    "compile": "meshfold.driver.compile",
    "load": "meshfold.driver.compile",
    "on": "meshfold.driver.compile",
    "Compiled": "meshfold.driver.compiled",
    "Dim": "meshfold.ir.lengths",
    "Tensor": "meshfold.dtypes",
}
_DSL = "meshfold.frontends.dsl"


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if not name.startswith("_") and name in import_module(_DSL).NAMES:
        return getattr(import_module(_DSL), name)
    nearest = get_close_matches(name, __dir__(), n=1) if not name.startswith("_") else []
    hint = f". Did you mean '{nearest[0]}'?" if nearest else ""
    raise AttributeError(f"module 'meshfold' has no attribute '{name}'{hint}")


def __dir__() -> list[str]:
    return sorted([*__all__, *import_module(_DSL).NAMES])
