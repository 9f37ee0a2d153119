"""A progress bar for any `progress=` callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from dkjax.runtime.progress import silent


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Shows a bar on standard error in a terminal or Jupyter, and nothing when that is redirected.

    with dk.progress_bar() as progress:
        small = dk.shrink(model, data, keep=0.5, progress=progress)
    """
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    if not (console.is_terminal or console.is_jupyter):  # even a disabled bar prints a line in rich 13
        yield silent
        return
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=1.001)  # never quite complete, which would stop the clock
        yield lambda stage, done: bar.update(task, description=stage, completed=done)
