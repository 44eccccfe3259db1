"""Acts on an optional package as soon as the user's code imports it, without importing it ourselves."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def after_import(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` now if the package is imported already, and otherwise if it is imported within."""
    if sys.modules.get(name):
        action()
        yield
        return
    sys.meta_path.insert(0, watcher := _Watcher(name, action))
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)


class _Watcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve many modules.
                    self.action()

            loader.exec_module = execute_then_act
        return spec
