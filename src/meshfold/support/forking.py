"""A forked child has only the thread that forked, so a lock that another thread held would stay held for ever."""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet


class ForkSafeLock:
    """Is free in a child. It suits state that every holder overwrites before it reads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *failure: object) -> None:
        self._lock.release()


_locks: WeakSet[ForkSafeLock] = WeakSet()
_unforkable = threading.RLock()


@contextmanager
def delays_forks() -> Iterator[None]:
    """For work in a library that has locks of its own."""
    with _unforkable:
        yield


def _in_child() -> None:
    _unforkable.release()
    for lock in _locks:
        lock._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_unforkable.acquire, after_in_parent=_unforkable.release, after_in_child=_in_child)

cached_property = functools.cached_property
if sys.version_info < (3, 12):

    class _WithoutLock(functools.cached_property[Any]):
        """Python 3.11's holds one lock, for all of a class's instances, while it computes."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            instance.__dict__[self.attrname] = value = self.func(instance)
            return value

    cached_property = _WithoutLock  # type: ignore[misc]
