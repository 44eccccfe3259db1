"""A progress bar on standard error, for long work at a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Progress = Callable[[str], AbstractContextManager[Callable[[float], None]]]
"""Opens a named task, and gives a function that advances it by a fraction."""


@contextmanager
def silent(task: str) -> Iterator[Callable[[float], None]]:
    yield lambda fraction: None


@contextmanager
def on_terminal(task: str) -> Iterator[Callable[[float], None]]:
    if not sys.stderr.isatty():
        yield lambda fraction: None
        return
    from rich import console, markup, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bars:
        bar = bars.add_task(markup.escape(task), total=1)
        yield lambda fraction: bars.advance(bar, fraction)
