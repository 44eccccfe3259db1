"""Progress bars on standard error, for long work at a terminal. A task that is opened within another shows below it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

Progress = Callable[[str], AbstractContextManager[Callable[[float], None]]]
"""Opens a named task, and gives a function that advances it by a fraction."""

_SECONDS_AVERAGED = 600
"""Steps differ greatly in length, so the rate is taken over many."""


@contextmanager
def silent(task: str) -> Iterator[Callable[[float], None]]:
    yield lambda fraction: None


@contextmanager
def on_terminal(task: str) -> Iterator[Callable[[float], None]]:
    """Until it is first advanced, a task shows only the time that it has taken. Then it shows what remains too."""
    # While a bar shows, a proxy of Rich's stands for the stream. In its older releases that is never a terminal.
    if not getattr(sys.stderr, "rich_proxied_file", sys.stderr).isatty():
        yield lambda fraction: None
        return
    bars = _bars()
    bar = bars.add_task(task, total=None)
    bars.start()
    try:
        yield lambda fraction: bars.update(bar, total=1, advance=fraction)
    finally:
        bars.remove_task(bar)
        if not bars.tasks:
            bars.stop()
            _bars.cache_clear()


@cache
def _bars() -> "rich.progress.Progress":
    from rich import console, progress, text

    class TimeLeft(progress.TimeRemainingColumn):
        def render(self, task: progress.Task) -> text.Text:
            return text.Text() if task.time_remaining is None else super().render(task).append(" left")

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        TimeLeft(compact=True),
    )
    return progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
        speed_estimate_period=_SECONDS_AVERAGED,
    )
