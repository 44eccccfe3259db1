"""Imports single files of an installed package whose own import needs a GPU and many dependencies.

The stand-ins stay for the life of the process, so each case has a process of its own.
"""

import importlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace

import torch

PROCESSORS = 4
"""Of the pretended GPU: few, so that a persistent kernel loops even at small shapes."""


class Absent:
    """Stands in for what a kernel does not need. It answers no to every question, and decorates nothing."""

    def __init__(self, **known: object) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return No() if name.startswith(("is_", "has_", "supports_")) else Absent()

    def __call__(self, *args: object, **keywords: object) -> object:
        is_decorating = len(args) == 1 and (inspect.isfunction(args[0]) or inspect.isclass(args[0]))
        return args[0] if is_decorating else Absent()

    def __bool__(self) -> bool:
        return False

    def __mro_entries__(self, bases: tuple) -> tuple:
        return ()

    def _in_annotation(self, other: object) -> "Absent":
        return self

    __or__ = __ror__ = __getitem__ = _in_annotation


class No(Absent):
    """A question whose answer may be passed to a kernel, and so must be a true bool."""

    def __call__(self, *args: object, **keywords: object) -> bool:
        return False


@dataclass
class StandIns:
    """An import hook that replaces every module of a package, but for those that are needed."""

    package: str
    needed: Sequence[str]
    given: Mapping[str, Mapping[str, object]]

    def is_needed(self, name: str) -> bool:
        return name not in self.given and any(fnmatch(name, pattern) for pattern in self.needed)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.package or self.is_needed(name):
            return None
        installed = PathFinder.find_spec(name, path)
        if installed is None:
            return None
        spec = ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = list(installed.submodule_search_locations or ())
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def attribute(name: str) -> object:
            child = f"{module.__name__}.{name}"
            if self.is_needed(child) and PathFinder.find_spec(child, module.__path__):
                return importlib.import_module(child)
            return getattr(Absent(), name)

        vars(module).update(self.given.get(module.__name__, {}), __getattr__=attribute)


def pretend_gpu() -> None:
    """Answers what host functions ask before they choose their blocks. The tensors stay on the CPU."""
    properties = SimpleNamespace(multi_processor_count=PROCESSORS, major=8, minor=0, name="none")
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.get_device_capability = lambda device=None: (properties.major, properties.minor)
    torch.cuda.current_device = lambda: 0
    torch.cuda.device = nullcontext
    torch.accelerator.device_index = nullcontext


def load(name: str, needed: Sequence[str], given: Mapping[str, Mapping[str, object]]) -> ModuleType:
    """`needed` has patterns for the other modules to import truly; `given` has the values that stand-ins must hold."""
    pretend_gpu()
    sys.meta_path.insert(0, StandIns(name.partition(".")[0], [name, *needed], given))
    return importlib.import_module(name)
